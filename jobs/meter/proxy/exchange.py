"""One request of a client and our reply, over ASGI."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from lowtide.base.errors import UsageError
from lowtide.jobs.meter.wire.formats import FORMATS
from lowtide.jobs.meter.wire.reply import Reply

MOST_BODY_BYTES = 64 * 1024 * 1024

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]


class Exchange:
    def __init__(self, scope: Message, receive: Receive, send: Send) -> None:
        self.method: str = scope["method"]
        self.query: str = scope["query_string"].decode("latin-1")
        self.headers: dict[str, str] = {}
        for name, value in (
            (n.decode("latin-1"), v.decode("latin-1")) for n, v in scope["headers"]
        ):
            self.headers[name] = f"{self.headers[name]},{value}" if name in self.headers else value
        self.has_begun = False
        self._receive, self._send = receive, send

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
            message = await self._receive()
            chunks.append(message.get("body", b""))
            size += len(chunks[-1]) if is_counted else 0
            has_more = message.get("more_body", False)
        if has_more or size > MOST_BODY_BYTES:
            raise UsageError(
                f"The request is over the meter's limit of {MOST_BODY_BYTES >> 20} MiB."
            )
        return b"".join(chunks)

    def watch_client(self) -> asyncio.Future[Any]:
        """Done when the client has gone. Only after the body has been read."""
        return asyncio.ensure_future(self._receive())

    async def begin(self, reply: Reply) -> None:
        self.has_begun = True
        pairs = [(n.encode(), value.encode(errors="replace")) for n, value in reply.headers.items()]
        await self._send({"type": "http.response.start", "status": reply.status, "headers": pairs})

    async def write(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def finish(self, reply: Reply) -> None:
        """With a whole reply, or with the last piece of one that has begun."""
        if not self.has_begun:
            headers = {**reply.headers, "content-length": str(len(reply.body))}
            await self.begin(reply._replace(headers=headers))
        await self._send({"type": "http.response.body", "body": reply.body, "more_body": False})
