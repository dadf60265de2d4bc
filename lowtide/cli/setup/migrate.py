"""`lowtide migrate`"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Annotated

import typer

from lowtide.cli.output import say
from lowtide.host.private_redis import PrivateServer
from lowtide.host.settings import Settings, load_settings
from lowtide.migrate.private import copy_data
from lowtide.migrate.run import STEPS, Migration
from lowtide.store import Store

_TELL_EVERY_S = 2


def migrate(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it would do.")] = False,
) -> None:
    """Bring what an earlier version stored to this one's format. Stop the fleet first."""
    settings = load_settings()
    server = PrivateServer(settings.home)
    with ExitStack() as stack:
        if not (settings.redis_url or server.is_listening()):
            if not server.data.exists():
                say(f"There is nothing to migrate: {settings.home} has no data.")
                return
            stack.enter_context(server.running())
        if not run_migration(settings, Store.connect(settings.any_url), say, dry_run=dry_run):
            say("There is nothing to migrate.")


def run_migration(
    settings: Settings, store: Store, tell: Callable[[str], None], *, dry_run: bool = False
) -> bool:
    """Returns whether there was anything to do."""
    told_at = 0.0

    def show(step: str, done: int, total: int | None) -> None:
        nonlocal told_at
        if not done or time.monotonic() - told_at > _TELL_EVERY_S:
            told_at = time.monotonic()
            so_far = f", {done:,}" + (f" of {total:,}" if total else " so far") if done else ""
            tell(f"Step {list(STEPS).index(step) + 1} of {len(STEPS)}: {step}{so_far}")

    def copy(format_: int) -> None:
        if not settings.redis_url:
            folder = copy_data(PrivateServer(settings.home), store, format_)
            tell(f"Copied the data to {folder}. Delete that once all is well.")

    return Migration(store, settings, tell, show, copy).run(dry_run=dry_run)
