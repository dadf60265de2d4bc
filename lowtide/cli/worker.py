"""`lowtide worker`"""

import logging
from collections.abc import Sequence
from typing import Annotated, Literal

import typer

from lowtide.admission.errors import RedisUnavailable, UsageError, did_you_mean
from lowtide.admission.store import Store
from lowtide.admission.units import check_name
from lowtide.cli.context import connect
from lowtide.engine import make_engine, stopping_on_signals
from lowtide.jobs.policy import read_applied
from lowtide.settings import Settings, load_settings

DEFAULT_SLOTS = 4

Slots = Annotated[int, typer.Option(min=1, max=1000, help="How many jobs may run at once.")]


def worker(
    providers: Annotated[
        list[str] | None, typer.Argument(help="The providers to serve; by default, all.")
    ] = None,
    slots: Slots = DEFAULT_SLOTS,
    burst: Annotated[
        bool, typer.Option("--burst", help="Exit once nothing can start now or shortly.")
    ] = False,
    isolation: Annotated[
        Literal["process", "thread"],
        typer.Option(help="Where functions run. A thread is faster, but cannot be killed."),
    ] = "process",
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Log only warnings.")] = False,
) -> None:
    """Run jobs. SIGTERM or Ctrl-C lets the running ones finish; a second one stops them."""
    settings = load_settings()
    store = connect(settings)
    _check_providers(store, settings, providers or [])
    if quiet:
        logging.getLogger("lowtide").setLevel(logging.WARNING)
    engine = make_engine(settings, store, providers=providers, slots=slots, isolation=isolation)
    with stopping_on_signals(engine):
        engine.run(burst=burst)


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
