"""Lua scripts, put together from files."""

import hashlib
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from lowtide.store import keys

_PACKAGE = Path(__file__).absolute().parent.parent
_REPLICA = re.compile(r"^-- replica (required|awaited)$", re.MULTILINE)
_INCLUDE = "-- include "
_KEY = re.compile(r"\bKEY\.(\w+)")
_UNREAD = re.compile(r"^ *--.*|^ +", re.MULTILINE)


class Script:
    """The script "jobs/claim" is the file jobs/lua/claim.lua.

    A line `-- include admission/pause` stands for admission/lua/lib/pause.lua, the first time that
    it is named. `KEY.NAME` stands for that name's value in keys.py.

    Where the URL asks to wait for replicas, a script with the line `-- replica awaited` counts as
    done only once they have it. One with `-- replica required` is not even sent without them.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    @cached_property
    def text(self) -> str:
        """With its includes, as it was written."""
        return "\n".join(text for *_, text in self._lines())

    @cached_property
    def source(self) -> str:
        """What Redis gets: the same lines, without what only a reader needs."""
        return _KEY.sub(lambda found: f'"{getattr(keys, found[1])}"', _UNREAD.sub("", self.text))

    @cached_property
    def replica(self) -> str | None:
        return found[1] if (found := _REPLICA.search(self.text)) else None

    @cached_property
    def sha(self) -> str:
        return hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()

    def locate(self, line: int) -> str:
        """The file and line that a line of `source` came from."""
        return "{}:{}".format(*list(self._lines())[line - 1])

    def _lines(self) -> Iterator[tuple[str, int, str]]:
        return _expand(self.name.replace("/", "/lua/") + ".lua", set())


def _expand(path: str, included: set[str]) -> Iterator[tuple[str, int, str]]:
    for number, text in enumerate((_PACKAGE / path).read_text(encoding="utf-8").splitlines(), 1):
        if not text.startswith(_INCLUDE):
            yield path, number, text
        elif (name := text.removeprefix(_INCLUDE)) not in included:
            included.add(name)
            yield from _expand(name.replace("/", "/lua/lib/", 1) + ".lua", included)
