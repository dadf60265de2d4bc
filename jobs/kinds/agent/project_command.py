"""Runs one of a project's own commands in a workspace: its `setup`, or its `check`."""

import os
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lowtide.base.text import one_line
from lowtide.jobs.kinds.agent.cause import cause_in
from lowtide.jobs.kinds.agent.sandbox import Sandbox
from lowtide.jobs.model.secrets import Secrets
from lowtide.jobs.process.environment import minimal_environment
from lowtide.jobs.process.output import Stream
from lowtide.jobs.process.supervision import Ending, Process
from lowtide.jobs.process.supervisors import Supervisors
from lowtide.jobs.process.workspace import Workspace, remove
from lowtide.jobs.running.watched import Watched


@dataclass(frozen=True)
class Ran:
    command: str
    ending: Ending
    output: str  # its end, which is where test runners sum up
    role: str = "the check"  # as a message calls it

    @property
    def has_passed(self) -> bool:
        return self.ending == Ending("exited", 0)

    @property
    def failure(self) -> str:
        how = self.ending.describe_exit() if self.ending.cause == "exited" else self.ending.cause
        return f"`{self.command}` failed ({'it hung' if self.ending.is_idle else how})"

    @property
    def failure_with_cause(self) -> str:
        return ": ".join(filter(None, [self.failure, cause_in(self.output)]))


def in_words(command: Sequence[str]) -> str:
    return one_line(shlex.join(command), 150)


def run_command(
    command: Sequence[str],
    folder: str,
    supervisors: Supervisors,
    job: Watched,
    *,
    box: Sandbox | None,
    variables: Mapping[str, str],
    secrets: Secrets,
) -> Ran:
    """Raises NotStarted or OSError if this host cannot start it."""
    output = Stream(job.log.write, secrets)
    # `env` finds the program from within the workspace, and says so if there is none.
    argv = ["/usr/bin/env", "--", *command]
    temporary = tempfile.mkdtemp(prefix="lowtide-check-")
    environment = {
        **minimal_environment(),
        "LOWTIDE_JOB_ID": job.id,
        "TMPDIR": temporary,
        "XDG_CACHE_HOME": os.path.join(temporary, "cache"),
        **variables,
    }
    try:
        if box:
            programs = _outside_checkout(command[0], box.workspace)
            argv = box.confine(argv, environment, programs=programs, writable=[temporary])
        with Process(supervisors, argv, environment, folder) as process:
            ending = process.follow(job, output, output)
    finally:
        with suppress(OSError):
            remove(temporary)
    assert ending
    return Ran(in_words(command), ending, output.ending())


def _outside_checkout(program: str, workspace: Workspace) -> list[str]:
    """One from the main checkout's virtual environment would test that, and not the worktree."""
    is_borrowed = any(map(Path(program).is_relative_to, workspace.read_only))
    return [program] if os.path.isabs(program) and not is_borrowed else []
