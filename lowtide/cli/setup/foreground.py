"""What `lowtide up` runs, and what it prints meanwhile."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from lowtide.base.errors import RedisUnavailable
from lowtide.base.logs import about_job
from lowtide.base.text import count_of
from lowtide.cli.dispatcher.dispatch import open_dispatcher
from lowtide.cli.fleet.worker import Isolation
from lowtide.cli.output import are_logs_json, say
from lowtide.cli.setup.migrate import run_migration
from lowtide.dispatcher.daemon import Dispatcher
from lowtide.dispatcher.receipts import wording
from lowtide.dispatcher.schedules.state import remove_other_schedules
from lowtide.host.edits import mark_applied
from lowtide.host.fleets import KnownFleet, known_fleets, remember
from lowtide.host.given import FILE_NAME
from lowtide.host.private_redis import PrivateServer
from lowtide.host.settings import Settings
from lowtide.host.worker import make_engine, stopping_on_signals
from lowtide.jobs.model.receipt import Receipt
from lowtide.jobs.query.batches import Tally
from lowtide.service import Service
from lowtide.service.applying import apply_policy
from lowtide.store import Store
from lowtide.web.server import WebServer

logger = logging.getLogger(__name__)

_WATCH_EVERY_S = 1.0


def run_everything(
    settings: Settings,
    slots: int,
    listen: str | None,
    isolation: Isolation,
    on_ready: Callable[[], None],
) -> None:
    server = PrivateServer(settings.home)
    store = Store.connect(settings.any_url)
    service = Service(store, settings.policy)
    engine = make_engine(settings, store, slots=slots, isolation=isolation)
    dispatcher = open_dispatcher(settings, store, _print_receipt, _print_tally)
    web = WebServer(settings, store, listen=listen, any_port=True)
    logging.getLogger("lowtide.worker.outcomes").disabled = True  # receipts say it
    logging.getLogger("lowtide.worker").addFilter(_is_worth_a_line)

    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # unless under nohup
        signal.signal(signal.SIGHUP, lambda *_: engine.stop())

    # From here on a signal drains, so that none leaves the server behind.
    with stopping_on_signals(engine), ExitStack() as stack:
        if settings.redis_url:
            store.refuse_old_format()
            _compare_policy(service, settings)
        else:
            stack.enter_context(server.running())
            run_migration(settings, store, logger.info)
            dispatcher.add_loop("server", lambda: _keep_alive(server))
            _apply_policy(service, settings)
            if settings.path:
                remove_other_schedules(store, settings.dispatcher.schedules)
                mark_applied(store, settings.path)
        _make_known(settings)
        stack.enter_context(web)
        on_ready()
        (logger.info if are_logs_json() else say)(f"Status page: {web.link}")
        stack.enter_context(_dispatching(dispatcher))
        logger.info("lowtide is up, on Redis at %s. Ctrl-C stops it.", store.address)
        engine.run()
    logger.info("Stopped.")


def _make_known(settings: Settings) -> None:
    if os.environ.get("LOWTIDE_REDIS_URL"):
        return  # The file alone would not lead to this server.
    if settings.path:
        remember(KnownFleet(settings.path, settings.home))
        return
    for other in known_fleets():
        logger.warning("This fleet has no settings. For yours, add %s.", other.option)


def _apply_policy(service: Service, settings: Settings) -> None:
    if settings.would_erase(service.fleet.policy()):
        logger.warning("There is no %s here, so the last applied policy stays.", FILE_NAME)
        return
    changes, warnings = apply_policy(service, settings.web if settings.path else None)
    if changes:
        logger.info("Applied the policy: %s.", count_of(len(changes), "change"))
    for warning in warnings:
        logger.warning("%s", warning)


def _compare_policy(service: Service, settings: Settings) -> None:
    """Other hosts may share this server, so its policy is changed only by `lowtide apply`."""
    with suppress(RedisUnavailable):  # the worker reports that, and waits it out
        if settings.path and (changes := apply_policy(service, dry_run=True)[0]):
            logger.warning(
                "%s differs from the policy in Redis. `lowtide apply` would publish:\n%s",
                settings.path.name,
                "\n".join(changes),
            )


@contextmanager
def _dispatching(dispatcher: Dispatcher) -> Iterator[None]:
    stop = threading.Event()
    thread = threading.Thread(target=dispatcher.run, args=[stop], name="dispatcher")
    with closing(dispatcher):
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
        # The jobs that ended during the drain are owed their ticks and receipts.
        with suppress(RedisUnavailable):
            dispatcher.deliver_once()


def _keep_alive(server: PrivateServer) -> float:
    if not server.is_listening():
        logger.warning("The private Redis server is gone. Starting it again.")
        server.start()
    return _WATCH_EVERY_S


def _is_worth_a_line(record: logging.LogRecord) -> bool:
    """A person reads of a batch only what went wrong, and its end. A program gets every job."""
    return are_logs_json() or not getattr(record, "starts_in_batch", False)


def _print_tally(tally: Tally) -> None:
    if tally.batch:
        logger.info("Batch %s has ended: %s.", tally.batch, wording.tally(tally))


def _print_receipt(receipt: Receipt) -> None:
    remarks = ", ".join([f"job {receipt.job_id}", *wording.figures(receipt)])
    headline = f"{wording.outcome(receipt)}: {receipt.title} ({remarks})"
    lines = [headline, *wording.explanation(receipt)]
    if are_logs_json():
        names = ("tenant", "provider", "handler", "state", "cost", "cost_basis", "traceparent")
        fields = {name: getattr(receipt, name) for name in names}
        logger.info(
            "\n".join(lines),
            extra=about_job(job=receipt.job_id, attempt=receipt.attempts, **fields),
        )
    elif not (receipt.batch and receipt.state == "succeeded" and not receipt.corrects):
        with suppress(OSError):  # the terminal may have closed
            say(f"{receipt.issued_at.astimezone():%H:%M:%S} " + "\n         ".join(lines))
