"""Holds a fleet whose Redis has gone back in time against the ledger and a person's diary."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf
from typing import Any

from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.query.events import stream_entries
from lowtide.jobs.query.records import JobRecord, fetch_many
from lowtide.jobs.query.selection import list_jobs
from lowtide.store import keys
from tests.chaos.fleet import Fleet
from tests.chaos.history import History
from tests.chaos.judge import LINGERS_S, Violation
from tests.chaos.ledger import Line, read_ledger

_PRICE_MICROS = 10_000
_LONGEST_LAG_S = 10  # from an admission to its start, on a host that is frozen in between


@dataclass
class Added:
    request: JobRequest
    id: str
    sent_at: float
    is_lost: bool = False


@dataclass
class Loss:
    way: str
    copied_at: float = 0  # Redis has all that it had then.
    at: float = inf
    was_noticed: bool = False
    resumed_at: float = inf


@dataclass
class Diary:
    jobs: dict[str, Added] = field(default_factory=dict)
    todos: list[str] = field(default_factory=list)
    written_at: float = 0  # the latest to-do
    losses: list[Loss] = field(default_factory=list)
    retries: Counter[str] = field(default_factory=Counter)  # asked for, by the job's name
    happened: Counter[str] = field(default_factory=Counter)

    def note(self, loss: Loss) -> None:
        loss.at = time.time()
        self.losses.append(loss)
        self.happened[loss.way] += 1
        for job in self.jobs.values():
            if job.sent_at > loss.copied_at and not job.is_lost:
                job.is_lost = True
                self.happened["jobs lost with Redis's data"] += 1


def name_of(job: JobRecord) -> str:
    """In the ledger."""
    return f"tick{job.id}" if job.title == "tick" else job.title.split()[0]


class RewoundJudge:
    def __init__(self, fleet: Fleet, history: History, diary: Diary) -> None:
        self._fleet, self._history, self._diary = fleet, history, diary

    def check_a_loss(self, loss: Loss) -> Iterator[Violation]:
        """In the calm after it, before the next takes the evidence away."""
        if not loss.was_noticed:
            yield Violation("loss not noticed", str(loss))
        for _, event in stream_entries(self._fleet.store, keys.EVENTS):
            if event["kind"] == "started" and loss.at < int(event["at"]) / 1000 < loss.resumed_at:
                yield Violation("started before the resume", f"{event['description']}, {loss}")
        ledger, happened = read_ledger(self._fleet.folder), self._diary.happened
        jobs = dict(self._diary.jobs)
        kept = {job.id for job in fetch_many(self._fleet.store, [it.id for it in jobs.values()])}
        for name, job in jobs.items():
            starts = [line.at for line in ledger[name] if line.event == "start"]
            if job.is_lost == (job.id in kept):
                yield Violation("back from nowhere" if job.is_lost else "lost", f"{name}, {loss}")
            if loss.at < job.sent_at < loss.resumed_at:
                happened["jobs added while paused"] += 1
                if any(at < loss.resumed_at for at in starts):
                    yield Violation("started before the resume", f"{name}, {loss}")
            if not job.is_lost and any(loss.copied_at < at < loss.at for at in starts):
                happened["jobs that had run and waited again"] += 1
        yield from self._check_books(jobs, ledger)

    def check_the_end(self) -> Iterator[Violation]:
        diary, ledger = self._diary, read_ledger(self._fleet.folder)
        for name, lines in ledger.items():
            starts = sum(line.event == "start" for line in lines)
            may_repeat = name in diary.jobs and diary.jobs[name].request.options.get("idempotent")
            if starts > 1 + diary.retries[name] and not may_repeat:
                yield Violation("started twice", f"{name}: {lines}")
            diary.happened["to-dos run"] += name.startswith("todo")
            diary.happened["occurrences run"] += name.startswith("tick")

        records = {name_of(job): job for job in list_jobs(self._fleet.store)}
        todos = (self._fleet.folder / "todo.md").read_text()
        ticked = re.findall(r"- \[x\] (\w+)", todos)
        # One whose job Redis has lost is held by its note, which tells a person of that job.
        noted = re.findall(r"- \[.\] (\w+).*\n *> lowtide:", todos)
        owed = [name for name, job in diary.jobs.items() if not job.is_lost]
        for name in {*owed, *diary.todos} - {*noted} - records.keys():
            yield Violation("lost", f"{name}: {ledger[name]}")
        succeeded = (name for name, job in records.items() if job.state == "succeeded")
        for name in {*succeeded, *ticked}:
            if not any(line.event == "done" for line in ledger[name]):
                yield Violation("succeeded against the ledger", f"{name}: {ledger[name]}")
        for name, job in records.items():
            if job.state == "failed" and not ledger[name] and not self._lost_a_child(job):
                yield Violation("failed against the ledger", f"{name}: {job.last_error}")
        yield from self._check_books(diary.jobs, ledger)

    def _lost_a_child(self, job: JobRecord) -> bool:
        assert job.receipt
        since, until = (job.started_at or job.created_at).timestamp(), job.receipt.ended_at
        return any(
            strike.kind == "kill child" and since - LINGERS_S <= strike.began <= until.timestamp()
            for strike in self._history.strikes
        )

    def _check_books(
        self, jobs: dict[str, Added], ledger: dict[str, list[Line]]
    ) -> Iterator[Violation]:
        redis: Any = self._fleet.store.redis
        rows = Counter[tuple[str, str]]()
        for key in redis.keys(keys.CHARGES + "*"):
            for row, amount in redis.hgetall(key).items():
                measure, _, _, tenant, _ = row.decode().split(" ", 4)
                rows[measure, tenant] += int(amount)
        # It is read after the books, so it has the start of whatever they have.
        later = read_ledger(self._fleet.folder)
        for name, job in jobs.items():
            cost, estimated = rows["cost", name], rows["estimated", name]
            paid = sum(line.event == "start" for line in later[name]) * _PRICE_MICROS
            if cost - estimated > paid:
                yield Violation("booked twice", f"{name}: {cost - estimated}; {later[name]}")
            if job.request.target == "function" and not cost and self._is_owed(ledger[name]):
                yield Violation("spending not booked", f"{name}: {ledger[name]}")

    def _is_owed(self, lines: list[Line]) -> bool:
        """Whether a run has ended whose outcome no loss can have taken."""
        end = max((line.at for line in lines if line.event == "done"), default=inf)
        began, losses = min((line.at for line in lines), default=inf), self._diary.losses
        if end > min(time.time() - 1, self._history.all_back_at[-1]):
            return False
        if any(loss.copied_at - 1 < end < loss.at for loss in losses):
            return False
        if not any(began - _LONGEST_LAG_S < loss.at < end for loss in losses):
            return True
        return not any(
            strike.kind in ("kill worker", "kill child")
            and strike.began > began - LINGERS_S
            and strike.began < min(at for at in self._history.all_back_at if at >= end)
            for strike in self._history.strikes
        )
