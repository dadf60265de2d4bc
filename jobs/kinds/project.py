"""Makes a worktree ready for work, and tries a commit in one, as `keep` and `doctor` do."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

from lowtide.admission.policy import Policy
from lowtide.jobs.git.command import GitError
from lowtide.jobs.git.copying import copy_files, files_to_copy
from lowtide.jobs.git.on_branch import NotReady, Terminated
from lowtide.jobs.git.repository import Repository, Start
from lowtide.jobs.git.submodules import fill_submodules
from lowtide.jobs.git.worktree import Worktree
from lowtide.jobs.kinds.agent import sandbox
from lowtide.jobs.kinds.agent.check import run_check, why_check_cannot_run
from lowtide.jobs.kinds.agent.project_command import Ran, run_command
from lowtide.jobs.kinds.agent.view import UV_PYTHONS
from lowtide.jobs.kinds.host import Host
from lowtide.jobs.meter import real_keys
from lowtide.jobs.model.secrets import NO_SECRETS, Secrets
from lowtide.jobs.policy.handlers import AgentHandler, LocalHandler
from lowtide.jobs.process.environment import find_program, read_variables
from lowtide.jobs.process.lifeline import Lifeline
from lowtide.jobs.process.supervision import NotStarted
from lowtide.jobs.process.workspace import Checkout, Workspace
from lowtide.jobs.running.watched import Watched
from lowtide.jobs.submit.repo import is_own_repo


@dataclass(frozen=True)
class Project:
    """A handler's `copy`, `setup` and `check`. Preparing raises NotReady for what it lacks."""

    handler: LocalHandler
    host: Host
    job: Watched
    policy: Policy
    lifeline: Lifeline | None = None

    @classmethod
    def without_job(cls, handler: LocalHandler, host: Host, policy: Policy, name: str) -> Self:
        watched = Watched(name)
        watched.timeout_s = handler.timeout.total_seconds()
        watched.idle_timeout_s = handler.idle_timeout_s
        return cls(handler, host, watched, policy)

    def prepare(self, worktree: Worktree) -> Worktree:
        try:
            return worktree if worktree.is_ready else self._prepare(worktree)
        except (GitError, NotStarted, OSError) as error:
            raise NotReady(f"no worktree can be made ready: {error}") from error

    @contextmanager
    def on_trial(self, repository: Repository, at: Start) -> Iterator[Worktree]:
        if isinstance(self.handler, AgentHandler) and (why := why_check_cannot_run(self.handler)):
            raise NotReady(why)
        with Worktree.on_trial(self.host.worktrees.root, repository, at) as worktree:
            yield self.prepare(worktree)

    def check(self, worktree: Worktree) -> Ran:
        handler = self.handler
        assert isinstance(handler, AgentHandler)
        box = self._sandbox(handler, worktree, has_network=handler.network)
        try:
            return run_check(handler, self.host.supervisors, box, self.job, NO_SECRETS)
        except (NotStarted, OSError) as error:
            raise NotReady(f"the check could not start: {error}") from error

    def failure_to_install(self, checkout: Checkout | None, subject: str) -> Ran | None:
        """Runs `setup` again if an agent has changed the dependencies, or it failed last time."""
        worktree = Worktree.find(checkout.path) if checkout and self.handler.setup else None
        if not worktree or (worktree.is_ready and not worktree.has_new_dependencies()):
            return None
        # Tidying up after `setup` would undo what no commit can hold.
        if worktree.save_work(subject):
            return None
        worktree, ran = self._fill(worktree, [])
        if ran and not ran.has_passed:
            return ran
        worktree.noting(is_ready=True)
        return None

    def _prepare(self, worktree: Worktree) -> Worktree:
        fill_submodules(worktree.repository.git, worktree.repo, worktree.path, worktree.tip())
        if (paths := self._to_copy(worktree)) or self.handler.setup:
            worktree, ran = self._fill(worktree, paths)
            if ran and not ran.has_passed:
                # One that gets the signal twice in a row is taken to send it itself.
                is_cut_short = ran.ending.is_terminated and not worktree.was_terminated
                worktree.noting(was_terminated=ran.ending.is_terminated)
                error = Terminated if is_cut_short else NotReady
                raise error(f"{ran.role} {ran.failure_with_cause}")
        if isinstance(self.handler, AgentHandler) and self.handler.check:
            _find_check(self.handler.check[0], worktree)
        return worktree.noting(is_ready=True, was_terminated=False)

    def _fill(self, worktree: Worktree, paths: list[str]) -> tuple[Worktree, Ran | None]:
        brought = sorted({*worktree.brought, *paths})
        worktree = worktree.noting(is_preparing=True, is_ready=False, brought=brought)
        try:
            copy_files(worktree.repo, worktree.path, paths)
            ran = self._set_up(worktree) if self.handler.setup else None
            if ran and ran.has_passed:
                worktree.commit_locks()
        finally:
            worktree = worktree.after_preparing()
        return worktree, ran

    def _to_copy(self, worktree: Worktree) -> list[str]:
        patterns = self.handler.copies
        # Other repositories under its `repos` need not have the same files.
        for name in patterns or () if is_own_repo(self.handler, worktree.repo) else ():
            if name == glob.escape(name) and not os.path.lexists(os.path.join(worktree.repo, name)):
                raise NotReady(f"its `copy` names {name}, which {worktree.repo} lacks")
        paths = files_to_copy(worktree.repository, patterns)
        return [path for path in paths if not os.path.lexists(os.path.join(worktree.path, path))]

    def _set_up(self, worktree: Worktree) -> Ran:
        handler, box, variables = self.handler, None, sandbox.proxy_variables()
        # It may run what an agent wrote, such as the install script of a branch that it builds on.
        if isinstance(handler, AgentHandler) and not (
            handler.check_unconfined or sandbox.why_agents_are_exposed()
        ):
            box = self._sandbox(handler, worktree, has_network=True)
            # A Python that uv downloads into the sandbox's own home would vanish with that.
            if not os.path.isdir(os.path.expanduser(UV_PYTHONS)):
                variables["UV_PYTHON_INSTALL_DIR"] = os.path.join(worktree.path, ".uv-python")
        own = real_keys.without(read_variables(handler.setup_env), self.policy)
        self.job.log.note("setting up the worktree")
        ran = run_command(
            handler.setup,
            worktree.path,
            self.host.supervisors,
            self.job,
            box=box,
            variables=variables | own,
            secrets=Secrets(own),
        )
        return replace(ran, role="its `setup`")

    def _sandbox(
        self, handler: AgentHandler, worktree: Worktree, *, has_network: bool
    ) -> sandbox.Sandbox:
        workspace = Workspace(worktree.path, "", checkout=worktree.checkout)
        return sandbox.Sandbox(
            workspace, self.host.private_paths, handler.visible, has_network, self.lifeline
        )


def _find_check(program: str, worktree: Worktree) -> None:
    if not find_program(program, worktree.path):
        raise NotReady(
            f"its `check` needs the program {program}, which a new worktree lacks. "
            "Have `setup` install it"
        )
