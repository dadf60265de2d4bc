"""A model call as its client sent it: the most that it can use, and how to lower that."""

import json
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from lowtide.base.errors import UsageError
from lowtide.jobs.in_job.reporting import parse_model
from lowtide.jobs.meter.wire.contents import read_contents, whole_number
from lowtide.jobs.meter.wire.reply import ReplyReader


class ModelRequest(ABC):
    """Each paid path has a subclass. Raises UsageError for a body that is no such request."""

    limit_fields: ClassVar[tuple[str, ...]] = ()  # on its output; none if it has no output
    # When money is short, a call that names no limit on its output is given at least this one.
    usual_limit: ClassVar[int] = 8192
    # Providers scale a picture down, so its size in bytes says nothing.
    image_tokens: ClassVar[int] = 0

    def __init__(self, data: bytes) -> None:
        self._data = data
        try:
            body = json.loads(data)
            self._body: dict[str, Any] = body
            self.model: str = parse_model(body["model"]) or ""
            self.is_stream = bool(body.get("stream"))
            limits = [whole_number(body, name) for name in self.limit_fields]
            self.limit = max((limit for limit in limits if limit is not None), default=None)
            self.contents = read_contents(body, data, self.image_tokens)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise UsageError(f"The meter cannot read this request: {cause}") from None

    @property
    def has_output(self) -> bool:
        return bool(self.limit_fields)

    @abstractmethod
    def new_reader(self) -> ReplyReader:
        """For one reply to what `to_send` gives."""

    def to_send(self, limit: int | None) -> bytes:
        """The very bytes that came, unless `limit` or the format calls for a change."""
        if not (changes := self._changes(limit)):
            return self._data
        return json.dumps(self._body | changes, separators=(",", ":")).encode()

    def _changes(self, limit: int | None) -> dict[str, Any]:
        return self._lowered(self.limit_fields, limit)

    def _lowered(self, names: tuple[str, ...], limit: int | None) -> dict[str, Any]:
        if limit is None:
            return {}
        return {name: min(limit, self._body.get(name) or limit) for name in names}
