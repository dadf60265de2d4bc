"""The worker's one door to the handlers."""

import errno
import logging
import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, TypeGuard

from lowtide.admission.usage import NOTHING_USED
from lowtide.base.errors import UsageError
from lowtide.jobs.git.publish import publish
from lowtide.jobs.git.worktree import Worktree
from lowtide.jobs.git.worktrees import Worktrees
from lowtide.jobs.kinds.agent.check import why_check_cannot_run
from lowtide.jobs.kinds.agent.run import AGENTS, run_agent
from lowtide.jobs.kinds.agent.sandbox import why_agents_are_exposed
from lowtide.jobs.kinds.command import run_command
from lowtide.jobs.kinds.function import Children
from lowtide.jobs.kinds.llm import run_llm
from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.model.secrets import NO_SECRETS, Secrets
from lowtide.jobs.policy.handlers import (
    AgentHandler,
    CommandHandler,
    FunctionHandler,
    Handler,
    LlmHandler,
    LocalHandler,
    ProcessHandler,
)
from lowtide.jobs.process.environment import (
    explain_missing_program,
    find_program,
    minimal_environment,
    read_variables,
    through_meter,
)
from lowtide.jobs.process.launch import Launch, host_fault, not_started
from lowtide.jobs.process.supervision import (
    SHORTAGES,
    HostFault,
    NotStarted,
    Supervisors,
    describe_shortage,
)
from lowtide.jobs.process.workspace import IsRemembered, Workspace, Workspaces
from lowtide.jobs.running.job import Execution
from lowtide.jobs.running.steps import Steps, block_on
from lowtide.jobs.threads.threads import Threads

logger = logging.getLogger(__name__)


class Runner:
    """Runs executions, from any number of threads at once.

    Programs and functions are found from the directory that was current when it was made.
    `private_paths` are lowtide's own files, which no workspace may hold and no agent should see.
    """

    def __init__(
        self,
        *,
        home: Path,
        isolation: Literal["process", "thread"] = "process",
        private_paths: Sequence[Path] = (),
    ) -> None:
        self._directory = os.getcwd()
        self._environment = minimal_environment()
        self._private_paths = [path.absolute() for path in (home, *private_paths)]
        self._workspaces = Workspaces(home, self._private_paths)
        self._worktrees = Worktrees(home)
        self._programs: dict[str, str] = {}  # spares each job a search of PATH
        self._supervisors = Supervisors()
        self._children = Children(self._supervisors, self._directory)
        self._threads = Threads(self._directory) if isolation == "thread" else None

    def run(self, handler: Handler, execution: Execution) -> Outcome:
        """Blocks until the execution and all its processes have ended. Never raises."""
        return block_on(self.steps(handler, execution))

    def steps(
        self, handler: Handler, execution: Execution, open_bill: Callable[[], object] | None = None
    ) -> Steps[Outcome]:
        """As `run`, but an async function on the worker's event loop blocks no thread.

        `open_bill` gives a bill to an execution that has none. A job in a thread may never need it.
        """
        try:
            if self._threads and _fits_thread(handler, execution):
                function, secrets = handler.function, _secrets(self._variables(handler), execution)
                return (yield from self._threads.steps(function, execution, secrets, open_bill))
            if open_bill and not execution.bill:
                open_bill()
            return self._run(handler, execution)
        except NotStarted as error:
            return self._not_started(error)
        except Exception as error:
            logger.exception("Lost track of job %s", execution.job_id)
            problem = f"lowtide lost track of the job: {type(error).__name__}: {error}"
            return Outcome("unknown", error=problem, traceback=traceback.format_exc())

    def lacks(self, handler: Handler, is_metered: bool = False) -> str | None:
        """Why this host cannot run the handler's jobs at present."""
        if not isinstance(handler, ProcessHandler):
            return None
        try:
            self._variables(handler, is_metered)
            if isinstance(handler, CommandHandler):
                self._program(handler.argv[0])
            elif isinstance(handler, AgentHandler):
                self._agent_program(handler)
            if isinstance(handler, LocalHandler) and handler.uses_git:
                self._check_repository(handler)
        except NotStarted as error:
            return str(error)
        return None if self._threads and _fits_thread(handler) else self._workspaces.lacks(handler)

    @property
    def has_threads(self) -> bool:
        return self._threads is not None

    def host_fault(self) -> str | None:
        """Why this host can run no job that needs a workspace."""
        return None if self._threads else self._workspaces.host_fault()

    def tidy(self, is_remembered: IsRemembered = lambda _: False) -> None:
        self._programs.clear()
        self._children.retire()
        self._supervisors.retire_idle()
        self._workspaces.tidy(is_remembered)
        self._worktrees.tidy(is_remembered)

    def close(self) -> None:
        """Returns at once. Whatever still runs is stopped, even if the worker exits first."""
        self._children.retire(idle_s=0)
        self._supervisors.close()
        self._workspaces.remove_spares()
        if self._threads:
            self._threads.close()

    def in_workspace(
        self,
        handler: ProcessHandler,
        execution: Execution,
        run: Callable[[Launch], Outcome],
    ) -> Outcome:
        """Give `run` the handler's environment and workspace, and name that in the outcome."""
        if isinstance(handler, LocalHandler) and self._worktrees.is_for(handler, execution):
            return self._on_repository(handler, execution, run)
        return self._in_folder(handler, execution, run)

    def _on_repository(
        self, handler: LocalHandler, execution: Execution, run: Callable[[Launch], Outcome]
    ) -> Outcome:
        def work(worktree: Worktree) -> Outcome:
            try:
                return execution.with_next_step(self._in_folder(handler, execution, run, worktree))
            except NotStarted as error:
                return self._not_started(error)

        self._check_repository(handler)
        outcome = self._worktrees.run(handler, execution, work)
        is_finished = outcome.state == "succeeded" and not outcome.goes_on
        if handler.publish and is_finished and "diffstat" in outcome.details:
            return publish(handler, self._directory, self._supervisors, execution, outcome)
        return outcome

    def _in_folder(
        self,
        handler: ProcessHandler,
        execution: Execution,
        run: Callable[[Launch], Outcome],
        worktree: Worktree | None = None,
    ) -> Outcome:
        variables = self._variables(handler, execution.is_metered)
        secrets = _secrets(variables, execution)
        if execution.bill and execution.is_metered:
            variables = through_meter(variables, execution.bill)
        path, workspace = worktree.path if worktree else None, None
        try:
            with self._workspaces.enter(handler, execution, path) as workspace:
                if execution.cancellation.requested:
                    return Outcome("canceled", usage=NOTHING_USED)
                if worktree:
                    workspace.read_only = (worktree.repo, worktree.repository.git_dir)
                execution.place.setdefault("workspace", workspace.path)
                outcome = run(Launch(execution, self._environment | variables, secrets, workspace))
        except (UsageError, OSError) as error:
            if workspace:  # The job may have begun.
                raise
            return _without_workspace(handler, error)
        if workspace.kept:
            return replace(outcome, details={**outcome.details, "workspace": workspace.path})
        if outcome.session:
            return replace(outcome, session=replace(outcome.session, has_files=False))
        return outcome

    def call_as_host(self, function: str, execution: Execution) -> Outcome:
        """Call a function in a child that has the worker's own directory and environment."""
        workspace = Workspace(self._directory, scratch="")
        try:
            return self._children.run(
                function, Launch(execution, dict(os.environ), NO_SECRETS, workspace)
            )
        except NotStarted as error:
            return self._not_started(error)

    def _not_started(self, error: NotStarted) -> Outcome:
        if not isinstance(error, HostFault):
            return not_started(str(error))
        # What is kept for later jobs may be just what this one was short of.
        self._children.retire(idle_s=0)
        self._supervisors.retire_idle()
        return host_fault(str(error))

    def _run(self, handler: Handler, execution: Execution) -> Outcome:
        match handler:
            case FunctionHandler(function=function, jobs_per_process=most_jobs):
                in_child = partial(self._children.run, function, most_jobs=most_jobs)
                return self.in_workspace(handler, execution, in_child)
            case LlmHandler():
                return run_llm(handler, execution)
            case CommandHandler(argv=(program, *words)):
                argv = [self._program(program), *words]
                return self.in_workspace(
                    handler, execution, partial(run_command, argv, self._supervisors)
                )
            case AgentHandler():
                program = self._agent_program(handler)
                run = partial(run_agent, handler, program, self._supervisors, self._private_paths)
                return self.in_workspace(handler, execution, run)
        raise NotStarted(f"this worker cannot run handlers of the kind {handler.kind!r}")

    def _variables(self, handler: ProcessHandler, is_metered: bool = False) -> dict[str, str]:
        needed = wanted = handler.env
        if isinstance(handler, AgentHandler):
            agent = AGENTS[handler.agent]
            wanted += tuple(agent.variables)
            # A program of the user's own may be a wrapper that fetches the key.
            if agent.key_variable and not (handler.program or handler.env or is_metered):
                needed += (agent.key_variable,)
        if not (wanted or needed):
            return {}
        variables = read_variables(wanted)
        if missing := [name for name in needed if name not in variables]:
            raise NotStarted(f"the worker's environment lacks {', '.join(missing)}")
        return variables

    def _agent_program(self, handler: AgentHandler) -> str:
        if handler.shut_off and (reason := why_agents_are_exposed()):
            raise NotStarted(f"its agent must be shut off, but {reason}")
        if reason := why_check_cannot_run(handler):
            raise NotStarted(reason)
        if handler.check and os.sep not in handler.check[0]:  # A path is from the workspace.
            self._program(handler.check[0])
        return self._program(handler.program or handler.agent)

    def _check_repository(self, handler: LocalHandler) -> None:
        if reason := self._worktrees.lacks(handler):
            raise NotStarted(reason)
        if handler.publish:
            self._program(handler.publish[0])

    def _program(self, name: str) -> str:
        if (path := self._programs.get(name)) and os.access(path, os.X_OK):
            return path
        if path := find_program(name, self._directory):
            self._programs[name] = path
            return path
        raise NotStarted(explain_missing_program(name, self._directory))


def _fits_thread(
    handler: Handler, execution: Execution | None = None
) -> TypeGuard[FunctionHandler]:
    """Threads share one directory and one environment, and none can be stopped."""
    if not isinstance(handler, FunctionHandler):
        return False
    if handler.workspace or handler.jobs_per_process or handler.uses_git or handler.idle_timeout:
        return False
    if not (execution and execution.bill):
        return True
    return handler.passes_api if execution.is_metered else not execution.is_capped


def _without_workspace(handler: ProcessHandler, error: UsageError | OSError) -> Outcome:
    if isinstance(error, UsageError):
        return not_started(str(error), needs_person=True)
    is_home_locked = error.errno == errno.EROFS and not handler.workspace
    kind = HostFault if is_home_locked or error.errno in SHORTAGES else NotStarted
    cause = describe_shortage(error.errno)
    raise kind(f"cannot use the workspace {error.filename}: {cause}") from error


def _secrets(variables: Mapping[str, str], execution: Execution) -> Secrets:
    if execution.bill and execution.is_metered:
        variables = {**variables, **execution.bill.key}
    return Secrets(variables) if variables else NO_SECRETS
