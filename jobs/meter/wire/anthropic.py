"""Anthropic's format: Messages."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from lowtide.admission.usage import Usage
from lowtide.jobs.meter.wire.contents import USUAL_SEARCHES, is_search
from lowtide.jobs.meter.wire.interface import Answer, BuiltRequest, Question, WireFormat, text_of
from lowtide.jobs.meter.wire.listed import REQUEST
from lowtide.jobs.meter.wire.reply import (
    Reply,
    ReplyReader,
    count_at,
    has_words,
    model_at,
    object_at,
    objects_in,
)
from lowtide.jobs.meter.wire.request import ModelRequest
from lowtide.jobs.meter.wire.streaming import messages_stream

_MESSAGES = "/messages"
_VERSION = {"anthropic-version": "2023-06-01"}


class MessagesRequest(ModelRequest):
    limit_fields = ("max_tokens",)
    image_tokens = 8_000
    can_restream = True
    shape = REQUEST | dict.fromkeys(["top_k", "compaction"])

    def new_reader(self) -> ReplyReader:
        return _MessagesReader(is_stream=self.is_stream)

    def as_stream(self, reply: dict[str, Any]) -> bytes:
        return messages_stream(reply)

    def _limit_searches(self) -> dict[str, Any]:
        def limited(tool: dict[str, Any]) -> dict[str, Any]:
            return tool | {"max_uses": tool.get("max_uses") or USUAL_SEARCHES}

        tools = self._body.get("tools") or []
        return {"tools": [limited(tool) if is_search(tool) else tool for tool in tools]}


class Anthropic(WireFormat):
    name = "anthropic"
    url_variable = "ANTHROPIC_BASE_URL"
    key_variable = "ANTHROPIC_API_KEY"

    path_prefix = "/v1"
    paid: ClassVar[Mapping[str, type[ModelRequest]]] = {_MESSAGES: MessagesRequest}
    free = re.compile(r"GET /models(/\w[\w.:-]*)?|POST /messages/count_tokens")

    key_header = "x-api-key"

    def show_key(self, key: str) -> str:
        return key

    def read_key(self, shown: str) -> str:
        return shown

    def build(self, question: Question) -> BuiltRequest:
        turns = [{"role": "user", "content": question.prompt}]
        body = {"model": question.model, "messages": turns, "max_tokens": question.limit}
        if question.system:
            body["system"] = question.system
        body |= question.parameters
        if question.schema and question.sends_schema:
            by_schema = {"format": {"type": "json_schema", "schema": question.schema}}
            body["output_config"] = by_schema | object_at(body, "output_config")
        return BuiltRequest(_MESSAGES, _VERSION, body)

    def read_answer(self, reply: Any) -> Answer:
        return Answer(text_of(reply["content"]), reply["stop_reason"])

    def cannot_pay(self, message: str) -> Reply:
        """Claude Code and dsh stop at once on a 402."""
        return self._error(402, "billing_error", message)

    def will_not_pass(self, message: str) -> Reply:
        """Claude Code would try a dozen variations of a request that gets a 400."""
        return self._error(402, "invalid_request_error", message)

    def _error_body(self, kind: str, message: str) -> dict[str, Any]:
        return {"type": "error", "error": {"type": kind, "message": message}}


class _MessagesReader(ReplyReader):
    def _read_event(self, event: dict[str, Any]) -> None:
        whole = object_at(event, "message") or event
        self.has_output |= "content_block" in event or has_words(event.get("delta"))
        endings = [whole.get("stop_reason"), object_at(event, "delta").get("stop_reason")]
        self._note(event, whole, endings, is_last=False)

    @property
    def other_attempts(self) -> list[Usage]:
        """The totals cover the turns of the model that answered.

        They leave out compacting the conversation, advisors, and models that declined.
        """
        answering = self._fallback()
        return [
            _usage(each)
            for each in objects_in(self._counts.get("iterations"))
            if each.get("type") not in ("message", "fallback_message")
            or (answering and each.get("model") != answering)
        ]

    def _usage(self, counts: dict[str, Any]) -> Usage:
        return _usage(counts | {"model": self._fallback()})

    def _fallback(self) -> Any:
        """The model that answered in the place of the one that was asked, if one did."""
        iterations = objects_in(self._counts.get("iterations"))
        models = (
            each.get("model") for each in iterations if each.get("type") == "fallback_message"
        )
        return next(models, None)


def _usage(counts: dict[str, Any]) -> Usage:
    written = count_at(counts, "cache_creation_input_tokens")
    long = min(written, count_at(counts.get("cache_creation"), "ephemeral_1h_input_tokens"))
    return Usage(
        input_tokens=count_at(counts, "input_tokens"),
        cached_tokens=count_at(counts, "cache_read_input_tokens"),
        output_tokens=count_at(counts, "output_tokens"),
        cache_write_tokens=written - long,
        long_cache_write_tokens=long,
        web_searches=count_at(counts.get("server_tool_use"), "web_search_requests"),
        model=model_at(counts),
    )
