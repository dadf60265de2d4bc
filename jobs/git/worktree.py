"""A job's worktree and branch.

Its folder belongs to the job, so git is told where the repository is, and never left to look. What
lowtide knows of it is in a file beside the folder.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lowtide.jobs.git.command import Git, GitError, listed
from lowtide.jobs.git.dependencies import is_lock, names_dependencies
from lowtide.jobs.git.merging import combine, with_markers
from lowtide.jobs.git.repository import HEADS, WHOLE, Repository, Start
from lowtide.jobs.git.staging import add_all, ignored
from lowtide.jobs.git.submodules import changed_submodules, empty_moved
from lowtide.jobs.process.workspace import Checkout, remove

RECORD_SUFFIX = ".json"
JOB_TRAILER = "Lowtide-Job: "
LOOSE_WORK = "Save the work that was left in the worktree"

_OUTDATED = "lowtide-outdated"  # a file in git's own folder for the worktree


@dataclass(frozen=True)
class Worktree:
    path: str
    repo: str
    branch: str
    base: str  # the branch that `keep` merges it into
    start: str  # the base's commit that it began at, or has caught up with
    git_dir: str  # git's own folder for it, inside the repository's
    job: str = ""  # the latest that worked in it
    began: str = ""  # its `first`, where that is not `start`
    # For each other job's branch, the commit that it has of it: from before its own work began,
    # and from its children. Only the former are left out of its diff.
    rests_on: Mapping[str, str] = field(default_factory=dict)
    took_in: Mapping[str, str] = field(default_factory=dict)
    marked: str = ""  # the latest merge that put the markers of a conflict into its files
    is_preparing: bool = False  # `copy` or `setup` is under way, or was cut short
    is_ready: bool = False  # they have run since others' work last came in
    prepared_at: str = ""  # the commit on which they last ran
    was_terminated: bool = False  # the last `setup` was sent SIGTERM
    brought: Sequence[str] = ()  # the files from those two that no commit may hold
    installed: Sequence[str] = ()  # what git ignored once they had run

    @classmethod
    def create(cls, path: str, repository: Repository, at: Start) -> "Worktree":
        """The branch is named after the folder. If it holds work, that goes on."""
        (base, start), branch = at, f"lowtide/{os.path.basename(path)}"
        git = repository.git.but(WHOLE)
        with repository.locked():
            if os.path.lexists(path):  # It is half made, outdated, or has lost its record.
                os.rename(path, f"{path}.{os.urandom(4).hex()}.left")
            tip = repository.find(HEADS + branch)
            if not tip or repository.contains(start, tip):
                git("update-ref", HEADS + branch, tip := start)
            # Locked, it survives a `git worktree prune` from where its folder cannot be seen.
            options = ("--quiet", "--force", "--force", "--no-checkout", "--lock")
            git("worktree", "add", *options, path, branch)
            start = git("merge-base", start, tip)
        git_dir = Git(path)("rev-parse", "--absolute-git-dir")
        worktree = cls(path, repository.path, branch, base, start, git_dir)
        worktree._check_out(tip)
        worktree.noting()
        worktree._outdate_others(tip)
        return worktree

    @classmethod
    @contextmanager
    def on_trial(cls, root: str, repository: Repository, at: Start) -> Iterator["Worktree"]:
        """One of no job's, to try a commit in."""
        os.makedirs(root, 0o700, exist_ok=True)
        worktree = cls.create(os.path.join(root, f"trial-{os.urandom(6).hex()}"), repository, at)
        try:
            yield worktree
        finally:
            worktree.remove()

    @classmethod
    def find(cls, path: str) -> "Worktree | None":
        try:
            return cls(path=path, **json.loads(Path(path + RECORD_SUFFIX).read_bytes()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            raise GitError(f"{path}{RECORD_SUFFIX} is damaged") from None

    @cached_property
    def repository(self) -> Repository:
        return Repository.open(self.repo)

    @property
    def exists(self) -> bool:
        """Someone may have deleted its folder, which leaves the branch."""
        return os.path.isdir(self.path) and not os.path.islink(self.path)

    @property
    def is_outdated(self) -> bool:
        """Its job has gone on under another LOWTIDE_HOME, so its files would undo that work."""
        return os.path.exists(os.path.join(self.git_dir, _OUTDATED))

    @property
    def is_merging(self) -> bool:
        """Someone has run `git merge` in it, and has not committed the result."""
        return os.path.exists(os.path.join(self.git_dir, "MERGE_HEAD"))

    def tip(self) -> str:
        return self.repository.find(HEADS + self.branch) or self.start

    @property
    def first(self) -> str:
        """The last commit before its own work."""
        return self.began or self.start

    @property
    def has_own_work(self) -> bool:
        return self.tip() != self.first

    @property
    def checkout(self) -> Checkout:
        return Checkout(self.path, read_only=(self.repo, self.repository.git_dir))

    def noting(self, **changes: Any) -> "Worktree":
        """Saves its record."""
        record = asdict(changed := replace(self, **changes))
        draft = Path(record.pop("path") + ".new")
        draft.write_text(json.dumps(record))
        draft.replace(self.path + RECORD_SUFFIX)
        return changed

    def commit(self, message: str) -> list[str]:
        """Put what the folder holds on top of the branch, if that changes anything.

        Returns what it must leave out: files that need a filter, and changed submodules.
        """
        if self.is_outdated:
            raise GitError(f"{self.branch} has gone on in another worktree")
        with self.repository.own_index() as index:
            old = self.repository.find(HEADS + self.branch)
            parent = old or self.start
            new, filtered = self._commit(index, parent, message), []
            if new != parent and (filtered := self._filtered(parent, new)):
                files = self._files(index).but(GIT_LITERAL_PATHSPECS="1")
                options = ("--quiet", "--pathspec-from-file=-", "--pathspec-file-nul")
                files("reset", "--no-refresh", *options, parent, stdin=listed(filtered))
                new = self._commit_index(files, parent, message)
            self.repository.git("update-ref", HEADS + self.branch, new, old or "")
            if self.exists:
                self._mend(index)
        return filtered + self.changed_submodules()

    def save_work(self, subject: str) -> list[str]:
        """Commits in the middle of its job's run."""
        return self.commit(f"{subject}\n\n{JOB_TRAILER}{self.job}\n")

    def changed_submodules(self) -> list[str]:
        if not self.exists:
            return []
        with self.repository.own_index() as index:
            return changed_submodules(self._files(index), self.tip(), self.start)

    def filtered_in_history(self) -> list[str]:
        """A job may make commits of its own, and a push sends every one of them."""
        git, tip = self.repository.git, self.tip()
        base = self.repository.find(HEADS + self.base) or self.start
        commits = git.read("rev-list", tip, "--not", self.start, base)
        options = ("-r", "-c", "-z", "--name-only", "--no-commit-id", "--diff-filter=d")
        paths = git.names("diff-tree", "--stdin", *options, stdin=commits)
        return self.repository.filtered(paths, self.start, tip)

    def with_loose_changes(self, message: str) -> str:
        """The commit that `commit` would make. The branch stays where it is."""
        with self.repository.own_index() as index:
            return self._commit(index, self.tip(), message)

    def diff(self, commit: str, *options: str) -> bytes:
        """All that `keep` would add, but for what has a review of its own."""
        git, find = self.repository.git, self.repository.find
        others = [held for branch, held in self.rests_on.items() if self._is_open(branch, held)]
        # The base may have been merged into it, or it rebased, to settle a conflict.
        others = [self.start, *filter(None, [find(HEADS + self.base)]), *others]
        forks = (git.ask("merge-base", "--all", other, commit) or self.start for other in others)
        since, _ = combine(self.repository, " ".join(forks).split(), "")
        # Unlike `git diff`, this starts no program of the user's to show a file.
        return git.but({"core.quotePath": "false"}).read(
            "diff-tree", "-r", "--find-renames", *options, since, commit
        )

    def diffstat(self, commit: str) -> str:
        """Like "2 files changed, 3 insertions(+)"; empty if there is nothing to review."""
        return self.diff(commit, "--shortstat").decode().strip()

    def others_held(self) -> list[str]:
        """The branches, not yet kept or dropped, of which it has some work or all."""
        held = {**self.rests_on, **self.took_in}
        return [branch for branch, commit in held.items() if self._is_open(branch, commit)]

    def unsettled(self, commit: str) -> list[str]:
        """The files in which the markers of a conflict are left."""
        may_have_any = self.marked or self.rests_on or self.took_in
        return with_markers(self.repository, self.start, commit) if may_have_any else []

    def has_unstored_files(self) -> bool:
        """Those that the job wrote, and git ignores."""
        return bool({*self._untracked()[1]} - {*self.installed})

    def moved_to(self, commit: str, **changes: Any) -> "Worktree":
        """Its files and its branch. Whatever is not committed is lost."""
        if commit == (tip := self.tip()):
            return self.noting(**changes)
        # In this order, a crash can neither hide markers nor leave files that undo the commit.
        moving = self.noting(is_ready=False, marked=changes.get("marked", self.marked))
        empty_moved(self.repository.git, self.path, tip, commit)
        self._check_out(commit)
        self.repository.git("update-ref", HEADS + self.branch, commit)
        return moving.noting(**changes)

    def after_preparing(self) -> "Worktree":
        """Its job's work was all committed before, so nothing else in it is the job's."""
        self._check_out(self.tip())
        made, installed = self._untracked()
        brought = sorted({*self.brought, *made})
        return self.noting(
            is_preparing=False, prepared_at=self.tip(), brought=brought, installed=installed
        )

    def has_new_dependencies(self) -> bool:
        """Whether its files ask for something else than when it was prepared."""
        now = self.with_loose_changes(LOOSE_WORK)
        changed = self.repository.changed(self.prepared_at or self.first, now)
        return any(map(names_dependencies, changed))

    def commit_locks(self) -> None:
        """If the job has changed the dependencies, the lock files from `setup` are its work too."""
        tip, repository = self.tip(), self.repository
        own = self.diff(tip, "--name-only", "-z") if self.has_own_work else b""
        if not any(map(names_dependencies, os.fsdecode(own).split("\0"))):
            return
        locks = [*filter(is_lock, repository.git.names("ls-tree", "-rz", "--name-only", tip))]
        locks = [*{*locks} - {*repository.filtered(locks, self.start, tip)}]
        with repository.own_index() as index:
            files = self._files(index)
            files("read-tree", tip)
            files("update-index", "--remove", "-z", "--stdin", stdin=listed(locks))
            message = f"Update the lock files\n\n{JOB_TRAILER}{self.job}\n"
            new = self._commit_index(files, tip, message)
        repository.git("update-ref", HEADS + self.branch, new, tip)

    def remove(self, *, is_latest: bool = True) -> None:
        """The folder, the branch and the record. Cut short, it can be run again.

        If the job last worked here, another worktree has the branch only because a worker was
        killed while it made that one.
        """
        with suppress(FileNotFoundError):
            # Half a folder would look like a change that deletes the other half.
            os.rename(self.path, self.path + ".gone")
        with suppress(FileNotFoundError):
            remove(self.path + ".gone")
        if os.path.isdir(self.repo):
            with self.repository.locked():
                # `git worktree prune` would also forget the user's own, on a disk that is away.
                with suppress(FileNotFoundError):
                    remove(self.git_dir)
                if tip := self.repository.find(HEADS + self.branch):
                    if is_latest:
                        self._outdate_others(tip)
                    self.repository.git("branch", "--quiet", "-D", self.branch)
        Path(self.path + RECORD_SUFFIX).unlink(missing_ok=True)

    def _untracked(self) -> tuple[list[str], list[str]]:
        """The files that git would add, and what it ignores."""
        with self.repository.own_index() as index:
            files = self._files(index)
            files("read-tree", self.tip())
            return files.names("ls-files", "-z", "--others", "--exclude-standard"), ignored(files)

    def _is_open(self, branch: str, commit: str) -> bool:
        """After a review, a reply may make a new branch of the same name."""
        tip = self.repository.find(HEADS + branch)
        return bool(tip and self.repository.contains(tip, commit))

    def _outdate_others(self, tip: str) -> None:
        """They keep their files, and give up the branch, which git would otherwise not delete."""
        name = os.path.basename(self.path)
        for head in Path(self.git_dir).parent.glob(f"{name}*/HEAD"):
            other = self._admin(str(head.parent))
            is_other = head.parent != Path(self.git_dir)
            if is_other and other.ask("symbolic-ref", "--quiet", "HEAD") == HEADS + self.branch:
                head.with_name(_OUTDATED).touch()
                other("update-ref", "--no-deref", "HEAD", tip)

    def _check_out(self, commit: str) -> None:
        self._files(os.path.join(self.git_dir, "index"))("read-tree", "--reset", "-u", commit)

    def _files(self, index: str) -> Git:
        return replace(self.repository.git, folder=self.path).but(
            {**WHOLE, "core.safecrlf": "false"},
            GIT_DIR=self.repository.git_dir,
            GIT_WORK_TREE=self.path,
            GIT_INDEX_FILE=index,
        )

    def _commit(self, index: str, parent: str, message: str) -> str:
        if not self.exists or self.is_preparing:
            return parent
        files = self._files(index)
        files("read-tree", parent)
        add_all(files, self.brought)
        return self._commit_index(files, parent, message)

    def _commit_index(self, files: Git, parent: str, message: str) -> str:
        tree, before = files("write-tree"), files("rev-parse", f"{parent}^{{tree}}")
        if tree == before:
            return parent
        # What settles a conflict takes the place of its merge, so that no history has the markers.
        parents = files("rev-parse", f"{parent}^@").split() if parent == self.marked else [parent]
        return self.repository.commit(tree, parents, message)

    def _filtered(self, old: str, new: str) -> list[str]:
        """The attributes at the start count too, since the job may have deleted them."""
        paths = self.repository.changed(old, new, "--diff-filter=d")
        return self.repository.filtered(paths, self.start, new)

    def _admin(self, git_dir: str) -> Git:
        """For the HEAD of the worktree that git keeps in that folder."""
        return self.repository.git.but(GIT_DIR=git_dir, GIT_COMMON_DIR=self.repository.git_dir)

    def _mend(self, index: str) -> None:
        """Leave it such that a person can run git in it, and sees nothing uncommitted."""
        link = Path(self.path, ".git")
        with suppress(FileNotFoundError):
            remove(str(link))
        link.write_bytes(b"gitdir: " + os.fsencode(self.git_dir) + b"\n")
        if os.path.isdir(self.git_dir):
            os.replace(index, os.path.join(self.git_dir, "index"))
            self._admin(self.git_dir)("symbolic-ref", "HEAD", HEADS + self.branch)
