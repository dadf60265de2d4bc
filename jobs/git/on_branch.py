"""What a worker does around a job on a repository, step by step."""

import errno
import os
import time
from collections.abc import Callable
from contextlib import ExitStack

from lowtide.admission.usage import NOTHING_USED
from lowtide.base.errors import UsageError
from lowtide.base.text import first_few, one_line
from lowtide.jobs.git.command import GitError
from lowtide.jobs.git.publish import NotPublished, publish
from lowtide.jobs.git.repository import Repository, Start
from lowtide.jobs.git.worktree import LOOSE_WORK, RECORD_SUFFIX, InUse, Worktree, alone_with
from lowtide.jobs.git.worktrees import Worktrees
from lowtide.jobs.model.outcome import Happened, Outcome, Setback, host_fault, not_started
from lowtide.jobs.policy.handlers import LocalHandler
from lowtide.jobs.process.supervision import SHORTAGES, Supervisors
from lowtide.jobs.process.workspace import Checkout
from lowtide.jobs.running.job import RunningJob
from lowtide.jobs.submit.repo import choose_repo

_SUBJECT_LENGTH = 72
_LOOK_EVERY_S = 0.1
_CANNOT_STORE = "lowtide runs no git filter, and commits in no submodule. Take them over by hand"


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
    ) -> None:
        self._handler, self._job, self._worktrees = handler, job, worktrees
        self._supervisors, self._directory = supervisors, directory
        self._path = worktrees.path_of(job)
        self._lock = ExitStack()

    def run(self, work: Callable[[Checkout], Happened]) -> Happened:
        """A step before the work returns what happened only if the job cannot go on.

        Once there is a worktree, the steps after the work follow however that went.
        """
        with self._lock:
            if happened := self._open():
                return happened
            happened = self._set_up() or work(self._checkout)
            self._commit(happened)
        self._publish(happened)
        return happened

    def _open(self) -> Happened | None:
        job, path = self._job, self._path
        try:
            os.makedirs(self._worktrees.root, 0o700, exist_ok=True)
            self._wait_for_lock()
            is_remade = bool(job.session) and not os.path.isdir(path)
            worktree = self._worktree = self._find_or_make().taken_by(job.id)
            self._checkout = Checkout(
                path,
                read_only=(worktree.repo, worktree.repository.git_dir),
                is_remade=is_remade,
                has_earlier_work=not job.session and worktree.tip() != worktree.start,
            )
        except UsageError as error:
            return not_started(str(error), needs_person=True)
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
        return None

    def _commit(self, happened: Happened) -> None:
        worktree, details = self._worktree, happened.details
        outcome = self._job.outcome_so_far(happened)
        happened.branch = worktree.branch
        details |= self._place
        problem = ""
        try:
            left_out = worktree.commit(_message(self._job, outcome))
            os.utime(worktree.path + RECORD_SUFFIX)
            is_over = outcome.state == "succeeded" or outcome.usage == NOTHING_USED
            diffstat = worktree.diffstat(worktree.tip())
            if left_out:
                names = first_few(left_out)
                details["diffstat"] = "; ".join(filter(None, [diffstat, f"not stored: {names}"]))
                problem = f"its changes to {names} are only in its workspace: {_CANNOT_STORE}"
            elif diffstat:
                details["diffstat"] = diffstat
            elif is_over and not outcome.goes_on and not worktree.has_unstored_files():
                worktree.remove()
                del details["workspace"], details["branch"]
        except (GitError, OSError) as error:
            problem = f"its work is in its workspace, but could not be committed: {error}"
            details["diffstat"] = "not committed"  # It counts as a change, so it awaits a review.
        if problem and outcome.is_finished:
            happened.setback = Setback(problem)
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
            happened.setback = Setback(f"{problem}: {one_line(str(error))}")

    def _wait_for_lock(self) -> None:
        deadline = time.monotonic() + self._job.timeout_s
        while True:
            try:
                return self._lock.enter_context(alone_with(self._path))
            except InUse:
                if self._job.cancellation.requested or time.monotonic() > deadline:
                    raise
            time.sleep(_LOOK_EVERY_S)

    def _find_or_make(self) -> Worktree:
        found = Worktree.find(self._path)
        if found and found.exists and not found.is_outdated:
            left_out = found.commit(LOOSE_WORK)
            # An agent that goes on in its session must find the files as it remembers them.
            if self._job.session or left_out or found.tip() != found.start:
                return found
            return found.moved_to(self._start(found.repository, found))
        if not (repo := found.repo if found else choose_repo(self._handler, self._job.own_repo)):
            raise UsageError("its worktree is gone, and its handler has no `repo` any more.")
        repository = Repository.open(repo)
        return Worktree.create(self._path, repository, self._start(repository, found))

    def _start(self, repository: Repository, earlier: Worktree | None) -> Start:
        """Where this job's branch begins. The worktree takes whichever commit it is given."""
        with repository.locked():
            return repository.fresh_base(self._handler.base or (earlier.base if earlier else None))

    @property
    def _place(self) -> dict[str, str]:
        worktree = self._worktree
        return {
            "workspace": worktree.path,
            "repo": worktree.repo,
            "branch": worktree.branch,
            "base": worktree.base,
        }


def _message(job: RunningJob, outcome: Outcome) -> str:
    subject = one_line(job.claim.job.title, _SUBJECT_LENGTH) or f"Job {job.id}"
    why = outcome.state != "succeeded" and (outcome.error or outcome.state)
    why = "it waits for its children" if outcome.next_step else why
    unfinished = why and f"Unfinished: {why}"
    paragraphs = [subject, outcome.output.strip(), unfinished, f"Lowtide-Job: {job.id}"]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph) + "\n"
