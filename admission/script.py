"""Lua scripts, put together from files."""

import hashlib
import re
from functools import cached_property
from pathlib import Path

_PACKAGE = Path(__file__).absolute().parent.parent
_INCLUDE = re.compile(r"^-- include (\S+)$", re.MULTILINE)
_REPLICA = re.compile(r"^-- replica (required|awaited)$", re.MULTILINE)


class Script:
    """The script "jobs/claim" is the file jobs/lua/claim.lua.

    A line `-- include admission/pause` stands for that file, the first time that it is named.

    Where the URL asks to wait for replicas, a script with the line `-- replica awaited` counts as
    done only once they have it. One with `-- replica required` is not even sent without them.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    @cached_property
    def source(self) -> str:
        return _expand(self.name, set())

    @cached_property
    def replica(self) -> str | None:
        return found[1] if (found := _REPLICA.search(self.source)) else None

    @cached_property
    def sha(self) -> str:
        return hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()


def _expand(name: str, included: set[str]) -> str:
    if name in included:
        return ""
    included.add(name)
    layer, _, stem = name.rpartition("/")
    text = (_PACKAGE / layer / "lua" / f"{stem}.lua").read_text(encoding="utf-8")
    return _INCLUDE.sub(lambda line: _expand(line[1], included), text)
