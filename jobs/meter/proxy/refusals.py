"""Saying no in a form that each client understands, and understanding a provider's no."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from lowtide.base.errors import UsageError
from lowtide.base.units import parse_duration
from lowtide.jobs.in_job.reporting import parse_wait
from lowtide.jobs.model.outcome import Hold

_HOLD_S = 10  # for a 429 that does not say how long
_NO_CREDIT = re.compile(
    r"insufficient.(quota|balance)|credit.balance|(spend|usage)_limit_(exceeded|reached)"
    r"|reached your specified .{0,20}usage limits|\"code\": ?\"?1113\b",
    re.IGNORECASE,
)


class Answer(NamedTuple):
    status: int
    body: bytes
    headers: Mapping[str, str] = {}


def error_answer(
    sdk: str, status: int, kind: str, message: str, *, is_final: bool = True
) -> Answer:
    error = {"type": kind, "message": f"lowtide: {message}"}
    body = (
        {"type": "error", "error": error}
        if sdk == "anthropic"
        else {"error": error | {"code": kind}}
    )
    headers = {"content-type": "application/json", "x-should-retry": str(not is_final).lower()}
    return Answer(status, json.dumps(body).encode(), headers)


def cannot_pay(sdk: str, message: str) -> Answer:
    """Claude Code and dsh stop at once on a 402, and Codex only on this 429."""
    if sdk == "anthropic":
        return error_answer(sdk, 402, "billing_error", message)
    return error_answer(sdk, 429, "insufficient_quota", message)


def will_not_pass(sdk: str, message: str) -> Answer:
    """Claude Code would try a dozen variations of a request that gets a 400."""
    return error_answer(sdk, 402 if sdk == "anthropic" else 400, "invalid_request_error", message)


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
