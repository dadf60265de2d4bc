"""What a worker does around a job on a repository: make its worktree, and commit what it leaves."""

import errno
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from lowtide.admission.usage import NOTHING_USED
from lowtide.base.errors import LowtideError, UsageError
from lowtide.base.text import one_line
from lowtide.jobs.git.command import GitError, check_version
from lowtide.jobs.git.repository import check_top_folder
from lowtide.jobs.git.worktree import LOOSE_WORK, RECORD_SUFFIX, InUse, Worktree, alone_with
from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.policy.handlers import LocalHandler
from lowtide.jobs.process.launch import host_fault, not_started
from lowtide.jobs.process.supervision import SHORTAGES
from lowtide.jobs.process.workspace import KEPT_FOR, IsRemembered
from lowtide.jobs.running.job import Execution
from lowtide.jobs.submit.repo import choose_repo

_SUBJECT_LENGTH = 72
_LOOK_EVERY_S = 0.1
_TRY_AGAIN_S = 30


class Worktrees:
    """Only `keep` and `drop` remove one that holds a change."""

    def __init__(self, home: Path) -> None:
        self._root = os.path.join(os.path.realpath(home), "worktrees")
        # By a handler's repository and base: why no worktree could be made, and when to try again.
        self._troubles: dict[tuple[str | None, str | None], tuple[str, float]] = {}

    def lacks(self, handler: LocalHandler) -> str | None:
        try:
            check_version()
            if handler.repo:
                check_top_folder(handler.repo)
        except GitError as error:
            return str(error)
        trouble, until = self._troubles.get((handler.repo, handler.base), (None, 0))
        return trouble if time.monotonic() < until else None

    def is_for(self, handler: LocalHandler, execution: Execution) -> bool:
        """A session goes on where it began, whatever its handler says by now."""
        if session := execution.session:
            return os.path.dirname(session.workspace) == self._root
        return handler.uses_git or bool(execution.repo)

    def run(
        self, handler: LocalHandler, execution: Execution, work: Callable[[Worktree], Outcome]
    ) -> Outcome:
        session = execution.session
        path = session.workspace if session else os.path.join(self._root, execution.job_id)
        with ExitStack() as stack:
            try:
                os.makedirs(self._root, 0o700, exist_ok=True)
                _wait_for(path, execution, stack)
                execution.is_worktree_remade = bool(session) and not os.path.isdir(path)
                worktree = _open(path, handler, execution).taken_by(execution.job_id)
                execution.has_earlier_work = not session and worktree.tip() != worktree.start
            except UsageError as error:
                return not_started(str(error), needs_person=True)
            except (GitError, OSError) as error:
                trouble = f"cannot make a worktree: {error}"
                cause = error.__cause__ or error
                if isinstance(cause, OSError) and cause.errno in (errno.EROFS, *SHORTAGES):
                    return host_fault(trouble)
                if not (execution.repo or os.path.exists(path + RECORD_SUFFIX)):
                    # The handler's other jobs would fail too, so they all wait instead.
                    until = time.monotonic() + _TRY_AGAIN_S
                    self._troubles[handler.repo, handler.base] = trouble, until
                return not_started(trouble)
            execution.place = _place(worktree)
            # If this worker is lost, nobody would review a branch that its job does not name.
            is_noted = execution.note_place(execution.place)
            outcome = work(worktree) if is_noted else host_fault("Redis did not note its branch")
            try:
                return _wrap_up(worktree, execution, outcome)
            except (GitError, OSError) as error:
                problem = f"its work is in its workspace, but could not be committed: {error}"
                # It counts as a change, so it waits for a review.
                details = {**outcome.details, **execution.place, "diffstat": "not committed"}
                if outcome.state != "succeeded" or outcome.goes_on:
                    execution.log.note(problem)
                    return replace(outcome, details=details)
                return replace(
                    outcome, state="failed", error=problem, needs_person=True, details=details
                )

    def tidy(self, is_remembered: IsRemembered) -> None:
        oldest = time.time() - KEPT_FOR.total_seconds()
        for record in Path(self._root).glob(f"*{RECORD_SUFFIX}"):
            path = str(record).removesuffix(RECORD_SUFFIX)
            with suppress(LowtideError, OSError):
                if record.stat().st_mtime < oldest:
                    with alone_with(path):
                        os.utime(record)  # One that stays is looked at again in a week.
                        _remove_if_unused(Worktree.find(path), is_remembered)


def _remove_if_unused(worktree: Worktree | None, is_remembered: IsRemembered) -> None:
    is_forgotten = worktree and not is_remembered(worktree.job)
    if worktree and is_forgotten and not worktree.diffstat(worktree.with_loose_changes("")):
        worktree.remove(is_latest=False)  # Another host may have work that is not committed.


def _wait_for(path: str, execution: Execution, stack: ExitStack) -> None:
    deadline = time.monotonic() + execution.timeout_s
    while True:
        try:
            return stack.enter_context(alone_with(path))
        except InUse:
            if execution.cancellation.requested or time.monotonic() > deadline:
                raise
        time.sleep(_LOOK_EVERY_S)


def _open(path: str, handler: LocalHandler, execution: Execution) -> Worktree:
    worktree = Worktree.find(path)
    if worktree and worktree.exists and not worktree.is_outdated:
        worktree.commit(LOOSE_WORK)
        # An agent that goes on in its session must find the files as it remembers them.
        return worktree if execution.session else worktree.catch_up(handler.base)
    if not (repo := worktree.repo if worktree else choose_repo(handler, execution.repo)):
        raise UsageError("its worktree is gone, and its handler has no `repo` any more.")
    return Worktree.create(path, repo, handler.base or (worktree.base if worktree else None))


def _place(worktree: Worktree) -> dict[str, str]:
    return {
        "workspace": worktree.path,
        "repo": worktree.repo,
        "branch": worktree.branch,
        "base": worktree.base,
    }


def _wrap_up(worktree: Worktree, execution: Execution, outcome: Outcome) -> Outcome:
    worktree.commit(_message(execution, outcome))
    os.utime(worktree.path + RECORD_SUFFIX)
    details = {**outcome.details, **_place(worktree)}
    if diffstat := worktree.diffstat(worktree.tip()):
        return replace(outcome, details={**details, "diffstat": diffstat})
    is_over = outcome.state == "succeeded" or outcome.usage == NOTHING_USED
    if is_over and not outcome.goes_on and not worktree.has_unstored_files():
        worktree.remove()
        del details["workspace"], details["branch"]
    return replace(outcome, details=details)


def _message(execution: Execution, outcome: Outcome) -> str:
    subject = one_line(execution.title, _SUBJECT_LENGTH) or f"Job {execution.job_id}"
    why = outcome.state != "succeeded" and (outcome.error or outcome.state)
    why = "it waits for its children" if outcome.next_step else why
    unfinished = why and f"Unfinished: {why}"
    paragraphs = [subject, outcome.output.strip(), unfinished, f"Lowtide-Job: {execution.job_id}"]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph) + "\n"
