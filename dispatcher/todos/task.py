"""A to-do as any source reports it, and the reasons for which it may not run."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cached_property
from typing import NamedTuple

from lowtide.base.dates import When
from lowtide.base.text import digest
from lowtide.dispatcher.settings import TodoSettings


@dataclass(frozen=True, slots=True)
class Doubt:
    """Words that may mean "not now"."""

    message: str
    until: When | None = None  # After this, they cannot.


class Limits(NamedTuple):
    """Options of a task's job."""

    max_cost: Decimal | None = None
    timeout: timedelta | None = None
    by: str | None = None  # in ISO 8601, or a time of day

    def as_text(self) -> str:
        """For digests. Empty if none is set."""
        return " ".join(map(str, self)) if self != NO_LIMITS else ""


NO_LIMITS = Limits()
DROPPED = "dropped"  # begins the note of a job that succeeded, and whose branch was dropped
WAITS_FOR = "waits for "  # begins the reason of a task that depends on an open one


@dataclass(frozen=True, kw_only=True)
class Task:
    id: str  # survives moving and reordering; in a file, lines that read alike share one
    title: str
    body: str = ""
    start: When | None = None
    due: When | None = None
    tags: frozenset[str] = frozenset()  # case-folded, without "#"
    other_tags: frozenset[str] = frozenset()  # in its notes or its parents; they only hold it
    priority: int = 0
    limits: Limits = NO_LIMITS
    repo: str | None = None  # that its job works on: its own mark's, or else its parent's
    repo_mark: str | None = None  # the same, if the mark was taken out of its title
    rule: str | None = None  # by which its source adds the next occurrence, as a task of its own
    label: str | None = None  # the id by which other tasks depend on it
    needs: tuple[str, ...] = ()  # the labels of the tasks that it depends on
    waits_for: str | None = None  # for people: which of those is still open
    inputs: tuple["Task", ...] = ()  # those of them that a job has done
    dated_by: "Task | None" = field(default=None, compare=False)  # the parent whose dates hold
    given_up_with: "Task | None" = field(default=None, compare=False)  # a parent that is abandoned
    repeats: bool = False  # completing it moves its date on and keeps its id
    closed: str | None = None  # why it is no open task: "finished", "abandoned", "a note"
    problem: str | None = None  # what could not be read; such a task never runs
    doubts: tuple[Doubt, ...] = ()
    where: str = ""  # for people: "line 12"
    noted_job: str | None = None  # the job that lowtide's note on the task is about
    noted_failure: bool = False  # whether that note tells of a task that was left undone
    noted_text: str = ""

    @property
    def text(self) -> str:
        return f"{self.title}\n\n{self.body}" if self.body else self.title

    @property
    def occurrence(self) -> float | None:
        """What tells one round of a repeating task from the next."""
        date = self.due or self.start
        return date.moment.timestamp() if date else None

    @cached_property
    def fingerprint(self) -> str:
        """Changes when the person edits the task, and never through a write-back."""
        parts = self.text, str(self.start), str(self.due), sorted(self.tags), self.priority
        # Ledgers hold these digests, so a part that came later counts only where it is set.
        later = self.rule, self.needs, self.limits.as_text(), self.repo_mark
        return digest(*parts, *filter(None, later))


def why_held(task: Task, now: datetime, settings: TodoSettings) -> str | None:
    """What a person must mend or make clear. Doubts do not matter in a task that never runs."""
    if task.problem or task.given_up_with or is_skipped(task, settings):
        return task.problem
    return next((d.message for d in task.doubts if not (d.until and d.until.has_come(now))), None)


def why_unseen(task: Task, now: datetime) -> str | None:
    """None if the task belongs on today's list: it is undated, or its start or due day has come."""
    if task.closed:
        return task.closed
    dated, whose = _timing(task)
    dates = [date for date in (dated.start, dated.due) if date]
    if task.problem or not dates or any(date.day_has_come(now) for date in dates):
        return None
    return (f"starts {dated.start}" if dated.start else f"due {dated.due}") + whose


def _timing(task: Task) -> tuple[Task, str]:
    """The task whose dates it follows, and words that say so."""
    parent = task.dated_by
    return (parent, f", like the task above it ({parent.where})") if parent else (task, "")


def why_not_run(task: Task, now: datetime, settings: TodoSettings) -> str | None:
    """None if the task may become a job now."""
    if obstacle := task.closed or why_held(task, now, settings):
        return obstacle
    if not task.title:
        return "it has no title"
    if is_skipped(task, settings):
        return f"tagged #{settings.skip_tag}"
    if task.given_up_with:
        return f"the task above it ({task.given_up_with.where}) is abandoned"
    if len(picked := _picked_handlers(task, settings)) > 1:
        return f"its tags pick several handlers ({', '.join(picked)}): keep one"
    dated, whose = _timing(task)
    if dated.due and not dated.due.has_come(now):
        return f"not due until {dated.due}{whose}"
    if dated.start and not dated.start.has_come(now):
        return f"does not start until {dated.start}{whose}"
    if task.waits_for:
        return WAITS_FOR + task.waits_for
    if not task.due and settings.undated == "list":
        return 'it has no due date, and the source has undated = "list"'
    if not settings.run:
        return "the source only lists; set run = true to run its tasks"
    return None


def is_skipped(task: Task, settings: TodoSettings) -> bool:
    """A nested tag, such as #manual/phone, counts as its parent."""
    return any(f"{tag}/".startswith(f"{settings.skip_tag}/") for tag in task.tags | task.other_tags)


def handler_for(task: Task, settings: TodoSettings) -> str:
    return next(iter(_picked_handlers(task, settings)), settings.handler)


def _picked_handlers(task: Task, settings: TodoSettings) -> list[str]:
    return sorted({name for name in settings.handlers if name.casefold() in task.tags})
