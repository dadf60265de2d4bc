"""A subscription's windows of five hours and a week, and leaving a share of them to its owner."""

from collections.abc import Mapping
from typing import NamedTuple

from lowtide.jobs.kinds.agent.resets import seconds_until
from lowtide.jobs.model.outcome import Hold

FIVE_HOURS, WEEK = "five-hour", "weekly"
_UNKNOWN_RESET_S = 3600


class Window(NamedTuple):
    used: float  # from 0 to 1
    resets_at: int  # 0 if the agent did not say


def holds_for(windows: Mapping[str, Window], share: float, now: float) -> dict[str, Hold]:
    """A hold for each window of which that share is used, by the reason to give for it."""
    return {
        f"the agent reports {share:.0%} or more of its {name} window used, "
        "which is its handler's subscription_share": Hold(
            "rate_limited", seconds_until(window.resets_at, now) or _UNKNOWN_RESET_S
        )
        for name, window in windows.items()
        if window.used >= share and not 0 < window.resets_at <= now
    }
