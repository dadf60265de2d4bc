"""A worker's heartbeat, which renews its leases and tells the fleet what it can do."""

import json
import os
import socket
import sys
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lowtide.jobs.running.job import RunningJob
from lowtide.jobs.worker.slots import Slots
from lowtide.jobs.worker.unsettled import Settled
from lowtide.store import Call, Script, present

_HEARTBEAT = Script("jobs/heartbeat")


class Heartbeat:
    def __init__(
        self,
        name: str,
        providers: Sequence[str] | None,
        slots: Slots,
        sessions_at: str = "",
        *,
        has_threads: bool = False,
    ) -> None:
        self._sessions_at = sessions_at
        self._name = name
        self._providers = providers
        self._slots = slots
        self._has_threads = has_threads
        self._host = socket.gethostname()
        self._ended = Counter[str]()
        self._worked_s = 0.0

    def count(self, settled: Iterable[Settled]) -> None:
        now = time.monotonic()
        for job, settlement, _state, _cost in settled:
            self._ended[settlement["state"]] += 1
            self._worked_s += now - job.claim.asked_at

    def call(
        self,
        held: Iterable[RunningJob],
        queues: Sequence[str],
        unable: Mapping[str, str],
        *,
        host_fault: str | None = None,
        is_draining: bool,
        is_leaving: bool = False,
    ) -> Call:
        """Its reply has `stop`, the executions that someone has canceled."""
        worker = {
            "name": self._name,
            "host": self._host,
            "sessions_at": self._sessions_at,
            "slots": self._slots.size,
            "busy": len(self._slots.busy),
            "providers": self._providers,
            "queues": queues,
            "unable": unable,
            "host_fault": host_fault,
            "is_draining": is_draining,
            "has_threads": self._has_threads or None,
        }
        rq_record = {
            "hostname": self._host,
            "pid": os.getpid(),
            "python_version": sys.version,
            "state": "busy" if self._slots.busy else "idle",
            "total_working_time": self._worked_s,
            "successful_job_count": self._ended["succeeded"],
            "failed_job_count": self._ended["failed"],
        }
        return _HEARTBEAT, {
            "worker": present(worker),
            "rq_record": rq_record,
            "executions": [(job.id, job.claim.execution_id, _news(job)) for job in held],
            "is_leaving": is_leaving,
        }


def _news(job: RunningJob) -> dict[str, Any]:
    """Where it works, in case this worker is lost, and for how long it has been silent."""
    if not job.place:
        return {}
    return {"place": json.dumps(job.place), "silent_ms": round((job.silent_s or 0) * 1000)}
