"""The fleet's upkeep: lost leases, deadlines, retention, pauses set from outside."""

from typing import Any

from lowtide.admission.script import Script
from lowtide.admission.store import Call, Store
from lowtide.jobs.policy import extend

_SWEEP = Script("jobs/sweep")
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
        self._is_behind = False
        self._laps = 0
        self.is_in_grace = False  # a lease has run out, but its worker may yet come back

    def sweep(self) -> float:
        """Sweep once, and return the seconds until the next sweep."""
        return self.read(self._store.run(*self.call()))

    def catch_up(self) -> None:
        """Sweep until nothing is overdue and every lane has been looked at."""
        laps_before = None
        while laps_before is None or self._is_behind or 0 <= self._laps - laps_before < 2:
            self.read(self._store.run(*self.call(is_urgent=True)))
            laps_before = self._laps if laps_before is None else laps_before

    def call(self, *, is_urgent: bool = False) -> Call:
        """For a caller that sends the sweep along with other scripts; `read` takes the reply."""
        urgent = is_urgent or self._is_behind
        return _SWEEP, {"last_sweep_ms": self._last_sweep_ms, "is_urgent": urgent}

    def read(self, reply: Any) -> float:
        self._last_sweep_ms, self._laps = reply["now_ms"], reply["laps"]
        self._is_behind, self.is_in_grace = reply["is_behind"], reply["is_in_grace"]
        if reply.get("must_extend"):
            extend(self._store)
        if self._is_behind:
            return _BEHIND_S
        pace_s = _WITH_MANY_LANES_S if reply.get("is_large") else _RESTING_S
        return min(pace_s, float(reply["lease_ms"]) / 6000)
