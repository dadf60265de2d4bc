"""What RQ's work horse does for a job, short of writing the outcome. Runs in a child process."""

import base64
import copy
import json
import os
from collections.abc import Awaitable
from contextlib import suppress
from functools import cache
from typing import Any

from rq import Queue, Repeat, Retry, Worker
from rq.callbacks import execute_stopped_callback
from rq.defaults import UNSERIALIZABLE_RETURN_VALUE_PAYLOAD
from rq.executions import Execution
from rq.job import Job, JobStatus
from rq.utils import now, utcformat

from lowtide.jobs.in_job import reporting
from lowtide.jobs.in_job.call import complete
from lowtide.jobs.in_job.freshness import this_child
from lowtide.jobs.model.outcome import RqFields
from lowtide.store import Store

_SHOWN_LENGTH = 4000

Report = dict[str, Any]


def run_for(worker: Worker, *request: Any) -> Report:
    """For `lowtide.Worker`, whose subclasses' methods still come before those of `Horse`."""
    horse: Any = copy.copy(worker)
    horse.__class__ = type(type(worker).__name__, (type(worker), Horse), {})
    return Horse.serve(horse, *request)


def run_with_url(url: str, serializer: str, *request: Any) -> Report:
    """For `lowtide worker`, whose children start from nothing and are used again."""
    return _reused_horse(url, serializer).serve(*request)


class Horse(Worker):
    """RQ's worker, which notes an outcome where RQ would store it.

    A job goes through RQ's own `perform_job`, since that is where Sentry and tracers hook in.
    """

    _entries: list[dict[str, Any]]
    _report: Report

    def serve(self, job_id: str, fields: dict[bytes, bytes], action: str, error: str) -> Report:
        """`action` is "run"; or "stopped" or "died", after a horse that could not report."""
        given: dict[str, Any] = {"connection": self.connection, "serializer": self.serializer}
        job = self.job_class(job_id, **given)
        job.restore(fields)
        if action == "stopped":
            execute_stopped_callback(job, self.death_penalty_class)
            return {}
        if action == "died":
            return _after_failure(job, error, error)

        os.environ |= {"RQ_JOB_ID": job.id, "RQ_WORKER_ID": job.worker_name or ""}
        queue = self.queue_class(job.origin, job_class=self.job_class, **given)
        execution = Execution(fields[b"lt_execution"].decode(), job.id, self.connection)
        self._is_horse, self._entries = True, []
        self._report = {"state": "failed", "error": "the worker class did not perform the job"}
        listening = reporting.thread_job.set(_StockJob(self._entries))
        try:
            self.perform_job(job, queue, execution)
        finally:
            reporting.thread_job.reset(listening)
        return self._report | {"entries": self._entries}

    def prepare_job_execution(self, job: Job, *_: Any, **__: Any) -> None:
        """The claim has done that."""

    def handle_execution_ended(self, job: Job, *_: Any, **__: Any) -> None:
        job.ended_at = now()

    def handle_job_success(self, job: Job, *_: Any, **__: Any) -> None:
        self._report = _after_success(job, job._result)

    def handle_job_retry(self, job: Job, queue: Queue, retry: Retry, *_: Any, **__: Any) -> None:
        self._report = _after_asking_to_retry(job, retry)

    def handle_job_failure(
        self,
        job: Job,
        queue: Queue,
        started_job_registry: Any = None,
        exc_string: str = "",
        execution: Execution | None = None,
    ) -> None:
        self._report = _after_failure(job, exc_string.strip().rpartition("\n")[2], exc_string)

    def _finalize_failure(
        self, job: Job, queue: Queue, execution: Execution, exc_info: Any
    ) -> None:
        if isinstance(refusal := exc_info[1], reporting.TurnedAway):
            self._entries.append({"hold": refusal.kind, "retry_after": refusal.retry_after})
            self._report = {"state": "failed", "error": str(refusal)}
        else:
            super()._finalize_failure(job, queue, execution, exc_info)


class _StockJob:
    """A `ThreadJob` that can only report."""

    def __init__(self, entries: list[dict[str, Any]]) -> None:
        self._entries = entries

    def report(self, entry: dict[str, Any]) -> None:
        self._entries.append(entry)

    def link(self) -> None:
        return None

    def stream(self, name: str) -> None:
        return None


class _JobOnOneLoop(Job):
    """RQ closes its loop after each job, which breaks the async clients that a module keeps."""

    def _execute(self) -> Any:
        if not self.func:
            return super()._execute()
        value = self.func(*self.args, **self.kwargs)
        return complete(value) if isinstance(value, Awaitable) else value


class _ReusedHorse(Horse):
    def perform_job(self, job: Job, queue: Queue, execution: Execution) -> bool:
        # The import comes first, since it may set up what hooks into RQ's `perform_job`.
        with suppress(BaseException):  # Performing the job reports that.
            job.func  # noqa: B018
            this_child.note_import(str(job.func_name))
        return super().perform_job(job, queue, execution)

    def handle_exception(self, job: Job, *exc_info: Any) -> None:
        this_child.is_spoiled = True
        super().handle_exception(job, *exc_info)


@cache
def _reused_horse(url: str, serializer: str) -> Horse:
    connection = Store.connect(url).redis
    horse = _ReusedHorse(
        "default",
        connection=connection,
        serializer=serializer,
        job_class=_JobOnOneLoop,
        prepare_for_work=False,
    )
    connection.connection_pool.connection_kwargs["socket_timeout"] = None  # a job may block on it
    return horse


def _after_success(job: Job, value: Any) -> Report:
    rq: RqFields = {"result_ttl_s": job.result_ttl}
    if value is not None:
        rq["return_value"] = _serialize(job, value)
    if job.repeats_left:
        intervals = job.repeat_intervals or [0]
        rq |= _again(Repeat.get_interval(0, intervals), at_front=False)
        rq["rq_result"] = "succeeded"
        rq["rq_fields"] |= {
            "repeats_left": job.repeats_left - 1,
            "repeat_intervals": json.dumps(intervals[1:] or intervals),
        }
    return {"state": "succeeded", "output": _show(value), "rq": rq}


def _after_asking_to_retry(job: Job, retry: Retry) -> Report:
    count = job.number_of_retries or 0
    rq: RqFields = {"return_value": _serialize(job, retry)}
    if count >= retry.max:
        rq["rq_result"] = "out_of_retries"
        job.send_webhooks(JobStatus.FAILED, exc_string="")
    else:
        at_front = job.enqueue_at_front_on_retry or retry.enqueue_at_front
        rq |= _again(Retry.get_interval(count, retry.intervals), at_front=at_front)
        rq["rq_result"] = "retried"
        rq["rq_fields"] |= {
            "number_of_retries": count + 1,
            "enqueue_at_front_on_retry": int(at_front),
        }
    return {"state": "failed", "error": f"it returned {retry!r}", "rq": rq}


def _after_failure(job: Job, error: str, traceback: str) -> Report:
    rq: RqFields = {}
    if job.should_retry and job.retries_left:
        rq = _again(job.get_retry_interval(), at_front=job.enqueue_at_front_on_retry)
        rq["rq_fields"]["retries_left"] = job.retries_left - 1
    else:
        job._status = JobStatus.FAILED
        job.send_webhooks(JobStatus.FAILED, exc_string=traceback)
    return {"state": "failed", "error": error, "traceback": traceback, "rq": rq}


def _again(interval_s: float, *, at_front: bool) -> RqFields:
    return {
        "retry_in_ms": round(interval_s * 1000),
        "at_front": at_front,
        "rq_fields": {"ended_at": utcformat(now())},
    }


def _serialize(job: Job, value: Any) -> str:
    try:
        serialized = job.serializer.dumps(value)
    except Exception:
        serialized = job.serializer.dumps(UNSERIALIZABLE_RETURN_VALUE_PAYLOAD)
    return base64.b64encode(serialized).decode()


def _show(value: Any) -> str:
    try:
        return "" if value is None else str(value)[:_SHOWN_LENGTH]
    except Exception:
        return type(value).__name__
