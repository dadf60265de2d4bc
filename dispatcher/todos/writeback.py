"""The destinations at a source: notes and ticks on its tasks, and to-dos in its outbox."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import datetime, tzinfo
from typing import ClassVar, TypeGuard

from lowtide.base.errors import LowtideError
from lowtide.base.text import one_line
from lowtide.base.units import to_ms
from lowtide.dispatcher.receipts import wording
from lowtide.dispatcher.receipts.delivery import Message
from lowtide.dispatcher.todos.binding import bound_place
from lowtide.dispatcher.todos.ledger import Entry, Ledger, awaits_migration
from lowtide.dispatcher.todos.sources.source import Proposal, Source, TaskOutcome, WritesTogether
from lowtide.dispatcher.todos.task import DROPPED
from lowtide.jobs.control.control import WrongState, resolve
from lowtide.jobs.model.receipt import Receipt
from lowtide.jobs.query.events import Ended, Event, Replied
from lowtide.jobs.query.records import JobRecord, NoSuchJob, fetch_many
from lowtide.store import Store

WITHDRAWN = "withdrawn: "  # begins the error of a job that was canceled to follow its task
_MOST_TOGETHER = 1_000


def was_withdrawn(receipt: Receipt) -> bool:
    return receipt.state == "canceled" and receipt.error.startswith(WITHDRAWN)


@dataclass
class _SourceDestination:
    kind: ClassVar[str]
    store: Store
    source_name: str
    source: Source
    zone: tzinfo

    def __post_init__(self) -> None:
        self.name = f"{self.kind}:{self.source_name}"

    def ready(self) -> bool:
        return bound_place(self.store, self.source_name) == self.source.place

    def _is_own_reply(self, event: Event) -> TypeGuard[Replied]:
        return isinstance(event, Replied) and (event.origin or {}).get("source") == self.source_name

    def _own_receipt(self, event: Event) -> Receipt | None:
        if not isinstance(event, Ended) or was_withdrawn(event.receipt):
            return None
        is_own = (event.receipt.origin or {}).get("source") == self.source_name
        return event.receipt if is_own else None


class WriteBack(_SourceDestination):
    kind = "source"

    @property
    def at_once(self) -> int:
        return _MOST_TOGETHER if isinstance(self.source, WritesTogether) else 1

    def ready(self) -> bool:
        # Until the ledger is migrated, its ids may stand for other lines.
        return super().ready() and not awaits_migration(self.store, self.source_name)

    def compose(self, event: Event) -> Message | None:
        if self._is_own_reply(event):
            jobs = fetch_many(self.store, [event.job_id])
            return next((self._dropped(job, event.at) for job in jobs), None)
        receipt = self._own_receipt(event)
        return self.message_for(receipt) if receipt else None

    def _dropped(self, job: JobRecord, at: datetime) -> Message | None:
        """The ledger forgets a job once its task is ticked, so this names the task itself."""
        if job.review != "dropped" or job.reply or not job.receipt:
            return None
        state = DROPPED if job.state == "succeeded" else f"{job.state}, and {DROPPED}"
        text = f"{state} {at.astimezone(self.zone):%F %R} - its branch {job.branch} was discarded"
        task_id = (job.receipt.origin or {}).get("task", "")
        return {"job_id": job.id, "amends": task_id, "text": text}

    def message_for(self, receipt: Receipt, *, is_kept: bool = False) -> Message:
        """A job whose branch `is_kept` has done its task, however it ended."""
        outcome = "kept" if is_kept else wording.outcome(receipt)
        ended = f"{outcome} {receipt.ended_at.astimezone(self.zone):%F %R}"
        facts = ", ".join([ended, *wording.figures(receipt)])
        return {
            "job_id": receipt.job_id,
            "state": "succeeded" if is_kept else receipt.state,
            "ended_ms": to_ms(receipt.issued_at),
            "text": " - ".join([facts, *wording.explanation(receipt)]),
        }

    def send(self, message: Message) -> None:
        self.send_all([message])

    def send_all(self, messages: Sequence[Message]) -> None:
        try:
            self._write([message for message in messages if "amends" not in message])
            for message in (message for message in messages if "amends" in message):
                task, job_id, text = message["amends"], message["job_id"], message["text"]
                note = TaskOutcome(task, "", None, job_id, False, text, amends=True)
                self.source.write_back(note)
        except Exception as error:
            if isinstance(error, LowtideError) or len(messages) == 1:
                raise
            # One task is at fault. Halving finds it, and gives the others their ticks.
            try:
                self.send_all(messages[: len(messages) // 2])
            finally:
                self.send_all(messages[len(messages) // 2 :])

    def _write(self, messages: Sequence[Message]) -> None:
        if not messages:
            return
        # A slow message must not undo a later one, nor tick a line that was written anew.
        latest = {m["job_id"]: m for m in sorted(messages, key=lambda m: m["ended_ms"])}
        self._believe_ticks([id_ for id_, m in latest.items() if m["state"] == "unknown"])
        now = self.store.now()
        entries = self._ledger(list(latest)).entries
        reports = [
            _report(entry, message, now)
            for job_id, message in latest.items()
            if (entry := entries.get(job_id)) and entry.reported_ms <= message["ended_ms"]
        ]
        if not reports:
            return
        if isinstance(self.source, WritesTogether):
            were_there = self.source.write_back_all(reports)
        else:
            were_there = [self.source.write_back(report) for report in reports]

        while (ledger := self._ledger([report.job_id for report in reports])).entries:
            for report, was_there in zip(reports, were_there, strict=True):
                if entry := ledger.entries.get(report.job_id):
                    self._record(ledger, entry, latest[report.job_id], was_there=was_there)
            if ledger.save():
                return

    def _believe_ticks(self, unknown_ids: Sequence[str]) -> None:
        """Where Redis has forgotten a success, the task's note is the proof, and has to stay."""
        if not unknown_ids:
            return
        tasks = self.source.poll().tasks
        done = {task.noted_job for task in tasks if task.closed and not task.noted_failure}
        proven = [job_id for job_id in unknown_ids if job_id in done]
        while proven and (ledger := self._ledger(proven)).entries:
            ledger.entries.clear()
            ledger.save()
        for job_id in proven:
            with suppress(WrongState, NoSuchJob):
                resolve(self.store, job_id, "succeeded", by=f"its tick in {self.source_name}")

    def _record(self, ledger: Ledger, entry: Entry, message: Message, *, was_there: bool) -> None:
        # The end is stored here too, since the job may be gone before a poll sees it.
        ended = replace(entry, state=message["state"], ended_ms=message["ended_ms"])
        ledger.put(replace(ended, reported_ms=ended.ended_ms, missed=not was_there))
        if ended.state == "succeeded" and was_there and not self.source.lags:
            ledger.forget(entry)  # The tick is the record now.

    def _ledger(self, job_ids: Sequence[str]) -> Ledger:
        return Ledger.read(self.store, self.source_name, self.source.place, job_ids)


def _report(entry: Entry, message: Message, now: datetime) -> TaskOutcome:
    task = entry.task_id, entry.fingerprint, entry.occurrence
    return TaskOutcome(*task, entry.job_id, message["state"] == "succeeded", message["text"], now)


class Outbox(_SourceDestination):
    kind = "outbox"

    def compose(self, event: Event) -> Message | None:
        if self._is_own_reply(event):
            return {"proposals": [], "answered": _mark(event.job_id, event.attempts, 0)}
        receipt = self._own_receipt(event)
        proposals = _proposals(receipt) if receipt else []
        return {"proposals": [asdict(proposal) for proposal in proposals]} if proposals else None

    def send(self, message: Message) -> None:
        if "answered" in message:
            self.source.close_proposal(message["answered"])
            return
        self.source.propose([Proposal(**fields) for fields in message["proposals"]])


def _mark(job_id: str, attempts: int, number: int) -> str:
    """Number 0 is the item that asks for a person."""
    return f"(job {job_id}, {attempts}.{number})"


def _proposals(receipt: Receipt) -> list[Proposal]:
    title = one_line(receipt.title)
    wanted = [
        (one_line(text, 500), f'Proposed by "{title}".')
        for text in receipt.details.get("follow_ups", [])
    ]
    if receipt.needs_person:
        why = " - ".join(
            ["asks" if receipt.question else receipt.state, *wording.explanation(receipt)]
        )
        wanted.insert(0, (f"Needs you: {title}", why))
    return [
        Proposal(title, note, _mark(receipt.job_id, receipt.attempts, number))
        for number, (title, note) in enumerate(wanted, start=not receipt.needs_person)
    ]
