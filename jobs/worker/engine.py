"""The worker's loop. It sends Redis all that is due in one round trip, so no slot waits for it."""

import math
import queue
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lowtide.base.errors import LowtideError
from lowtide.jobs.kinds.host import Host
from lowtide.jobs.meter.meter import Meter
from lowtide.jobs.model.session import name_host
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.running.job import RunningJob, Shared
from lowtide.jobs.stock.run import StockOptions
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.jobs.upkeep.witness import Witness
from lowtide.jobs.worker.duties import Duties
from lowtide.jobs.worker.fitness import Fitness
from lowtide.jobs.worker.heartbeat import Heartbeat
from lowtide.jobs.worker.intake import Intake
from lowtide.jobs.worker.listener import WAKE, Listener
from lowtide.jobs.worker.messages import LogMessages
from lowtide.jobs.worker.perform import perform
from lowtide.jobs.worker.settlement import Settlement
from lowtide.jobs.worker.slots import Slots
from lowtide.jobs.worker.spool import Spool
from lowtide.jobs.worker.unsettled import Exchange, Settled, Unsettled, settled_in_claim
from lowtide.store import Store
from lowtide.store.failures import Unconfirmed

SHORTLY_S = 5.0  # how long a burst waits for a token or a delay

_RECONNECT_S = 0.25
_LINGER_S = 0.01
# Outcomes and claims share a script only up to this many in all, since it blocks Redis for both.
_MOST_JOINED = 16
_LONGEST_GRACE_IN_BURST_S = 1.5

_Message = tuple[RunningJob, Settlement] | dict[str, Any]


class Engine:
    """Runs jobs of `providers` (default: all) until it is stopped.

    With a `fallback` policy it fails open: while Redis has no policy, it works under that one's
    handlers and no limits.
    """

    def __init__(
        self,
        store: Store,
        host: Host,
        stock: StockOptions,
        *,
        home: Path,
        providers: Sequence[str] | None = None,
        slots: int = 1,
        fallback: FleetPolicy | None = None,
        name: str | None = None,
    ) -> None:
        self.name = name = name or f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self._store, self._host = store, host
        # Signal handlers put into it too, which only SimpleQueue allows.
        self._messages: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        self._listener = Listener(store, name, self._messages.put)
        self._meter = Meter(store, fallback)
        self._witness = Witness(store, name, home)
        self._unsettled = Unsettled(Spool(home), self._note_settled)
        served, fitness = list(providers) if providers else None, Fitness(host)
        shared = Shared(store, Enqueuer(store), self._meter, name_host(home))
        self._log = LogMessages(served)
        self._slots = Slots(slots, partial(perform, host, stock, fitness), self._messages.put)
        self._heartbeat = Heartbeat(
            name, served, self._slots, shared.host_name, has_threads=bool(host.threads)
        )
        self._intake = Intake(
            name,
            served,
            fallback,
            shared,
            self._slots,
            self._unsettled,
            fitness,
            self._witness,
            self._log,
        )
        self._duties = Duties(
            name,
            store,
            host,
            home,
            self._slots,
            self._unsettled,
            self._intake,
            self._heartbeat,
            self._witness,
            partial(self._messages.put, WAKE),
            with_scheduler=stock.with_scheduler,
        )
        self._is_aborted = False
        self._outage: LowtideError | None = None

    def stop(self, *, now: bool = False) -> None:
        """Claim no more, and let running jobs finish unless `now`. Safe in a signal handler."""
        self._messages.put({"command": "abort" if now else "shutdown"})

    def run(
        self,
        *,
        burst: bool = False,
        patience_s: float = SHORTLY_S,
        max_jobs: int | None = None,
        max_idle_s: float | None = None,
        order: Callable[[str], list[str]] | None = None,
    ) -> int:
        """Returns how many jobs it claimed. A burst ends once nothing can start in `patience_s`.

        `order` is told each provider that was served, and gives the order to ask in next.
        """
        self._intake.most_jobs, self._intake.order = max_jobs or math.inf, order
        self._log.began(self.name, self._slots.size)
        self._listener.start()
        try:
            self._loop(burst, patience_s, math.inf if max_idle_s is None else max_idle_s)
        finally:
            self._intake.late.give_all_back()
            self._unsettled.spool()
            self._witness.keep()
            self._listener.close()
            self._slots.close()
            self._host.close()
            self._meter.close()
            self._duties.close(reaches_redis=not self._outage)
        self._log.left(len(self._unsettled))
        return self._intake.claimed

    def _loop(self, burst: bool, patience_s: float, max_idle_s: float) -> None:
        intake = self._intake
        started_at = busy_at = time.monotonic()
        has_caught_up = False
        while True:
            self._exchange()
            if self._slots.busy:
                has_caught_up, busy_at = False, time.monotonic()
            elif self._outage:
                if intake.is_ending:
                    return
                if burst and not self._unsettled:
                    raise self._outage
            elif self._unsettled or intake.late.jobs or intake.claimer.is_unanswered:
                pass
            elif self._duties.is_on_errand and not self._is_aborted:
                pass  # A create that is cut off takes minutes to clear up.
            elif intake.is_ending or time.monotonic() - busy_at > max_idle_s:
                return
            elif burst and self._witness.objection:
                raise LowtideError(self._witness.objection)
            elif burst and not intake.backoff.slots:
                if intake.backoff.wait_s > SHORTLY_S:
                    return
            elif burst and not self._expects_work_within(patience_s):
                if has_caught_up:
                    return
                # The sweep may free jobs, so look once more after it.
                self._duties.catch_up(until=started_at + _LONGEST_GRACE_IN_BURST_S)
                self._duties.beat_soon()
                has_caught_up = True
            self._sleep()

    def _expects_work_within(self, seconds: float) -> bool:
        if self._intake.next_job_in_s <= seconds or not self._messages.empty():
            return True
        return self._duties.has_batches_within(seconds)

    def _sleep(self) -> None:
        """Until something is due, or a message has come. It takes all that have."""
        now = time.monotonic()
        if self._outage:
            wake_at = now + _RECONNECT_S
        elif self._unsettled or self._intake.late.jobs:
            wake_at = now
        else:
            wake_at = min(self._intake.due_at(), self._duties.due_at())
        messages, wait_s = self._messages, wake_at - now
        while wait_s > 0 or not messages.empty():
            try:
                self._take(messages.get(timeout=max(0, wait_s)))
            except queue.Empty:
                return
            while not messages.empty():
                self._take(messages.get())
            wait_s = self._linger_s(wake_at)

    def _linger_s(self, wake_at: float) -> float:
        """How long an outcome waits for those of jobs that have only just started.

        Jobs that end at once then share a round trip, which halves what each costs Redis.
        """
        if not (self._slots.busy and self._unsettled):
            return 0
        youngest = next(reversed(self._slots.busy.values()))
        return min(wake_at, youngest.claim.asked_at + _LINGER_S) - time.monotonic()

    def _take(self, message: _Message) -> None:
        if isinstance(message, tuple):
            job, settlement = message
            self._slots.release(job)
            self._unsettled.add(job, settlement)
            self._intake.ask_soon()
            if "is_host_fault" in settlement:
                self._intake.back_off(job, settlement["error"])
                self._duties.beat_soon()
            if job.claim.is_stock:  # the heartbeat finds the jobs that waited for it
                self._duties.beat_soon()
        elif message is WAKE:
            self._intake.ask_soon()
        else:
            self._obey(message)

    def _obey(self, command: dict[str, Any]) -> None:
        name = command.get("command")
        if name in ("shutdown", "abort") and not self._intake.is_draining:
            self._log.draining(len(self._slots.busy))
            self._intake.drain()
            self._duties.beat_soon()
        self._is_aborted |= name == "abort"
        named_job = command.get("job_id") if name in ("stop-job", "stop-execution") else None
        for job in [*self._slots.busy.values(), *self._intake.late.jobs]:
            execution_id = job.claim.execution_id
            is_meant = command.get("execution_id", execution_id) == execution_id
            if name == "abort":
                job.abort()
            elif (job.id == named_job and is_meant) or name == "kill-horse":
                job.stop()

    def _exchange(self) -> None:
        intake, late = self._intake, self._intake.late
        if late.jobs:  # Alone, since anything else would make it slow.
            self._log.slow_link()
            self._send([(late.call(), late.read)])
            if late.jobs:
                return
        now = time.monotonic()
        intake.recover(now)
        self._duties.tidy(now)

        wanted, with_costs = intake.wanted(), self._log.tells_outcomes or intake.is_tracing
        exchanges = self._unsettled.exchanges(with_costs=with_costs)
        # A full Redis, or one that lacks its replicas, refuses a claim but must take an outcome.
        may_join = bool(exchanges) and not (self._outage or self._store.replicas)
        may_join &= len(self._unsettled) + wanted <= _MOST_JOINED
        if now >= self._duties.due_at():
            exchanges, may_join = self._duties.around(exchanges, now), False
        if claiming := intake.exchange(now, wanted):
            exchanges += [settled_in_claim(exchanges.pop(), claiming) if may_join else claiming]
        if exchanges:
            self._send(exchanges)

    def _send(self, exchanges: list[Exchange]) -> None:
        outage: LowtideError | None = None
        try:
            replies = self._store.run_together([call for call, _ in exchanges])
            for (_, read), reply in zip(exchanges, replies, strict=True):
                if not isinstance(reply, LowtideError):
                    read(reply)
                    continue
                outage = reply
                if isinstance(reply, Unconfirmed) and read == self._intake.read:
                    self._intake.refuse(reply.reply)  # A new primary might hand these out again.
        except LowtideError as error:
            outage = error
        if outage:
            self._intake.late.give_all_back()
            self._unsettled.spool()
        elif self._outage:
            self._listener.reconnect()
        if outage or self._outage:
            self._log.outage(outage)
        self._outage = outage

    def _note_settled(self, settled: Sequence[Settled]) -> None:
        self._heartbeat.count(settled)
        self._log.settled(settled)
