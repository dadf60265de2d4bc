"""Runs Python functions in child processes, which are reused but can always be killed."""

import socket
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from lowtide.admission.usage import NOTHING_USED
from lowtide.jobs.in_job import supervisor
from lowtide.jobs.in_job.call import Answer
from lowtide.jobs.meter.job_meter import new_token
from lowtide.jobs.model.outcome import Happened
from lowtide.jobs.process.environment import job_variables
from lowtide.jobs.process.launch import Launch, cut_short, was_killed
from lowtide.jobs.process.output import Stream
from lowtide.jobs.process.supervision import HostFault, Process, describe_refusal
from lowtide.jobs.process.supervisors import Supervisors
from lowtide.jobs.running.answers import read_answer

IDLE_S = 300
MOST_JOBS = 5000
MOST_IDLE = 16  # beyond these, a new child takes the place of the one that has been idle longest
_START = """
import sys
sys.path[:] = sys.argv[1:]
from lowtide.jobs.in_job.child import serve
serve()
"""


class _Kind(NamedTuple):
    environment: frozenset[tuple[str, str]]
    tenant: str
    most_jobs: int


@dataclass(slots=True)
class _Child:
    process: Process
    link: socket.socket
    token: str = field(default_factory=new_token)  # its key at the meter
    is_ready: bool = False
    jobs: int = 0
    idle_since: float = 0.0

    def close(self, *, wait: bool = False) -> None:
        self.process.close(wait=wait)
        self.link.close()


class Children:
    """A child serves one environment and one tenant, so no secret or data passes between them."""

    def __init__(self, supervisors: Supervisors, directory: str) -> None:
        self._supervisors = supervisors
        self._directory = directory
        self._lock = threading.Lock()
        self._idle: dict[_Kind, list[_Child]] = {}

    def run(
        self,
        function: str,
        launch: Launch,
        most_jobs: int | None = None,
        first_args: Sequence[str] = (),
    ) -> Happened:
        job, secrets = launch.job, launch.secrets
        stdout, stderr = Stream(job.log.write, secrets), Stream(job.log.write, secrets)
        reports, workspace = None, launch.workspace
        environment = frozenset(launch.environment.items())
        kind = _Kind(environment, job.claim.job.lane.tenant, most_jobs or MOST_JOBS)
        child = self._take(kind)
        child.jobs += 1
        answer, reusable = None, False

        def listen() -> bool:
            nonlocal answer, reusable, reports
            match supervisor.receive(child.link):
                case ("answer", fields, reusable, is_set_aside):
                    answer, workspace.is_set_aside = Answer(*fields), is_set_aside
                case ("ready",):
                    child.is_ready = True
                case ("report", dict(entry), bool(awaits_answer)):
                    reports = reports or job.open_reports(secrets)
                    reports.add(entry)
                    if awaits_answer and not job.is_past_cap:
                        with suppress(ConnectionError):
                            supervisor.send(child.link, ())
                case _:
                    raise EOFError
            return answer is not None

        call = (function, [*first_args, *job.args], job.kwargs, job_variables(job, child.token))
        request = (*call, workspace.path, workspace.is_fresh, job.is_under_cap)
        try:
            with job.meter.lent_to(child.token) if job.meter and job.is_metered else nullcontext():
                with suppress(ConnectionError):  # following it tells why it died
                    supervisor.send(child.link, request)
                ending = child.process.follow(job, stdout, stderr, listen)
        finally:
            if reusable and not child.process.stopped and child.jobs < kind.most_jobs:
                child.idle_since = time.monotonic()
                with self._lock:
                    self._idle.setdefault(kind, []).append(child)
            else:
                child.close(wait=True)

        printed = stdout.excerpt()
        if answer and not ending:
            return read_answer(answer, printed, job.log, secrets)
        assert ending
        happened = cut_short(ending, job, sys.executable, printed or stderr.excerpt())
        if not child.is_ready and ending.cause in ("exited", "refused"):
            cause = f"({ending.describe_exit()}) {stderr.last_line()}"
            raise HostFault(happened.error if happened else f"Python does not start here {cause}")
        if happened is None:
            error = f"the function's process died ({ending.describe_exit()}) {stderr.last_line()}"
            happened = Happened(
                "failed", output=printed, error=error.strip(), traceback=stderr.ending()
            )
            happened.is_interrupted = was_killed(ending)
        elif not child.is_ready and ending.cause in ("canceled", "timeout"):
            happened.usage = NOTHING_USED  # Python itself was still starting.
        return happened

    def retire(self, idle_s: float = IDLE_S) -> None:
        latest = time.monotonic() - idle_s
        with self._lock:
            for children in self._idle.values():
                while children and children[0].idle_since <= latest:
                    children.pop(0).close()
            self._idle = {kind: children for kind, children in self._idle.items() if children}

    def _take(self, kind: _Kind) -> _Child:
        with self._lock:
            idle = self._idle.get(kind, [])
            while idle:
                child = idle.pop()
                if child.process.is_quiet():
                    return child
                child.close()  # it died, or a thread of its module is still at work
            if sum(map(len, self._idle.values())) >= MOST_IDLE:
                longest = min(
                    filter(None, self._idle.values()), key=lambda idle: idle[0].idle_since
                )
                longest.pop(0).close()
        try:
            ours, theirs = socket.socketpair()
        except OSError as error:
            raise HostFault(describe_refusal(sys.executable, error.errno)) from error
        with theirs:
            argv = [sys.executable, "-P", "-X", "utf8", "-c", _START, *filter(None, sys.path)]
            try:
                process = Process(
                    self._supervisors,
                    argv,
                    dict(kind.environment),
                    self._directory,
                    link=theirs,
                    answers_on=ours,
                )
            except BaseException:
                ours.close()
                raise
        return _Child(process, ours)
