"""What a change of handlers or providers means for the jobs that are there already."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from lowtide.base.names import DEFAULT
from lowtide.base.text import count_of
from lowtide.jobs.policy.handlers import Handler
from lowtide.store import Script, Store, keys

_SURVEY = Script("jobs/survey")
_FOLLOW = Script("jobs/follow")

Handlers = Mapping[str, Handler]


class _Group(NamedTuple):
    """Jobs that a change treats alike. What they lack is empty."""

    handler: str
    pool: str
    provider: str
    account: str
    own_provider: str
    own_account: str


def note_places(store: Store, handlers: Handlers) -> None:
    """Record the handlers' providers and accounts, so that their jobs follow them from there."""
    places = []
    for name, handler in handlers.items():
        if place := _place(handler):
            places += [f"{name} {place[0]}", f"{name} {place[0]} {place[1]}"]
    if places:
        with store.errors():
            store.redis.sadd(keys.HANDLER_PLACES, *places)


def follow(store: Store, old: Handlers, new: Handlers) -> None:
    """Move the waiting jobs of the handlers that have changed. A claim never runs one unmoved."""
    changed = dict.fromkeys(_changed(old, new), True)
    page: dict[str, str] = {}
    while changed and (page := store.run(_FOLLOW, {"handlers": changed, **page})):
        pass


def describe_touched(
    store: Store, old: Handlers, new: Handlers, gone: Collection[str]
) -> list[str]:
    """A sentence for each thing that happens to jobs. `gone` are the providers that are removed."""
    if not gone and not _changed(old, new) & old.keys():
        return []
    found = Counter[tuple[str, str]]()
    for state, fate_of in (("waiting", _fate_of_waiting), ("tracking", _fate_of_tracked)):
        for group, count in _survey(store, state):
            if fate := fate_of(group, old, new, gone):
                found["waiting job" if state == "waiting" else "tracked job", fate] += count
    return [f"{count_of(count, noun)} {fate}" for (noun, fate), count in sorted(found.items())]


def _fate_of_waiting(jobs: _Group, old: Handlers, new: Handlers, gone: Collection[str]) -> str:
    name, before, after = jobs.handler, old.get(jobs.handler), new.get(jobs.handler)
    if after and after.kind == "pool":
        return f"of handler {name} will go to the members of that pool."
    if before and not after:
        if (pool := new.get(jobs.pool)) and pool.kind == "pool":
            return f"of handler {name} will go to the other members of pool {jobs.pool}."
        return f"cannot start without handler {name}. Put it back, or cancel them."
    was, now = _place(before), _place(after)
    if was and now and jobs.provider == was[0] and not jobs.own_provider:
        if was[0] != now[0]:
            return f"will follow handler {name} from provider {was[0]} to {now[0]}."
        if was[1] == jobs.account != now[1] and not jobs.own_account:
            return f"will follow handler {name} from account {was[1]} to {now[1]}."
    if jobs.provider in gone:
        return f"cannot start without provider {jobs.provider}. Put it back, or cancel them."
    return ""


def _fate_of_tracked(jobs: _Group, old: Handlers, new: Handlers, gone: Collection[str]) -> str:
    name, before, after = jobs.handler, old.get(jobs.handler), new.get(jobs.handler)
    if not before or not before.can_track:
        return ""
    if not after or after.kind != before.kind:
        return f"cannot be polled without handler {name}. Keep it as it is until they have ended."
    if before.provider != after.provider or jobs.provider in gone:
        return (
            f"of handler {name} will stay with provider {jobs.provider}. "
            "Keep a worker that serves it until they have ended."
        )
    return ""


def _survey(store: Store, state: str) -> Iterator[tuple[_Group, int]]:
    skip = 0
    while skip is not None:
        page = store.run(_SURVEY, {"state": state, "skip": skip})
        for words, count in dict(page["groups"]).items():
            yield _Group(*(word.strip(".") for word in words.split(" ")[:6])), count
        skip = page.get("skip")


def _place(handler: Handler | None) -> tuple[str, str] | None:
    if not handler or handler.kind == "pool":
        return None
    return handler.provider, handler.account or DEFAULT


def _changed(old: Handlers, new: Handlers) -> set[str]:
    """The handlers that have come, gone, moved, or changed their kind."""

    def essence(handler: Handler | None) -> object:
        return handler and (handler.kind, _place(handler), getattr(handler, "moves_jobs", None))

    return {name for name in {*old, *new} if essence(old.get(name)) != essence(new.get(name))}
