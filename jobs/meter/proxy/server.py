"""Serves the proxy to a worker's own jobs, on loopback.

It uses aiohttp's server, which does less for each request than uvicorn with its parser in Python.
"""

import asyncio
import logging
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from lowtide.base.errors import LowtideError
from lowtide.jobs.meter.admitter import Admitter
from lowtide.jobs.meter.job_meter import JobMeter
from lowtide.jobs.meter.proxy.app import Proxy
from lowtide.jobs.meter.proxy.exchange import GRACE_S, KEEP_ALIVE_S, Exchange
from lowtide.jobs.meter.sender import Sender
from lowtide.jobs.meter.wire.reply import Reply

_BACKLOG = 2048
_UNREADABLE = (HttpProcessingError, web.RequestPayloadError)

logger = logging.getLogger(__name__)
# A request that is no HTTP is no fault of the worker's, and the error may quote a token.
logger.addFilter(
    lambda record: not (record.exc_info and isinstance(record.exc_info[1], _UNREADABLE))
)


class ProxyServer:
    """Its `loop` runs none of a job's code, so no job can hold up another's calls."""

    def __init__(self, admitter: Admitter, tokens: Mapping[str, JobMeter]) -> None:
        self._tokens, self._proxy = tokens, Proxy(admitter, self._identify)
        self.relay = self._proxy.relay
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.loop, self._closed = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="lowtide-meter", daemon=True)
        self._thread.start()

    def close(self) -> None:
        with suppress(RuntimeError):  # It is closed already.
            self.loop.call_soon_threadsafe(self._closed.set)
        self._thread.join(3 * GRACE_S)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        runner = web.ServerRunner(_Server(self._proxy), shutdown_timeout=GRACE_S / 2)
        await runner.setup()
        await web.SockSite(runner, self._listener, backlog=_BACKLOG).start()
        await self._closed.wait()
        await runner.cleanup()
        await self._proxy.close()

    async def _identify(self, tokens: list[str], provider: str) -> Sender:
        for meter in filter(None, map(self._tokens.get, tokens)):
            if provider in meter.apis:
                return Sender(meter.bill.payer_at(provider), meter)
        raise LowtideError(
            "This key belongs to no running job of that provider. A job uses the key and the "
            "address that its environment gives it."
        )


class _Server(web.Server):
    """Tells an exchange that its client has gone. aiohttp could only cancel it."""

    def __init__(self, proxy: Proxy) -> None:
        super().__init__(
            self._answer,
            logger=logger,
            access_log=None,
            auto_decompress=False,
            keepalive_timeout=KEEP_ALIVE_S,
        )
        self._proxy = proxy
        self._exchanges: dict[object, _OwnExchange] = {}  # by connection

    def connection_lost(self, handler: Any, exc: BaseException | None = None) -> None:
        if exchange := self._exchanges.get(handler):
            exchange.gone.cancel()
        super().connection_lost(handler, exc)

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        exchange = self._exchanges[request.protocol] = _OwnExchange(request)
        try:
            await self._proxy.answer(exchange)
        finally:
            del self._exchanges[request.protocol]
        return exchange.response


class _OwnExchange(Exchange):
    """aiohttp sends what is left of its `response` once the proxy is done."""

    def __init__(self, request: web.BaseRequest) -> None:
        query = request.rel_url.raw_query_string
        super().__init__(request.method, request.path, query, request.raw_headers)
        self._request = request
        self._waits_to_send = self.headers.get("expect", "").lower() == "100-continue"
        self.response = web.StreamResponse()
        self.gone: asyncio.Future[None] = asyncio.Future()
        if not request.transport:
            self.gone.cancel()

    async def read_piece(self) -> tuple[bytes, bool]:
        request = self._request
        if self._waits_to_send and request.transport:
            self._waits_to_send = False
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        with suppress(ConnectionError, *_UNREADABLE):
            if not self.gone.done():
                return await request.content.readany(), not request.content.at_eof()
        return b"", False

    def watch_client(self) -> asyncio.Future[Any]:
        return self.gone

    async def begin(self, reply: Reply) -> None:
        self.has_begun = True
        self.response = web.StreamResponse(status=reply.status, headers=_headers_of(reply))
        with suppress(ConnectionError):
            await self.response.prepare(self._request)

    async def write(self, data: bytes) -> None:
        with suppress(ConnectionError):
            if not self.gone.done():
                await self.response.write(data)

    async def finish(self, reply: Reply) -> None:
        if self.has_begun:
            with suppress(ConnectionError):
                await self.response.write(reply.body)
        else:
            headers = _headers_of(reply)
            self.response = web.Response(status=reply.status, headers=headers, body=reply.body)

    def drop(self) -> None:
        if transport := self._request.transport:
            transport.close()


def _headers_of(reply: Reply) -> dict[str, str]:
    return {name: text.encode(errors="replace").decode() for name, text in reply.headers.items()}
