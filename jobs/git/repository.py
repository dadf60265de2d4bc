"""The user's repository: where a job's branch starts, and how it is merged back."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from lowtide.base.locks import locked_folder
from lowtide.base.text import first_few
from lowtide.jobs.git.command import Git, GitError, check_version, listed

HEADS = "refs/heads/"
# In a sparse copy, the files that were left out would look deleted.
WHOLE = {"core.sparseCheckout": "false", "index.sparse": "false", "core.splitIndex": "false"}

_STAND_IN = {"user.name": "lowtide", "user.email": "lowtide@localhost"}
_UNFINISHED = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD")
_REBASES = ("rebase-merge", "rebase-apply")
_MERGE_TRIES = 3
_SQUASH_PATHS = 100  # so many of a branch's files tell which commits may have squashed it


class Start(NamedTuple):
    """Where a job's branch begins."""

    base: str  # the local branch that the work is for
    commit: str


@dataclass(frozen=True)
class Repository:
    path: str
    git_dir: str  # the one that all its worktrees share
    git: Git

    @classmethod
    def open(cls, path: str) -> "Repository":
        check_version()
        check_top_folder(path)
        real = os.path.realpath(os.path.expanduser(path))
        git = Git.at(real).but(GIT_CEILING_DIRECTORIES=os.path.dirname(real))
        return cls(real, git("rev-parse", "--path-format=absolute", "--git-common-dir"), git)

    def locked(self) -> AbstractContextManager[None]:
        """Git fails, and does not wait, when two add a worktree or move one branch at once."""
        return locked_folder(self.git_dir)

    def find(self, ref: str) -> str | None:
        return self.git.ask("rev-parse", "--quiet", "--verify", f"{ref}^{{commit}}")

    def contains(self, tip: str, commit: str) -> bool:
        return self.git.ask("merge-base", "--is-ancestor", commit, tip) is not None

    def fresh_base(self, base: str | None) -> Start:
        """The tip of that branch, fetched if it is a remote's. None: the one checked out."""
        if base is None:
            if not (head := self.git.ask("symbolic-ref", "--quiet", "HEAD")):
                raise GitError(f"{self.path} is on no branch. Check one out, or set `base`")
            base = head.removeprefix(HEADS)
        remote, _, branch = base.partition("/")
        if branch and remote in self.git("remote").splitlines():
            ref = f"refs/remotes/{base}"
            quiet = ("--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules")
            self.git("fetch", *quiet, "--", remote, f"+{HEADS}{branch}:{ref}")
        else:
            branch, ref = base, HEADS + base
        if not (commit := self.find(ref)):
            raise GitError(f"{self.path} has no commit on a branch {base}")
        return Start(branch, commit)

    def commit(self, tree: str, parents: Sequence[str], message: str) -> str:
        """A commit that is on no branch yet."""
        git = self.git.but({k: v for k, v in _STAND_IN.items() if not self.git.ask("config", k)})
        options = [word for parent in parents for word in ("-p", parent)]
        text = message.replace("\0", "").encode(errors="replace")
        return git("commit-tree", *options, tree, stdin=text)

    def merge(
        self, commit: str, into: str, message: str, vet: Callable[[str], None] = lambda _: None
    ) -> str:
        """Returns the branch's new tip. If it raises, no branch and no file has changed.

        Where the branch has moved, `vet` is given the merged commit first, and may raise.
        """
        for _ in range(_MERGE_TRIES):
            if not (old := self.find(HEADS + into)):
                raise GitError(f"{self.path} has no branch {into}")
            if (new := self._merged(commit, old, into, message)) == old:
                return old
            if new != commit:
                self._checkout_to_update(into, old, new)  # It may refuse, and that is quick.
                vet(new)  # Without the lock, since it takes minutes, in which jobs must start.
            with self.locked():
                if self.find(HEADS + into) == old:
                    self._advance(into, old, new)
                    return new
        raise GitError(f"{into} kept moving meanwhile. Keep again")

    def conflicts(self, ours: str, theirs: str) -> list[str]:
        """There are none where `ours` has that work already, under another name."""
        paths = self.merged_tree(ours, theirs)[1]
        return [] if paths and self._was_squashed(theirs, ours) else paths

    def _merged(self, commit: str, old: str, into: str, message: str) -> str:
        if self.contains(old, commit):
            return old
        new = commit
        if not self.contains(commit, old):
            if self._was_squashed(commit, old):
                return old
            tree, conflicts = self.merged_tree(old, commit)
            if conflicts:
                raise Conflict(f"it conflicts with {into} in {first_few(conflicts)}")
            new = self.commit(tree, [old, commit], message)
        if filtered := self.filtered(self.changed(old, new, "--diff-filter=d"), old, new):
            raise GitError(
                f"a filter would have to run on {first_few(filtered)}, and none ever does"
            )
        return new

    def _checkout_to_update(self, branch: str, old: str, new: str) -> Git | None:
        if checkout := self._checkout_of(branch):
            self._refuse_obstacles(checkout, old, new)
        return checkout

    def _advance(self, branch: str, old: str, new: str) -> None:
        if checkout := self._checkout_to_update(branch, old, new):
            with suppress(GitError):  # If it matters, the next command says so in better words.
                checkout("update-index", "-q", "--ignore-submodules", "--refresh")
            checkout("read-tree", "-m", "-u", old, new)
        try:
            self.git("update-ref", "-m", "lowtide keep", HEADS + branch, new, old)
        except GitError:
            if checkout:
                checkout("read-tree", "-m", "-u", new, old)
            raise

    def changed(self, old: str, new: str, *options: str) -> list[str]:
        return self.git.names("diff-tree", "-r", "-z", "--name-only", *options, old, new)

    def filtered(self, paths: list[str], *commits: str) -> list[str]:
        """Those that need a filter in any of the commits, whether or not this host has it.

        Stored as it is, a file that a filter encrypts would be there for all to read.
        """
        found: set[str] = set()
        for commit in commits if paths else ():
            with self.own_index() as index:
                git = self.git.but(WHOLE, GIT_INDEX_FILE=index)
                git("read-tree", commit)
                asked = ("check-attr", "--cached", "-z", "--stdin", "filter")
                said = git.names(*asked, stdin=listed(paths))
            pairs = zip(said[::3], said[2::3], strict=True)
            found |= {path for path, by in pairs if by not in ("unspecified", "unset")}
        return sorted(found)

    @contextmanager
    def own_index(self) -> Iterator[str]:
        """One of our own, since a worktree's could have been told to overlook a file."""
        with tempfile.TemporaryDirectory(prefix="lowtide-", dir=self.git_dir) as folder:
            yield os.path.join(folder, "index")

    def merged_tree(self, ours: str, theirs: str) -> tuple[str, list[str]]:
        """The tree, and where the two conflict."""
        options = ("--write-tree", "--name-only", "--no-messages", "-z")
        done = self.git.run("merge-tree", *options, ours, theirs, allowed=(0, 1))
        tree, *conflicts = os.fsdecode(done.stdout).rstrip("\0").split("\0")
        return tree, (conflicts or ["its folders"]) if done.returncode else []

    def _was_squashed(self, commit: str, tip: str) -> bool:
        """Whether `tip` or a commit before it has all of that work, under another name."""
        paths = self.changed(self.git("merge-base", tip, commit), commit)[:_SQUASH_PATHS]
        git = self.git.but(GIT_LITERAL_PATHSPECS="1")
        found = git(
            "rev-list", "--format=%H %T", "--no-commit-header", tip, f"^{commit}", "--", *paths
        )
        candidates = map(str.split, found.splitlines())
        return any(self.merged_tree(each, commit) == (tree, []) for each, tree in candidates)

    def _checkout_of(self, branch: str) -> Git | None:
        folder = ""
        for line in self.git.names("worktree", "list", "--porcelain", "-z"):
            if line.startswith("worktree "):
                folder = line.removeprefix("worktree ")
            elif line == f"branch {HEADS}{branch}" and os.path.isdir(folder):
                return Git.at(folder)
            elif line == "detached" and self._is_rebasing(folder, branch):
                raise GitError(f"{folder} is in the middle of a rebase of {branch}")
        return None

    def _is_rebasing(self, folder: str, branch: str) -> bool:
        for kind in _REBASES:
            with suppress(OSError, GitError):
                git_dir = Git(folder)("rev-parse", "--absolute-git-dir")
                with open(os.path.join(git_dir, kind, "head-name"), "rb") as file:
                    return os.fsdecode(file.read().strip()) == HEADS + branch
        return False

    def _refuse_obstacles(self, checkout: Git, old: str, new: str) -> None:
        git_dir = checkout("rev-parse", "--absolute-git-dir")
        is_rebasing = any(os.path.exists(os.path.join(git_dir, name)) for name in _REBASES)
        if is_rebasing or any(checkout.ask("rev-parse", "-q", "--verify", r) for r in _UNFINISHED):
            raise GitError(f"{checkout.folder} is in the middle of a merge or the like")
        options = ("-z", "--name-only", "--no-renames", "--ignore-submodules")
        edited = checkout.but(GIT_OPTIONAL_LOCKS="0").names("diff", *options, old, "--")
        # Git would write over an ignored file, such as `.env`, without a word.
        ignored = checkout.names(
            "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"
        )
        added = self.changed(old, new, "--diff-filter=A")
        obstacles = {*edited} & {*self.changed(old, new)}
        obstacles |= {path for path in added if _is_file(os.path.join(checkout.folder, path))}
        obstacles |= {*_folders_of(added)} & {*ignored}
        obstacles |= {*_folders_of(ignored)} & {*added}
        if obstacles:
            raise GitError(
                f"{checkout.folder} has changes of its own in {first_few(sorted(obstacles))}. "
                "Commit or move them first"
            )


class Conflict(GitError):
    """Two branches change the same thing."""


def check_top_folder(path: str) -> None:
    if not os.path.isdir(folder := os.path.expanduser(path)):
        raise GitError(f"the repository {path} is not a folder on this host")
    if not any(os.path.exists(os.path.join(folder, name)) for name in (".git", "HEAD")):
        raise GitError(f"{path} is not the top folder of a git repository")


def _is_file(path: str) -> bool:
    return os.path.islink(path) or os.path.isfile(path)


def _folders_of(paths: Sequence[str]) -> Iterator[str]:
    for path in paths:
        while path := os.path.dirname(path):
            yield path
