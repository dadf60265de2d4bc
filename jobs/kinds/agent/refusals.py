"""Which of an agent's errors mean that its account is turned away, and for how long."""

import re
import time
from dataclasses import replace

from lowtide.jobs.kinds.agent.resets import seconds_until_reset
from lowtide.jobs.meter.wire import refusals
from lowtide.jobs.model.outcome import Hold

RATE_LIMITED = refusals.RATE_LIMITED
OUT_OF_CREDIT = refusals.OUT_OF_CREDIT
BAD_CREDENTIALS = refusals.BAD_CREDENTIALS

# These are the agents' own words. The providers', which they pass on, are the meter's to know.
_NO_CREDIT = re.compile(
    r"""\b402\b | quota\ exceeded | exceeded\ your\ current\ quota | regain\ access
    | out\ of\ (credits|(extra\ )?usage) | (needs|requires)\ usage\ credits
    | monthly\ (\w+\ )?limit | with\ your\ ChatGPT\ plan,\ upgrade
    """,
    re.IGNORECASE | re.VERBOSE,
)
_PLAN_LIMIT = re.compile(r"usage limit|hit your ([\w-]+ ){0,2}limit|(hour|weekly) limit", re.I)
_RATE_LIMIT = re.compile(r"\b429\b|rate.?limit|too many requests", re.I)
_NO_ACCESS = re.compile(
    r"""\b401\b | status:?\ 403\b | not\ logged\ in | /login
    | (log|sign)\ in\ again | token\ .{0,80}(expired|revoked|could\ not\ be\ refreshed)
    | (organization|account)\ (has\ been\ (disabled|deactivated|suspended)|is\ on\ hold)
    | missing\ environment\ variable
    """,
    re.IGNORECASE | re.VERBOSE,
)
_SERVER_ERROR = re.compile(r"(^|status:? |error: )5\d\d\b|overloaded|at capacity", re.I)
_PLAN_LIMIT_S = 3600  # They last for hours or days, so a try each minute would only wear jobs out.
_LONGEST_MESSAGE = 4096


def recognize_refusal(error: str, known: Hold | None = None) -> Hold | None:
    """For an agent's own error messages, never for what its model wrote.

    `known` is what the error's code means. The provider's words outrank it, since some send a lack
    of money as a 429, and some a rate limit as a lack of money.
    """
    said = refusals.hold_in_words(error := error[:_LONGEST_MESSAGE])
    error = re.sub(r"\w+://\S+", "", error)
    if refusals.is_too_dear(error) or (not said and refusals.is_about_request(error)):
        return None
    if said:
        hold = said
    elif _NO_CREDIT.search(error):
        hold = OUT_OF_CREDIT
    elif known in (None, RATE_LIMITED) and _PLAN_LIMIT.search(error):
        hold = replace(RATE_LIMITED, seconds=_PLAN_LIMIT_S)
    elif known:
        hold = known
    elif _RATE_LIMIT.search(error):
        hold = RATE_LIMITED
    elif _SERVER_ERROR.search(error):
        return refusals.SERVER_ERROR
    else:
        return BAD_CREDENTIALS if _NO_ACCESS.search(error) else None
    return replace(hold, seconds=seconds_until_reset(error, time.time()) or hold.seconds)
