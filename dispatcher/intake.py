"""The sources and the schedules: the part of a dispatcher that can be replaced while it runs."""

from collections.abc import Callable
from datetime import tzinfo
from functools import partial
from typing import NamedTuple

from lowtide.base.zones import host_zone
from lowtide.dispatcher.lookout import Lookout
from lowtide.dispatcher.receipts.delivery import GIVE_UP_AFTER, Delivery
from lowtide.dispatcher.schedules.scheduler import Scheduler
from lowtide.dispatcher.settings import DispatcherSettings, SourceSettings, zone_of
from lowtide.dispatcher.todos.poller import Poller
from lowtide.dispatcher.todos.reconcile import Reconciler
from lowtide.dispatcher.todos.sources import open_source
from lowtide.dispatcher.todos.writeback import Outbox, WriteBack
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.store import Store

CheckSource = Callable[[str, SourceSettings], None]  # raises if those settings are out of date


class Loop(NamedTuple):
    """Work that a dispatcher repeats in a thread of its own."""

    name: str
    step: Callable[[], float]  # does a little, and returns the seconds until it wants to again
    retry_s: float = 5.0  # how long to rest if it raises


class Intake:
    def __init__(
        self,
        store: Store,
        enqueuer: Enqueuer,
        settings: DispatcherSettings,
        timezone: str | None,
        check_source: CheckSource,
    ) -> None:
        self._store, self._enqueuer, self._check_source = store, enqueuer, check_source
        self.pollers: list[tuple[Poller, Delivery]] = []  # each with its write-backs
        self.outboxes: list[Delivery] = []
        for name, source in settings.sources.items():
            self._add_source(name, source, zone_of(source, timezone))
        self.scheduler: Scheduler | None = None
        if settings.schedules:
            self.scheduler = Scheduler(store, enqueuer, settings.schedules, timezone or host_zone())

    @property
    def deliveries(self) -> list[Delivery]:
        return [*(write_backs for _, write_backs in self.pollers), *self.outboxes]

    @property
    def loops(self) -> list[Loop]:
        pollers, lookout = [poller for poller, _ in self.pollers], Lookout(self._store)
        return [
            *(Loop(f"poll:{p.name}", p.step, p.settings.interval.total_seconds()) for p in pollers),
            *(Loop(it.name, lookout.minding(it)) for it in self.deliveries),
            *([Loop("schedules", self.scheduler.step)] if self.scheduler else []),
        ]

    def close(self) -> None:
        for poller, _ in self.pollers:
            poller.source.close()

    def _add_source(self, name: str, settings: SourceSettings, zone: tzinfo) -> None:
        store = self._store
        source = open_source(settings, zone, store)
        write_back = WriteBack(store, name, source, zone)
        reconciler = Reconciler(store, self._enqueuer, name, settings, source, write_back)
        check = partial(self._check_source, name, settings)
        poller = Poller(store, name, settings, source, reconciler, check)
        self.pollers.append((poller, Delivery(store, write_back, looks_back=GIVE_UP_AFTER)))
        if settings.outbox:
            self.outboxes.append(Delivery(store, Outbox(store, name, source, zone)))
