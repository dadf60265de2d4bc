"""Shuts an agent off from lowtide's socket, state and settings, and from the worker's environment.

An agent's own sandbox confines what it writes. This is about what it can see, so that it cannot
lift a pause. It needs bubblewrap, and leaves the network as it is.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from lowtide.jobs.process.workspace import Workspace

_STAND_IN_ID = "65534"


@cache
def why_agents_are_exposed() -> str | None:
    """Why this host cannot hide anything from agents, or None if it can. Tried once a process."""
    if sys.platform != "linux":
        return "only Linux has bubblewrap; run the agents' worker as a user of its own"
    if not shutil.which("bwrap"):
        return "bubblewrap is not installed; install the package `bubblewrap`"
    try:
        trial = subprocess.run(
            [*_namespaces(), "--", "/bin/sh", "-c", ":"],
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


def shut_off(
    argv: Sequence[str],
    hidden: Iterable[Path],
    *,
    workspace: str,
    scratch: str,
    read_only: Sequence[str] = (),
) -> list[str]:
    """The command that runs `argv` with those paths out of sight, and other processes too."""
    return [*_namespaces(), *_view(argv, hidden, read_only, workspace, scratch)]


def confine(argv: Sequence[str], hidden: Iterable[Path], workspace: Workspace) -> list[str]:
    """Like `shut_off`, for a program that has no sandbox of its own to confine its writes."""
    command = [*_namespaces("--ro-bind"), "--dev", "/dev", "--unshare-ipc", "--new-session"]
    temporary = {*map(os.path.realpath, ("/tmp", "/var/tmp", tempfile.gettempdir()))}
    mounts = dict.fromkeys(temporary, "--bind-try")
    # In a container, the home may lie in a temporary folder. It is no less the user's for that.
    home = Path(os.path.realpath(os.path.expanduser("~")))
    if any(home.is_relative_to(folder) for folder in temporary):
        mounts.setdefault(str(home), "--ro-bind-try")
    for folder, bind in sorted(mounts.items()):  # Sorting puts a folder before those inside it.
        command += [bind, folder, folder]
    return [*command, *_view(argv, hidden, workspace.read_only, workspace.path)]


def _view(
    argv: Sequence[str], hidden: Iterable[Path], read_only: Sequence[str], workspace: str, *own: str
) -> list[str]:
    """Each mount lies over those before it, so the order matters."""
    paths = sorted({Path(os.path.realpath(path)) for path in hidden})
    folders = [path for path in paths if os.path.isdir(path)]
    files = [path for path in paths if os.path.exists(path) and path not in folders]
    command = [word for folder in read_only for word in ("--ro-bind", folder, folder)]
    for file in files:
        command += ["--ro-bind", os.devnull, str(file)]
    for folder in folders:
        command += ["--tmpfs", str(folder)]
    program = os.path.realpath(argv[0])
    if any(Path(program).is_relative_to(folder) for folder in folders):
        command += ["--ro-bind", program, program]
    for writable in map(os.path.realpath, (workspace, *own)):
        command += ["--bind", writable, writable]
    return [*command, "--chdir", os.path.realpath(workspace), "--", *argv]


def _namespaces(bind: str = "--dev-bind") -> list[str]:
    command = [shutil.which("bwrap") or "bwrap", bind, "/", "/"]
    command += ["--unshare-user", "--unshare-pid", "--proc", "/proc", "--cap-drop", "ALL"]
    if os.getuid() == 0:  # root without its powers could not start the agent's own sandbox
        command += ["--uid", _STAND_IN_ID, "--gid", _STAND_IN_ID]
    return command
