"""Storing jobs. Every producer, from the command line to the dispatcher, ends here."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

from lowtide.base.errors import LowtideError, UsageError
from lowtide.base.units import parse_money, to_micros
from lowtide.jobs.model.enqueued import Enqueued
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.policy.applied import read_applied
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.submit.checked import CheckedJobs
from lowtide.jobs.submit.family import check_awaited, do_chores
from lowtide.jobs.submit.pool import Picker
from lowtide.jobs.submit.prepare import Prepared, Preparer
from lowtide.jobs.submit.tenant_budgets import Smallest, TenantBudgets
from lowtide.store import RAW, Script, Store
from lowtide.store.failures import Unconfirmed

_ENQUEUE = Script("jobs/enqueue")
_ENQUEUE_REPLIES = Script("jobs/enqueue_replies")


@dataclass(frozen=True, slots=True)
class NewBatch:
    """Makes a batch of the jobs. Its name, if it has one, is their option `batch`."""

    budget: Decimal | None = None
    notify_once: bool = False
    skips_known_rows: bool = False  # those without a key that the batch of that name has already

    @classmethod
    def of(cls, budget: str | float | Decimal | None, notify_once: bool) -> "NewBatch":
        return cls(None if budget is None else parse_money(budget), bool(notify_once))


class BadRequest(UsageError):
    """One job of those given is wrong; `index` says which."""

    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index


class _PolicyChanged(Exception):
    pass


class _StoppedClock:
    """Asks Redis once at most, so that 09:00 is the same day for every row."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._now: datetime | None = None

    def now(self) -> datetime:
        self._now = self._now or self._store.now()
        return self._now


class _Known(NamedTuple):
    """What jobs are checked against. The script says if it is out of date."""

    revision: str | None
    preparer: Preparer
    budgets: Smallest


class Enqueuer:
    """Keeps the applied policy between calls, so that storing a job takes one round trip."""

    def __init__(self, store: Store, local_policy: FleetPolicy | None = None) -> None:
        self._store = store
        self._local_policy = local_policy
        self._known: _Known | None = None

    def enqueue(
        self,
        requests: Iterable[JobRequest],
        *,
        parent: dict[str, str] | None = None,
        batch: NewBatch | None = None,
        on_stored: Callable[[list[Enqueued], int], None] | None = None,
    ) -> list[Enqueued]:
        """Check every job, then store them. Several get a tally. `requests` may be read again.

        `parent` has the job and the execution that spawn them. `on_stored` takes each piece and
        the number of all jobs, and then none is returned, so that they need not fit in memory.
        """
        stored: list[Enqueued] = []
        while True:
            is_fresh = self._known is None
            revision, preparer, budgets = self._known or self._refresh()
            tenants = TenantBudgets(self._store, budgets)
            try:
                with closing(CheckedJobs(bool(batch and batch.skips_known_rows))) as jobs:
                    picker = Picker(self._store, preparer.handlers, requests)
                    has_awaited = self._check(jobs, preparer, picker, tenants, requests, batch)
                    basis = {"expects": revision or "", "budgets": tenants.for_script()}
                    for piece in self._store_all(jobs, basis, parent, batch):
                        if on_stored:
                            on_stored(piece, jobs.count)
                        else:
                            stored += piece
                if has_awaited:
                    do_chores(self._store)
                return stored
            except UsageError:
                # The handler, the provider or a budget may be newer than what we know.
                if is_fresh or (self._refresh().revision == revision and not tenants.assumed):
                    raise
            except _PolicyChanged:
                self._known = None

    def dry_run(
        self, requests: Iterable[JobRequest], batch: NewBatch
    ) -> Iterator[tuple[Prepared, bool]]:
        """Check every job, and store none. Yields each with whether it has a job already."""
        preparer = self._refresh().preparer
        with closing(CheckedJobs(batch.skips_known_rows)) as jobs:
            picker = Picker(self._store, preparer.handlers, ())
            self._check(jobs, preparer, picker, TenantBudgets(self._store, {}), requests, batch)
            request = {"check_only": True, "batch": _describe(jobs, batch)}
            for start, piece in jobs.pieces():
                known = [False] * len(piece)
                if jobs.has_keys or jobs.batch_name or not start:
                    size = {} if start else {"size": jobs.count}
                    known = self._send(start, piece, request | size)
                for job, is_known in zip(piece, known, strict=True):
                    yield job, is_known or "repeats" in job.wanted

    def _refresh(self) -> _Known:
        applied = read_applied(self._store)
        preparer = Preparer(applied.policy, self._local_policy)
        self._known = known = _Known(applied.revision, preparer, {})
        return known

    def _check(
        self,
        jobs: CheckedJobs,
        preparer: Preparer,
        picker: Picker,
        tenants: TenantBudgets,
        requests: Iterable[JobRequest],
        batch: NewBatch | None,
    ) -> bool:
        """Fills `jobs`. Returns whether any of them waits for others."""
        waiting: dict[int, JobRequest] = {}  # The rows of a file all wait for the same jobs.
        budget = batch.budget if batch else None
        clock = _StoppedClock(self._store)
        for index, request in enumerate(requests):
            try:
                job = preparer.prepare(request, picker.pick(request), budget, tenants, clock.now)
                jobs.add(request, job)
            except UsageError as error:
                raise BadRequest(index, str(error)) from None
            if after := request.options.get("after"):
                waiting[id(after)] = request
        return bool(waiting) and check_awaited(self._store, list(waiting.values()))

    def _store_all(
        self,
        jobs: CheckedJobs,
        basis: dict[str, Any],
        parent: dict[str, str] | None,
        batch: NewBatch | None,
    ) -> Iterator[list[Enqueued]]:
        # A clash of keys in a later piece would leave the jobs half stored, so those pieces are
        # checked beforehand. The first is checked as it is stored.
        for start, piece in jobs.pieces() if jobs.has_keys else ():
            if start and any("fingerprint" in job.wanted for job in piece):
                self._send(start, piece, {"check_only": True})

        group = _describe(jobs, batch)
        name = group["name"] if group else None
        shared = {
            "parent": parent,
            "tally": name or secrets.token_hex(8) if jobs.count > 1 else None,
        }
        for start, piece in jobs.pieces():
            request: dict[str, Any] = shared | {"is_last": start + len(piece) == jobs.count}
            request["batch"] = group
            if not start:
                request |= {"size": jobs.count, **basis}
            try:
                answers = self._send(start, piece, request)
            except LowtideError as error:
                if not start:
                    raise
                message = f"{error} The first {start} of {jobs.count} jobs are stored"
                raise LowtideError(message + f", in batch {name}" * bool(name) + ".") from error
            stored = [Enqueued(id_, state, known, name) for id_, state, known in answers]
            if group:
                is_new = group.get("has_new_jobs") or not all(job.duplicate for job in stored)
                group = {"name": name, "has_new_jobs": is_new}
            yield stored

    def _send(self, start: int, piece: list[Prepared], request: dict[str, Any]) -> Any:
        request["jobs"] = [job.wanted for job in piece]
        if "check_only" not in request:
            request[RAW] = [job.payload for job in piece]
        has_replies = any("replies_to" in job.wanted for job in piece)
        try:
            reply = self._store.run(_ENQUEUE_REPLIES if has_replies else _ENQUEUE, request)
        except Unconfirmed as error:
            advice = "Check `lowtide list` before you add it again, unless it has a key."
            raise Unconfirmed(f"{error} {advice}") from error
        if "jobs" in reply:
            return reply["jobs"]
        if "stale" in reply:
            raise _PolicyChanged
        if "no_batch" in reply:
            raise UsageError(f"{request['batch']['name']} {reply['no_batch']}. Take another name.")
        if "no_child" in reply:
            raise UsageError(f"No child was added: {reply['no_child']}.")
        if "no_reply" in reply:
            asked = piece[reply["index"]].wanted["replies_to"]["job"]
            raise BadRequest(start + reply["index"], f"Job {asked} {reply['no_reply']}.")
        if "backlog_full" in reply:
            raise LowtideError(
                f"The backlog would pass its limit of {reply['backlog_full']:,} jobs. "
                "Let it drain, or raise `max_backlog`."
            )
        raise BadRequest(
            start + reply["index"],
            f"The key belongs to job {reply['conflict']}, which has other arguments. "
            "Use a new key for new work.",
        )


def _describe(jobs: CheckedJobs, batch: NewBatch | None) -> dict[str, Any] | None:
    """The batch as the script takes it; None if the jobs are in none."""
    if not (batch or jobs.batch_name):
        return None
    described: dict[str, Any] = {
        "name": jobs.batch_name or secrets.token_hex(8),
        "is_named": bool(jobs.batch_name),
    }
    if batch and batch.budget is not None:
        described["budget"] = to_micros(batch.budget)
    columns = [column.encode(errors="replace").decode() for column in jobs.columns]
    return described | {"notify_once": bool(batch and batch.notify_once), "columns": columns}
