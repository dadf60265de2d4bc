"""Runs an agent on a job's text."""

import os
import sys
from contextlib import closing
from functools import partial

from lowtide.base.errors import LowtideError
from lowtide.jobs.git.on_branch import commit_subject
from lowtide.jobs.kinds.agent import sandbox
from lowtide.jobs.kinds.agent.check import until_checked, why_check_cannot_run
from lowtide.jobs.kinds.agent.handover import is_handed_over, tell_of_earlier_work
from lowtide.jobs.kinds.agent.sub_agents import tell_results
from lowtide.jobs.kinds.agent.turns import AGENTS, Turns
from lowtide.jobs.kinds.agent.verdict import GO_ON, MAY_ADD_DEPENDENCIES, about_worktree
from lowtide.jobs.kinds.host import Host
from lowtide.jobs.kinds.project import Project
from lowtide.jobs.kinds.workplace import (
    in_workplace,
    lacks_variables,
    lacks_workplace,
    needed_variables,
)
from lowtide.jobs.model.outcome import Happened, host_fault, not_started
from lowtide.jobs.policy.handlers import AgentHandler
from lowtide.jobs.process.environment import read_variables
from lowtide.jobs.process.launch import Launch, job_input
from lowtide.jobs.process.lifeline import Lifeline
from lowtide.jobs.process.supervision import NotStarted
from lowtide.jobs.running.job import RunningJob
from lowtide.jobs.running.sessions import SessionKeeper


def lacks(handler: AgentHandler, host: Host, is_metered: bool) -> str | None:
    lack = lacks_variables(_needed(handler, is_metered)) or _lacks_programs(handler, host)
    return lack or lacks_workplace(handler, host)


def run(handler: AgentHandler, host: Host, job: RunningJob) -> Happened:
    if job.claim.job.stage and job.session:
        try:
            job.args, job.kwargs = [tell_results(job.requests.children())], {}
        except LowtideError as error:
            return host_fault(f"its children's results cannot be read: {error}")
    if not (job.is_metered or handler.program):
        key_variable = AGENTS[handler.agent].key_variable or ""
        if owner := job.claim.policy.key_variables.get(key_variable):
            problem = f"no job gets the key of metered {owner}; give this job that provider"
            return not_started(problem, needs_person=True)
    if lack := _lacks_programs(handler, host):
        raise NotStarted(lack)
    variables = needed_variables(_needed(handler, job.is_metered))
    variables |= read_variables(AGENTS[handler.agent].variables)
    # The meter tells a metered agent of these at its next call.
    asks_why_park = bool(set(handler.park) - {"hold"}) and not job.is_metered
    try:
        keeper = job.keep_sessions(asks_why_park=asks_why_park)
    except RuntimeError:
        return host_fault("this host has no room for another thread")
    is_in_sandbox = not (sandbox.why_agents_are_exposed() or handler.check_unconfined)
    with closing(keeper), Lifeline(host.home, job.claim, is_in_sandbox=is_in_sandbox) as lifeline:
        work = partial(_work, handler, host, keeper, lifeline)
        return in_workplace(handler, host, job, variables, work, lifeline)


def _needed(handler: AgentHandler, is_metered: bool) -> tuple[str, ...]:
    key_variable = AGENTS[handler.agent].key_variable
    # A program of the user's own may be a wrapper that fetches the key.
    if key_variable and not (handler.program or handler.env or is_metered):
        return (key_variable,)
    return handler.env


def _lacks_programs(handler: AgentHandler, host: Host) -> str | None:
    if handler.shut_off and (reason := sandbox.why_agents_are_exposed()):
        return (
            f"its agent cannot be confined, since {reason}. To let it read your files and use the "
            "network, set `shut_off = false`"
        )
    if reason := why_check_cannot_run(handler):
        return reason
    is_on_path = handler.check and os.sep not in handler.check[0]  # A path is from the workspace.
    lack = host.lacks_program(handler.check[0]) if is_on_path else None
    lack = lack or host.lacks_program(handler.program or handler.agent)
    # Without it, Claude Code's own sandbox does not start. A program of the user's may bring one.
    needs_socat = handler.agent == "claude" and sys.platform == "linux" and not handler.program
    return lack or (host.lacks_program("socat") if needs_socat else None)


def _work(
    handler: AgentHandler, host: Host, keeper: SessionKeeper, lifeline: Lifeline, launch: Launch
) -> Happened:
    job, session, checkout = launch.job, launch.job.session, launch.workspace.checkout
    earlier_work = b""
    if session and is_handed_over(job, handler.agent):
        try:
            earlier_work = tell_of_earlier_work(job)
        except LowtideError as error:
            return host_fault(f"its log cannot be read: {error}")
        job.log.note(f"it takes over from handler {session.handler}")
        session = job.session = None  # It has led to the folder, and is of no further use.
    if session and session.agent != handler.agent:
        problem = f"its session is {session.agent}'s, and its handler now runs {handler.agent}"
        return not_started(problem, needs_person=True)
    # A reply has something new to say, however the job before it ended.
    task = GO_ON if session and session.stopped_in == job.id else job_input(job)
    if not task.strip():
        return not_started("the agent was given no text to work on", needs_person=True)
    task += earlier_work
    # `setup` has the network, so running it on what the agent wrote would give the agent that too.
    may_install = bool(handler.network and handler.setup and handler.check)
    if checkout:
        task += about_worktree(checkout)
        task += MAY_ADD_DEPENDENCIES if may_install else b""
    box = sandbox.Sandbox(
        launch.workspace, host.private_paths, handler.visible, handler.network, lifeline
    )
    turns = Turns(handler, host, keeper, launch, box, lifeline)
    try:
        if not handler.check:
            return turns.take(task)
        project = Project(handler, host, job, job.claim.policy, lifeline)
        install = partial(
            project.failure_to_install, checkout if may_install else None, commit_subject(job)
        )
        return until_checked(turns, task, handler, host.supervisors, box, launch, install)
    finally:
        lifeline.cut()  # `publish` runs in no sandbox, and may not run twice unasked.
