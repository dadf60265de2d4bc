"""A line in a file is known by its title and dates, so an edit of those makes a new task.

If the old one's job has started, the new one would pay for the same work again. This finds it.
"""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

from lowtide.base.text import TITLE_LENGTH, one_line
from lowtide.dispatcher.todos.ledger import Entry
from lowtide.dispatcher.todos.snapshot import read_snapshot
from lowtide.dispatcher.todos.task import Task
from lowtide.jobs.query.records import fetch_many
from lowtide.store import Store

_ALIKE = 0.6


def replacements(
    store: Store, name: str, absent: Sequence[Entry], unpaired: Sequence[Task]
) -> Iterator[tuple[Entry, Task]]:
    """Pairs entries that have lost their lines with the new lines that seem to be edits of those.

    Such a line is new since the last poll, and reads much as the old one or stands in its place.
    """
    if not (unpaired and (lost := list(filter(_is_paid_for, absent)))):
        return
    before = {status.task_id: status.where for status in read_snapshot(store, name)}
    new = [task for task in unpaired if task.id not in before and not task.closed]
    jobs = fetch_many(store, [entry.replaces or entry.job_id for entry in lost] if new else [])
    titles = {job.id: job.title for job in jobs}
    for entry in lost:
        title = titles.get(entry.replaces or entry.job_id, "")
        likeness = [_likeness(task, title, before.get(entry.task_id)) for task in new]
        if any(likeness):
            yield entry, new.pop(likeness.index(max(likeness)))


def _is_paid_for(entry: Entry) -> bool:
    """Whether its work may be done with no tick to show for it, or it stands for one that is."""
    if entry.is_replaced:
        return False
    if entry.state == "succeeded":
        return entry.unreported or entry.missed
    is_held = entry.needs_approval and bool(entry.replaces)
    return is_held or entry.state in ("running", "tracking", "unknown")


def _likeness(task: Task, title: str, place: str | None) -> float:
    """0 for a task that is unrelated."""
    ratio = SequenceMatcher(None, title, one_line(task.title, TITLE_LENGTH), autojunk=False).ratio()
    return max(ratio * (ratio >= _ALIKE), _ALIKE * (task.where == place))
