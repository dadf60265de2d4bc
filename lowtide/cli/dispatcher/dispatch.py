"""`lowtide dispatch`"""

import logging
import threading
from collections.abc import Callable
from contextlib import closing
from typing import Annotated

import typer

from lowtide.base.text import count_of
from lowtide.cli.context import connect, on_stop_signals
from lowtide.cli.dispatcher.chat import chat_commands
from lowtide.cli.fleet.report import digest_writer
from lowtide.cli.output import complain, say
from lowtide.dispatcher.daemon import Dispatcher
from lowtide.dispatcher.health import read_health
from lowtide.dispatcher.receipts.wording import verdicts
from lowtide.host.dispatcher import make_dispatcher
from lowtide.host.settings import Settings, load_settings
from lowtide.jobs.model.receipt import Receipt
from lowtide.jobs.query.batches import Tally
from lowtide.store import Store

logger = logging.getLogger(__name__)


def dispatch(
    once: Annotated[bool, typer.Option("--once", help="Poll and deliver once, then exit.")] = False,
) -> None:
    """Poll sources, and deliver receipts and write-backs."""
    settings = load_settings()
    store = connect(settings)
    store.refuse_old_format()
    with closing(open_dispatcher(settings, store)) as dispatcher:
        if once:
            _dispatch_once(dispatcher, settings, store)
            return
        stop = threading.Event()
        on_stop_signals(stop.set)
        sources = count_of(len(settings.dispatcher.sources), "source")
        receipts = settings.dispatcher.receipts
        channels = count_of(len(receipts.notify + receipts.webhook), "notification channel")
        routed = count_of(len(settings.dispatcher.router.channels), "router channel")
        logger.info("dispatching for %s, %s and %s", sources, routed, channels)
        dispatcher.run(stop)


def open_dispatcher(
    settings: Settings,
    store: Store,
    on_receipt: Callable[[Receipt], None] | None = None,
    on_tally: Callable[[Tally], None] | None = None,
) -> Dispatcher:
    """With the parts that need the service, which a dispatcher cannot import."""
    obey, write_digest = chat_commands(settings, store), digest_writer(settings, store)
    return make_dispatcher(
        settings, store, on_receipt, on_tally, obey=obey, write_digest=write_digest
    )


def _dispatch_once(dispatcher: Dispatcher, settings: Settings, store: Store) -> None:
    errors = dispatcher.run_once()
    health = read_health(store)
    for source in health.sources:
        if source.name in settings.dispatcher.sources and not source.error:
            say(f"{source.name}: {verdicts(source.counts)}")
    found = settings.dispatcher
    if not (found.sources or found.router.channels or found.schedules):
        say("There are no sources. Add a [sources.NAME] table to lowtide.toml to poll one.")
    if health.undelivered:
        complain(f"{count_of(health.undelivered, 'receipt')} undelivered: see `lowtide receipts`.")
    for error in errors:
        complain(str(error))
    raise typer.Exit(1 if errors else 0)
