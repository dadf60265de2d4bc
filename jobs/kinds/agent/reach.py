"""What each agent needs outside its workspace: a folder of its own, and its provider."""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lowtide.jobs.policy.handlers import AgentName

_IN_ARGUMENT = re.compile(r"""base_url["']?\s*[=:]\s*["']?(https?://[^\s"',}]+)""", re.IGNORECASE)


class Reach(NamedTuple):
    folder_variable: str
    usual_folder: str  # which has its sessions
    login: str  # these three are from that folder
    settings: str
    users_own: tuple[str, ...]  # which it may only read, and which often link to dotfiles
    parse: Callable[[str], Any]  # its settings
    address_name: str  # a pattern for the variables and settings that name its provider
    usual_hosts: tuple[str, ...]  # of its API, and those at which a login is renewed
    beside_login: tuple[str, ...] = ()  # outside its folder
    temporary: str = ""  # a TMPDIR of its own, if it does not work with its folder in the usual one
    session_files: tuple[str, ...] = ()  # where its folder has files that are named after a session

    def folder(self, environment: Mapping[str, str]) -> Path:
        return Path(environment.get(self.folder_variable) or os.path.expanduser(self.usual_folder))

    def provider_urls(self, environment: Mapping[str, str], args: Sequence[str]) -> Iterator[str]:
        """Where it may call if the meter does not stand in between."""
        yield from (f"https://{host}" for host in self.usual_hosts)
        yield from self._named_in(dict(environment))
        yield from _IN_ARGUMENT.findall(" ".join(args))
        with suppress(OSError, ValueError):
            settings = self.folder(environment) / self.settings
            yield from self._named_in(self.parse(settings.read_text(encoding="utf-8")))

    def _named_in(self, table: Any) -> Iterator[str]:
        for name, value in table.items() if isinstance(table, dict) else ():
            if isinstance(value, str) and re.fullmatch(self.address_name, name):
                yield value
            yield from self._named_in(value)


REACH: dict[AgentName, Reach] = {
    "claude": Reach(
        "CLAUDE_CONFIG_DIR",
        "~/.claude",
        login=".credentials.json",
        settings="settings.json",
        users_own=("settings.json", "CLAUDE.md", "agents", "commands", "hooks", "skills"),
        parse=json.loads,
        address_name=r"ANTHROPIC_\w*BASE_URL",
        usual_hosts=(
            *("api.anthropic.com", "console.anthropic.com"),
            *("platform.claude.com", "claude.ai"),
        ),
        beside_login=("~/.claude.json",),
        session_files=("projects/*/*", "todos/*", "tasks/*", "file-history/*", "debug/*"),
    ),
    "codex": Reach(
        "CODEX_HOME",
        "~/.codex",
        login="auth.json",
        settings="config.toml",
        users_own=("config.toml", "AGENTS.md"),
        parse=tomllib.loads,
        address_name=r"OPENAI_BASE_URL|(openai_|chatgpt_)?base_url",
        usual_hosts=("api.openai.com", "auth.openai.com", "chatgpt.com"),
        temporary="/tmp/codex",
        session_files=("sessions/*/*/*/*", "archived_sessions/*", "shell_snapshots/*"),
    ),
    "dsh": Reach(
        "DSH_HOME",
        "~/.dsh",
        login=".credentials.yaml",
        settings="",
        users_own=(),
        parse=json.loads,
        address_name=r"DEEPSEEK_\w*BASE_URL",
        usual_hosts=("api.deepseek.com",),
    ),
}
