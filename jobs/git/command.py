"""Runs git such that it starts no other program.

A job chooses the files of its tree, and with them the attributes that name filters and merge
drivers. Even a hook or a filter that the user set up may lead to a script in that tree.
"""

import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from signal import SIGTERM

from lowtide.base.errors import LowtideError
from lowtide.base.text import one_line

_OLDEST = (2, 38)  # The first that can merge without a checkout.
_PATIENCE_S = 600
_SETTINGS = {
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "false",
    "gc.auto": "0",
    "maintenance.auto": "false",
    "submodule.recurse": "false",
}
_SWITCHED_OFF = {
    "filter": {"clean": "", "smudge": "", "process": "", "required": "false"},
    "merge": {"driver": "false"},  # The files that it would have merged are a conflict.
    "hook": {"enabled": "false"},
}
_NAMED_PROGRAM = re.compile(r"(filter|merge|hook)\.(.+)\.(clean|smudge|process|driver|command)")
# The others that begin with GIT_ could point it at another repository, as they do inside a hook.
_USERS_OWN = re.compile(r"GIT_(CONFIG_(GLOBAL|SYSTEM|NOSYSTEM)$|AUTHOR_|COMMITTER_|SSH|SSL|EXEC_)")


class GitError(LowtideError):
    """Git could not do it."""


@dataclass(frozen=True)
class Git:
    folder: str
    variables: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def at(cls, folder: str) -> "Git":
        """For a folder of the user's. In a job's, git would believe a `.git` that the job wrote."""
        settings = dict(_SETTINGS)
        for key in cls(folder).names("config", "--list", "--name-only", "-z"):
            if found := _NAMED_PROGRAM.fullmatch(key):
                for name, value in _SWITCHED_OFF[found[1]].items():
                    settings[f"{found[1]}.{found[2]}.{name}"] = value
        return cls(folder, {}, settings)

    def but(self, settings: Mapping[str, str] = {}, **variables: str) -> "Git":
        return replace(
            self, variables={**self.variables, **variables}, settings={**self.settings, **settings}
        )

    def __call__(self, *words: str, stdin: bytes = b"") -> str:
        return os.fsdecode(self.read(*words, stdin=stdin)).removesuffix("\n")

    def names(self, *words: str, stdin: bytes = b"") -> list[str]:
        """What a command prints with `-z`."""
        return os.fsdecode(self.read(*words, stdin=stdin)).split("\0")[:-1]

    def ask(self, *words: str) -> str | None:
        """None where git's answer is no."""
        done = self.run(*words, allowed=(0, 1))
        return None if done.returncode else os.fsdecode(done.stdout).removesuffix("\n")

    def read(self, *words: str, stdin: bytes = b"") -> bytes:
        return self.run(*words, stdin=stdin).stdout

    def run(
        self, *words: str, stdin: bytes = b"", allowed: tuple[int, ...] = (0,)
    ) -> "subprocess.CompletedProcess[bytes]":
        done = self._start(words, stdin)
        if done.returncode == -SIGTERM:  # A shutdown signals every process once, and git tidies up.
            done = self._start(words, stdin)
        if done.returncode not in allowed:
            said = one_line(done.stderr.decode(errors="replace"), 300)
            raise GitError(f"git {words[0]} failed: {said}")
        return done

    def _start(self, words: tuple[str, ...], stdin: bytes) -> "subprocess.CompletedProcess[bytes]":
        try:
            return subprocess.run(
                ["git", "-C", self.folder, *words],
                input=stdin,
                capture_output=True,
                env=self._environment(),
                timeout=_PATIENCE_S,
                start_new_session=True,  # No terminal can ask for a password, or stop it halfway.
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise GitError(f"git {words[0]} failed: {error}") from error

    def _environment(self) -> dict[str, str]:
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("GIT_") or _USERS_OWN.match(name)
        }
        for number, (key, value) in enumerate(self.settings.items()):
            environment |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        environment |= {"GIT_CONFIG_COUNT": str(len(self.settings)), "GIT_TERMINAL_PROMPT": "0"}
        return {**environment, "LC_ALL": "C", **self.variables}


def listed(names: list[str]) -> bytes:
    """As a command reads them with `-z --stdin`."""
    return b"".join(os.fsencode(name) + b"\0" for name in names)


@cache
def check_version() -> None:
    version = Git(os.sep)("version")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        raise GitError(f"this host has {version}, and `repo` needs 2.38 or later")
