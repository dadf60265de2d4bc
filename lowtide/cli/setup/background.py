"""`lowtide service`"""

from collections.abc import Sequence
from typing import Annotated

import typer

from lowtide.base.errors import UsageError
from lowtide.cli.fleet.serve import Listen
from lowtide.cli.fleet.worker import DEFAULT_SLOTS, Slots
from lowtide.cli.output import complain, say
from lowtide.host.background import Daemon, manager_of
from lowtide.host.given import FILE_NAME
from lowtide.host.home import make_home
from lowtide.host.private_redis import PrivateServer, find_program
from lowtide.host.settings import Settings, load_settings
from lowtide.host.variables import gather_variables, read_variables, write_variables
from lowtide.host.web_settings import parse_address

service = typer.Typer(no_args_is_help=True, help="Keep `lowtide up` running in the background.")


@service.command()
def install(
    slots: Slots = DEFAULT_SLOTS,
    listen: Listen = None,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Also pass on this variable. May be repeated."),
    ] = None,
) -> None:
    """Start it now and after each reboot, with this shell's keys. Run again to restart it."""
    settings = load_settings()
    if listen is not None:
        parse_address(listen)
    if not settings.redis_url:
        find_program()
    daemon = _daemon(settings, [f"--slots={slots}", *([f"--listen={listen}"] if listen else [])])
    variables = gather_variables(settings, env or [], read_variables(daemon.variables_file))
    manager = manager_of(daemon)
    manager.check()

    is_installed = manager.file.exists()
    is_up_elsewhere = not is_installed and PrivateServer(settings.home).is_listening()
    make_home(settings.home)
    write_variables(daemon.variables_file, variables)
    say(f"Kept in {daemon.variables_file}, for you alone: {', '.join(variables)}.")
    if is_installed:
        say("Restarting it, once its running jobs have ended.")
    manager.install()
    say(f"Installed {manager.file}.")
    say(f"Its log, with the link to the status page: {manager.log_command}")
    if is_up_elsewhere:
        complain("`lowtide up` is running already. The service takes over once you stop that.")
    say(manager.outlive_login())


@service.command()
def uninstall() -> None:
    """Stop it, and remove it with its copy of your keys. Jobs and settings stay."""
    daemon = _daemon(load_settings())
    manager = manager_of(daemon)
    if is_installed := manager.file.exists():
        say("Stopping it, once its running jobs have ended.")
        manager.uninstall()
    daemon.variables_file.unlink(missing_ok=True)
    say(f"Removed {manager.file}." if is_installed else f"{daemon.settings} has no service.")


def _daemon(settings: Settings, options: Sequence[str] = ()) -> Daemon:
    if not settings.path:
        raise UsageError(
            f"There is no {FILE_NAME} here. Run `lowtide init`, or name the file with --config."
        )
    return Daemon(settings.path, settings.home, options)
