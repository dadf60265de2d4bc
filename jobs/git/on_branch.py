"""What a worker does around a job on a repository, step by step."""

import errno
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

from lowtide.admission.usage import NOTHING_USED
from lowtide.base.errors import LowtideError, RedisUnavailable, UsageError
from lowtide.base.text import first_few, one_line
from lowtide.jobs.git.command import GitError
from lowtide.jobs.git.lock import InUse, alone_with
from lowtide.jobs.git.publish import NotPublished, publish
from lowtide.jobs.git.repository import Start
from lowtide.jobs.git.starting import Starting
from lowtide.jobs.git.worktree import JOB_TRAILER, RECORD_SUFFIX, Worktree
from lowtide.jobs.git.worktrees import Worktrees
from lowtide.jobs.model.outcome import Happened, Mishap, Outcome, host_fault, not_started
from lowtide.jobs.policy.handlers import LocalHandler
from lowtide.jobs.process.supervision import SHORTAGES
from lowtide.jobs.process.supervisors import Supervisors
from lowtide.jobs.process.workspace import Checkout
from lowtide.jobs.running.job import RunningJob
from lowtide.jobs.submit.repo import is_own_repo

_SUBJECT_LENGTH = 72
_LOOK_EVERY_S = 0.1
_CANNOT_STORE = "lowtide runs no git filter, and commits in no submodule. Take them over by hand"


class NotReady(LowtideError):
    """A worktree could not be prepared. The message is the cause."""


class Terminated(NotReady):
    """Its `setup` was sent SIGTERM, as when the machine shuts down, and should run again."""


class OnBranch:
    _worktree: Worktree  # from `_open` on, as is the next
    _checkout: Checkout

    def __init__(
        self,
        handler: LocalHandler,
        job: RunningJob,
        worktrees: Worktrees,
        supervisors: Supervisors,
        directory: str,
        prepare: Callable[[Worktree], Worktree],
    ) -> None:
        self._handler, self._job, self._worktrees = handler, job, worktrees
        self._supervisors, self._directory = supervisors, directory
        self._path = worktrees.path_of(job)
        self._prepare = prepare
        self._lock, self._committing = ExitStack(), threading.Lock()

    def run(self, work: Callable[[Checkout], Happened]) -> Happened:
        """A step before the work returns what happened only if the job cannot go on.

        Once there is a worktree, the steps after the work follow however that went.
        """
        with self._lock:
            if happened := self._open():
                return happened
            happened = self._set_up() or work(self._checkout)
            with self._committing:
                self._job.before_spawn = None
                self._commit(happened)
        self._publish(happened)
        return happened

    def _open(self) -> Happened | None:
        job, path = self._job, self._path
        try:
            os.makedirs(self._worktrees.root, 0o700, exist_ok=True)
            self._wait_for_lock()
            is_remade = bool(job.session) and not os.path.isdir(path)
            starting = Starting(self._handler, job, path)
            worktree = self._worktree = starting.open().noting(job=job.id)
            self._checkout = worktree.checkout._replace(
                is_remade=is_remade,
                has_earlier_work=not job.session and worktree.has_own_work,
                has_caught_up=starting.has_caught_up,
                conflicts=sorted({*starting.conflicts, *worktree.unsettled(worktree.tip())}),
            )
        except UsageError as error:
            return not_started(str(error), needs_person=True)
        except RedisUnavailable as error:
            return host_fault(f"the jobs that it builds on cannot be read: {error}")
        except (GitError, OSError) as error:
            trouble, cause = f"cannot make a worktree: {error}", error.__cause__ or error
            if isinstance(cause, OSError) and cause.errno in (errno.EROFS, *SHORTAGES):
                return host_fault(trouble)
            if not (job.own_repo or os.path.exists(path + RECORD_SUFFIX)):
                self._worktrees.note_trouble(self._handler, trouble)
            return not_started(trouble)
        return None

    def _set_up(self) -> Happened | None:
        # If this worker is lost, nobody would review a branch that its job does not name.
        if not self._job.note_place(self._place):
            return host_fault("Redis did not note its branch")
        self._job.before_spawn = self._commit_for_child
        try:
            self._worktree = self._prepare(self._worktree)
        except NotReady as error:
            self._read_record()
            if isinstance(error, Terminated):
                return host_fault(str(error))
            return self._without_preparation(str(error))
        return None

    def _read_record(self) -> Worktree:
        """It names what no commit may hold, which each run of `copy` and `setup` adds to."""
        self._worktree = Worktree.find(self._path) or self._worktree
        return self._worktree

    def _without_preparation(self, problem: str) -> Happened | None:
        """The handler's other jobs wait too, unless the cause lies with this job's files."""
        job, worktree = self._job, self._worktree
        is_hosts = worktree.tip() == worktree.start or not self._base_gets_ready()
        if job.cancellation.requested:
            return Happened("canceled", usage=NOTHING_USED)
        if not is_hosts and (worktree.has_own_work or self._checkout.conflicts):
            job.log.note(problem)  # Only another run can mend what it has broken.
            return None
        if is_hosts and is_own_repo(self._handler, worktree.repo):
            self._worktrees.note_trouble(self._handler, problem)
            return not_started(problem)
        where = f"in {worktree.repo}" if is_hosts else "on the work that it builds on"
        return not_started(f"{where}, {problem}", needs_person=True)

    def _base_gets_ready(self) -> bool:
        repository, at = self._worktree.repository, Start(self._worktree.base, self._worktree.start)
        self._job.log.note(f"trying that on {at.base} alone")
        try:
            with Worktree.on_trial(self._worktrees.root, repository, at) as trial:
                self._prepare(trial)
        except (NotReady, GitError, OSError):
            return False
        return True

    def _commit_for_child(self) -> None:
        """A child starts from the branch, and may do so at once."""
        with self._committing:
            try:
                if self._job.before_spawn:
                    self._read_record().save_work("Save the work so far")
            except (GitError, OSError) as error:
                self._job.log.note(f"its child will lack its latest changes: {error}")

    def _commit(self, happened: Happened) -> None:
        worktree, details = self._worktree, happened.details
        outcome = self._job.outcome_so_far(happened)
        happened.branch = worktree.branch
        details |= self._place
        problem = ""
        try:
            worktree = self._read_record()
            left_out = worktree.commit(_message(self._job, outcome))
            os.utime(worktree.path + RECORD_SUFFIX)
            is_over = outcome.state == "succeeded" or outcome.usage == NOTHING_USED
            if happened.is_host_fault and worktree.was_terminated:
                is_over = False  # The next try must find that on record.
            diffstat = worktree.diffstat(worktree.tip())
            if left_out:
                names = first_few(left_out)
                details["diffstat"] = "; ".join(filter(None, [diffstat, f"not stored: {names}"]))
                problem = f"its changes to {names} are only in its workspace: {_CANNOT_STORE}"
            elif unsettled := first_few(worktree.unsettled(worktree.tip())):
                problem = f"the markers of a conflict are left in {unsettled}"
                if worktree.has_own_work:
                    details["diffstat"] = diffstat or "only markers"
            elif diffstat:
                details["diffstat"] = diffstat
            elif is_over and not outcome.goes_on and not worktree.has_unstored_files():
                worktree.remove()
                del details["workspace"], details["branch"]
        except (GitError, OSError) as error:
            problem = f"its work is in its workspace, but could not be committed: {error}"
            details["diffstat"] = "not committed"  # It counts as a change, so it awaits a review.
        if problem and outcome.is_finished:
            happened.mishap = Mishap(problem)
        elif problem:
            self._job.log.note(problem)

    def _publish(self, happened: Happened) -> None:
        job, worktree = self._job, self._worktree
        has_changes = "diffstat" in happened.details
        if not (self._handler.publish and has_changes and job.outcome_so_far(happened).is_finished):
            return
        try:
            if filtered := worktree.filtered_in_history():
                raise NotPublished(f"a filter may not have run on {first_few(filtered)}")
            happened.details["published"] = publish(
                self._handler, self._directory, self._supervisors, job, worktree, happened.output
            )
        except (NotPublished, GitError) as error:
            problem = f"its work is on {worktree.branch}, but `publish` failed"
            happened.mishap = Mishap(f"{problem}: {one_line(str(error))}")

    def _wait_for_lock(self) -> None:
        deadline = time.monotonic() + self._job.timeout_s
        while True:
            try:
                return self._lock.enter_context(alone_with(self._path))
            except InUse:
                if self._job.cancellation.requested or time.monotonic() > deadline:
                    raise
            time.sleep(_LOOK_EVERY_S)

    @property
    def _place(self) -> dict[str, str]:
        worktree = self._worktree
        return {
            "workspace": worktree.path,
            "repo": worktree.repo,
            "branch": worktree.branch,
            "base": worktree.base,
        }


def commit_subject(job: RunningJob) -> str:
    return one_line(job.claim.job.title, _SUBJECT_LENGTH) or f"Job {job.id}"


def _message(job: RunningJob, outcome: Outcome) -> str:
    why = outcome.state != "succeeded" and (outcome.error or outcome.state)
    why = "it waits for its children" if outcome.next_step else why
    unfinished = why and f"Unfinished: {why}"
    paragraphs = [commit_subject(job), outcome.output.strip(), unfinished, JOB_TRAILER + job.id]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph) + "\n"
