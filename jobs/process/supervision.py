"""The worker's side of a supervised process: start it under a supervisor, read it, stop it."""

import errno
import os
import resource
import select
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from signal import Signals
from typing import Literal, Self

from lowtide.base.errors import LowtideError
from lowtide.jobs.in_job import supervisor
from lowtide.jobs.process.output import Stream
from lowtide.jobs.process.supervisors import Supervisors
from lowtide.jobs.running.watched import Watched

_CHUNK_BYTES = 64 * 1024
_PIPE_CHUNKS = 17  # more than the largest pipe holds
_SPARE_FILES = 48  # for Redis, the spool, the meter and the reports of the jobs that run
_STOP_PATIENCE_S = supervisor.GRACE_S + supervisor.KILL_PATIENCE_S + 10
_LONGEST_POLL_S = 3600
_MEANWHILE_S = 0.05

SHORTAGES = {
    errno.EMFILE: "the worker has too many open files; raise `ulimit -n`, or lower --slots",
    errno.ENFILE: "this host has too many open files",
    errno.EAGAIN: "this host has no room for another process; raise `ulimit -u`, or lower --slots",
    errno.ENOMEM: "this host is out of memory",
}


class NotStarted(LowtideError):
    """The job failed before any of its code ran."""


class HostFault(NotStarted):
    """No other job would have started here either."""


def describe_shortage(number: int | None) -> str:
    return SHORTAGES.get(number or 0) or os.strerror(number or errno.EIO)


def describe_refusal(program: str, number: int | None) -> str:
    return f"could not start {program}: {describe_shortage(number)}"


def check_spare_files(fd: int) -> None:
    """A new descriptor has the lowest free number, which tells how many are left."""
    if 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] - fd <= _SPARE_FILES:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))


@dataclass(frozen=True, slots=True)
class Ending:
    cause: Literal["exited", "timeout", "canceled", "refused", "lost"]
    status: int = 0  # "exited": the exit status, or minus the signal; "refused": the errno
    is_idle: bool = False  # the timeout was the one for silence

    @property
    def is_terminated(self) -> bool:
        """By someone else's SIGTERM. A shell or a sandbox tells of that by an exit status."""
        return self.cause == "exited" and self.status in (-Signals.SIGTERM, 128 + Signals.SIGTERM)

    def describe_exit(self) -> str:
        if self.status >= 0:
            return f"exit status {self.status}"
        with suppress(ValueError):
            return f"killed by {Signals(-self.status).name}"
        return f"killed by signal {-self.status}"


class Process:
    """A program under a supervisor. Once it has an `ending`, none of its descendants is left."""

    def __init__(
        self,
        supervisors: Supervisors,
        argv: Sequence[str],
        environment: Mapping[str, str],
        directory: str,
        *,
        stdin: bytes = b"",
        link: socket.socket | None = None,  # becomes its descriptor 3
        answers_on: socket.socket | None = None,  # our end of that, for `follow`
    ) -> None:
        self.ending: Ending | None = None
        self._supervisors = supervisors
        self.stopped = False
        self._poll = select.poll()
        self._ours: list[int] = []
        theirs: list[int] = []
        try:
            for program_reads in (True, False, False):
                read_end, write_end = os.pipe()
                self._ours.append(write_end if program_reads else read_end)
                theirs.append(read_end if program_reads else write_end)
            check_spare_files(max(theirs))
            self._supervisor = supervisors.launch(
                (list(map(os.fsencode, argv)), dict(environment), directory),
                [*theirs, link.fileno()] if link else theirs,
            )
        except OSError as error:
            theirs += self._ours
            raise HostFault(describe_refusal(argv[0], error.errno)) from error
        except UnicodeError as error:
            theirs += self._ours
            raise NotStarted(f"could not start {argv[0]}: {error}") from error
        finally:
            for fd in theirs:
                os.close(fd)
        self._stdin, self._stdout, self._stderr = self._ours
        self._ending_fd = self._supervisor.fileno()
        self._answer_fd = answers_on.fileno() if answers_on else -1
        # A poll looks in this order, so one that shows an answer shows what was printed before it.
        if answers_on:
            self._poll.register(answers_on, select.POLLIN)
        for fd in (self._stdout, self._stderr, self._ending_fd):
            self._poll.register(fd, select.POLLIN)
        self._unfed = memoryview(stdin)
        self._poll.register(self._stdin, select.POLLOUT)
        if stdin:
            os.set_blocking(self._stdin, False)
        self._feed()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close(wait=True)

    def follow(
        self,
        job: Watched,
        stdout: Stream,
        stderr: Stream,
        listen: Callable[[], bool] | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> Ending | None:
        """Pass on the output until the program ends, stopping it on a timeout or a cancel.

        `listen` is called whenever `answers_on` can be read, and once it returns true so does
        this, with None: the program lives on. `meanwhile` is called often.
        """
        streams = {self._stdout: stdout, self._stderr: stderr}
        deadline = job.ends_at or time.monotonic() + job.timeout_s
        longest_s = _MEANWHILE_S if meanwhile or job.idle_timeout_s else _LONGEST_POLL_S
        job.note_life()
        answered = timed_out = is_idle = has_printed = False
        with job.cancellation.calling(self.stop):
            while not (self.ending or answered):
                if (left_s := deadline - time.monotonic()) <= 0 and timed_out:
                    self.ending = Ending("lost")
                ready = dict(self._poll.poll(min(max(left_s, 0), longest_s) * 1000))
                has_printed = self._read(ready, streams)
                if has_printed or self._answer_fd in ready:
                    job.note_life()
                if meanwhile:
                    meanwhile()
                if self._stdin in ready and self._unfed:
                    self._feed()
                if listen and self._answer_fd in ready:
                    try:
                        # What it says while being stopped, as from a TERM handler, is no success.
                        answered = listen() and not self.stopped
                    except EOFError:
                        self._poll.unregister(self._answer_fd)
                elif self._ending_fd in ready:
                    self.ending = self._receive_ending(timed_out, is_idle)
                if not (timed_out or answered or self.ending):
                    is_idle = job.is_idle and not self.stopped
                    if left_s <= 0 or is_idle:
                        timed_out, deadline = True, time.monotonic() + _STOP_PATIENCE_S
                        self.stop()
        job.heard_at = None
        if has_printed or not answered:
            self._read_the_rest(streams)
        stdout.close()
        stderr.close()
        return None if answered else self.ending

    def stop(self) -> None:
        """Ask for TERM, a grace period, then KILL. Safe from any thread, and never blocks."""
        self.stopped = True
        with suppress(OSError):
            self._supervisor.shutdown(socket.SHUT_WR)

    def is_quiet(self) -> bool:
        """Whether it still runs, unstopped, and has said nothing since it was last followed."""
        return not (self.stopped or self.ending or self._poll.poll(0))

    def close(self, *, wait: bool = False) -> None:
        """Let go of the program, which stops it if it still runs."""
        if wait and not self.ending:
            self.stop()
            self._supervisor.settimeout(_STOP_PATIENCE_S)
            supervisor.receive(self._supervisor)
        while self._ours:
            os.close(self._ours.pop())
        if self.ending and self.ending.cause != "lost" and not self.stopped:
            self._supervisors.give_back(self._supervisor)
        else:
            self._supervisors.discard(self._supervisor)

    def _receive_ending(self, timed_out: bool, is_idle: bool) -> Ending:
        match supervisor.receive(self._supervisor):
            case ("refused", int(number)):
                return Ending("refused", number)
            case ("ended", int(status)):
                if timed_out:
                    return Ending("timeout", is_idle=is_idle)
                if self.stopped or self._supervisors.closed:
                    return Ending("canceled")
                return Ending("exited", status)
        return Ending("lost")

    def _read(self, ready: dict[int, int], streams: dict[int, Stream]) -> bool:
        """Take a chunk from each stream that is ready, and forget one that has ended."""
        readable = ready.keys() & streams.keys()
        for fd in readable:
            if ready[fd] & select.POLLIN and (chunk := os.read(fd, _CHUNK_BYTES)):
                streams[fd].write(chunk)
            else:
                self._poll.unregister(fd)
                del streams[fd]
        return bool(readable)

    def _read_the_rest(self, streams: dict[int, Stream]) -> None:
        for _ in range(_PIPE_CHUNKS):
            if not (streams and (left := self._poll.poll(0)) and self._read(dict(left), streams)):
                break

    def _feed(self) -> None:
        try:
            if self._unfed:
                self._unfed = self._unfed[os.write(self._stdin, self._unfed[:_CHUNK_BYTES]) :]
        except BlockingIOError:
            return
        except BrokenPipeError:  # a program need not read its input
            self._unfed = memoryview(b"")
        if not self._unfed:
            self._poll.unregister(self._stdin)
            self._ours.remove(self._stdin)
            os.close(self._stdin)
