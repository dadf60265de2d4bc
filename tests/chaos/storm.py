"""Rounds of faults. After each, all is healed, and the daemons must come back by themselves."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from random import Random

from lowtide.admission.scope import Scope
from lowtide.jobs.control.resume import resume
from tests.chaos.faults import ALONE, ANYWHERE, FAULTS, Target
from tests.chaos.fleet import Fleet
from tests.chaos.history import History, Strike
from tests.chaos.processes import insist, wait_for
from tests.chaos.workload import TENANTS, draw

# For a trial with a load of its own, which has no guest and no orders whose records may be damaged.
UNDER_ANY_LOAD = [k for k in (*ANYWHERE, *ALONE) if FAULTS[k].takes not in ("guest", "job")]

_MIXED_ROUND_S = 8.0
_TRIES_A_MIXED_ROUND = 56


class Storm:
    """The seed fixes which faults are tried, where and when. What they hit is up to the moment."""

    def __init__(self, fleet: Fleet, history: History, random: Random) -> None:
        self.fleet, self._history, self._random = fleet, history, random
        self.faults = dict(FAULTS)  # A trial may add some of its own.
        self._taken: dict[tuple[str, str], threading.Lock] = defaultdict(threading.Lock)

    def can(self, kind: str) -> bool:
        return self.fleet.network.is_isolated or not self.faults[kind].needs_namespaces

    def lock_of(self, thing: str) -> threading.Lock:
        """While it is held, no fault takes that thing."""
        return self._taken["", thing]

    def alone(self, kind: str) -> None:
        if self.can(kind):
            self._round([(kind, self._random.uniform(0, 0.3))])

    def mixed(self, kinds: Sequence[str], beside: str | None = None) -> None:
        weights = {kind: self.faults[kind].weight for kind in kinds if self.can(kind)}
        plan = [(beside, self._random.uniform(0.5, 2))] if beside and self.can(beside) else []
        for _ in range(_TRIES_A_MIXED_ROUND):
            kind = draw(self._random, weights)
            latest_s = _MIXED_ROUND_S - self.faults[kind].lasts_s[0]
            plan.append((kind, self._random.uniform(0, latest_s)))
        self._round(plan)

    def _round(self, plan: list[tuple[str, float]]) -> None:
        fleet = self.fleet
        lives = {member: member.life for member in fleet.members}
        with ThreadPoolExecutor(len(plan)) as pool:
            seeded = [(*step, len(plan) == 1, Random(self._random.random())) for step in plan]
            for future in [pool.submit(self._strike, *step) for step in seeded]:
                future.result()
        wait_for(fleet.redis.is_whole, "Redis to be whole again")
        healed_at = time.time()
        for member, delay_s in fleet.wait_until_heard().items():
            if member.life == lives[member]:
                after = plan[0][0] if len(plan) == 1 else "mixed faults"
                what = f"{member.role} {member.life} after {after}"
                self._history.recoveries.append((what, healed_at, healed_at + delay_s))
        self._history.all_back_at.append(time.time())

    def _strike(self, kind: str, after_s: float, is_alone: bool, random: Random) -> None:
        fault, fleet = self.faults[kind], self.fleet
        members = fleet.dispatchers if fault.takes == "dispatcher" else fleet.workers
        site = random.choice(members).site
        where = site.name if fault.is_at_host else ""
        lasts_s = random.uniform(*fault.lasts_s)
        time.sleep(after_s)
        if not (lock := self._taken[where, fault.takes]).acquire(blocking=False):
            return
        strike = Strike(kind, where, is_alone)
        for _ in fault.strike(Target(fleet, self._history, site, random)):
            self._history.strikes.append(strike)
            time.sleep(lasts_s)
        strike.ended = time.time()
        lock.release()

    def lift_pauses(self) -> None:
        """A failover may undo a resume, which errs on the safe side."""
        scopes = [Scope.of(provider) for provider in (None, "bulk", "east", "west")]
        scopes += [Scope.of(tenant=name) for name in TENANTS]
        insist(lambda: [resume(self.fleet.store, scope) for scope in scopes], "a resume")
