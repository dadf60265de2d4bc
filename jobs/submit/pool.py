"""Spreading jobs over the members of a pool. The choice is made when a job is stored."""

import hashlib
import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from lowtide.admission.reasons import LIFTABLE
from lowtide.base.errors import UsageError
from lowtide.base.names import DEFAULT
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.policy.handlers import Handler, PoolHandler
from lowtide.store import Script, Store

_POOL = Script("jobs/pool")


@dataclass
class _Pool:
    loads: dict[str, int]  # of the members that may be picked
    round: int


class Picker:
    """Picks for one batch of requests, with one look at Redis for each pool."""

    def __init__(
        self, store: Store, handlers: Mapping[str, Handler], requests: Iterable[JobRequest]
    ) -> None:
        self._store = store
        self._handlers = handlers
        self._requests = requests
        self._pools: dict[str, _Pool] = {}

    def pick(self, request: JobRequest) -> str | None:
        """The member, or None if the request is not for a pool."""
        name = request.target
        settings = self._handlers.get(name) if isinstance(name, str) else None
        if not name or settings is None or settings.kind != "pool":
            return None
        if request.options.get("provider") or request.options.get("account"):
            raise UsageError(
                f"{name!r} is a pool, whose members have their providers and accounts."
            )
        if name not in self._pools:
            self._pools[name] = self._read(name, settings)
        pool = self._pools[name]
        member = _choose(settings, pool, request)
        pool.loads[member] += 1
        pool.round += 1
        return member

    def _read(self, name: str, settings: PoolHandler) -> _Pool:
        members = {member: self._handlers[member] for member in settings.members}
        request = {
            "pool": name,
            "members": [
                (member, h.provider, h.account or DEFAULT) for member, h in members.items()
            ],
            "count": sum(request.target == name for request in self._requests),
        }
        reply = self._store.run(_POOL, request)
        found = dict(zip(members, reply["members"], strict=True))
        loads = {
            member: load for member, (codes, load) in found.items() if LIFTABLE.isdisjoint(codes)
        }
        # If every member is shut, the job must wait at one of them.
        return _Pool(loads or {member: load for member, (_, load) in found.items()}, reply["round"])


def _choose(settings: PoolHandler, pool: _Pool, request: JobRequest) -> str:
    members = list(pool.loads)
    match settings.strategy:
        case "ordered":  # The script that stores the job passes over those that cannot work on it.
            return members[0]
        case "round_robin":
            return members[pool.round % len(members)]
        case "least_active":
            first = pool.round % len(members)  # so that ties take turns
            return min(members[first:] + members[:first], key=pool.loads.__getitem__)
        case "hash":
            # Rendezvous hashing: when a member comes or goes, no other member's keys move.
            text = repr(list(request.args))
            key = request.options.get(settings.hash_by)
            key = key or (DEFAULT if settings.hash_by == "tenant" else text)
            return max(members, key=lambda m: hashlib.sha256(ascii((m, key)).encode()).digest())
    return random.choices(members, [settings.weights.get(member, 1) for member in members])[0]
