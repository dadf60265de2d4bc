"""The meter for callers outside the fleet, at /meter/PROVIDER/SDK."""

import asyncio
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Receive, Scope, Send

from lowtide.base.errors import RedisUnavailable
from lowtide.jobs.meter.admitter import LONGEST_WAIT_S
from lowtide.jobs.meter.sender import Sender
from lowtide.service import Service
from lowtide.service.caller import Forbidden
from lowtide.service.tokens import Grant
from lowtide.web.exchange import AsgiExchange
from lowtide.web.tokens import Tokens

if TYPE_CHECKING:
    from lowtide.jobs.meter.proxy.app import Proxy

PREFIX = "/meter"

_TRY_EVERY_S = 0.25


class WithMeter:
    """Comes before the guard, since SDKs send the token in other headers, and larger bodies."""

    def __init__(self, app: ASGIApp, service: Service, tokens: Tokens) -> None:
        self._app, self._service, self._tokens = app, service, tokens
        self._proxy: Proxy | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].startswith(f"{PREFIX}/"):
            exchange = AsgiExchange(scope["path"].removeprefix(PREFIX), scope, receive, send)
            await self._open_proxy().answer(exchange)
        else:
            await self._app(scope, receive, send)

    async def close(self) -> None:
        if self._proxy:
            await self._proxy.close()

    def _open_proxy(self) -> "Proxy":
        from lowtide.jobs.meter.proxy.app import Proxy  # It is slow to import.

        self._proxy = self._proxy or Proxy(self._service.calls.admitter, self._identify)
        return self._proxy

    async def _identify(self, tokens: list[str], provider: str) -> Sender:
        for token in tokens:
            if grant := await self._find(token):
                return Sender(self._service.acting_for(grant.caller).calls.payer_at_meter(provider))
        raise Forbidden("Give one of lowtide's tokens as the API key.")

    async def _find(self, token: str) -> Grant | None:
        """A call waits out a restart of Redis here, as it does for its admission."""
        give_up_at = time.monotonic() + LONGEST_WAIT_S
        while time.monotonic() < give_up_at:
            with suppress(RedisUnavailable):
                return await self._tokens.identify(token)
            await asyncio.sleep(_TRY_EVERY_S)
        return await self._tokens.identify(token)
