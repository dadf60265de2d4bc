"""Finding marked text, byte for byte, in Redis and in the hosts' LOWTIDE_HOME."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tests.chaos.fleet import Fleet
from tests.chaos.processes import wait_for

MARK = "doomed{}x"

_MARKS = re.compile(MARK.format(r"\d+").encode())

Finds = set[tuple[str, str]]  # each is a mark and its place


def marks_in_redis(fleet: Fleet, pattern: str = "*") -> Finds:
    """A dump also has the bytes of what Redis has only marked as deleted."""
    redis: Any = fleet.store.redis

    def dump() -> list[dict[bytes, bytes | None]]:
        names = redis.keys(pattern)
        with redis.pipeline() as pipeline:
            pipeline.config_set("rdbcompression", "no")
            for name in names:
                pipeline.dump(name)
            return [dict(zip(names, pipeline.execute()[1:], strict=True))]

    (dumps,) = wait_for(dump, "a dump of Redis")
    return {it for key, data in dumps.items() for it in _find(key.decode(), data or b"")}


def marks_on_hosts(fleet: Fleet) -> Finds:
    found = Finds()
    for site in fleet.sites:
        for folder, _, names in os.walk(site.home):
            for path in (Path(folder, name) for name in names):
                with suppress(OSError):
                    found |= _find(str(path.relative_to(fleet.folder)), path.read_bytes())
    return found


def _find(place: str, data: bytes) -> Finds:
    return {(mark.decode(), place) for mark in _MARKS.findall(place.encode() + data)}
