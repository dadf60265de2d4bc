"""Runs a handler's `publish` command, which may push a finished branch or open a pull request."""

from dataclasses import replace

from lowtide.base.text import one_line
from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.model.secrets import Secrets
from lowtide.jobs.policy.handlers import LocalHandler
from lowtide.jobs.process.environment import find_program, minimal_environment, read_variables
from lowtide.jobs.process.launch import cut_short
from lowtide.jobs.process.output import Stream
from lowtide.jobs.process.supervision import NotStarted, Process, Supervisors
from lowtide.jobs.running.job import Execution


def publish(
    handler: LocalHandler,
    directory: str,
    supervisors: Supervisors,
    execution: Execution,
    outcome: Outcome,
) -> Outcome:
    """It runs in the user's repository, so the hooks and scripts that it finds are the user's."""
    details, own = outcome.details, read_variables(handler.publish_env)
    program, *words = handler.publish
    argv = [find_program(program, directory) or program, *words]
    environment = {
        **minimal_environment(),
        **own,
        "LOWTIDE_JOB_ID": execution.job_id,
        "LOWTIDE_TITLE": execution.title,
        "LOWTIDE_BRANCH": details["branch"],
        "LOWTIDE_BASE": details["base"],
    }
    stdout, stderr = (Stream(execution.log.write, Secrets(own)) for _ in range(2))
    execution.log.note("publishing the branch")
    execution.ends_at = None  # The job may have used up its own time.
    summary = outcome.output.encode(errors="replace")
    try:
        with Process(supervisors, argv, environment, details["repo"], stdin=summary) as process:
            ending = process.follow(execution, stdout, stderr)
    except NotStarted as error:
        return _unpublished(outcome, str(error))
    assert ending
    if stopped := cut_short(ending, execution, argv[0], ""):
        return _unpublished(outcome, stopped.error or stopped.state)
    if ending.status:
        return _unpublished(outcome, f"{ending.describe_exit()} {stderr.last_line()}")
    return replace(outcome, details={**details, "published": stdout.last_line() or "yes"})


def _unpublished(outcome: Outcome, cause: str) -> Outcome:
    """Never run again by itself, since the work is done and paid for."""
    error = f"its work is on {outcome.details['branch']}, but `publish` failed: {one_line(cause)}"
    return replace(outcome, state="failed", error=error, needs_person=True)
