"""Resuming, and what it lets go."""

from dataclasses import dataclass

from lowtide.admission.pause import PauseChanged
from lowtide.admission.scope import Scope
from lowtide.base.names import current_user
from lowtide.store import Script, Store, present

_RESUME = Script("jobs/resume")


@dataclass(frozen=True)
class Resumed:
    lifted: list[str]  # of "pause", "hold", "breaker" and "debt"
    released: dict[str, int]  # by provider, the waiting jobs that may start in their turn
    still_held: int  # due jobs of the scope that something else stops, such as a budget
    unlimited: list[str]  # those of these providers that have no QPS limit
    still_paused: list[Scope]


def resume(
    store: Store, scope: Scope, *, by: str | None = None, if_version: str | None = None
) -> Resumed:
    """Lift the scope's own pause and hold, and close its breaker. Other scopes keep theirs."""
    request = {"scope": str(scope), "by": by or current_user(), "if_version": if_version}
    if (reply := store.run(_RESUME, present(request))).get("is_stale"):
        raise PauseChanged(scope)
    return Resumed(
        lifted=list(reply["lifted"]),
        released=dict(reply["released"]),
        still_held=reply["still_held"],
        unlimited=sorted(reply["unlimited"]),
        still_paused=sorted(map(Scope.parse, reply["still_paused"])),
    )
