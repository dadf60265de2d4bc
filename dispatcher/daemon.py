"""The dispatcher: polls, routes, delivers receipts and sweeps, each in a thread of its own."""

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

from lowtide.base.errors import LowtideError, RedisUnavailable
from lowtide.dispatcher.intake import CheckSource, Intake, Loop
from lowtide.dispatcher.lookout import Lookout
from lowtide.dispatcher.receipts.delivery import Delivery, Destination, position_before
from lowtide.dispatcher.receipts.digest import Digest
from lowtide.dispatcher.receipts.notify import notify_destinations
from lowtide.dispatcher.receipts.webhook import WebhookDestination
from lowtide.dispatcher.router.channels import check_can_reply, open_hook
from lowtide.dispatcher.router.channels.mail import Mail
from lowtide.dispatcher.router.commander import Commander
from lowtide.dispatcher.router.commands import Obey
from lowtide.dispatcher.router.judge import Judge
from lowtide.dispatcher.router.replies import Replies
from lowtide.dispatcher.router.router import Router
from lowtide.dispatcher.router.settings import MailSettings, RouterSettings
from lowtide.dispatcher.settings import DispatcherSettings
from lowtide.dispatcher.todos.poller import Poller
from lowtide.jobs.model.receipt import Receipt
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.batches import Tally
from lowtide.jobs.query.events import Ended, read_events
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.jobs.upkeep.sweep import Sweeper
from lowtide.jobs.upkeep.witness import Witness
from lowtide.store import Store

_REDIS_RETRY_S = 1.0
_STOP_WITHIN_S = 2.0
_LISTEN_EVERY_S = 0.2

logger = logging.getLogger(__name__)


class Dispatcher:
    """Any number may run against one Redis. Settings that cannot work raise UsageError here."""

    def __init__(
        self,
        store: Store,
        settings: DispatcherSettings,
        *,
        local_policy: FleetPolicy | None = None,
        timezone: str | None = None,
        home: Path | None = None,
        on_receipt: Callable[[Receipt], None] | None = None,
        on_tally: Callable[[Tally], None] | None = None,
        obey: Obey | None = None,
        check_source: CheckSource = lambda *_: None,
    ) -> None:
        self._store = store
        self._check_source = check_source
        self._outage = _Outage()
        self._lookout = Lookout(store)
        self._enqueuer = Enqueuer(store, local_policy)
        self._sweeper = Sweeper(store)
        name = f"a dispatcher on {socket.gethostname()}"
        self._witness = Witness(store, name, home, is_dispatcher=True)
        self._loops = [Loop("sweep", self._sweeper.sweep), Loop("witness", self._witness.look)]
        self._deliveries: list[Delivery] = []
        self._mailboxes: list[Mail] = []
        self._routers: list[Router] = []
        self._listener = _Listener(store, on_receipt, on_tally) if on_receipt else None
        if self._listener:
            self.add_loop("receipts", self._listener.step)
        for destination in notify_destinations(settings.receipts):
            self.add_destination(destination)
        for webhook in settings.receipts.webhook:
            self.add_destination(WebhookDestination(webhook, store))
        self._intake = Intake(store, self._enqueuer, settings, timezone, check_source)
        self._intake_threads: _Threads | None = None
        self._swapping = threading.Lock()
        if settings.router.channels:
            judge = Judge(store, self._enqueuer, settings.triage, home)
            self._add_routers(settings.router, judge, obey)

    def add_destination(self, destination: Destination) -> None:
        self._deliveries.append(delivery := Delivery(self._store, destination))
        self.add_loop(delivery.name, self._lookout.minding(delivery))

    def add_digest(self, digest: Digest) -> None:
        """It goes by the clock, so the lookout cannot tell when it has work."""
        self._deliveries.append(digest)
        self.add_loop(digest.name, digest.step)

    def add_loop(self, name: str, step: Callable[[], float]) -> None:
        """Have `run` repeat `step`. If it raises, that is logged and it is called again later."""
        self._loops.append(Loop(name, step))

    def run(self, stop: threading.Event) -> None:
        """Work until `stop` is set. Redis and the sources may come and go meanwhile."""
        with self._swapping:
            self._intake_threads = self._start_intake()
        threads = _Threads(self._loops, self._outage)
        stop.wait()
        with self._swapping:
            intake_threads, self._intake_threads = self._intake_threads, None
        _stop(threads, intake_threads)

    def take_up(self, settings: DispatcherSettings, policy: FleetPolicy) -> None:
        """Go on with these sources and schedules. If they cannot work, the old ones stay."""
        enqueuer = Enqueuer(self._store, policy)
        intake = Intake(self._store, enqueuer, settings, policy.timezone, self._check_source)
        with self._swapping:
            old, self._intake = self._intake, intake
            if self._intake_threads:
                _stop(self._intake_threads)
                self._intake_threads = self._start_intake()
            old.close()

    def run_once(self) -> list[LowtideError]:
        """Poll, route, and try every delivery that is due. Returns the errors of the polls."""
        self._witness.look()
        self._sweeper.sweep()
        errors = _side_by_side(
            [_write_back_then_poll(*pair) for pair in self._intake.pollers]
            + [delivery.flush for delivery in [*self._intake.outboxes, *self._deliveries]]
            + [mail.poll for mail in self._mailboxes]
        )
        for router in self._routers:
            router.flush()
        if self._intake.scheduler:
            self._intake.scheduler.step()
        self._witness.look()
        self.deliver_once()  # The polls may have withdrawn jobs, which have receipts too.
        return errors

    def deliver_once(self) -> None:
        """Try every write-back and notification that is due, and poll nothing."""
        _side_by_side(delivery.flush for delivery in [*self._intake.deliveries, *self._deliveries])
        while self._listener and not self._listener.step():
            pass

    def close(self) -> None:
        self._intake.close()

    def _start_intake(self) -> "_Threads":
        return _Threads(self._intake.loops, self._outage)

    def _add_routers(self, settings: RouterSettings, judge: Judge, obey: Obey | None) -> None:
        store = self._store
        for name, channel in settings.channels.items():
            # Without it, each command would start a paid job.
            assert obey or not channel.commands, f"nothing obeys the commands of channel {name}"
            commander = Commander(store, name, channel, obey) if obey else None
            router = Router(
                store, self._enqueuer, judge, name, channel, settings.proactive, commander
            )
            self._routers.append(router)
            self.add_loop(f"route:{name}", self._lookout.minding(router))
            if isinstance(channel, MailSettings):
                self._mailboxes.append(mail := Mail(store, name, channel, settings.keep))
                interval_s = channel.interval.total_seconds()
                self._loops.append(Loop(f"mail:{name}", mail.step, retry_s=interval_s))
                if channel.speaks:
                    self.add_destination(Replies(store, name, channel, mail))
            elif channel.speaks:
                check_can_reply(name, channel)
                self.add_destination(Replies(store, name, channel, open_hook(name, channel)))


def _write_back_then_poll(poller: Poller, write_backs: Delivery) -> Callable[[], None]:
    def both() -> None:
        write_backs.flush()  # This comes first, so that the snapshot shows the ticks.
        poller.poll_now()

    return both


def _side_by_side(work: Iterable[Callable[[], None]]) -> list[LowtideError]:
    with ThreadPoolExecutor(max_workers=32) as pool:
        futures = [pool.submit(job) for job in work]
    errors = []
    for error in filter(None, (future.exception() for future in futures)):
        if isinstance(error, RedisUnavailable) or not isinstance(error, LowtideError):
            raise error
        errors.append(error)
    return errors


class _Outage:
    """All loops lose Redis together, and one line says so."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._affected: set[str] = set()

    def began(self, loop: str, error: RedisUnavailable) -> None:
        with self._lock:
            if not self._affected:
                logger.warning("%s The dispatcher waits for it.", error)
            self._affected.add(loop)

    def ended(self, loop: str) -> None:
        with self._lock:
            if self._affected == {loop}:
                logger.info("Redis is back.")
            self._affected.discard(loop)


def _repeat(loop: Loop, stop: threading.Event, outage: _Outage) -> None:
    wait_s, last_error = 0.0, ""
    while not stop.wait(wait_s):
        began_s = time.monotonic()
        try:
            wait_s, last_error = loop.step(), ""
        except RedisUnavailable as error:
            outage.began(loop.name, error)
            # A try that ran into its timeout has waited enough, and Redis may be back.
            wait_s = max(0, began_s + _REDIS_RETRY_S - time.monotonic())
            continue
        except Exception as error:
            if repr(error) != last_error:  # An error that persists is logged once.
                is_expected = isinstance(error, LowtideError)
                logger.error("%s", error if is_expected else loop.name, exc_info=not is_expected)
            wait_s, last_error = loop.retry_s, repr(error)
        outage.ended(loop.name)


class _Threads:
    """Runs each loop in a thread of its own."""

    def __init__(self, loops: Iterable[Loop], outage: _Outage) -> None:
        self.stop = stop = threading.Event()
        self.all = [
            threading.Thread(target=_repeat, args=(loop, stop, outage), name=loop.name, daemon=True)
            for loop in loops
        ]
        for thread in self.all:
            thread.start()


def _stop(*groups: _Threads) -> None:
    for group in groups:
        group.stop.set()
    # What is cut off here is safe to do again, so a slow service need not be waited for.
    deadline_s = time.monotonic() + _STOP_WITHIN_S
    for thread in (thread for group in groups for thread in group.all):
        thread.join(max(0, deadline_s - time.monotonic()))


class _Listener:
    """Tells this process of each receipt and tally from its start on. It keeps nothing in Redis."""

    def __init__(
        self,
        store: Store,
        on_receipt: Callable[[Receipt], None],
        on_tally: Callable[[Tally], None] | None,
    ) -> None:
        self._store = store
        self._on_receipt, self._on_tally = on_receipt, on_tally
        self._started_s = time.monotonic()
        self._position: str | None = None

    def step(self) -> float:
        if self._position is None:
            # Redis's clock is read before ours, so that a slow answer can only move the position
            # back. In the other order it would move forward, past the first receipts.
            now_ms = int(position_before(self._store, timedelta(0)).partition("-")[0])
            self._position = f"{int(now_ms - 1000 * (time.monotonic() - self._started_s))}-0"
        events = read_events(self._store, self._position, 200)
        for event in events:
            self._position = event.id
            if isinstance(event, Ended):
                self._on_receipt(event.receipt)
            elif isinstance(event, Tally) and self._on_tally:
                self._on_tally(event)
        return 0 if events else _LISTEN_EVERY_S
