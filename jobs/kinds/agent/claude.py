"""Claude Code. It calls a usage limit `subtype: success`, so `is_error` decides."""

import json
import os
import re
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lowtide.jobs.kinds.agent.agent import Agent, Setup, count, describe_call, fields, text
from lowtide.jobs.kinds.agent.reach import REACH
from lowtide.jobs.kinds.agent.refusals import (
    BAD_CREDENTIALS,
    OUT_OF_CREDIT,
    RATE_LIMITED,
    recognize_refusal,
)
from lowtide.jobs.kinds.agent.resets import seconds_until
from lowtide.jobs.kinds.agent.tools import SERVER
from lowtide.jobs.kinds.agent.verdict import read_verdict
from lowtide.jobs.kinds.agent.windows import FIVE_HOURS, WEEK, Window
from lowtide.jobs.meter.wire.refusals import SERVER_ERROR
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.model.session import Session
from lowtide.jobs.running.reports import Reports

# Left to itself, the sandbox is off, and steps aside when it cannot start or a command fails in it.
_SANDBOX = {
    "enabled": True,
    "failIfUnavailable": True,
    "allowUnsandboxedCommands": False,
    "autoAllowBashIfSandboxed": True,
}
# Lists in settings are merged, so only a managed setting can void the user's `excludedCommands`.
_MANAGED_SANDBOX = {"allowManagedExcludedCommandsOnly": True}
_OTHER_WAYS_TO_PAY = re.compile(
    r"ANTHROPIC_(AUTH_TOKEN|UNIX_SOCKET)|CLAUDE_CODE_OAUTH_\w+"
    r"|CLAUDE_CODE_USE_(BEDROCK|VERTEX|FOUNDRY|MANTLE|GATEWAY|ANTHROPIC_\w+)"
)
_HOLDS = {
    "rate_limit": RATE_LIMITED,
    "billing_error": OUT_OF_CREDIT,
    "authentication_failed": BAD_CREDENTIALS,
    "oauth_org_not_allowed": BAD_CREDENTIALS,
    "account_on_hold": BAD_CREDENTIALS,
    "verification_required": BAD_CREDENTIALS,
    "cloud_credential_error": BAD_CREDENTIALS,
}
_WINDOWS = {"five_hour": FIVE_HOURS, "seven_day": WEEK}
# It tries ten times, over minutes. A refusal that is over within these is not worth a hold.
_BRIEF_TRIES, _BRIEF_WAIT_MS = 2, 10_000


class Claude(Agent):
    sdk = "anthropic"
    variables = ("CLAUDE_CONFIG_DIR",)

    def __init__(self, reports: Reports, earlier: Session | None = None) -> None:
        super().__init__(reports, earlier)
        self._reply: tuple[str, str | None] = ("", None)  # the id and model of the one it streams
        self._results = 0
        self._closing = ""  # the answer with its verdict
        self._refusal: Hold | None = None
        self._resets_at = 0

    def arguments(self, setup: Setup) -> list[str]:
        capped = ["--disallowedTools=Agent,Workflow"] if setup.must_count_all else []
        if setup.allowance is not None:
            # It knows its own prices, so this holds even where the provider has no `price`.
            capped += ["--max-budget-usd", f"{max(float(setup.allowance), 1e-6):f}"]
        tools = []
        if setup.tools:
            server = {"command": setup.tools[0], "args": setup.tools[1:]}
            tools.append(f"--mcp-config={json.dumps({'mcpServers': {SERVER: server}})}")
            tools.append(f"--allowedTools=mcp__{SERVER}")
        return [
            *("--print", "--output-format", "stream-json", "--verbose"),
            "--include-partial-messages",  # Only these have a reply's final count of output.
            *("--permission-mode", "acceptEdits"),
            *("--settings", json.dumps({"sandbox": _sandbox(setup)})),
            "--allowedTools=Bash",  # It would decline what it cannot analyse, sandboxed or not.
            *("--managed-settings", json.dumps({"sandbox": _MANAGED_SANDBOX})),
            *capped,
            *tools,
            *([f"--resume={self.resumes}"] if self.resumes else []),
            *setup.extra,
        ]

    def environment(self, setup: Setup) -> Mapping[str, str]:
        return {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}

    def through_meter(self, environment: dict[str, str], url: str, token: str) -> dict[str, str]:
        kept = {k: v for k, v in environment.items() if not _OTHER_WAYS_TO_PAY.fullmatch(k)}
        # A key outranks the login. Without this, an address or key in its settings outranks both.
        return kept | {"CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1"}

    def prompt(self, task: bytes) -> bytes:
        """It would take a leading slash for one of its own commands."""
        return b"Your task:\n" + task if task.lstrip().startswith(b"/") else task

    def read(self, event: dict[str, Any]) -> str:
        self.session = text(event.get("session_id")) or self.session
        match event:
            case {"type": "assistant", "error": str(kind)}:  # written by the program, not the model
                self._refusal = _HOLDS.get(kind)
            case {"type": "assistant", "message": {"model": "<synthetic>"}}:
                pass
            case {"type": "assistant", "message": {"content": list(blocks)} as message}:
                is_own = not event.get("parent_tool_use_id")
                self._read_message(message, is_own=is_own)
                return "\n".join(filter(None, (self._read_block(b, is_own) for b in blocks)))
            case {"type": "stream_event", "event": {"type": "message_start", "message": dict(new)}}:
                self._read_message(new)
            case {"type": "stream_event", "event": {"type": "message_delta", "usage": dict(end)}}:
                # It may repeat the writes without their lifetimes, so only its start tells those.
                self.tokens.raise_to(*self._reply, _tokens(end) | {"cache_write_tokens": 0})
            case {"type": "user", "message": {"content": list(blocks)}}:
                return "\n".join(filter(None, map(self._read_tool_result, blocks)))
            case {"type": "system", "subtype": "api_retry"}:
                return self._read_retry(event)
            case {"type": "rate_limit_event", "rate_limit_info": dict(info)}:
                self._read_limits(info)
            case {"type": "result"}:
                self._read_use(event)
                return self._read_result(event)
        return ""

    def _read_message(self, message: dict[str, Any], *, is_own: bool = True) -> None:
        self.reports.worked, self._refusal, self.waits_out = True, None, None
        # Each block of a reply repeats its usage.
        reply = text(message.get("id")), text(message.get("model")) or None
        self.tokens.raise_to(*reply, _tokens(message.get("usage")))
        if is_own:
            self._reply = reply

    def _read_block(self, block: Any, is_own: bool) -> str:
        match block:
            case {"type": "text", "text": str(said)}:
                self.answer = said if is_own else self.answer
                return said
            case {"type": "tool_use"}:
                self.note_tool(block.get("id"), has_ended=False)
                return describe_call(block.get("name"), block.get("input"))
        return ""

    def _read_tool_result(self, block: Any) -> str:
        if "tool_use_id" in (block := fields(block)):
            self.note_tool(block["tool_use_id"], has_ended=True)
        return text(block.get("content"))

    def _read_retry(self, retry: dict[str, Any]) -> str:
        kind, wait_ms = text(retry.get("error")), count(retry.get("retry_delay_ms"))
        status, is_long = count(retry.get("error_status")), wait_ms > _BRIEF_WAIT_MS
        hold = _HOLDS.get(kind) if status < 500 else None
        if hold and (is_long or count(retry.get("attempt")) > _BRIEF_TRIES):
            is_told = is_long and hold == RATE_LIMITED
            self.waits_out = replace(hold, seconds=wait_ms / 1000) if is_told else hold
        return f"[retry] {kind} (HTTP {status or 'none'}); again in {wait_ms / 1000:.0f} s"

    def _read_limits(self, info: dict[str, Any]) -> None:
        # It says "rejected" also while paid extra usage serves its requests.
        extra_usage = text(info.get("overageStatus"))
        is_served = info.get("isUsingOverage") or extra_usage.startswith("allowed")
        is_rejected = info.get("status") == "rejected"
        self._resets_at = count(info.get("resetsAt")) if is_rejected and not is_served else 0
        nearest = {"utilization": 1, **info} if is_rejected else info
        windows = {text(info.get("rateLimitType")): nearest, **fields(info.get("unifiedWindows"))}
        for key, name in _WINDOWS.items():
            window = fields(windows.get(key))
            if isinstance(used := window.get("utilization"), int | float):
                self.windows[name] = Window(used, count(window.get("resetsAt")))

    def _read_use(self, result: dict[str, Any]) -> None:
        """The cost and `modelUsage` are running totals, and include its subagents."""
        usages = {
            model or None: fields(it) for model, it in fields(result.get("modelUsage")).items()
        }
        by_model = {model: _model_tokens(used) for model, used in usages.items()}
        self._results += 1
        if not (by_model or self._reply[0]):  # `usage` is of this turn, and adds to the others
            self.tokens.raise_to(f"turn {self._results}", None, _tokens(result.get("usage")))
        costs = {model: used.get("costUSD") for model, used in usages.items()}
        self.tokens.take_own_totals(by_model, result.get("total_cost_usd"), costs)

    def _read_result(self, result: dict[str, Any]) -> str:
        message, subtype = text(result.get("result")), text(result.get("subtype"))
        is_good = subtype == "success" and not result.get("is_error")
        verdict = read_verdict(message if is_good else "")
        if verdict.done or verdict.blocked:
            self._closing = message
        # A background command that ends after the verdict starts one more turn.
        if is_good or self._closing:
            self.completed, self.failed_later = True, not is_good
            self.answer, self.error = self._closing or message, ""
            return "" if is_good else message
        errors = result.get("errors")
        reasons = [message, *map(text, errors if isinstance(errors, list) else [])]
        self.completed = False
        self.error = "; ".join(dict.fromkeys(filter(None, reasons))) or subtype.replace("_", " ")
        self.reports.hold = self._hold_for(count(result.get("api_error_status")))
        return self.error

    def _hold_for(self, status: int) -> Hold | None:
        if status >= 500:
            return SERVER_ERROR
        hold = recognize_refusal(f"{status} {self.error}", self._refusal)
        left_s = seconds_until(self._resets_at, time.time())
        return replace(hold, seconds=left_s) if hold and left_s and status != 401 else hold


def _sandbox(setup: Setup) -> dict[str, Any]:
    """The program needs its login, and the commands that it runs do not."""
    reach = REACH["claude"]
    logins = [reach.folder(os.environ) / name for name in (reach.login, reach.settings)]
    own = {"filesystem": {"denyRead": [*map(str, logins), *reach.beside_login]}}
    return _SANDBOX | own | ({"network": {"allowedDomains": ["*"]}} if setup.has_network else {})


def _tokens(usage: Any) -> dict[str, int]:
    usage = fields(usage)
    written = count(usage.get("cache_creation_input_tokens"))
    for_long = count(fields(usage.get("cache_creation")).get("ephemeral_1h_input_tokens"))
    return {
        "input_tokens": count(usage.get("input_tokens")),
        "cached_tokens": count(usage.get("cache_read_input_tokens")),
        "output_tokens": count(usage.get("output_tokens")),
        "cache_write_tokens": max(0, written - for_long),
        "long_cache_write_tokens": for_long,
    }


def _model_tokens(used: dict[str, Any]) -> dict[str, int]:
    for_long = count(used.get("cacheCreationEphemeral1hInputTokens"))
    return {
        "input_tokens": count(used.get("inputTokens")),
        "cached_tokens": count(used.get("cacheReadInputTokens")),
        "output_tokens": count(used.get("outputTokens")),
        "cache_write_tokens": max(0, count(used.get("cacheCreationInputTokens")) - for_long),
        "long_cache_write_tokens": for_long,
    }
