"""Checking what Redis has counted against the jobs and calls themselves, and mending it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lowtide.base.names import current_user
from lowtide.store import Script, Store

COUNTED_AT_ONCE = 5000
_JUDGED_AT_ONCE = 500
_TRIES = 3

_RECOUNT = Script("jobs/recount")
_FIND_STRAYS = Script("jobs/find_strays")
_PARTS = (
    "reservations",
    "calls",
    "call_leases",
    "provider_batches",
    "running",
    "tracking",
    "waiting",
    "lanes",
    "needs_person",
    "sizes",
)
# A month is checked against its days, so it is done again once today has been mended.
_GROUPS = ("under_way", "waiting", "pools_and_batches", "sizes", "spent", "spent")


@dataclass(frozen=True)
class Stray:
    """A job or a call that nothing would move on."""

    fault: str
    id: str


@dataclass(frozen=True)
class Miscount:
    key: str
    field: str
    stored: str
    actual: str


@dataclass(frozen=True)
class Checked:
    strays: list[Stray]
    miscounts: list[Miscount]
    too_busy: list[str]  # groups of counters that take several steps, and moved in between


def check_books(store: Store, *, repair: bool = False, step: int = COUNTED_AT_ONCE) -> Checked:
    """Safe beside live workers, and to run twice at once. Without `repair`, it only reads."""
    shared = {"repair": repair, "by": current_user()}
    # Mending a stray moves counters, so those come after.
    strays = list(dict.fromkeys(_strays(store, shared | {"most": min(step, _JUDGED_AT_ONCE)})))
    miscounts: list[Miscount] = []
    too_busy: list[str] = []
    for group in _GROUPS:
        tries = (_recount(store, shared | {"group": group, "most": step}) for _ in range(_TRIES))
        if (found := next((one for one in tries if one is not None), None)) is None:
            too_busy.append(group)
        miscounts += found or []
    return Checked(strays, list(dict.fromkeys(miscounts)), list(dict.fromkeys(too_busy)))


def _strays(store: Store, request: dict[str, Any]) -> Iterator[Stray]:
    for part in _PARTS:
        cursor = None
        while cursor != "0":
            reply = store.run(_FIND_STRAYS, request | {"part": part, "cursor": cursor or "0"})
            cursor = reply["cursor"]
            yield from (Stray(*found) for found in reply["strays"])


def _recount(store: Store, request: dict[str, Any]) -> list[Miscount] | None:
    reply = store.run(_RECOUNT, request)
    while "progress" in reply:
        reply = store.run(_RECOUNT, request | reply)
    return None if "is_busy" in reply else [Miscount(*found) for found in sorted(reply["wrong"])]
