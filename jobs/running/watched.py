"""What a process runs for, which bounds its time and takes its output: a job, or else a trial."""

import time

from lowtide.jobs.query.log import Log
from lowtide.jobs.running.cancellation import Cancellation


class Watched:
    timeout_s: float
    idle_timeout_s: float | None = None
    ends_at: float | None = None  # by the monotonic clock, where processes share the timeout
    heard_at: float | None = None  # likewise; None unless a process of its own is running

    def __init__(self, job_id: str) -> None:
        self.id, self.log, self.cancellation = job_id, Log(), Cancellation()

    def note_life(self) -> None:
        self.heard_at = time.monotonic()

    @property
    def silent_s(self) -> float | None:
        """Since its process last printed or reported anything."""
        if (heard_at := self.heard_at) is None:
            return None
        return max(0, time.monotonic() - self._last_heard(heard_at))

    @property
    def is_idle(self) -> bool:
        return bool(self.idle_timeout_s and (self.silent_s or 0) >= self.idle_timeout_s)

    def _last_heard(self, heard_at: float) -> float:
        return heard_at
