"""Makes one job for each occurrence of a schedule, however many dispatchers run.

An occurrence is first written down as owed, and then stored under an id that follows from it. So
whoever finds it owed after a crash can store it again without making a second job. Its key sees
to that if the first has been dropped meanwhile.
"""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import replace

from lowtide.base.errors import LowtideError, RedisUnavailable
from lowtide.base.units import to_ms
from lowtide.dispatcher.schedules.settings import ScheduleSettings
from lowtide.dispatcher.schedules.state import (
    SEEN_EVERY,
    State,
    Swap,
    parse_state,
    read_stored,
    swap_states,
)
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.query.records import ENDED, fetch_many
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.store import Store

_ON_TIME_MS = 120_000  # an occurrence that is later than this was missed
_TAKEN_UP_WITHIN_MS = 10_000  # by a dispatcher on the applied settings, which drops a schedule
_HELD_UP_A_STEP = 20  # Each costs a request, so more than these take turns.
_MOST_ROUNDS = 5  # An occurrence takes three: it is owed, it is stored, and nothing is left to do.

logger = logging.getLogger(__name__)


class Scheduler:
    """Serves all the schedules. While none is due or changes, a step takes two requests."""

    def __init__(
        self, store: Store, enqueuer: Enqueuer, schedules: Mapping[str, ScheduleSettings], zone: str
    ) -> None:
        self._store = store
        self._served = [
            _Served(store, enqueuer, name, settings, zone) for name, settings in schedules.items()
        ]

    def step(self) -> float:
        """Add the jobs that are due. Returns the seconds until the next whole one by Redis."""
        now_ms, stored = to_ms(self._store.now()), read_stored(self._store)
        resting, awake = list[_Served](), list[_Served]()
        for one in self._served:
            (resting if one.may_rest(stored.get(one.name, ""), now_ms) else awake).append(one)
        held_up = sorted((one for one in resting if one.is_held_up), key=lambda one: one.looked_ms)
        awake += held_up[:_HELD_UP_A_STEP]
        for _ in range(_MOST_ROUNDS):
            swaps = {one: one.look(stored.get(one.name, ""), now_ms) for one in awake}
            if not (awake := [one for one, swap in swaps.items() if swap]):
                break
            swap_states(self._store, list(filter(None, swaps.values())))
            stored = read_stored(self._store)
        return 1 - now_ms % 1000 / 1000


class _Served:
    """One schedule, with what this dispatcher last made of it."""

    def __init__(
        self, store: Store, enqueuer: Enqueuer, name: str, settings: ScheduleSettings, zone: str
    ) -> None:
        self._store, self._enqueuer = store, enqueuer
        self.name, self._settings, self._zone = name, settings, settings.timezone or zone
        self.is_held_up = False  # by something that may end at any time
        self.looked_ms = 0
        self._is_new = True  # so its settings are later than those that the state was made from
        self._rests_as, self._wakes_ms = "", 0
        self._error = ""

    def may_rest(self, stored: str, now_ms: int) -> bool:
        return stored == self._rests_as and now_ms < self._wakes_ms

    def look(self, stored: str, now_ms: int) -> Swap | None:
        """The next change to its state. If there is none, it rests."""
        self.looked_ms, seen_every_ms = now_ms, to_ms(SEEN_EVERY)
        try:
            state = parse_state(stored)
            if (wanted := self._advance(state, now_ms)) != state:
                if wanted.problem and wanted.problem != (state and state.problem):
                    logger.warning("Schedule %s: %s", self.name, wanted.problem)
                self._wakes_ms = now_ms
                return Swap(self.name, stored, wanted)
            seen_again_ms = wanted.seen_ms + seen_every_ms
            self._wakes_ms = min(seen_again_ms, wanted.next_after(now_ms) or seen_again_ms)
            self.is_held_up = bool(wanted.problem) or wanted.is_removed
            self._is_new, self._error = False, ""
        except RedisUnavailable:
            raise
        except Exception as error:  # It must not hold up the others.
            if repr(error) != self._error:
                logger.exception("Schedule %s", self.name)
            self._error, self.is_held_up, self._wakes_ms = repr(error), True, now_ms + seen_every_ms
        self._rests_as = stored
        return None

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
        job_id = hashlib.sha256(f"schedule {self.name} {due_ms}".encode()).hexdigest()[:16]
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
            key=f"occurrence:{state.job}",
            # This keeps even an old job that a person retries from running beside a new one.
            serial=None if settings.overlap else f"schedule {self.name}",
            origin={"schedule": self.name, "at_ms": state.done_ms},
            title=None if settings.text else self.name,
            **settings.job_options,
        )
        try:
            self._enqueuer.enqueue([request])
        except RedisUnavailable:
            raise
        except LowtideError as error:
            return replace(state, problem=f"its job cannot be added: {error}")
        return replace(state, is_owed=False, problem="")
