"""Claims that took too long to arrive, so that a pause may have come since they were admitted."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from lowtide.jobs.running.claim import Claim
from lowtide.jobs.running.job import RunningJob
from lowtide.store import Call, Script

_CONFIRM = Script("jobs/confirm")
_SLOW_FOR_S = 120.0
_LAUNCH_TAKES_S = 0.25


class LateClaims:
    """A late claim is given back. If lateness recurs, the link is slow and asking anew would be
    late again, so the worker keeps such claims and has Redis confirm them in a short exchange.
    """

    def __init__(
        self,
        start: Callable[[Sequence[RunningJob]], None],
        give_back: Callable[[RunningJob], None],
        *,
        fail_open: bool,
    ) -> None:
        self.jobs: list[RunningJob] = []
        self._start = start
        self._give_back = give_back
        self._fail_open = fail_open
        self._slow_until = -math.inf
        self._asked_at = 0.0

    def receive(self, jobs: Sequence[RunningJob]) -> None:
        """Takes the jobs of one claim, which are all as old as each other."""
        if jobs and _is_late(jobs[0].claim):
            self._keep_or_give_back([job for job in jobs if not job.claim.is_poll])
            jobs = [job for job in jobs if job.claim.is_poll]  # No pause holds a poll.
        self._start(jobs)

    def _keep_or_give_back(self, jobs: Sequence[RunningJob]) -> None:
        is_slow = time.monotonic() < self._slow_until
        for job in jobs:
            self._slow_until = time.monotonic() + _SLOW_FOR_S
            if is_slow:
                self.jobs.append(job)
            else:
                self._give_back(job)

    def give_all_back(self) -> None:
        while self.jobs:
            self._give_back(self.jobs.pop())

    def call(self) -> Call:
        self._asked_at = time.monotonic()
        executions = [(job.id, job.claim.execution_id) for job in self.jobs]
        return _CONFIRM, {"executions": executions, "fail_open": self._fail_open}

    def read(self, reply: Any) -> None:
        jobs, self.jobs = self.jobs, []
        for job, may_start in zip(jobs, reply, strict=True):
            job.claim.asked_at = self._asked_at
            if not may_start or job.cancellation.requested:
                self._give_back(job)
            elif _is_late(job.claim):
                # Even a short exchange is slow, so allow the next one longer.
                job.claim.launch_within_s *= 2
                self.jobs.append(job)
            else:
                self._start([job])


def _is_late(claim: Claim) -> bool:
    return time.monotonic() - claim.asked_at > claim.launch_within_s - _LAUNCH_TAKES_S
