"""OpenAI's format, which most providers speak: Chat Completions, Responses and embeddings."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from lowtide.admission.dialects import is_openais
from lowtide.admission.usage import FLEX, Usage
from lowtide.jobs.meter.wire.contents import USUAL_SEARCHES
from lowtide.jobs.meter.wire.interface import Answer, BuiltRequest, Question, WireFormat, text_of
from lowtide.jobs.meter.wire.reply import (
    TIER,
    Reply,
    ReplyReader,
    count_at,
    has_words,
    object_at,
    objects_in,
)
from lowtide.jobs.meter.wire.request import ModelRequest, Sending
from lowtide.jobs.meter.wire.streaming import chat_stream

_CHAT = "/chat/completions"
_IMAGE_TOKENS = 50_000  # OpenAI's dearest picture takes 48,169
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class _TieredRequest(ModelRequest):
    image_tokens = _IMAGE_TOKENS

    @property
    def leaves_tier_open(self) -> bool:
        return self._body.get(TIER) in (None, "auto")

    def _wishes(self, sending: Sending) -> dict[str, Any]:
        if sending.is_flex:
            return {TIER: FLEX}
        # Left open, the tier is the account's choice, which may be several times as dear.
        is_open = self.leaves_tier_open and TIER not in sending.allowed
        return {TIER: "default"} if sending.is_capped and is_open else {}


class ChatRequest(_TieredRequest):
    limit_fields = ("max_completion_tokens", "max_tokens")
    can_restream = True

    def new_reader(self) -> ReplyReader:
        return _ChatReader(is_stream=self.is_stream, hides_usage=self._needs_usage_chunk())

    def as_stream(self, reply: dict[str, Any]) -> bytes:
        return chat_stream(reply, with_usage=not self._needs_usage_chunk())

    def _usual_limit_field(self) -> str:
        return _chat_limit_field(self.model)

    def _wishes(self, sending: Sending) -> dict[str, Any]:
        wishes = super()._wishes(sending)
        if self._needs_usage_chunk():
            options = object_at(self._body, "stream_options")
            wishes["stream_options"] = options | {"include_usage": True}
        return wishes

    def _needs_usage_chunk(self) -> bool:
        """Whether we must ask for the usage of a stream, which the client does not expect."""
        return self.is_stream and not object_at(self._body, "stream_options").get("include_usage")


class ResponsesRequest(_TieredRequest):
    limit_fields = ("max_output_tokens",)
    usual_limit = 32_768  # These models reason first, and so need more.

    def new_reader(self) -> ReplyReader:
        return _ResponsesReader(is_stream=self.is_stream)

    def _limit_searches(self) -> dict[str, Any]:
        return {"max_tool_calls": USUAL_SEARCHES}


class EmbeddingsRequest(ModelRequest):
    def new_reader(self) -> ReplyReader:
        return _ChatReader(is_stream=self.is_stream, hides_usage=False)  # a chat without choices


class OpenAI(WireFormat):
    name = "openai"
    url_variable = "OPENAI_BASE_URL"
    key_variable = "OPENAI_API_KEY"

    paid: ClassVar[Mapping[str, type[ModelRequest]]] = {
        _CHAT: ChatRequest,
        "/responses": ResponsesRequest,
        "/embeddings": EmbeddingsRequest,
    }
    free = re.compile(r"GET /models(/\w[\w.:-]*)?|POST /responses/input_tokens")

    key_header = "authorization"
    account_headers = frozenset({"openai-organization", "openai-project"})

    def show_key(self, key: str) -> str:
        return f"Bearer {key}"

    def read_key(self, shown: str) -> str:
        return shown.partition(" ")[2]

    def build(self, question: Question) -> BuiltRequest:
        model, schema = question.model, question.schema
        turns = [{"role": "system", "content": question.system}] if question.system else []
        turns.append({"role": "user", "content": question.prompt})
        body = {"model": model, "messages": turns, _chat_limit_field(model): question.limit}
        if schema and question.sends_schema:
            named = {"name": "answer", "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        elif schema and schema.get("type") == "object":
            body["response_format"] = {"type": "json_object"}
        return BuiltRequest(_CHAT, {}, {**body, **question.parameters})

    def read_answer(self, reply: Any) -> Answer:
        choice = reply["choices"][0]
        if refusal := choice["message"].get("refusal"):
            return Answer(str(refusal), "refusal")
        return Answer(text_of(choice["message"]["content"]), choice.get("finish_reason"))

    def cannot_pay(self, message: str) -> Reply:
        """Codex stops at once only on this 429."""
        return self._error(429, "insufficient_quota", message)

    def will_not_pass(self, message: str) -> Reply:
        return self._error(400, "invalid_request_error", message)

    def _error_body(self, kind: str, message: str) -> dict[str, Any]:
        return {"error": {"type": kind, "message": message, "code": kind}}


class _ChatReader(ReplyReader):
    def __init__(self, *, is_stream: bool, hides_usage: bool) -> None:
        super().__init__(is_stream=is_stream)
        self._hides_usage = hides_usage

    def _read_event(self, event: dict[str, Any]) -> None:
        choices = objects_in(event.get("choices"))
        self.has_output |= any(has_words(choice.get("delta")) for choice in choices)
        endings = [choice.get("finish_reason") for choice in choices]
        # Moonshot puts a stream's usage on its last choice.
        usage = next(filter(None, (part.get("usage") for part in [event, *choices])), None)
        self._note(event, event | {"usage": usage}, endings, is_last=event.get("choices") == [])

    def _is_for_client(self, event: dict[str, Any]) -> bool:
        # Code that reads choices[0] of each chunk would break on the one that we asked for.
        return not (self._hides_usage and event.get("usage") and not event.get("choices"))

    def _usage(self, counts: dict[str, Any]) -> Usage:
        return _usage(counts, searches=0)


class _ResponsesReader(ReplyReader):
    _searches = 0

    def _read_event(self, event: dict[str, Any]) -> None:
        kind, whole = event.get("type"), object_at(event, "response") or event
        self.has_output |= "item" in event or has_words(event.get("delta"))
        self.has_failed |= kind == "response.failed"
        if kind in _LAST_EVENTS or not self.is_stream:
            output = objects_in(whole.get("output"))
            self._searches = sum(map(_is_paid_search, output))
            if isinstance(whole.get("id"), str) and whole.get("truncation") != "auto":
                self.follow_id = whole["id"]
        ending = object_at(whole, "incomplete_details").get("reason")
        self._note(event, whole, [ending], is_last=kind in _LAST_EVENTS)

    def _usage(self, counts: dict[str, Any]) -> Usage:
        return _usage(counts, searches=self._searches)


def _is_paid_search(item: dict[str, Any]) -> bool:
    is_free = object_at(item, "action").get("type") in ("open_page", "find", "find_in_page")
    return item.get("type") == "web_search_call" and not is_free


def _usage(counts: dict[str, Any], *, searches: int) -> Usage:
    """Chat and Responses name the same counts differently, and providers mix the two."""
    given = count_at(counts, "prompt_tokens") or count_at(counts, "input_tokens")
    details = counts.get("prompt_tokens_details") or counts.get("input_tokens_details")
    cached = count_at(details, "cached_tokens") or count_at(counts, "prompt_cache_hit_tokens")
    cached = cached or count_at(counts, "cached_tokens")
    written = count_at(details, "cache_write_tokens")
    by_lifetime = object_at(details, "cache_write_tokens_details")
    long = min(written, count_at(by_lifetime, "ttl_12h_tokens"))
    output = count_at(counts, "completion_tokens") or count_at(counts, "output_tokens")
    return Usage(
        input_tokens=max(0, given - cached - written),
        cached_tokens=cached,
        # Some providers leave a model's reasoning out of its output, but not out of the total.
        output_tokens=max(output, count_at(counts, "total_tokens") - max(given, cached + written)),
        cache_write_tokens=written - long,
        long_cache_write_tokens=long,
        web_searches=searches,
    )


def _chat_limit_field(model: str) -> str:
    return "max_completion_tokens" if is_openais(model) else "max_tokens"
