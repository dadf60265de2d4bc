"""The threads in which executions wait for their handlers."""

import queue
import threading
from collections.abc import Callable

from lowtide.jobs.model.outcome import host_fault
from lowtide.jobs.running.job import RunningJob
from lowtide.jobs.running.steps import Steps, go_on_after
from lowtide.jobs.worker.settlement import Settlement, to_settlement

# Enough to begin all that one claim brings. More are needed only while a module is being imported.
_SPARE_THREADS = 16


class Slots:
    """Grows a thread for each execution that blocks. Used from the worker's thread only.

    An execution that moves to the event loop keeps its slot, and gives its thread back.
    """

    def __init__(
        self,
        size: int,
        perform: Callable[[RunningJob], Steps[Settlement]],
        on_done: Callable[[tuple[RunningJob, Settlement]], None],
    ) -> None:
        self.size = size
        self.busy: dict[str, RunningJob] = {}
        self._perform = perform
        self._on_done = on_done
        self._jobs: queue.SimpleQueue[RunningJob | None] = queue.SimpleQueue()
        self._counting = threading.Lock()
        self._threads = self._idle = 0

    def start(self, job: RunningJob) -> None:
        self.busy[job.claim.execution_id] = job
        with self._counting:
            if self._idle:
                self._idle -= 1
                return self._jobs.put(job)
        try:
            threading.Thread(target=self._serve, name="lowtide-slot", daemon=True).start()
        except RuntimeError:
            outcome = job.end(host_fault("this host has no room for another thread"))
            return self._on_done((job, to_settlement(job.claim, outcome)))
        with self._counting:
            self._threads += 1
        return self._jobs.put(job)

    def release(self, job: RunningJob) -> None:
        del self.busy[job.claim.execution_id]

    def close(self) -> None:
        for _ in range(self._threads):
            self._jobs.put(None)

    def _serve(self) -> None:
        while (job := self._jobs.get()) and self._run(job):
            pass

    def _run(self, job: RunningJob) -> bool:
        """Returns whether this thread is still wanted."""
        steps = self._perform(job)
        try:
            awaited = next(steps)
        except StopIteration as end:
            with self._counting:  # first, so that the slot's next job finds this thread
                self._idle += 1
            self._on_done((job, end.value))
            return True
        go_on_after(awaited, steps, lambda settlement: self._on_done((job, settlement)))
        with self._counting:
            if self._idle >= _SPARE_THREADS:
                self._threads -= 1
                return False
            self._idle += 1
            return True
