"""One look at Redis for all the destinations and channels that have nothing to do."""

import threading
import time
from collections.abc import Callable
from typing import Protocol

from lowtide.jobs.query.events import BEGINNING, latest_event_id
from lowtide.store import Store

_FRESH_FOR_S = 0.1
_STEP_ANYWAY_EVERY_S = 30.0  # A Redis that has gone back in time may have undone a step.


class Served(Protocol):
    """Once it is idle, only an event or an entry in its queue gives it work."""

    queue: str  # a key
    is_idle: bool  # after its last step

    def step(self) -> float: ...


class Lookout:
    def __init__(self, store: Store, clock: Callable[[], float] = time.monotonic) -> None:
        self._store, self._clock = store, clock
        self._queues: list[str] = []
        self._lock = threading.Lock()
        self._seen: tuple[str, set[str]] = (BEGINNING, set())
        self._fresh_until_s = 0.0

    def minding(self, served: Served) -> Callable[[], float]:
        """Its step, which is left out while it would find nothing."""
        self._queues.append(served.queue)
        stepped_after, anyway_at_s, wait_s = BEGINNING, 0.0, 0.0

        def step() -> float:
            nonlocal stepped_after, anyway_at_s, wait_s
            latest_event, filled = self._look()
            has_news = latest_event != stepped_after or served.queue in filled
            if has_news or not served.is_idle or self._clock() >= anyway_at_s:
                stepped_after, anyway_at_s = latest_event, self._clock() + _STEP_ANYWAY_EVERY_S
                wait_s = served.step()
            return wait_s

        return step

    def _look(self) -> tuple[str, set[str]]:
        """The id of the latest event, and the queues that are not empty."""
        with self._lock:
            if self._clock() >= self._fresh_until_s:
                self._seen = latest_event_id(self._store), self._filled()
                self._fresh_until_s = self._clock() + _FRESH_FOR_S
            return self._seen

    def _filled(self) -> set[str]:
        redis = self._store.redis
        with self._store.errors():
            if not redis.exists(*self._queues):
                return set()
            with redis.pipeline(transaction=False) as pipeline:
                for queue in self._queues:
                    pipeline.exists(queue)
                found = pipeline.execute()
        return {queue for queue, exists in zip(self._queues, found, strict=True) if exists}
