"""Reads a job's folder into an index, without trusting anything in it."""

import os
import stat
from collections.abc import Collection

from lowtide.jobs.git.command import Git, GitError, listed
from lowtide.jobs.git.submodules import SUBMODULE

# Claude Code's sandbox makes empty files of these names, to mount something over them.
_MOUNT_POINTS = {
    *(".bashrc", ".bash_profile", ".profile", ".zshrc", ".zprofile", ".ripgreprc"),
    *(".gitconfig", ".gitmodules", ".mcp.json", ".idea", ".vscode", ".claude"),
    *("HEAD", "config", "hooks", "objects", "refs"),
}


def add_all(files: Git, never: Collection[str]) -> None:
    """`git add` would run git inside a submodule, under the configuration found there."""
    known = {path for mode, path in _entries(files) if mode != SUBMODULE}
    gone = {path for path in known if not _is_file(files.folder, path)}
    files("update-index", "--force-remove", "-z", "--stdin", stdin=listed([*gone]))
    # A refresh compares the contents, so a file that is unchanged is stored just as it was.
    files.run("update-index", "-q", "--ignore-submodules", "--refresh", allowed=(0, 1))
    changed = files.names("diff-files", "-z", "--name-only", "--ignore-submodules")
    markers: list[str] = []
    while True:
        new = files.names("ls-files", "-z", "--others", "--exclude-standard")
        if not (nested := [f"{path}.lowtide-marker" for path in new if path.endswith("/")]):
            break
        # Git takes a nested repository for a plain folder once it knows of a file in it.
        empty = files("hash-object", "-w", "--stdin")
        lines = listed([f"100644 {empty}\t{marker}" for marker in nested])
        files("update-index", "-z", "--index-info", stdin=lines)
        if {*nested} & {*markers}:
            raise GitError(f"git cannot store the folder {os.path.dirname(nested[0])}")
        markers += nested
    if markers:
        files("update-index", "--force-remove", "-z", "--stdin", stdin=listed(markers))
    folders = tuple(path for path in never if path.endswith("/"))
    new = [path for path in {*new} - {*never} if not path.startswith(folders)]
    wanted = changed + [path for path in new if not _is_mount_point(files.folder, path)]
    files("update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=listed(wanted))


def _is_file(top: str, path: str) -> bool:
    """Whether it is a file or a link, and is not reached through a link."""
    whole = os.path.join(top, path)
    try:
        mode = os.lstat(whole).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return False
    folder = os.path.dirname(whole)
    return (stat.S_ISREG(mode) or stat.S_ISLNK(mode)) and os.path.realpath(folder) == folder


def _is_mount_point(top: str, path: str) -> bool:
    is_named = path in _MOUNT_POINTS or path.startswith(".claude/")
    return is_named and not os.lstat(os.path.join(top, path)).st_size


def ignored(files: Git) -> list[str]:
    """A folder stands for all that it holds."""
    options = ("--others", "--ignored", "--exclude-standard", "--directory", "--no-empty-directory")
    return files.names("ls-files", "-z", *options)


def _entries(files: Git) -> list[tuple[str, str]]:
    """The mode and the path of each."""
    lines = files.names("ls-files", "-z", "--stage")
    return [(line.partition(" ")[0], line.partition("\t")[2]) for line in lines]
