"""A job's worktree and branch.

Its folder belongs to the job, so git is told where the repository is, and never left to look. What
lowtide knows of it is in a file beside the folder.
"""

import fcntl
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from lowtide.jobs.git.command import Git, GitError, listed
from lowtide.jobs.git.repository import HEADS, WHOLE, Repository, Start
from lowtide.jobs.git.submodules import SUBMODULE, changed_submodules, submodules_of
from lowtide.jobs.process.workspace import remove

RECORD_SUFFIX = ".json"
LOOSE_WORK = "Save the work that was left in the worktree"

_OUTDATED = "lowtide-outdated"  # a file in git's own folder for the worktree
# Claude Code's sandbox makes empty files of these names, to mount something over them.
_MOUNT_POINTS = {
    *(".bashrc", ".bash_profile", ".profile", ".zshrc", ".zprofile", ".ripgreprc"),
    *(".gitconfig", ".gitmodules", ".mcp.json", ".idea", ".vscode", ".claude"),
    *("HEAD", "config", "hooks", "objects", "refs"),
}


@dataclass(frozen=True)
class Worktree:
    path: str
    repo: str
    branch: str
    base: str  # the branch that `keep` merges it into
    start: str  # the commit that it began at
    git_dir: str  # git's own folder for it, inside the repository's
    job: str = ""  # the latest that worked in it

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
        worktree._save()
        worktree._outdate_others(tip)
        return worktree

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

    def taken_by(self, job_id: str) -> "Worktree":
        (taken := replace(self, job=job_id))._save()
        return taken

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
        git = self.repository.git
        since = self.start
        # Someone may have merged the base into it, or rebased it, to settle a conflict.
        if (base := self.repository.find(HEADS + self.base)) and (
            fork := git.ask("merge-base", base, commit)
        ):
            since = fork if self.repository.contains(fork, since) else since
        # Unlike `git diff`, this starts no program of the user's to show a file.
        return git.but({"core.quotePath": "false"}).read(
            "diff-tree", "-r", "--find-renames", *options, since, commit
        )

    def diffstat(self, commit: str) -> str:
        """Like "2 files changed, 3 insertions(+)"; empty if there is nothing to review."""
        return self.diff(commit, "--shortstat").decode().strip()

    def has_unstored_files(self) -> bool:
        """Those that git ignores, and those inside a submodule."""
        with self.repository.own_index() as index:
            files = self._files(index)
            files("read-tree", self.tip())
            options = ("-z", "--others", "--ignored", "--exclude-standard", "--directory")
            if files.names("ls-files", *options, "--no-empty-directory"):
                return True
        submodules = submodules_of(self.repository.git, self.tip())
        return any(any(Path(self.path, path).glob("*")) for path in submodules)

    def moved_to(self, at: Start) -> "Worktree":
        """Only for a branch that has no work on it."""
        base, start = at
        if start == self.start:
            return self
        self._check_out(start)
        self.repository.git("update-ref", HEADS + self.branch, start)
        (moved := replace(self, base=base, start=start))._save()
        return moved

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

    def _save(self) -> None:
        record = {name: value for name, value in asdict(self).items() if name != "path"}
        draft = Path(self.path + ".new")
        draft.write_text(json.dumps(record))
        draft.replace(self.path + RECORD_SUFFIX)

    def _files(self, index: str) -> Git:
        return replace(self.repository.git, folder=self.path).but(
            {**WHOLE, "core.safecrlf": "false"},
            GIT_DIR=self.repository.git_dir,
            GIT_WORK_TREE=self.path,
            GIT_INDEX_FILE=index,
        )

    def _commit(self, index: str, parent: str, message: str) -> str:
        if not self.exists:
            return parent
        files = self._files(index)
        files("read-tree", parent)
        self._add_all(files)
        return self._commit_index(files, parent, message)

    def _commit_index(self, files: Git, parent: str, message: str) -> str:
        tree, before = files("write-tree"), files("rev-parse", f"{parent}^{{tree}}")
        return parent if tree == before else self.repository.commit(tree, [parent], message)

    def _filtered(self, old: str, new: str) -> list[str]:
        """The attributes at the start count too, since the job may have deleted them."""
        paths = self.repository.changed(old, new, "--diff-filter=d")
        return self.repository.filtered(paths, self.start, new)

    def _admin(self, git_dir: str) -> Git:
        """For the HEAD of the worktree that git keeps in that folder."""
        return self.repository.git.but(GIT_DIR=git_dir, GIT_COMMON_DIR=self.repository.git_dir)

    def _add_all(self, files: Git) -> None:
        """`git add` would run git inside a submodule, under the configuration found there."""
        known = {path for mode, path in _entries(files) if mode != SUBMODULE}
        gone = {path for path in known if not self._is_file(path)}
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
        wanted = changed + [path for path in new if not self._is_mount_point(path)]
        files(
            "update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=listed(wanted)
        )

    def _is_file(self, path: str) -> bool:
        """Whether it is a file or a link, and is not reached through a link."""
        whole = os.path.join(self.path, path)
        try:
            mode = os.lstat(whole).st_mode
        except (FileNotFoundError, NotADirectoryError):
            return False
        folder = os.path.dirname(whole)
        return (stat.S_ISREG(mode) or stat.S_ISLNK(mode)) and os.path.realpath(folder) == folder

    def _is_mount_point(self, path: str) -> bool:
        is_named = path in _MOUNT_POINTS or path.startswith(".claude/")
        return is_named and not os.lstat(os.path.join(self.path, path)).st_size

    def _mend(self, index: str) -> None:
        """Leave it such that a person can run git in it, and sees nothing uncommitted."""
        link = Path(self.path, ".git")
        with suppress(FileNotFoundError):
            remove(str(link))
        link.write_bytes(b"gitdir: " + os.fsencode(self.git_dir) + b"\n")
        if os.path.isdir(self.git_dir):
            os.replace(index, os.path.join(self.git_dir, "index"))
            self._admin(self.git_dir)("symbolic-ref", "HEAD", HEADS + self.branch)


def _entries(files: Git) -> list[tuple[str, str]]:
    """The mode and the path of each."""
    lines = files.names("ls-files", "-z", "--stage")
    return [(line.partition(" ")[0], line.partition("\t")[2]) for line in lines]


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
