"""The worker's loop. It sends Redis all that is due in one round trip, so no slot waits for it."""

import math
import queue
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from lowtide.admission.usage import NOTHING_USED
from lowtide.base.errors import LowtideError
from lowtide.jobs.kinds.host import Host
from lowtide.jobs.meter.batching.courier import Courier
from lowtide.jobs.meter.meter import Meter
from lowtide.jobs.model import tracing
from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.model.session import name_host
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.records import Fields, is_remembered
from lowtide.jobs.running.job import RunningJob, Shared
from lowtide.jobs.stock.run import StockOptions
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.jobs.upkeep.sweep import Sweeper
from lowtide.jobs.upkeep.witness import Witness
from lowtide.jobs.worker.backoff import Backoff
from lowtide.jobs.worker.claims import TOO_LATE, Claimer
from lowtide.jobs.worker.eraser import Eraser
from lowtide.jobs.worker.fitness import Fitness
from lowtide.jobs.worker.heartbeat import Heartbeat
from lowtide.jobs.worker.late import LateClaims
from lowtide.jobs.worker.listener import WAKE, Listener
from lowtide.jobs.worker.messages import LogMessages
from lowtide.jobs.worker.perform import perform
from lowtide.jobs.worker.settlement import GIVEN_BACK, Settlement, to_settlement
from lowtide.jobs.worker.slots import Slots
from lowtide.jobs.worker.spans import begin_span
from lowtide.jobs.worker.spool import Spool
from lowtide.jobs.worker.unsettled import Exchange, Unsettled, settled_in_claim, ship_logs
from lowtide.store import Call, Store
from lowtide.store.failures import Unconfirmed

LOOK_EVERY_S = 0.5  # redis-cli and stock producers wake nobody
SHORTLY_S = 5.0  # how long a burst waits for a token or a delay

_RECONNECT_S = 0.25
_LINGER_S = 0.01
# Outcomes and claims share a script only up to this many in all, since it blocks Redis for both.
_MOST_JOINED = 16
_TIDY_EVERY_S = 60.0
_LONGEST_GRACE_IN_BURST_S = 1.5
_TOO_LATE = Outcome("put_back", error=TOO_LATE, usage=NOTHING_USED)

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
        self.name = name or f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self._store = store
        self._host = host
        self._providers = list(providers) if providers else None
        # Signal handlers put into it too, which only SimpleQueue allows.
        self._messages: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        self._meter = Meter(store, fallback)
        host_name = name_host(home)
        self._shared = Shared(store, Enqueuer(store), self._meter, host_name)
        self._fitness = Fitness(host)
        perform_here = partial(perform, host=host, stock=stock, fitness=self._fitness)
        self._stock = stock
        self._slots = Slots(slots, perform_here, self._messages.put)
        self._claimer = Claimer(self.name, fallback=fallback, host=host_name)
        self._late = LateClaims(self._start, self._give_back, fail_open=fallback is not None)
        self._backoff = Backoff(slots)
        self._unsettled = Unsettled(Spool(home), self._note_settled)
        self._heartbeats = Heartbeat(
            self.name, self._providers, self._slots, host_name, has_threads=bool(host.threads)
        )
        self._listener = Listener(store, self.name, self._messages.put)
        self._sweeper = Sweeper(store)
        self._courier = Courier(store, self.name)
        self._witness = Witness(store, self.name, home)
        self._eraser = Eraser(store, home)
        self._log = LogMessages(self._providers)

        self._claim_at = self._heartbeat_at = self._sweep_at = self._tidy_at = 0.0
        self._witness_at = 0.0
        self._claimed, self._most_jobs = 0, math.inf
        self._order: Callable[[str], list[str]] | None = None
        self._patience_s = SHORTLY_S
        self._is_out_of_work = False
        self._is_tracing = False
        self._is_draining = self._is_aborted = False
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
        self._most_jobs, self._order = max_jobs or math.inf, order
        self._patience_s = patience_s
        self._log.began(self.name, self._slots.size)
        self._listener.start()
        try:
            self._loop(burst, math.inf if max_idle_s is None else max_idle_s)
        finally:
            self._late.give_all_back()
            self._unsettled.spool()
            self._witness.keep()
            self._listener.close()
            self._slots.close()
            self._host.close()
            self._meter.close()
            self._eraser.close()
            if not self._outage:
                with suppress(LowtideError):
                    self._store.run_together([self._heartbeat(is_leaving=True)])
        self._log.left(len(self._unsettled))
        return self._claimed

    def _loop(self, burst: bool, max_idle_s: float) -> None:
        started_at = busy_at = time.monotonic()
        has_caught_up = False
        while True:
            self._exchange()
            if self._slots.busy:
                has_caught_up, busy_at = False, time.monotonic()
            elif self._outage:
                if self._is_ending:
                    return
                if burst and not self._unsettled:
                    raise self._outage
            elif self._unsettled or self._late.jobs or self._claimer.is_unanswered:
                pass
            elif self._courier.is_busy and not self._is_aborted:
                pass  # A create that is cut off takes minutes to clear up.
            elif self._is_ending or time.monotonic() - busy_at > max_idle_s:
                return
            elif burst and self._witness.objection:
                raise LowtideError(self._witness.objection)
            elif burst and not self._backoff.slots:
                if self._backoff.wait_s > SHORTLY_S:
                    return
            elif burst and self._is_out_of_work and not self._has_batches_shortly:
                if has_caught_up:
                    return
                # The sweep may free jobs, so look once more after it.
                self._catch_up(until=started_at + _LONGEST_GRACE_IN_BURST_S)
                has_caught_up, self._claim_at, self._heartbeat_at = True, 0, 0
            self._sleep()

    def _catch_up(self, until: float) -> None:
        with suppress(LowtideError):
            self._sweeper.catch_up()
            while self._sweeper.is_in_grace and time.monotonic() < until:
                time.sleep(0.1)
                self._sweeper.catch_up()

    def _sleep(self) -> None:
        now = time.monotonic()
        if self._outage:
            wake_at = now + _RECONNECT_S
        elif self._unsettled or self._late.jobs:
            wake_at = now
        else:
            claim_at = self._claim_at if self._wanted() else math.inf
            wake_at = min(claim_at, self._heartbeat_at, self._sweep_at, self._backoff.step_at)
        with suppress(queue.Empty):
            self._take(self._messages.get(timeout=max(0, wake_at - now)))
            while True:
                self._take(self._messages.get(timeout=self._linger_s(wake_at)))

    def _linger_s(self, wake_at: float) -> float:
        """How long an outcome waits for those of jobs that have only just started.

        Jobs that end at once then share a round trip, which halves what each costs Redis.
        """
        if not (self._unsettled and self._slots.busy):
            return 0
        youngest = next(reversed(self._slots.busy.values()))
        return max(0, min(wake_at, youngest.claim.asked_at + _LINGER_S) - time.monotonic())

    def _take(self, message: _Message) -> None:
        if isinstance(message, tuple):
            job, settlement = message
            self._slots.release(job)
            if settlement.get("is_host_fault"):
                self._back_off(job, settlement["error"])
            self._unsettled.add(job, settlement)
            if job.claim.is_stock:  # the heartbeat finds the jobs that waited for it
                self._heartbeat_at = 0
            self._claim_at = 0
        elif message is WAKE:
            self._claim_at = 0
        else:
            self._obey(message)

    def _back_off(self, job: RunningJob, cause: str) -> None:
        self._claimed -= not job.claim.is_poll
        self._backoff.note_fault(cause, running=len(self._slots.busy), asked_at=job.claim.asked_at)
        self._heartbeat_at = 0

    def _obey(self, command: dict[str, Any]) -> None:
        name = command.get("command")
        if name in ("shutdown", "abort") and not self._is_draining:
            self._is_draining, self._heartbeat_at = True, 0
            self._log.draining(len(self._slots.busy))
            self._late.give_all_back()
        self._is_aborted |= name == "abort"
        named_job = command.get("job_id") if name in ("stop-job", "stop-execution") else None
        for job in [*self._slots.busy.values(), *self._late.jobs]:
            execution_id = job.claim.execution_id
            is_meant = command.get("execution_id", execution_id) == execution_id
            if name == "abort":
                job.abort()
            elif (job.id == named_job and is_meant) or name == "kill-horse":
                job.stop()

    @property
    def _is_ending(self) -> bool:
        return self._is_draining or self._claimed >= self._most_jobs

    @property
    def _has_batches_shortly(self) -> bool:
        return self._sweeper.has_provider_batches and self._courier.has_work_within(
            self._patience_s
        )

    def _wanted(self) -> int:
        if self._is_ending or self._witness.objection or not self._witness.has_looked:
            return 0
        return max(0, self._backoff.slots - len(self._slots.busy))

    def _exchange(self) -> None:
        if self._late.jobs:  # Alone, since anything else would make it slow.
            self._log.slow_link()
            self._send([(self._late.call(), self._late.read)])
            if self._late.jobs:
                return
        now = time.monotonic()
        if now >= self._backoff.step_at:
            self._backoff.step()
            self._claim_at = 0
        self._log.host_fault(self._backoff.cause)
        if now >= self._tidy_at:
            self._tidy_at = now + _TIDY_EVERY_S
            self._unsettled.adopt_spooled()
            tidy = partial(self._host.tidy, partial(is_remembered, self._store))
            with suppress(RuntimeError):  # The host has no room for a thread.
                threading.Thread(target=tidy, name="lowtide-tidy", daemon=True).start()

        exchanges = self._unsettled.exchanges(
            with_costs=self._log.tells_outcomes or self._is_tracing
        )
        # A full Redis, or one that lacks its replicas, refuses a claim but must take an outcome.
        may_join = bool(exchanges) and not (self._outage or self._store.replicas)
        may_join &= len(self._unsettled) + self._wanted() <= _MOST_JOINED
        if now >= self._heartbeat_at:
            may_join = False
            if now >= self._witness_at:  # First, since outcomes count differently after a setback.
                exchanges.insert(0, (self._witness.call(), self._read_witness))
            exchanges += [(self._heartbeat(), self._read_heartbeat)]
            exchanges += ship_logs(self._slots.busy.values())
        if now >= self._sweep_at:
            may_join = False
            exchanges += [(self._sweeper.call(), self._read_sweep)]
            if self._sweeper.has_provider_batches:
                may_take = self._witness.has_looked and not (
                    self._is_ending or self._witness.objection
                )
                taking = self._courier.call(self._providers, self._unable(), may_take=may_take)
                exchanges += [(taking, self._courier.read)]
        if self._claimer.is_unanswered or (self._wanted() and now >= self._claim_at):
            script, request = self._claimer.call(self._wanted(), self._providers, self._unable())
            claiming = ((script, {**request, "mark": self._witness.mark}), self._read_claims)
            exchanges += [settled_in_claim(exchanges.pop(), claiming) if may_join else claiming]
        if exchanges:
            self._send(exchanges)

    def _send(self, exchanges: list[Exchange]) -> None:
        outage: LowtideError | None = None
        try:
            replies = self._store.run_together([call for call, _ in exchanges])
            for (_, read), reply in zip(exchanges, replies, strict=True):
                if isinstance(reply, LowtideError):
                    outage = reply
                else:
                    read(reply)
                if isinstance(reply, Unconfirmed) and read == self._read_claims:
                    # After a failover, the new primary might hand these out again.
                    for claim in self._claimer.read(reply.reply).claims:
                        self._give_back(RunningJob(claim, self._shared), GIVEN_BACK)
        except LowtideError as error:
            outage = error
        if outage:
            self._late.give_all_back()
            self._unsettled.spool()
        elif self._outage:
            self._listener.reconnect()
        self._outage = outage
        self._log.outage(outage)

    def _unable(self) -> dict[str, str]:
        unable = self._fitness.unable(self._claimer.policy)
        if self._providers:
            unable = {k: lack for k, lack in unable.items() if k.split(":")[0] in self._providers}
        self._log.lacks(unable)
        return unable

    def _heartbeat(self, *, is_leaving: bool = False) -> Call:
        return self._heartbeats.call(
            [*self._slots.busy.values(), *self._unsettled.jobs],
            self._providers or self._claimer.policy.provider_names,
            self._unable(),
            host_fault=self._witness.objection or self._backoff.cause or self._host.fault(),
            is_draining=self._is_ending,
            is_leaving=is_leaving,
        )

    def _read_heartbeat(self, reply: Any) -> None:
        self._heartbeat_at = time.monotonic() + min(LOOK_EVERY_S, reply["lease_ms"] / 6000)
        self._eraser.hear(reply["deletions"])
        for execution_id in reply["stop"]:
            if job := self._slots.busy.get(execution_id):
                job.stop()
        owed, with_scheduler = reply["maintenance"], self._stock.with_scheduler
        if owed["ended"] or owed["ready"] or (owed["due"] and with_scheduler):
            from lowtide.jobs.stock.maintenance import maintain  # RQ is slow to import

            maintain(self._store, owed, with_scheduler=with_scheduler)
            self._messages.put(WAKE)

    def _read_sweep(self, reply: Any) -> None:
        self._sweep_at = min(time.monotonic() + self._sweeper.read(reply), self._heartbeat_at)

    def _read_witness(self, reply: Any) -> None:
        # It goes with the heartbeats, which stock jobs bring forward, but need not go with each.
        self._witness_at = time.monotonic() + self._witness.read(reply) / 2

    def _read_claims(self, reply: Any) -> None:
        answer = self._claimer.read(reply)
        if answer.claims and (event_id := reply[0].get("event")):
            self._witness.saw_event(event_id)
        self._is_tracing = self._is_tracing or tracing.is_on()  # A job's module may set it up.
        wait_s = math.inf if answer.wait_s is None else answer.wait_s
        # Looking when the heartbeat is due makes one round trip of the two.
        alarm_at = math.inf if answer.is_covered else time.monotonic() + wait_s
        self._claim_at = min(alarm_at, self._heartbeat_at)
        self._is_out_of_work = (
            not answer.claims and wait_s > self._patience_s and self._messages.empty()
        )
        self._late.receive([RunningJob(claim, self._shared) for claim in answer.claims])
        self._log.policy(answer.problem, self._claimer.policy)

    def _start(self, job: RunningJob) -> None:
        if self._is_tracing:
            begin_span(job)
        self._slots.start(job)
        if not job.claim.is_poll:
            self._log.started(job)
            self._claimed += 1
        if self._order:
            self._providers = self._order(job.claim.job.lane.provider)

    def _give_back(self, job: RunningJob, outcome: Outcome = _TOO_LATE) -> None:
        self._unsettled.add(job, to_settlement(job.claim, outcome))
        self._claim_at = 0

    def _note_settled(
        self, job: RunningJob, settlement: Settlement, state: str, cost: Fields
    ) -> None:
        self._heartbeats.count(job, settlement["state"])
        self._log.settled(job, settlement, state, cost)
