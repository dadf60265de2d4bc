"""One user of a worktree at a time."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lowtide.jobs.git.command import GitError


@contextmanager
def alone_with(path: str) -> Iterator[None]:
    """Keeps jobs, reviews and tidying apart in one worktree, whether or not it exists yet."""
    lock = path + ".lock"
    with open(lock, "wb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.path.samestat(os.fstat(file.fileno()), os.stat(lock))
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        if not is_ours:
            raise InUse(f"a job or a review is using {path}")
        try:
            yield
        finally:
            with suppress(OSError):  # One that stays holds nobody, and must not cost an outcome.
                os.unlink(lock)


class InUse(GitError):
    """Someone else has the worktree for now."""
