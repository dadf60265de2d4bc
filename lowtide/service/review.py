"""Reviewing a job's branch. It works on the host that has the job's worktree."""

import hashlib
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from lowtide.base.text import first_few, one_line
from lowtide.jobs.control import branches
from lowtide.jobs.control.control import WrongState
from lowtide.jobs.git.command import GitError
from lowtide.jobs.git.repository import Conflict
from lowtide.jobs.git.worktree import LOOSE_WORK, InUse, Worktree, alone_with
from lowtide.jobs.query.records import JobRecord, fetch
from lowtide.jobs.upkeep.sweep import sweep_if_nobody_does
from lowtide.service.caller import Caller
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

    def keep(self, job_id: str, *, if_diff: str | None = None) -> Reviewed:
        """With `if_diff`, only while that is the `digest` of its diff."""
        job = self._read(job_id)
        with self._alone(job) as worktree:
            work = worktree.with_loose_changes(LOOSE_WORK)
            _check_unchanged(job, worktree, work, if_diff)
            diffstat = worktree.diffstat(work)
            message = f"Merge {worktree.branch}: {one_line(job.title, 100)}\n"
            try:
                if changed := first_few(worktree.changed_submodules()):
                    raise GitError(
                        f"the submodule {changed} has changes that no branch holds. "
                        "Take them over by hand, and undo them there"
                    )
                with worktree.repository.locked():
                    tip = worktree.repository.merge(work, worktree.base, message)
            except GitError as error:
                raise NotKept(
                    f"Job {job.id} was not kept, and nothing has changed: {error}. "
                    f"Its work is still on {worktree.branch}, in {worktree.path}."
                    + (_how_to_settle(worktree) if isinstance(error, Conflict) else "")
                ) from None
            # To keep a branch says that its task is done, which an empty one cannot show.
            has_work = worktree.repository.changed(worktree.start, work)
            decision: branches.Decision = "kept" if has_work else "dropped"
            self._close(job, decision, work)
        return Reviewed(job.id, decision, worktree.branch, worktree.base, tip, diffstat)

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
                self._close(job, "dropped", work)
        except (GitError, _NotHere) as error:
            if not force or isinstance(error, InUse):
                raise
            self._close(job, "dropped", None)
            return Reviewed(job.id, "dropped", str(job.branch), None, None, "")
        return Reviewed(job.id, "dropped", worktree.branch, worktree.base, work, diffstat)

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

    def _close(self, job: JobRecord, decision: branches.Decision, commit: str | None) -> None:
        branches.close(self._store, job, decision, commit, by=self._caller.signature)


class _NotHere(WrongState):
    """The worktree is on another host, or is gone."""


def _how_to_settle(worktree: Worktree) -> str:
    if not worktree.exists:
        return ""
    if worktree.is_merging:
        return " A merge is under way there: settle it, run `git commit -a`, and keep again."
    merge = shlex.join(["git", "merge", worktree.base])
    return f" Run `{merge}` there, settle and commit that, and keep again."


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
