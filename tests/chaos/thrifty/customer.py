"""Someone who adds work, cancels some, and retries whatever does not succeed until it does."""

import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from math import inf
from random import Random
from typing import Any, NamedTuple

from lowtide.base.errors import LowtideError
from lowtide.jobs.control import control
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.policy.fleet import apply
from lowtide.jobs.query.records import fetch_many
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.store import keys
from tests.chaos.fleet import Fleet
from tests.chaos.history import History, Order
from tests.chaos.processes import insist, until_accepted
from tests.chaos.workload import TENANTS

FIRST, SECOND, POOL = "first", "second", "either"
FIRST_BUDGET = Decimal("0.008")

_MOST_OPEN = 150  # A slow machine gets fewer jobs.
_DEAREST_CALL = Decimal("0.002")  # no bound or estimate is higher


@dataclass
class Act:
    kind: str  # "cancel", "retry" or "fresh"
    asked_at: float
    done_at: float = inf  # and so it stays if the answer was an error, which may hide a success


class Budget(NamedTuple):
    amount: Decimal
    booked: Decimal  # by its end
    until: float


class Customer:
    def __init__(self, fleet: Fleet, history: History, random: Random, *, is_hasty: bool) -> None:
        """A retry may wait a minute for a canceled call, so one who `is_hasty` makes it fresh."""
        self._fleet, self._history, self._random = fleet, history, random
        self._enqueuer, self._is_hasty = Enqueuer(fleet.store, fleet.policy), is_hasty
        self._open: dict[str, str] = {}  # the names of jobs that have yet to succeed, by id
        self.acts: dict[str, list[Act]] = defaultdict(list)  # by name
        self.budgets: list[Budget] = []  # that the first provider has had
        self.lean_times: list[tuple[float, float]] = []  # in which that may have had no room
        self._budget, self._counted_at = FIRST_BUDGET, time.time()

    def work(self, stop: threading.Event) -> None:
        while not stop.wait(0.3):
            if len(self._open) < _MOST_OPEN:
                self._add(2)
            if self._open and self._random.random() < 0.08:
                self._act(self._random.choice(list(self._open)[-20:]), "cancel")
            self.look_in()

    def look_in(self) -> bool:
        """Returns whether every job has succeeded."""
        self._count_money()
        for job_id in self._history.damaged_ids & self._open.keys():
            del self._open[job_id]
        with suppress(LowtideError):
            for job in fetch_many(self._fleet.store, list(self._open)):
                if job.state == "succeeded":
                    del self._open[job.id]
                elif job.receipt:
                    is_fresh = self._random.random() < 0.25
                    is_fresh |= self._is_hasty and job.state == "canceled"
                    self._act(job.id, "fresh" if is_fresh else "retry")
        return not self._open

    def top_up(self, room: Decimal) -> None:
        """Only between rounds, since a fault may put back the policy that it found."""
        fleet, spent = self._fleet, self._spent()
        budget = max(self._budget, spent + room)
        policy = fleet.policy.model_copy(deep=True)
        limits = policy.providers[FIRST]
        raised = limits.budget.model_copy(update={"daily": budget})
        policy.providers[FIRST] = limits.model_copy(update={"budget": raised})
        self.budgets.append(Budget(self._budget, spent, until=time.time()))
        insist(lambda: apply(fleet.store, policy), "a higher budget")
        self._count_money()
        fleet.policy, self._budget = policy, budget

    def _count_money(self) -> None:
        since, now, budget = self._counted_at, time.time(), self._budget
        if self._spent() + _DEAREST_CALL > budget:
            self.lean_times.append((since, time.time()))
        self._counted_at = now

    def _spent(self) -> Decimal:
        redis: Any = self._fleet.store.redis
        key = keys.SPENT + time.strftime("%Y-%m-%d", time.gmtime())
        micros = insist(lambda: redis.hget(key, f"provider:{FIRST}"), "the books")
        return Decimal(int(micros or 0)) / 10**6

    def _add(self, count: int) -> None:
        orders, sent_at = self._history.orders, time.time()
        names = [f"job{len(orders) + number}" for number in range(count)]
        requests = [self._draw_job(name) for name in names]
        jobs = until_accepted(lambda: self._enqueuer.enqueue(requests), "jobs to be accepted")
        for name, request, job in zip(names, requests, jobs, strict=True):
            orders[name], self._open[job.id] = Order(request, sent_at, job.id), name

    def _draw_job(self, name: str) -> JobRequest:
        random = self._random
        where = random.choice([FIRST, SECOND, POOL, POOL])
        options: dict[str, Any] = {
            "title": name,
            "key": name,
            "tenant": random.choice(TENANTS),
            "delay": random.choice([None, random.uniform(0.1, 2)]),
        }
        if random.random() < 0.55:
            by = random.uniform(14, 24) if random.random() < 0.8 else None
            return JobRequest(target=f"row_{where}", args=[f"{name} 0"], by=by, **options)
        steps = random.randint(2, 5)
        mishap = random.choice(["", "", "fails", "dies"])
        return JobRequest(
            target=f"talk_{where}",
            args=[name, steps, mishap, random.randrange(steps)],
            by=random.uniform(14, 24) if random.random() < 0.35 else None,
            idempotent=random.random() < 0.75,
            retries=random.randint(0, 1),
            backoff=0.2,
            **options,
        )

    def _act(self, job_id: str, kind: str) -> None:
        self.acts[self._open[job_id]].append(act := Act(kind, time.time()))
        with suppress(LowtideError):
            if kind == "cancel":
                control.cancel(self._fleet.store, job_id)
            else:
                control.retry(self._fleet.store, job_id, fresh=kind == "fresh")
            act.done_at = time.time()
