"""One request of a client and our answer, over ASGI."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any

from lowtide.base.errors import UsageError
from lowtide.jobs.meter.proxy.refusals import Answer
from lowtide.jobs.model.secrets import MASK

MOST_BODY_BYTES = 64 * 1024 * 1024
_SHORTEST_KEY = 8  # masking a placeholder such as "none" would garble the model's words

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
        self._key = b""

    @property
    def tokens(self) -> list[str]:
        """An SDK may send both headers."""
        bearer = self.headers.get("authorization", "").partition(" ")[2]
        return [token.strip() for token in (self.headers.get("x-api-key"), bearer) if token]

    def hide(self, key: str) -> None:
        """A provider's error may quote the key."""
        self._key = key.encode() if len(key) >= _SHORTEST_KEY else b""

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

    async def begin(self, status: int, headers: Mapping[str, str]) -> None:
        self.has_begun = True
        pairs = [
            (name.encode(), self.mask(value.encode(errors="replace")))
            for name, value in headers.items()
        ]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def write(self, data: bytes, *, is_last: bool = False) -> None:
        body = self.mask(data)
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})

    async def answer(self, answer: Answer) -> None:
        body = self.mask(answer.body)
        await self.begin(answer.status, {**answer.headers, "content-length": str(len(body))})
        await self.write(body, is_last=True)

    def mask(self, data: bytes) -> bytes:
        return data.replace(self._key, MASK.encode()) if self._key else data
