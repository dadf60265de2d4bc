"""Keeping a ledger's entries with their lines when the list is read in another encoding."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from lowtide.dispatcher.todos.binding import bound_place
from lowtide.dispatcher.todos.ledger import Entry, Ledger
from lowtide.dispatcher.todos.task import Task
from lowtide.store import Store


def reread(
    entries: Iterable[Entry], known_as: Callable[[str], Mapping[str, Sequence[Task]]]
) -> Iterator[tuple[Entry, Task, bool]]:
    """Each entry of an earlier reading, with its task now, and whether its line is unedited."""
    taken: defaultdict[str, int] = defaultdict(int)  # how many entries each line has been given
    # Lines that read alike may differ now. Entries that left a note are surest, so go first.
    for entry in sorted(
        entries, key=lambda e: (not e.reported_ms, e.state == "withdrawn", e.made_ms)
    ):
        known = known_as(entry.encoding)
        if tasks := known.get(entry.fingerprint) or known.get(entry.task_id):
            task = min(
                tasks, key=lambda t: (t.noted_job != entry.job_id, bool(t.closed), taken[t.where])
            )
            taken[task.where] += 1
            yield entry, task, entry.fingerprint in known


def approve(store: Store, name: str) -> int:
    """Let the tasks run that are held for approval. Returns how many they are."""
    while True:
        ledger = Ledger.read(store, name, bound_place(store, name))
        if not (held := [entry for entry in ledger.entries.values() if entry.needs_approval]):
            return 0
        for entry in held:
            ledger.put(replace(entry, needs_approval=False))
        if ledger.save():
            return sum(entry.absent_since_ms is None for entry in held)
