"""Makes one job for each occurrence of a schedule, however many dispatchers run.

An occurrence is first written down as owed, and then stored under an id that follows from it. So
whoever finds it owed after a crash can store it again without making a second job.
"""

import hashlib
import logging
from dataclasses import replace

from lowtide.base.errors import LowtideError, RedisUnavailable
from lowtide.base.units import to_ms
from lowtide.dispatcher.schedules.settings import ScheduleSettings
from lowtide.dispatcher.schedules.state import SEEN_EVERY, State, read_state, swap_state
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.query.records import ENDED, fetch_many
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.store import Store

_ON_TIME_MS = 120_000  # an occurrence that is later than this was missed
_LOOK_EVERY_S = 1.0
_TAKEN_UP_WITHIN_MS = (
    10_000  # By then, a dispatcher on the applied settings has dropped a schedule.
)

logger = logging.getLogger(__name__)


class Scheduler:
    def __init__(
        self, store: Store, enqueuer: Enqueuer, name: str, settings: ScheduleSettings, zone: str
    ) -> None:
        self._store, self._enqueuer = store, enqueuer
        self._name, self._settings, self._zone = name, settings, settings.timezone or zone
        self._is_new = True  # so its settings are later than those that the state was made from

    def step(self) -> float:
        """Add the job that is due, if there is one. Returns the seconds until it looks again."""
        now_ms = to_ms(self._store.now())
        while True:
            stored, state = read_state(self._store, self._name)
            wanted = self._advance(state, now_ms)
            if wanted == state:
                self._is_new = False
                break
            swap_state(self._store, self._name, stored, wanted)
            if wanted.problem and wanted.problem != (state and state.problem):
                logger.warning("Schedule %s: %s", self._name, wanted.problem)
        next_ms = wanted.next_after(now_ms)
        return min(_LOOK_EVERY_S, (next_ms - now_ms) / 1000) if next_ms else _LOOK_EVERY_S

    def _advance(self, state: State | None, now_ms: int) -> State:
        settings = self._settings
        if not state:
            return State(settings.cron, self._zone, settings.handler, now_ms, now_ms)
        if state.is_removed:
            if not self._is_new and now_ms - state.seen_ms < _TAKEN_UP_WITHIN_MS:
                return state
            done_ms = max(state.done_ms, now_ms) if self._is_new else state.done_ms
            state = replace(state, is_removed=False, done_ms=done_ms)
        if (state.cron, state.zone) != (settings.cron, self._zone):
            # Two dispatchers that kept changing it back would start it afresh for ever.
            if not self._is_new and state.is_served(now_ms):
                return state
            done_ms = max(state.done_ms, now_ms)
            state = replace(state, cron=settings.cron, zone=self._zone, done_ms=done_ms)
        if now_ms - state.seen_ms > to_ms(SEEN_EVERY):
            state = replace(state, seen_ms=now_ms)
        state = replace(state, handler=settings.handler)
        if state.is_owed:
            return self._add_job(state)
        if (due_ms := state.latest_due(now_ms)) is None:
            return replace(state, problem="")
        if not settings.catch_up and now_ms - due_ms > _ON_TIME_MS:
            return replace(state, done_ms=due_ms, problem="")
        if not settings.overlap and state.job and self._is_unfinished(state.job):
            return replace(state, problem=f"it waits for its previous job, {state.job}, to end")
        job_id = hashlib.sha256(f"schedule {self._name} {due_ms}".encode()).hexdigest()[:16]
        return replace(state, done_ms=due_ms, job=job_id, is_owed=True, problem="")

    def _is_unfinished(self, job_id: str) -> bool:
        return any(job.state not in ENDED for job in fetch_many(self._store, [job_id]))

    def _add_job(self, state: State) -> State:
        settings = self._settings
        request = JobRequest(
            target=settings.handler,
            args=[] if settings.text is None else [settings.text],
            kwargs=settings.kwargs,
            id=state.job,
            # This keeps even an old job that a person retries from running beside a new one.
            serial=None if settings.overlap else f"schedule {self._name}",
            origin={"schedule": self._name, "at_ms": state.done_ms},
            title=None if settings.text else self._name,
            **settings.job_options,
        )
        try:
            self._enqueuer.enqueue([request])
        except RedisUnavailable:
            raise
        except LowtideError as error:
            return replace(state, problem=f"its job cannot be added: {error}")
        return replace(state, is_owed=False, problem="")
