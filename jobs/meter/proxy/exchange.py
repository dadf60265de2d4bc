"""One request of a client and our reply, whichever server has taken it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from lowtide.base.errors import UsageError
from lowtide.jobs.meter.wire.formats import FORMATS
from lowtide.jobs.meter.wire.reply import Reply

MOST_BODY_BYTES = 64 * 1024 * 1024
GRACE_S = 1  # for requests that are under way when their server stops
# Longer than clients keep an idle connection, so that none sends a request as a server closes it.
KEEP_ALIVE_S = 120


class Exchange(ABC):
    """Writing to a client that has gone does nothing, since its call is read to its end."""

    has_begun = False

    def __init__(
        self, method: str, path: str, query: str, headers: Iterable[tuple[bytes, bytes]]
    ) -> None:
        self.method, self.path, self.query = method, path, query
        self.headers: dict[str, str] = {}
        for raw_name, raw_value in headers:
            name, value = raw_name.lower().decode("latin-1"), raw_value.decode("latin-1")
            self.headers[name] = f"{self.headers[name]},{value}" if name in self.headers else value

    @property
    def tokens(self) -> list[str]:
        """In any format's header, since an SDK may send several."""
        shown = (wire.read_key(self.headers.get(wire.key_header, "")) for wire in FORMATS.values())
        return [token.strip() for token in shown if token]

    async def read_body(self) -> bytes:
        if self.headers.get("content-encoding", "identity") != "identity":
            raise UsageError("The meter cannot read a compressed request.")
        chunks, size, has_more = [], int(self.headers.get("content-length", 0)), True
        is_counted = not size
        while has_more and size <= MOST_BODY_BYTES:
            chunk, has_more = await self.read_piece()
            chunks.append(chunk)
            size += len(chunk) if is_counted else 0
        if has_more or size > MOST_BODY_BYTES:
            raise UsageError(
                f"The request is over the meter's limit of {MOST_BODY_BYTES >> 20} MiB."
            )
        return b"".join(chunks)

    @abstractmethod
    async def read_piece(self) -> tuple[bytes, bool]:
        """Of the body, and whether more follows. None does once the client has gone."""

    @abstractmethod
    def watch_client(self) -> asyncio.Future[Any]:
        """Done when the client has gone. Only after the body has been read."""

    @abstractmethod
    async def begin(self, reply: Reply) -> None:
        """Sends its status and headers, and sets `has_begun`."""

    @abstractmethod
    async def write(self, data: bytes) -> None: ...

    @abstractmethod
    async def finish(self, reply: Reply) -> None:
        """With a whole reply, or with the last piece of one that has begun."""

    @abstractmethod
    def drop(self) -> None:
        """Ends the connection in mid-reply, so that the client sees a failure."""
