"""A worker's supervisors, and the fork server that makes them."""

import errno
import os
import resource
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

from lowtide.jobs.in_job import supervisor

_OPEN_FILES = 8192  # a running job takes four, and some hosts allow only 256 unless asked


class Supervisors:
    """Lends out supervisors, and makes more when all are busy."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._fork_server: socket.socket | None = None
        self._idle: list[socket.socket] = []
        self._all: set[socket.socket] = set()
        self.closed = False
        _allow_more_files()

    def launch(self, request: tuple[object, ...], fds: Sequence[int]) -> socket.socket:
        """Hand a request to a supervisor. Raises OSError only if nothing was started."""
        while True:
            try:
                link, fresh = self._idle.pop(), False
            except IndexError:
                link, fresh = self._make(), True
            try:
                supervisor.hand_over(link, request, fds)
                return link
            except OSError:
                self.discard(link)
                if fresh:
                    raise

    def give_back(self, link: socket.socket) -> None:
        self._idle.append(link)

    def discard(self, link: socket.socket) -> None:
        with self._lock:
            self._all.discard(link)
            link.close()

    def retire_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self.discard(self._idle.pop())

    def close(self) -> None:
        """Stop whatever still runs, without waiting for it."""
        with self._lock:
            self.closed = True
            for link in self._all:
                with suppress(OSError):
                    link.shutdown(socket.SHUT_WR)
            if self._fork_server:
                self._fork_server.close()
        self.retire_idle()

    def _make(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        try:
            with theirs, self._lock:
                if self.closed:
                    raise OSError(errno.ESHUTDOWN, "the worker is stopping")
                self._all.add(ours)
                self._ask_fork_server(theirs)
            if supervisor.receive(ours) is None:
                raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        except OSError:
            self.discard(ours)
            raise
        return ours

    def _ask_fork_server(self, link: socket.socket) -> None:
        if self._fork_server:
            try:
                return supervisor.hand_over(self._fork_server, (), [link.fileno()])
            except ConnectionError:
                self._fork_server.close()
                self._fork_server = None
        self._fork_server = _start_fork_server()
        return supervisor.hand_over(self._fork_server, (), [link.fileno()])


def _allow_more_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _start_fork_server() -> socket.socket:
    ours, theirs = socket.socketpair()
    with theirs:
        fork_server = subprocess.Popen(
            [sys.executable, "-I", "-S", "-X", f"utf8={sys.flags.utf8_mode}", supervisor.__file__],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={
                name: value
                for name, value in os.environ.items()
                if name in ("LANG", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH")
            },
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )
    with suppress(RuntimeError):  # Without room for a thread, it is merely never reaped.
        threading.Thread(target=fork_server.wait, name="fork-server", daemon=True).start()
    return ours
