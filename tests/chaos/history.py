"""What the harness itself did and saw. All times are this machine's, as Redis's are."""

import threading
import time
from dataclasses import dataclass, field
from decimal import Decimal
from math import inf

from lowtide.jobs.model.request import JobRequest

_STALL_S = 0.5


@dataclass
class Strike:
    kind: str
    site: str  # empty for a fault that is at no one host
    is_alone: bool
    began: float = field(default_factory=time.time)
    ended: float = inf


@dataclass
class Closure:
    """A time in which some jobs may not start: from its acknowledgement until we ask to end it."""

    why: str
    provider: str | None = None
    tenant: str | None = None
    began: float = field(default_factory=time.time)
    ended: float = inf

    def covers(self, request: JobRequest) -> bool:
        is_exempt = self.why == "peak" and request.options.get("allow_peak")
        is_in_scope = self.provider in (None, request.options.get("provider"))
        return (
            is_in_scope and self.tenant in (None, request.options.get("tenant")) and not is_exempt
        )


@dataclass(frozen=True)
class Order:
    """A job that lowtide accepted. Its title is its name in the ledger."""

    request: JobRequest
    sent_at: float
    id: str | None  # a to-do's job gets its id from the dispatcher
    after: tuple[str, ...] = ()  # the names of the jobs that it waits for
    parent: str | None = None  # the name of a page's document
    answers: str | None = None  # the name of the job that it is a reply to

    @property
    def pages(self) -> list[str]:
        if self.request.target != "document":
            return []
        name, count, *_ = self.request.args
        return [f"{name}.{number}" for number in range(count)]

    @property
    def is_idempotent(self) -> bool:
        return bool(self.request.options.get("idempotent"))

    @property
    def runs_anyway(self) -> bool:
        return bool(self.request.options.get("run_anyway") or self.request.kwargs.get("anyway"))


@dataclass
class Batch:
    name: str
    rows: list[str]  # the names of their jobs
    budget: Decimal | None
    retried_at: list[float] = field(default_factory=list)  # each time that it was asked for


@dataclass
class History:
    orders: dict[str, Order] = field(default_factory=dict)
    batches: dict[str, Batch] = field(default_factory=dict)
    strikes: list[Strike] = field(default_factory=list)
    closures: list[Closure] = field(default_factory=list)
    killed_at: dict[str, float] = field(default_factory=dict)  # by the life of a worker
    damaged_ids: set[str] = field(default_factory=set)
    cancels_asked: set[str] = field(default_factory=set)
    canceled_at: dict[str, float] = field(default_factory=dict)
    recoveries: list[tuple[str, float, float]] = field(default_factory=list)  # what, from, to
    scheduled: list[float] = field(default_factory=lambda: [time.time(), inf])  # from, to
    all_back_at: list[float] = field(default_factory=list)  # after each round
    stalls: list[tuple[float, float]] = field(default_factory=list)

    def struck(
        self, kinds: set[str], life: str, since: float, until: float, *, mixed_only: bool = False
    ) -> bool:
        return any(
            strike.kind in kinds
            and strike.site in ("", life.partition("-")[0])
            and strike.began <= until
            and strike.ended >= since
            and not (mixed_only and strike.is_alone)
            for strike in self.strikes
        )

    def watch_for_stalls(self, stop: threading.Event) -> None:
        """A machine that starves this thread starves the workers too, which is a freeze."""
        before = time.time()
        while not stop.wait(0.05):
            if (now := time.time()) - before > _STALL_S:
                self.stalls.append((before, now))
            before = now

    def stalled_s(self, start: float, end: float) -> float:
        return sum(max(0, min(end, to) - max(start, since)) for since, to in self.stalls)
