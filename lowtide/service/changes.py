"""Changing many jobs. A change is first planned, so that a door can say how many it touches."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime
from operator import itemgetter
from typing import Any, Literal

from lowtide.base.errors import UsageError, as_text
from lowtide.base.text import count_of, one_line
from lowtide.jobs.control import control
from lowtide.jobs.control.control import Edit
from lowtide.jobs.control.deleting import find_dropped, read_members
from lowtide.jobs.control.erasing import was_cut_off
from lowtide.jobs.query.batches import read_batch
from lowtide.jobs.query.records import (
    LANE,
    NEEDS_PERSON,
    STATES,
    Fields,
    Lane,
    NoSuchJob,
    to_record,
)
from lowtide.jobs.query.selection import Selection, select
from lowtide.jobs.upkeep.sweep import sweep_if_nobody_does
from lowtide.service.caller import Caller
from lowtide.service.deletion import Deletion
from lowtide.service.selectors import Selectors, check_selectors
from lowtide.store import Store, present

_Turn = tuple[int | str, ...]


@dataclass(frozen=True)
class Changed:
    matched: int
    changed: int  # fewer if some had moved on meanwhile, and none in a dry run
    states: dict[str, int]  # of those that matched, as they were found


@dataclass(frozen=True)
class Change:
    """It touches only the jobs that it has counted, each at most once."""

    states: dict[str, int]
    _store: Store = field(repr=False)
    _request: dict[str, Any] = field(repr=False)
    _found: list[tuple[str, str | None]] = field(repr=False)  # ids, with what must still hold
    _condition: str  # the script's name for that: "if_state" or "if_version"
    _note: str  # for the audit log
    _own: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)  # requests, by id

    @property
    def count(self) -> int:
        return len(self._found)

    def make(
        self, *, dry_run: bool = False, on_progress: Callable[[int], None] | None = None
    ) -> Changed:
        changed = 0
        jobs = (
            {"id": id_, self._condition: seen} | self._own.get(id_, {}) for id_, seen in self._found
        )
        steps = control.act_on_many(self._store, jobs, self._request, self._note)
        for tried, done in () if dry_run else steps:
            changed += done
            if on_progress:
                on_progress(tried)
        if not (dry_run or self.count):
            self._store.await_replicas()
        return Changed(self.count, changed, self.states)


@dataclass(frozen=True)
class Changes:
    _store: Store
    _caller: Caller
    _as_of: datetime | None = None

    def as_of(self, moment: datetime | None) -> "Changes":
        """Leave out the jobs that were added or ended after the caller looked, at `moment`."""
        return replace(self, _as_of=moment)

    def cancel(self, selectors: Selectors) -> Change:
        wanted = self._check(selectors, "waiting", "running", "tracking")
        reason = f"canceled by {self._caller.signature}"
        return self._plan("cancel", selectors, wanted, {"reason": reason})

    def retry(
        self, selectors: Selectors, *, fresh: bool = False, template: str | None = None
    ) -> Change:
        """Failed jobs, unless `state` names others: an unknown one may have been paid for.

        With a `template`, those of a batch's rows get a new text. One bad row refuses them all.
        """
        self._caller.must_be_operator()
        if template is not None and not selectors.get("batch"):
            raise UsageError("A template makes texts from the rows of a batch, so name the batch.")
        others = ("canceled", "expired", "unknown") if selectors.get("state") else ()
        wanted = self._check(selectors, "failed", *others)

        def applies(fields: Fields) -> bool:
            # A damaged job cannot run again, and one that was answered goes on as its reply.
            if "lt_damaged" in fields or "lt_reply" in fields:
                return False
            # An agent that waits for an answer would be paid for anew, only to ask again.
            return wanted.needs_person or not to_record(fields).asks

        change = self._plan("retry", selectors, wanted, {"is_fresh": bool(fresh)}, applies)
        if template is None or not wanted.batch:
            return change
        ids = {id_ for id_, _ in change._found}
        from lowtide.service.rewording import reword_rows  # The readers of files load slowly.

        texts = reword_rows(self._store, wanted.batch, as_text(template, "template"), ids)
        return replace(change, _own=dict(texts))

    def resolve(self, selectors: Selectors, state: Literal["succeeded", "failed"]) -> Change:
        self._caller.must_be_operator()
        if state not in ("succeeded", "failed"):
            raise UsageError("Say how the jobs ended: succeeded or failed.")
        request = {"state": state, "reason": f"resolved as {state} by {self._caller.signature}"}
        return self._plan("resolve", selectors, self._check(selectors, NEEDS_PERSON), request)

    def edit(self, selectors: Selectors, edit: Edit) -> Change:
        self._caller.must_be_operator()

        def is_editable(job: Fields) -> bool:
            can_move = "lt_handler" in job and job.keys().isdisjoint({"lt_then", "lt_replies_to"})
            return not Lane.parse(job[LANE]).is_stock and (can_move or edit.to is None)

        wanted = self._check(selectors, "waiting")
        return self._plan("edit", selectors, wanted, edit.check(self._store), is_editable)

    def delete(self, selectors: Selectors, job_id: str | None = None) -> Deletion:
        """Ended jobs, or the one with that id, with every copy of their text."""
        self._caller.must_be_operator()
        if job_id is None:
            wanted = self._check(selectors, *STATES)
            sweep_if_nobody_does(self._store)
            jobs = [job for job, _ in select(self._store, wanted) if not self._is_unseen(job)]
        elif present(dict(selectors)):
            raise UsageError("Selectors are for many jobs. Leave out them or the id.")
        else:
            wanted, found = Selection(), read_members(self._store, [job_id])
            jobs = [found[job_id].fields] if found else []
        dropped = find_dropped(self._store, wanted, job_id)
        if not (jobs or dropped or was_cut_off(self._store, job_id=job_id, batch=wanted.batch)):
            if job_id is not None:
                raise NoSuchJob(job_id)
            if wanted.batch:
                read_batch(self._store, wanted.batch)
        by, what = self._caller.signature, f"id {job_id}" if job_id else _in_words(selectors)
        return Deletion.plan(
            self._store, jobs, dropped, by=by, what=what, with_replies=bool(job_id)
        )

    def _check(self, selectors: Selectors, *states: str) -> Selection:
        wanted = check_selectors(self._store, self._caller, selectors).within(*states)
        if not present(dict(selectors)):
            raise UsageError("Say which jobs: give an id, or a selector such as batch or state.")
        if not wanted.states:
            raise UsageError(
                f"That does not apply to jobs in the state {selectors['state']}, "
                f"only to: {', '.join(states)}."
            )
        return wanted

    def _plan(
        self,
        action: str,
        selectors: Selectors,
        wanted: Selection,
        request: dict[str, Any],
        applies: Callable[[Fields], bool] = lambda _: True,
    ) -> Change:
        sweep_if_nobody_does(self._store)
        # A retry or a resolve is meant for the outcome that was counted, so it skips a job that has
        # changed since. A cancel goes ahead even if the job has started, unless `state` was given.
        is_of_outcome = action in ("retry", "resolve")
        state = selectors.get("state")
        found, states = list[tuple[_Turn, str, str | None]](), Counter[str]()
        for job, _ in select(self._store, wanted):
            if applies(job) and not self._is_unseen(job):
                turn = _turn_of_retry(job) if action == "retry" else ()
                found.append((turn, job["id"], job["version"] if is_of_outcome else state))
                states[job["state"]] += 1
        if wanted.batch and not found and self._caller.is_operator:
            # Whoever mistypes the name in a cancel must not think that nothing is left to pay for.
            read_batch(self._store, wanted.batch)
        note = one_line(f"{count_of(len(found), 'job')} of {_in_words(selectors)}")
        request = request | {"action": action, "by": self._caller.signature}
        condition = "if_version" if is_of_outcome else "if_state"
        found.reverse()  # Among equals, the first to change goes first.
        in_turn = [(id_, seen) for _, id_, seen in sorted(found, key=itemgetter(0))]
        return Change(dict(states), self._store, request, in_turn, condition, note)

    def _is_unseen(self, fields: Fields) -> bool:
        if not self._as_of:
            return False
        job = to_record(fields)
        return (job.receipt.issued_at if job.receipt else job.created_at) > self._as_of


def _in_words(selectors: Selectors) -> str:
    """For the audit log. What was searched for is a piece of the jobs' text, so it is left out."""
    given = present(dict(selectors)).items()
    return ", ".join("a search" if name == "search" else f"{name} {it}" for name, it in given)


def _turn_of_retry(job: Fields) -> _Turn:
    """A job comes after all that it may wait for, or it would find them canceled or failed.

    Those are its children, the jobs that were added before it, and the replies to either.
    """
    return -int(job.get("lt_depth", 0)), "lt_replies_to" not in job, job.get("created_at", "")
