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

# `define` runs a script's libraries, and gives a function that runs the script's own lines.
_DEFINE = "local function define(RQ_PREFIX)"
_RUN = "return function(...) local refusal = begin_run(...) if refusal then return refusal end"
_END = "end end"

_AS_SCRIPT = "return define(ARGV[3])(ARGV)"
# Redis lets a library call nothing while it loads, so the first call defines it.
_AS_FUNCTION = """
local run, rq_prefix
local function call(_, arguments)
  if not arguments[1] then return "loaded" end
  if arguments[3] ~= rq_prefix then run, rq_prefix = define(arguments[3]), arguments[3] end
  return run(arguments)
end
redis.register_function({{ function_name = "{name}", callback = call, flags = {{ {flags} }} }})
"""

Line = tuple[str, int, str]  # a file, the number of a line in it, and its text


class Script:
    """The script "jobs/claim" is the file jobs/lua/claim.lua.

    A line `-- include admission/pause` stands for admission/lua/lib/pause.lua, the first time that
    it is named. `KEY.NAME` stands for that name's value in keys.py.

    A script that begins with `#!lua`, and perhaps Redis's flags, can also be loaded as a Redis
    Function. Its libraries are then defined once, and only its own lines run each time.

    Where the URL asks to wait for replicas, a script with the line `-- replica awaited` counts as
    done only once they have it. One with `-- replica required` is not even sent without them.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    @cached_property
    def text(self) -> str:
        """With its includes, as it was written."""
        return "\n".join([*(text for *_, text in self._lines()), _AS_SCRIPT])

    @cached_property
    def source(self) -> str:
        """For EVAL: the same lines, without what only a reader needs."""
        return _KEY.sub(lambda found: f'"{getattr(keys, found[1])}"', _UNREAD.sub("", self.text))

    @cached_property
    def sha(self) -> str:
        return hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()

    @cached_property
    def function(self) -> str | None:
        """Its name as a function. A whole server shares those, whatever versions use it."""
        return f"{self._library}_{self.sha}" if self.source.startswith("#!lua") else None

    @property
    def function_source(self) -> str:
        """For FUNCTION LOAD. It replaces any other version of this script, so none piles up."""
        first, _, rest = self.source.removesuffix(_AS_SCRIPT).partition("\n")
        flags = ", ".join(f'"{flag}"' for flag in re.findall(r"[=,]([\w-]+)", first))
        registering = _AS_FUNCTION.format(name=self.function, flags=flags)
        return f"#!lua name={self._library}\n{rest}{registering}"

    @cached_property
    def replica(self) -> str | None:
        return found[1] if (found := _REPLICA.search(self.text)) else None

    def locate(self, line: int) -> str:
        """The file and line that a line of either source came from."""
        return "{}:{}".format(*list(self._lines())[:line][-1])

    @property
    def _library(self) -> str:
        return "lowtide_" + self.name.replace("/", "_")

    def _lines(self) -> Iterator[Line]:
        path = self.name.replace("/", "/lua/") + ".lua"
        own = _read(path)
        last_include = max(number for _, number, text in own if text.startswith(_INCLUDE))
        yield own[0]
        yield path, 1, _DEFINE
        yield from _expand(own[1:last_include], set())
        yield path, last_include, _RUN
        yield from own[last_include:]
        yield path, len(own), _END


def _read(path: str) -> list[Line]:
    lines = (_PACKAGE / path).read_text(encoding="utf-8").splitlines()
    return [(path, number, text) for number, text in enumerate(lines, 1)]


def _expand(lines: list[Line], included: set[str]) -> Iterator[Line]:
    for line in lines:
        if not line[2].startswith(_INCLUDE):
            yield line
        elif (name := line[2].removeprefix(_INCLUDE)) not in included:
            included.add(name)
            yield from _expand(_read(name.replace("/", "/lua/lib/", 1) + ".lua"), included)
