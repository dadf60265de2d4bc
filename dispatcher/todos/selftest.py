"""Proof that a source works from end to end, with the dispatcher and workers that really run."""

import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

from lowtide.base.errors import LowtideError, UsageError
from lowtide.base.units import format_duration
from lowtide.dispatcher.health import read_health
from lowtide.dispatcher.receipts import wording
from lowtide.dispatcher.settings import TodoSettings
from lowtide.dispatcher.todos.snapshot import TaskStatus, read_snapshot
from lowtide.dispatcher.todos.sources.source import Source
from lowtide.dispatcher.todos.writeback import WITHDRAWN
from lowtide.jobs.control.control import withdraw
from lowtide.jobs.query.records import NoSuchJob, fetch
from lowtide.jobs.query.why import why
from lowtide.store import Store

_POLL_S = 0.2
_POLL_SERVICE_S = 3.0  # within its rate limit
_SLOW_POLL = timedelta(minutes=1)

T = TypeVar("T")


@dataclass
class SelfTest:
    """Only watches: it enqueues nothing itself, so what passes is the set-up that is in use."""

    store: Store
    name: str
    settings: TodoSettings
    source: Source
    _deadline_s: float = 0.0

    def run(self, timeout: timedelta, tell: Callable[[str], None]) -> None:
        """`tell` hears of each step that passed. The first that fails raises, with the cause."""
        if not self.settings.run:
            raise UsageError(f"source {self.name!r} only lists its tasks. Set run = true first.")
        self.source.poll()
        tell("read the list")
        self._check_dispatcher()
        tell("a dispatcher is polling it")

        self._deadline_s = time.monotonic() + timeout.total_seconds()
        title = f"lowtide self-test {secrets.token_hex(3)}: do nothing, and report that it is done"
        with self.source.throwaway(title) as task_id:
            tell("added a throwaway task")
            try:
                self._follow(task_id, tell)
            finally:
                if job_id := self._job_of(task_id):
                    with suppress(NoSuchJob):
                        withdraw(self.store, job_id, f"{WITHDRAWN}the self-test is over")
        tell("deleted the task")

    def _check_dispatcher(self) -> None:
        health = next((s for s in read_health(self.store).sources if s.name == self.name), None)
        if not health or self.store.now() - health.last_poll > health.interval + _SLOW_POLL:
            raise LowtideError(
                f"no dispatcher is polling {self.name!r}. Run `lowtide up` or `lowtide dispatch`."
            )
        if health.error:
            raise LowtideError(f"the dispatcher's last poll failed: {health.error}")

    def _follow(self, task_id: str, tell: Callable[[str], None]) -> None:
        def why_no_job() -> str:
            if status := self._status(task_id):
                return f"the task was pulled, but not run: {status.reason}"
            every = format_duration(self.settings.interval)
            return f"the task was not pulled; the list is polled every {every}"

        job_id = self._wait(lambda: self._job_of(task_id), why_no_job)
        tell(f"it became job {job_id}")

        def why_no_end() -> str:
            answer = why(self.store, job_id)
            return "; ".join(
                [f"the job is {answer.job.state}", *(r.detail for r in answer.reasons)]
            )

        receipt = self._wait(lambda: fetch(self.store, job_id).receipt, why_no_end)
        if receipt.state != "succeeded":
            said = " - ".join([receipt.state, *wording.explanation(receipt)])
            raise LowtideError(f"the job ended as {said}. See `lowtide logs {job_id}`.")
        tell("a worker ran it")

        self._wait(
            lambda: self.source.is_completed(task_id),
            lambda: "the task was not ticked. `lowtide receipts` shows why",
            _POLL_SERVICE_S if self.source.lags else _POLL_S,
        )
        tell("the list shows it as ticked")

    def _status(self, task_id: str) -> TaskStatus | None:
        statuses = read_snapshot(self.store, self.name)
        return next((status for status in statuses if status.task_id == task_id), None)

    def _job_of(self, task_id: str) -> str | None:
        status = self._status(task_id)
        return status.job_id if status else None

    def _wait(
        self, look: Callable[[], T | None], explain: Callable[[], str], every_s: float = _POLL_S
    ) -> T:
        while not (found := look()):
            if time.monotonic() > self._deadline_s:
                raise LowtideError(f"time is up: {explain().rstrip('.')}.")
            time.sleep(every_s)
        return found
