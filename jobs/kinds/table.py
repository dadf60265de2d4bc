"""The kinds of handler that run jobs. A pool only hands its jobs to one of these."""

from lowtide.jobs.kinds import command, function, llm, remote
from lowtide.jobs.kinds.agent import run as agent
from lowtide.jobs.kinds.host import Host
from lowtide.jobs.kinds.kind import Kind, attempt
from lowtide.jobs.model.outcome import Happened
from lowtide.jobs.policy.handlers import Handler
from lowtide.jobs.running.job import RunningJob
from lowtide.jobs.running.steps import Steps

KINDS: dict[str, Kind] = {
    "command": command,
    "function": function,
    "agent": agent,
    "llm": llm,
    "remote": remote,
}


def lacks(handler: Handler, host: Host, is_metered: bool = False) -> str | None:
    """Why this host cannot run the handler's jobs at present."""
    kind = KINDS.get(handler.kind)
    return kind.lacks(handler, host, is_metered) if kind else None


def run(handler: Handler, host: Host, job: RunningJob) -> Steps[Happened]:
    """Never raises. The handler must not be a pool."""
    return attempt(KINDS[handler.kind], handler, host, job)
