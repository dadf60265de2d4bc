"""Runs an agent on a job's text, and judges the run by what the agent said."""

import errno
import logging
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from lowtide.base.text import first_bytes, one_line
from lowtide.jobs.kinds.agent import sandbox, tools
from lowtide.jobs.kinds.agent.agent import Agent, Setup
from lowtide.jobs.kinds.agent.check import until_checked
from lowtide.jobs.kinds.agent.claude import Claude
from lowtide.jobs.kinds.agent.codex import Codex
from lowtide.jobs.kinds.agent.dsh import Dsh
from lowtide.jobs.kinds.agent.events import Events
from lowtide.jobs.kinds.agent.parking import GO_ON, park, wait_for_children
from lowtide.jobs.kinds.agent.verdict import (
    CHECKED,
    EARLIER_WORK,
    ON_A_BRANCH,
    WORKTREE_REMADE,
    instructions,
    read_verdict,
)
from lowtide.jobs.kinds.agent.watch import Watch
from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.model.secrets import Secrets
from lowtide.jobs.model.session import Session
from lowtide.jobs.policy.handlers import AgentHandler, AgentName
from lowtide.jobs.process.environment import job_variables
from lowtide.jobs.process.launch import Launch, cut_short, job_input, not_started, text_as_result
from lowtide.jobs.process.output import EXCERPT_BYTES, Stream
from lowtide.jobs.process.supervision import SHORTAGES, Ending, HostFault, Process, Supervisors
from lowtide.jobs.process.workspace import remove
from lowtide.jobs.running.job import Execution
from lowtide.jobs.running.reports import Reports

AGENTS: dict[AgentName, type[Agent]] = {"dsh": Dsh, "claude": Claude, "codex": Codex}
_ERROR_LENGTH = 500
_SESSION_ID = re.compile(r"\w[\w.-]{0,79}", re.ASCII)  # It goes on a command line.

logger = logging.getLogger(__name__)


def run_agent(
    handler: AgentHandler,
    program: str,
    supervisors: Supervisors,
    hidden: Sequence[Path],
    launch: Launch,
) -> Outcome:
    session = launch.execution.session
    if session and session.agent != handler.agent:
        problem = f"its session is {session.agent}'s, and its handler now runs {handler.agent}"
        return not_started(problem, needs_person=True)
    # A reply has something new to say, however the job before it ended.
    is_midway = session and session.stopped_in == launch.execution.job_id
    task = GO_ON if is_midway else job_input(launch.execution)
    if not task.strip():
        return not_started("the agent was given no text to work on", needs_person=True)
    if launch.execution.is_worktree_remade:
        task += WORKTREE_REMADE
    if launch.execution.has_earlier_work:
        task += EARLIER_WORK
    turns = Turns(handler, program, supervisors, hidden, launch)
    if handler.check:
        return until_checked(turns.take, task, handler, supervisors, hidden, launch)
    return turns.take(task)


class Turns:
    """An execution's runs of its agent. Each goes on in the session of the one before."""

    def __init__(
        self,
        handler: AgentHandler,
        program: str,
        supervisors: Supervisors,
        hidden: Sequence[Path],
        launch: Launch,
    ) -> None:
        self._handler, self._program, self._launch = handler, program, launch
        self._supervisors, self._hidden = supervisors, hidden
        self._reports = Reports(launch.execution, launch.secrets)
        self._session = launch.execution.session

    def take(self, task: bytes) -> Outcome:
        """The outcome's usage is that of all the turns so far."""
        handler, execution = self._handler, self._launch.execution
        scratch = self._launch.workspace.scratch
        self._reports.start_turn()
        agent = AGENTS[handler.agent](self._reports, self._session)
        setup = _setup(agent, handler, self._launch)
        if execution.is_metered and not setup.meter_url:
            problem = (
                f"{handler.agent} speaks only the {agent.sdk} format, and the `api` of provider "
                f"{execution.provider} has no `{agent.sdk}` address; add one, or use another agent"
            )
            return not_started(problem, needs_person=True)
        try:
            outcome = self._run(agent, setup, task)
        finally:
            if not agent.keeps_session_in(scratch):
                with suppress(OSError):
                    remove(scratch)
        if not (session := self._session_of(agent)):
            return outcome
        outcome = park(outcome, agent, self._launch, handler.park)
        if not (agent.resumes or agent.completed or agent.reports.spent):
            return outcome  # The session does not even hold the task, perhaps.
        self._session, details = session, {**outcome.details, "session": session.id}
        if agent.completed and execution.has_new_children():
            outcome = wait_for_children(outcome)
        return replace(outcome, details=details, session=session)

    def _session_of(self, agent: Agent) -> Session | None:
        if not _SESSION_ID.fullmatch(session_id := agent.session or agent.resumes or ""):
            return None
        workspace, job_id = self._launch.workspace, self._launch.execution.job_id
        has_begun = agent.reports.spent or (self._session and self._session.stopped_in == job_id)
        return Session(
            self._handler.agent,
            session_id,
            workspace.path,
            workspace.scratch,
            agent.tokens.totals,
            stopped_in=job_id if has_begun and not agent.completed else "",
        )

    def _announce(self, agent: Agent) -> None:
        """So that a person can go on in the session even if this worker is lost."""
        if session := self._session_of(agent):
            totals = replace(session.totals, cost=None)
            self._launch.execution.on_session(replace(session, totals=totals, has_files=False))

    def _instructions(self) -> str:
        notes = [ON_A_BRANCH] if self._launch.workspace.read_only else []
        if check := self._handler.check:
            notes.append(CHECKED.format(command=shlex.join(check)))
        return instructions(notes)

    def _run(self, agent: Agent, setup: Setup, task: bytes) -> Outcome:
        launch, program = self._launch, self._program
        execution, secrets, workspace = launch.execution, launch.secrets, launch.workspace
        environment = _environment(agent, setup, launch)
        events = Events(agent, Stream(execution.log.write, secrets))
        stdout, stderr = Stream(events.write, Secrets({})), Stream(execution.log.write, secrets)
        watch = Watch(agent, execution, environment, self._handler, partial(self._announce, agent))
        if agent.resumes:
            agent.recall(environment)
        try:
            os.makedirs(workspace.scratch, 0o700, exist_ok=True)
            argv = [program, *agent.arguments(setup)]
        except OSError as error:
            problem = f"cannot write to {workspace.scratch}: {error.strerror}"
            if not self._reports.spent and error.errno in (errno.EROFS, *SHORTAGES):
                raise HostFault(problem) from error
            return not_started(problem)
        if _can_hide():
            argv = sandbox.shut_off(
                argv,
                self._hidden,
                workspace=workspace.path,
                scratch=workspace.scratch,
                read_only=workspace.read_only,
            )
        before, prompt = _mtimes(workspace.path), agent.prompt(task) + self._instructions().encode()
        with Process(self._supervisors, argv, environment, workspace.path, stdin=prompt) as process:
            ending = process.follow(
                execution, stdout, stderr, meanwhile=partial(watch.look, process.stop)
            )
        assert ending
        watch.look_last()
        events.close()
        ending = watch.explain(ending)
        # Codex has no event for a command that its sandbox stopped halfway.
        agent.reports.worked |= _mtimes(workspace.path) != before
        complaint = stderr.last_line()
        outcome = judge(agent, ending, execution, secrets, program=program, complaint=complaint)
        if ending.cause == "exited":
            return replace(outcome, has_worked=agent.completed or agent.reports.spent)
        return outcome


def judge(
    agent: Agent,
    ending: Ending,
    execution: Execution,
    secrets: Secrets,
    *,
    program: str,
    complaint: str = "",
) -> Outcome:
    """Success takes a turn that ended normally and a DONE. The exit status can only veto it."""
    verdict, reports = read_verdict(secrets.mask(agent.answer)), agent.reports
    report = verdict.report.encode(errors="replace")
    output = first_bytes(verdict.report, EXCERPT_BYTES)

    def failed(error: str, *, needs_person: bool = True) -> Outcome:
        error = one_line(secrets.mask(error), _ERROR_LENGTH)
        return Outcome("failed", output=output, error=error, needs_person=needs_person)

    if outcome := cut_short(ending, execution, program, output):
        reports.hold = None
        return reports.apply_to(replace(outcome, needs_person=ending.cause == "timeout"))
    if not agent.completed and agent.error:
        safe_to_repeat = execution.idempotent or not reports.spent
        return reports.apply_to(failed(agent.error, needs_person=not safe_to_repeat))
    if not agent.completed or (ending.status and not agent.failed_later):
        error = f"the agent did not finish its turn ({ending.describe_exit()}) {complaint}"
        return reports.apply_to(failed(error))

    reports.hold = None
    reports.add({"follow_ups": verdict.follow_ups})
    if verdict.blocked:
        asks = failed(f"blocked: {verdict.blocked}")
        question = first_bytes(verdict.blocked, EXCERPT_BYTES)
        return reports.apply_to(replace(asks, details={"question": question}))
    if not verdict.done:
        return reports.apply_to(
            failed("the agent gave no verdict (DONE or BLOCKED); check its work")
        )
    return reports.apply_to(Outcome("succeeded", text_as_result(report, len(report)), output))


def _setup(agent: Agent, handler: AgentHandler, launch: Launch) -> Setup:
    setup, bill = Setup(launch.workspace.scratch, handler.args), launch.execution.bill
    if bill and (handler.spawns or launch.execution.is_child):
        setup = replace(setup, tools=tools.command(handler.spawns), link=bill.link)
    if bill and bill.api:
        return replace(setup, meter_url=bill.addresses.get(agent.sdk))
    return replace(setup, allowance=bill.allowance) if bill else setup


def _environment(agent: Agent, setup: Setup, launch: Launch) -> dict[str, str]:
    execution = launch.execution
    environment = {**agent.environment(setup), **launch.environment, **job_variables(execution)}
    if setup.meter_url and execution.bill:
        return agent.through_meter(environment, setup.meter_url, execution.bill.token)
    return environment


@cache
def _can_hide() -> bool:
    if reason := sandbox.why_agents_are_exposed():
        logger.warning("Agents on this host can reach lowtide's state: %s.", reason)
    return reason is None


def _mtimes(folder: str) -> dict[str, int]:
    with suppress(OSError), os.scandir(folder) as entries:
        return {entry.name: entry.stat(follow_symlinks=False).st_mtime_ns for entry in entries}
    return {}
