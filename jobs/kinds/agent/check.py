"""A handler's `check`: the command that decides whether an agent's DONE is true.

It runs what the agent wrote, outside the agent's own sandbox, so it gets one of its own.
"""

import time
from collections.abc import Callable

from lowtide.admission.usage import NOTHING_USED
from lowtide.jobs.git.command import GitError
from lowtide.jobs.kinds.agent import sandbox
from lowtide.jobs.kinds.agent.project_command import Ran, in_words, run_command
from lowtide.jobs.kinds.agent.turns import Turns
from lowtide.jobs.model.outcome import Happened, Mishap, not_started
from lowtide.jobs.model.secrets import Secrets
from lowtide.jobs.policy.handlers import AgentHandler
from lowtide.jobs.process.launch import Launch, cut_short
from lowtide.jobs.process.supervision import NotStarted
from lowtide.jobs.process.supervisors import Supervisors
from lowtide.jobs.running.job import RunningJob
from lowtide.jobs.running.watched import Watched


def why_check_cannot_run(handler: AgentHandler) -> str | None:
    if handler.check and not handler.check_unconfined and (why := sandbox.why_agents_are_exposed()):
        return (
            f"its `check` would run the agent's code unconfined, since {why}. "
            "To accept that, set `check_unconfined = true`"
        )
    return None


def until_checked(
    turns: Turns,
    task: bytes,
    handler: AgentHandler,
    supervisors: Supervisors,
    box: sandbox.Sandbox,
    launch: Launch,
    failure_to_install: Callable[[], Ran | None],
) -> Happened:
    """Give the agent turns until the check agrees with its DONE, or it has had all that it may."""
    job = launch.job
    job.ends_at = time.monotonic() + job.timeout_s
    happened, turn = turns.take(task), 1
    while job.outcome_so_far(happened).is_finished:
        try:
            check = failure_to_install() or run_check(
                handler, supervisors, box, job, launch.secrets
            )
        except (NotStarted, GitError, OSError) as error:
            happened.mishap = Mishap(f"its check could not start: {error}")
            break
        if check.has_passed:
            happened.details["check"] = "passed" + f" after {turn} turns" * (turn > 1)
            break
        if check.ending.is_terminated and turns.park_for_check(happened):
            break
        happened.details["check"] = "failed"
        # A test that hangs is as much a fault for the agent to mend as any.
        if not (check.ending.cause == "exited" or check.ending.is_idle):
            happened.mishap = _unfinished(check, job)
        elif turn > handler.check_turns or not happened.session:
            failure = f"{check.role} {check.failure_with_cause}"
            happened.mishap = Mishap(failure, traceback=check.output)
        else:
            happened, turn = _go_on(turns, check, happened), turn + 1
    return happened


def _unfinished(check: Ran, job: RunningJob) -> Mishap:
    stopped = cut_short(check.ending, job, check.command, "")
    assert stopped
    if stopped.state in ("canceled", "unknown"):
        return Mishap(stopped.error, stopped.state)
    return Mishap(f"its check did not finish: {stopped.error}")


def _go_on(turns: Turns, check: Ran, before: Happened) -> Happened:
    """Take another turn. If that cannot start, what the earlier ones did and said stands."""
    try:
        happened = turns.take(_as_prompt(check))
    except NotStarted as error:
        happened = not_started(str(error))
    if happened.usage != NOTHING_USED:
        return happened
    before.mishap = Mishap(f"{check.role} {check.failure}, and then: {happened.error}")
    return before


def _as_prompt(check: Ran) -> bytes:
    return (
        f"The task is not finished, since {check.role} {check.failure}. Mend the cause, and do "
        f"not weaken the check. Its output ended like this:\n\n{check.output or '(no output)'}"
    ).encode(errors="replace")


def run_check(
    handler: AgentHandler,
    supervisors: Supervisors,
    box: sandbox.Sandbox,
    job: Watched,
    secrets: Secrets,
) -> Ran:
    """Raises NotStarted or OSError if this host cannot start it."""
    job.log.note(f"checking with {in_words(handler.check)}")
    return run_command(
        handler.check,
        box.workspace.path,
        supervisors,
        job,
        box=None if handler.check_unconfined else box,
        variables=sandbox.proxy_variables() if handler.network else {},
        secrets=secrets,
    )
