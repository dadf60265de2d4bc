"""The outcome of a job, told by lowtide and never left to the job itself."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any


@dataclass(frozen=True, slots=True)
class Receipt:
    job_id: str
    state: str
    title: str
    summary: str
    error: str
    provider: str
    tenant: str
    handler: str | None
    attempts: int
    ended_at: datetime
    duration: timedelta | None  # None if it never ran
    cost: Decimal | None  # of all attempts; None if nothing was estimated or reported
    needs_person: bool
    corrects: str | None  # the state that an earlier receipt gave, if this one replaces it
    origin: dict[str, Any] | None
    details: dict[str, Any]
    cost_basis: str | None = None  # "metered" or "reported"; "estimate" if any part of it is one
    tokens: int | None = None  # None if nothing counted them
    calls: int = 0  # those that passed the meter or had a permit
    resolved_at: datetime | None = None  # if a person said how it ended
    resolved_by: str | None = None
    times_parked: int = 0  # how often it stopped for a limit, and went on
    key: str | None = None  # as it was submitted with
    batch: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    traceparent: str | None = None
    replayed: int = 0  # calls that its journal answered, for nothing
    replay_saved: Decimal = Decimal(0)  # what those would have cost

    @property
    def question(self) -> str | None:
        """What its agent asks, whole."""
        return self.details.get("question") if self.state == "failed" else None

    @property
    def issued_at(self) -> datetime:
        return self.resolved_at or self.ended_at
