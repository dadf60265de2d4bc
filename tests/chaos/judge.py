"""Holds what lowtide says against the ledger and against what the harness did."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise
from math import inf
from typing import NamedTuple

from lowtide.jobs.model.receipt import Receipt
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.query.batches import Tally
from lowtide.jobs.query.events import BEGINNING, Ended, Started, read_events
from lowtide.jobs.query.history import HistoryEntry
from lowtide.jobs.query.records import JobRecord, fetch_many
from tests.chaos.faults import UNDER_SENTINEL
from tests.chaos.fleet import Fleet
from tests.chaos.history import History, Order
from tests.chaos.ledger import Line, read_ledger
from tests.chaos.workload import BILLED, UNIMPORTABLE

RECOVERY_S = 5.0
# A process that dies while idle fails the job that is handed to it in that moment, and a host whose
# cable is back has yet to find its neighbours again.
LINGERS_S = 3
CUTTING = {"cut off", "cut off long", "few descriptors"}

_PRICE = Decimal("0.01")
PRICE_MICROS = int(_PRICE * 10**6)
_SILENCING = {"freeze worker long", "cut off long", *UNDER_SENTINEL}
# Each is over well within a lease, but several in a row need not be.
_SILENCING_TOGETHER = {"freeze worker", "cut off", "lose replies", "few descriptors"}
_HINDERING_GIT = {"fill disk", "read-only home", "few descriptors"}
_ON_THE_LOOP = {"outlived": "task outlived its job", "confused": "taken for another job"}
_MOST_LOSSES = 5
_ROUND_S = 30  # a worker that lived this much longer had the chance to settle its job


class Violation(NamedTuple):
    rule: str
    detail: str


@dataclass
class Case:
    name: str
    order: Order
    record: JobRecord | None
    lines: list[Line]
    admitted_at: list[float]
    receipts: list[Receipt]
    ended_at: list[float]  # when each receipt was issued

    @property
    def is_done(self) -> bool:
        return any(line.event == "done" for line in self.lines)

    @property
    def starts(self) -> list[Line]:
        return [line for line in self.lines if line.event == "start"]

    @property
    def runs(self) -> list[HistoryEntry]:
        """As lowtide tells them."""
        history = self.record.history if self.record else ()
        return [entry for entry in history if entry.event == "ran"]

    @property
    def result(self) -> str | None:
        """The judge holds each summary against the ledger."""
        job = self.record
        return job.receipt.summary if job and job.receipt and job.state == "succeeded" else None

    def has_earned(self, summary: str) -> bool:
        """Its last run must have given that.

        The ledger of an `llm` job counts its prompts and not its runs, and its journal may give it
        an earlier answer. That must be a whole one, for which this job was billed once.
        """
        done = {line.attempt for line in self.lines if line.event == "done"}
        if self.order.request.target == "llm":
            billed = Counter(line.attempt for line in self.starts)
            done = {number for number in done if billed[number] == 1}
        else:
            done &= {max((line.attempt for line in self.lines), default=None)}
        return summary in {f"{self.name} {number}" for number in done}

    def lost_before_a_step(self, kills: Collection[float]) -> int:
        """An agent that is killed in its first call has no session to go on in, and starts anew."""
        if self.order.request.target != "agent":
            return 0
        steps = [line.at for line in self.lines if line.event == "step"]
        return sum(
            not any(start.at <= at < again.at for at in steps)
            and any(start.at - LINGERS_S <= at < again.at for at in kills)
            for start, again in pairwise(self.starts)
        )

    def violates(self, rule: str, detail: str) -> Violation:
        story = [(line.event, line.attempt, round(line.at, 2)) for line in self.lines]
        job_id = self.record and self.record.id
        return Violation(rule, f"{self.name} ({job_id}): {detail}; ledger {story}")


class Judge:
    def __init__(self, fleet: Fleet, history: History) -> None:
        self._fleet, self._history = fleet, history
        admitted_at, receipts, ended_at = defaultdict(list), defaultdict(list), defaultdict(list)
        self.ids_by_title: dict[str, set[str]] = defaultdict(set)
        self.tallies: dict[str | None, list[Tally]] = defaultdict(list)
        after = BEGINNING
        while events := read_events(fleet.store, after, 2000):
            after = events[-1].id
            for event in events:
                if isinstance(event, Started):
                    admitted_at[event.job_id].append(event.at.timestamp())
                    self.ids_by_title[event.title].add(event.job_id)
                elif isinstance(event, Ended):
                    receipts[event.receipt.job_id].append(event.receipt)
                    ended_at[event.receipt.job_id].append(event.at.timestamp())
                    self.ids_by_title[event.receipt.title].add(event.receipt.job_id)
                elif isinstance(event, Tally):
                    self.tallies[event.batch].append(event)
        ledger = read_ledger(fleet.folder)
        for name, lines in ledger.items():
            self.ids_by_title[name] |= {line.note for line in lines if line.is_spawn}
        orders = history.orders | dict(self._added_by_the_fleet())
        ids = {n: order.id or min(self.ids_by_title[n], default="") for n, order in orders.items()}
        records = {record.id: record for record in fetch_many(fleet.store, list(ids.values()))}
        self.cases = [
            Case(
                name,
                orders[name],
                records.get(i),
                ledger[name],
                admitted_at[i],
                receipts[i],
                ended_at[i],
            )
            for name, i in ids.items()
        ]
        self._canceled = {c.name for c in self.cases if c.record and c.record.state == "canceled"}

    def _added_by_the_fleet(self) -> Iterator[tuple[str, Order]]:
        """The pages of documents, and the jobs of the schedule."""
        for name, order in self._history.orders.items():
            tenant = order.request.options.get("tenant")
            request = JobRequest(target="page", provider="narrow", tenant=tenant)
            for page in order.pages:
                if ids := self.ids_by_title[page]:
                    yield page, Order(request, order.sent_at, min(ids), parent=name)
        for job_id in self.ids_by_title["tick"]:
            yield f"tick{job_id}", Order(JobRequest(target="tick", provider="bulk"), 0, job_id)

    def violations(self) -> Iterator[Violation]:
        for case in self.cases:
            yield from self._check_starts(case)
            if not (case.record and case.record.receipt and case.receipts):
                yield case.violates("lost", f"it is {case.record and case.record.state}")
            elif case.receipts[-1].state != case.record.state:
                yield case.violates(
                    "receipt", f"{case.receipts[-1].state}, not {case.record.state}"
                )
            elif case.record.id not in self._history.damaged_ids:
                yield from self._check_outcome(case, case.record, case.record.receipt)
                yield from self._check_unknowns(case)
        yield from self._check_rate()
        yield from self._check_todo_list()
        for what, since, until in self._history.recoveries:
            if until - since - self._history.stalled_s(since, until) > RECOVERY_S:
                yield Violation("slow recovery", f"{what} took {until - since:.1f} s")

    def figures(self) -> dict[str, object]:
        states = Counter(case.record.state if case.record else "lost" for case in self.cases)
        corrected = sum(any(r.corrects == "unknown" for r in c.receipts) for c in self.cases)
        slowest = max(self._history.recoveries, key=lambda r: r[2] - r[1], default=("", 0, 0))
        return {
            "jobs": len(self.cases),
            "states": dict(states.most_common()),
            "unknown for a while, then settled by their own worker": corrected,
            "jobs that started more than once": sum(len(c.starts) > 1 for c in self.cases),
            "async jobs on a shared loop": sum(
                any(line.event == "looped" for line in case.lines) for case in self.cases
            ),
            "llm jobs": sum(case.order.request.target == "llm" for case in self.cases),
            "slowest recovery": f"{slowest[2] - slowest[1]:.1f} s ({slowest[0]})",
            "stalls of this machine": len(self._history.stalls),
        }

    def _check_starts(self, case: Case) -> Iterator[Violation]:
        order = case.order
        starts = len(case.starts) - case.lost_before_a_step(self._history.killed_at.values())
        if starts > 1 + self._retries_asked(case) and not order.is_idempotent:
            yield case.violates("started twice", "it is not idempotent")
        for event in {line.event for line in case.lines} & _ON_THE_LOOP.keys():
            yield case.violates(_ON_THE_LOOP[event], event)
        if len(case.starts) > len(case.admitted_at):
            yield case.violates("not admitted", f"{len(case.admitted_at)} admissions")
        canceled_at = self._history.canceled_at.get(order.id or "")
        is_damaged = order.id in self._history.damaged_ids
        if canceled_at and not is_damaged and any(at > canceled_at for at in case.admitted_at):
            yield case.violates("started after its cancel", f"canceled at {canceled_at:.2f}")
        for closure in self._history.closures:
            # A job admitted just before may start just after, but not one that did not exist.
            is_new = order.sent_at > closure.began
            moments = case.admitted_at + [line.at for line in case.starts if is_new]
            is_within = any(closure.began < at < closure.ended - 0.001 for at in moments)
            if is_within and closure.covers(order.request):
                yield case.violates("started while closed", str(closure))

    def _retries_asked(self, case: Case) -> int:
        """A batch's retry is only for the jobs that have failed."""
        options = case.order.request.options
        if not (batch := self._history.batches.get(options.get("batch") or "")):
            return options.get("retries") or 0
        return min(len(batch.retried_at), sum(r.state == "failed" for r in case.receipts))

    def _check_outcome(self, case: Case, job: JobRecord, receipt: Receipt) -> Iterator[Violation]:
        request = case.order.request
        last = max((line.attempt for line in case.lines), default=None)
        ends = {line.event for line in case.lines if line.attempt == last}
        life = life_of(job.worker or "")
        since, until = max(case.admitted_at, default=0) - LINGERS_S, receipt.ended_at.timestamp()
        lost_child = self._history.struck({"kill child"}, life, since, until)
        is_borne_out = {
            "succeeded": case.has_earned(receipt.summary),
            "failed": lost_child or self._had_to_fail(case, receipt, ends, (life, since, until)),
            "canceled": self._was_canceled(case.order),
            "expired": request.options.get("deadline") is not None and not case.starts,
            "unknown": self._history.killed_at.get(life, inf) < until + _ROUND_S or lost_child,
        }[job.state]
        if (
            request.options.get("idempotent")
            and "fell silent" in receipt.error
            and job.attempts < _MOST_LOSSES
        ):
            is_borne_out = False
        if not is_borne_out:
            said = f"{job.state} on {job.worker}: {receipt.error or receipt.summary}"
            yield case.violates(f"{job.state} against the ledger", said)
        is_flat_rate = request.options.get("provider") not in BILLED
        if is_flat_rate and (receipt.cost or 0) < _PRICE * len(case.starts):
            yield case.violates("undercharged", f"{receipt.cost} for {len(case.starts)} starts")

    def _had_to_fail(
        self, case: Case, receipt: Receipt, ends: set[str], run: tuple[str, float, float]
    ) -> bool:
        error = receipt.error
        is_refused = "at a cap" in error or "is over" in error
        match case.order.request.target:
            case "agent":  # Any other refusal must park it.
                has_cause = receipt.question or is_refused or "too many calls" in error
                return "unwritable" in ends or ("fail" in ends and bool(has_cause))
            case "llm":
                is_cut = "HTTP 502" in error and self._history.struck(CUTTING, *run)
                return "fail" in ends or is_refused or is_cut
            case "editor" if "could not be committed" in error:
                return self._history.struck(_HINDERING_GIT, *run)
        return "fail" in ends or case.order.request.target == UNIMPORTABLE

    def _was_canceled(self, order: Order) -> bool:
        """A cancel reaches a job's children, and whatever waits for the job."""
        parent = self._history.orders.get(order.parent or "")
        return (
            order.id in self._history.cancels_asked
            or bool(parent and parent.id in self._history.cancels_asked)
            or not self._canceled.isdisjoint(order.after)
        )

    def _check_unknowns(self, case: Case) -> Iterator[Violation]:
        """Also those that a late outcome has corrected since."""
        for receipt in case.receipts:
            if not (silent := re.search(r"worker (\S+) fell silent", receipt.error)):
                continue
            life, until = life_of(silent[1]), receipt.ended_at.timestamp()
            since = max(at for at in case.admitted_at if at <= until) - 1
            if not (
                self._history.killed_at.get(life, inf) < until
                or self._history.struck(_SILENCING, life, since, until)
                or self._history.struck(_SILENCING_TOGETHER, life, since, until, mixed_only=True)
                or self._history.stalled_s(since, until)
            ):
                yield case.violates("unknown without a fault", f"{life} at {until:.2f}")

    def _check_rate(self) -> Iterator[Violation]:
        limits = self._fleet.policy.provider("paced")
        assert limits.qps
        paced = (
            case for case in self.cases if case.order.request.options.get("provider") == "paced"
        )
        level, before = float(limits.burst), 0.0
        for at in sorted(at for case in paced for at in case.admitted_at):
            level, before = min(limits.burst, level + (at - before) * limits.qps) - 1, at
            if level < -0.002 * limits.qps:  # events keep whole milliseconds
                yield Violation("over the rate", f"at {at:.3f}")
                level = 0

    def _check_todo_list(self) -> Iterator[Violation]:
        ticked = re.findall(r"- \[x\] (\w+)", (self._fleet.folder / "todo.md").read_text())
        for case in self.cases:
            has_succeeded = bool(case.record and case.record.state == "succeeded")
            if not case.order.id and has_succeeded != (case.name in ticked):
                yield case.violates(
                    "write-back", f"its box belies {case.record and case.record.state}"
                )


def life_of(worker: str) -> str:
    return worker.rpartition("-")[0]
