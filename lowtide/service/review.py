"""Reviewing a job's branch. It works on the host that has the job's worktree."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from lowtide.jobs.control import branches
from lowtide.jobs.control.control import WrongState
from lowtide.jobs.git.command import GitError
from lowtide.jobs.git.lock import InUse, alone_with
from lowtide.jobs.git.worktree import LOOSE_WORK, Worktree
from lowtide.jobs.query.records import JobRecord, NoSuchJob, fetch
from lowtide.jobs.upkeep.sweep import sweep_if_nobody_does
from lowtide.service.caller import Caller
from lowtide.service.merging import NotMerged, merge_checked
from lowtide.service.standing import Standing, on_this_host, standings
from lowtide.store import Store


class NotKept(WrongState):
    """The branch cannot be merged as things stand. Nothing has changed."""


@dataclass(frozen=True)
class Reviewed:
    id: str
    review: str  # "kept" or "dropped"
    branch: str
    base: str | None
    commit: str | None  # the base's new tip; or the dropped work, until git collects it
    diffstat: str
    is_checked: bool = False  # its base had moved, and the check passed on the two merged
    took_along: list[str] = field(default_factory=list)  # jobs that it rests on, kept with it
    took_part_of: list[str] = field(default_factory=list)  # those that have more to review
    carried_by: list[str] = field(default_factory=list)  # jobs that rest on the dropped work


@dataclass(frozen=True)
class Refused:
    id: str
    error: str


@dataclass(frozen=True)
class Kept:
    reviewed: list[Reviewed]
    refused: list[Refused]


def digest(patch: bytes) -> str:
    """Of the patch as the API gives it, which is in UTF-8 whatever the files are in."""
    return hashlib.sha256(patch.decode(errors="replace").encode()).hexdigest()


@dataclass(frozen=True)
class Review:
    _store: Store
    _caller: Caller

    def waiting(self) -> list[JobRecord]:
        """A job for each branch that waits for a review, on any host, the oldest first."""
        self._caller.must_be_operator()
        return list(branches.unreviewed(self._store))

    def diff(self, job_id: str, *, stat: bool = False) -> bytes:
        """The whole change as a patch, with what is not committed yet, even of a running job."""
        worktree = _worktree_of(self._read(job_id))
        return worktree.diff(
            worktree.with_loose_changes(LOOSE_WORK), "--stat" if stat else "--patch"
        )

    def standings(self, jobs: Sequence[JobRecord]) -> dict[str, Standing]:
        """By id, for those of the `waiting` jobs whose worktree is on this host."""
        self._caller.must_be_operator()
        return standings(jobs)

    def rests_on(self, job_id: str) -> list[JobRecord]:
        """The jobs whose work `keep` would take along."""
        return self._holders(_worktree_of(self._read(job_id)).others_held())

    def keep(self, job_id: str, *, if_diff: str | None = None) -> Reviewed:
        """With `if_diff`, only while that is the `digest` of its diff."""
        job = self._read(job_id)
        with self._alone(job) as worktree:
            work = worktree.with_loose_changes(LOOSE_WORK)
            _check_unchanged(job, worktree, work, if_diff)
            diffstat = worktree.diffstat(work)
            # To keep a branch says that its task is done, which an empty one cannot show.
            if not (diffstat or worktree.repository.changed(worktree.first, work)):
                work = worktree.start
            others = self._holders(worktree.others_held() if work != worktree.start else [])
            try:
                tip, is_checked = merge_checked(self._store, [job, *others], worktree, work)
            except NotMerged as error:
                raise NotKept(
                    f"Job {job.id} was not kept, and nothing has changed: {error}. "
                    f"Its work is still on {worktree.branch}, in {worktree.path}.{error.way_out}"
                ) from None
            decision: branches.Decision = "dropped" if work == worktree.start else "kept"
            self._close(job, decision, work)
        whole = [other.id for other in others if self._close_if_within(other, work)]
        return Reviewed(
            job.id,
            decision,
            worktree.branch,
            worktree.base,
            tip,
            diffstat,
            is_checked=is_checked,
            took_along=whole,
            took_part_of=[other.id for other in others if other.id not in whole],
        )

    def keep_each(self, job_ids: Sequence[str]) -> Iterator[Reviewed | Refused]:
        """A refusal does not stop the rest. One that was taken along is not named again."""
        self._caller.must_be_operator()
        done: set[str] = set()
        for job_id in job_ids:
            if job_id in done:
                continue
            try:
                kept = self.keep(job_id)
            except (WrongState, NoSuchJob, GitError) as error:
                yield Refused(job_id, str(error))
            else:
                done |= {kept.id, *kept.took_along}
                yield kept

    def keep_all(self, job_ids: Sequence[str]) -> Kept:
        answers = list(self.keep_each(job_ids))
        refused = [answer for answer in answers if isinstance(answer, Refused)]
        return Kept([answer for answer in answers if isinstance(answer, Reviewed)], refused)

    def drop(self, job_id: str, *, force: bool = False, if_diff: str | None = None) -> Reviewed:
        """With `force`, it also ends the review of a branch whose host or repository is gone."""
        job = self._read(job_id)
        try:
            with self._alone(job) as worktree:
                work = worktree.tip()
                with suppress(GitError):  # What git cannot store can still be thrown away.
                    work = worktree.with_loose_changes(LOOSE_WORK)
                _check_unchanged(job, worktree, work, if_diff)
                diffstat = worktree.diffstat(work)
                later = on_this_host(branches.all_open(self._store))
                carried_by = [
                    id_ for id_, it in later.items() if worktree.branch in it.others_held()
                ]
                self._close(job, "dropped", work)
        except (GitError, _NotHere) as error:
            if not force or isinstance(error, InUse):
                raise
            self._close(job, "dropped", None)
            return Reviewed(job.id, "dropped", str(job.branch), None, None, "")
        return Reviewed(
            job.id, "dropped", worktree.branch, worktree.base, work, diffstat, carried_by=carried_by
        )

    def _read(self, job_id: str) -> JobRecord:
        self._caller.must_be_operator()
        sweep_if_nobody_does(self._store)
        return fetch(self._store, job_id)

    @contextmanager
    def _alone(self, job: JobRecord) -> Iterator[Worktree]:
        """The worktree goes last, so a review that is cut short can be run again."""
        branches.check_at_rest(self._store, job)
        with alone_with(_worktree_of(job).path):
            yield (worktree := _worktree_of(job))
            worktree.remove()

    def _holders(self, names: Sequence[str]) -> list[JobRecord]:
        return (
            [job for job in branches.all_open(self._store) if job.branch in names] if names else []
        )

    def _close_if_within(self, job: JobRecord, kept: str) -> bool:
        """Its review stays open if it has work that is not in that commit, or may get some."""
        with suppress(WrongState, GitError), self._alone(job) as worktree:
            work = worktree.with_loose_changes(LOOSE_WORK)
            if worktree.changed_submodules() or not worktree.repository.contains(kept, work):
                raise WrongState("it has more")
            self._close(job, "kept", work)
            return True
        return False

    def _close(self, job: JobRecord, decision: branches.Decision, commit: str | None) -> None:
        branches.close(self._store, job, decision, commit, by=self._caller.signature)


class _NotHere(WrongState):
    """The worktree is on another host, or is gone."""


def _check_unchanged(job: JobRecord, worktree: Worktree, work: str, if_diff: str | None) -> None:
    if if_diff is not None and if_diff != digest(worktree.diff(work, "--patch")):
        raise WrongState(
            f"The diff of job {job.id} has changed since you saw it. Nothing was done."
        )


def _worktree_of(job: JobRecord) -> Worktree:
    worktree = Worktree.find(job.workspace) if job.branch and job.workspace else None
    is_reviewed = job.review in ("kept", "dropped")
    # After a review, a reply makes the worktree anew, and a repeated `keep` must not merge that.
    if worktree and (worktree.job == job.id or not is_reviewed):
        return worktree
    if is_reviewed:
        later = f" Job {worktree.job} has gone on from it; review that one." if worktree else ""
        raise WrongState(f"The branch of job {job.id} was {job.review} already.{later}")
    if not job.branch:
        why = "it changed nothing, or had no `repo`" if job.receipt else f"it is {job.state}"
        raise WrongState(f"Job {job.id} has no branch: {why}.")
    raise _NotHere(
        f"This host has no worktree at {job.workspace}. Review job {job.id} on the host of worker "
        f"{job.worker}; if that is gone for good, run `lowtide drop {job.id} --force`."
    )
