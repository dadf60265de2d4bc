"""A lock that `lowtide up` holds until it is ready, so that the command after `up &` can wait.

A server that listens is not ready yet: it may lack its policy, or be in an older format.
"""

import fcntl
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_LOCK = "starting.lock"


def announce_start(home: Path) -> BinaryIO:
    """The start is over when this file is closed, or its process ends."""
    lock = (home / _LOCK).open("ab")
    fcntl.flock(lock, fcntl.LOCK_EX)
    return lock


def await_start(home: Path) -> None:
    """Returns at once unless one is under way."""
    with suppress(OSError), (home / _LOCK).open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
