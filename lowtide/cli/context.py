"""What the commands share: their options, the way to Redis, and stopping on a signal."""

import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from lowtide.host.given import find_server, running_at
from lowtide.service import Service
from lowtide.store import Store

if TYPE_CHECKING:
    from lowtide.host.settings import Settings

# A command that was started together with `lowtide up &` may be the quicker of the two.
_HEAD_START_S = 2.0
_LOOK_EVERY_S = 0.05

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id.")]


def connect(settings: "Settings") -> Store:
    give_up_at = time.monotonic() + _HEAD_START_S
    while not running_at(settings.redis_url, settings.home) and time.monotonic() < give_up_at:
        time.sleep(_LOOK_EVERY_S)
    return Store.connect(settings.server_url())


def open_service(settings: "Settings | None" = None) -> Service:
    """Without `settings`, they are loaded and checked only if an operation goes by them."""
    if settings:
        return Service(connect(settings), settings.policy)
    store = Store.connect(url) if (url := find_server()) else connect(_load_settings())
    return Service(store, lambda: _load_settings().policy)


def _load_settings() -> "Settings":
    from lowtide.host.settings import load_settings

    return load_settings()


def on_stop_signals(stop: Callable[[], None]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop())
