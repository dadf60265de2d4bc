"""Holds a fleet whose Redis has gone back in time against the ledger and a person's diary."""

import re
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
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
from tests.chaos.judge import CUTTING, LINGERS_S, PRICE_MICROS, Violation, life_of
from tests.chaos.ledger import Line, read_ledger
from tests.chaos.processes import Stuck, wait_for

_BOOKED_WITHIN_S = 12  # two leases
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
    running: dict[str, str] = field(default_factory=dict)  # just then: a job's name -> its worker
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
        survivors = {
            name
            for name, worker in loss.running.items()
            if life_of(worker) not in self._history.killed_at
            if any(loss.at < at < self._history.all_back_at[-1] - 1 for at in _ends(ledger[name]))
        }
        happened["runs that outlived a loss"] += len(survivors)
        # The call of a killed worker is booked when its lease runs out, which a restart puts off.
        with suppress(Stuck):
            wait_for(lambda: not any(self._check_books(survivors)), "the books", _BOOKED_WITHIN_S)
        yield from self._check_books(survivors)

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
            if not _ends(ledger[name]):
                yield Violation("succeeded against the ledger", f"{name}: {ledger[name]}")
        for name, job in records.items():
            if job.state == "failed" and not ledger[name] and not self._had_to_fail(job):
                yield Violation("failed against the ledger", f"{name}: {job.last_error}")
        yield from self._check_books()

    def _had_to_fail(self, job: JobRecord) -> bool:
        """Before it could write to the ledger."""
        assert job.receipt
        since = (job.started_at or job.created_at).timestamp() - LINGERS_S
        causes = CUTTING if job.handler == "llm" else {"kill child"}
        life, until = life_of(job.worker or ""), job.receipt.ended_at.timestamp()
        return "is over" in job.receipt.error or self._history.struck(causes, life, since, until)

    def _check_books(self, survivors: Collection[str] = ()) -> Iterator[Violation]:
        """Redis may have lost a run's cost, unless its worker had yet to report it."""
        redis: Any = self._fleet.store.redis
        rows = Counter[tuple[str, str]]()
        for key in redis.keys(keys.CHARGES + "*"):
            for row, amount in redis.hgetall(key).items():
                measure, _, _, tenant, _ = row.decode().split(" ", 4)
                rows[measure, tenant] += int(amount)
        ledger = read_ledger(self._fleet.folder)  # after the books, so it has all their starts
        billed = Counter[str]()
        for item in list(self._fleet.provider.items):
            billed[item.name] += int(item.cost * 10**6)
        for name, job in dict(self._diary.jobs).items():
            cost, estimated, lines = rows["cost", name], rows["estimated", name], ledger[name]
            starts = sum(line.event == "start" for line in lines)
            if cost - estimated > (billed[name] or starts * PRICE_MICROS):
                yield Violation("booked twice", f"{name}: {cost - estimated}; {lines}")
            is_owed = name in survivors or self._was_spared(lines)
            if is_owed and job.request.target in ("function", "llm") and not cost:
                yield Violation("spending not booked", f"{name}: {lines}")

    def _was_spared(self, lines: list[Line]) -> bool:
        """Whether it ran clear of all that Redis has lost, and ended before the latest calm."""
        end = max(_ends(lines), default=inf)
        return end < self._history.all_back_at[-1] - 1 and not any(
            loss.copied_at - 1 < end and lines[0].at < loss.at + _LONGEST_LAG_S
            for loss in self._diary.losses
        )


def _ends(lines: list[Line]) -> list[float]:
    return [line.at for line in lines if line.event == "done"]
