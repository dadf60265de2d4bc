"""A file by which a later worker of this host can tell that an agent's processes are all gone.

The worker holds one lock on it, and the first process of each sandbox another, with which all the
others in there end. Without a sandbox, only a restart of the machine proves that.
"""

import fcntl
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from lowtide.jobs.model.session import Session
from lowtide.jobs.running.claim import Claim

_FOLDER = "running"


class Lost(NamedTuple):
    """An execution that can go on. It is a line of the file, so its fields are a stored format."""

    job: str
    execution: str
    boot: str
    is_in_sandbox: bool  # as is every process that it starts
    session: dict[str, str] | None = None  # None: it has done no work


class Lifeline:
    """On a disk that takes no such file, the job of a lost worker simply stays `unknown`."""

    def __init__(self, home: Path, claim: Claim, *, is_in_sandbox: bool) -> None:
        self._path = home / _FOLDER / claim.execution_id
        self._lost = Lost(claim.job_id, claim.execution_id, _boot(), is_in_sandbox)
        self._fd: int | None = None

    def __enter__(self) -> Self:
        with suppress(OSError):
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        self._write(self._lost)
        return self

    def __exit__(self, *_: object) -> None:
        self.cut()
        if self._fd is not None:
            os.close(self._fd)

    @property
    def path(self) -> Path | None:
        return self._path if self._path.exists() else None

    def keep(self, session: Session) -> None:
        self._write(self._lost._replace(session=session.as_fields()))

    def cut(self) -> None:
        """From here on, it must not go on by itself."""
        with suppress(OSError):
            self._path.unlink()

    def _write(self, lost: Lost) -> None:
        if self._fd is None:
            return
        try:
            fcntl.flock(self._fd, fcntl.LOCK_SH)
            os.write(self._fd, f"{json.dumps(lost._asdict())}\n".encode())
            os.fsync(self._fd)
        except OSError:
            self.cut()


def take_lost(home: Path) -> Iterator[Lost]:
    """Those of which no process is left. Each file is removed once the caller has dealt with it."""
    for path in (home / _FOLDER).glob("*"):
        try:
            with path.open("r+b") as file:
                for lock in (fcntl.flock, fcntl.lockf):  # the worker's kind, and bubblewrap's
                    lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    lock(file, fcntl.LOCK_UN)
                lost = Lost(**json.loads(file.readlines()[-1]))
                if not os.fstat(file.fileno()).st_nlink:  # Its worker has just finished with it.
                    continue
        except (OSError, IndexError, ValueError, TypeError):
            continue
        if lost.is_in_sandbox or (lost.boot and _boot() not in ("", lost.boot)):
            yield lost
            with suppress(OSError):
                path.unlink()


@cache
def _boot() -> str:
    """Differs after each start of the machine. Empty where that cannot be told."""
    with suppress(OSError, subprocess.CalledProcessError):
        if sys.platform == "darwin":
            asked = ["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"]
            return subprocess.check_output(asked, text=True).strip()
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""
