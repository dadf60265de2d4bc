"""Reading a provider's reply as it passes: what it used, and whether it was cut at its limit."""

from contextlib import suppress
from typing import Any

from lowtide.admission.usage import Usage
from lowtide.base.errors import UsageError
from lowtide.base.loose_json import parse_object
from lowtide.jobs.in_job.reporting import MOST_TOKENS, parse_model
from lowtide.jobs.meter.proxy.request import Format

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class ReplyReader:
    """Passes on each line as soon as it is whole, which is when a client can first use it."""

    def __init__(self, format_: Format, *, is_stream: bool, hides_usage: bool) -> None:
        self.is_stream = is_stream
        self.is_final = False  # the usage is the provider's last word
        self.is_at_limit = False
        self.has_failed = False  # an error followed the status 200
        self.output_bytes = 0  # of what the model has written in a stream so far
        self.model: str | None = None
        self._format, self._hides_usage = format_, hides_usage
        self._counts: dict[str, Any] = {}
        self._searches = 0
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
            self._read_event(parse_object(b"".join(self._whole)) or {})
            self.is_final = bool(self._counts)
        return lines

    @property
    def usage(self) -> Usage | None:
        counts = self._counts
        if not counts:
            return None
        if self._format == "messages":
            return _messages_usage(counts)
        total = _count(counts, "prompt_tokens") or _count(counts, "input_tokens")
        details = counts.get("prompt_tokens_details") or counts.get("input_tokens_details")
        cached = _count(details, "cached_tokens") or _count(counts, "prompt_cache_hit_tokens")
        written = _count(details, "cache_write_tokens")
        long = min(written, _count(_field(details, "cache_write_tokens_details"), "ttl_12h_tokens"))
        output = _count(counts, "completion_tokens") or _count(counts, "output_tokens")
        return Usage(
            input_tokens=max(0, total - cached - written),
            cached_tokens=cached,
            # Some providers leave a model's reasoning out of its output, but not out of the total.
            output_tokens=max(
                output, _count(counts, "total_tokens") - max(total, cached + written)
            ),
            cache_write_tokens=written - long,
            long_cache_write_tokens=long,
            web_searches=self._searches,
        )

    def _read_line(self, line: bytes) -> bool:
        """Whether the client should get it."""
        if not line.startswith(b"data:"):
            return True
        event = parse_object(line[5:]) or {}
        self._read_event(event)
        if line[5:].strip() == b"[DONE]":
            self.is_final = bool(self._counts)
        # Code that reads choices[0] of each chunk would break on the one that we asked for.
        return not (self._hides_usage and event.get("usage") and not event.get("choices"))

    def _read_event(self, event: dict[str, Any]) -> None:
        kind, delta = event.get("type"), event.get("delta")
        whole = _field(event, "response") or _field(event, "message") or event
        if isinstance(usage := whole.get("usage"), dict):
            # Anthropic's counts are running totals, in which a null leaves the earlier value.
            self._counts |= {name: value for name, value in usage.items() if value is not None}
        if not self.model:
            with suppress(UsageError):
                self.model = parse_model(whole.get("model"))
        reasons = [whole.get("stop_reason"), _field(event, "delta").get("stop_reason")]
        reasons.append(_field(whole, "incomplete_details").get("reason"))
        for choice in _dicts(event.get("choices")):
            self.output_bytes += _size(choice.get("delta"))
            reasons.append(choice.get("finish_reason"))
        self.output_bytes += _size(delta)
        self.is_at_limit |= any(r in ("length", "max_tokens", "max_output_tokens") for r in reasons)
        self.has_failed |= kind in ("error", "response.failed") or bool(event.get("error"))
        if self._format == "responses" and (kind in _LAST_EVENTS or not self.is_stream):
            output = _dicts(whole.get("output"))
            self._searches = sum(item.get("type") == "web_search_call" for item in output)
        # Some providers put the usage so far on every chunk, so it is final only with an end.
        is_last = kind in _LAST_EVENTS or any(reasons) or event.get("choices") == []
        self.is_final |= is_last and isinstance(event.get("usage") or whole.get("usage"), dict)


def _messages_usage(counts: dict[str, Any]) -> Usage:
    # The tokens of compacting the conversation are billed, but left out of the totals.
    compactions = [i for i in _dicts(counts.get("iterations")) if i.get("type") == "compaction"]

    def total(name: str) -> int:
        return sum(_count(part, name) for part in [counts, *compactions])

    written = total("cache_creation_input_tokens")
    long = min(written, _count(counts.get("cache_creation"), "ephemeral_1h_input_tokens"))
    return Usage(
        input_tokens=total("input_tokens"),
        cached_tokens=total("cache_read_input_tokens"),
        output_tokens=total("output_tokens"),
        cache_write_tokens=written - long,
        long_cache_write_tokens=long,
        web_searches=_count(counts.get("server_tool_use"), "web_search_requests"),
    )


def _field(fields: Any, name: str) -> dict[str, Any]:
    value = fields.get(name) if isinstance(fields, dict) else None
    return value if isinstance(value, dict) else {}


def _dicts(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _count(fields: Any, name: str) -> int:
    value = fields.get(name) if isinstance(fields, dict) else None
    return int(value) if isinstance(value, int | float) and 0 < value <= MOST_TOKENS else 0


def _size(delta: Any) -> int:
    if isinstance(delta, str):
        return len(delta.encode(errors="replace"))
    if isinstance(delta, dict):
        return sum(_size(value) for name, value in delta.items() if name not in ("type", "role"))
    return sum(map(_size, delta)) if isinstance(delta, list) else 0
