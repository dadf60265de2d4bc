"""Which handlers a name stands for, since it may be that of a pool."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lowtide.jobs.policy.handlers import Handler


def handlers_behind(name: str, handlers: Mapping[str, "Handler"]) -> dict[str, "Handler"]:
    """Those that run the jobs which are given to `name`: a pool's members, or else itself."""
    names = handler.members if (handler := handlers[name]).kind == "pool" else (name,)
    return {member: handlers[member] for member in names}


def with_members(names: Iterable[str], handlers: Mapping[str, "Handler"]) -> set[str]:
    """The handlers that jobs for these may have. A pool's job belongs to the member that got it."""
    known = [name for name in names if name in handlers]
    return {*known, *(member for name in known for member in handlers_behind(name, handlers))}
