"""What a job in a thread has of its worker: its streams, its reports, its link and its bill.

Making these takes longer than a short function does, so they are made when it first uses one.
"""

import threading
from concurrent.futures import Future
from typing import Any, NamedTuple

from lowtide.jobs.meter.reported import USAGE_FIELDS
from lowtide.jobs.model.secrets import Secrets
from lowtide.jobs.process.output import Stream
from lowtide.jobs.running.job import RunningJob
from lowtide.jobs.running.reports import Reports
from lowtide.jobs.threads.direct_link import DirectLink


class StoppedAtCap(BaseException):
    """Ends a function where a process would be killed. `except Exception` lets it through."""


class _Parts(NamedTuple):
    streams: dict[str, Stream]
    reports: Reports
    link: DirectLink | None


class LazyThreadJob:
    """Implements `ThreadJob` of jobs/in_job/reporting.py."""

    _parts: _Parts | None = None
    _is_over = False

    def __init__(self, job: RunningJob, secrets: Secrets) -> None:
        self._job, self._secrets = job, secrets
        # Its own threads may come at once, and a finalizer that prints may come in the middle.
        self._lock = threading.RLock()

    def report(self, entry: dict[str, Any]) -> None:
        self._made().reports.add(entry)
        if self._job.is_past_cap and entry.keys() & USAGE_FIELDS:
            raise StoppedAtCap

    def link(self) -> DirectLink | None:
        return self._made().link

    def stream(self, name: str) -> Stream | None:
        return None if self._is_over else self._made().streams[name]

    @property
    def progress_sent(self) -> Future[None] | None:
        return self._parts.link.progress_sent if self._parts and self._parts.link else None

    def end(self) -> str:
        """Returns the start of what it printed. A thread that outlives it is no longer heard."""
        with self._lock:
            self._is_over, parts = True, self._parts
        if not parts:
            return ""
        if parts.link:
            parts.link.is_over = True
        for stream in parts.streams.values():
            stream.close()
        return parts.streams["stdout"].excerpt()

    def _made(self) -> _Parts:
        with self._lock:
            if not self._parts:
                job, secrets, meter = self._job, self._secrets, self._job.open_meter()
                self._parts = _Parts(
                    {name: Stream(job.log.write, secrets) for name in ("stdout", "stderr")},
                    job.open_reports(secrets),
                    DirectLink(meter, is_over=self._is_over) if meter else None,
                )
            return self._parts
