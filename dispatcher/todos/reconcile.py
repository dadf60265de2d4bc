"""Keeping jobs in step with their tasks: doing what `decide` says, safely against crashes."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from uuid import uuid4

from lowtide.base.errors import LowtideError, RedisUnavailable, UsageError
from lowtide.base.text import TITLE_LENGTH, one_line
from lowtide.base.units import from_ms, parse_moment, to_ms
from lowtide.dispatcher.receipts.delivery import GIVE_UP_AFTER
from lowtide.dispatcher.settings import TodoSettings
from lowtide.dispatcher.todos.decide import Decision, decide, is_next_occurrence, pair, terms_of
from lowtide.dispatcher.todos.faults import reason_to_hold
from lowtide.dispatcher.todos.inputs import earlier_jobs, job_text
from lowtide.dispatcher.todos.ledger import Entry, Ledger
from lowtide.dispatcher.todos.limits import hold_excessive, limits_of
from lowtide.dispatcher.todos.notes import added_note
from lowtide.dispatcher.todos.replacing import replacements
from lowtide.dispatcher.todos.reread import reread
from lowtide.dispatcher.todos.snapshot import TaskStatus
from lowtide.dispatcher.todos.sources.source import Listing, Source, SourceError
from lowtide.dispatcher.todos.task import Task, handler_for
from lowtide.dispatcher.todos.writeback import WITHDRAWN, WriteBack, was_withdrawn
from lowtide.jobs.control.control import reword, withdraw
from lowtide.jobs.model.enqueued import Enqueued
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.query.records import JobRecord, NoSuchJob, fetch_many
from lowtide.jobs.submit.enqueue import BadRequest, Enqueuer
from lowtide.jobs.submit.reply import can_go_on, last_reply
from lowtide.store import Store

# How long a task that has left its list is remembered: it may be a line between cut and paste,
# or, where listings lag, one that will show up again.
REMEMBER_ABSENT = timedelta(hours=1)
REMEMBER_ABSENT_WHERE_LAGGING = timedelta(days=30)
# For this long, a job's key would stop a second enqueue even though its record is gone.
_TRUST_KEY_FOR = timedelta(days=29)
_NEEDS_JOB = ("enqueue", "rerun")
_UNDECIDED = Decision("leave", "listed", "")

logger = logging.getLogger(__name__)


class Overtaken(Exception):
    """The ledger changed while the list was read, so the listing may be older than it."""


@dataclass(slots=True)
class _Case:
    task: Task
    entry: Entry | None
    decision: Decision = _UNDECIDED

    def hold(self, reason: str) -> None:
        self.decision = Decision("leave", "held", reason)


@contextmanager
def _held_on_error(case: _Case | None = None) -> Iterator[None]:
    """An unexpected error in the block holds the case's task. Without one, it is only logged."""
    try:
        yield
    except Exception as error:
        reason = reason_to_hold(error)
        if case:
            case.hold(reason)


@dataclass
class Reconciler:
    store: Store
    enqueuer: Enqueuer
    name: str
    settings: TodoSettings
    source: Source
    write_back: WriteBack

    def reconcile(
        self, ledger: Ledger, listing: Listing, now: datetime, being_typed: Collection[Task]
    ) -> tuple[list[TaskStatus], str | None]:
        """What became of each task, and the error if a job was refused."""
        tasks = hold_excessive(self.store, listing.tasks, self.settings)
        self._follow_reading(ledger, listing)
        self._refresh(ledger, {task.id for task in tasks}, now)
        known_jobs = {job for e in ledger.entries.values() for job in (e.job_id, e.noted_job)}
        cases = list(map(_Case, tasks, pair(tasks, ledger.entries.values(), now, self.settings)))
        if not listing.suspiciously_empty:
            self._follow_absent(ledger, cases, now)
        if not self.source.lags:  # A service's tasks have ids, which outlast an edit.
            self._hold_replacements(ledger, cases, listing.encoding, now)
        for case in cases:
            with _held_on_error(case):
                case.decision = decide(case.task, case.entry, now, self.settings, known_jobs)
                if case.decision.action == "enqueue" and case.task in being_typed:
                    case.decision = Decision("leave", "listed", "it was edited a moment ago")
                self._follow_present(ledger, case, listing.encoding, now)
            if case.decision.verdict == "held" and case.entry and case.entry.state == "waiting":
                with _held_on_error(case):
                    case.entry = ledger.put(self._withdraw(case.entry, case.decision.reason))
        if not ledger.save():
            raise Overtaken

        error = self._enqueue(ledger, cases, now)
        ledger.save()  # if this is lost, the next poll reads the same from the jobs
        self._write_back_late(cases)
        return [_status(case) for case in cases], error

    def _follow_reading(self, ledger: Ledger, listing: Listing) -> None:
        """A line that is now read in another way is neither a new task nor an edited one."""
        stale = [entry for entry in ledger.entries.values() if entry.encoding != listing.encoding]
        for entry, task, is_unedited in reread(stale, listing.known_as):
            if is_unedited and task.fingerprint != entry.fingerprint:
                with _held_on_error(), suppress(UsageError, NoSuchJob):
                    self._reword(entry, task)  # A job that still waits gets the new text.
                entry = replace(entry, fingerprint=task.fingerprint)
            ledger.put(replace(entry, task_id=task.id, encoding=listing.encoding))

    def _refresh(self, ledger: Ledger, listed_ids: Collection[str], now: datetime) -> None:
        """Bring the entries up to date with their jobs, which people may retry or resolve."""
        entries = [
            entry
            for entry in ledger.entries.values()
            if entry.in_flight
            or entry.unreported
            or (entry.state != "succeeded" and entry.task_id in listed_ids)
            or (entry.state != "succeeded" and entry.absent_since_ms is None)
        ]
        records = {r.id: r for r in fetch_many(self.store, [entry.job_id for entry in entries])}
        for entry in entries:
            record = records.get(entry.job_id)
            if record and record.reply and (last := last_reply(self.store, record)) is not record:
                # It was answered elsewhere. The reply's end may have found no entry to write to.
                ledger.forget(entry)
                handed_on = replace(entry, job_id=last.id, noted_job=entry.job_id, missed=True)
                entry, record = replace(handed_on, replies_to=record.id, replied_at=None), last
            ledger.put(_as_recorded(entry, record, now))

    def _follow_absent(self, ledger: Ledger, cases: Sequence[_Case], now: datetime) -> None:
        present = {case.entry.job_id for case in cases if case.entry}
        # A reworded line keeps its note. Its old entry must stay too, or the note would seem to
        # tell of a run that is no longer on record, and the task would be held.
        noted = {case.task.noted_job for case in cases if not case.task.closed} - {None}
        remember = REMEMBER_ABSENT_WHERE_LAGGING if self.source.lags else REMEMBER_ABSENT
        for entry in [e for e in ledger.entries.values() if e.job_id not in present]:
            if entry.state in ("enqueuing", "waiting"):
                entry = self._withdraw(entry, "its task was finished, deleted or rewritten")
            entry = ledger.put(replace(entry, absent_since_ms=entry.absent_since_ms or to_ms(now)))
            is_needed = (
                entry.in_flight or entry.unreported or {entry.job_id, entry.noted_job} & noted
            )
            if not is_needed and now - from_ms(entry.absent_since_ms or 0) > remember:
                ledger.forget(entry)

    def _hold_replacements(
        self, ledger: Ledger, cases: Sequence[_Case], encoding: str, now: datetime
    ) -> None:
        present = {case.entry.job_id for case in cases if case.entry}
        absent = [entry for entry in ledger.entries.values() if entry.job_id not in present]
        unpaired = {case.task.where: case for case in cases if not case.entry}
        tasks = [case.task for case in unpaired.values()]
        for old, task in replacements(self.store, self.name, absent, tasks):
            ledger.put(replace(old, is_replaced=True))
            new = self._new_entry(case := unpaired[task.where], None, encoding, now)
            replaces = old.replaces or old.job_id
            case.entry = replace(new, state="withdrawn", needs_approval=True, replaces=replaces)
        for case in cases:
            # After a failure, an edit asks for another run.
            earlier = case.entry and ledger.entries.get(case.entry.replaces or "")
            if case.entry and earlier and earlier.state in ("failed", "canceled", "expired"):
                case.entry = replace(case.entry, needs_approval=False)

    def _follow_present(self, ledger: Ledger, case: _Case, encoding: str, now: datetime) -> None:
        task, entry = case.task, case.entry
        if entry and case.decision.action == "withdraw":
            entry = self._withdraw(entry, case.decision.reason)
            case.decision = decide(task, entry, now, self.settings)
        if entry and case.decision.action == "reword":
            try:
                entry = self._reword(entry, task)
            except UsageError as error:
                case.hold(str(error))
                entry = self._withdraw(entry, str(error))
        if entry and not task.closed:
            entry = replace(entry, absent_since_ms=None, is_replaced=False)
        if case.decision.action in _NEEDS_JOB and not (entry and entry.in_flight):
            old, entry = entry, self._new_entry(case, entry, encoding, now)
            if old:  # Only now, so that an error above cannot lose the record of what has run.
                ledger.forget(old)
        case.entry = entry and ledger.put(entry)
        is_over = entry and task.closed and not (entry.in_flight or entry.unreported)
        if entry and is_over and not self.source.lags:
            ledger.forget(entry)  # The same words, written anew, are then a new task.

    def _withdraw(self, entry: Entry, reason: str) -> Entry:
        with suppress(NoSuchJob):
            if not withdraw(self.store, entry.job_id, WITHDRAWN + reason):
                return replace(entry, state="running")  # or further, as the next poll will see
        return replace(entry, state="withdrawn")

    def _reword(self, entry: Entry, task: Task) -> Entry:
        text = self._text(task, entry)
        if reword(self.store, entry.job_id, text, one_line(task.title, TITLE_LENGTH)):
            return replace(entry, fingerprint=task.fingerprint, occurrence=task.occurrence)
        return entry

    def _new_entry(self, case: _Case, old: Entry | None, encoding: str, now: datetime) -> Entry:
        task, spent = case.task, old.spent_occurrence if old else None
        if old and old.state != "withdrawn" and is_next_occurrence(task, old):
            spent = old.occurrence
        replies_to, replied_at = self._answered(task, old) or (None, None)
        return Entry(
            replies_to=replies_to,
            replied_at=replied_at,
            job_id=uuid4().hex[:16],
            task_id=task.id,
            fingerprint=task.fingerprint,
            terms=terms_of(task, self.settings),
            made_ms=to_ms(now),
            reruns=old.reruns + 1 if old and case.decision.action == "rerun" else 0,
            occurrence=task.occurrence,
            spent_occurrence=spent,
            encoding=encoding,
            noted_job=task.noted_job,
        )

    def _answered(self, task: Task, old: Entry | None) -> tuple[str, str] | None:
        """If a note is all that is new: the agent's job that it answers, and what the task was."""
        job_id = old.job_id if old else task.noted_job
        before = old and old.fingerprint
        # A reply that was never stored, or was withdrawn before it ran, is still to be made.
        is_owed = bool(old and old.replied_at and old.state in ("enqueuing", "withdrawn"))
        if old and is_owed:
            job_id, before = old.replies_to, old.replied_at
        if not (job_id and task.body and (found := fetch_many(self.store, [job_id]))):
            return None
        job = last_reply(self.store, found[0])
        origin = (job.receipt and job.receipt.origin) or {}
        # Anyone who can edit the list can write a note, which must not open other people's jobs.
        is_own = (origin.get("source"), origin.get("task")) == (self.name, task.id)
        is_ready = (is_owed or can_go_on(job)) and job.handler == handler_for(task, self.settings)
        before = before or origin.get("words", "")
        return (job.id, before) if is_own and is_ready and added_note(task, before) else None

    def _text(self, task: Task, entry: Entry) -> str:
        note = entry.replied_at and added_note(task, entry.replied_at)
        return note or job_text(self.store, self.name, task)

    def _enqueue(self, ledger: Ledger, cases: Sequence[_Case], now: datetime) -> str | None:
        """Enqueue the new jobs as one batch, without those refused. Returns the first refusal."""
        batch, requests = list[tuple[_Case, Entry]](), list[JobRequest]()
        for case in cases:
            if case.entry and case.decision.action in _NEEDS_JOB:
                with _held_on_error(case):
                    requests.append(self._request(case.task, case.entry, now))
                    batch.append((case, case.entry))
        refusal, jobs = None, list[Enqueued]()
        while requests and not jobs:
            try:
                jobs = self.enqueuer.enqueue(requests)
            except BadRequest as error:
                del requests[error.index]
                case, _ = batch.pop(error.index)
                case.hold(str(error))
                refusal = refusal or f'"{one_line(case.task.title, 40)}" cannot be queued: {error}'
            except RedisUnavailable:
                raise
            except LowtideError as error:
                for case, _ in batch:
                    case.hold(str(error))
                return str(error)
            except Exception as error:
                if len(batch) == 1:
                    batch[0][0].hold(reason_to_hold(error))
                    return refusal
                # Nothing tells which task is at fault, so each is tried alone. A job that was
                # stored already is known by its id, and is not added twice.
                refusals = [self._enqueue(ledger, [case], now) for case, _ in batch]
                return next(filter(None, [refusal, *refusals]), None)
        for (case, entry), job in zip(batch, jobs, strict=True):
            if job.duplicate:
                ledger.put(replace(entry, state="running"))  # or whatever the next poll finds
            else:
                ledger.put(replace(entry, state=job.state, fingerprint=case.task.fingerprint))
                logger.info("%s: queued job %s: %s", self.name, job.id, one_line(case.task.title))
        return refusal

    def _request(self, task: Task, entry: Entry, now: datetime) -> JobRequest:
        settings, limits = self.settings, limits_of(task, self.settings)
        # It may have been answered elsewhere since the entry was made, or be gone.
        asked = fetch_many(self.store, [entry.replies_to]) if entry.replies_to else []
        last, by = asked and last_reply(self.store, asked[0]).id, f"a note in {self.name}"
        return JobRequest(
            id=entry.job_id,
            key=f"task:{entry.job_id}",
            target=handler_for(task, settings),
            args=[self._text(task, entry) if last else job_text(self.store, self.name, task)],
            builds_on=earlier_jobs(self.store, self.name, task),
            replies_to={"job": last, "by": by} if last else None,
            title=one_line(task.title, TITLE_LENGTH),
            priority=task.priority,
            repo=task.repo,
            allow_peak=settings.peak_tag in task.tags,
            tenant=settings.tenant,
            account=settings.account,
            serial=f"source:{self.name}" if settings.serial else None,
            origin={"source": self.name, "task": task.id, "words": task.fingerprint},
            max_cost=limits.max_cost,
            timeout=limits.timeout,
            by=parse_moment(limits.by, self.write_back.zone, now) if limits.by else None,
        )

    def _write_back_late(self, cases: Sequence[_Case]) -> None:
        """Write the outcomes that no delivery will bring.

        Either the task was away when its outcome came, as a line is between cut and paste, or a
        person has since kept the branch of a job that did not succeed.
        """
        owed = {
            c.entry.job_id: c
            for c in cases
            if c.entry and not c.task.closed and (c.entry.missed or c.decision.action == "tick")
        }
        messages, size = [], self.write_back.at_once
        for job in fetch_many(self.store, list(owed)):
            with _held_on_error(case := owed[job.id]):
                if job.receipt:
                    is_kept = case.decision.action == "tick"
                    messages.append(self.write_back.message_for(job.receipt, is_kept=is_kept))
        for start in range(0, len(messages), size):
            with _held_on_error(), suppress(SourceError):  # The next poll tries again.
                self.write_back.send_all(messages[start : start + size])


def _as_recorded(entry: Entry, record: JobRecord | None, now: datetime) -> Entry:
    if record is None:
        if entry.state == "enqueuing" and now - from_ms(entry.made_ms) < _TRUST_KEY_FOR:
            return entry
        state = "lost" if entry.in_flight or entry.state == "unknown" else entry.state
        is_too_late = now - from_ms(entry.ended_ms) > GIVE_UP_AFTER
        reported_ms = entry.ended_ms if is_too_late else entry.reported_ms
        return replace(entry, state=state, reported_ms=reported_ms, is_kept=False)
    if not (receipt := record.receipt):
        # No edit of the task may take back work that is paid for, or a reply from elsewhere.
        is_fixed = record.has_started or (record.replies_to and not entry.replied_at)
        if not is_fixed:
            return replace(entry, state=record.state, shown_as="")
        is_parked = record.is_parked and record.state == "waiting"
        return replace(entry, state="running", shown_as="parked" if is_parked else record.state)
    if was_withdrawn(receipt):
        return replace(entry, state="withdrawn")
    return replace(
        entry,
        state=record.state,
        error=one_line(receipt.error),
        needs_person=receipt.needs_person,
        is_kept=record.review == "kept",
        ended_ms=to_ms(receipt.issued_at),
    )


def _status(case: _Case) -> TaskStatus:
    task, entry = case.task, case.entry
    has_job = entry and entry.state != "withdrawn" and case.decision.verdict != "held"
    return TaskStatus(
        task_id=task.id,
        where=one_line(task.where),
        title=one_line(task.title, TITLE_LENGTH),
        due=str(task.due) if task.due else None,
        verdict=case.decision.verdict,
        reason=one_line(case.decision.reason, 400),
        job_id=entry.job_id if entry and has_job else task.noted_job,
    )
