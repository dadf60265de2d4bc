"""Runs an agent's program, and judges the run by what the agent said."""

import errno
import os
import re
import shlex
from contextlib import suppress
from dataclasses import replace
from functools import partial

from lowtide.base.text import first_bytes, one_line
from lowtide.jobs.kinds.agent import tools
from lowtide.jobs.kinds.agent.agent import Agent, Setup
from lowtide.jobs.kinds.agent.claude import Claude
from lowtide.jobs.kinds.agent.codex import Codex
from lowtide.jobs.kinds.agent.confined import start_agent
from lowtide.jobs.kinds.agent.dsh import Dsh
from lowtide.jobs.kinds.agent.events import Events
from lowtide.jobs.kinds.agent.sandbox import Sandbox
from lowtide.jobs.kinds.agent.transcripts import note_session
from lowtide.jobs.kinds.agent.verdict import (
    CHECKED,
    ON_A_BRANCH,
    instructions,
    read_verdict,
)
from lowtide.jobs.kinds.agent.watch import Watch
from lowtide.jobs.kinds.host import Host
from lowtide.jobs.model.outcome import EXCERPT_BYTES, Happened, Turn, host_fault, not_started
from lowtide.jobs.model.secrets import Secrets
from lowtide.jobs.model.session import Session
from lowtide.jobs.policy.handlers import AgentHandler, AgentName
from lowtide.jobs.process.environment import job_variables
from lowtide.jobs.process.launch import Launch, cut_short, text_as_result
from lowtide.jobs.process.lifeline import Lifeline
from lowtide.jobs.process.output import Stream
from lowtide.jobs.process.supervision import SHORTAGES, Ending, HostFault
from lowtide.jobs.process.workspace import remove
from lowtide.jobs.running.job import RunningJob
from lowtide.jobs.running.sessions import SessionKeeper

AGENTS: dict[AgentName, type[Agent]] = {"dsh": Dsh, "claude": Claude, "codex": Codex}
_ERROR_LENGTH = 500
_TERMINATED = "it was sent SIGTERM, as when the machine shuts down"
_MOST_TERMINATIONS = 4  # An agent may be what sends the signal.
_SESSION_ID = re.compile(r"\w[\w.-]{0,79}", re.ASCII)  # It goes on a command line.


class Turns:
    """An execution's runs of its agent. Each goes on in the session of the one before."""

    def __init__(
        self,
        handler: AgentHandler,
        host: Host,
        keeper: SessionKeeper,
        launch: Launch,
        box: Sandbox,
        lifeline: Lifeline,
    ) -> None:
        self._handler, self._host, self._keeper, self._launch = handler, host, keeper, launch
        self._box, self._lifeline = box, lifeline
        self._program = host.program(handler.program or handler.agent)
        self._reports = launch.job.open_reports(launch.secrets)
        self._session = session = launch.job.session
        goes_on = session and session.stopped_in == launch.job.id
        self._times_terminated = session.times_terminated if session and goes_on else 0

    def take(self, task: bytes) -> Happened:
        handler, job = self._handler, self._launch.job
        scratch = self._launch.workspace.scratch
        job.start_turn()
        agent = AGENTS[handler.agent](self._reports, self._session)
        setup = _setup(agent, handler, self._launch)
        if job.is_metered and not setup.meter_url:
            provider = job.claim.job.lane.provider
            problem = (
                f"{handler.agent} speaks only the {agent.sdk} format, and the `api` of provider "
                f"{provider} has no `{agent.sdk}` address; add one, or use another agent"
            )
            return not_started(problem, needs_person=True)
        try:
            happened = self._run(agent, setup, task)
        finally:
            note_session(scratch, agent.session or "")
            if not agent.keeps_session_in(scratch):
                with suppress(OSError):
                    remove(scratch)
        session = self._session_of(agent)
        if agent.stopped_for == _TERMINATED and not (agent.reports.spent or happened.has_worked):
            return host_fault(_TERMINATED)
        if agent.reports.spent:
            self._note_work(session)
        if not session:
            return happened
        is_midway, mask = bool(agent.resumes or agent.reports.spent), self._launch.secrets.mask
        has_new_children = agent.completed and job.requests.has_new_children()
        happened.turn = Turn(
            handler.park, mask(agent.stopped_for), mask(agent.error), is_midway, has_new_children
        )
        if is_midway or agent.completed:  # Otherwise the session may not even hold the task.
            self._session = happened.session = session
            happened.details["session"] = session.id
        return happened

    def _session_of(self, agent: Agent) -> Session | None:
        if not _SESSION_ID.fullmatch(session_id := agent.session or agent.resumes or ""):
            return None
        workspace, job = self._launch.workspace, self._launch.job
        has_begun = agent.reports.spent or (self._session and self._session.stopped_in == job.id)
        return Session(
            self._handler.agent,
            session_id,
            workspace.path,
            workspace.scratch,
            agent.tokens.totals,
            host=job.shared.host_name,
            handler=job.claim.job.handler or "",
            stopped_in=job.id if has_begun and not agent.completed else "",
            times_terminated=self._times_terminated,
        )

    def _may_go_on_after_sigterm(self) -> bool:
        self._times_terminated += 1
        return self._times_terminated <= _MOST_TERMINATIONS

    def park_for_check(self, happened: Happened) -> bool:
        """The check of this finished turn was sent SIGTERM. False if the job cannot go on."""
        if not (happened.session and happened.turn and self._may_go_on_after_sigterm()):
            return False
        happened.state, happened.result_json = "failed", None
        happened.session = replace(
            happened.session,
            stopped_in=self._launch.job.id,
            times_terminated=self._times_terminated,
        )
        happened.turn = happened.turn._replace(stopped_for=_TERMINATED, is_midway=True)
        return True

    def _announce(self, agent: Agent) -> None:
        """So that the session can go on even if this worker is lost."""
        note_session(self._launch.workspace.scratch, agent.session or "")
        if session := self._session_of(agent):
            session = replace(session, totals=replace(session.totals, cost=None), has_files=False)
            self._keeper.keep(session)
        self._note_work(session)

    def _note_work(self, session: Session | None) -> None:
        """If this worker is lost, work that no session remembers would be paid for again."""
        if session:
            self._lifeline.keep(replace(session, stopped_in=self._launch.job.id))
        else:
            self._lifeline.cut()

    def _instructions(self) -> str:
        notes = [ON_A_BRANCH] if self._launch.workspace.read_only else []
        if check := self._handler.check:
            notes.append(CHECKED.format(command=shlex.join(check)))
        return instructions(notes)

    def _run(self, agent: Agent, setup: Setup, task: bytes) -> Happened:
        launch, program = self._launch, self._program
        job, secrets, workspace = launch.job, launch.secrets, launch.workspace
        environment = _environment(agent, setup, launch)
        events = Events(agent, Stream(job.log.write, secrets))
        stdout, stderr = Stream(events.write, Secrets({})), Stream(job.log.write, secrets)
        watch = Watch(
            agent, job, environment, self._handler, self._keeper, partial(self._announce, agent)
        )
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
        before, prompt = _mtimes(workspace.path), agent.prompt(task) + self._instructions().encode()
        handler, supervisors = self._handler, self._host.supervisors
        with start_agent(
            handler, job, self._box, supervisors, argv, environment, prompt
        ) as process:
            ending = process.follow(
                job, stdout, stderr, meanwhile=partial(watch.look, process.stop)
            )
        assert ending
        watch.look_last()
        events.close()
        if ending.is_terminated or (ending == Ending("exited") and agent.tells_of_sigterm):
            if agent.completed:  # It was quicker, and its verdict stands.
                ending = Ending("exited")
            elif self._may_go_on_after_sigterm():
                agent.stopped_for = agent.error = _TERMINATED
        ending = watch.explain(ending)
        # Codex has no event for a command that its sandbox stopped halfway.
        agent.reports.worked |= _mtimes(workspace.path) != before
        complaint = stderr.last_line()
        happened = judge(agent, ending, job, secrets, program=program, complaint=complaint)
        has_spent = job.hear().has_spent  # It waits for the last calls.
        if ending.cause == "exited":
            happened.has_worked = agent.completed or has_spent
        return happened


def judge(
    agent: Agent,
    ending: Ending,
    job: RunningJob,
    secrets: Secrets,
    *,
    program: str,
    complaint: str = "",
) -> Happened:
    """Success takes a turn that ended normally and a DONE. The exit status can only veto it."""
    verdict, reports = read_verdict(secrets.in_results.mask(agent.answer)), agent.reports
    output = first_bytes(verdict.report, EXCERPT_BYTES)

    def failed(error: str, *, needs_person: bool = True, **details: str) -> Happened:
        error = one_line(secrets.mask(error), _ERROR_LENGTH)
        return Happened("failed", None, output, error, needs_person=needs_person, details=details)

    if happened := cut_short(ending, job, program, output):
        reports.hold, happened.needs_person = None, ending.cause == "timeout"
        return happened
    if not agent.completed and agent.error:
        return failed(agent.error, needs_person=reports.spent and not job.option("idempotent"))
    if not agent.completed or (ending.status and not agent.failed_later):
        return failed(f"the agent did not finish its turn ({ending.describe_exit()}) {complaint}")

    reports.hold = None
    reports.add({"follow_ups": verdict.follow_ups})
    if verdict.blocked:
        question = first_bytes(verdict.blocked, EXCERPT_BYTES)
        return failed(f"blocked: {verdict.blocked}", question=question)
    if not verdict.done:
        return failed("the agent gave no verdict (DONE or BLOCKED); check its work")
    return Happened("succeeded", text_as_result(verdict.report), output)


def _setup(agent: Agent, handler: AgentHandler, launch: Launch) -> Setup:
    setup, job = Setup(launch.workspace.scratch, handler.args, handler.network), launch.job
    if not (meter := job.meter):
        return setup
    if handler.spawns or job.claim.job.is_child:
        setup = replace(setup, tools=tools.command(handler.spawns), link=job.link)
    if job.is_metered:
        return replace(setup, meter_url=meter.addresses.get(agent.sdk))
    return replace(setup, must_count_all=job.is_under_cap, allowance=meter.bill.allowance)


def _environment(agent: Agent, setup: Setup, launch: Launch) -> dict[str, str]:
    job = launch.job
    environment = {**agent.environment(setup), **launch.environment, **job_variables(job)}
    if setup.meter_url and job.meter:
        return agent.through_meter(environment, setup.meter_url, job.meter.token)
    return environment


def _mtimes(folder: str) -> dict[str, int]:
    with suppress(OSError), os.scandir(folder) as entries:
        return {entry.name: entry.stat(follow_symlinks=False).st_mtime_ns for entry in entries}
    return {}
