"""Whatever happens to jobs and their calls, every total is the sum of its rows."""

import json
import random
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from lowtide.jobs.control import control
from lowtide.jobs.submit.enqueue import NewBatch
from lowtide.jobs.upkeep.repair import Checked, check_books
from lowtide.store import keys
from tests.jobs.meter.conftest import held
from tests.support.calls import admit, end, report_so_far

SETTINGS = """
lease = "1s"
[providers.p]
budget.daily = 1000
[providers.q]
budget.monthly = 1000
[handlers.h]
kind = "command"
argv = ["true"]
"""
FIELDS = {
    "cost": "lt_spent",
    "estimated": "lt_estimated",
    "saved": "lt_saved",
    "tokens": "lt_used_tokens",
    "calls": "lt_calls",
}
MODELS = ("big", "small one")
GUEST = "guest"  # the tenant of the calls that belong to no job


@dataclass(eq=False)
class Run:
    claim: object
    tenant: str
    reported: Counter = field(default_factory=Counter)  # millionths, by model


class Night:
    """Acts as workers and people do, and keeps its own account of what was really paid."""

    def __init__(self, fleet, seed):
        self.fleet, self.store, self.random = fleet, fleet.store, random.Random(seed)
        self.tenants, self.paid = {}, Counter()  # by job
        self.live, self.lost, self.calls, self.void = [], [], {}, set()
        self.done = Counter()

    def amount(self):
        """In 64ths, which a float holds exactly."""
        return self.random.randrange(1, 64) / 64

    def add(self):
        tenant, provider = self.random.choice("ab"), self.random.choice("pq")
        request = self.fleet.request(
            target="h", provider=provider, tenant=tenant, cost=self.amount(), batch="night"
        )
        (job,) = self.fleet.enqueuer.enqueue([request], batch=NewBatch(Decimal(1000)))
        self.tenants[job.id] = tenant
        return self.start()

    def start(self):
        self.live += [Run(claim, self.tenants[claim.job_id]) for claim in self.fleet.claim()]
        return True

    def call(self):
        run, name = self.random.choice([None, *self.live]), f"call {self.done['call']}"
        payer = {"provider": self.random.choice("pq"), "tenant": run.tenant if run else GUEST}
        call = payer | {"tokens": 7, "model": self.random.choice(MODELS)}
        assert "grant" in admit(self.store, name, 1, run and run.claim, **call)
        self.calls[name] = run
        return True

    def end_call(self):
        if not self.calls:
            return False
        run = self.calls.pop(name := self.random.choice(list(self.calls)))
        cost, tokens = self.amount(), self.random.randrange(20)
        for _ in range(self.random.choice([1, 2])):
            end(self.store, name, cost, tokens=tokens, model=self.random.choice(MODELS))
        if name not in self.void:
            self.paid[run.claim.job_id if run else GUEST] += cost * 1e6
        return True

    def totals(self, run):
        run.reported[self.random.choice(MODELS)] += self.amount() * 1e6
        parts = [{"model": m, "cost": n, "tokens": n // 1000} for m, n in run.reported.items()]
        if len(parts) == 1:
            return parts[0]
        return {"parts": parts} | {key: sum(p[key] for p in parts) for key in ("cost", "tokens")}

    def report(self):
        if self.live:
            run = self.random.choice(self.live)
            report_so_far(self.store, run.claim, self.totals(run))
        return bool(self.live)

    def settle(self, runs=None):
        if not (runs := self.live if runs is None else runs):
            return False
        runs.remove(run := self.random.choice(runs))
        state, totals = self.random.choice(["succeeded", "failed"]), self.totals(run)
        for _ in range(self.random.choice([1, 2])):
            self.fleet.settle(run.claim, state, extra=totals)
        if run not in self.void:
            self.paid[run.claim.job_id] += totals["cost"]
        return True

    def settle_late(self):
        return self.settle(self.lost)

    def lose_workers(self):
        self.fleet.pass_time(3)
        self.lost, self.live, were_some = self.lost + self.live, [], bool(self.live)
        return were_some

    def next_day(self):
        self.lose_workers()
        self.fleet.clock.advance(days=1)
        self.fleet.pass_time(2)
        return True

    def ended(self, *states):
        jobs = [job for job in self.tenants if self.fleet.job(job).state in states]
        return self.random.choice(jobs) if jobs else None

    def retry(self):
        job = self.ended("failed", "unknown")
        return job and control.retry(self.store, job) and self.start()

    def correct(self):
        if not (job := self.ended("failed", "unknown", "succeeded")):
            return False
        cost, tokens = self.random.choice([0, self.amount(), 9]), self.random.choice([None, 0, 50])
        control.correct(self.store, job, cost=Decimal(cost), tokens=tokens)
        self.paid[job] = cost * 1e6
        self.void |= {run for run in self.lost if run.claim.job_id == job}
        self.void |= {name for name, run in self.calls.items() if run and run.claim.job_id == job}
        return True


def nonzero(sums):
    return {name: amount for name, amount in sums.items() if amount}


def read(store, pattern):
    return {
        (key.decode().rpartition(":")[2], name.decode()): int(amount)
        for key in store.redis.keys(pattern)
        for name, amount in store.redis.hgetall(key).items()
    }


def rows_of_job(store, job):
    """Those of its record, which add up to the totals there."""
    text, *totals = store.redis.hmget(f"rq:job:{job}", "lt_charges", *FIELDS.values())
    rows = {}
    for line in (text or b"").decode().splitlines():
        name, amounts = line.split("\t")
        rows[name] = dict(zip(FIELDS, map(int, amounts.split()), strict=True))
    assert [sum(row[m] for row in rows.values()) for m in FIELDS] == [int(n or 0) for n in totals]
    assert all(0 <= row["estimated"] <= row["cost"] for row in rows.values())
    return rows


def rows_of_reservation(text):
    reservation = json.loads(text)
    rows, used = reservation.get("charges", {}), reservation.get("used", {})
    for measure in FIELDS:
        assert sum(row.get(measure, 0) for row in rows.values()) == used.get(measure, 0)
    return rows


def check_totals(store, jobs):
    rows, spent = read(store, keys.CHARGES + "*"), Counter()
    for (day, name), amount in rows.items():
        measure, provider, _, tenant, _ = name.split(" ", 4)
        for period in (day, day[:7]) if measure == "cost" else ():
            spent[period, f"provider:{provider}"] += amount
            spent[period, f"tenant:{tenant}"] += amount
    assert read(store, keys.SPENT + "*") == nonzero(spent)

    of_jobs = [row for job in jobs for row in rows_of_job(store, job).items()]
    reservations = store.redis.hvals(keys.RESERVATIONS)
    under_way = [row for text in reservations for row in rows_of_reservation(text).items()]
    kept = Counter()
    for name, amounts in of_jobs + under_way:
        day, names = name.split(" ", 1)
        kept.update({(day, f"{measure} {names}"): n for measure, n in amounts.items()})
    assert nonzero(kept) == {row: n for row, n in rows.items() if row[1].split(" ")[3] != GUEST}

    def cost(some):
        return sum(amounts.get("cost", 0) for _, amounts in some)

    shared = store.redis.hmget(keys.SHARED + "batch:night", "spent", "reserved")
    holding = sum(sum(json.loads(text)["held"].values()) for text in reservations)
    assert [int(n or 0) for n in shared] == [cost(of_jobs + under_way), holding]
    assert int(store.redis.hget(keys.BATCH + "night", "spent") or 0) == cost(of_jobs)


STEPS = {"add": 3, "call": 6, "end_call": 4, "report": 3, "settle": 2, "lose_workers": 1}
STEPS |= {"settle_late": 2, "retry": 2, "correct": 2, "next_day": 0.5}


@pytest.mark.parametrize("seed", range(3))
def test_every_total_is_the_sum_of_its_rows(fleet, store, seed):
    fleet.clock.set(datetime(2027, 1, 30, 12, tzinfo=UTC))
    fleet.apply(SETTINGS)
    night = Night(fleet, seed)
    for step in night.random.choices(list(STEPS), list(STEPS.values()), k=120):
        night.done[step] += bool(getattr(night, step)())
        check_totals(store, night.tenants)
    assert all(night.done[step] for step in STEPS), night.done
    assert check_books(store) == Checked([], [], [])

    while night.end_call() or night.settle() or night.settle_late():
        check_totals(store, night.tenants)
    night.lose_workers()
    assert held(store) == []
    for job in map(fleet.job, night.tenants):
        assert job.cost * 10**6 == night.paid[job.id]
        assert sum(entry.cost or 0 for entry in job.history) == job.cost
    months = read(store, keys.SPENT + "????-??")
    assert sum(n for (_, s), n in months.items() if "provider" in s) == night.paid.total()
