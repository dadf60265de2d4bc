"""Runs a Python function: in a thread where the worker and the job allow it, or else in a child."""

from functools import partial

from lowtide.jobs.kinds.batched import back_from_batch
from lowtide.jobs.kinds.host import Host
from lowtide.jobs.kinds.workplace import (
    in_workplace,
    lacks_variables,
    lacks_workplace,
    needed_variables,
    secrets_among,
    with_matches,
)
from lowtide.jobs.model.outcome import Happened
from lowtide.jobs.policy.handlers import FunctionHandler
from lowtide.jobs.running.job import RunningJob
from lowtide.jobs.running.steps import Steps


def lacks(handler: FunctionHandler, host: Host, is_metered: bool) -> str | None:
    if (lack := lacks_variables(handler.env)) or (host.threads and _fits_thread(handler)):
        return lack
    return lacks_workplace(handler, host)


def run(handler: FunctionHandler, host: Host, job: RunningJob) -> Happened | Steps[Happened]:
    if job.claim.is_poll and not job.handler.is_remote:  # whose polls are functions too
        return back_from_batch(job)
    variables = needed_variables(handler.env)
    if host.threads and _fits_thread(handler) and _can_be_limited_in_thread(handler, job):
        secrets = secrets_among(with_matches(variables, host, job), job)
        return host.threads.run(handler.function, job, secrets)
    in_child = partial(host.children.run, handler.function, most_jobs=handler.jobs_per_process)
    return in_workplace(handler, host, job, variables, in_child)


def _fits_thread(handler: FunctionHandler) -> bool:
    """Threads share one directory and one environment, and none can be stopped."""
    return not (
        handler.workspace or handler.jobs_per_process or handler.uses_git or handler.idle_timeout
    )


def _can_be_limited_in_thread(handler: FunctionHandler, job: RunningJob) -> bool:
    return handler.passes_api if job.is_metered else not job.is_capped
