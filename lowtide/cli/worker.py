"""`lowtide worker`"""

import logging
import time
from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated

import typer

from lowtide.admission.errors import RedisUnavailable, UsageError, did_you_mean
from lowtide.admission.store import Store
from lowtide.admission.units import check_name
from lowtide.cli.context import connect, on_stop_signals
from lowtide.jobs.handlers.runner import Runner
from lowtide.jobs.policy import read_applied
from lowtide.jobs.worker.engine import Engine
from lowtide.settings import Settings, load_settings

DEFAULT_SLOTS = 4

Slots = Annotated[int, typer.Option(min=1, max=1000, help="How many jobs may run at once.")]


class Isolation(StrEnum):
    process = "process"
    thread = "thread"


def worker(
    providers: Annotated[
        list[str] | None, typer.Argument(help="The providers to serve; by default, all.")
    ] = None,
    slots: Slots = DEFAULT_SLOTS,
    burst: Annotated[
        bool, typer.Option("--burst", help="Exit once nothing can start now or shortly.")
    ] = False,
    isolation: Annotated[
        Isolation,
        typer.Option(help="Where functions run. A thread is faster, but cannot be killed."),
    ] = Isolation.process,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Log only warnings.")] = False,
) -> None:
    """Run jobs. SIGTERM or Ctrl-C lets the running ones finish; a second one stops them."""
    settings = load_settings()
    store = connect(settings)
    _check_providers(store, settings, providers or [])
    if quiet:
        logging.getLogger("lowtide").setLevel(logging.WARNING)
    engine = make_engine(settings, store, providers=providers, slots=slots, isolation=isolation)
    stop_on_signals(engine)
    engine.run(burst=burst)


def make_engine(
    settings: Settings,
    store: Store,
    *,
    providers: Sequence[str] | None = None,
    slots: int = DEFAULT_SLOTS,
    isolation: Isolation = Isolation.process,
) -> Engine:
    runner = Runner(
        home=settings.home,
        isolation="thread" if isolation is Isolation.thread else "process",
        private_paths=[*settings.private_paths, *filter(None, [store.socket_path])],
    )
    fallback = settings.policy if settings.on_missing_policy == "open" else None
    return Engine(
        store, runner, home=settings.home, providers=providers, slots=slots, fallback=fallback
    )


def stop_on_signals(engine: Engine) -> None:
    first_at = 0.0

    def stop(count: int) -> None:
        nonlocal first_at
        first_at = time.monotonic() if count == 1 else first_at
        # A supervisor and its wrapper may each pass on the same signal.
        engine.stop(now=time.monotonic() - first_at > 1)

    on_stop_signals(stop)


def _check_providers(store: Store, settings: Settings, names: Sequence[str]) -> None:
    for name in names:
        check_name(name, "provider")
    try:
        applied = read_applied(store).policy if names else None
    except RedisUnavailable:
        return  # the worker waits that out
    known = {*applied.provider_names, *settings.policy.provider_names} if applied else set(names)
    for name in sorted(set(names) - known):
        raise UsageError(f"There is no provider {name!r}. {did_you_mean(name, known)}")
