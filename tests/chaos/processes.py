"""The processes that the harness starts, and the one way to wait for them."""

import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import redis

from lowtide.base.errors import LowtideError, RedisUnavailable

PATIENCE_S = 90

_PR_SET_CHILD_SUBREAPER = 36
_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND

T = TypeVar("T")


class Stuck(Exception):
    """Something that must happen by itself did not."""


def wait_for(condition: Callable[[], T | None], what: str, patience_s: float = PATIENCE_S) -> T:
    """Poll until `condition()` gives something true. Redis may be away meanwhile."""
    give_up_at, last_error = time.monotonic() + patience_s, ""
    while time.monotonic() < give_up_at:
        try:
            if value := condition():
                return value
        except (RedisUnavailable, redis.RedisError) as error:
            last_error = f" ({error})"
        time.sleep(0.1)
    raise Stuck(f"waited {patience_s:g} s in vain for {what}{last_error}")


def insist(action: Callable[[], T], what: str) -> T:
    """Its answer, even a false one, as soon as Redis gives it."""
    return wait_for(lambda: [action()], what)[0]


def until_accepted(action: Callable[[], T], what: str) -> T:
    """As `insist`, through any of lowtide's errors. Keys make it safe to add jobs again."""

    def once() -> list[T]:
        with suppress(LowtideError):
            return [action()]
        return []

    return wait_for(once, what)[0]


class Daemon:
    """A process that can be killed and started again."""

    def __init__(self, argv: Sequence[str], log: Path, env: Mapping[str, str] | None = None):
        # The log stays open, so that it can be written while its folder is read-only.
        self._argv, self._log, self.env = argv, os.open(log, _APPEND, 0o644), env
        self.start()

    def start(self, *arguments: str, cwd: Path | None = None) -> None:
        self.process = subprocess.Popen(
            [*self._argv, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            env=self.env,
            cwd=cwd,
            # In the group of the shell that began the run, one that is frozen just as that shell
            # ends would be hung up by the kernel.
            start_new_session=True,
        )

    def signal(self, number: int) -> None:
        self.process.send_signal(number)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


def adopt_orphans() -> None:
    """So that whatever a killed worker leaves behind is still among our descendants."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(pid: int) -> list[int]:
    """Those that are alive."""
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in map(int, listing.read_text().split()):
                found += [child, *descendants(child)] if command_of(child) else []
    return found


def command_of(pid: int) -> str:
    """Empty for a process that has ended."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text(errors="replace").replace("\0", " ")
    return ""


def kill_descendants() -> None:
    for pid in descendants(os.getpid()):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
