"""What to do about each task, given what the ledger remembers. Nothing here reads or writes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from lowtide.base.text import digest
from lowtide.base.units import format_duration, from_ms
from lowtide.dispatcher.settings import TodoSettings
from lowtide.dispatcher.todos.ledger import Entry
from lowtide.dispatcher.todos.limits import limits_of
from lowtide.dispatcher.todos.task import (
    Task,
    handler_for,
    is_skipped,
    why_held,
    why_not_run,
    why_unseen,
)

Action = Literal["leave", "enqueue", "rerun", "reword", "withdraw", "tick"]


@dataclass(frozen=True, slots=True)
class Decision:
    action: Action
    verdict: str  # "closed", "later", "listed", "held", "parked", or the state of the task's job
    reason: str


def pair(
    tasks: Sequence[Task], entries: Iterable[Entry], now: datetime, settings: TodoSettings
) -> list[Entry | None]:
    """Each task's entry. Where tasks share an id, the surest likeness is matched first."""
    # If there are fewer lines than jobs, it should be a waiting job that is left without one.
    free = {
        entry.job_id: entry
        for entry in sorted(
            entries, key=lambda e: (e.state == "withdrawn", e.state == "waiting", e.made_ms)
        )
    }
    paired: list[Entry | None] = [None] * len(tasks)
    # Subtasks may read alike while only one's parent lets it run. A job is then that one's.
    twins = {task_id for task_id, count in Counter(t.id for t in tasks).items() if count > 1}
    in_turn = sorted(
        enumerate(tasks),
        key=lambda it: it[1].id in twins and bool(why_not_run(it[1], now, settings)),
    )

    def match(of_task: Callable[[Task], Hashable], of_entry: Callable[[Entry], Hashable]) -> None:
        candidates: defaultdict[Hashable, list[Entry]] = defaultdict(list)
        for entry in reversed(free.values()):
            candidates[entry.task_id, of_entry(entry)].append(entry)
        for index, task in in_turn:
            if not paired[index] and (alike := candidates.get((task.id, of_task(task)))):
                paired[index] = free.pop(alike.pop().job_id)

    # First, a line that bears a job's note is that job's.
    match(lambda task: task.noted_job, lambda entry: entry.job_id)
    # Then the open lines whose words are unchanged, and after them those that were edited.
    match(lambda task: task.closed or task.fingerprint, lambda entry: entry.fingerprint)
    match(lambda task: task.closed, lambda entry: None)
    # Last, ticked lines without a note. One with another job's note records an earlier run.
    match(lambda task: task.noted_job, lambda entry: None)
    return paired


def terms_of(task: Task, settings: TodoSettings) -> str:
    return digest(
        handler_for(task, settings),
        task.priority,
        settings.peak_tag in task.tags,
        task.occurrence if task.repeats else None,
        [settings.tenant, settings.account, settings.serial],
        *filter(None, [limits_of(task, settings).as_text(), task.repo]),
    )


def decide(
    task: Task,
    entry: Entry | None,
    now: datetime,
    settings: TodoSettings,
    known_jobs: Collection[str | None] = (),
) -> Decision:
    if entry is None:
        if task.noted_failure and not task.closed and task.noted_job not in known_jobs:
            reason = "its note tells of a run that is no longer on record"
            return Decision("leave", "held", f"{reason}. Delete the note to run it")
        return _as_new(task, now, settings)
    if _is_spent_occurrence(task, entry):
        return Decision("leave", "closed", "this occurrence is over; the listing lags behind")
    if entry.state == "withdrawn":
        fresh = _as_new(task, now, settings)
        will_run = fresh.verdict not in ("closed", "held") and not is_skipped(task, settings)
        if entry.needs_approval and will_run:
            reason = "the last version of lowtide did not run it"
            if entry.replaces:
                reason = f"it seems an edit of the line of job {entry.replaces}, which had started"
            advice = "Tick it if it is done, or let it run with `lowtide sources approve`"
            return Decision("leave", "held", f"{reason}. {advice}")
        return fresh
    if entry.state in ("enqueuing", "waiting"):
        return _while_waiting(task, entry, now, settings)
    if entry.in_flight:
        state = entry.shown_as or entry.state
        waits = f"its job waits, and no edit changes it now. See `lowtide why {entry.job_id}`"
        is_waiting = state in ("waiting", "parked")
        return Decision("leave", state, waits if is_waiting else "its job has started")
    if task.closed:
        return Decision("leave", "closed", task.closed)
    if is_next_occurrence(task, entry):
        if entry.state == "succeeded" and entry.unreported:
            return Decision("leave", "listed", "the last occurrence is still to be written back")
        return _as_new(task, now, settings)
    return _after_its_end(task, entry, now, settings)


def is_next_occurrence(task: Task, entry: Entry) -> bool:
    return (
        task.repeats
        and task.occurrence is not None
        and entry.occurrence is not None
        and task.occurrence > entry.occurrence
    )


def _is_spent_occurrence(task: Task, entry: Entry) -> bool:
    return (
        task.repeats
        and not task.closed
        and task.occurrence is not None
        and entry.spent_occurrence is not None
        and task.occurrence <= entry.spent_occurrence
    )


def _as_new(task: Task, now: datetime, settings: TodoSettings) -> Decision:
    if not task.closed and (reason := why_held(task, now, settings)):
        return Decision("leave", "held", reason)
    if reason := why_unseen(task, now):
        return Decision("leave", "closed" if task.closed else "later", reason)
    if reason := why_not_run(task, now, settings):
        return Decision("leave", "listed", reason)
    return Decision("enqueue", "waiting", "its job is in the queue")


def _while_waiting(task: Task, entry: Entry, now: datetime, settings: TodoSettings) -> Decision:
    fresh = _as_new(task, now, settings)
    if fresh.action == "leave":
        return Decision("withdraw", fresh.verdict, fresh.reason)
    if entry.state == "enqueuing":
        return fresh
    if entry.terms != terms_of(task, settings):
        return Decision("withdraw", "listed", "its handler, repo, priority, date or limit changed")
    action: Action = "leave" if entry.fingerprint == task.fingerprint else "reword"
    return Decision(action, fresh.verdict, fresh.reason)


def _after_its_end(task: Task, entry: Entry, now: datetime, settings: TodoSettings) -> Decision:
    if entry.state == "succeeded":
        pending = "is about to be ticked" if entry.unreported else "does not run again"
        return Decision("leave", "succeeded", f"it has run, and {pending}")
    if entry.state == "unknown":
        reason = f"it may have run, so no edit or note starts it. See `lowtide why {entry.job_id}`"
        return Decision("leave", "unknown", reason)

    fresh = _as_new(task, now, settings)
    if entry.fingerprint != task.fingerprint:
        return fresh
    if entry.state == "lost":
        reason = "it may have run, but its job is no longer on record. Edit the task to run it"
        return Decision("leave", "unknown", reason)
    if entry.is_kept:
        return Decision("tick", entry.state, "its branch was kept, so it is about to be ticked")

    next_step = f"Edit the task, or `lowtide retry {entry.job_id}`"
    if entry.error.startswith("blocked: "):
        next_step = f"Answer in a note under the task, or with `lowtide reply {entry.job_id}`"
    rerun = settings.rerun
    if rerun and entry.state == "failed" and not entry.needs_person and entry.reruns < rerun.times:
        if now < from_ms(entry.ended_ms) + rerun.after:
            next_step = f"It runs again {format_duration(rerun.after)} after that"
        elif fresh.action == "enqueue":
            return Decision("rerun", fresh.verdict, fresh.reason)
    return Decision("leave", entry.state, f"{entry.error.rstrip('.') or entry.state}. {next_step}")
