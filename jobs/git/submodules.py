"""Finds work inside a worktree's submodules, which its branch cannot hold.

A job writes a submodule's configuration, so the files are compared under the repository's own.
"""

import os
from dataclasses import replace

from lowtide.jobs.git.command import Git, GitError

SUBMODULE = "160000"  # its mode in a tree


def submodules_of(git: Git, commit: str) -> dict[str, str]:
    """The commit that each path should hold."""
    entries = (line.split("\t", 1) for line in git.names("ls-tree", "-rz", "--full-tree", commit))
    return {path: entry.split()[2] for entry, path in entries if entry.startswith(SUBMODULE)}


def changed_submodules(files: Git, commit: str, start: str) -> list[str]:
    """Those that hold something which would be lost with the folder. Overwrites the index."""
    at_start = submodules_of(files, start)
    return [
        path
        for path, held in submodules_of(files, commit).items()
        if _has_work(files, os.path.join(files.folder, path), held, held != at_start.get(path))
    ]


def _has_work(outer: Git, folder: str, commit: str, is_moved: bool) -> bool:
    if not os.path.isdir(folder) or os.path.islink(folder) or not os.listdir(folder):
        return False
    try:
        git_dir = outer("rev-parse", "--resolve-git-dir", os.path.join(folder, ".git"))
        # Without a protocol, no missing object is fetched by a program that the job has named.
        own = outer.but(GIT_DIR=git_dir, GIT_ALLOW_PROTOCOL="")
        if is_moved and own("rev-list", "--max-count=1", commit, "--not", "--remotes"):
            return True
        files = replace(outer, folder=folder).but(
            GIT_WORK_TREE=folder, GIT_OBJECT_DIRECTORY=os.path.join(git_dir, "objects")
        )
        files("read-tree", commit)
        files.run("update-index", "-q", "--ignore-submodules", "--refresh", allowed=(0, 1))
        return bool(
            files("diff-files", "--name-only", "--ignore-submodules")
            or files("ls-files", "--others", "--exclude-standard")
            or changed_submodules(files, commit, commit)
        )
    except GitError:  # It has files, and no commit to account for them.
        return True
