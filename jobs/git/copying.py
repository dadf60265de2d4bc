"""Copies files that git does not track, such as `.env`, from the user's checkout to a worktree."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from lowtide.jobs.git.repository import Repository

INCLUDE_FILE = ".worktreeinclude"


def files_to_copy(repository: Repository, patterns: Sequence[str] | None) -> list[str]:
    """The patterns are as in `.gitignore`, but from the top folder. None: the repository's own."""
    if patterns is None:
        has_own = os.path.isfile(os.path.join(repository.path, INCLUDE_FILE))
        options = [f"--exclude-from={INCLUDE_FILE}"] if has_own else []
    else:
        options = [f"--exclude=/{os.path.normpath(pattern)}" for pattern in patterns]
    return options and repository.git.names("ls-files", "-z", "--others", "--ignored", *options)


def copy_files(checkout: str, worktree: str, paths: Sequence[str]) -> None:
    """It writes through no link, since a job may have made one."""
    for path in paths:
        source, target = Path(checkout, path), Path(worktree, path)
        if os.path.realpath(target) != str(target):
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        if path.endswith("/"):  # Git does not look into another repository.
            shutil.copytree(source, target, symlinks=True)
        else:
            # A link that leaves the checkout would lead nowhere from the worktree.
            is_elsewhere = source.is_file() and not source.resolve().is_relative_to(checkout)
            shutil.copy2(source, target, follow_symlinks=is_elsewhere)
