"""Which of an agent's errors mean that its account is turned away, and for how long."""

import re
import time
from dataclasses import replace

from lowtide.jobs.kinds.agent.resets import seconds_until_reset
from lowtide.jobs.model.outcome import Hold

RATE_LIMITED = Hold("rate_limited")
OUT_OF_CREDIT = Hold("out_of_credit")
BAD_CREDENTIALS = Hold("bad_credentials")

_NO_CREDIT = re.compile(
    r"""\b402\b | insufficient.(balance|quota|credit) | credit.balance | quota\ exceeded
    | exceeded\ your\ current\ quota | out\ of\ (credits|(extra\ )?usage) | 余额不足
    | (needs|requires)\ usage\ credits | spend(ing)?.(cap|limit) | monthly\ (\w+\ )?limit
    | specified\ (\w+\ )?API\ usage\ limits | regain\ access | with\ your\ ChatGPT\ plan,\ upgrade
    """,
    re.IGNORECASE | re.VERBOSE,
)
_PLAN_LIMIT = re.compile(r"usage limit|hit your ([\w-]+ ){0,2}limit|(hour|weekly) limit", re.I)
_RATE_LIMIT = re.compile(r"\b429\b|rate.?limit|too many requests", re.I)
_NO_ACCESS = re.compile(
    r"""\b401\b | status:?\ 403\b | (invalid|incorrect)\ api\ key | not\ logged\ in | /login
    | (log|sign)\ in\ again | token\ .{0,80}(expired|revoked|could\ not\ be\ refreshed)
    | (organization|account)\ (has\ been\ (disabled|deactivated|suspended)|is\ on\ hold)
    | missing\ environment\ variable
    """,
    re.IGNORECASE | re.VERBOSE,
)
_PLAN_LIMIT_S = 3600  # They last for hours or days, so a try each minute would only wear jobs out.
_LONGEST_MESSAGE = 4096


def recognize_refusal(error: str, known: Hold | None = None) -> Hold | None:
    """For an agent's own error messages, never for what its model wrote.

    `known` is what the error's code means. Words about money outrank it, since some providers send
    those as a 429.
    """
    error = re.sub(r"\w+://\S+", "", error[:_LONGEST_MESSAGE])
    if _NO_CREDIT.search(error):
        hold = OUT_OF_CREDIT
    elif known in (None, RATE_LIMITED) and _PLAN_LIMIT.search(error):
        hold = replace(RATE_LIMITED, seconds=_PLAN_LIMIT_S)
    elif known:
        hold = known
    elif _RATE_LIMIT.search(error):
        hold = RATE_LIMITED
    else:
        return BAD_CREDENTIALS if _NO_ACCESS.search(error) else None
    return replace(hold, seconds=seconds_until_reset(error, time.time()) or hold.seconds)
