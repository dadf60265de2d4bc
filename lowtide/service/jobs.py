"""What can be done with jobs.

Where no worker or dispatcher runs, nothing would notice a lost lease or a passed deadline. So
whatever tells a job's state sweeps first in that case.
"""

import queue
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal, TypeVar

from lowtide.base.errors import UsageError, quoted
from lowtide.base.units import parse_money
from lowtide.jobs.control import control
from lowtide.jobs.control.control import UNSEEN, Edit, Seen, is_function
from lowtide.jobs.in_job.reporting import parse_count
from lowtide.jobs.model.enqueued import Enqueued
from lowtide.jobs.model.payload import Call, read_call
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.policy.applied import read_applied
from lowtide.jobs.query.records import (
    JobRecord,
    check_state,
    fetch,
    fetch_many,
    fetch_with_result,
    list_parked,
    read_log,
    to_record,
)
from lowtide.jobs.query.selection import Cursor, select
from lowtide.jobs.query.why import Why, why
from lowtide.jobs.query.workers import has_threads
from lowtide.jobs.submit.family import Family, read_family
from lowtide.jobs.submit.reply import last_reply, reply_to
from lowtide.jobs.submit.submit_span import enqueue_traced
from lowtide.jobs.upkeep.sweep import sweep_if_nobody_does
from lowtide.service.caller import Caller
from lowtide.service.selectors import Selectors, check_selectors
from lowtide.service.shared import Shared
from lowtide.service.waits import End, Waits, check_timeout, describe_unended, result_of
from lowtide.store import Store

T = TypeVar("T")


@dataclass(frozen=True)
class Page:
    jobs: list[JobRecord]
    cursor: str | None  # for the next page; None if this is the last


class JobPage(list[T]):
    """A list, whose `cursor` asks for the next page. That of the last page is None."""

    def __init__(self, jobs: Iterable[T], cursor: str | None) -> None:
        super().__init__(jobs)
        self.cursor = cursor


@dataclass(frozen=True)
class Jobs:
    _store: Store
    _caller: Caller
    _shared: Shared

    def submit(self, requests: Sequence[JobRequest]) -> list[Enqueued]:
        for request in requests:
            self._caller.sign(request)
        return enqueue_traced(self._shared.enqueuer.enqueue, requests)

    def page(self, selectors: Selectors, limit: int | None, cursor: str | None = None) -> Page:
        """The latest to change come first. `cursor` is that of the page before."""
        if limit is not None and (type(limit) is not int or limit < 0):
            raise UsageError(f"The limit is a number of jobs, not {quoted(limit)}.")
        wanted = check_selectors(self._store, self._caller, selectors)
        place = Cursor() if cursor is None else Cursor.parse(cursor)
        sweep_if_nobody_does(self._store)
        jobs: dict[str, JobRecord] = {}  # One that changes while we read may be met twice.
        for fields, after in select(self._store, wanted, place, limit and limit + 1):
            if len(jobs) == limit:
                return Page(list(jobs.values()), str(place))
            jobs[fields["id"]], place = self._caller.view(to_record(fields)), after
        return Page(list(jobs.values()), None)

    def parked(self) -> list[JobRecord]:
        """Oldest first."""
        return [self._caller.view(j) for j in list_parked(self._store) if self._caller.may_see(j)]

    def read_many(self, job_ids: Sequence[str]) -> list[JobRecord]:
        """Those of the jobs that are still kept."""
        return [self._caller.view(job) for job in fetch_many(self._store, job_ids)]

    def read(self, job_id: str) -> JobRecord:
        sweep_if_nobody_does(self._store)
        return self._caller.view(fetch(self._store, job_id))

    def read_with_result(self, job_id: str, *, sweep: bool = True) -> tuple[JobRecord, Any]:
        if sweep:
            sweep_if_nobody_does(self._store)
        job, result = fetch_with_result(self._store, job_id)
        return self._caller.view(job), result

    def why(self, job_id: str) -> Why:
        sweep_if_nobody_does(self._store)
        answer = why(self._store, job_id)
        reasons = self._caller.view_reasons(answer.reasons)
        return replace(answer, job=self._caller.view(answer.job), reasons=reasons)

    def family(self, job_id: str) -> Family:
        """A family has one tenant, so whoever may see one member may see all."""
        found = read_family(self._store, self.read(job_id).id)
        return replace(found, members=[(n, self._caller.view(job)) for n, job in found.members])

    def log(self, job_id: str, offset: int = 0) -> tuple[bytes, bool]:
        """Its output from `offset`, and whether the job has ended, so that there is no more."""
        has_ended = self.read(job_id).receipt is not None
        return read_log(self._store, job_id, offset), has_ended

    def call(self, job_id: str) -> Call | None:
        """The function and the arguments that it was given. None if they cannot be read."""
        return read_call(self._store, self.read(job_id).id)

    def wait(self, job_id: str, timeout_s: float | None) -> Any:
        """The return value. Raises JobFailed, or TimeoutError, which leaves the job as it is."""
        patience_s = check_timeout(timeout_s)
        job, result = self.read_with_result(job_id, sweep=False)
        if not job.receipt and patience_s != 0:
            end = self._waits.watch(job.id, exists=True)
            try:
                job, result = end.result(patience_s)
            except TimeoutError:  # It may have ended just now. If not, the error names its state.
                job, result = fetch_with_result(self._store, job.id)
            finally:
                end.cancel()
            job = self._caller.view(job)
        return result_of(job, result, timeout_s)

    def as_completed(self, job_ids: Sequence[str], timeout_s: float | None) -> Iterator[str]:
        """Each id once its job has ended. Raises TimeoutError if that takes longer for any."""
        patience_s, waits = check_timeout(timeout_s), self.waits
        give_up_at = time.monotonic() + (patience_s or 0)
        ended: queue.SimpleQueue[End] = queue.SimpleQueue()
        left: dict[End, str] = {}
        try:
            for job_id in job_ids:
                left[end := waits.watch(job_id)] = job_id
                end.add_done_callback(ended.put)
            while left:
                left_s = None if patience_s is None else max(0, give_up_at - time.monotonic())
                try:
                    end = ended.get(timeout=left_s)
                except queue.Empty:
                    break
                end.result()
                yield left.pop(end)
        finally:
            for end in left:
                end.cancel()
        yield from (last := self.ended_among(list(left.values())))
        if len(last) < len(left):
            raise TimeoutError(describe_unended(len(left) - len(last), timeout_s))

    def ended_among(self, job_ids: Sequence[str]) -> list[str]:
        return [job.id for job in self.read_many(job_ids) if job.receipt]

    @property
    def waits(self) -> Waits:
        """For operators only, since a wait gives the job as it is, whichever tenant's that is."""
        self._caller.must_be_operator()
        return self._waits

    @cached_property
    def _waits(self) -> Waits:
        return Waits(self._store)

    def cancel(self, job_id: str, seen: Seen = UNSEEN) -> JobRecord:
        job = control.cancel(self._store, self.read(job_id).id, **self._deciding(seen))
        return self._caller.view(job)

    def may_run_on(self, job: JobRecord) -> bool:
        """Whether a canceled job may be a plain function in a thread, which nothing can stop."""
        if job.state != "running" or job.is_stock:
            return False
        worker = fetch(self._store, job.id).worker  # A tenant's view of the job lacks it.
        return has_threads(self._store, worker or "") and is_function(self._store, job)

    def retry(self, job_id: str, seen: Seen = UNSEEN, *, fresh: bool = False) -> JobRecord:
        self._caller.must_be_operator()
        return control.retry(self._store, self.read(job_id).id, fresh=fresh, **self._deciding(seen))

    def edit(self, job_id: str, changes: Edit, seen: Seen = UNSEEN) -> JobRecord:
        self._caller.must_be_operator()
        return control.edit(self._store, self.read(job_id).id, changes, **self._deciding(seen))

    def reply(
        self, job_id: str, text: str, *, key: str | None = None, if_version: str | None = None
    ) -> Enqueued:
        """Add a job that goes on in the session of this one, or of its last reply.

        With `if_version` it answers this job or none, since a later one may ask something else.
        """
        job = self.read(job_id)
        if if_version is None:
            job = last_reply(self._store, job)
        elif if_version != job.version:
            raise control.Stale(job)
        self._caller.check_reply(job, read_applied(self._store).handlers)
        request = reply_to(self._store, job, text, by=self._caller.signature)
        if key is not None:
            request.options["key"] = key
        return replace(self._shared.enqueuer.enqueue([request])[0], batch=job.batch)

    def resolve(
        self,
        job_id: str,
        state: Literal["succeeded", "failed"] | None,
        remote_id: Any,
        seen: Seen = UNSEEN,
    ) -> JobRecord:
        """Say how a job ended that needs a person, or go on polling it under its provider's id."""
        self._caller.must_be_operator()
        if (state is None) == (remote_id is None) or state not in (None, "succeeded", "failed"):
            raise UsageError("Say either how the job ended (succeeded or failed) or its remote id.")
        job = self.read(job_id)
        if state:
            return control.resolve(self._store, job.id, state, **self._deciding(seen))
        return control.attach(self._store, job.id, remote_id, **self._deciding(seen))

    def correct(
        self,
        job_id: str,
        cost: str | float | Decimal | None,
        tokens: int | None,
        reason: str = "",
        seen: Seen = UNSEEN,
    ) -> JobRecord:
        """Say what a job really used, in the place of what it was charged."""
        self._caller.must_be_operator()
        if cost is None and tokens is None:
            raise UsageError("Say what the job really used: its cost, its tokens, or both.")
        return control.correct(
            self._store,
            self.read(job_id).id,
            cost=None if cost is None else parse_money(cost),
            tokens=None if tokens is None else parse_count(tokens),
            reason=reason,
            **self._deciding(seen),
        )

    def _deciding(self, seen: Seen) -> dict[str, Any]:
        check_state(seen.if_state)
        return {"by": self._caller.signature, "seen": seen}
