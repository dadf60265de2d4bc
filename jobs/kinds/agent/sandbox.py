"""Confines an agent or its check to the workspace, with bubblewrap.

An agent's own sandbox stays on inside this one, where it keeps the agent's commands from its files.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from lowtide.jobs.kinds.agent.view import Paths, View
from lowtide.jobs.process.environment import read_variables
from lowtide.jobs.process.lifeline import Lifeline
from lowtide.jobs.process.workspace import Workspace

_STAND_IN_ID = "65534"
_GIT_LOGIN = re.compile(rb"https?://[^/\s]+@|extraheader", re.IGNORECASE)
_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")


@cache
def why_agents_are_exposed() -> str | None:
    """Why this host cannot hide anything from agents, or None if it can. Tried once a process."""
    if sys.platform != "linux":
        return "only Linux has bubblewrap"
    if not shutil.which("bwrap"):
        return "bubblewrap is not installed; install the package `bubblewrap`"
    try:
        trial = subprocess.run(
            [*_apart(), "--unshare-net", "--", "/bin/sh", "-c", ":"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=60,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"bubblewrap does not start: {error}"
    return f"bubblewrap is not allowed here: {trial.stderr.strip()}" if trial.returncode else None


def proxy_variables() -> dict[str, str]:
    """The worker's own, without which `network = true` would lead nowhere on some hosts."""
    found = read_variables([*_PROXY_VARIABLES, *map(str.lower, _PROXY_VARIABLES)])
    direct = ",".join(filter(None, [found.get("no_proxy", found.get("NO_PROXY")), "127.0.0.1"]))
    return found and found | {"NO_PROXY": direct, "no_proxy": direct}


@dataclass(frozen=True)
class Sandbox:
    """Gives the commands that run a program of one execution. None sees another process."""

    workspace: Workspace
    private_paths: Sequence[Path]  # lowtide's own
    visible: Sequence[str] = ()
    has_network: bool = False
    lifeline: Lifeline | None = None

    def confine(
        self,
        argv: Sequence[str],
        environment: Mapping[str, str],
        *,
        programs: Paths = (),
        writable: Paths = (),
        readable: Paths = (),
        hidden: Paths = (),
        temporary: str = "",
    ) -> list[str]:
        """It can write to the workspace, and read the system and its tools."""
        view, repository = View("read"), self.workspace.read_only
        view.hide_private_folders(environment)
        # The whole checkout, since ignored files come and go, and the worktree has all the others.
        view.set("hidden", [*repository, *self.private_paths])
        view.show_tools(programs, environment)
        view.set("read", [*self.visible, *readable])
        for git_folder in repository[1:]:
            view.set("read", _without_logins(Path(git_folder)))
        view.set("write", writable)
        view.set("hidden", hidden)
        view.hide_sockets()
        network = [] if self.has_network else ["--unshare-net"]
        own = ["--tmpfs", temporary, "--setenv", "TMPDIR", temporary] if temporary else []
        return [*_apart(), *network, *self._enter(view, argv, *own)]

    def hide_lowtide(self, argv: Sequence[str]) -> list[str]:
        """For an agent that is not shut off. Even that one must not lift a pause."""
        view = View("write")
        view.set("hidden", self.private_paths)
        view.set("read", [*self.workspace.read_only, argv[0]])
        view.set("write", [self.workspace.scratch])
        return [*_namespaces("--dev-bind"), *self._enter(view, argv)]

    def _enter(self, view: View, argv: Sequence[str], *more: str) -> list[str]:
        view.set("hidden", self.private_paths)  # whatever else was to be shown
        view.set("write", [self.workspace.path])
        options = [*more, "--chdir", os.path.realpath(self.workspace.path)]
        if self.lifeline and (lock := self.lifeline.path):
            view.set("read", [lock])
            options += ["--lock-file", os.path.realpath(lock)]
        return [*view.mounts(), *options, "--", *argv]


def _without_logins(git_folder: Path) -> list[Path]:
    """Git does without its settings, in which the address of a remote may hold a token."""
    with suppress(OSError):
        if _GIT_LOGIN.search((git_folder / "config").read_bytes()):
            return [path for path in git_folder.iterdir() if path.name != "config"]
    return [git_folder]


def _apart() -> list[str]:
    """With devices of its own, so that it cannot listen at the user's terminals."""
    command = [*_namespaces("--ro-bind"), "--unshare-ipc", "--new-session"]
    if os.getuid():
        return [*command, "--dev", "/dev"]
    # For root, `--dev` also covers parts of /proc, after which the agent's own sandbox cannot mount
    # one. So the devices are made in a step before.
    before = [command[0], "--unshare-user", *_stand_in(), "--dev-bind", "/", "/", "--dev", "/dev"]
    return [*before, "--", *command, "--dev-bind", "/dev", "/dev"]


def _namespaces(bind: str) -> list[str]:
    command = [shutil.which("bwrap") or "bwrap", bind, "/", "/", "--unshare-user", *_stand_in()]
    return [*command, "--unshare-pid", "--proc", "/proc"]


def _stand_in() -> list[str]:
    """Root without its powers could not start the agent's own sandbox."""
    ids = [] if os.getuid() else ["--uid", _STAND_IN_ID, "--gid", _STAND_IN_ID]
    return ["--cap-drop", "ALL", *ids]
