"""What a worker does by the clock: its heartbeat, its share of the fleet's upkeep, and tidying."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from lowtide.base.errors import LowtideError
from lowtide.jobs.kinds.host import Host
from lowtide.jobs.meter.batching.courier import Courier
from lowtide.jobs.query.records import is_remembered
from lowtide.jobs.upkeep.sweep import Sweeper
from lowtide.jobs.upkeep.witness import Witness
from lowtide.jobs.worker.eraser import Eraser
from lowtide.jobs.worker.heartbeat import Heartbeat
from lowtide.jobs.worker.intake import Intake
from lowtide.jobs.worker.slots import Slots
from lowtide.jobs.worker.unsettled import Exchange, Unsettled, ship_logs
from lowtide.store import Call, Store

_BEAT_EVERY_S = 0.5  # A claim goes with each, since redis-cli and stock producers wake nobody.
_TIDY_EVERY_S = 60.0


class Duties:
    """Used from the worker's thread only. `wake` is called when it may have freed jobs."""

    def __init__(
        self,
        worker: str,
        store: Store,
        host: Host,
        home: Path,
        slots: Slots,
        unsettled: Unsettled,
        intake: Intake,
        heartbeat: Heartbeat,
        witness: Witness,
        wake: Callable[[], None],
        *,
        with_scheduler: bool,
    ) -> None:
        self._store, self._host, self._slots, self._unsettled = store, host, slots, unsettled
        self._intake, self._heartbeat, self._witness = intake, heartbeat, witness
        self._wake, self._with_scheduler = wake, with_scheduler
        self._sweeper = Sweeper(store)
        self._courier = Courier(store, worker)
        self._eraser = Eraser(store, home)
        self._beat_at = self._witness_at = self._sweep_at = self._tidy_at = 0.0

    @property
    def is_on_errand(self) -> bool:
        return self._courier.is_busy

    def has_batches_within(self, seconds: float) -> bool:
        return self._sweeper.has_provider_batches and self._courier.has_work_within(seconds)

    def due_at(self) -> float:
        return min(self._beat_at, self._sweep_at)

    def beat_soon(self) -> None:
        self._beat_at = 0

    def tidy(self, now: float) -> None:
        if now >= self._tidy_at:
            self._tidy_at = now + _TIDY_EVERY_S
            self._unsettled.adopt_spooled()
            tidy = partial(self._host.tidy, partial(is_remembered, self._store))
            with suppress(RuntimeError):  # The host has no room for a thread.
                threading.Thread(target=tidy, name="lowtide-tidy", daemon=True).start()

    def around(self, settling: list[Exchange], now: float) -> list[Exchange]:
        """All that is due, with the worker's outcomes in their place among it."""
        exchanges, intake = settling.copy(), self._intake
        if now >= self._beat_at:
            if now >= self._witness_at:  # First, since outcomes count differently after a setback.
                exchanges.insert(0, (self._witness.call(), self._read_witness))
            exchanges += [(self._beat(), self._read_beat), *ship_logs(self._slots.busy.values())]
            intake.ask_soon()
        if now >= self._sweep_at:
            exchanges += [(self._sweeper.call(), self._read_sweep)]
            if self._sweeper.has_provider_batches:
                may_take = intake.may_take_work
                taking = self._courier.call(intake.providers, intake.unable(), may_take=may_take)
                exchanges += [(taking, self._courier.read)]
        return exchanges

    def catch_up(self, until: float) -> None:
        """Sweeps to the end, and waits that long for the fleet's grace to pass."""
        with suppress(LowtideError):
            self._sweeper.catch_up()
            while self._sweeper.is_in_grace and time.monotonic() < until:
                time.sleep(0.1)
                self._sweeper.catch_up()

    def close(self, *, reaches_redis: bool) -> None:
        self._eraser.close()
        if reaches_redis:
            with suppress(LowtideError):
                self._store.run_together([self._beat(is_leaving=True)])

    def _beat(self, *, is_leaving: bool = False) -> Call:
        intake = self._intake
        return self._heartbeat.call(
            [*self._slots.busy.values(), *self._unsettled.jobs],
            intake.providers or intake.claimer.policy.provider_names,
            intake.unable(),
            host_fault=self._witness.objection or intake.backoff.cause or self._host.fault(),
            is_draining=intake.is_ending,
            is_leaving=is_leaving,
        )

    def _read_beat(self, reply: Any) -> None:
        self._beat_at = time.monotonic() + min(_BEAT_EVERY_S, reply["lease_ms"] / 6000)
        self._eraser.hear(reply["deletions"])
        for execution_id in reply["stop"]:
            if job := self._slots.busy.get(execution_id):
                job.stop()
        owed = reply["maintenance"]
        if owed["ended"] or owed["ready"] or (owed["due"] and self._with_scheduler):
            from lowtide.jobs.stock.maintenance import maintain  # RQ is slow to import

            maintain(self._store, owed, with_scheduler=self._with_scheduler)
            self._wake()

    def _read_sweep(self, reply: Any) -> None:
        self._sweep_at = min(time.monotonic() + self._sweeper.read(reply), self._beat_at)

    def _read_witness(self, reply: Any) -> None:
        # It goes with the heartbeats, which stock jobs bring forward, but need not go with each.
        self._witness_at = time.monotonic() + self._witness.read(reply) / 2
