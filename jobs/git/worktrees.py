"""The worktrees on one host: which jobs get one, where, and when an unused one goes."""

import os
import time
from contextlib import suppress
from pathlib import Path

from lowtide.base.errors import LowtideError
from lowtide.jobs.git.command import GitError, check_version
from lowtide.jobs.git.lock import alone_with
from lowtide.jobs.git.repository import check_top_folder
from lowtide.jobs.git.worktree import RECORD_SUFFIX, Worktree
from lowtide.jobs.policy.handlers import LocalHandler
from lowtide.jobs.process.workspace import KEPT_FOR, IsRemembered
from lowtide.jobs.running.job import RunningJob

_TRY_AGAIN_S = 30


class Worktrees:
    """Only `keep` and `drop` remove one that holds a change."""

    def __init__(self, home: Path) -> None:
        self.root = os.path.join(os.path.realpath(home), "worktrees")
        # By a handler's settings: why no worktree could be made, and when to try again.
        self._troubles: dict[str, tuple[str, float]] = {}

    def lacks(self, handler: LocalHandler) -> str | None:
        try:
            check_version()
            if handler.repo:
                check_top_folder(handler.repo)
        except GitError as error:
            return str(error)
        trouble, until = self._troubles.get(repr(handler), (None, 0))
        return trouble if time.monotonic() < until else None

    def is_for(self, handler: LocalHandler, job: RunningJob) -> bool:
        """A session goes on where it began, whatever its handler says by now."""
        if session := job.session:
            return os.path.dirname(session.workspace) == self.root
        return handler.uses_git or bool(job.own_repo)

    def path_of(self, job: RunningJob) -> str:
        return job.session.workspace if job.session else os.path.join(self.root, job.id)

    def note_trouble(self, handler: LocalHandler, trouble: str) -> None:
        """The handler's other jobs would fail too, so they all wait instead."""
        self._troubles[repr(handler)] = trouble, time.monotonic() + _TRY_AGAIN_S

    def tidy(self, is_remembered: IsRemembered) -> None:
        oldest = time.time() - KEPT_FOR.total_seconds()
        for record in Path(self.root).glob(f"*{RECORD_SUFFIX}"):
            path = str(record).removesuffix(RECORD_SUFFIX)
            with suppress(LowtideError, OSError):
                if record.stat().st_mtime < oldest:
                    with alone_with(path):
                        os.utime(record)  # One that stays is looked at again in a week.
                        _remove_if_unused(Worktree.find(path), is_remembered)

    def by_job(self) -> list[tuple[str, str]]:
        """The path of each, after the id of the latest job that worked in it."""
        found = []
        for record in Path(self.root).glob(f"*{RECORD_SUFFIX}"):
            with suppress(LowtideError, OSError):
                if worktree := Worktree.find(str(record).removesuffix(RECORD_SUFFIX)):
                    found.append((worktree.job, worktree.path))
        return found

    def remove_unchanged(self, path: str) -> None:
        with alone_with(path):
            _remove_if_unused(Worktree.find(path), is_remembered=lambda _: False)
        if Worktree.find(path):
            raise GitError("it holds changes that nobody has reviewed")


def _remove_if_unused(worktree: Worktree | None, is_remembered: IsRemembered) -> None:
    if not worktree or is_remembered(worktree.job):
        return
    if not (worktree.diffstat(worktree.with_loose_changes("")) or worktree.changed_submodules()):
        worktree.remove(is_latest=False)  # Another host may have work that is not committed.
