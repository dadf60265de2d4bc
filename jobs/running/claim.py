"""What Redis hands a worker with a job, as plain data."""

import time
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import NamedTuple

from lowtide.jobs.model.request import only_options
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.records import LANE, Fields, Lane

LAUNCH_WITHIN_S = 1.0


class ClaimedJob(NamedTuple):
    id: str
    lane: Lane
    title: str
    handler: str | None
    options: Fields  # for `option_in_force`
    attempt: int
    failures: int
    in_peak: bool  # when it was launched
    is_tracked: bool
    is_stopping: bool
    remote: str  # what the last step of a remote job left for the next
    stage: int = 0  # how often it has waited for its children
    next_step: str | None = None  # what it then said to do
    session: str | None = None  # that it goes on in
    has_new_children: bool = False  # that it has not waited for yet
    is_child: bool = False
    row: str | None = None  # as JSON, the columns that its function may ask for
    has_paid: bool = False  # for calls, in an earlier run
    answers: str = ""  # what came of its calls in provider batches
    may_batch: bool = True  # until those have failed it

    @classmethod
    def parse(cls, fields: Fields) -> "ClaimedJob":
        """A job whose record was lost has only its id."""
        return cls(
            id=fields["id"],
            lane=Lane.parse(fields.get(LANE, "")),
            title=fields.get("description", ""),
            handler=fields.get("lt_handler"),
            options=only_options(fields),
            attempt=int(fields.get("lt_attempts", 1)),
            failures=int(fields.get("lt_failures", 0)),
            in_peak="lt_peak_price" in fields,
            is_tracked=fields.get("state") == "tracking",
            is_stopping="lt_stop" in fields,
            remote=fields.get("lt_remote", "{}"),
            stage=int(fields.get("lt_stage", 0)),
            row=fields.get("lt_row"),
            next_step=fields.get("lt_then"),
            session=fields.get("lt_session") if "lt_resumes" in fields else None,
            has_new_children="lt_spawned" in fields,
            is_child="lt_parent" in fields,
            has_paid="lt_calls" in fields,
            answers=fields.get("lt_answers", ""),
            may_batch="lt_unbatched" not in fields,
        )


@dataclass(slots=True)
class Claim:
    """One execution that this worker holds: a launch, or one poll of a remote job."""

    execution_id: str
    job: ClaimedJob
    payload: bytes | list[bytes]  # of a stock RQ job, the whole of its hash
    policy: FleetPolicy
    asked_at: float  # by the monotonic clock
    log_offset: int
    allowance: Decimal | None = None  # what its earlier attempts have left of its max_cost
    cap: str = "its max_cost"  # or the budget of its batch, if that has less left
    launch_within_s: float = LAUNCH_WITHIN_S
    waited_s: float | None = None  # of a job that is part of a trace
    by_in_ms: int | None = None  # until its `by`, or its deadline if that is sooner
    has_tenant_budget: bool = False

    @property
    def job_id(self) -> str:
        return self.job.id

    @property
    def is_stock(self) -> bool:
        return not isinstance(self.payload, bytes)

    @property
    def is_poll(self) -> bool:
        return self.job.is_tracked

    @property
    def time_left(self) -> timedelta | None:
        """Until the job should be done. None if it has no `by`."""
        if self.by_in_ms is None:
            return None
        passed_s = max(0, time.monotonic() - self.asked_at)
        return timedelta(milliseconds=self.by_in_ms, seconds=-passed_s)

    @property
    def is_stale(self) -> bool:
        """A pause may have come since it was admitted."""
        return time.monotonic() - self.asked_at > self.launch_within_s
