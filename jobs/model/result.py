"""What is stored in the place of a result that Redis cannot hold whole."""

import json
from typing import Any

_UNSTORED = "lowtide.unstored"


def stand_in(why: str) -> str:
    """As JSON, like any result, so that RQ's tools show it too."""
    return json.dumps({_UNSTORED: why})


def why_unstored(result: Any) -> str | None:
    """None for a real result."""
    is_stand_in = isinstance(result, dict) and len(result) == 1 and _UNSTORED in result
    return str(result[_UNSTORED]) if is_stand_in else None
