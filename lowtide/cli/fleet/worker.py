"""`lowtide worker`"""

import logging
from contextlib import suppress
from typing import Annotated, Literal

import typer

from lowtide.admission.scope import Scope
from lowtide.base.errors import RedisUnavailable
from lowtide.cli.context import open_service
from lowtide.host.settings import load_settings

DEFAULT_SLOTS = 4

Slots = Annotated[int, typer.Option(min=1, max=1000, help="How many jobs may run at once.")]
Isolation = Annotated[
    Literal["process", "thread"],
    typer.Option(help="Where functions run. A thread is faster, but cannot be killed."),
]


def worker(
    providers: Annotated[
        list[str] | None, typer.Argument(help="The providers to serve; by default, all.")
    ] = None,
    slots: Slots = DEFAULT_SLOTS,
    burst: Annotated[
        bool, typer.Option("--burst", help="Exit once nothing can start now or shortly.")
    ] = False,
    isolation: Isolation = "process",
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Log only warnings.")] = False,
) -> None:
    """Run jobs. SIGTERM or Ctrl-C lets the running ones finish; a second one stops them."""
    from lowtide.host.worker import make_engine, stopping_on_signals  # `up` imports this module

    settings = load_settings()
    service = open_service(settings)
    service.store.refuse_old_format()
    for scope in [Scope.of(provider) for provider in providers or []]:
        with suppress(RedisUnavailable):  # the worker waits that out
            service.fleet.check_provider(scope)
    if quiet:
        logging.getLogger("lowtide").setLevel(logging.WARNING)
    engine = make_engine(
        settings, service.store, providers=providers, slots=slots, isolation=isolation
    )
    with stopping_on_signals(engine):
        engine.run(burst=burst)
