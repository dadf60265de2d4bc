"""Random families, chains, batches and changes, while hardly any ended job may be kept."""

import json
import random
from collections import Counter
from contextlib import suppress

import pytest

from lowtide.base.errors import LowtideError
from lowtide.jobs.control import control
from lowtide.jobs.control.control import Edit
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.batches import NoSuchBatch, read_results
from lowtide.jobs.query.records import fetch_many
from lowtide.jobs.query.selection import list_jobs
from lowtide.jobs.submit.enqueue import NewBatch
from lowtide.jobs.upkeep.repair import Checked, check_books
from lowtide.service import Service
from lowtide.store import keys
from tests.jobs.lua.test_dependencies import FAMILY, asker, go_on, spawn

LIMITS = ['retention = "3s"', "max_ended_jobs = 1", 'max_ended_bytes = "1MB"']
PADDING = " " * 150_000  # A few such results are more than may be kept.


class Run:
    """A job's title says what it does. One without children costs 1, and returns its own id."""

    def __init__(self, fleet, seed):
        self.fleet, self.store, self.random = fleet, fleet.store, random.Random(seed)
        self.service = Service(fleet.store, FleetPolicy())
        self.claims, self.added, self.batches, self.rows = [], [], [], 0
        self.awaited, self.parents = {}, {}  # by a job's id
        self.left = {}  # of a parent's max_cost
        self.succeeded, self.failed, self.seen = set(), set(), Counter()

    def add(self, batch=None):
        kind = self.random.choice(["plain", "chained", "parent"])
        known = [job.id for job in fetch_many(self.store, self.added[-4:])]
        options = {"after": known[-2:]} if kind == "chained" else {}
        options |= {"max_cost": 2} if kind == "parent" and self.random.random() < 0.4 else {}
        run_anyway = bool(options.get("after")) and self.random.random() < 0.5
        job = self.fleet.add(kind, target="h", batch=batch, run_anyway=run_anyway, **options)
        self.added.append(job)
        self.awaited[job] = options.get("after", [])
        if "max_cost" in options:
            self.left[job] = 2

    def add_batch(self):
        """Its first row has the key of the last batch's last."""
        numbers, self.rows = range(self.rows, self.rows + 3), self.rows + 2
        rows = [self.fleet.request("plain", target="h", key=str(n)) for n in numbers]
        jobs = self.service.batches.add(rows, NewBatch())
        name = self.service.batches.latest(1)[0].name
        self.batches.append(
            (name, {job.id for job in fetch_many(self.store, [j.id for j in jobs])})
        )
        self.add(name)

    def claim(self):
        for claim in self.fleet.claim(3):
            assert claim.job_id not in self.succeeded, "paid twice"
            ask = asker(self.fleet, claim)
            if claim.job.title == "parent" and not claim.job.stage:
                plan = self.random.sample("abcd", 3)
                self.awaited[claim.job_id] = spawn(ask, *plan)
                self.parents |= dict.fromkeys(self.awaited[claim.job_id], claim.job_id)
            else:
                self.check_inputs(ask, self.awaited.get(claim.job_id, []))
            self.claims.append(claim)

    def check_inputs(self, ask, awaited):
        inputs = []
        while page := ask("inputs", skipped=len(inputs)):
            inputs += page
        for job, given in zip(awaited, inputs, strict=True):
            assert given.strip() == job if given else job in self.failed, "a result was lost"
            self.seen["input"] += 1

    def settle(self):
        if not self.claims:
            return
        claim = self.claims.pop(self.random.randrange(len(self.claims)))
        job, is_parent = claim.job_id, claim.job.title == "parent"
        cost = 0 if is_parent else 1
        if self.parents.get(job) in self.left:
            self.left[self.parents[job]] -= 1
            assert self.left[self.parents[job]] >= 0, "a cap was passed"
        if self.random.random() < 0.2:
            self.fleet.settle(claim, "failed", cost)
            self.failed.add(job)
        elif is_parent and not claim.job.stage and self.random.random() < 0.7:
            go_on(self.fleet, claim, cost=0)
        else:
            self.fleet.settle(claim, cost=cost, result_json=json.dumps(job + PADDING))
            self.succeeded.add(job)

    def edit(self):
        for job in list_jobs(self.store, "waiting"):
            if job.title == "parent" and job.id not in self.left:
                control.edit(self.store, job.id, Edit(max_cost=3))
                # What is under way was admitted already, and what was paid counts.
                family = [child for child, parent in self.parents.items() if parent == job.id]
                spent = sum(child.cost or 0 for child in fetch_many(self.store, family))
                under_way = sum(claim.job_id in family for claim in self.claims)
                self.left[job.id] = max(3 - spent, under_way)
                self.seen["edited"] += 1

    def change_many(self):
        if not self.batches:
            return
        selectors = {"batch": self.random.choice(self.batches[-2:])[0]}
        with suppress(NoSuchBatch):
            self.service.changes.cancel(selectors).make()
            for state in ("canceled", "failed"):
                self.grant_afresh(list_jobs(self.store, state))
                retry = self.service.changes.retry(selectors | {"state": state})
                self.seen["retried"] += retry.make().changed

    def grant_afresh(self, jobs):
        """A retry may give a family its max_cost once more."""
        for job in jobs:
            if (parent := job.parent or job.id) in self.left:
                self.left[parent] = 3 + sum(bool(self.parents.get(c.job_id)) for c in self.claims)

    def decide(self):
        """The person looks only at what needs them."""
        for job in fetch_many(self.store, [*map(bytes.decode, self.needs_person())]):
            self.seen["decided"] += 1
            self.failed.add(job.id)
            with suppress(LowtideError):
                control.cancel(self.store, job.id)
            with suppress(LowtideError):
                control.resolve(self.store, job.id, "failed")

    def needs_person(self):
        return self.store.redis.zrange(keys.NEEDS_PERSON, 0, -1)

    def pass_time(self):
        self.fleet.clock.advance(seconds=self.random.choice([1, 100]))
        self.fleet.sweeper.catch_up()
        self.seen["spared"] += self.store.redis.zcard(keys.SPARED)
        self.failed |= {job.id for job in list_jobs(self.store, "failed")}
        for name, ids in self.batches[-3:]:
            with suppress(NoSuchBatch):
                rows = read_results(self.store, name)
                assert all(row.state != "gone" for row in rows if row.id in ids), "a row was lost"


@pytest.mark.parametrize(("seed", "limit"), list(enumerate(LIMITS)))
def test_nothing_is_lost_paid_twice_or_stranded(fleet, store, seed, limit):
    fleet.apply(f'lease = "300d"\n{limit}\n{FAMILY}cost = 1')
    run = Run(fleet, seed)
    steps = [run.add, run.add_batch, run.claim, run.settle]
    steps += [run.edit, run.change_many, run.decide, run.pass_time]
    for step in run.random.choices(steps, [3, 0.7, 4, 9, 1, 1, 0.5, 2], k=200):
        fleet.clock.advance(seconds=0.01)
        step()
    assert check_books(store) == Checked([], [], [])

    while run.claim() or run.claims or run.needs_person():
        run.settle()
        run.decide()
    assert list_jobs(store, "waiting") == [], "stranded"
    assert (+run.seen).keys() == {"input", "edited", "retried", "decided", "spared"}

    for _ in range(2):
        fleet.clock.advance(days=8)
        fleet.sweeper.catch_up()
    assert (store.redis.keys("rq:*"), fleet.leaks()) == ([], [])
    assert [key for job in run.added for key in store.redis.keys(f"*{job}*")] == []
