"""An ASGI application, served from a thread beside whatever else the process does."""

import asyncio
import logging
import socket
import threading
from collections.abc import Awaitable, Callable
from typing import Any

import uvicorn

from lowtide.jobs.meter.proxy.exchange import GRACE_S, KEEP_ALIVE_S


class DropConnection(ConnectionError):
    """Raised in mid-reply, it ends the client's connection so that the client sees a failure."""


class Serving:
    """`closing` is awaited on the server's own loop, after the last request."""

    def __init__(
        self, app: Any, listener: socket.socket, closing: Callable[[], Awaitable[None]]
    ) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            # Left to choose, uvicorn takes httptools if it finds it. That sets no limit on
            # headers, and drops the body of a request that offers HTTP/2, as Java's do.
            http="h11",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,  # the address of a page may have a token in it
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=GRACE_S,
        )
        self._server = uvicorn.Server(config)
        logging.getLogger("uvicorn.error").addFilter(_is_fault)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)

        async def serve() -> None:
            await self._server.serve([listener])
            await closing()

        self._thread = threading.Thread(
            target=asyncio.run, args=[serve()], name="lowtide-http", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join(2 * GRACE_S)


def _is_fault(record: logging.LogRecord) -> bool:
    """A client that leaves and a reply that we drop are no faults of the server."""
    if record.exc_info and isinstance(record.exc_info[1], DropConnection):
        return False
    return "without completing response" not in str(record.msg)
