"""Understanding a provider's no. Its words depend on the provider, whichever format it speaks."""

import json
import re
from collections.abc import Mapping

from lowtide.base.errors import UsageError
from lowtide.base.units import parse_duration
from lowtide.jobs.in_job.reporting import parse_wait
from lowtide.jobs.meter.wire.interface import WireFormat
from lowtide.jobs.meter.wire.reply import Reply
from lowtide.jobs.model.outcome import Hold

_HOLD_S = 10  # for a 429 that does not say how long
_NO_CREDIT = re.compile(
    r"insufficient.(quota|balance)|credit.balance|(spend|usage)_limit_(exceeded|reached)"
    r"|reached your specified .{0,20}usage limits|\"code\": ?\"?1113\b",
    re.IGNORECASE,
)
_ABOUT_LIMIT = re.compile(rb"max_(completion_|output_)?tokens|context length")
# The client's next try waits in the meter for as long as the hold lasts. Told the whole of that
# time, some clients would give up.
_TRY_AGAIN = {"retry-after": "1", "retry-after-ms": "1000", "x-should-retry": "true"}


def hold_for(status: int, headers: Mapping[str, str], body: str) -> Hold | None:
    """What a provider's error means for the whole fleet."""
    if status == 402 or (status in (400, 429) and _NO_CREDIT.search(_error_of(body))):
        return Hold("out_of_credit")
    if status == 401:
        return Hold("bad_credentials")
    # One request that is bigger than a minute's tokens says nothing about the others.
    if status == 429 and "Request too large" not in body:
        return Hold("rate_limited", _wait_s(headers))
    return None


def retell(wire: WireFormat, refusal: Reply, hold: Hold) -> Reply:
    """A refusal that has placed a hold, as its client should get it."""
    if hold.kind == "bad_credentials":  # The provider's own words quote part of the key.
        return wire.bad_key("The provider wants another key than `key_env` of its `api` gives.")
    again = _TRY_AGAIN if hold.kind == "rate_limited" else {"x-should-retry": "false"}
    return refusal._replace(headers={**refusal.headers, **again})


def is_about_limit(refusal: Reply) -> bool:
    """Whether the request may pass with a lower limit on its output."""
    return refusal.status == 400 and bool(_ABOUT_LIMIT.search(refusal.body))


def _error_of(body: str) -> str:
    """A 400 may quote the request, and a prompt must not be able to stop the fleet."""
    try:
        error = json.loads(body)["error"]
        message = error.pop("message", "")
        error.pop("param", None)
    except (ValueError, LookupError, TypeError, AttributeError):
        return ""
    return json.dumps(error) + re.split(r"['\"`:]", str(message))[0]


def _wait_s(headers: Mapping[str, str]) -> float:
    said = [f"{headers.get('retry-after-ms')}ms", headers.get("retry-after", "")]
    for wait_s in map(parse_wait, said):
        if wait_s is not None:
            return max(wait_s, 0.1)
    for kind in ("requests", "tokens"):
        if headers.get(f"x-ratelimit-remaining-{kind}") == "0":
            try:
                return max(
                    parse_duration(headers.get(f"x-ratelimit-reset-{kind}", "")).total_seconds(),
                    0.1,
                )
            except UsageError:
                break
    return _HOLD_S
