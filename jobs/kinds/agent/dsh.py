"""DeepSeek Harness. It exits 0 even on SIGTERM, so only a `turn_end` event counts."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lowtide.jobs.in_job.current import LINK_VARIABLE
from lowtide.jobs.in_job.reporting import parse_wait
from lowtide.jobs.kinds.agent.agent import Agent, Setup, count, describe_call, text
from lowtide.jobs.kinds.agent.refusals import (
    BAD_CREDENTIALS,
    OUT_OF_CREDIT,
    RATE_LIMITED,
    recognize_refusal,
)
from lowtide.jobs.kinds.agent.tools import SERVER

# Even with telemetry off, these upload the session log and the plugin list, and pay for a title.
_TALKATIVE_PLUGINS = (
    "session-log-deepseek",
    "plugin-package-inventory-deepseek",
    "session-title-llm",
)
# What these pay for is in none of its events.
_UNCOUNTED_PLUGINS = ("tool-subagent", "tool-subagent-fork", "tool-workflow", "web-search-deepseek")
_HOLDS = {
    "RATE_LIMIT": RATE_LIMITED,
    "QUOTA": OUT_OF_CREDIT,
    "ACCOUNT_QUOTA": OUT_OF_CREDIT,
    "AUTH": BAD_CREDENTIALS,
    "MISSING_CREDENTIAL": BAD_CREDENTIALS,
    "INVALID_CREDENTIAL": BAD_CREDENTIALS,
    "ACCOUNT_SIGN_IN_REQUIRED": BAD_CREDENTIALS,
    "ACCOUNT_TOKEN_INVALID": BAD_CREDENTIALS,
}


class Dsh(Agent):
    sdk = "anthropic"
    key_variable = "DEEPSEEK_API_KEY"
    # The addresses go with the key, or a key meant for a proxy would be sent to DeepSeek.
    variables = ("DEEPSEEK_API_KEY", "DEEPSEEK_BASE_URL", "DEEPSEEK_SEARCH_BASE_URL")
    _has_ended_turn = False

    def arguments(self, setup: Setup) -> list[str]:
        off = [*_TALKATIVE_PLUGINS, *(_UNCOUNTED_PLUGINS if setup.must_count_all else ())]
        changes: list[dict[str, Any]] = [{"id": id_, "disabled": True} for id_ in off]
        if setup.tools:
            server = {
                "serverName": SERVER,
                "transport": "stdio",
                "env": {LINK_VARIABLE: setup.link},
            }
            config = server | {"command": setup.tools[0], "args": setup.tools[1:]}
            client = {"id": f"mcp-{SERVER}", "name": "@deepseek-ai/dsh-mcp-client"}
            changes.append({"insert": [client | {"config": config}]})
        patch = Path(setup.scratch, "quiet.yml")
        patch.unlink(missing_ok=True)  # An earlier turn may have left a link in its place.
        patch.write_text(json.dumps(changes))
        return [
            *("--profile", "headless", "--patch", str(patch), *setup.extra),
            *(["--session-id", self.resumes] if self.resumes else []),
            *("--json", "-"),
        ]

    def environment(self, setup: Setup) -> Mapping[str, str]:
        return {
            "DSH_HOME": setup.scratch,
            "DSH_TELEMETRY_DISABLED": "1",
            "DSH_PERMISSION_MODE": "workspace-write",
        }

    def through_meter(self, environment: dict[str, str], url: str, token: str) -> dict[str, str]:
        return environment | {
            "DEEPSEEK_API_KEY": token,
            "DEEPSEEK_BASE_URL": url,
            "DEEPSEEK_SEARCH_BASE_URL": f"{url}/v1",
        }

    def keeps_session_in(self, scratch: str) -> bool:
        return Path(scratch, "sessions").is_dir()

    def read(self, event: dict[str, Any]) -> str:
        self.tells_of_sigterm |= event.get("type") == "final" and not self._has_ended_turn
        match event:
            case {"type": "session", "sessionId": str(session)}:
                self.session = session
            case {"type": "text", "text": str(said)}:
                self.answer, self.reports.worked = said, True
                return said
            case {"type": "final", "text": str(answer)} if answer and answer != self.answer:
                self.answer = answer
                return answer
            case {"type": "tool_call"}:
                self.reports.worked = True
                self.note_tool(event.get("callId"), has_ended=False)
                return describe_call(event.get("tool"), event.get("input"))
            case {"type": "tool_result"}:
                self.note_tool(event.get("callId"), has_ended=True)
                return text(event.get("result"))
            case {"type": "status", "phase": "step_end", "usage": dict(usage)}:
                self.reports.add(
                    {
                        "input_tokens": count(usage.get("inputTokens")),
                        "cached_tokens": count(usage.get("cacheReadTokens")),
                        "cache_write_tokens": count(usage.get("cacheWriteTokens")),
                        "output_tokens": count(usage.get("outputTokens")),
                    }
                )
            case {"type": "status", "phase": "turn_end", "reason": dict(reason)}:
                self._end_turn(reason)
        return ""

    def _end_turn(self, reason: dict[str, Any]) -> None:
        self._has_ended_turn = True
        self.completed = reason.get("kind") == "completed"
        match reason:
            case {"kind": "error", "error": dict(error)}:
                self.error = text(error.get("message")) or text(error.get("code"))
                known = _HOLDS.get(text(error.get("code")))
                hold = recognize_refusal(self.error, known)
                # Its codes can be trusted, except that a lack of money may come as a bad request.
                if hold and (known or hold.kind == "out_of_credit"):
                    wait_s = parse_wait(f"{count(error.get('providerRetryAfterMs'))}ms")
                    self.reports.hold = replace(hold, seconds=wait_s or hold.seconds)
            case {"kind": "max-tokens"}:
                self.error = "the model reached its output limit"
