"""What the commands share: their options, the way to Redis, and stopping on a signal."""

import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from lowtide.host.given import find_server
from lowtide.service import Service
from lowtide.store import Store

if TYPE_CHECKING:
    from lowtide.host.settings import Settings

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id.")]


def connect(settings: "Settings") -> Store:
    return Store.connect(settings.server_url())


def open_service(settings: "Settings | None" = None) -> Service:
    """Without `settings`, they are loaded and checked only if an operation goes by them."""
    if settings:
        return Service(connect(settings), settings.policy)
    store = Store.connect(find_server() or _load_settings().server_url())
    return Service(store, lambda: _load_settings().policy)


def _load_settings() -> "Settings":
    from lowtide.host.settings import load_settings

    return load_settings()


def on_stop_signals(stop: Callable[[], None]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop())
