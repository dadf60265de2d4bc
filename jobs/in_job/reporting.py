"""How a job's own code tells lowtide what it used, or that its provider turned it away.

Every child process imports this, so it stays light.
"""

import json
import os
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from datetime import timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from lowtide.base.errors import LowtideError, UsageError, quoted
from lowtide.base.units import parse_duration, parse_money

if TYPE_CHECKING:
    from lowtide.jobs.in_job.link import Link

Listener = Callable[[dict[str, Any]], None]

REPORT_VARIABLE = "LOWTIDE_REPORT"
MOST_TOKENS = 10**12
COUNTS = ("tokens", "input_tokens", "cached_tokens", "output_tokens")


class Output(Protocol):
    def write(self, chunk: bytes) -> None: ...


class ThreadJob(Protocol):
    def report(self, entry: dict[str, Any]) -> None: ...

    def link(self) -> "Link | None": ...

    def stream(self, name: str) -> Output | None:
        """Its "stdout" or "stderr", until it has ended."""


thread_job: ContextVar[ThreadJob | None] = ContextVar("lowtide_job", default=None)
# A child process runs one job at a time, so it hears that job's threads too.
process_listeners: list[Listener] = []
# Inside a permit, a report is about that permit's call.
permit_listener: ContextVar[Listener | None] = ContextVar("lowtide_permit", default=None)


class TurnedAway(LowtideError):
    """The provider refused the job before it spent anything. The job keeps its place in line."""

    kind: ClassVar[str]
    retry_after: float | None = None  # in seconds

    def __init__(self, message: str = "", *, retry_after: str | float | timedelta | None = None):
        super().__init__(message)
        self.retry_after = None if retry_after is None else parse_wait(retry_after)


class RateLimited(TurnedAway):
    """`retry_after` is seconds, a duration, or the value of a Retry-After header."""

    kind = "rate_limited"

    def __init__(
        self,
        message: str | float | timedelta = "",
        *,
        retry_after: str | float | timedelta | None = None,
    ):
        if not isinstance(message, str):  # RateLimited(30) can only mean one thing
            message, retry_after = "", message
        super().__init__(message, retry_after=retry_after)


class OutOfCredit(TurnedAway):
    kind = "out_of_credit"


class BadCredentials(TurnedAway):
    kind = "bad_credentials"


TURNED_AWAY: dict[str, type[TurnedAway]] = {
    error.kind: error for error in (RateLimited, OutOfCredit, BadCredentials)
}


def find_turned_away(error: BaseException | None) -> TurnedAway | None:
    """A TaskGroup wraps what its tasks raise. Any other error among those is a real failure."""
    if isinstance(error, BaseExceptionGroup):
        found = [find_turned_away(inner) for inner in error.exceptions]
        return found[0] if all(found) else None
    return error if isinstance(error, TurnedAway) else None


def report(
    *,
    cost: str | float | Decimal | None = None,
    tokens: int | None = None,
    input_tokens: int | None = None,
    cached_tokens: int | None = None,
    output_tokens: int | None = None,
    model: str | None = None,
    follow_ups: Sequence[str] = (),
) -> None:
    """Say what the running job has just used. Calls add up; outside a job they do nothing.

    In a job it never raises, since the call is paid for and a retry would pay again. A value that
    makes no sense is left out, and the job's log says so.
    """
    entry, problems = usage_entry(cost, tokens, input_tokens, cached_tokens, output_tokens, model)
    if in_permit := permit_listener.get():
        in_permit(entry)
        entry = {}
    try:
        if follow_ups:
            entry["follow_ups"] = parse_follow_ups(follow_ups)
    except UsageError as error:
        problems.append(f"'follow_ups': {error}")
    if problems:
        entry["problems"] = problems

    in_thread = thread_job.get()
    if listener := in_thread.report if in_thread else next(iter(process_listeners), None):
        listener(entry)
    elif path := os.environ.get(REPORT_VARIABLE):
        with open(path, "a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")
    elif problems and not in_permit:
        raise UsageError(problems[0])


def usage_entry(*values: Any) -> tuple[dict[str, Any], list[str]]:
    """The arguments of `report`, in their order, as plain data; and what is wrong with any."""
    parsers: dict[str, Callable[[Any], Any]] = {
        "cost": lambda cost: str(parse_money(cost)),
        **dict.fromkeys(COUNTS, parse_count),
        "model": parse_model,
    }
    entry, problems = {}, []
    for (name, parse), value in zip(parsers.items(), values, strict=True):
        try:
            if value is not None:
                entry[name] = parse(value)
        except UsageError as error:
            problems.append(f"{name!r}: {error}")
    return entry, problems


def parse_model(given: Any) -> str | None:
    if given is None or (isinstance(given, str) and re.fullmatch(r"[!-~][ -~]{0,199}", given)):
        return given
    raise UsageError(f"{quoted(given)} is not the name of a model.")


def parse_count(given: Any) -> int:
    try:
        if not isinstance(given, bool) and 0 <= (count := float(given)) <= MOST_TOKENS:
            return round(count)
    except (TypeError, ValueError, OverflowError):
        pass
    raise UsageError(f"{quoted(given)} is not a number of tokens.")


def parse_follow_ups(given: Any) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise UsageError(f"{quoted(given)} is not a list of texts.")
    return [str(text) for text in texts]


def parse_wait(given: Any) -> float | None:
    """Seconds, or None if unreadable: a garbled header must not turn a refusal into a failure."""
    try:
        return parse_duration(given).total_seconds()
    except UsageError:
        import time
        from email.utils import mktime_tz, parsedate_tz

        try:
            date = parsedate_tz(str(given))
            return max(0.0, mktime_tz(date) - time.time()) if date else None
        except (ValueError, OverflowError):
            return None
