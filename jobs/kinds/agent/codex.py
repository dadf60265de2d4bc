"""Codex. It tells of limits only in prose, with times in the local zone."""

import json
import os
from collections.abc import Mapping
from typing import Any

from lowtide.jobs.in_job.current import LINK_VARIABLE
from lowtide.jobs.kinds.agent.agent import Agent, Setup, count, describe_call, fields, text
from lowtide.jobs.kinds.agent.reach import REACH
from lowtide.jobs.kinds.agent.refusals import recognize_refusal
from lowtide.jobs.kinds.agent.session_file import SessionFile
from lowtide.jobs.kinds.agent.tools import SERVER
from lowtide.jobs.kinds.agent.windows import FIVE_HOURS, WEEK, Window
from lowtide.jobs.model.session import Session
from lowtide.jobs.running.reports import Reports

_DAY_MINUTES = 24 * 60
_TOOLS = ("command_execution", "file_change", "mcp_tool_call")


class Codex(Agent):
    sdk = "openai"
    variables = ("CODEX_HOME",)

    def __init__(self, reports: Reports, earlier: Session | None = None) -> None:
        super().__init__(reports, earlier)
        self._model: str | None = None
        self._last_usage: dict[str, Any] = {}  # kept until the file has named the model
        self._is_recalling = False
        self._file = SessionFile(self._read_record)

    def arguments(self, setup: Setup) -> list[str]:
        # A login shell would lose the worker's PATH, with the user's profile out of sight.
        defaults = ['approval_policy="never"', "allow_login_shell=false", *_permissions(setup)]
        fixed = []
        if setup.must_count_all:
            fixed.append("agents.enabled=false")
        if setup.tools:
            program, *words = (json.dumps(word, ensure_ascii=False) for word in setup.tools)
            fixed.append(
                f"mcp_servers.{SERVER}={{command={program}, args=[{', '.join(words)}], "
                f'env_vars=["{LINK_VARIABLE}"], required=true, startup_timeout_sec=60, '
                'default_tools_approval_mode="approve"}'
            )
        if setup.meter_url:
            # It offers its search with every call, and the meter refuses that unless it is priced.
            defaults.append('web_search="disabled"')
            fixed += [
                'model_provider="lowtide"',
                'model_providers.lowtide={name="lowtide", env_key="OPENAI_API_KEY", '
                f"base_url={json.dumps(setup.meter_url)}}}",
                'cli_auth_credentials_store="ephemeral"',  # so that it does not load the login
            ]
        return [
            *("exec", "--json", "--skip-git-repo-check"),
            *(word for setting in defaults for word in ("--config", setting)),
            *setup.extra,
            *(word for setting in fixed for word in ("--config", setting)),
            *(["resume", self.resumes] if self.resumes else []),
            "-",
        ]

    def through_meter(self, environment: dict[str, str], url: str, token: str) -> dict[str, str]:
        other_keys = ("CODEX_API_KEY", "CODEX_ACCESS_TOKEN")
        return {name: value for name, value in environment.items() if name not in other_keys}

    def read(self, event: dict[str, Any]) -> str:
        match event:
            case {"type": "thread.started", "thread_id": str(session)}:
                self.session = session
            case {"item": {"type": "error"} as warning}:
                return text(warning.get("message"))
            case {"type": "item.started" | "item.completed" as stage, "item": dict(item)}:
                self.reports.worked = True
                if item.get("type") in _TOOLS:
                    self.note_tool(item.get("id"), has_ended=stage == "item.completed")
                return self._read_item(item, ended=stage == "item.completed")
            case {"type": "turn.completed"}:
                self.completed, self.error = True, ""  # an earlier error was only a reconnection
                self._last_usage = fields(event.get("usage"))
            case {"type": "turn.failed", "error": {"message": str(message)}}:
                self.completed, self.error = False, message
            case {"type": "error", "message": str(message)}:
                self.error = message
                return message
        return ""

    def recall(self, environment: Mapping[str, str]) -> None:
        """Its file is surer than the job's record, which knows nothing of a run by hand."""
        self.session, self._is_recalling = self.resumes or "", True
        self.look(environment, is_last=True)
        self._is_recalling = False
        self.windows.clear()

    def look(self, environment: Mapping[str, str], *, is_last: bool) -> None:
        """Its events tell of use only at the end, and never of its subscription."""
        if self.session.isprintable() and self.session:
            home = environment.get("CODEX_HOME") or os.path.join(
                environment.get("HOME") or os.path.expanduser("~"), ".codex"
            )
            self._file.look(home, self.session, is_last=is_last)

    def finish(self) -> None:
        self.reports.hold = None if self.completed else recognize_refusal(self.error)
        if self._last_usage:
            self._read_usage(self._last_usage)

    def _read_item(self, item: dict[str, Any], *, ended: bool) -> str:
        match item:
            case {"type": "agent_message", "text": str(said)} if ended:
                self.answer = said
                return said
            case {"type": "command_execution", "command": str(command)}:
                return text(item.get("aggregated_output")) if ended else f"$ {command}"
            case {"type": "mcp_tool_call", "tool": tool} if not ended:
                return describe_call(tool, item.get("arguments"))
            case {"type": "file_change", "changes": changes} if ended:
                return f"[file_change] {changes!r:.500}"
        return ""

    def _read_record(self, record: dict[str, Any]) -> None:
        payload = fields(record.get("payload"))
        match record.get("type"), payload.get("type"):
            case "turn_context", _:
                self._model = text(payload.get("model")) or self._model
            case "token_usage_record", _:  # as soon as a reply has ended
                self._model = text(payload.get("model")) or self._model
                self._read_usage(fields(payload.get("thread_token_usage")))
            case "event_msg", "token_count":  # only after the reply's commands have run
                self._read_usage(fields(fields(payload.get("info")).get("total_token_usage")))
                self._read_limits(fields(payload.get("rate_limits")))

    def _read_usage(self, total: dict[str, Any]) -> None:
        # Both are counted among its input tokens.
        cached = count(total.get("cached_input_tokens"))
        written = count(total.get("cache_write_input_tokens"))
        tokens = {
            "input_tokens": max(0, count(total.get("input_tokens")) - cached - written),
            "cached_tokens": cached,
            "cache_write_tokens": written,
            "output_tokens": count(total.get("output_tokens")),
        }
        if self._is_recalling:
            self.tokens.start_session_at(tokens)
        else:
            self.tokens.raise_session_to(self._model, tokens)

    def _read_limits(self, limits: dict[str, Any]) -> None:
        for key, usual in (("primary", FIVE_HOURS), ("secondary", WEEK)):
            window = fields(limits.get(key))
            if isinstance(used := window.get("used_percent"), int | float) and 0 <= used < 1e6:
                # Some plans have only the weekly window, which is then the primary one.
                name = WEEK if count(window.get("window_minutes")) > _DAY_MINUTES else usual
                self.windows[name] = Window(used / 100, count(window.get("resets_at")))


def _permissions(setup: Setup) -> list[str]:
    """Its sandbox. The program needs its login, and the commands that it runs do not."""
    reach = REACH["codex"]
    login = reach.folder(os.environ) / reach.login
    # With a file to deny, it does not start if its own folder lies in a temporary one.
    is_in_sight = not setup.meter_url and os.path.exists(login)
    denied = f'{json.dumps(str(login), ensure_ascii=False)}="deny"' if is_in_sight else ""
    return [
        'default_permissions="lowtide"',
        f'permissions.lowtide={{extends=":workspace", filesystem={{{denied}}}, '
        f"network={{enabled={json.dumps(setup.has_network)}}}}}",
    ]
