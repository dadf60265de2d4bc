"""The way to a provider, with the real key."""

from collections.abc import Iterable
from functools import cache
from typing import IO
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from lowtide.admission.policy import Api
from lowtide.base.errors import UsageError
from lowtide.jobs.meter import real_keys
from lowtide.jobs.meter.wire.envelope import Envelope
from lowtide.jobs.meter.wire.formats import FORMATS
from lowtide.jobs.model.secrets import MASK, SHORTEST_SECRET

NOT_SENT = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
)

_FOR_ONE_HOP = {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
_ABOUT_BYTES = {"content-length", "content-encoding", "accept-encoding", "expect"}
_CREDENTIALS = {"api-key", "proxy-authorization", "cookie"}
_CREDENTIALS |= {wire.key_header for wire in FORMATS.values()}
_NOT_ASKED = {*_FOR_ONE_HOP, *_ABOUT_BYTES, *_CREDENTIALS, "host"}
# A wrong account gets a 401, which would hold the whole fleet.
_NOT_ASKED_BY_GUESTS = _NOT_ASKED.union(*(wire.account_headers for wire in FORMATS.values()))
_NOT_ANSWERED = {
    *_FOR_ONE_HOP,
    *_ABOUT_BYTES,
    "set-cookie",
    "date",
    "server",
    "location",
    "alt-svc",
}
_SILENCE_S = 900  # DeepSeek may take ten minutes to begin
# Servers commonly close an idle connection after five seconds. A call that is sent as that
# happens would have to be charged an estimate, since nobody can tell whether it arrived.
_KEEP_ALIVE_S = 4

Body = bytes | IO[bytes] | aiohttp.FormData | None


class Route:
    """An envelope as it goes to one provider. Raises UsageError if it cannot go there."""

    def __init__(
        self, envelope: Envelope, provider: str, api: Api | None, *, is_guest: bool
    ) -> None:
        wire = envelope.wire
        if not (api and (base_url := api.addresses.get(wire.name))):
            raise UsageError(f"Provider {provider} has no `api` for the {wire.name} SDK.")
        url = wire.url(base_url, envelope.path)
        self.method = envelope.method
        self.url = f"{url}?{envelope.query}" if envelope.query else url
        dropped = _NOT_ASKED_BY_GUESTS if is_guest else _NOT_ASKED
        self.headers = {n: value for n, value in envelope.headers.items() if n not in dropped}
        # A compressor would hold back a stream's events.
        self.headers["accept-encoding"] = "identity"
        if key := _key_of(api):
            self.headers[wire.key_header] = wire.show_key(key)
        self._key = key if len(key) >= SHORTEST_SECRET else ""

    def mask(self, data: bytes) -> bytes:
        """A provider's error may quote the key."""
        return data.replace(self._key.encode(), MASK.encode()) if self._key else data

    def mask_text(self, text: str) -> str:
        return text.replace(self._key, MASK) if self._key else text

    def reply_headers(self, given: Iterable[tuple[str, str]]) -> dict[str, str]:
        """Those of the provider's that the sender may see."""
        return {
            name.lower(): self.mask_text(value)
            for name, value in given
            if name.lower() not in _NOT_ANSWERED
        }


class Upstream:
    """It retries nothing and follows no redirect: either could pay twice, or send the key away."""

    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None

    async def send(self, route: Route, body: Body) -> aiohttp.ClientResponse:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=_SILENCE_S),
        )
        scheme, host, *_ = urlsplit(route.url)
        return await self._session.request(
            route.method,
            route.url,
            headers=route.headers,
            data=body or None,
            allow_redirects=False,
            proxy=_proxy_for(scheme, host),
        )

    async def close(self) -> None:
        if self._session:
            await self._session.close()


def _key_of(api: Api) -> str:
    key = (real_keys.read(api.key_env) or "").strip() if api.key_env else ""
    if api.key_env and not (key and key.isascii() and key.isprintable()):
        raise UsageError(f"The meter's host has no usable key in {api.key_env}.")
    return key


@cache
def _proxy_for(scheme: str, host: str) -> str | None:
    """aiohttp can read the environment itself, but does so on a thread for every request."""
    return None if proxy_bypass(host) else getproxies().get(scheme)
