"""Runs Python functions in child processes, which are reused but can always be killed."""

import json
import socket
import sys
import threading
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace

from lowtide.admission.usage import NOTHING_USED
from lowtide.base.text import one_line
from lowtide.jobs.in_job import supervisor
from lowtide.jobs.in_job.call import Answer
from lowtide.jobs.meter.bill import new_token
from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.model.secrets import Secrets
from lowtide.jobs.process.environment import job_variables
from lowtide.jobs.process.launch import Launch, cut_short
from lowtide.jobs.process.output import EXCERPT_BYTES, Stream
from lowtide.jobs.process.supervision import HostFault, Process, Supervisors, describe_refusal
from lowtide.jobs.running.job import Execution
from lowtide.jobs.running.reports import Reports

IDLE_S = 300
MOST_JOBS = 5000
_ERROR_LENGTH = 500
_START = """
import sys
sys.path[:] = sys.argv[1:]
from lowtide.jobs.in_job.child import serve
serve()
"""

_Environment = frozenset[tuple[str, str]]
_Kind = tuple[_Environment, int]  # with the most jobs that such a child runs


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
    """A child serves only jobs with its own environment, so no secret passes between handlers."""

    def __init__(self, supervisors: Supervisors, directory: str) -> None:
        self._supervisors = supervisors
        self._directory = directory
        self._lock = threading.Lock()
        self._idle: dict[_Kind, list[_Child]] = {}

    def run(self, function: str, launch: Launch, most_jobs: int | None = None) -> Outcome:
        execution, secrets, bill = launch.execution, launch.secrets, launch.execution.bill
        stdout, stderr = Stream(execution.log.write, secrets), Stream(execution.log.write, secrets)
        reports, workspace = Reports(execution, secrets), launch.workspace
        kind = (frozenset(launch.environment.items()), most_jobs or MOST_JOBS)
        child = self._take(kind)
        child.jobs += 1
        answer, reusable = None, False

        def listen() -> bool:
            nonlocal answer, reusable
            match supervisor.receive(child.link):
                case ("answer", fields, reusable, is_set_aside):
                    answer, workspace.is_set_aside = Answer(*fields), is_set_aside
                case ("ready",):
                    child.is_ready = True
                case ("report", dict(entry), bool(awaits_answer)):
                    reports.add(entry)
                    if awaits_answer and not (bill and bill.is_over_max_cost):
                        with suppress(ConnectionError):
                            supervisor.send(child.link, ())
                case _:
                    raise EOFError
            return answer is not None

        call = (function, execution.args, execution.kwargs, job_variables(execution, child.token))
        request = (*call, workspace.path, workspace.is_fresh, execution.is_capped)
        try:
            with bill.lent_to(child.token) if bill and bill.api else nullcontext():
                with suppress(ConnectionError):  # following it tells why it died
                    supervisor.send(child.link, request)
                ending = child.process.follow(execution, stdout, stderr, (child.link, listen))
        finally:
            if reusable and not child.process.stopped and child.jobs < kind[1]:
                child.idle_since = time.monotonic()
                with self._lock:
                    self._idle.setdefault(kind, []).append(child)
            else:
                child.close(wait=True)

        printed = stdout.excerpt()
        if answer and not ending:
            return reports.apply_to(conclude(answer, printed, execution, secrets))
        assert ending
        outcome = cut_short(ending, execution, sys.executable, printed or stderr.excerpt())
        if not child.is_ready and ending.cause in ("exited", "refused"):
            cause = f"({ending.describe_exit()}) {stderr.last_line()}"
            raise HostFault(outcome.error if outcome else f"Python does not start here {cause}")
        if outcome is None:
            error = f"the function's process died ({ending.describe_exit()}) {stderr.last_line()}"
            outcome = Outcome(
                "failed", output=printed, error=error.strip(), traceback=stderr.ending()
            )
        elif not child.is_ready and ending.cause in ("canceled", "timeout"):
            outcome = replace(outcome, usage=NOTHING_USED)  # Python itself was still starting.
        return reports.apply_to(outcome)

    def retire(self, idle_s: float = IDLE_S) -> None:
        latest = time.monotonic() - idle_s
        with self._lock:
            for children in self._idle.values():
                while children and children[0].idle_since <= latest:
                    children.pop(0).close()

    def _take(self, kind: _Kind) -> _Child:
        with self._lock:
            idle = self._idle.get(kind, [])
            while idle:
                child = idle.pop()
                if child.process.is_quiet():
                    return child
                child.close()  # it died, or a thread of its last job is still at work
        try:
            ours, theirs = socket.socketpair()
        except OSError as error:
            raise HostFault(describe_refusal(sys.executable, error.errno)) from error
        with theirs:
            argv = [sys.executable, "-P", "-X", "utf8", "-c", _START, *filter(None, sys.path)]
            try:
                process = Process(
                    self._supervisors, argv, dict(kind[0]), self._directory, link=theirs
                )
            except BaseException:
                ours.close()
                raise
        return _Child(process, ours)


def conclude(answer: Answer, printed: str, execution: Execution, secrets: Secrets) -> Outcome:
    """The outcome of a function that returned or raised."""
    if answer.result_json is not None:
        result_json = secrets.mask_json(answer.result_json)
        return Outcome("succeeded", result_json, printed or _as_text(result_json))
    if answer.unstored:
        execution.log.note_returned(secrets.mask(answer.unstored))
    traceback = secrets.mask(answer.traceback).encode(errors="replace")
    execution.log.write(traceback)
    outcome = Outcome(
        "failed",
        output=printed,
        error=one_line(secrets.mask(answer.error), _ERROR_LENGTH),
        traceback=traceback.decode(),
        needs_person=answer.returned or answer.is_refused,
    )
    if answer.is_refused:
        return replace(outcome, usage=NOTHING_USED)
    return outcome if answer.started else replace(outcome, usage=NOTHING_USED, is_unimportable=True)


def _as_text(result_json: str) -> str:
    if result_json == "null":
        return ""
    text: str = json.loads(result_json) if result_json.startswith('"') else result_json
    return text[:EXCERPT_BYTES]
