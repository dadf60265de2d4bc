"""Follows the file in which Codex keeps a session, as that grows."""

import glob
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lowtide.jobs.kinds.agent.events import Lines, parse_event

_CHUNK_BYTES = 1024 * 1024
_MOST_CHUNKS = 64  # at one look, so that a timeout is still noticed
_LONGEST_PAUSE_S = 2.0


class SessionFile:
    def __init__(self, take: Callable[[dict[str, Any]], None]) -> None:
        self._lines = Lines(lambda line: take(parse_event(line) or {}))
        self._path: str | None = None
        self._offset = 0
        self._search_at, self._pause_s = 0.0, 0.02

    def look(self, home: str, session: str, *, is_last: bool) -> None:
        # A search reads every day's folder, and an ephemeral session never gets a file.
        if not self._path and (is_last or time.monotonic() >= self._search_at):
            pattern = f"sessions/*/*/*/rollout-*-{glob.escape(session)}.jsonl"
            self._path = next(glob.iglob(os.path.join(glob.escape(home), pattern)), None)
            self._pause_s = min(self._pause_s * 1.2, _LONGEST_PAUSE_S)
            self._search_at = time.monotonic() + self._pause_s
        if self._path:
            with suppress(OSError):
                self._read_on(self._path)

    def _read_on(self, path: str) -> None:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            file.seek(self._offset)
            for _ in range(_MOST_CHUNKS):
                if not (chunk := file.read(_CHUNK_BYTES)):
                    break
                self._offset += len(chunk)
                self._lines.write(chunk)
