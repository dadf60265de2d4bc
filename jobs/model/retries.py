"""When a job runs again: after a failure, or after its provider turned it away."""

import random
from collections.abc import Mapping
from typing import Any

from lowtide.base.units import to_ms
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.model.request import Defaults, option_in_force

LONGEST_BACKOFF_MS = 3_600_000
LONGEST_HOLD_S = 31 * 86_400
# Only a person mends the last two, so they are asked about less often.
HOLD_S = {"outage": 2, "rate_limited": 60, "out_of_credit": 3600, "bad_credentials": 3600}


def retry_in_ms(options: Mapping[str, Any], handler: Defaults, failures: int) -> int | None:
    """None if the job has had its retries.

    The wait doubles with each failure. Jitter keeps jobs that failed together from returning so.
    """
    if failures >= option_in_force("retries", options, handler):
        return None
    first_ms = to_ms(option_in_force("backoff", options, handler))
    longest_ms = max(first_ms, LONGEST_BACKOFF_MS)
    return round(min(first_ms * 2 ** min(failures, 30), longest_ms) * random.uniform(1, 1.25))


def hold_ms(hold: Hold) -> int:
    seconds = HOLD_S[hold.kind] if hold.seconds is None else min(hold.seconds, LONGEST_HOLD_S)
    return round(seconds * 1000)
