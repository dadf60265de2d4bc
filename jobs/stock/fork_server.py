"""Forks a work horse for each job, as RQ does, so that jobs inherit what their worker had loaded.

Horses are forked from a copy of the worker that was made before it had threads, whose locks a
horse could otherwise inherit in the locked state. That copy is also their supervisor.
"""

import json
import os
import pickle
import random
import select
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO

from lowtide.jobs.in_job import supervisor
from lowtide.jobs.meter import real_keys
from lowtide.jobs.model.outcome import Happened, host_fault
from lowtide.jobs.process.launch import describe_timeout
from lowtide.jobs.process.supervision import describe_refusal
from lowtide.jobs.running.job import RunningJob

_LONGEST_SELECT_S = 10**8
_SPAWNED = """
import pickle, socket, sys
file = open(int(sys.argv[1]), "rb")
sys.path[:] = pickle.load(file)
from lowtide.jobs.stock.fork_server import serve_spawned
serve_spawned(file, socket.socket(fileno=int(sys.argv[2])))
"""


class ForkServer:
    """Runs one horse at a time."""

    def __init__(self, horse: Callable[..., Any], *, spawns: bool = False) -> None:
        """If it `spawns`, each horse is a new interpreter, which gets `horse` as a pickle."""
        self._horse = horse
        self._pid = 0
        self._pickled = pickle.dumps(horse) if spawns else None
        self._open()

    def run(self, job: RunningJob) -> Happened:
        """Call the horse with the job's arguments. Its report is the result."""
        try:
            ours = self._start(job)
        except OSError as error:
            return _not_forked(error.errno)
        with ours, job.cancellation.calling(lambda: ours.shutdown(socket.SHUT_WR)):
            timeout_s = min(job.timeout_s, _LONGEST_SELECT_S)
            if timed_out := not select.select([ours], [], [], timeout_s)[0]:
                ours.shutdown(socket.SHUT_WR)
            report, ending = supervisor.receive(ours), supervisor.receive(self._link)

        if report:
            return Happened("succeeded", report[0])
        if ending and ending[0] == "refused":
            return _not_forked(ending[1])
        if not ending or ending[0] != "ended":
            return Happened("unknown", error="the process that supervised the job was killed")
        if job.cancellation.requested:
            return Happened("canceled")
        died = f"Work-horse terminated unexpectedly, with status {ending[1]}"
        return Happened("failed", error=describe_timeout(job) if timed_out else died)

    def close(self) -> None:
        self._link.close()
        with suppress(ChildProcessError):
            if self._pid:
                os.waitpid(self._pid, 0)
        self._pid = 0

    def _start(self, job: RunningJob) -> socket.socket:
        if not self._pid or select.select([self._link], [], [], 0)[0]:  # the supervisor was killed
            self.close()
            self._open()
        withheld = [*os.environ.keys() - real_keys.without(os.environ, job.claim.policy).keys()]
        ours, theirs = socket.socketpair()
        with theirs, ExitStack() as on_failure:
            on_failure.enter_context(ours)
            supervisor.hand_over(self._link, (withheld, *job.args), [theirs.fileno()])
            on_failure.pop_all()
        return ours

    def _open(self) -> None:
        self._link, theirs = socket.socketpair()
        _flush()
        self._pid = os.fork()
        if not self._pid:
            try:
                self._link.close()
                supervisor.supervise_forks(theirs, self._work)
            finally:
                os._exit(0)
        theirs.close()

    def _work(self, request: tuple[Any, ...], link: socket.socket) -> None:
        withheld, request = request[0], request[1:]
        for name in withheld:
            os.environ.pop(name, None)
        random.seed()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if not self._pickled:
            _serve(self._horse, request, link)
            return
        with tempfile.TemporaryFile() as file:
            pickle.dump(sys.path, file)
            file.write(self._pickled)
            pickle.dump(request, file)
            file.seek(0)
            for fd in (fds := (file.fileno(), link.fileno())):
                os.set_inheritable(fd, True)
            os.execv(sys.executable, [sys.executable, "-P", "-c", _SPAWNED, *map(str, fds)])


def serve_spawned(file: BinaryIO, link: socket.socket) -> None:
    link.set_inheritable(False)
    with file:
        horse, request = pickle.load(file), pickle.load(file)
    _serve(horse, request, link)
    os._exit(0)  # As after a fork, nobody waits for the job's threads.


def _serve(horse: Callable[..., Any], request: tuple[Any, ...], link: socket.socket) -> None:
    try:
        report = json.dumps(horse(*request))
    except BaseException:
        traceback.print_exc()
        raise
    finally:
        _flush()
    supervisor.send(link, (report,))


def _not_forked(number: int | None) -> Happened:
    return host_fault(describe_refusal("a work horse", number))


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
