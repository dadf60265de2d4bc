"""A model call as its client sent it: the most that it can use, and how to lower that."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal

from lowtide.base.errors import UsageError
from lowtide.jobs.in_job.reporting import parse_model

Format = Literal["chat", "responses", "messages", "embeddings"]

_LIMIT_FIELDS: dict[Format, tuple[str, ...]] = {
    "chat": ("max_completion_tokens", "max_tokens"),
    "responses": ("max_output_tokens",),
    "messages": ("max_tokens",),
    "embeddings": (),
}
# A token is at least a byte, and the providers add prompts of their own, more so with tools.
_OVERHEAD_TOKENS, _TOOLS_OVERHEAD_TOKENS = 32, 1000
# Providers scale a picture down, so its size in bytes says nothing. OpenAI's dearest is 48,169.
_IMAGE_TOKENS = {"messages": 8_000, "chat": 50_000, "responses": 50_000}
_SEARCH_TOKENS, _USUAL_SEARCHES = 20_000, 10
_LOWEST_LIMIT = 256

_IMAGES = ("image", "image_url", "input_image", "computer_screenshot")
_UNSEEN_PARTS = ("file", "input_file", "document", "item_reference", "container_upload")
_UNSEEN_FIELDS = ("previous_response_id", "conversation", "prompt", "container")
# Tools that the client runs itself. The provider charges for the others, or loops on them.
_OWN_TOOLS = re.compile(
    r"function|custom|namespace|local_shell|shell|apply_patch|tool_search.*|computer.*"
    r"|(bash|text_editor|memory)_\d+"
)
_USUAL = {  # any other value has another price
    "service_tier": ("auto", "default", "standard_only", "flex"),
    "speed": ("standard",),
    "inference_geo": ("global",),
    "background": (False,),
    "modalities": (["text"],),
    "audio": (),
    "mcp_servers": ([],),
    "web_search_options": (),
}


class ModelRequest:
    """Raises UsageError for a body that is no such request."""

    def __init__(self, format_: Format, data: bytes) -> None:
        self.format = format_
        self._data = data
        try:
            body = json.loads(data)
            self._body: dict[str, Any] = body
            self.model: str = parse_model(body["model"]) or ""
            self._read(body)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise UsageError(f"The meter cannot read this request: {cause}") from None

    def _read(self, body: dict[str, Any]) -> None:
        self.is_stream = bool(body.get("stream"))
        self.choices = _whole(body, "n") or 1
        limits = [_whole(body, name) for name in _LIMIT_FIELDS[self.format]]
        self.limit = max((limit for limit in limits if limit is not None), default=None)
        # A model's thinking counts towards the limit, which must be above the budget for it.
        self.floor = _LOWEST_LIMIT + (_whole(body.get("thinking") or {}, "budget_tokens") or 0)
        self.may_write_long_cache = b'ttl"' in self._data or b"cache_retention" in self._data
        self.unpriced = [
            f"{name} = {body[name]!r:.40}"
            for name, usual in _USUAL.items()
            if body.get(name) is not None and body[name] not in usual
        ]

        size, self.searches = len(self._data), 0
        extra = _OVERHEAD_TOKENS + (_TOOLS_OVERHEAD_TOKENS if body.get("tools") else 0)
        self.has_unseen_input = any(body.get(name) for name in _UNSEEN_FIELDS)
        images = 0
        for part in _parts([body.get("messages"), body.get("input"), body.get("system")]):
            kind = part.get("type")
            if kind in _IMAGES:
                size, images = size - len(json.dumps(part)) + 64, images + 1
            elif kind in _UNSEEN_PARTS or (kind is None and part.keys() == {"id"}):
                self.has_unseen_input = True
            elif kind == "input_audio":
                self.unpriced.append("audio")
        for tool in body.get("tools") or []:
            kind = tool.get("type") or "custom"
            if kind.startswith("web_search"):
                most = _whole(tool, "max_uses") or _whole(body, "max_tool_calls")
                self.searches += most or _USUAL_SEARCHES
            elif not _OWN_TOOLS.fullmatch(kind) or "container" in str(tool.get("environment")):
                self.unpriced.append(f"the hosted tool {kind!r:.40}")
        size = max(size, 0)
        extra += images * _IMAGE_TOKENS.get(self.format, 0) + self.searches * _SEARCH_TOKENS
        self.most_input = size + extra
        self.likely_input = size // 3 + images * 1500

    @property
    def needs_usage_chunk(self) -> bool:
        """Whether we must ask for the usage of a stream, which the client does not expect."""
        options = self._body.get("stream_options")
        is_asked = isinstance(options, dict) and options.get("include_usage")
        return self.format == "chat" and self.is_stream and not is_asked

    def to_send(self, limit: int | None) -> bytes:
        """The very bytes that came, unless something has to change."""
        changes = self._limit_changes(limit)
        if self.needs_usage_chunk:
            options = self._body.get("stream_options")
            others = options if isinstance(options, dict) else {}
            changes["stream_options"] = others | {"include_usage": True}
        if not changes:
            return self._data
        return json.dumps(self._body | changes, separators=(",", ":")).encode()

    def _limit_changes(self, limit: int | None) -> dict[str, Any]:
        names = _LIMIT_FIELDS[self.format]
        named = [name for name in names if self._body.get(name) is not None]
        model = self.model.lower().rpartition("/")[2]
        # DeepSeek ignores the newer name without a word, and OpenAI's newer models refuse the old.
        if self.format == "chat" and model.startswith("deepseek") and "max_tokens" not in named:
            limit, named = limit or self.limit, [*named, "max_tokens"]
        elif not named:
            named = [chat_limit_field(self.model)] if self.format == "chat" else list(names)
        if limit is None:
            return {}
        return {name: min(limit, self._body.get(name) or limit) for name in named}


def chat_limit_field(model: str) -> str:
    is_openai = re.match(r"gpt-|o\d", model.lower().rpartition("/")[2])
    return "max_completion_tokens" if is_openai else "max_tokens"


def _whole(fields: dict[str, Any], name: str) -> int | None:
    value = fields.get(name)
    if value is not None and (type(value) is not int or not 0 <= value <= 10**9):
        raise ValueError(f"{name} is {value!r:.40}, and must be a whole number.")
    return value


def _parts(value: Any) -> Iterator[dict[str, Any]]:
    """Messages and their parts, but not the arguments of tool calls, which may look like any."""
    if isinstance(value, list):
        for item in value:
            yield from _parts(item)
    elif isinstance(value, dict):
        yield value
        yield from _parts([value.get("content"), value.get("output")])
