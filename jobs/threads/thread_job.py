"""What a job in a thread has of its worker: its streams, its reports, its link and its bill.

Making these takes longer than a short function does, so they are made when it first uses one.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.model.secrets import Secrets
from lowtide.jobs.process.output import Stream
from lowtide.jobs.running.job import Execution
from lowtide.jobs.running.reports import Reports
from lowtide.jobs.threads.direct_link import DirectLink


class _Parts(NamedTuple):
    streams: dict[str, Stream]
    reports: Reports
    link: DirectLink | None


class LazyThreadJob:
    """Implements `ThreadJob` of jobs/in_job/reporting.py."""

    _parts: _Parts | None = None
    _is_over = False

    def __init__(
        self, execution: Execution, secrets: Secrets, open_bill: Callable[[], object] | None
    ) -> None:
        self._execution, self._secrets, self._open_bill = execution, secrets, open_bill
        # Its own threads may come at once, and a finalizer that prints may come in the middle.
        self._lock = threading.RLock()

    def report(self, entry: dict[str, Any]) -> None:
        self._made().reports.add(entry)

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

    def apply_reports(self, outcome: Outcome) -> Outcome:
        return self._parts.reports.apply_to(outcome) if self._parts else outcome

    def _made(self) -> _Parts:
        with self._lock:
            if not self._parts:
                if self._open_bill and not self._execution.bill:
                    self._open_bill()
                execution, secrets, bill = self._execution, self._secrets, self._execution.bill
                self._parts = _Parts(
                    {name: Stream(execution.log.write, secrets) for name in ("stdout", "stderr")},
                    Reports(execution, secrets),
                    DirectLink(bill, is_over=self._is_over) if bill else None,
                )
            return self._parts
