"""Cuts an agent's stdout into events, and writes them to the log as people would read them."""

from collections.abc import Callable
from typing import Any

from lowtide.base.loose_json import parse_object
from lowtide.jobs.kinds.agent.agent import Agent
from lowtide.jobs.process.output import Stream

LONGEST_EVENT_BYTES = 4 * 1024 * 1024


class Lines:
    """Hands on each line once it is whole, without what is past the longest length."""

    def __init__(self, take: Callable[[bytes], None]) -> None:
        self._take = take
        self._line = bytearray()

    def write(self, chunk: bytes) -> None:
        *ends, start = chunk.split(b"\n")
        for end in ends:
            self._add(end)
            self.end_line()
        self._add(start)

    def end_line(self) -> None:
        line, self._line = bytes(self._line), bytearray()
        self._take(line)

    def _add(self, part: bytes) -> None:
        self._line += part[: LONGEST_EVENT_BYTES - len(self._line)]


class Events:
    def __init__(self, agent: Agent, log: Stream) -> None:
        self._agent = agent
        self._log = log
        self._lines = Lines(self._read)
        self.write = self._lines.write

    def close(self) -> None:
        self._lines.end_line()
        self._agent.finish()
        self._log.close()

    def _read(self, line: bytes) -> None:
        if len(line) == LONGEST_EVENT_BYTES:
            self._agent.reports.worked = True  # no refusal is that long
        event = parse_event(line)
        shown = line.decode(errors="replace") if event is None else self._agent.read(event)
        if shown := shown.rstrip():
            self._log.write(f"{shown}\n".encode(errors="replace"))


def parse_event(line: bytes) -> dict[str, Any] | None:
    return parse_object(line.decode(errors="replace"))
