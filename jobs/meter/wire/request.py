"""A model call as its client sent it: the most that it can use, and how to lower that."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

from lowtide.base.errors import UsageError
from lowtide.base.text import digest
from lowtide.jobs.in_job.reporting import parse_model
from lowtide.jobs.meter.wire.contents import read_contents, whole_number
from lowtide.jobs.meter.wire.listed import REQUEST, Shape
from lowtide.jobs.meter.wire.reply import ReplyReader


class Sending(NamedTuple):
    """How the meter changes a request on its way."""

    limit: int | None = None  # on its output, where that is the meter's
    limit_field: str | None = None  # where the provider takes only one
    is_capped: bool = False
    is_flex: bool = False
    allowed: tuple[str, ...] = ()  # the provider's `allow_fields`
    refused: frozenset[str] = frozenset()  # of the meter's wishes
    is_lowered: bool = False  # each of these two tells that a refusal has led to that change
    is_switched: bool = False


class ModelRequest(ABC):
    """Each paid path has a subclass. Raises UsageError for a body that is no such request."""

    limit_fields: ClassVar[tuple[str, ...]] = ()  # on its output; none if it has no output
    # When money is short, a call that names no limit on its output is given at least this one.
    usual_limit: ClassVar[int] = 8192
    # Providers scale a picture down, so its size in bytes says nothing.
    image_tokens: ClassVar[int] = 0
    shape: ClassVar[Shape] = REQUEST
    can_restream: ClassVar[bool] = False
    # The body of another request that has the same answer, under which a journal knows this one.
    known_as: Mapping[str, Any] | None = None

    def __init__(self, data: bytes) -> None:
        self._data = data
        try:
            body = json.loads(data)
            self._body: dict[str, Any] = body
            self.model: str = parse_model(body["model"]) or ""
            self.is_stream = bool(body.get("stream"))
            limits = [whole_number(body, name) for name in self.limit_fields]
            self.limit = max((limit for limit in limits if limit is not None), default=None)
            self.contents = read_contents(body, data, self.shape, self.image_tokens)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise UsageError(f"The meter cannot read this request: {cause}") from None

    @property
    def has_output(self) -> bool:
        return bool(self.limit_fields)

    def unstreamed(self) -> Self:
        """The same call for a whole reply, if `as_stream` can then tell that. Or else itself."""
        if not (self.is_stream and self.can_restream):
            return self
        body = {name: value for name, value in self._body.items() if not name.startswith("stream")}
        return type(self)(json.dumps(body).encode())

    def as_stream(self, reply: dict[str, Any]) -> bytes:
        """For a subclass that `can_restream`."""
        raise NotImplementedError

    def digest(self, *context: object) -> str:
        """Is the same for requests that differ only in spacing or the order of their fields."""
        return digest(self.known_as or self._body, *context)

    @property
    def leaves_tier_open(self) -> bool:
        """Whether it can be sent at the flex tier, and its client has named none."""
        return False

    @abstractmethod
    def new_reader(self) -> ReplyReader:
        """For one reply to what `to_send` gives."""

    def to_send(self, sending: Sending) -> bytes:
        """The very bytes that came, unless something calls for a change."""
        limits = self.limits_sent(sending)
        body = self._body | limits | self.wishes(sending)
        for name in self.limit_fields:
            if name not in limits and body.get(name) is not None:
                del body[name]
        if sending.is_capped and self.contents.has_open_search:
            body |= self._limit_searches()
        return (
            self._data if body == self._body else json.dumps(body, separators=(",", ":")).encode()
        )

    def limits_sent(self, sending: Sending) -> dict[str, int]:
        """The limit on its output, under each name that it is sent by."""
        limits = {n: self._body[n] for n in self.limit_fields if self._body.get(n) is not None}
        if (limit := sending.limit or self.limit) is None or not self.has_output:
            return {}
        if sending.limit_field in self.limit_fields:
            return {str(sending.limit_field): limit}
        lowered = {name: min(limit, own) for name, own in limits.items()}
        return lowered or {self._usual_limit_field(): limit}

    def wishes(self, sending: Sending) -> dict[str, Any]:
        """Fields that the meter adds for its own sake, unless the provider has refused them."""
        wishes = self._wishes(sending)
        return {name: value for name, value in wishes.items() if name not in sending.refused}

    def _wishes(self, sending: Sending) -> dict[str, Any]:
        return {}

    def _usual_limit_field(self) -> str:
        return self.limit_fields[0]

    def _limit_searches(self) -> dict[str, Any]:
        """The fields that hold the provider to the searches which the bound allows for."""
        return {}
