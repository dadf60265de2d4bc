"""What the rest of lowtide may ask of a wire format."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from lowtide.jobs.meter.wire.reply import BAD_ENDINGS, CUT_ENDINGS, Reply, objects_in
from lowtide.jobs.meter.wire.request import ModelRequest


class Question(NamedTuple):
    """One prompt for a model, in no format's words."""

    model: str
    system: str
    prompt: str
    limit: int  # on the answer, in tokens
    schema: dict[str, Any] | None  # that the answer should fit
    parameters: Mapping[str, Any]  # more fields for the request, which go in as they are
    sends_schema: bool = True  # for the provider to enforce, which some refuse to do


class BuiltRequest(NamedTuple):
    path: str  # a key of its format's `paid`
    headers: Mapping[str, str]  # without a key
    body: Mapping[str, Any]
    known_as: Mapping[str, Any] | None = None  # as for a `ModelRequest`

    @property
    def data(self) -> bytes:
        return json.dumps(self.body, ensure_ascii=False).encode(errors="replace")


class Answer(NamedTuple):
    """What a model said to a `Question`."""

    text: str
    ending: str | None  # why it stopped, in its provider's word

    @property
    def is_cut(self) -> bool:
        return self.ending in CUT_ENDINGS

    @property
    def is_whole(self) -> bool:
        return str(self.ending).lower() not in BAD_ENDINGS and bool(self.text.strip())


def text_of(content: Any) -> str:
    """What a model said, without its thinking. It may come in parts of several types."""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in objects_in(content) if part.get("type") == "text")


class WireFormat(ABC):
    """All that one SDK and the providers that speak to it have agreed on."""

    name: ClassVar[str]  # the SDK's
    url_variable: ClassVar[str]  # the environment variables that the SDK reads
    key_variable: ClassVar[str]

    path_prefix: ClassVar[str] = ""  # what the SDK puts between its base URL and a path
    paid: ClassVar[Mapping[str, type[ModelRequest]]]  # by path
    free: ClassVar[re.Pattern[str]]  # matches "METHOD PATH"

    key_header: ClassVar[str]
    account_headers: ClassVar[frozenset[str]] = frozenset()  # they choose who pays under one key

    def url(self, base_url: str, path: str) -> str:
        return base_url + self.path_prefix + path

    @abstractmethod
    def show_key(self, key: str) -> str:
        """The value of `key_header`."""

    @abstractmethod
    def read_key(self, shown: str) -> str:
        """The key in a value of `key_header`."""

    @abstractmethod
    def build(self, question: Question) -> BuiltRequest: ...

    def read_built(self, built: BuiltRequest) -> ModelRequest:
        """Raises UsageError if its `parameters` have made it unreadable."""
        request = self.paid[built.path](built.data)
        request.known_as = built.known_as
        return request

    @abstractmethod
    def read_answer(self, reply: Any) -> Answer:
        """From the JSON of a successful reply to what `build` made.

        Raises LookupError, TypeError or AttributeError if that has another shape.
        """

    def read_error(self, reply: Any) -> str:
        """The message in the JSON of an error. It raises as `read_answer` does."""
        error = (reply[0] if isinstance(reply, list) else reply)["error"]
        return error if isinstance(error, str) else str(error["message"])

    @abstractmethod
    def cannot_pay(self, message: str) -> Reply:
        """A refusal for lack of money, on which this format's SDK and agents stop at once."""

    @abstractmethod
    def will_not_pass(self, message: str) -> Reply:
        """A refusal of the request itself."""

    def bad_key(self, message: str) -> Reply:
        return self._error(401, "authentication_error", message)

    def not_found(self, message: str) -> Reply:
        return self._error(404, "not_found_error", message)

    def no_websocket(self) -> Reply:
        """On this, Codex falls back to HTTP at once."""
        return self._error(426, "invalid_request_error", "Use plain HTTP.")

    def unreachable(self, message: str) -> Reply:
        return self._error(502, "api_error", message, is_final=False)

    @abstractmethod
    def _error_body(self, kind: str, message: str) -> dict[str, Any]: ...

    def _error(self, status: int, kind: str, message: str, *, is_final: bool = True) -> Reply:
        body = self._error_body(kind, f"lowtide: {message}")
        headers = {"content-type": "application/json", "x-should-retry": str(not is_final).lower()}
        return Reply(status, json.dumps(body).encode(), headers)
