"""Putting a worker together from the settings, and stopping it on a signal."""

import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal

from lowtide.base.errors import LowtideError
from lowtide.host.home import make_home
from lowtide.host.settings import Settings
from lowtide.host.variables import own_variables
from lowtide.jobs.kinds.host import Host
from lowtide.jobs.stock.run import StockOptions, in_children
from lowtide.jobs.worker.engine import Engine
from lowtide.store import Store


def make_engine(
    settings: Settings,
    store: Store,
    *,
    slots: int,
    providers: Sequence[str] | None = None,
    isolation: Literal["process", "thread"] = "process",
    name: str | None = None,
    stock: StockOptions | None = None,
) -> Engine:
    with suppress(LowtideError):  # jobs that need the folder will say so
        make_home(settings.home)
    private_paths = [*settings.private_paths, *filter(None, [store.socket_path])]
    host = Host(
        home=settings.home,
        isolation=isolation,
        private_paths=private_paths,
        own_variables=own_variables(settings),
    )
    return Engine(
        store,
        host,
        stock
        or StockOptions(in_children(host, settings.any_url, allow_pickle=settings.allow_pickle)),
        home=settings.home,
        providers=providers,
        slots=slots,
        fallback=settings.policy if settings.on_missing_policy == "open" else None,
        name=name,
    )


@contextmanager
def stopping_on_signals(engine: Engine) -> Iterator[None]:
    """SIGTERM or Ctrl-C drains the worker. A second one stops its jobs too."""
    first_at: float | None = None

    def stop(*_: object) -> None:
        nonlocal first_at
        first_at = first_at or time.monotonic()
        # A supervisor and its wrapper may each pass on the same signal.
        engine.stop(now=time.monotonic() - first_at > 1)

    before = {number: signal.signal(number, stop) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
