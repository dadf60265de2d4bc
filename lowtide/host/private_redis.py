"""The private Redis server that `lowtide up` runs when no Redis URL is set.

It listens only on a Unix socket in LOWTIDE_HOME, and keeps its data in a folder beside that.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import redis

from lowtide.base.errors import LowtideError, RedisUnavailable
from lowtide.host.home import make_home
from lowtide.host.private_socket import SOCKET_NAME, PrivateSocket
from lowtide.store import Store

OLDEST_VERSION = 7

_PATIENCE_S = 30.0
_POLL_S = 0.02
_OPTIONS = {
    "port": "0",
    "unixsocket": f"../{SOCKET_NAME}",  # relative, so that no path is too long to bind
    "unixsocketperm": "600",
    "appendonly": "yes",
    # A claim that a power cut undid would let a paid job run twice.
    "appendfsync": "always",
    "save": "",
    "maxmemory-policy": "noeviction",
    # By default, one field over 64 bytes doubles the memory that a job takes.
    "hash-max-listpack-value": "1024",
    "pidfile": "redis.pid",
}


def find_program() -> str:
    """The server program: on the PATH, or else beside Python, where conda puts it."""
    for folders in (None, os.path.dirname(sys.executable)):
        for name in ("redis-server", "valkey-server"):
            if program := shutil.which(name, path=folders):
                return os.path.abspath(program)
    raise LowtideError(
        "Found neither redis-server nor valkey-server. Set LOWTIDE_REDIS_URL, or install one:\n"
        f"  {_install_line()}"
    )


def _install_line() -> str:
    if sys.platform == "darwin":
        return "brew install redis"
    if Path("/etc/debian_version").exists():  # Its package also starts a server of its own.
        return "sudo apt-get install redis-server && sudo systemctl disable --now redis-server"
    if Path("/etc/redhat-release").exists():
        return "sudo dnf install valkey"
    return "conda install -c conda-forge redis-server"


class PrivateServer(PrivateSocket):
    """Two locks say who is alive: one held by the server's owner, one by the server itself.

    The kernel drops them however a process ends, so nothing stale is ever believed.
    """

    def __init__(self, home: Path) -> None:
        super().__init__(home)
        self._home = home
        self.data = home / "redis"
        self._log = self.data / "redis.log"
        self._process: subprocess.Popen[bytes] | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Own the server within the block: start it, or adopt one that outlived its owner."""
        make_home(self._home)
        with self._open_lock("owner.lock") as lock:
            if not _acquire(lock):
                raise LowtideError(
                    f"`lowtide up` is already running in {self._home}. "
                    "Use that one, or stop it first."
                )
            try:
                self.start()
                yield
            finally:
                self._stop()

    def start(self) -> None:
        """Start the server unless it is alive, and wait until it has loaded its data."""
        with self._open_lock("server.lock") as lock, self._log.open("ab") as log:
            if _acquire(lock):
                options = [word for name, text in _OPTIONS.items() for word in (f"--{name}", text)]
                self._process = subprocess.Popen(
                    [find_program(), *options],
                    cwd=self.data,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    umask=0o077,
                    pass_fds=[lock.fileno()],
                    # Ctrl-C must not reach it: the workers need it while they drain.
                    start_new_session=True,
                )
        version = str(self._wait_until_ready()["redis_version"])
        if int(version.partition(".")[0]) < OLDEST_VERSION:
            raise LowtideError(
                f"Redis {version} is too old: lowtide needs {OLDEST_VERSION} or later. "
                "Install one, for example with `conda install -c conda-forge redis-server`."
            )

    def _wait_until_ready(self) -> dict[str, Any]:
        give_up_at = time.monotonic() + _PATIENCE_S
        with closing(Store.connect(self.url)) as store:
            while self._is_alive():
                with suppress(redis.RedisError):
                    if not (info := store.redis.info())["loading"]:
                        return info
                    give_up_at = time.monotonic() + _PATIENCE_S
                if time.monotonic() > give_up_at:
                    raise RedisUnavailable(
                        f"The private Redis server does not answer at {self.socket_path}. "
                        f"End the process named in {self.data / 'redis.pid'}, and try again."
                    )
                time.sleep(_POLL_S)
        last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise RedisUnavailable(f"The private Redis server stopped: {last_words}\nSee {self._log}.")

    def _stop(self) -> None:
        if self._process:
            self._process.terminate()
        elif self._is_alive():
            with closing(Store.connect(self.url)) as store, suppress(redis.RedisError):
                store.redis.shutdown()
        give_up_at = time.monotonic() + _PATIENCE_S
        while self._is_alive():
            if time.monotonic() > give_up_at:
                # It refuses to stop while it cannot save, and to kill it would lose jobs.
                raise LowtideError(f"The private Redis server is still running. See {self._log}.")
            time.sleep(_POLL_S)
        if self._process:
            self._process.wait()
        self.socket_path.unlink(missing_ok=True)
        if (address := self._address()) != self.socket_path:
            address.unlink(missing_ok=True)

    def _is_alive(self) -> bool:
        with self._open_lock("server.lock") as lock:
            return not _acquire(lock)

    def _open_lock(self, name: str) -> BinaryIO:
        try:
            self.data.mkdir(mode=0o700, exist_ok=True)
            return (self.data / name).open("ab")
        except OSError as error:
            raise LowtideError(
                f"Cannot write to {self.data}: {error.strerror}. "
                "Set LOWTIDE_HOME to a folder of yours."
            ) from None


def _acquire(lock: BinaryIO) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
