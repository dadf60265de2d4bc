"""What can be done with batches. Their names are the whole fleet's, so this is for operators."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, Any

from lowtide.admission.reasons import RUNNABLE, Reason
from lowtide.base.errors import LowtideError, RedisUnavailable
from lowtide.base.names import check_name
from lowtide.base.units import parse_money
from lowtide.jobs.control.deleting import find_dropped
from lowtide.jobs.control.erasing import was_cut_off
from lowtide.jobs.model.enqueued import Enqueued
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.model.sheet_row import SheetRow
from lowtide.jobs.policy.applied import read_applied
from lowtide.jobs.query import batches
from lowtide.jobs.query.batches import BatchStatus, RowResult
from lowtide.jobs.query.records import NoSuchJob
from lowtide.jobs.query.selection import Selection
from lowtide.jobs.query.why import why
from lowtide.jobs.submit.submit_span import enqueue_traced
from lowtide.jobs.upkeep.sweep import Sweeper, sweep_if_nobody_does
from lowtide.service.caller import Caller
from lowtide.service.deletion import Deletion
from lowtide.service.shared import Shared
from lowtide.service.waits import check_timeout
from lowtide.store import Store

if TYPE_CHECKING:
    from lowtide.jobs.submit.enqueue import NewBatch

_OUR_COLUMNS = ("state", "result", "error", "cost")
_SLOWEST_POLL_S = 0.5
_ITS_TURN = RUNNABLE - {"no_worker", "host"}


@dataclass(frozen=True)
class Results:
    columns: list[str]  # the rows' own, then ours, and then the fields of a result with a schema
    rows: Iterator[dict[str, Any]]  # in input order


@dataclass(frozen=True)
class Batches:
    _store: Store
    _caller: Caller
    _shared: Shared

    def add(
        self,
        requests: Iterable[JobRequest],
        batch: "NewBatch",
        on_stored: Callable[[list[Enqueued], int], None] | None = None,
    ) -> list[Enqueued]:
        """As `Enqueuer.enqueue`."""
        self._caller.must_be_operator()
        enqueue = partial(self._shared.enqueuer.enqueue, batch=batch, on_stored=on_stored)
        return enqueue_traced(enqueue, requests)

    def read(self, name: str) -> BatchStatus:
        name = self._check(name)
        sweep_if_nobody_does(self._store)
        return batches.read_batch(self._store, name)

    def latest(self, limit: int) -> list[BatchStatus]:
        self._caller.must_be_operator()
        sweep_if_nobody_does(self._store)
        return batches.list_batches(self._store, limit)

    def out_of_budget(self) -> Iterator[tuple[BatchStatus, Reason]]:
        """Those that stand still until their own budget is raised."""
        self._caller.must_be_operator()
        for name in batches.names_with_budgets(self._store):
            with suppress(batches.NoSuchBatch, NoSuchJob):
                status = batches.read_batch(self._store, name)
                is_under_way = status.states["running"] or status.states["tracking"]
                if status.first_waiting and not is_under_way:
                    reasons = why(self._store, status.first_waiting).reasons
                    own = (it for it in reasons if it.scope == f"batch:{name}" and it.fix)
                    yield from ((status, it) for it in own)

    def held_by(self, status: BatchStatus) -> Reason | None:
        """What holds its first waiting job, unless that only waits for its turn."""
        self._caller.must_be_operator()
        with suppress(LowtideError):
            reasons = why(self._store, status.first_waiting).reasons if status.first_waiting else ()
            return next((reason for reason in reasons if reason.code not in _ITS_TURN), None)
        return None

    def watch(self, name: str, timeout_s: float | None = None) -> Iterator[BatchStatus]:
        """How it stands, again and again, until it has ended. Raises TimeoutError."""
        watch = BatchWait(self, name, timeout_s)
        while not (status := watch.look()).has_ended:
            yield status
            time.sleep(watch.pause_s())
        yield status

    def results(self, name: str, skip: int = 0) -> Results:
        own = self.read(name).columns
        ours = {column: _name_beside(own, column) for column in _OUR_COLUMNS}
        columns, spread = [*own, *ours.values()], {}
        for field in self._result_fields(name):
            spread[field] = _name_beside(columns, field)
            columns.append(spread[field])

        def to_row(found: RowResult) -> dict[str, Any]:
            row = found.row | {heading: getattr(found, field) for field, heading in ours.items()}
            result = found.result if isinstance(found.result, dict) else {}
            row |= {heading: result.get(field) for field, heading in spread.items()}
            return SheetRow(row, found.row.originals) if isinstance(found.row, SheetRow) else row

        rows = map(to_row, batches.read_results(self._store, name, skip))
        return Results(columns, rows)

    def is_from_workbook(self, name: str) -> bool:
        first = next(batches.read_results(self._store, self._check(name)), None)
        return first is not None and isinstance(first.row, SheetRow)

    def _result_fields(self, name: str) -> list[str]:
        handlers, fields = read_applied(self._store).handlers, list[str]()
        for handler in map(handlers.get, batches.first_handlers(self._store, name)):
            fields += handler.result_fields if handler else []
        return list(dict.fromkeys(fields))

    def set_budget(self, name: str, budget: str | float | Decimal) -> BatchStatus:
        amount = parse_money(budget)
        batches.set_budget(self._store, self._check(name), amount, self._caller.signature)
        return self.read(name)

    def delete(self, name: str) -> None:
        by, its_jobs = self._caller.signature, Selection(batch=self._check(name))
        try:
            batches.delete_batch(self._store, name, by)
        except batches.NoSuchBatch:
            if not (find_dropped(self._store, its_jobs) or was_cut_off(self._store, batch=name)):
                raise
        Sweeper(self._store).catch_up()  # It drops the families, which only go whole.
        dropped = find_dropped(self._store, its_jobs)
        Deletion.plan(self._store, [], dropped, by=by, what=f"batch {name}").make()

    def _check(self, name: str) -> str:
        self._caller.must_be_operator()
        return check_name(name, "batch")


class BatchWait:
    """The steps of a wait for a batch. Whoever takes them sleeps in between."""

    def __init__(self, source: Batches, name: str, timeout_s: float | None) -> None:
        self._batches, self._name, self._timeout_s = source, name, check_timeout(timeout_s)
        patience_s = math.inf if self._timeout_s is None else self._timeout_s
        self._give_up_at = time.monotonic() + patience_s
        self._status: BatchStatus | None = None
        self._pause_s = 0.01

    def look(self) -> BatchStatus:
        began = time.monotonic()
        try:
            self._status = self._batches.read(self._name)
        except RedisUnavailable:
            # The batch outlives a restart of Redis, so a wait for it does too.
            if self._status is None or time.monotonic() >= self._give_up_at:
                raise
        # A batch whose jobs must be counted one by one is slow to read, so it is read less often.
        self._pause_s = max(
            min(self._pause_s * 1.5, _SLOWEST_POLL_S), 4 * (time.monotonic() - began)
        )
        return self._status

    def pause_s(self) -> float:
        """Until the next look. Raises TimeoutError."""
        if (left_s := self._give_up_at - time.monotonic()) <= 0:
            raise TimeoutError(f"Batch {self._name} has not ended after {self._timeout_s:g} s.")
        return min(self._pause_s, left_s)


def _name_beside(own: list[str], column: str) -> str:
    """The heading for one of our columns, which gets a prefix if the rows have its name."""
    while column.casefold() in map(str.casefold, own):
        column = f"lowtide_{column}"
    return column
