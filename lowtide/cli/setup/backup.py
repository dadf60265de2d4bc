"""`lowtide backup` and `restore`"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Annotated

import typer

from lowtide.base.errors import LowtideError, UsageError, quoted
from lowtide.base.text import count_of
from lowtide.cli.output import say
from lowtide.host.backup import Backup, foreign_queues
from lowtide.host.home import make_home
from lowtide.host.private_redis import PrivateServer
from lowtide.host.settings import Settings, load_settings
from lowtide.jobs.query.status import read_status
from lowtide.migrate.fenced import FencedStore
from lowtide.migrate.quiet import await_quiet
from lowtide.store import Store

File = Annotated[Path, typer.Argument(metavar="FILE", help="The backup.")]

_PATIENCE_S = 600  # All keys travel in one script.


def backup(file: File) -> None:
    """Copy the jobs, results, spending and policy to a file. The fleet may be running."""
    with _open_store(load_settings()) as store:
        copy = Backup.take(store)
        if not copy.keys:  # It must not take the place of last night's.
            raise LowtideError(f"Redis at {store.address} is empty, so no backup was written.")
    copy.write(file)
    say(f"Backed up {count_of(len(copy.keys), 'key')} to {file}.")


def restore(
    file: File,
    all_queues: Annotated[
        bool, typer.Option("--all-queues", help="Also take other applications' RQ queues back.")
    ] = False,
) -> None:
    """Go back to a backup. Stop the fleet first; it is then paused until you resume it."""
    settings, copy = load_settings(), Backup.read(file)
    with _open_store(settings) as store:
        if not all_queues and (foreign := foreign_queues(store)):
            raise UsageError(
                f"Nothing was restored, since RQ's queues {', '.join(map(quoted, foreign))} are "
                "not this fleet's, and would lose their new jobs and repeat old ones. Restore to a "
                "database of its own, or stop their workers and give --all-queues."
            )
        with store.errors():
            await_quiet(FencedStore(store), time.sleep)
        if (present := Backup.take(store)).keys:
            make_home(settings.home)
            kept = settings.home / f"before-restore-{present.taken_at:%Y%m%d-%H%M%S-%f}.backup"
            present.write(kept)
            say(f"Kept what Redis held in {kept}. Delete that once all is well.")
        copy.restore(store)
        unknown = count_of(read_status(store).jobs["unknown"], "job")
    say(f"Restored the fleet of {copy.taken_at.astimezone():%Y-%m-%d %H:%M}, and paused it.")
    say(f"{unknown} may have run since. Start the fleet, and decide: lowtide list --state unknown")
    say("Set again the pauses that are missing, then run `lowtide apply` and `lowtide resume`.")


@contextmanager
def _open_store(settings: Settings) -> Iterator[Store]:
    """The private server is started for the while, if it does not run."""
    server = PrivateServer(settings.home)
    with ExitStack() as stack:
        if not (settings.redis_url or server.is_listening()):
            stack.enter_context(server.running())
        store = stack.enter_context(closing(Store.connect(settings.any_url)))
        store.redis.connection_pool.connection_kwargs["socket_timeout"] = _PATIENCE_S
        yield store
