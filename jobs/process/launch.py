"""What every kind of handler that starts a process is given, and the endings that they share."""

import errno
import json
import signal
from typing import NamedTuple

from lowtide.base.units import format_duration, parse_duration
from lowtide.jobs.model.outcome import Happened, host_fault, not_started
from lowtide.jobs.model.secrets import Secrets
from lowtide.jobs.process.supervision import SHORTAGES, Ending, describe_refusal
from lowtide.jobs.process.workspace import Workspace
from lowtide.jobs.running.job import RunningJob


class Launch(NamedTuple):
    job: RunningJob
    environment: dict[str, str]  # the minimal one, and what the handler lists
    secrets: Secrets
    workspace: Workspace


def job_input(job: RunningJob) -> bytes:
    """The job's text, or else its arguments as JSON."""
    match job.args, job.kwargs:
        case [], kwargs:
            text = json.dumps(kwargs, ensure_ascii=False) if kwargs else ""
        case [str(text)], kwargs if not kwargs:
            pass
        case args, kwargs:
            text = json.dumps(
                {"args": args, "kwargs": kwargs} if kwargs else args, ensure_ascii=False
            )
    return text.encode(errors="replace")


def text_as_result(text: str) -> str:
    """Half a surrogate pair, which a model may send, keeps its JSON escape."""
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()


def describe_timeout(job: RunningJob) -> str:
    return f"timed out after {format_duration(parse_duration(job.timeout_s))}"


def timed_out(job: RunningJob, output: str = "") -> Happened:
    return Happened("failed", output=output, error=describe_timeout(job), is_interrupted=True)


def was_killed(ending: Ending) -> bool:
    """From outside, as by a host that is out of memory."""
    return ending.status == -signal.SIGKILL


def cut_short(ending: Ending, job: RunningJob, program: str, output: str) -> Happened | None:
    """What happened to a process that did not get to end by itself."""
    match ending.cause:
        case "exited":
            return None
        case "canceled":
            return Happened("canceled", output=output)
        case "timeout" if ending.is_idle:
            silence = format_duration(parse_duration(job.idle_timeout_s or 0))
            error = f"stopped after {silence} without a sign of life (idle_timeout)"
            return Happened("failed", output=output, error=error, is_interrupted=True)
        case "timeout":
            return timed_out(job, output)
        case "lost":
            error = "the process that supervised the job was killed, or could not stop it"
            return Happened("unknown", output=output, error=error)
        case "refused" if ending.status in SHORTAGES:
            return host_fault(describe_refusal(program, ending.status))
        case "refused":
            error = describe_refusal(program, ending.status)
            if ending.status in (errno.ENOEXEC, errno.ENOENT):
                error += ". A script needs a first line like #!/bin/sh, with Unix line endings."
            return not_started(error)
