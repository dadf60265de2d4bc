"""One poll of one source: read the list, keep each task's job in step with it, leave a snapshot."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any
from uuid import uuid4

from lowtide.base.errors import LowtideError, RedisUnavailable, UsageError
from lowtide.base.text import one_line
from lowtide.base.units import from_ms, to_ms
from lowtide.dispatcher.keys import source_keys
from lowtide.dispatcher.settings import TodoSettings
from lowtide.dispatcher.todos.ledger import Ledger
from lowtide.dispatcher.todos.reconcile import Overtaken, Reconciler
from lowtide.dispatcher.todos.snapshot import encode_snapshot
from lowtide.dispatcher.todos.sources.source import Listing, Source, SourceError
from lowtide.dispatcher.todos.task import Task
from lowtide.store import Script, Store
from lowtide.store.keys import SOURCES

# A list that stays empty for this long really is.
DOUBT_EMPTY_FOR = timedelta(minutes=2)
_TRIES_WHEN_OVERTAKEN = 5

_BEGIN = Script("dispatcher/begin_poll")
_END = Script("dispatcher/end_poll")

logger = logging.getLogger(__name__)


@contextmanager
def shown_as_source(store: Store, name: str, interval: timedelta) -> Iterator[None]:
    """Record how a poll of something else went, for `status` and the alert on stale sources."""
    _begin(store, name, interval, place=name, poller=name, force=True)
    ending = {"keys": source_keys(name), "poll": uuid4().hex}
    try:
        yield
    except RedisUnavailable:
        raise
    except LowtideError as error:
        store.run(_END, {**ending, "error": one_line(str(error), 500)})
        raise
    store.run(_END, {**ending, **encode_snapshot([])})


@dataclass
class Poller:
    store: Store
    name: str
    settings: TodoSettings
    source: Source
    reconciler: Reconciler
    check_settings: Callable[[], None] = lambda: None  # raises if they are out of date

    def __post_init__(self) -> None:
        self._id = uuid4().hex
        self._has_polled = False
        self._first_seen: dict[tuple[str, str], datetime] | None = None

    def step(self) -> float:
        """Poll, unless another dispatcher just has. Returns the seconds until the next step."""
        force, self._has_polled = not self._has_polled, True
        self._poll(force=force, quiet_for=self.settings.settle)
        return self.settings.interval.total_seconds()

    def poll_now(self) -> None:
        self._poll(force=True, quiet_for=timedelta(0))

    def _poll(self, *, force: bool, quiet_for: timedelta) -> None:
        interval, place = self.settings.interval, self.source.place
        for _ in range(_TRIES_WHEN_OVERTAKEN):
            begun = _begin(
                self.store, self.name, interval, place=place, poller=self._id, force=force
            )
            if "skip" in begun:
                return
            if "bound_to" in begun:
                raise SourceError(
                    f"source {self.name!r} is bound to {begun['bound_to']}, so {place} is not "
                    f"read. If the list has moved here, run `lowtide sources adopt {self.name}`."
                )
            try:
                ending = self._reconcile(begun, quiet_for)
            except Overtaken:
                force = True
                continue
            except RedisUnavailable:
                raise
            except LowtideError as error:
                ending = {"error": one_line(str(error), 500)}
            except Exception as error:
                logger.exception("source %r: unexpected error", self.name)
                ending = {"error": one_line(f"unexpected {error!r}")}
            self.store.run(_END, {"keys": source_keys(self.name), "poll": uuid4().hex, **ending})
            if ending["error"]:
                raise SourceError(f"source {self.name!r}: {ending['error']}")
            return

    def _reconcile(self, begun: Any, quiet_for: timedelta) -> dict[str, Any]:
        if old_name := begun.get("known_as"):
            raise UsageError(
                f"its list was read as source {old_name!r}, whose tasks would run again. Use that "
                f"name, or let its jobs end and run `lowtide sources forget {old_name}`."
            )
        if "unmigrated" in begun:
            raise UsageError(
                "its ledger is that of an earlier version, so it is not read. "
                "Run `lowtide migrate` on this host."
            )
        stored = begun["version"], begun["entries"]
        ledger = Ledger(self.store, self.name, self.source.place, *stored)
        listing, now = self.source.poll(), self.store.now()
        self.check_settings()  # After the read, so that no new task runs on old settings.
        is_for_long = now - from_ms(begun.get("empty_since_ms", to_ms(now))) >= DOUBT_EMPTY_FOR
        believed = replace(listing, suspiciously_empty=False) if is_for_long else listing
        being_typed = self._being_typed(listing, now, quiet_for)
        statuses, error = self.reconciler.reconcile(ledger, believed, now, being_typed)
        outcome = {"suspiciously_empty": listing.suspiciously_empty, "error": error}
        return encode_snapshot(statuses) | outcome

    def _being_typed(self, listing: Listing, now: datetime, quiet_for: timedelta) -> set[Task]:
        """The tasks that may still be being typed. Those that were there at our start are not."""
        known = self._first_seen
        self._first_seen = {
            key: now - quiet_for if known is None else known.get(key, now)
            for key in ((task.id, task.fingerprint) for task in listing.tasks)
        }
        young = {key for key, since in self._first_seen.items() if now - since < quiet_for}
        return {t for t in listing.tasks if quiet_for and (t.id, t.fingerprint) in young}


def _begin(
    store: Store, name: str, interval: timedelta, *, place: str, poller: str, force: bool
) -> Any:
    source = {"keys": source_keys(name), "sources": SOURCES, "name": name, "place": place}
    poll = {"poller": poller, "interval_ms": to_ms(interval), "force": force}
    return store.run(_BEGIN, source | poll)
