"""Stopping an execution from another thread."""

import math
import threading
import time
from collections.abc import Callable
from typing import Self


class Cancellation:
    """The worker's request, from another thread, that an execution stop."""

    times_out_at = math.inf  # by the monotonic clock, for a function that nothing can end
    has_told_timeout = False

    def __init__(self) -> None:
        self.requested = False
        self._lock = threading.Lock()
        self._interrupt: Callable[[], object] | None = None

    def request(self) -> None:
        with self._lock:
            first, self.requested = not self.requested, True
            if first and self._interrupt:
                self._interrupt()

    def tell_job(self) -> bool:
        """The answer for a job that asks whether it should stop."""
        self.has_told_timeout = time.monotonic() >= self.times_out_at
        return self.requested or self.has_told_timeout

    def calling(self, interrupt: Callable[[], object]) -> Self:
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
