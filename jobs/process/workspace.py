"""The folder that a job runs in: a fresh one, or its handler's fixed one."""

import errno
import fcntl
import os
import random
import shutil
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

from lowtide.base.errors import UsageError
from lowtide.jobs.in_job import spare
from lowtide.jobs.model.session import Session
from lowtide.jobs.policy.handlers import ProcessHandler
from lowtide.jobs.policy.workspaces import check_workspace
from lowtide.jobs.process.supervision import HostFault
from lowtide.jobs.running.job import RunningJob

KEPT_FOR = timedelta(days=7)
_LEAST_FREE_BYTES = 1024 * 1024
_ASK_AGAIN_S = 6 * 3600
_LATEST_JOB = ".job"  # a file beside a workspace in which another job has gone on

IsRemembered = Callable[[str], bool]  # whether Redis still has the job of that id


class Checkout(NamedTuple):
    """A worktree that is ready for its job."""

    path: str
    read_only: tuple[str, ...]  # its repository
    is_remade: bool = False  # its session knows an earlier one, which a review has removed
    has_earlier_work: bool = False  # of which a new session knows nothing
    has_caught_up: bool = False  # others' work has been merged in since its last run
    conflicts: Sequence[str] = ()  # the files that a merge has left for the job to settle


@dataclass(slots=True)
class Workspace:
    path: str
    scratch: str  # a free name outside the workspace, for lowtide's own files
    kept: bool = True  # once left: whether there is anything for the receipt to point at
    checkout: Checkout | None = None
    is_fresh: bool = False  # it was made for this job
    is_set_aside: bool = False  # as a spare, by the job's process

    @property
    def read_only(self) -> tuple[str, ...]:
        return self.checkout.read_only if self.checkout else ()


class Workspaces:
    """A fresh workspace is removed at once if its job left it empty.

    Any other stays for a week, and for as long as Redis keeps its job.
    """

    def __init__(self, home: Path, private_paths: Sequence[Path]) -> None:
        self._root = os.path.abspath(home / "workspaces")
        self._private_paths = private_paths
        self._in_use: set[str] = set()
        self._spares: dict[str, list[str]] = {}  # by tenant, whose child may still watch the folder
        self._random = random.Random()  # A job in a thread may seed the shared one.
        self._has_failed = False

    def lacks(self, handler: ProcessHandler) -> str | None:
        if handler.workspace:
            if not os.path.isdir(fixed := os.path.expanduser(handler.workspace)):
                return f"the workspace {handler.workspace} is not a folder on this host"
            if not os.access(fixed, os.R_OK | os.X_OK):
                return f"the worker's user may not enter the workspace {handler.workspace}"
        return self.host_fault()

    def host_fault(self) -> str | None:
        """Why no job could have a workspace.

        A worker may serve only jobs that need none, so it tries only after one has failed.
        """
        if self._has_failed:
            try:
                self._make(trial := f"{self._root}{os.sep}{os.urandom(8).hex()}.trial")
            except HostFault as error:
                return str(error)
            self._has_failed = False
            with suppress(OSError):
                os.rmdir(trial)
        with suppress(OSError):
            disk = shutil.disk_usage(self._root)
            if disk.total and disk.free < _LEAST_FREE_BYTES:
                return f"the disk under {self._root} is full"
        return None

    @contextmanager
    def enter(
        self, handler: ProcessHandler, job: RunningJob, checkout: Checkout | None = None
    ) -> Iterator[Workspace]:
        name = self._new_name(job)
        if session := job.session:
            name = os.path.basename(session.scratch).removesuffix(".own")
        path = f"{self._root}{os.sep}{name}"
        self._in_use.add(name)
        try:
            if session:
                with suppress(OSError):
                    Path(path + _LATEST_JOB).write_text(job.id)
            if checkout:
                os.makedirs(self._root, 0o700, exist_ok=True)
                yield Workspace(checkout.path, f"{path}.own", checkout=checkout)
            elif session:
                yield from self._again(session, job)
            elif handler.workspace is None:
                yield from self._fresh(Workspace(path, f"{path}.own", is_fresh=True), job)
            else:
                check_workspace(handler, self._private_paths)
                self._make(path)  # The job's report and an agent's own files go beside it.
                os.rmdir(path)
                fixed = os.path.abspath(os.path.expanduser(handler.workspace))
                with _alone_in(fixed, job):
                    yield Workspace(fixed, f"{path}.own")
        finally:
            self._in_use.discard(name)

    def result_path(self, job: RunningJob) -> str:
        """A free name for a file that stays as long as a workspace would."""
        return f"{self._root}{os.sep}{self._new_name(job)}.result"

    def remove_spares(self) -> None:
        for spares in list(self._spares.values()):
            with suppress(IndexError):
                while path := spares.pop():
                    with suppress(OSError):
                        os.rmdir(path)

    def tidy(self, is_remembered: IsRemembered) -> None:
        self.remove_spares()
        oldest = time.time() - KEPT_FOR.total_seconds()
        for name in list(self._in_use):  # tells the other workers of this host that it is in use
            for suffix in ("", ".own"):
                with suppress(OSError):
                    os.utime(os.path.join(self._root, name + suffix))
        for entry in self._entries():
            with suppress(OSError):
                if entry.stat(follow_symlinks=False).st_mtime >= oldest:
                    continue
                if is_remembered(self._latest_job(entry.name)):
                    again_at = oldest + _ASK_AGAIN_S
                    os.utime(entry.path, (again_at, again_at), follow_symlinks=False)
                else:
                    remove(entry.path)

    def files(self) -> Iterator[tuple[str, str]]:
        """The path of each workspace and of each file beside one, after the id of its job."""
        for entry in self._entries():
            with suppress(OSError):
                yield self._latest_job(entry.name), entry.path

    def _entries(self) -> list[os.DirEntry[str]]:
        with suppress(OSError), os.scandir(self._root) as entries:
            # The file that names a workspace's latest job is read for the others, so it goes last.
            return sorted(entries, key=lambda entry: entry.name.endswith(_LATEST_JOB))
        return []

    def _new_name(self, job: RunningJob) -> str:
        return f"{job.id[:100]}-{self._random.getrandbits(32):08x}".replace(os.sep, "_")

    def _latest_job(self, entry: str) -> str:
        name = entry.partition(".")[0]
        try:
            return Path(self._root, name + _LATEST_JOB).read_text()
        except FileNotFoundError:
            return name.rpartition("-")[0]

    def _make(self, path: str) -> None:
        try:
            try:
                os.mkdir(path, 0o700)
            except FileNotFoundError:
                os.makedirs(path, 0o700)
        except OSError as error:
            self._has_failed = True
            cause = f"{error.strerror}. Set LOWTIDE_HOME to a folder that the worker can write to"
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                cause = "the disk is full"
            raise HostFault(f"cannot make a workspace in {self._root}: {cause}") from error

    def _again(self, session: Session, job: RunningJob) -> Iterator[Workspace]:
        workspace = Workspace(session.workspace, session.scratch)
        if not session.has_files:
            os.makedirs(workspace.path, 0o700, exist_ok=True)
        elif not os.path.isdir(workspace.path):
            raise UsageError(f"the agent cannot go on: its workspace {workspace.path} is gone.")
        with _alone_in(workspace.path, job):
            try:
                yield workspace
            finally:
                if not session.has_files and os.path.dirname(workspace.path) == self._root:
                    with suppress(OSError):
                        os.rmdir(workspace.path)
                        workspace.kept = False

    def _fresh(self, workspace: Workspace, job: RunningJob) -> Iterator[Workspace]:
        spares = self._spares.setdefault(job.claim.job.lane.tenant, [])
        try:
            os.rename(spares.pop(), workspace.path)
        except (IndexError, OSError):
            self._make(workspace.path)
        try:
            yield workspace
        finally:
            try:
                if workspace.is_set_aside:
                    spares.append(workspace.path + spare.SUFFIX)
                else:
                    os.rmdir(workspace.path)
                workspace.kept = False
            except FileNotFoundError:  # Its process set it aside, and was killed before it said so.
                workspace.kept = False
            except OSError:
                with suppress(OSError):
                    os.utime(workspace.path)  # the week starts now


def remove(path: str) -> None:
    """Remove a file or a tree, even the read-only folders that package caches leave."""
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        return os.unlink(path)
    os.chmod(path, 0o700)
    for parent, folders, _ in os.walk(path):
        for folder in (os.path.join(parent, name) for name in folders):
            if not os.path.islink(folder):
                os.chmod(folder, 0o700)
    return shutil.rmtree(path)


@contextmanager
def _alone_in(path: str, job: RunningJob) -> Iterator[None]:
    """The claim already keeps jobs apart, but not if two handlers spell one folder differently."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        deadline = time.monotonic() + job.timeout_s
        while not job.cancellation.requested:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise UsageError(f"another job is still using the workspace {path}.") from None
                time.sleep(0.1)
                continue
            except OSError:
                pass  # some network file systems have no locks
            break
        yield
    finally:
        os.close(fd)
