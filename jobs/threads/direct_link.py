"""The link of a job that runs inside its worker. It takes no socket and no thread of its own."""

import json
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from typing import Any

from lowtide.base.errors import LowtideError
from lowtide.jobs.in_job.link import GONE, encode
from lowtide.jobs.in_job.permit import PermitRequest, Wanted
from lowtide.jobs.meter.job_meter import JobMeter
from lowtide.jobs.meter.link_server import ask_permit, describe

_sender = ThreadPoolExecutor(1, "lowtide-progress")


class DirectLink:
    """Implements `Link` of jobs/in_job/link.py."""

    def __init__(self, meter: JobMeter, *, is_over: bool) -> None:
        self.is_over = is_over
        self.progress_sent: Future[None] | None = None
        self._meter = meter
        self._lock = threading.Lock()
        self._unsent: dict[str, Any] | None = None

    def ask(self, what: str, /, **arguments: Any) -> Any:
        if what == "job":
            return describe(self._meter)
        self._check()
        arguments = json.loads(encode(arguments))  # so that it means the same in every isolation
        if what == "progress":
            return self._queue_progress(arguments)
        return self._meter.job.answer(what, arguments)

    def ask_permit(self, wanted: Wanted) -> PermitRequest:
        self._check()
        # A thread that the worker starts for it must not be taken for the job's.
        return Context().run(ask_permit, self._meter, wanted)

    def _check(self) -> None:
        if self.is_over:
            raise LowtideError(GONE)

    def _queue_progress(self, progress: dict[str, Any]) -> None:
        """The event loop must not wait for Redis. Only the latest is sent."""
        with self._lock, suppress(RuntimeError):  # The host has no room for a thread.
            if self._unsent is None:
                self.progress_sent = Context().run(_sender.submit, self._send_progress)
            self._unsent = progress

    def _send_progress(self) -> None:
        with self._lock:
            progress, self._unsent = self._unsent, None
        if progress and not self.is_over:
            with suppress(LowtideError):
                self._meter.job.answer("progress", progress)
