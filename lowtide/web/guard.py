"""What every request passes first. A path needs a token unless it is listed here as open.

There are no cookies: browsers send those with the requests of foreign pages, and to every other
port of the host. A foreign page cannot set the Authorization header, since CORS is never granted.
"""

from contextlib import suppress
from typing import Annotated

from fastapi import Depends
from fastapi.security import HTTPBearer
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lowtide.base.errors import RedisUnavailable
from lowtide.service import Service
from lowtide.service.caller import Forbidden
from lowtide.web.rendering import render
from lowtide.web.responses import answer_error, error_reply, json_reply
from lowtide.web.tokens import Tokens

MOST_BODY_BYTES = 4 * 1024 * 1024  # room for the largest payload, with its text escaped

_OPEN_PATHS = ("/healthz",)
_SIGNED_PATHS = "/hooks/"
# Paths that begin with these are for programs. Any other gets a page, even if it is unknown.
_FOR_PROGRAMS = ("api", "meter", "openapi.json")
_TOO_LARGE = "The body is over the limit of {} MiB"
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


_BEARER = HTTPBearer(auto_error=False)  # for OpenAPI: the guard has checked the token


async def _service(request: Request, _: Annotated[object, Depends(_BEARER)]) -> Service:
    service: Service = request.app.state.service
    return service.acting_for(request.state.caller)


Served = Annotated[Service, Depends(_service)]  # the service, on behalf of the request's caller


class Guard:
    def __init__(self, app: ASGIApp, tokens: Tokens) -> None:
        self._app = app
        self._tokens = tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        request, path = Request(scope, receive), scope["path"]
        if path in _OPEN_PATHS or path.startswith(_SIGNED_PATHS):
            await self._app(scope, receive, send_with_headers)
            return

        if (request.method, path) == ("POST", "/sign-in"):
            answer: Response | None = self._redeem(request)
        else:
            answer = await (self._admit_scraper if path == "/metrics" else self._admit)(request)
        await (answer or self._app)(scope, limited(request, MOST_BODY_BYTES), send_with_headers)

    async def _admit(self, request: Request) -> Response | None:
        first = request.scope["path"][1:].partition("/")[0]
        request.state.is_page = is_page = request.method == "GET" and first not in _FOR_PROGRAMS
        try:
            if not (grant := await self._tokens.identify(_token_of(request, is_page=is_page))):
                return _refusal(is_page=is_page)
            request.state.caller = grant.caller
        except RedisUnavailable as error:
            return answer_error(request, error) if is_page else error_reply(str(error), 503)
        except Forbidden as error:
            return answer_error(request, error)
        if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
            return error_reply(f"{_TOO_LARGE.format(MOST_BODY_BYTES >> 20)}.", 413)
        # Every body is JSON, though `curl -d` calls it a form.
        MutableHeaders(scope=request.scope)["content-type"] = "application/json"
        return None

    async def _admit_scraper(self, request: Request) -> Response | None:
        """Anyone may scrape, but only some see the tenants. A wrong token must not go unnoticed."""
        request.state.sees_tenants = False
        if token := _token_of(request, is_page=False):
            with suppress(RedisUnavailable):  # which is what the scrape will say
                if not (grant := await self._tokens.identify(token)):
                    return _refusal(is_page=False)
                request.state.sees_tenants = grant.role != "tenant"
        return None

    def _redeem(self, request: Request) -> Response:
        code = request.headers.get("authorization", "").partition(" ")[2]
        if token := self._tokens.redeem(code):
            return json_reply({"token": token})
        return error_reply("That link was used already, or is from before a restart.", 401)


def _token_of(request: Request, *, is_page: bool) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        token = request.query_params.get("token", "") if is_page else ""
    return token.strip()


def _refusal(*, is_page: bool) -> Response:
    message = "This needs a valid token, in the header `Authorization: Bearer TOKEN`."
    # The page holds nothing of the fleet. Its script asks again with the token in the browser.
    reply = render("sign-in.html", 401) if is_page else error_reply(message, 401)
    reply.headers["WWW-Authenticate"] = "Bearer"
    return reply


def limited(request: Request, most_bytes: int) -> Receive:
    """Counts the body as it comes, since a chunked one does not say its length beforehand."""
    size, declared = 0, int(request.headers.get("content-length", 0))

    async def receive_within_limit() -> Message:
        nonlocal size
        if declared <= most_bytes:
            message = await request.receive()
            if (size := size + len(message.get("body", b""))) <= most_bytes:
                return message
        raise HTTPException(413, _TOO_LARGE.format(most_bytes >> 20))

    return receive_within_limit
