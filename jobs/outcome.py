"""What a handler reports when an execution is over."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Usage:
    """What an execution used, as far as it said. What it left out stays at the estimate."""

    cost: Decimal | None = None
    tokens: int | None = None  # the total, where the parts are not known
    input_tokens: int | None = None  # without cache hits
    cached_tokens: int | None = None
    output_tokens: int | None = None

    @property
    def total_tokens(self) -> int | None:
        parts = (self.input_tokens, self.cached_tokens, self.output_tokens)
        if self.tokens is not None or parts == (None, None, None):
            return self.tokens
        return sum(part or 0 for part in parts)


NOTHING_USED = Usage(cost=Decimal(0), tokens=0)


@dataclass(frozen=True, slots=True)
class Hold:
    """The provider turned the job away, so the whole fleet should leave it alone for a while."""

    kind: Literal["rate_limited", "out_of_credit", "bad_credentials"]
    seconds: float | None = None  # None: the default for the kind
    scope: Literal["provider", "account"] | None = None  # None: the account, if the job names one


@dataclass(frozen=True, slots=True)
class Outcome:
    """How an execution ended.

    "put_back" promises that nothing was spent: the job returns to its place and keeps its attempt.
    """

    state: Literal["succeeded", "failed", "canceled", "unknown", "put_back", "tracking"]
    result_json: str | None = None  # the return value, serialized
    output: str = ""  # the text that the receipt's summary is cut from
    error: str = ""  # one line for the receipt
    traceback: str = ""
    usage: Usage = Usage()
    hold: Hold | None = None
    needs_person: bool = False  # never retried by itself
    details: dict[str, Any] = field(default_factory=dict)  # for the receipt: workspace, follow_ups
