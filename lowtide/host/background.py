"""Keeping `lowtide up` running in the background: a systemd user unit, or a launchd agent."""

import os
import plistlib
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from lowtide.base.errors import LowtideError, UsageError
from lowtide.base.text import digest, one_line

_RESTART_AFTER_S = 10
_LAUNCHD_ALLOWS_S = 60  # from SIGTERM to SIGKILL, reportedly even if an agent asks for more


@dataclass(frozen=True)
class Daemon:
    """What is to be kept running."""

    settings: Path
    home: Path
    options: Sequence[str] = ()  # of `lowtide up`

    @property
    def name(self) -> str:
        """One for each settings file, so that a user's fleets can run side by side."""
        real = self.settings.resolve()
        folder = re.findall(r"[a-z0-9]+", real.parent.name.lower()[:30])
        return "-".join(["lowtide", *folder, digest(str(real))[:6]])

    @property
    def variables_file(self) -> Path:
        """In `home`, which agents cannot see and git ignores."""
        return self.home / "service.env"

    @property
    def command(self) -> list[str]:
        """A shell reads the variables, since both managers would show them to whoever asks."""
        script = 'set -ae; . "$1"; cd "$2"; shift 2; exec "$@"'
        shell = ["/bin/sh", "-c", script, "sh", str(self.variables_file), str(self.settings.parent)]
        up = ["up", "--config", str(self.settings), *self.options]
        return [*shell, sys.executable, "-P", "-m", "lowtide", *up]


class Manager(Protocol):
    @property
    def file(self) -> Path: ...

    @property
    def log_command(self) -> str: ...

    def check(self) -> None:
        """Raises if it cannot be reached."""

    def install(self) -> None:
        """Start the daemon, or start it afresh once its jobs have ended."""

    def outlive_login(self) -> str:
        """Says until when it runs. Raises if that is less than this system could do."""

    def uninstall(self) -> None: ...


def manager_of(daemon: Daemon) -> Manager:
    return Launchd(daemon) if sys.platform == "darwin" else Systemd(daemon)


@dataclass(frozen=True)
class Systemd:
    daemon: Daemon

    @property
    def file(self) -> Path:
        config = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
        return Path(config, "systemd", "user", f"{self.daemon.name}.service")

    @property
    def log_command(self) -> str:
        return f"journalctl --user --unit {self.daemon.name} --follow"

    def check(self) -> None:
        try:
            _run("systemctl", "--user", "show", "--property=Version")
        except _Refused as error:
            raise LowtideError(
                f"{error}\nA service needs this user's own systemd, which a container or a shell "
                "from `su` lacks. Log in directly, or run `lowtide up` under another supervisor."
            ) from None

    def install(self) -> None:
        _write(self.file, self._unit().encode())
        _run("systemctl", "--user", "daemon-reload")
        _run("systemctl", "--user", "enable", self.file.name)
        _run("systemctl", "--user", "restart", self.file.name)

    def outlive_login(self) -> str:
        try:
            _run("loginctl", "--no-ask-password", "enable-linger")
        except LowtideError as error:
            raise LowtideError(
                f"It will stop when you log out. {error}\n"
                f"To keep it running: sudo loginctl enable-linger {os.getuid()}"
            ) from None
        return "It goes on after you log out, and starts when the machine does."

    def uninstall(self) -> None:
        _run("systemctl", "--user", "disable", "--now", self.file.name)
        self.file.unlink()
        _run("systemctl", "--user", "daemon-reload")

    def _unit(self) -> str:
        return f"""\
# Written by `lowtide service install`, which will overwrite any edit.
[Unit]
Description={self.daemon.name}

[Service]
ExecStart={" ".join(map(_unit_word, self.daemon.command))}
# Bad settings are tried again too, so that mending them is all it takes.
Restart=always
RestartSec={_RESTART_AFTER_S}
# Only lowtide gets SIGTERM, so that its jobs finish and Redis outlives them.
KillMode=mixed
# Each job has a timeout of its own.
TimeoutStopSec=infinity
# One job that runs out of memory must not stop the others.
OOMPolicy=continue

[Install]
WantedBy=default.target
"""


def _unit_word(word: str) -> str:
    if not word.isprintable():
        raise UsageError(f"A unit cannot name {word!r:.200}. Give it a name of plain characters.")
    escaped = word.translate(str.maketrans({"\\": "\\\\", '"': '\\"', "%": "%%", "$": "$$"}))
    return f'"{escaped}"'


@dataclass(frozen=True)
class Launchd:
    daemon: Daemon

    @property
    def file(self) -> Path:
        return Path.home() / "Library" / "LaunchAgents" / f"{self.daemon.name}.plist"

    @property
    def log_command(self) -> str:
        return f"tail -f {shlex.quote(str(self._log))}"

    def check(self) -> None:
        _run("launchctl", "print", self._domain)

    def install(self) -> None:
        agent = {
            "Label": self.daemon.name,
            "ProgramArguments": self.daemon.command,
            "KeepAlive": True,
            "ThrottleInterval": _RESTART_AFTER_S,
            "ExitTimeOut": _LAUNCHD_ALLOWS_S,
            "StandardOutPath": str(self._log),
            "StandardErrorPath": str(self._log),
        }
        self._log.touch(mode=0o600)  # It will hold the link to the status page.
        _write(self.file, plistlib.dumps(agent))
        self._unload()
        _run("launchctl", "enable", self._target)
        _run("launchctl", "bootstrap", self._domain, str(self.file))

    def outlive_login(self) -> str:
        return "It starts whenever you log in. Lock the screen overnight: logging out stops it."

    def uninstall(self) -> None:
        self._unload()
        self.file.unlink()

    @property
    def _log(self) -> Path:
        return self.daemon.home / "service.log"

    @property
    def _domain(self) -> str:
        return f"gui/{os.getuid()}"

    @property
    def _target(self) -> str:
        return f"{self._domain}/{self.daemon.name}"

    def _unload(self) -> None:
        self._drain()
        # `bootout` may return before the process has ended, and fails if nothing is loaded.
        _try("launchctl", "bootout", self._target)
        give_up_at = time.monotonic() + _LAUNCHD_ALLOWS_S + _RESTART_AFTER_S
        while _try("launchctl", "print", self._target).returncode == 0:
            if time.monotonic() > give_up_at:
                raise LowtideError(f"It does not stop. See `launchctl print {self._target}`.")
            time.sleep(0.5)

    def _drain(self) -> None:
        """`bootout` would kill long jobs. launchd starts `up` again, but that has none yet."""
        found = re.search(r"(\d+)\s*$", _try("launchctl", "kickstart", "-p", self._target).stdout)
        # Unlike a second SIGTERM, SIGHUP never stops the jobs, so this is safe to do again.
        if found and _try("launchctl", "kill", "SIGHUP", self._target).returncode == 0:
            with suppress(ProcessLookupError):
                while True:
                    os.kill(int(found[1]), 0)
                    time.sleep(0.05)


def _write(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
    file.chmod(0o644)  # launchd refuses a file that a group may write to.


class _Refused(LowtideError):
    """The system's program is there, and failed."""


def _run(*command: str) -> None:
    if (done := _try(*command)).returncode:
        said = one_line(done.stderr or done.stdout, 300) or f"exit status {done.returncode}"
        raise _Refused(f"`{shlex.join(command)}` failed: {said}")


def _try(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except FileNotFoundError:
        raise LowtideError(
            f"There is no {command[0]} here. Run `lowtide up` under this system's own supervisor."
        ) from None
