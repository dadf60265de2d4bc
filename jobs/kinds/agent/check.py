"""A handler's `check`: the command that decides whether an agent's DONE is true.

It runs what the agent wrote, outside the agent's own sandbox, so it gets one of its own.
"""

import os
import shlex
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lowtide.admission.usage import NOTHING_USED
from lowtide.base.text import one_line
from lowtide.jobs.kinds.agent import sandbox
from lowtide.jobs.model.outcome import Happened, Setback, not_started
from lowtide.jobs.policy.handlers import AgentHandler
from lowtide.jobs.process.environment import minimal_environment
from lowtide.jobs.process.launch import Launch, cut_short
from lowtide.jobs.process.output import Stream
from lowtide.jobs.process.supervision import Ending, NotStarted, Process, Supervisors
from lowtide.jobs.process.workspace import Workspace, remove
from lowtide.jobs.running.job import RunningJob


@dataclass(frozen=True)
class CheckRun:
    command: str
    ending: Ending
    output: str  # its end, which is where test runners sum up
    last_line: str

    @property
    def has_passed(self) -> bool:
        return self.ending == Ending("exited", 0)

    @property
    def is_for_the_agent(self) -> bool:
        """Whether another turn could mend it. A test that hangs is as much a fault as any."""
        return self.ending.cause == "exited" or self.ending.is_idle

    @property
    def failure(self) -> str:
        how = "it hung" if self.ending.is_idle else self.ending.describe_exit()
        return f"`{self.command}` failed ({how})"

    def as_prompt(self) -> bytes:
        return (
            f"The task is not finished, since the check {self.failure}. Mend the cause, and do not "
            f"weaken the check. Its output ended like this:\n\n{self.output or '(no output)'}"
        ).encode(errors="replace")


def why_check_cannot_run(handler: AgentHandler) -> str | None:
    if handler.check and not handler.check_unconfined and (why := sandbox.why_agents_are_exposed()):
        return (
            f"its `check` would run the agent's code unconfined, since {why}. "
            "To accept that, set `check_unconfined = true`"
        )
    return None


def until_checked(
    take_turn: Callable[[bytes], Happened],
    task: bytes,
    handler: AgentHandler,
    supervisors: Supervisors,
    box: sandbox.Sandbox,
    launch: Launch,
) -> Happened:
    """Give the agent turns until the check agrees with its DONE, or it has had all that it may."""
    job = launch.job
    job.ends_at = time.monotonic() + job.timeout_s
    happened, turn = take_turn(task), 1
    while job.outcome_so_far(happened).is_finished:
        try:
            check = _run_check(handler, supervisors, box, launch)
        except (NotStarted, OSError) as error:
            happened.setback = Setback(f"its check could not start: {error}")
            break
        if check.has_passed:
            happened.details["check"] = "passed" + f" after {turn} turns" * (turn > 1)
            break
        if not check.is_for_the_agent:
            happened.setback = _unfinished(check, job)
        elif turn > handler.check_turns or not happened.session:
            failure = ": ".join(filter(None, [f"the check {check.failure}", check.last_line]))
            happened.setback = Setback(failure, traceback=check.output)
        else:
            happened, turn = _go_on(take_turn, check, happened), turn + 1
    return happened


def _unfinished(check: CheckRun, job: RunningJob) -> Setback:
    stopped = cut_short(check.ending, job, check.command, "")
    assert stopped
    if stopped.state in ("canceled", "unknown"):
        return Setback(stopped.error, stopped.state)
    return Setback(f"its check did not finish: {stopped.error}")


def _go_on(take_turn: Callable[[bytes], Happened], check: CheckRun, before: Happened) -> Happened:
    """Take another turn. If that cannot start, what the earlier ones did and said stands."""
    try:
        happened = take_turn(check.as_prompt())
    except NotStarted as error:
        happened = not_started(str(error))
    if happened.usage != NOTHING_USED:
        return happened
    before.setback = Setback(f"the check {check.failure}, and then: {happened.error}")
    return before


def _run_check(
    handler: AgentHandler, supervisors: Supervisors, box: sandbox.Sandbox, launch: Launch
) -> CheckRun:
    """Raises NotStarted or OSError if this host cannot start it."""
    job, workspace = launch.job, launch.workspace
    command = one_line(shlex.join(handler.check), 150)
    job.log.note(f"checking with {command}")
    output = Stream(job.log.write, launch.secrets)
    # `env` finds the program from within the workspace, and says so if there is none.
    argv = ["/usr/bin/env", "--", *handler.check]
    temporary = tempfile.mkdtemp(prefix="lowtide-check-")
    environment = {
        **minimal_environment(),
        "LOWTIDE_JOB_ID": job.id,
        "TMPDIR": temporary,
        "XDG_CACHE_HOME": os.path.join(temporary, "cache"),
    }
    if handler.network:
        environment |= sandbox.proxy_variables()
    try:
        if not handler.check_unconfined:
            programs = _outside_checkout(handler.check[0], workspace)
            argv = box.confine(argv, environment, programs=programs, writable=[temporary])
        with Process(supervisors, argv, environment, workspace.path) as process:
            ending = process.follow(job, output, output)
    finally:
        with suppress(OSError):
            remove(temporary)
    assert ending
    return CheckRun(command, ending, output.ending(), output.last_line())


def _outside_checkout(program: str, workspace: Workspace) -> list[str]:
    """One from the main checkout's virtual environment would test that, and not the worktree."""
    is_borrowed = any(map(Path(program).is_relative_to, workspace.read_only))
    return [program] if os.path.isabs(program) and not is_borrowed else []
