"""The meter for callers outside the fleet, at /meter/PROVIDER/SDK."""

from starlette.types import ASGIApp, Receive, Scope, Send

from lowtide.jobs.meter.proxy.app import Proxy
from lowtide.jobs.meter.relay import Sender
from lowtide.service import Service
from lowtide.service.caller import Forbidden
from lowtide.web.tokens import Tokens

PREFIX = "/meter"


class WithMeter:
    """Comes before the guard, since SDKs send the token in other headers, and larger bodies."""

    def __init__(self, app: ASGIApp, service: Service, tokens: Tokens) -> None:
        self._app, self._service, self._tokens = app, service, tokens
        self._proxy = Proxy(service.calls.admitter, self._identify, PREFIX)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._proxy if scope["path"].startswith(f"{PREFIX}/") else self._app
        await app(scope, receive, send)

    async def close(self) -> None:
        await self._proxy.close()

    def _identify(self, tokens: list[str], provider: str) -> Sender:
        for caller in filter(None, map(self._tokens.identify, tokens)):
            return Sender(self._service.acting_for(caller).calls.payer_at_meter(provider))
        raise Forbidden("Give one of lowtide's tokens as the API key.")
