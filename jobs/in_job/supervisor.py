"""The supervisor: a small process that starts a job's program and outlives all that it leaves.

A worker runs this file once, as `python -I -S supervisor.py`. That fork server then forks a
supervisor for each socket that it is handed. Forks of a bare interpreter share nearly all their
memory, which is why this file imports nothing of lowtide's.

On Linux a supervisor adopts its orphaned descendants, so none can slip away by `setsid` or a
double fork, and "no child left" proves that all have ended. Elsewhere it goes by the process group.
End of file on its socket means "stop", so a worker that is killed stops its jobs by dying.
"""

from __future__ import annotations

import ctypes
import errno
import gc
import marshal
import os
import select
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    import socket
    from collections.abc import Callable, Collection, Sequence
    from typing import Any
else:  # the Python wrappers of these two would add a fifth to each supervisor's memory
    import _signal as signal
    import _socket as socket

GRACE_S = 3.0  # between TERM and KILL
LEFTOVER_GRACE_S = 1.0  # the same, for what remains when a program ends by itself
KILL_PATIENCE_S = 5.0  # a process of another user, or one stuck in the kernel, may never die

_LINUX = sys.platform == "linux"
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl if _LINUX else None
_IGNORED = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGPIPE, signal.SIGXFSZ)
_HEADER_BYTES = 4
_LEAST_FRAME_BYTES = 256  # A shorter one is padded, so that one read takes it and nothing after it.
_ROOM_FOR_FDS = socket.CMSG_SPACE(4 * ctypes.sizeof(ctypes.c_int))


def send(link: socket.socket, message: tuple[Any, ...], fds: Sequence[int] = ()) -> None:
    body = marshal.dumps(message).ljust(_LEAST_FRAME_BYTES - _HEADER_BYTES)
    frame = len(body).to_bytes(_HEADER_BYTES) + body
    sent = 0
    if fds:
        rights = bytes((ctypes.c_int * len(fds))(*fds))
        sent = link.sendmsg([frame], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)])
    if sent < len(frame):
        link.sendall(frame[sent:])


def hand_over(link: socket.socket, message: tuple[Any, ...], fds: Sequence[int]) -> None:
    """Send descriptors, and wait until they have arrived. If this raises, they were not used.

    macOS empties a socket in transit once its sender has closed it, so the sender must not yet.
    """
    send(link, message, fds)
    if not link.recv(1):
        raise OSError(errno.ECONNRESET, os.strerror(errno.ECONNRESET))


def receive(link: socket.socket, fds: list[int] | None = None) -> tuple[Any, ...] | None:
    """The next message, or None once the other end is gone. Descriptors are added to `fds`."""
    try:
        if fds is None:
            frame = link.recv(_LEAST_FRAME_BYTES, socket.MSG_WAITALL)
        else:
            frame, attached, _, _ = link.recvmsg(_LEAST_FRAME_BYTES, _ROOM_FOR_FDS)
            fds += memoryview(attached[0][2]).cast("i") if attached else ()
        body, size = frame[_HEADER_BYTES:], int.from_bytes(frame[:_HEADER_BYTES])
        while len(body) < size and (part := link.recv(size - len(body), socket.MSG_WAITALL)):
            body += part
        if fds:
            link.send(b".")  # for `hand_over`
        return tuple(marshal.loads(body))
    except (OSError, EOFError):
        return None


def adopt_orphans() -> None:
    if _prctl:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap(statuses: dict[int, int]) -> bool:
    """Collect the exit statuses of the children that have ended. True if any other is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return False
    return True


def _descendants(spared: Collection[int] = ()) -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb", buffering=0) as stat:
                parent = int(stat.read(512).rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            continue
        if int(name) not in spared:
            children.setdefault(parent, []).append(int(name))
    found = [os.getpid()]
    for pid in found:
        found += children.pop(pid, ())
    return found[1:]


def _signal_each(pids: Sequence[int], *signals: int) -> bool:
    """True if any of them was there to be signalled."""
    reached = False
    for pid in pids:
        try:
            for number in signals:
                os.kill(pid, number)
            reached = True
        except OSError:
            continue
    return reached


def _heed_only_children() -> None:
    for number in _IGNORED:
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, lambda *_: None)  # only to wake a _Sleeper


class _Sleeper:
    """Sleeps until a child ends or the worker has something to say."""

    def __init__(self) -> None:
        self.fds = os.pipe()
        os.set_blocking(self.fds[1], False)
        signal.set_wakeup_fd(self.fds[1], warn_on_full_buffer=False)

    def sleep(self, link: socket.socket | None = None, seconds: float | None = None) -> bool:
        """True if the link can be read."""
        watched = [self.fds[0], link.fileno()] if link else [self.fds[0]]
        ready = select.select(watched, [], [], seconds)[0]
        if self.fds[0] in ready:
            os.read(self.fds[0], 256)
        return link is not None and link.fileno() in ready


def _supervise(link: socket.socket) -> None:
    """Run one program after another.

    Request  (argv, environment, directory), with the descriptors that become its 0, 1, 2...
    Reply    ("refused", errno), or ("ended", exit status) once no descendant is left,
             or ("stuck",) if one cannot be killed
    """
    os.setsid()
    adopt_orphans()
    sleeper = _Sleeper()
    fds: list[int] = []
    while request := receive(link, fds):
        argv, environment, directory = request
        try:
            pid = _spawn(argv, environment, directory, fds)
        except OSError as error:
            send(link, ("refused", error.errno))
        else:
            send(link, _watch(pid, link, sleeper))
        while fds:
            os.close(fds.pop())


def supervise_forks(link: socket.socket, work: Callable[[Any, socket.socket], None]) -> None:
    """Be the supervisor of forks of this very process, each of which calls `work`.

    Request  what `work` takes, with a socket for it, on which end of file means "stop"
    Reply    as for a program
    """
    os.setsid()
    adopt_orphans()
    _heed_only_children()
    sleeper = _Sleeper()
    fds: list[int] = []
    while request := receive(link, fds):
        line = socket.socket(fileno=fds.pop())
        try:
            pid = os.fork()
        except OSError as error:
            line.close()
            send(link, ("refused", error.errno))
            continue
        if not pid:
            try:
                os.setpgid(0, 0)
                link.close()
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                os.set_inheritable(line.fileno(), False)
                work(request, line)
                os._exit(0)
            finally:
                os._exit(1)
        ending = _watch(pid, line, sleeper)
        line.close()
        send(link, ending)


def _spawn(argv: list[bytes], environment: dict[str, str], directory: str, fds: list[int]) -> int:
    """Leaves stdout and stderr in `fds`, or the end of each would wake the worker for nothing."""
    try:
        moves = []
        for target, fd in enumerate(fds):
            os.set_inheritable(fd, False)
            moves.append((os.POSIX_SPAWN_DUP2, fd, target))
        os.chdir(directory)
        return os.posix_spawn(
            argv[0], argv, environment, file_actions=moves, setpgroup=0, setsigdef=_IGNORED
        )
    finally:
        for fd in (fds[0], *fds[3:]):
            os.close(fd)
        fds[:] = fds[1:3]


def _watch(pid: int, link: socket.socket, sleeper: _Sleeper) -> tuple[object, ...]:
    """Wait for the program to end, or for the word to stop it."""
    statuses: dict[int, int] = {}
    while pid not in statuses and not sleeper.sleep(link):
        statuses.clear()
        reap(statuses)
    return ("ended", statuses[pid]) if _clear_up(pid, statuses, sleeper) else ("stuck",)


def _clear_up(pid: int, statuses: dict[int, int], sleeper: _Sleeper) -> bool:
    """End every descendant. False if one will not die."""

    def any_left() -> bool:
        return reap(statuses) or (not _LINUX and _signal_each([-pid], 0))

    def signal_all(*signals: int) -> None:
        _signal_each(_descendants() if _LINUX else [-pid], *signals)

    if any_left():
        kill_at = time.monotonic() + (LEFTOVER_GRACE_S if pid in statuses else GRACE_S)
        signal_all(signal.SIGTERM, signal.SIGCONT)
        while any_left():
            overdue_s = time.monotonic() - kill_at
            if overdue_s > KILL_PATIENCE_S:
                return False
            if overdue_s >= 0:
                signal_all(signal.SIGKILL)  # again and again, since they may still be forking
            sleeper.sleep(seconds=0.05)
    return True


def _run_fork_server(link: socket.socket) -> None:
    """Fork supervisors, and stand in for one that is killed. Outlives the worker and them."""
    _heed_only_children()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    adopt_orphans()
    sleeper = _Sleeper()
    supervisors: set[int] = set()
    worker: socket.socket | None = link
    gc.disable()  # a collection would touch, and so copy, the pages that the supervisors share
    while worker or supervisors:
        if sleeper.sleep(worker):
            fds: list[int] = []
            if receive(link, fds) is None:
                worker = None
            for fd in fds:
                supervisors.add(_fork_supervisor(fd, link, closing=sleeper.fds))
        statuses: dict[int, int] = {}
        reap(statuses)
        supervisors -= {0, *statuses}
        if _LINUX and any(statuses.values()):
            _signal_each(_descendants(spared=supervisors), signal.SIGKILL)


def _fork_supervisor(fd: int, link: socket.socket, closing: Sequence[int]) -> int:
    """Its id, or 0 if the host has no room for one: the worker then reads end of file."""
    try:
        pid = os.fork()
    except OSError:
        os.close(fd)
        return 0
    if pid:
        os.close(fd)
        return pid
    try:
        os.dup2(fd, link.fileno())  # cheaper than a socket object of its own
        signal.set_wakeup_fd(-1)
        for inherited in (fd, *closing):
            os.close(inherited)
        send(link, ("ready",))
        _supervise(link)
    except ConnectionError:
        pass  # the worker is gone, and so is the job
    except BaseException:
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    _run_fork_server(socket.socket(fileno=0))
