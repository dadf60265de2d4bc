"""A request to the meter from outside the fleet, and its reply, over ASGI."""

import asyncio
from typing import Any

from starlette.types import Receive, Scope, Send

from lowtide.jobs.meter.proxy.exchange import Exchange
from lowtide.jobs.meter.wire.reply import Reply
from lowtide.web.serving import DropConnection


class AsgiExchange(Exchange):
    def __init__(self, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(
            scope["method"], path, scope["query_string"].decode("latin-1"), scope["headers"]
        )
        self._receive, self._send = receive, send

    async def read_piece(self) -> tuple[bytes, bool]:
        message = await self._receive()
        return message.get("body", b""), message.get("more_body", False)

    def watch_client(self) -> asyncio.Future[Any]:
        return asyncio.ensure_future(self._receive())

    async def begin(self, reply: Reply) -> None:
        self.has_begun = True
        pairs = [(n.encode(), value.encode(errors="replace")) for n, value in reply.headers.items()]
        await self._send({"type": "http.response.start", "status": reply.status, "headers": pairs})

    async def write(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def finish(self, reply: Reply) -> None:
        if not self.has_begun:
            headers = {**reply.headers, "content-length": str(len(reply.body))}
            await self.begin(reply._replace(headers=headers))
        await self._send({"type": "http.response.body", "body": reply.body, "more_body": False})

    def drop(self) -> None:
        raise DropConnection
