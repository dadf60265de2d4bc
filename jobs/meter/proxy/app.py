"""Answers the requests of HTTP clients, at /PROVIDER/FORMAT."""

import re
from collections.abc import Awaitable, Callable

from lowtide.base.errors import LowtideError, RedisUnavailable, UsageError
from lowtide.jobs.meter.admitter import Admitter
from lowtide.jobs.meter.proxy.exchange import Exchange
from lowtide.jobs.meter.relay import Relay
from lowtide.jobs.meter.sender import Sender
from lowtide.jobs.meter.wire.envelope import Envelope
from lowtide.jobs.meter.wire.formats import FOR_ANY_CLIENT, FORMATS
from lowtide.jobs.meter.wire.interface import WireFormat
from lowtide.jobs.meter.wire.reply import Reply
from lowtide.jobs.meter.wire.request import ModelRequest

# Takes the tokens that a request shows and the provider that it names. It raises LowtideError if
# they do not go together.
Identify = Callable[[list[str], str], Awaitable[Sender]]

# Some clients add /v1 to the base URL, and some leave it out.
_PATH = re.compile(rf"/([\w-]+)/({'|'.join(FORMATS)})(?:/v1)*(/.*)")
_NO_ROUTE = FOR_ANY_CLIENT.not_found(
    "The meter passes only chat completions, responses, messages, embeddings and models."
)


class Proxy:
    def __init__(self, admitter: Admitter, identify: Identify) -> None:
        self.relay, self._identify = Relay(admitter), identify

    async def answer(self, exchange: Exchange) -> None:
        if not (found := _PATH.fullmatch(exchange.path)):
            await exchange.finish(_NO_ROUTE)
        elif reply := await self._serve(exchange, found[1], FORMATS[found[2]], found[3]):
            await exchange.finish(reply)

    async def close(self) -> None:
        await self.relay.close()

    async def _serve(
        self, exchange: Exchange, provider: str, wire: WireFormat, path: str
    ) -> Reply | None:
        if "websocket" in exchange.headers.get("upgrade", "").lower():
            return wire.no_websocket()
        try:
            sender = await self._identify(exchange.tokens, provider)
        except RedisUnavailable as error:
            return wire.unreachable(str(error))
        except LowtideError as error:
            return wire.bad_key(str(error))
        envelope = Envelope(wire, path, exchange.headers, exchange.query, exchange.method)
        try:
            if wire.free.fullmatch(f"{exchange.method} {path}"):
                return await self.relay.ask_free(sender, envelope, await exchange.read_body())
            if exchange.method != "POST":
                return _NO_ROUTE
            if not (read_request := wire.paid.get(path)):
                raise UsageError(f"The meter cannot price {path!r:.80}, so it refuses it.")
            request = read_request(await exchange.read_body())
        except LowtideError as error:
            if sender.meter and isinstance(error, UsageError):
                sender.meter.note_refusal(error)
            return sender.reply_for(error, wire)
        return await self._call(exchange, sender, envelope, request)

    async def _call(
        self, exchange: Exchange, sender: Sender, envelope: Envelope, request: ModelRequest
    ) -> Reply | None:
        gone = exchange.watch_client()
        try:
            return await self.relay.call(sender, envelope, request, gone=gone, listener=exchange)
        except LowtideError as error:
            if not exchange.has_begun:
                return sender.reply_for(error, envelope.wire)
            exchange.drop()  # A clean end would pass half a reply off as a whole one.
            return None
        finally:
            gone.cancel()
