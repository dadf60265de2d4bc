"""One paid call through the proxy: admit it, send it, pass the reply on, and charge it."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import aiohttp

from lowtide.admission.policy import Api, Provider
from lowtide.admission.reasons import CODES
from lowtide.base.errors import LowtideError, UsageError
from lowtide.base.serving import DropConnection
from lowtide.base.text import one_line
from lowtide.jobs.meter.admitter import Admitter
from lowtide.jobs.meter.bill import Bill
from lowtide.jobs.meter.call import CallEnd, Grant, PaidCall, Payer, Quote, Refused
from lowtide.jobs.meter.proxy import pricing
from lowtide.jobs.meter.proxy.exchange import Exchange
from lowtide.jobs.meter.proxy.refusals import (
    Answer,
    cannot_pay,
    error_answer,
    hold_for,
    will_not_pass,
)
from lowtide.jobs.meter.proxy.reply import ReplyReader
from lowtide.jobs.meter.proxy.request import ModelRequest
from lowtide.jobs.meter.proxy.upstream import (
    NOT_SENT,
    Upstream,
    key_of,
    reply_headers,
    request_headers,
)
from lowtide.jobs.model.retries import hold_ms

# How long a reply is read on after its client has gone, in the hope of its true usage. Reading
# any longer would pay for output that nobody wants.
DRAIN_S = 2.0
# A long stream raises the guess that it would be charged if this process were killed.
_REVISE_EVERY_BYTES = 3000
# The client's next try waits in the meter for as long as the hold lasts. Told the whole of that
# time, some clients would give up.
_TRY_AGAIN = {"retry-after": "1", "retry-after-ms": "1000", "x-should-retry": "true"}


class Route(NamedTuple):
    provider: str
    sdk: str
    path: str

    def resolve(
        self, api: Api | None, exchange: Exchange, *, is_guest: bool
    ) -> tuple[str, dict[str, str]]:
        """The provider's URL, and the headers to send there."""
        if not api or self.sdk not in api.addresses:
            raise UsageError(f"Provider {self.provider} has no `api` for the {self.sdk} SDK.")
        exchange.hide(key := key_of(api))
        url = api.addresses[self.sdk] + ("/v1" if self.sdk == "anthropic" else "") + self.path
        headers = request_headers(exchange.headers, self.sdk, key, is_guest=is_guest)
        return f"{url}?{exchange.query}" if exchange.query else url, headers


class Relay:
    def __init__(
        self, exchange: Exchange, route: Route, request: ModelRequest, notes: pricing.ModelNotes
    ) -> None:
        self._exchange, self._route = exchange, route
        self._request, self._notes = request, notes
        self._bill: Bill | None = None
        self._reader: ReplyReader | None = None  # None while nothing can have been billed
        self._hold: dict[str, Any] | None = None
        self._last = b""
        self._limit: int | None = None  # on its output, where that is ours

    async def run(
        self, admitter: Admitter, payer: Bill | Payer, upstream: Upstream
    ) -> Answer | None:
        """Returns the answer to give, unless the provider's has been passed on."""
        if isinstance(payer, Bill):
            self._bill, payer = payer, payer.payer
        asked = self._bill or admitter
        call = PaidCall(payer, self._quote, self._request.model)
        self._revise = partial(admitter.revise, call)
        gone, grant = self._exchange.watch_client(), None
        granted = asyncio.wrap_future(call.granted)
        asked.ask(call)
        try:
            await asyncio.wait([granted, gone], return_when=asyncio.FIRST_COMPLETED)
            if gone.done():
                return None
            grant = granted.result()
            answer = await self._relay_while_wanted(upstream, grant, gone)
        except LowtideError as error:
            return self._refuse(error)
        finally:
            gone.cancel()
            if not granted.cancel():
                granted.exception()
            # Before the client has the end of its reply, and so before it can ask again.
            asked.end(call, self._ended(call, grant))
        if answer is None and self._exchange.has_begun:
            await self._exchange.write(self._last, is_last=True)
        return answer

    def _quote(self, limits: Provider) -> Quote:
        self._url, self._headers = self._route.resolve(
            limits.api, self._exchange, is_guest=not self._bill
        )
        return pricing.quote(self._request, self._notes, limits)

    async def _relay_while_wanted(
        self, upstream: Upstream, grant: Grant, gone: asyncio.Future[Any]
    ) -> Answer | None:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(None) as patience:

                def hurry(_: object) -> None:
                    with suppress(RuntimeError):  # it is over already
                        patience.reschedule(loop.time() + DRAIN_S)

                gone.add_done_callback(hurry)
                self._limit = grant.limit
                while (answer := await self._relay(upstream, grant)) and self._lower_limit(answer):
                    pass
                return answer
        except NOT_SENT as error:
            self._reader, problem = None, f"The provider cannot be reached: {error}"
        except (aiohttp.ClientError, TimeoutError) as error:
            problem = f"The provider's reply broke off: {type(error).__name__}"
        if gone.done():
            return None
        if self._exchange.has_begun:
            # A clean end would pass half a reply off as a whole one.
            raise DropConnection(problem)
        return error_answer(self._route.sdk, 502, "api_error", problem, is_final=False)

    async def _relay(self, upstream: Upstream, grant: Grant) -> Answer | None:
        request, exchange = self._request, self._exchange
        reader = self._reader = ReplyReader(
            request.format, is_stream=request.is_stream, hides_usage=request.needs_usage_chunk
        )
        body = request.to_send(self._limit)
        async with await upstream.send("POST", self._url, self._headers, body) as reply:
            headers = reply_headers(reply.headers.items())
            if reply.status >= 300:
                self._reader = None
                return self._turned_away(Answer(reply.status, await reply.read(), headers))
            if self._bill and pricing.is_priced(request, grant):
                self._bill.note_metered()
            reader.is_stream &= reply.content_type != "application/json"
            if reply.content.is_eof() and not reader.is_stream:  # all of it is here
                whole = reader.feed(await reply.read())
                return Answer(reply.status, whole + reader.feed(b""), headers)
            await exchange.begin(reply.status, headers)
            revise_at = 4 * _REVISE_EVERY_BYTES
            async for chunk in reply.content.iter_any():
                if self._bill:
                    self._bill.note_life()
                if lines := reader.feed(chunk):
                    await exchange.write(lines)
                if reader.output_bytes > revise_at:
                    revise_at = reader.output_bytes + _REVISE_EVERY_BYTES
                    self._revise(pricing.charge("", request, self._notes, grant, reader))
            self._last = reader.feed(b"")
        return None

    def _lower_limit(self, answer: Answer) -> bool:
        """Whether to send it again: it was refused unbilled, for a limit that it never named."""
        if answer.status != 400 or self._hold or not self._limit or self._request.limit is not None:
            return False
        self._limit = pricing.lower_own_limit(self._notes, self._limit, answer.body)
        return self._limit is not None

    def _turned_away(self, answer: Answer) -> Answer:
        text = self._exchange.mask(answer.body[:8192]).decode(errors="replace")
        if not (hold := hold_for(answer.status, answer.headers, text)):
            return answer
        self._hold = {"kind": hold.kind, "duration_ms": hold_ms(hold), "scope": "provider"}
        # The body of a 401 quotes part of the key, and this is stored.
        self._hold["reason"] = f"HTTP {answer.status}" + (
            "" if answer.status == 401 else f" {one_line(text, 160)}"
        )
        if hold.kind == "bad_credentials":
            message = "The provider wants another key than `key_env` of its `api` gives."
            return error_answer(self._route.sdk, 401, "authentication_error", message)
        again = _TRY_AGAIN if hold.kind == "rate_limited" else {"x-should-retry": "false"}
        return answer._replace(headers={**answer.headers, **again})

    def _refuse(self, error: LowtideError) -> Answer:
        sdk, model = self._route.sdk, self._request.model
        if isinstance(error, Refused) and error.blocker.get("cause") == "no_price":
            error = UsageError(f"Model {model} has no price, and {error}. Give it a `price`.")
        if self._bill:
            self._bill.note_refusal(error)
        if not isinstance(error, Refused):
            return will_not_pass(sdk, str(error))
        # A guest may be a tenant, who is not told of budgets, people or hosts.
        message = str(error) if self._bill else CODES[error.reason.code].for_tenants
        if "hint" in error.blocker and not self._bill:
            message += f" ({error.blocker['hint']})"
        if error.reason.until and not self._bill:
            message += f", until {error.reason.until:%Y-%m-%d %H:%M} UTC"
        return cannot_pay(sdk, f"The call is refused: {message}.")

    def _ended(self, call: PaidCall, grant: Grant | None) -> CallEnd:
        if not (grant and self._reader):
            return CallEnd(id=call.id, hold=self._hold) if self._hold else CallEnd(id=call.id)
        if self._bill and grant.cap and self._reader.is_at_limit and self._limit == grant.limit:
            self._bill.note_refusal(grant.cap, is_cut=True)
        return pricing.charge(call.id, self._request, self._notes, grant, self._reader)
