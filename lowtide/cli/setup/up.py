"""`lowtide up`"""

from contextlib import closing

from lowtide.cli.fleet.serve import Listen
from lowtide.cli.fleet.worker import DEFAULT_SLOTS, Isolation, Slots
from lowtide.host.home import make_home
from lowtide.host.settings import load_settings
from lowtide.host.starting import announce_start


def up(
    slots: Slots = DEFAULT_SLOTS, listen: Listen = None, isolation: Isolation = "process"
) -> None:
    """Run everything on this machine: server, policy, dispatcher, worker and web."""
    settings = load_settings()
    make_home(settings.home)
    with closing(announce_start(settings.home)) as starting:
        # The slow imports come after that, since the next command may be looking already.
        from lowtide.cli.setup.foreground import run_everything

        run_everything(settings, slots, listen, isolation, on_ready=starting.close)
