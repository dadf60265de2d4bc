"""The fleet's upkeep: lost leases, deadlines, retention, pauses set from outside."""

import time
from contextlib import suppress
from typing import Any

from lowtide.base.errors import LowtideError
from lowtide.store import Call, Script, Store

_SWEEP = Script("jobs/sweep")
_UNSWEPT = Script("jobs/unswept")
# How long a reader sweeps in the place of absent workers: their second of grace, and a little more.
STAND_IN_S = 1.5
_RESTING_S = 0.5
_WITH_MANY_LANES_S = 0.2
_BEHIND_S = 0.005


class Sweeper:
    """Every worker and dispatcher has one, so that no process is special.

    It must be called on time: a gap between its sweeps is how the fleet learns that Redis was away.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._last_sweep_ms: int | None = None
        self.is_behind = False
        self.has_provider_batches = False
        self._laps = 0
        self.is_in_grace = False  # a lease has run out, but its worker may yet come back

    def sweep(self) -> float:
        """Sweep once, and return the seconds until the next sweep."""
        return self.read(self._store.run(*self.call()))

    def catch_up(self) -> None:
        """Sweep until nothing is overdue and every lane has been looked at."""
        # The lap that is under way began earlier, so it takes the end of two to see every lane.
        laps_before = None
        while laps_before is None or self.is_behind or 0 <= self._laps - laps_before < 2:
            self.read(self._store.run(*self.call(is_urgent=True)))
            laps_before = self._laps if laps_before is None else laps_before

    def call(self, *, is_urgent: bool = False) -> Call:
        """For a caller that sends the sweep along with other scripts; `read` takes the reply."""
        urgent = is_urgent or self.is_behind
        return _SWEEP, {"last_sweep_ms": self._last_sweep_ms, "is_urgent": urgent}

    def read(self, reply: Any) -> float:
        self._last_sweep_ms, self._laps = reply["now_ms"], reply["laps"]
        self.is_behind, self.is_in_grace = reply["is_behind"], reply["is_in_grace"]
        self.has_provider_batches = reply["has_provider_batches"]
        if reply.get("must_extend"):
            from lowtide.jobs.policy.fleet import extend  # Readers sweep too, and this is rare.

            extend(self._store)
        if self.is_behind:
            return _BEHIND_S
        pace_s = _WITH_MANY_LANES_S if reply.get("is_large") else _RESTING_S
        return min(pace_s, float(reply["lease_ms"]) / 6000)


def sweep_if_nobody_does(store: Store) -> None:
    """For whoever reads jobs. Without it, the job of the last worker to die would run for ever."""
    with suppress(LowtideError):  # a user who may only read still gets an answer
        if not store.run(_UNSWEPT, {}):
            return
        sweeper, give_up_at = Sweeper(store), time.monotonic() + STAND_IN_S
        while True:
            pause_s = sweeper.sweep()
            if not (sweeper.is_in_grace or sweeper.is_behind) or time.monotonic() > give_up_at:
                return
            time.sleep(pause_s)
