"""What operators can do with the to-do lists."""

from collections.abc import Callable
from contextlib import closing
from datetime import UTC, timedelta
from typing import TYPE_CHECKING

from pydantic import ValidationError

from lowtide.base.errors import UsageError, did_you_mean
from lowtide.dispatcher.health import SourceHealth, read_health
from lowtide.dispatcher.settings import Region, SourceSettings, TickTickSettings, zone_of
from lowtide.dispatcher.todos import binding, reread
from lowtide.dispatcher.todos.selftest import SelfTest
from lowtide.dispatcher.todos.snapshot import TaskStatus, read_snapshot
from lowtide.dispatcher.todos.sources import open_source
from lowtide.host.settings import Settings
from lowtide.service import Service

if TYPE_CHECKING:
    from lowtide.dispatcher.todos.sources.ticktick import AccountList


class Sources:
    """What takes `settings` opens the list itself, so it works on a host that can reach that."""

    def __init__(self, service: Service) -> None:
        service.caller.must_be_operator()
        self._store = service.store

    def polled(self) -> list[SourceHealth]:
        return read_health(self._store).sources

    def last_poll(self, name: str) -> tuple[SourceHealth, list[TaskStatus]]:
        """How it went, and all that the last good one saw."""
        return self._health_of(name), read_snapshot(self._store, name)

    def test(
        self, settings: Settings, name: str, timeout: timedelta, on_passed: Callable[[str], None]
    ) -> None:
        """Follow a throwaway task to its end. The first step that fails raises, with the cause."""
        chosen = _named(settings, name)
        zone = zone_of(chosen, settings.policy.timezone)
        with closing(open_source(chosen, zone, self._store)) as source:
            SelfTest(self._store, name, chosen, source).run(timeout, on_passed)

    def approve(self, name: str) -> int:
        """Returns how many tasks were held for approval."""
        return reread.approve(self._store, self._health_of(name).name)

    def adopt(self, settings: Settings, name: str) -> str:
        """Bind it to the list that the settings name, if that can be read. Returns its place."""
        with closing(open_source(_named(settings, name), UTC)) as source:
            source.poll()
            binding.adopt(self._store, name, source.place)
        return source.place

    def forget(self, name: str) -> None:
        binding.forget_source(self._store, name)

    def _health_of(self, name: str) -> SourceHealth:
        polled = {source.name: source for source in self.polled()}
        if name not in polled:
            raise UsageError(f"No source {name!r} has been polled. {did_you_mean(name, polled)}")
        return polled[name]


def account_of(settings: Settings, name: str) -> TickTickSettings:
    if not isinstance(account := _named(settings, name), TickTickSettings):
        raise UsageError(f"Source {name!r} is not in TickTick or Dida365, so it has no lists.")
    return account


def account_at(token_env: str, region: Region, base_url: str | None) -> TickTickSettings:
    """Enough settings to ask for the lists, before the person knows what to write."""
    given = {"token_env": token_env, "region": region, "base_url": base_url}
    unused = {"kind": "ticktick", "handler": "none", "inbox": {"id": "inbox", "name": "Inbox"}}
    try:
        return TickTickSettings.model_validate(given | unused)
    except ValidationError:
        raise UsageError(
            "--token-env takes a variable's name, not the token, and --base-url an http(s) URL."
        ) from None


def lists_of(account: TickTickSettings) -> list["AccountList"]:
    """It needs no Redis."""
    from lowtide.dispatcher.todos.sources.ticktick import TickTickSource  # It loads httpx.

    with closing(TickTickSource(account, UTC, None)) as source:
        return source.lists()


def _named(settings: Settings, name: str) -> SourceSettings:
    known = settings.dispatcher.sources
    if name not in known:
        raise UsageError(f"The settings have no source {name!r}. {did_you_mean(name, known)}")
    return known[name]
