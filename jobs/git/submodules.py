"""Fills a worktree's submodules, and finds work inside them, which its branch cannot hold.

A job writes a submodule's configuration, so the files are compared under the repository's own.
"""

import os
from dataclasses import replace

from lowtide.jobs.git.command import Git, GitError
from lowtide.jobs.process.workspace import remove

SUBMODULE = "160000"  # its mode in a tree


def submodules_of(git: Git, commit: str) -> dict[str, str]:
    """The commit that each path should hold."""
    entries = (line.split("\t", 1) for line in git.names("ls-tree", "-rz", "--full-tree", commit))
    return {path: entry.split()[2] for entry, path in entries if entry.startswith(SUBMODULE)}


def fill_submodules(git: Git, checkout: str, worktree: str, commit: str) -> None:
    """From the user's checkout, with no network. One that is empty there stays empty."""
    for path, held in submodules_of(git, commit).items():
        source, folder = os.path.join(checkout, path), os.path.join(worktree, path)
        is_empty = _is_own_folder(folder) and not os.listdir(folder)
        if not (is_empty and os.path.exists(os.path.join(source, ".git"))):
            continue
        own = Git.at(source)
        if own.ask("rev-parse", "--quiet", "--verify", f"{held}^{{commit}}") is None:
            raise GitError(f"{source} lacks commit {held[:12]}. Run `git submodule update` there")
        try:
            # Shared, and not linked: a job could write through a hard link to the user's objects.
            own("clone", "--quiet", "--shared", "--no-checkout", "--template=", ".", folder)
            replace(own, folder=folder)("checkout", "--quiet", "--detach", held)
            fill_submodules(own, source, folder, held)
        except GitError:
            _empty(folder)  # Half of it would pass for the job's work.
            raise


def empty_moved(git: Git, worktree: str, old: str, new: str) -> None:
    """They are filled anew, since git must not run under a configuration that a job wrote."""
    for path, _ in submodules_of(git, old).items() - submodules_of(git, new).items():
        _empty(os.path.join(worktree, path))


def _empty(folder: str) -> None:
    if _is_own_folder(folder):
        remove(folder)
        os.mkdir(folder)


def _is_own_folder(folder: str) -> bool:
    return os.path.isdir(folder) and os.path.realpath(folder) == folder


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
