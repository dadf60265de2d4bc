"""What a reply's headers say is left of its provider's rate limits."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from lowtide.base.errors import UsageError
from lowtide.base.units import parse_duration

_KINDS = ("requests", "tokens", "input-tokens", "output-tokens")
_NAMINGS = ("x-ratelimit-{part}-{kind}", "anthropic-ratelimit-{kind}-{part}")
_HEADERS = [
    (kind, *(naming.format(kind=kind, part=part) for part in ("limit", "remaining", "reset")))
    for kind in _KINDS
    for naming in _NAMINGS
]
_LIMIT_AND_REMAINING = re.compile(r"[1-9][0-9]{0,11} [0-9]{1,12}")  # Azure has sent -1 for both.
_MINUTE_S, _SLACK_S = 60, 5


def draws_of(likely_input: int, likely_tokens: int, limit: int | None) -> dict[str, int]:
    """What a call counts as. OpenAI counts its whole limit on output, however little is used."""
    output = max(0, likely_tokens - likely_input)
    tokens = likely_input + max(output, limit or 0)
    return dict(zip(_KINDS, (1, tokens, likely_input, output), strict=True))


def stated_in(headers: Mapping[str, str]) -> dict[str, dict[str, int]]:
    """By kind, as admission/lua/lib/headroom.lua takes it.

    A limit that takes over a minute to fill, such as Groq's on a day's requests, is left out. No
    job should sit that out in its slot, so it is met by a hold, which sends jobs back in line.
    """
    stated = {}
    for kind, of_limit, of_remaining, of_reset in _HEADERS:
        limit, remaining = headers.get(of_limit, ""), headers.get(of_remaining, "")
        if not (limit and _LIMIT_AND_REMAINING.fullmatch(f"{limit} {remaining}")):
            continue
        reset_s = _seconds_until(headers.get(of_reset, ""), headers.get("date"))
        if reset_s <= _MINUTE_S + _SLACK_S:
            counts = {"limit": int(limit), "remaining": int(remaining)}
            stated[kind] = counts | {"reset_ms": max(0, round(reset_s * 1000))}
    if "input-tokens" in stated:  # Anthropic's plain one only repeats the tightest of the others.
        stated.pop("tokens", None)
    return stated


def _seconds_until(reset: str, date: str | None) -> float:
    """It is a duration, or a time by the provider's own clock. A minute, if it is neither."""
    with suppress(UsageError):
        return parse_duration(reset).total_seconds()
    with suppress(ValueError, TypeError):
        now = parsedate_to_datetime(date) if date else datetime.now(UTC)
        return (datetime.fromisoformat(reset) - now).total_seconds()
    return _MINUTE_S
