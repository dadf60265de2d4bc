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
