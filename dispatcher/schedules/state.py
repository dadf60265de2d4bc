"""Where each schedule has got to, as Redis keeps it."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import NamedTuple, cast
from zoneinfo import ZoneInfo

from cronsim import CronSim

from lowtide.base.units import from_ms, to_ms
from lowtide.jobs.query.records import fetch_many
from lowtide.store import Script, Store, decode_fields, keys

SEEN_EVERY = timedelta(seconds=30)

_SWAP = Script("dispatcher/swap_schedule")
_SWAPS_A_SCRIPT = 100
_UNSERVED_AFTER = 4 * SEEN_EVERY
_LISTED_FOR = timedelta(days=7)  # after that, it has probably left the settings


@dataclass(frozen=True, slots=True)
class Schedule:
    name: str
    cron: str
    timezone: str
    handler: str
    next_at: datetime | None  # in the past if that occurrence is held up
    last_job: str | None
    problem: str
    last_state: str | None = None  # of that job, while it is kept

    @property
    def has_failed(self) -> bool:
        return self.last_state in ("failed", "expired", "unknown")


@dataclass(frozen=True)
class State:
    """A stored format."""

    cron: str
    zone: str
    handler: str
    done_ms: int  # every occurrence up to this time has been dealt with
    seen_ms: int  # when a dispatcher last served it
    job: str | None = None  # the latest
    is_owed: bool = False  # that job may not be stored yet
    problem: str = ""  # why an occurrence that is due has no job
    is_removed: bool = False  # settings without it were applied, at `seen_ms`

    def is_served(self, now_ms: int) -> bool:
        return now_ms - self.seen_ms <= to_ms(_UNSERVED_AFTER)

    def next_after(self, at_ms: int) -> int | None:
        # In the hour that comes twice, a time may be found that has passed already.
        return next((ms for ms in map(to_ms, self._times(at_ms)) if ms > at_ms), None)

    def latest_due(self, now_ms: int) -> int | None:
        first = self.next_after(self.done_ms)
        if first is None or first > now_ms:
            return None
        earlier = map(to_ms, self._times(now_ms + 1000, reverse=True))
        return max(first, next((ms for ms in earlier if ms <= now_ms), first))

    def describe(self, name: str, now: datetime) -> Schedule:
        next_ms = self.done_ms if self.is_owed else self.next_after(self.done_ms)
        next_at = None if next_ms is None else from_ms(next_ms)
        problem = self.problem if self.is_served(to_ms(now)) else "no dispatcher serves it"
        return Schedule(name, self.cron, self.zone, self.handler, next_at, self.job, problem)

    def _times(self, at_ms: int, *, reverse: bool = False) -> CronSim:
        return CronSim(self.cron, from_ms(at_ms).astimezone(ZoneInfo(self.zone)), reverse=reverse)


class Swap(NamedTuple):
    name: str
    old: str  # as it was stored; "" for nothing
    new: State


def read_stored(store: Store) -> dict[str, str]:
    """The state of each schedule, as text."""
    with store.errors():
        return decode_fields(cast(dict[bytes, bytes], store.redis.hgetall(keys.SCHEDULES)))


def swap_states(store: Store, swaps: Sequence[Swap]) -> None:
    """Passes over each that another dispatcher has changed since it was read."""
    encoded = [[name, old, json.dumps(vars(new))] for name, old, new in swaps]
    for start in range(0, len(encoded), _SWAPS_A_SCRIPT):
        store.run(_SWAP, {"swaps": encoded[start : start + _SWAPS_A_SCRIPT]})


def read_schedules(store: Store, now: datetime) -> list[Schedule]:
    listed = [
        state.describe(name, now)
        for name, text in sorted(read_stored(store).items())
        if (state := parse_state(text))
        and not state.is_removed
        and now - from_ms(state.seen_ms) < _LISTED_FOR
    ]
    jobs = fetch_many(store, [schedule.last_job for schedule in listed if schedule.last_job])
    states = {job.id: job.state for job in jobs}
    return [replace(it, last_state=states.get(it.last_job or "")) for it in listed]


def remove_other_schedules(store: Store, kept: Collection[str]) -> None:
    """They are only marked, since a dispatcher with other settings may still be serving them."""
    while True:
        now_ms = to_ms(store.now())
        swaps = [
            Swap(name, text, replace(state, is_removed=True, seen_ms=now_ms))
            for name, text in read_stored(store).items()
            if name not in kept and (state := parse_state(text)) and not state.is_removed
        ]
        if not swaps:
            return
        swap_states(store, swaps)


def parse_state(stored: str) -> State | None:
    try:
        return State(**json.loads(stored))
    except (ValueError, TypeError):
        return None
