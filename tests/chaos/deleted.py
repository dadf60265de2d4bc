"""A person who adds jobs and deletes them again, beside the usual load and its judge.

The names of those jobs are marks, which are in their text, results, files and answers. The usual
judge shows that nothing else is touched, and holds the books against the bill for all of them.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random
from typing import Any

from lowtide.base.errors import LowtideError
from lowtide.jobs.control import control
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.query.records import ENDED, JobRecord, fetch_many
from lowtide.jobs.submit.enqueue import Enqueuer, NewBatch
from lowtide.store import keys
from tests.chaos.command import Command
from tests.chaos.faults import ALONE, ANYWHERE
from tests.chaos.fleet import Fleet
from tests.chaos.history import History
from tests.chaos.judge import PRICE_MICROS, Violation
from tests.chaos.ledger import read_ledger
from tests.chaos.marks import MARK, Finds, marks_in_redis, marks_on_hosts
from tests.chaos.processes import Stuck, insist, wait_for
from tests.chaos.run import Run
from tests.chaos.storm import Storm
from tests.chaos.trial import Findings, beside, run_trial
from tests.chaos.workload import TENANTS

_KINDS = ("tenant", "batch", "job")
_MUST_HAPPEN = (
    *(f"deletions of a {kind}" for kind in _KINDS),
    *(f"jobs that were {state}" for state in ("waiting", "running", "ended")),
    *("deletions cut off", "marks that were in Redis", "marks that were on a host"),
)
_MOST_AT_ONCE = 3
_MOST_EXTRA_ROUNDS = 5
# A job whose worker was lost may run on, and its files can go only then.
_ERASED_WITHIN_S = 15


def run_deleted(run: Run, faults: int) -> Findings:
    happened, violations = Counter[str](), list[Violation]()

    def rounds(storm: Storm, history: History) -> None:
        deleter = _Deleter(storm.fleet, Random(f"deletions {run.seed}"), happened)

        def strike() -> None:
            with beside(deleter.work):
                storm.mixed([*ANYWHERE, *ALONE])
            # Now, since a later deletion might clear away what this one has left.
            violations.extend(deleter.look_for_marks())

        while len(history.strikes) < faults:
            strike()
        for _ in range(_MOST_EXTRA_ROUNDS):
            if not all(happened[what] for what in _MUST_HAPPEN):
                strike()
        deleter.finish()
        violations.extend([*deleter.look_for_marks(), *deleter.check_ledger()])

    findings = run_trial(run.network, run.folder, run.seed, rounds, jobs_per_s=6)
    findings.violations += violations
    findings.count(happened, _MUST_HAPPEN)
    return findings


@dataclass
class _Doomed:
    mark: str
    kind: str  # what it is deleted as
    tenant: str
    batch: str | None
    ids: list[str] = field(default_factory=list)
    deleted_at: float | None = None

    @property
    def selector(self) -> list[str]:
        return self.ids if self.kind == "job" else [f"--{self.kind}", getattr(self, self.kind)]


class _Deleter:
    def __init__(self, fleet: Fleet, random: Random, happened: Counter[str]) -> None:
        self._fleet, self._store, self._random = fleet, fleet.store, random
        self._enqueuer, self._happened = Enqueuer(fleet.store, fleet.policy), happened
        self._all: list[_Doomed] = []
        self._under_way: deque[Iterator[None]] = deque()
        self._reported = Finds()

    def work(self, stop: threading.Event) -> None:
        while not stop.wait(0.1):
            if len(self._under_way) < _MOST_AT_ONCE:
                self._under_way.append(self._add_and_delete())
            self._take_a_step()

    def finish(self) -> None:
        wait_for(lambda: self._take_a_step() or not self._under_way, "the last deletions")

    def _take_a_step(self) -> None:
        with suppress(IndexError, StopIteration):
            next(steps := self._under_way.popleft())
            self._under_way.append(steps)

    def _add_and_delete(self) -> Iterator[None]:
        random, number = self._random, len(self._all)
        kind = _KINDS[number % len(_KINDS)]
        tenant = f"leaver{number}" if kind == "tenant" else random.choice(TENANTS)
        batch = f"list{number}" if kind == "batch" else None
        self._all.append(doomed := _Doomed(MARK.format(number), kind, tenant, batch))
        requests = [self._request(doomed, n) for n in range(1 if kind == "job" else 8)]
        while not doomed.ids:
            with suppress(LowtideError):
                doomed.ids = [
                    job.id for job in self._enqueuer.enqueue(requests, batch=batch and NewBatch())
                ]
            yield
        left_until = time.time() + random.uniform(0.5, 2)
        while time.time() < left_until:
            yield
        for job in self._find(doomed):
            self._happened[f"jobs that were {'ended' if job.state in ENDED else job.state}"] += 1
        in_redis = marks_in_redis(self._fleet, f"rq:job:{doomed.ids[0]}")
        self._happened["marks that were in Redis"] += doomed.mark in dict(in_redis)
        self._happened["marks that were on a host"] += doomed.mark in dict(
            marks_on_hosts(self._fleet)
        )
        yield from self._delete(doomed)
        doomed.deleted_at = time.time()
        self._happened[f"deletions of a {kind}"] += 1

    def _request(self, doomed: _Doomed, number: int) -> JobRequest:
        random, name = self._random, f"{doomed.mark}{number}"
        shapes: list[dict[str, Any]] = [
            {"target": "work.edit", "args": [name, 0, 0], "provider": "bulk"},
            {"target": "work.edit", "args": [name, random.uniform(2, 4), 0], "provider": "bulk"},
            {"target": "function", "args": [name, 0], "delay": random.uniform(2, 8)},
            {"target": "llm", "args": [f"{name} {doomed.tenant}"]},
            {"target": "function", "args": [name, 0, 1]},
            {"target": "command", "args": [f"{name} {random.uniform(0, 3)}"]},
            {"target": "remote", "args": [name, random.uniform(0, 3)]},
            {"target": "document", "args": [name, 2, 0], "kwargs": {"anyway": True}},
        ]
        return JobRequest(
            **random.choice(shapes) if doomed.kind == "job" else shapes[number],
            title=name,
            key=name,
            metadata={"name": name},
            tenant=doomed.tenant,
            **{"batch": doomed.batch, "row": {"name": name}} if doomed.batch else {},
        )

    def _delete(self, doomed: _Doomed) -> Iterator[None]:
        """As the runbook says: cancel, decide, delete, and run it again if it was cut off."""
        is_hasty = self._random.random() < 0.3  # It must leave alone what has not ended.
        while True:
            jobs = self._find(doomed)
            if not is_hasty and (
                open_ := [j for j in jobs if not j.receipt or j.receipt.needs_person]
            ):
                for job in open_:
                    with suppress(LowtideError):
                        if job.state in ENDED:
                            control.resolve(self._store, job.id, "failed")
                        else:
                            control.cancel(self._store, job.id)
            elif self._run_command(doomed) and not self._find(doomed):
                return
            is_hasty = False
            yield

    def _run_command(self, doomed: _Doomed) -> bool:
        random = self._random
        trip = ('"summary"', random.randint(1, 12) if random.random() < 0.5 else 0)
        site = random.choice(self._fleet.sites)
        command = Command(self._fleet, site, "delete", "--yes", *doomed.selector, trip=trip)
        if command.trips():
            command.kill()
            self._happened["deletions cut off"] += 1
        return command.succeeds() or "There is no " in command.said

    def _find(self, doomed: _Doomed) -> list[JobRecord]:
        ledger = read_ledger(self._fleet.folder)
        lines = (line for name in ledger if name.startswith(doomed.mark) for line in ledger[name])
        ids = {*doomed.ids, *(line.note for line in lines if line.is_spawn)}
        return insist(lambda: fetch_many(self._store, list(ids)), "the doomed jobs")

    def look_for_marks(self) -> Iterator[Violation]:
        marks = {doomed.mark for doomed in self._all if doomed.deleted_at}

        def new_among(found: Finds) -> Finds:
            return {find for find in found if find[0] in marks} - self._reported

        in_redis = new_among(marks_in_redis(self._fleet))
        with suppress(Stuck):
            wait_for(lambda: not new_among(marks_on_hosts(self._fleet)), "hosts", _ERASED_WITHIN_S)
        on_hosts = new_among(marks_on_hosts(self._fleet))
        self._reported |= in_redis | on_hosts
        for rule, found in [("text left in Redis", in_redis), ("text left on a host", on_hosts)]:
            yield from (Violation(rule, f"{mark} in {place}") for mark, place in sorted(found))

    def check_ledger(self) -> Iterator[Violation]:
        ledger, redis = read_ledger(self._fleet.folder), self._store.redis
        for doomed in self._all:
            names = [name for name in ledger if name.startswith(doomed.mark)]
            starts = [(n, line) for n in names for line in ledger[n] if line.event == "start"]
            for name, line in starts:
                if doomed.deleted_at and line.at > doomed.deleted_at:
                    yield Violation("started after its deletion", f"{name} at {line.at:.2f}")
            if doomed.kind == "tenant":
                scope = f"tenant:{doomed.tenant}"
                months: Any = redis.keys(keys.SPENT + "????-??")
                booked = sum(int(redis.hget(key, scope) or 0) for key in months)
                billed = {item.name for item in self._fleet.provider.items}
                paid = sum(name not in billed for name, _ in starts)
                if booked < paid * PRICE_MICROS:
                    yield Violation("spending deleted", f"{scope} has {booked} for {paid} starts")
