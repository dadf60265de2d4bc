"""Waiting for jobs to end. Any number of waits share two threads, each with one connection.

One thread sleeps on the stream of events, and the other reads the jobs that those name.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

from lowtide.base.errors import LowtideError, RedisUnavailable, UsageError, quoted
from lowtide.base.text import count_of
from lowtide.jobs.model.receipt import Receipt
from lowtide.jobs.query.events import await_ends, latest_event_id
from lowtide.jobs.query.records import (
    JobRecord,
    NoSuchJob,
    fetch_many,
    fetch_with_result,
)
from lowtide.jobs.upkeep.sweep import sweep_if_nobody_does
from lowtide.store import Store

End = Future[tuple[JobRecord, Any]]  # the job that has ended, and its return value

# Not every end is an event: a job may be deleted, or be run by a stock worker.
LOOK_ANYWAY_EVERY_S = 5.0
TICK_S = 0.5
_RECONNECT_S = 0.25
_GATHER_S = 0.005


class JobFailed(LowtideError):
    """The job ended in another state than succeeded, or its result is kept in a file."""

    def __init__(self, receipt: Receipt) -> None:
        cause = receipt.error or receipt.summary
        ending = "succeeded, but" if receipt.state == "succeeded" else f"ended as {receipt.state}:"
        super().__init__(f"Job {receipt.job_id} {ending} {cause}".removesuffix(": "))
        self.receipt = receipt


def check_timeout(timeout_s: float | None) -> float | None:
    """How long to wait, with None for ever."""
    if timeout_s is None:
        return None
    if not isinstance(timeout_s, int | float) or (
        isinstance(timeout_s, float) and math.isnan(timeout_s)
    ):
        raise UsageError(f"A wait's timeout is a number of seconds, not {quoted(timeout_s)}.")
    return None if timeout_s >= threading.TIMEOUT_MAX else max(0, timeout_s)


def result_of(job: JobRecord, result: Any, waited_s: float | None) -> Any:
    """What a wait gives. Raises JobFailed, or TimeoutError if the job has not ended."""
    if job.state == "succeeded" and not job.unstored:
        return result
    if job.receipt:
        raise JobFailed(job.receipt)
    raise TimeoutError(f"Job {job.id} is still {job.state} after {waited_s:g} s.")


def describe_unended(count: int, waited_s: float | None) -> str:
    return f"{count_of(count, 'job')} had not ended after {waited_s:g} s."


class Waits:
    """The threads run only while somebody waits."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._changed = threading.Condition()
        self._ends: dict[str, set[End]] = {}
        self._due: set[str] = set()  # the jobs to read next
        self._stock: set[str] = set()
        self._unread: set[End] = set()  # these have not reached Redis yet
        self._threads: dict[Callable[[], None], threading.Thread] = {}

    def watch(self, job_id: str, *, exists: bool = False) -> End:
        """Cancel the future to stop waiting.

        The job outlives a restart of Redis, so once it is known to exist, a wait for it does too.
        """
        end: End = Future()
        with self._changed:
            for work in (self._read, self._listen):
                # After a fork, the parent's threads are listed but dead.
                if work not in self._threads or not self._threads[work].is_alive():
                    thread = threading.Thread(target=work, name="lowtide-waits", daemon=True)
                    Context().run(thread.start)
                    self._threads[work] = thread
            self._ends.setdefault(job_id, set()).add(end)
            if not exists:
                self._unread.add(end)
            self._look_at([job_id])
        end.add_done_callback(partial(self._forget, job_id))
        return end

    def _forget(self, job_id: str, end: End) -> None:
        with self._changed:
            self._unread.discard(end)
            self._ends[job_id].discard(end)
            if not self._ends[job_id]:
                del self._ends[job_id]
                self._stock.discard(job_id)

    def _look_at(self, job_ids: Iterable[str]) -> None:
        with self._changed:
            if awaited := [job_id for job_id in job_ids if job_id in self._ends]:
                self._due.update(awaited)
                self._changed.notify()

    def _is_needed(self, work: Callable[[], None]) -> bool:
        with self._changed:
            if not self._ends:
                del self._threads[work]
            return bool(self._ends)

    def _listen(self) -> None:
        position = None
        while self._is_needed(self._listen):
            try:
                if position is None:
                    position = latest_event_id(self._store)
                    self._look_at(self._ends)  # They may have ended before that event.
                position, ended = await_ends(self._store, position, TICK_S)
            except Exception:  # Closing the store under a waiting read raises all sorts.
                position = None
                time.sleep(_RECONNECT_S)
                self._look_at(self._ends)
                continue
            self._look_at(ended)
            if self._ends.keys().isdisjoint(ended):
                time.sleep(_GATHER_S)  # A busy fleet's other events then come many at a time.

    def _read(self) -> None:
        tick_at, look_at = time.monotonic() + TICK_S, time.monotonic() + LOOK_ANYWAY_EVERY_S
        while True:
            if (now := time.monotonic()) >= tick_at:
                if not self._is_needed(self._read):
                    return
                with suppress(Exception):
                    sweep_if_nobody_does(self._store)
                self._look_at(self._ends if now >= look_at else self._stock)
                tick_at = time.monotonic() + TICK_S
                look_at = now + LOOK_ANYWAY_EVERY_S if now >= look_at else look_at
            with self._changed:
                self._changed.wait_for(lambda: self._due, tick_at - time.monotonic())
                due = {job: list(self._ends[job]) for job in self._due if job in self._ends}
                self._due.clear()
            try:
                self._answer(due)
            except Exception as error:
                is_outage = isinstance(error, RedisUnavailable)
                for ends in due.values():
                    _fail([end for end in ends if end in self._unread or not is_outage], error)
                time.sleep(_RECONNECT_S)
                self._look_at(due)

    def _answer(self, due: dict[str, list[End]]) -> None:
        jobs = fetch_many(self._store, list(due))
        with self._changed:
            self._unread.difference_update(*due.values())
            self._stock.update(job.id for job in jobs if job.is_stock and job.id in self._ends)
        for job_id in due.keys() - {job.id for job in jobs}:
            _fail(due[job_id], NoSuchJob(job_id))
        for _, job_id in sorted((job.receipt.issued_at, job.id) for job in jobs if job.receipt):
            for end in due[job_id]:  # Each gets a value of its own, which it may change.
                try:
                    job, result = fetch_with_result(self._store, job_id)
                except NoSuchJob as error:
                    _fail([end], error)
                    continue
                if job.receipt:  # Someone may have retried it meanwhile.
                    with suppress(InvalidStateError):
                        end.set_result((job, result))


def _fail(ends: list[End], error: Exception) -> None:
    for end in ends:
        with suppress(InvalidStateError):  # Nobody waits for it any more.
            end.set_exception(error)
