"""Understanding a provider's no. Its words depend on the provider, whichever format it speaks.

What a provider says outranks the status that it says it with.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from lowtide.base.errors import UsageError
from lowtide.base.units import parse_duration
from lowtide.jobs.in_job.reporting import parse_wait
from lowtide.jobs.meter.wire.interface import WireFormat
from lowtide.jobs.meter.wire.reply import Reply, count_at, object_at
from lowtide.jobs.model.outcome import Hold

RATE_LIMITED = Hold("rate_limited")
OUT_OF_CREDIT = Hold("out_of_credit")
BAD_CREDENTIALS = Hold("bad_credentials")
OUTAGE = Hold("outage")
# One request can break a server, so this holds nothing until other jobs have met it too.
SERVER_ERROR = Hold("outage", 0)

_RATE_LIMIT_S = 10  # if the provider does not say how long
_LONGEST_ERROR = 8192
_STATUS_OF_TYPE = {"rate_limit_error": 429, "overloaded_error": 529, "api_error": 500}

# The first that matches counts. Those at the top come with the same codes as a lack of money.
_WORDS = [
    (re.compile(words, re.IGNORECASE | re.VERBOSE), hold)
    for words, hold in [
        (r"\#token-limit | in.flight.(budget|requests) | quota\ .{0,80}per.?minute", RATE_LIMITED),
        (
            r"""insufficient.(quota|balance|credit) | credit.balance | spend(ing)?.(cap|limit)
            | usage_limit_(exceeded|reached) | specified\ .{0,20}usage\ limits | 余额不足
            | "code":\ ?"?1113\b | arrearage | (key|budget)\ limit\ exceeded
            | used\ all\ available\ credits""",
            OUT_OF_CREDIT,
        ),
        (r"(invalid|incorrect).api.key | api.key.(not.valid|invalid|expired)", BAD_CREDENTIALS),
    ]
]
_TOO_DEAR = re.compile(r"request too large|can only afford", re.IGNORECASE)
_ABOUT_REQUEST = re.compile(
    r"""context.(length|window|size) | too\ (long|large) | can\ only\ afford | flagged | moderation
    | content.(filter|policy|management|exists\ risk) | inappropriate | request\ blocked""",
    re.IGNORECASE | re.VERBOSE,
)
_NO_FLEX = re.compile(rb"(resource|flex).unavailable|capacity_exceeded", re.IGNORECASE)
_ABOUT_LIMIT = re.compile(rb"max_(completion_|output_)?tokens|context length")
# The client's next try waits in the meter for as long as the hold lasts. Told the whole of that
# time, some clients would give up.
_TRY_AGAIN = {"retry-after": "1", "retry-after-ms": "1000", "x-should-retry": "true"}


def hold_for(refusal: Reply) -> Hold | None:
    """What a provider's error means for the whole fleet."""
    status, wait_s = refusal.status, wanted_wait_s(refusal.headers)
    if status >= 500:
        if status == 503 and wait_s:
            return Hold("outage", wait_s)
        return OUTAGE if status == 529 else SERVER_ERROR
    if status == 401:
        return BAD_CREDENTIALS
    said = _own_words(refusal)
    if status not in (400, 402, 403, 429) or is_too_dear(said):
        return None
    hold = hold_in_words(said)
    if hold == RATE_LIMITED or (not hold and (status == 429 or (status == 402 and wait_s))):
        return Hold("rate_limited", wait_s or _RATE_LIMIT_S, is_guess=not wait_s)
    return hold or (OUT_OF_CREDIT if status == 402 else None)


def hold_in_words(said: str) -> Hold | None:
    """For a provider's own words, as the meter reads them or an agent retells them."""
    return next((hold for words, hold in _WORDS if words.search(said)), None)


def lacks_capacity(refusal: Reply) -> bool:
    """Of a call at the flex tier. It is not billed, and says nothing of the standard tier."""
    return refusal.status == 503 or bool(_NO_FLEX.search(refusal.body[:_LONGEST_ERROR]))


def is_too_dear(said: str) -> bool:
    """One request is more than a minute's tokens or the credit allow. Smaller ones may pass."""
    return bool(_TOO_DEAR.search(said))


def is_about_request(said: str) -> bool:
    """Whether it is known to say nothing of other requests, however many of them get it."""
    return bool(_ABOUT_REQUEST.search(said))


def is_about_limit(refusal: Reply) -> bool:
    """Whether the request may pass with a lower limit on its output."""
    return refusal.status in (400, 402) and bool(_ABOUT_LIMIT.search(refusal.body))


def is_unknown(refusal: Reply) -> bool:
    """Of one that calls for no hold: whether it may yet be the same for every request."""
    said = refusal.body[:_LONGEST_ERROR].decode(errors="replace")
    return not (refusal.status == 413 or is_about_request(said) or is_about_limit(refusal))


def behind_200(event: dict[str, Any], headers: Mapping[str, str]) -> Reply:
    """An error that came with the status 200, with the status that it stands for."""
    error = object_at(event, "error")
    code = count_at(error, "code")
    status = code if 400 <= code < 600 else _STATUS_OF_TYPE.get(str(error.get("type")), 400)
    return Reply(status, json.dumps(event).encode(), headers)


def retell(wire: WireFormat, refusal: Reply, hold: Hold) -> Reply:
    """A refusal that has placed a hold, as its client should get it."""
    if hold.kind == "bad_credentials":  # The provider's own words quote part of the key.
        return wire.bad_key("The provider wants another key than `key_env` of its `api` gives.")
    if hold == SERVER_ERROR:
        return refusal
    again = {"x-should-retry": "false"} if hold.kind == "out_of_credit" else _TRY_AGAIN
    return refusal._replace(headers={**refusal.headers, **again})


def _own_words(refusal: Reply) -> str:
    """A 400 or 403 may quote the request, and a prompt must not be able to stop the fleet."""
    text = refusal.body[:_LONGEST_ERROR].decode(errors="replace")
    if refusal.status in (402, 429):
        return text
    try:
        body = json.loads(text)
        error = (body[0] if isinstance(body, list) else body)["error"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return ""
    fields = error if isinstance(error, dict) else {"message": error}
    codes = json.dumps({name: fields.get(name) for name in ("type", "code", "status")})
    return codes + re.split(r"['\"`:]", str(fields.get("message")))[0]


def wanted_wait_s(headers: Mapping[str, str]) -> float | None:
    said = [f"{headers.get('retry-after-ms')}ms", headers.get("retry-after", "")]
    for wait_s in map(parse_wait, said):
        if wait_s is not None:
            return max(wait_s, 0.1)
    for kind in ("requests", "tokens"):
        if headers.get(f"x-ratelimit-remaining-{kind}") == "0":
            try:
                reset = parse_duration(headers.get(f"x-ratelimit-reset-{kind}", ""))
            except UsageError:
                break
            return max(reset.total_seconds(), 0.1)
    return None
