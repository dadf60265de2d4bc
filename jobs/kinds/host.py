"""What a worker keeps on its host for the jobs of every kind."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

from lowtide.jobs.git.worktrees import Worktrees
from lowtide.jobs.model.outcome import Happened, host_fault, not_started
from lowtide.jobs.process.children import Children
from lowtide.jobs.process.environment import (
    explain_missing_program,
    find_program,
    minimal_environment,
)
from lowtide.jobs.process.supervision import HostFault, NotStarted
from lowtide.jobs.process.supervisors import Supervisors
from lowtide.jobs.process.workspace import IsRemembered, Workspaces
from lowtide.jobs.threads.threads import Threads


class Host:
    """Any number of threads may use it at once.

    Programs and functions are found from the directory that was current when it was made.
    `private_paths` are lowtide's own files, which no workspace may hold and no agent should see.
    `own_variables` hold its secrets, which no pattern in a handler's `env` matches.
    """

    def __init__(
        self,
        *,
        home: Path,
        isolation: Literal["process", "thread"] = "process",
        private_paths: Sequence[Path] = (),
        own_variables: Collection[str] = (),
    ) -> None:
        self.home, self.directory = home.absolute(), os.getcwd()
        self.environment = minimal_environment()
        self.private_paths = [path.absolute() for path in (home, *private_paths)]
        self.own_variables = own_variables
        self.workspaces = Workspaces(home, self.private_paths)
        self.supervisors = Supervisors()
        self.worktrees = Worktrees(home)
        self.children = Children(self.supervisors, self.directory)
        self.threads = Threads(self.directory) if isolation == "thread" else None
        self._programs: dict[str, str] = {}  # spares each job a search of PATH

    def program(self, name: str) -> str:
        """Its path. Raises NotStarted if there is none."""
        if (path := self._programs.get(name)) and os.access(path, os.X_OK):
            return path
        if path := find_program(name, self.directory):
            self._programs[name] = path
            return path
        raise NotStarted(explain_missing_program(name, self.directory))

    def lacks_program(self, name: str) -> str | None:
        try:
            self.program(name)
        except NotStarted as error:
            return str(error)
        return None

    def fault(self) -> str | None:
        """Why it can run no job that needs a workspace."""
        return None if self.threads else self.workspaces.host_fault()

    def could_not_start(self, error: NotStarted) -> Happened:
        if not isinstance(error, HostFault):
            return not_started(str(error))
        # What is kept for later jobs may be just what this one was short of.
        self.children.retire(idle_s=0)
        self.supervisors.retire_idle()
        return host_fault(str(error))

    def tidy(self, is_remembered: IsRemembered = lambda _: False) -> None:
        self._programs.clear()
        self.children.retire()
        self.supervisors.retire_idle()
        self.workspaces.tidy(is_remembered)
        self.worktrees.tidy(is_remembered)

    def close(self) -> None:
        """Returns at once. Whatever still runs is stopped, even if the worker exits first."""
        self.children.retire(idle_s=0)
        self.supervisors.close()
        self.workspaces.remove_spares()
        if self.threads:
            self.threads.close()
