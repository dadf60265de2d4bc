"""One launch of a job, as its handler sees it."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from lowtide.jobs.meter.bill import Bill
from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.model.session import Session
from lowtide.jobs.query.log import Log


class Cancellation:
    """The worker's request, from another thread, that an execution stop."""

    times_out_at = math.inf  # by the monotonic clock, for a function that nothing can end
    has_told_timeout = False

    def __init__(self) -> None:
        self.requested = False
        self._lock = threading.Lock()
        self._interrupt: Callable[[], None] | None = None

    def request(self) -> None:
        with self._lock:
            first, self.requested = not self.requested, True
            if first and self._interrupt:
                self._interrupt()

    def tell_job(self) -> bool:
        """The answer for a job that asks whether it should stop."""
        self.has_told_timeout = time.monotonic() >= self.times_out_at
        return self.requested or self.has_told_timeout

    def calling(self, interrupt: Callable[[], None]) -> Self:
        """In a `with`, a request (even an earlier one) calls `interrupt`. It must not block."""
        with self._lock:
            self._interrupt = interrupt
            if self.requested:
                interrupt()
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._interrupt = None


@dataclass(slots=True)
class Execution:
    id: str
    job_id: str
    attempt: int
    provider: str
    account: str
    tenant: str
    args: list[Any]  # a job made from text has that text as its only argument
    kwargs: dict[str, Any]
    timeout_s: float
    idempotent: bool = False
    title: str = ""
    repo: str | None = None
    idle_timeout_s: float | None = None
    ends_at: float | None = None  # by the monotonic clock, where processes share the timeout
    heard_at: float | None = None  # likewise; None unless a process of its own is running
    place: dict[str, str] = field(default_factory=dict)  # its workspace and branch, once it has any
    log: Log = field(default_factory=Log)
    cancellation: Cancellation = field(default_factory=Cancellation)
    trace: dict[str, str] = field(default_factory=dict)  # the headers of W3C Trace Context
    bill: Bill | None = None  # None for a stock job, and for a step of a remote one
    session: Session | None = None  # an agent's, to go on in
    is_child: bool = False
    is_worktree_remade: bool = False  # its session knows an earlier one, which a review has removed
    has_earlier_work: bool = False  # in its worktree, of which a new session knows nothing
    with_next_step: Callable[[Outcome], Outcome] = lambda outcome: outcome  # as it has asked for
    # This one blocks, and says whether Redis has the place.
    note_place: Callable[[dict[str, str]], bool] = lambda place: True
    # What an agent's run tells its worker, and asks it. None of them blocks.
    on_session: Callable[[Session], None] = lambda session: None
    why_park: Callable[[], str | None] = lambda: None
    has_new_children: Callable[[], bool] = lambda: False

    def note_life(self) -> None:
        self.heard_at = time.monotonic()

    @property
    def silent_s(self) -> float | None:
        """Since its process last printed or reported anything, or the meter heard of it."""
        if (heard_at := self.heard_at) is None:
            return None
        if self.bill:
            heard_at = max(heard_at, self.bill.heard_at)
        return max(0, time.monotonic() - heard_at)

    @property
    def is_idle(self) -> bool:
        return bool(self.idle_timeout_s and (self.silent_s or 0) >= self.idle_timeout_s)

    @property
    def is_metered(self) -> bool:
        return self.bill is not None and self.bill.api is not None

    @property
    def is_capped(self) -> bool:
        """Whether it has a `max_cost`, or its batch a budget."""
        return self.bill is not None and self.bill.allowance is not None
