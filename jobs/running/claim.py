"""What Redis hands a worker with a job, as plain data."""

import time
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.records import LANE, Fields, Lane

LAUNCH_WITHIN_S = 1.0


class ClaimedJob:
    """A job's record as it was claimed. What few jobs need is read only when it is asked for.

    A job whose record was lost has only its id.
    """

    __slots__ = ("fields", "handler", "id", "lane", "next_step", "row", "session")

    def __init__(self, fields: Fields) -> None:
        self.fields = fields  # which hold its options
        self.id: str = fields["id"]
        self.lane = Lane.parse(fields.get(LANE, ""))
        self.handler: str | None = fields.get("lt_handler")
        self.row: str | None = fields.get("lt_row")  # as JSON, columns that a function may ask for
        self.next_step: str | None = fields.get("lt_then")  # for when its children have ended
        self.session: str | None = fields.get("lt_session") if "lt_resumes" in fields else None

    @property
    def title(self) -> str:
        return str(self.fields.get("description", ""))

    @property
    def attempt(self) -> int:
        return int(self.fields.get("lt_attempts", 1))

    @property
    def failures(self) -> int:
        return int(self.fields.get("lt_failures", 0))

    @property
    def stage(self) -> int:
        """How often it has waited for its children."""
        return int(self.fields.get("lt_stage", 0))

    @property
    def in_peak(self) -> bool:
        """When it was launched."""
        return "lt_peak_price" in self.fields

    @property
    def is_stopping(self) -> bool:
        return "lt_stop" in self.fields

    @property
    def remote(self) -> str:
        """What the last step of a remote job left for the next."""
        return str(self.fields.get("lt_remote", "{}"))

    @property
    def has_new_children(self) -> bool:
        """That it has not waited for yet."""
        return "lt_spawned" in self.fields

    @property
    def is_child(self) -> bool:
        return "lt_parent" in self.fields

    @property
    def is_in_batch(self) -> bool:
        return "batch" in self.fields

    @property
    def has_paid(self) -> bool:
        """For calls, in an earlier run."""
        return "lt_calls" in self.fields

    @property
    def answers(self) -> str:
        """What came of its calls in provider batches."""
        return str(self.fields.get("lt_answers", ""))

    @property
    def may_batch(self) -> bool:
        """Until provider batches have failed it."""
        return "lt_unbatched" not in self.fields


@dataclass(slots=True)
class Claim:
    """One execution that this worker holds: a launch, or one poll of a remote job."""

    execution_id: str
    job: ClaimedJob
    payload: bytes | list[bytes]  # of a stock RQ job, the whole of its hash
    policy: FleetPolicy
    asked_at: float  # by the monotonic clock
    is_poll: bool = False
    has_tenant_budget: bool = False
    log_offset: int = 0
    allowance: Decimal | None = None  # what its earlier attempts have left of its max_cost
    cap: str = "its max_cost"  # or the budget of its batch, if that has less left
    launch_within_s: float = LAUNCH_WITHIN_S
    waited_s: float | None = None  # of a job that is part of a trace
    by_in_ms: int | None = None  # until its `by`, or its deadline if that is sooner

    @property
    def job_id(self) -> str:
        return self.job.id

    @property
    def is_stock(self) -> bool:
        return not isinstance(self.payload, bytes)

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
