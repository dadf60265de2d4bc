"""The threads in which executions wait for their handlers."""

import logging
import queue
import threading
import traceback
from collections.abc import Callable

from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.process.launch import host_fault
from lowtide.jobs.running.steps import Steps, go_on_after
from lowtide.jobs.worker.claims import Claim
from lowtide.jobs.worker.settlement import Settlement, to_settlement

# Enough to begin all that one claim brings. More are needed only while a module is being imported.
_SPARE_THREADS = 16

logger = logging.getLogger(__name__)


class Slots:
    """Grows a thread for each execution that blocks. Used from the worker's thread only.

    An execution that moves to the event loop keeps its slot, and gives its thread back.
    """

    def __init__(
        self,
        size: int,
        perform: Callable[[Claim], Steps[Settlement]],
        on_done: Callable[[tuple[Claim, Settlement]], None],
    ) -> None:
        self.size = size
        self.busy: dict[str, Claim] = {}
        self._perform = perform
        self._on_done = on_done
        self._claims: queue.SimpleQueue[Claim | None] = queue.SimpleQueue()
        self._counting = threading.Lock()
        self._threads = self._idle = 0

    def start(self, claim: Claim) -> None:
        self.busy[claim.execution_id] = claim
        with self._counting:
            if self._idle:
                self._idle -= 1
                return self._claims.put(claim)
        try:
            threading.Thread(target=self._serve, name="lowtide-slot", daemon=True).start()
        except RuntimeError:
            outcome = host_fault("this host has no room for another thread")
            return self._on_done((claim, to_settlement(claim, outcome)))
        with self._counting:
            self._threads += 1
        return self._claims.put(claim)

    def release(self, claim: Claim) -> None:
        del self.busy[claim.execution_id]

    def close(self) -> None:
        for _ in range(self._threads):
            self._claims.put(None)

    def _serve(self) -> None:
        while (claim := self._claims.get()) and self._run(claim):
            pass

    def _run(self, claim: Claim) -> bool:
        """Returns whether this thread is still wanted."""
        steps = self._steps(claim)
        try:
            awaited = next(steps)
        except StopIteration as end:
            with self._counting:  # first, so that the slot's next job finds this thread
                self._idle += 1
            self._on_done(end.value)
            return True
        go_on_after(awaited, steps, self._on_done)
        with self._counting:
            if self._idle >= _SPARE_THREADS:
                self._threads -= 1
                return False
            self._idle += 1
            return True

    def _steps(self, claim: Claim) -> Steps[tuple[Claim, Settlement]]:
        try:
            settlement = yield from self._perform(claim)
        except Exception as error:  # one bad job must not take a slot with it
            logger.exception("Lost track of job %s", claim.job_id)
            problem = f"lowtide lost track of the job: {error!r}"
            outcome = Outcome("unknown", error=problem, traceback=traceback.format_exc())
            settlement = to_settlement(claim, outcome)
        claim.log.close()
        return claim, settlement
