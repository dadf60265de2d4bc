"""How providers differ, as replies that they were seen or are documented to give.

The meter and the agents are both held to this one table.
"""

import json
from typing import Any, NamedTuple


class Refusal(NamedTuple):
    status: int
    body: Any
    kind: str | None  # of the hold that it calls for
    seconds: float | None = None  # where the meter can tell
    headers: dict[str, str] = {}  # noqa: RUF012

    @property
    def retold(self):
        """As an agent passes it on."""
        return f"unexpected status {self.status}: {json.dumps(self.body)}"


def error(message, **fields):
    return {"error": {"message": message, **fields}}


REFUSALS = {
    "openai: no credit": Refusal(
        429, error("You exceeded your current quota.", code="insufficient_quota"), "out_of_credit"
    ),
    "openai: one request is over a minute's tokens": Refusal(
        429, error("Request too large for m", code="rate_limit_exceeded"), None
    ),
    "anthropic: overloaded": Refusal(529, error("Overloaded", type="overloaded_error"), "outage"),
    "anthropic: a fault of its own": Refusal(500, error("Internal", type="api_error"), "outage", 0),
    "anthropic: no credit": Refusal(400, error("Your credit balance is too low"), "out_of_credit"),
    "alibaba: tokens a minute": Refusal(
        429,
        error(
            "You exceeded your current quota. See: https://example.com/error-code#token-limit",
            code="insufficient_quota",
        ),
        "rate_limited",
        10,
    ),
    "alibaba: unpaid": Refusal(400, error("Access denied.", code="Arrearage"), "out_of_credit"),
    "openrouter: too much in flight": Refusal(
        402,
        error("Retry shortly.", code=402, metadata={"limit_source": "openrouter_in_flight_budget"}),
        "rate_limited",
        2,
        {"retry-after": "2"},
    ),
    "openrouter: one request is too dear": Refusal(
        402,
        error(
            "This request requires more credits, or fewer max_tokens. "
            "You requested up to 32768 tokens, but can only afford 27342."
        ),
        None,
    ),
    "openrouter: the key's budget": Refusal(
        403, error("Key limit exceeded (total limit).", code=403), "out_of_credit"
    ),
    "openrouter: a blocked prompt": Refusal(
        403, error("Your input was flagged", code=403, metadata={"flagged_input": "hi"}), None
    ),
    "xai: wrong key": Refusal(
        400, {"error": "Incorrect API key provided: xa***89."}, "bad_credentials"
    ),
    "xai: no credit": Refusal(
        429, {"error": "Your team has used all available credits."}, "out_of_credit"
    ),
    "gemini: wrong key": Refusal(
        400, [error("API key not valid.", code=400, status="INVALID_ARGUMENT")], "bad_credentials"
    ),
    "gemini: monthly cap": Refusal(
        429,
        [error("Your project has exceeded its monthly spending cap.", status="RESOURCE_EXHAUSTED")],
        "out_of_credit",
    ),
    "z.ai: no credit": Refusal(429, error("Please recharge.", code="1113"), "out_of_credit"),
}


class Billed(NamedTuple):
    """At 1 in, 0.1 cached and 10 out for a million tokens. The model `dear` costs twice that."""

    path: str
    events: list[Any]  # more than one make a stream
    cost: str
    is_estimate: bool = False
    settings: dict[str, Any] = {}  # noqa: RUF012
    request: dict[str, Any] = {}  # noqa: RUF012


def used(given, output, **more):
    return {"input_tokens": given, "output_tokens": output, **more}


def _ended(path, usage, cost, *rest, **fields):
    return Billed(path, [{"usage": usage, **fields}], cost, *rest)


def _attempts(*iterations, cost, is_estimate=False):
    return _ended("/messages", used(0, 3000, iterations=iterations), cost, is_estimate)


_CHAT, _OPENROUTER = "/chat/completions", {"dialect": "openrouter"}
_BYOK = {"is_byok": True, "cost_details": {"upstream_inference_cost": 0.02}}
_ACTIONS = ("search", "open_page", "find_in_page")
USAGES = {
    "anthropic: a fallback after a decline": _attempts(
        used(0, 30_000, type="message", model="m"),
        used(0, 3000, type="fallback_message", model="dear"),
        cost="0.36",
    ),
    "anthropic: a decline before any output": _attempts(
        used(1000, 0, type="message", model="m"),
        used(0, 3000, type="fallback_message", model="n"),
        cost="0.031",
        is_estimate=True,
    ),
    "anthropic: a loop of tools": _attempts(
        used(0, 1000, type="message", model="m"), used(0, 2000, type="message"), cost="0.03"
    ),
    "anthropic: compaction": _attempts(
        used(1000, 1000, type="compaction"), used(0, 3000, type="message"), cost="0.041"
    ),
    "anthropic: a workspace in the US": _ended(
        "/messages", used(0, 1000, inference_geo="us"), "0.011", True
    ),
    "anthropic: prepaid priority": _ended(
        "/messages", used(0, 1000, service_tier="priority", inference_geo="not_available"), "0.01"
    ),
    "openai: a project that is fast by default": _ended(
        _CHAT, used(0, 30_000), "0.75", True, service_tier="priority"
    ),
    "openai: flex": _ended(
        _CHAT, used(0, 30_000), "0.15", False, {"dialect": "openai"}, service_tier="flex"
    ),
    "openai: flex is asked for, and not served": Billed(
        "/responses",
        [
            {"type": "response.created", "response": {"service_tier": "flex"}},
            {
                "type": "response.completed",
                "response": {"service_tier": "default", "usage": used(0, 30_000)},
            },
        ],
        "0.30",
        settings={"dialect": "openai"},
    ),
    "openai: one search and two looks": _ended(
        "/responses",
        used(1000, 0),
        "0.011",
        output=[{"type": "web_search_call", "action": {"type": kind}} for kind in _ACTIONS],
    ),
    "groq: flex is no cheaper": _ended(
        _CHAT, used(0, 30_000), "0.30", False, {"dialect": "groq"}, service_tier="flex"
    ),
    "unknown: flex may be no cheaper": _ended(
        _CHAT, used(0, 30_000), "0.30", True, service_tier="flex"
    ),
    "openrouter: a stated cost": _ended(
        _CHAT, used(0, 1000, cost=0.004), "0.004", False, _OPENROUTER
    ),
    "openrouter: the user's own key": _ended(
        _CHAT, used(0, 1000, cost=0.001, **_BYOK), "0.021", False, _OPENROUTER
    ),
    "openrouter: online": _ended(_CHAT, used(1000, 0), "0.011", False, {}, {"model": "m:online"}),
    "openrouter: the web plugin": _ended(
        _CHAT, used(1000, 0), "0.011", False, {}, {"plugins": [{"id": "web"}]}
    ),
    "unknown: a higher stated cost": _ended(_CHAT, used(0, 1000, cost=0.03), "0.03", True),
    "unknown: a lower stated cost": _ended(_CHAT, used(0, 1000, cost=0.001), "0.01"),
    "moonshot: usage on the choice": Billed(
        _CHAT,
        [
            {"choices": [{"delta": {"content": "Hi"}}]},
            {"choices": [{"finish_reason": "stop", "usage": used(1000, 100)}]},
        ],
        "0.002",
    ),
    "moonshot: cached tokens": _ended(_CHAT, used(1000, 100, cached_tokens=900), "0.00119"),
    "xai: reasoning only in the total": _ended(_CHAT, used(0, 100, total_tokens=1000), "0.01"),
}


def chat(content, ending="stop"):
    return {"choices": [{"message": {"content": content}, "finish_reason": ending}]}


# Each says "good".
ANSWERS = {
    "mistral: in parts": chat(
        [
            {"type": "thinking", "thinking": [{"type": "text", "text": "hmm"}]},
            {"type": "text", "text": "go"},
            {"type": "text", "text": "od"},
        ]
    ),
    "together: ends with eos": chat("good", "eos"),
    "open models: thinking first": chat("<think>\nlet me see\n</think>\n\ngood"),
}
