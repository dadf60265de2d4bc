"""Reading a provider's reply as it passes: what it used, and whether it was cut at its limit."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple, Protocol

from lowtide.admission.usage import Usage
from lowtide.base.errors import UsageError
from lowtide.base.loose_json import parse_object
from lowtide.base.units import MOST_MONEY
from lowtide.jobs.in_job.reporting import MOST_TOKENS, parse_model

# Why a model stopped. A gateway may pass on the word of another format than it speaks.
CUT_ENDINGS = ("length", "max_tokens", "max_output_tokens")
# Hosts have many words for a good end, so it is the bad ones that are listed.
BAD_ENDINGS = (
    *CUT_ENDINGS,
    *("model_length", "model_context_window_exceeded", "pause_turn"),
    *("refusal", "content_filter", "sensitive", "safety", "recitation", "guardrail_intervened"),
    *("tool_calls", "tool_use", "function_call"),
    *("error", "network_error", "abort", "insufficient_system_resource"),
)

TIER = "service_tier"
# The fields of a request or a reply that change the price of tokens, with the values that do not.
_STANDARD_OPTIONS = {
    TIER: ("auto", "default", "standard", "standard_only", "on_demand", "scale"),
    "speed": ("standard",),
    "inference_geo": ("global", "not_available"),
}


class Reply(NamedTuple):
    """A provider's, or the meter's own in its place."""

    status: int
    body: bytes
    headers: Mapping[str, str] = {}


class Listener(Protocol):
    """Takes a reply piece by piece."""

    async def begin(self, reply: Reply) -> None:
        """Its status and headers."""

    async def write(self, data: bytes) -> None: ...


class ReplyReader(ABC):
    """Passes on each line as soon as it is whole, which is when a client can first use it.

    A subclass knows its format's events. A reply that is not streamed counts as one event.
    """

    def __init__(self, *, is_stream: bool) -> None:
        self.is_stream = is_stream
        self.is_final = False  # the usage is the provider's last word
        self.is_at_limit = False
        self.has_failed = False  # an error followed the status 200
        self.has_output = False  # a stream has shown that the model is at work
        self.model: str | None = None
        self.follow_id: str | None = None  # for a later call, if the usage covers all before it
        self._has_ended = False
        self._tier: str | None = None
        self._error: dict[str, Any] | None = None
        self._counts: dict[str, Any] = {}
        self._partial: list[bytes] = []
        self._whole: list[bytes] = []

    def feed(self, chunk: bytes) -> bytes:
        """What to pass on now. An empty chunk is the end."""
        if chunk and b"\n" not in chunk:
            self._partial.append(chunk)
            return b""
        cut = chunk.rfind(b"\n") + 1
        lines, self._partial = b"".join([*self._partial, chunk[:cut]]), [chunk[cut:]]
        if self.is_stream:
            return b"".join([line for line in lines.splitlines(True) if self._read_line(line)])
        self._whole.append(lines)
        if not chunk:
            self._read_event(event := parse_object(b"".join(self._whole)) or {})
            self._has_ended = bool(event)
            self.is_final = bool(self._counts)
        return lines

    def name_tier(self, tier: str) -> None:
        """Where the way that it came by decides its price, whatever it says itself."""
        self._tier = tier

    @property
    def is_whole(self) -> bool:
        """Whether it has come to its end, with no error on the way."""
        return (self.is_final or self._has_ended) and not self.has_failed

    @property
    def usage(self) -> Usage | None:
        return self._usage(self._counts) if self._counts else None

    @property
    def other_attempts(self) -> list[Usage]:
        """What is billed besides `usage`, each with its model if that is another."""
        return []

    @property
    def options(self) -> dict[str, str]:
        """Those that it was served with, where they change the price."""
        # Anthropic names a tier among the counts, but its dear one is paid for in advance.
        return options_in(self._counts | {TIER: self._tier})

    @property
    def stated_cost(self) -> Decimal | None:
        cost = _money_at(self._counts, "cost")
        if cost is None or not self._counts.get("is_byok"):
            return cost
        # With the user's own key behind it, OpenRouter's cost is only its fee.
        upstream = _money_at(object_at(self._counts, "cost_details"), "upstream_inference_cost")
        return None if upstream is None else cost + upstream

    @property
    def refusal(self) -> dict[str, Any] | None:
        """The error that came in place of a reply, before anything was used."""
        return None if self._counts or self.has_output else self._error

    @abstractmethod
    def _read_event(self, event: dict[str, Any]) -> None:
        """Calls `_note`, and sets `has_output`."""

    @abstractmethod
    def _usage(self, counts: dict[str, Any]) -> Usage: ...

    def _is_for_client(self, event: dict[str, Any]) -> bool:
        return True

    def _note(
        self, event: dict[str, Any], whole: dict[str, Any], endings: list[Any], *, is_last: bool
    ) -> None:
        """`whole` is the part of the event that has the shape of a reply that is not streamed."""
        if isinstance(usage := whole.get("usage"), dict):
            # The counts are running totals, in which a null leaves the earlier value.
            self._counts |= {name: value for name, value in usage.items() if value is not None}
        self._tier = whole.get(TIER) or self._tier  # The first events only repeat the request's.
        self.model = self.model or model_at(whole)
        self._has_ended |= any(endings)
        self.is_at_limit |= any(ending in CUT_ENDINGS for ending in endings)
        self.has_failed |= event.get("type") == "error" or bool(event.get("error"))
        if event.get("error") and not event.get("choices"):
            self._error = event
        # Some providers put the usage so far on every event, so it is final only with an end.
        if is_last or any(endings):
            self.is_final |= isinstance(event.get("usage") or usage, dict)

    def _read_line(self, line: bytes) -> bool:
        """Whether the client should get it."""
        if not line.startswith(b"data:"):
            return True
        event = parse_object(line[5:]) or {}
        self._read_event(event)
        if line[5:].strip() == b"[DONE]":
            self.is_final = bool(self._counts)
        return self._is_for_client(event)


def object_at(fields: Any, name: str) -> dict[str, Any]:
    value = fields.get(name) if isinstance(fields, dict) else None
    return value if isinstance(value, dict) else {}


def objects_in(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def count_at(fields: Any, name: str) -> int:
    value = fields.get(name) if isinstance(fields, dict) else None
    return (
        int(value) if value and isinstance(value, int | float) and 0 < value <= MOST_TOKENS else 0
    )


def model_at(fields: dict[str, Any]) -> str | None:
    with suppress(UsageError):
        return parse_model(fields.get("model"))
    return None


def has_words(delta: Any) -> bool:
    """Whether the model wrote anything in this piece of a stream."""
    if isinstance(delta, dict):
        return any(value for name, value in delta.items() if name not in ("type", "role"))
    return bool(delta)


def options_in(fields: Mapping[str, Any]) -> dict[str, str]:
    return {
        name: str(fields[name])[:40]
        for name, standard in _STANDARD_OPTIONS.items()
        if fields.get(name) and fields[name] not in standard
    }


def _money_at(fields: dict[str, Any], name: str) -> Decimal | None:
    value = fields.get(name)
    return (
        Decimal(str(value))
        if isinstance(value, int | float) and 0 <= value <= float(MOST_MONEY)
        else None
    )
