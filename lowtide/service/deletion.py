"""Deleting ended jobs with every copy of their text. Like other changes, it is planned first."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from lowtide.base.text import count_of, one_line
from lowtide.jobs.control import deleting, erasing
from lowtide.jobs.control.deleting import UNENDED, Member
from lowtide.jobs.query.records import Fields
from lowtide.store import Store


@dataclass(frozen=True)
class Deleted:
    matched: int  # those that could go, with their children
    changed: int  # fewer if some had moved on meanwhile, and none in a dry run
    states: dict[str, int]  # of those that matched; "gone" is one of which only copies were left
    unended: int  # left, since they wait or are under way
    needed: int  # left, since a person or another job still needs them


@dataclass(frozen=True)
class Deletion:
    """It touches only the jobs that it has counted."""

    unended: int
    needed: int
    _store: Store = field(repr=False)
    _jobs: Sequence[Fields] = field(repr=False)  # each before its head
    _by: str
    _what: str  # for the audit log

    @classmethod
    def plan(
        cls,
        store: Store,
        selected: Sequence[Fields],
        dropped: Sequence[Fields],
        *,
        by: str,
        what: str,
        with_replies: bool = False,
    ) -> "Deletion":
        """Children go with their parent. A reply must be selected too, unless `with_replies`."""
        ended = dict.fromkeys(job["id"] for job in selected if job["state"] not in UNENDED)
        members = deleting.read_members(store, list(ended))

        def may_go(member: Member) -> bool:
            job = member.fields
            is_meant = with_replies or job["id"] in ended or "lt_replies_to" not in job
            return is_meant and job["state"] not in UNENDED and not member.is_in_use

        going: dict[str, Fields] = {}
        for first in (member for member in members.values() if not member.head):
            if all(map(may_go, together := list(deleting.with_hangers(first, members)))):
                going |= {member.fields["id"]: member.fields for member in together}
        unended = len({job["id"] for job in selected} - ended.keys())
        needed = len(ended.keys() & members.keys() - going.keys())
        return cls(unended, needed, store, [*going.values(), *dropped], by, what)

    @property
    def count(self) -> int:
        return len(self._jobs)

    @property
    def states(self) -> dict[str, int]:
        return dict(Counter(job["state"] for job in self._jobs))

    def make(
        self, *, dry_run: bool = False, on_progress: Callable[[int], None] | None = None
    ) -> Deleted:
        changed = 0
        if not dry_run:
            summary = one_line(f"{count_of(self.count, 'job')} of {self._what}")
            for is_deleted in deleting.delete_each(self._store, self._jobs, self._by, summary):
                changed += is_deleted
                if on_progress:
                    on_progress(1)
            _erase_copies(self._store)
            self._store.await_replicas()
        return Deleted(self.count, changed, self.states, self.unended, self.needed)


def _erase_copies(store: Store) -> None:
    from lowtide.dispatcher.erasing import erase_copies  # Other callers need no dispatcher.

    if not (jobs := erasing.read_unerased(store)):
        return
    # The events go first, so that no dispatcher makes a new receipt of them afterwards.
    erase_copies(store, jobs, erasing.erase_events(store, jobs))
    erasing.erase_reasons(store, jobs)
    erasing.erase_hold_reasons(store)
    erasing.erase_rows(store, {name for batches in jobs.values() for name in batches})
    erasing.erase_unsent_calls(store)
    erasing.note_erased(store, jobs)
