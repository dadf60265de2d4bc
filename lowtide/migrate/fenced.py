"""Redis as a migration reaches it: past the check of the format, and only while it is the one."""

import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar, cast

import redis

from lowtide.base.errors import LowtideError
from lowtide.store import Script, Store
from lowtide.store.formats import NeedsMigration

# Hash: each step that is done, and how far a step has got that must not do anything twice.
PROGRESS = "lowtide:migration:progress"

_WRITE = Script("migrate/write")
_SCANNED_AT_ONCE = 2000
_COMMANDS_AT_ONCE = 200

Command = tuple[str | int, ...]
T = TypeVar("T")


class FencedStore(Store):
    """Each script checks that the marker in Redis is still this one's token.

    So a migration that is started anew takes over, and the one before it can write no more.
    """

    def __init__(self, store: Store) -> None:
        vars(self).update(vars(store))
        self.token = secrets.token_hex(8)

    def check_format(self) -> None:
        """Any format will do."""

    def run(self, script: Script, request: Mapping[str, Any] | None = None) -> Any:
        try:
            return super().run(script, {**(request or {}), "migration": self.token})
        except NeedsMigration:
            raise LowtideError("Another `lowtide migrate` has taken over from this one.") from None

    def write(self, commands: Iterable[Command]) -> None:
        """In short scripts. Sending any of the commands twice must do no harm."""
        for page in pages(commands, _COMMANDS_AT_ONCE):
            self.run(_WRITE, {"commands": [list(map(str, command)) for command in page]})

    def names(self, pattern: str) -> Iterator[str]:
        """The keys that match. One may come twice."""
        for name in self.redis.scan_iter(pattern, _SCANNED_AT_ONCE):
            yield name.decode(errors="replace")

    def fields(self, key: str) -> Iterator[tuple[str, str]]:
        """Those of a hash, with their values. One may come twice."""
        for field, value in self.redis.hscan_iter(key, count=_COMMANDS_AT_ONCE):
            yield field.decode(errors="replace"), value.decode(errors="replace")

    def text(self, key: str, field: str | None = None) -> str:
        """A string, or a field of a hash. Empty if it is absent or of another type."""
        with suppress(redis.ResponseError):
            found = self.redis.hget(key, field) if field else self.redis.get(key)
            return cast(bytes, found or b"").decode(errors="replace")
        return ""


def pages(items: Iterable[T], size: int) -> Iterator[list[T]]:
    rest = iter(items)
    while page := list(islice(rest, size)):
        yield page
