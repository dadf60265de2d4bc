"""One model call on its three steps: admit it, send it, and charge it."""

import asyncio
import logging
import math
from typing import Any

import aiohttp

from lowtide.admission.policy import Provider
from lowtide.admission.prices import tariff_of
from lowtide.admission.usage import FLEX
from lowtide.base.errors import LowtideError, UsageError
from lowtide.base.text import one_line
from lowtide.jobs.meter import pricing
from lowtide.jobs.meter.admitter import Admitter
from lowtide.jobs.meter.call import CallEnd, Grant, PaidCall, Quote, Refused
from lowtide.jobs.meter.charging import Charge
from lowtide.jobs.meter.flex import Withholder
from lowtide.jobs.meter.journal import Entry
from lowtide.jobs.meter.notes import ModelNotes
from lowtide.jobs.meter.sender import NoReply, Sender
from lowtide.jobs.meter.upstream import NOT_SENT, Route, Upstream
from lowtide.jobs.meter.wire.envelope import Envelope
from lowtide.jobs.meter.wire.headroom import draws_of, stated_in
from lowtide.jobs.meter.wire.mending import mend
from lowtide.jobs.meter.wire.refusals import (
    OUTAGE,
    behind_200,
    hold_for,
    is_unknown,
    lacks_capacity,
    retell,
    wanted_wait_s,
)
from lowtide.jobs.meter.wire.reply import TIER, Listener, Reply, ReplyReader
from lowtide.jobs.meter.wire.request import ModelRequest, Sending
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.model.retries import hold_ms

logger = logging.getLogger(__name__)


class _Quoter:
    """Prices a call for the admitter, and keeps what it found by the policy that admits it.

    As a part of its call, it would keep the request and the reply for the garbage collector.
    """

    route: Route
    quoted: Quote
    unknown: str | None = None  # why no cap could be kept

    def __init__(
        self, sender: Sender, envelope: Envelope, request: ModelRequest, notes: ModelNotes
    ) -> None:
        self._sender, self._envelope, self._request, self._notes = sender, envelope, request, notes

    def __call__(self, limits: Provider) -> Quote:
        (payer, meter), request = self._sender, self._request
        self.route = Route(self._envelope, payer.provider, limits.api, is_guest=not meter)
        terms, tokens, ratio = self.quoted = pricing.quote(request, self._notes, limits)
        self.unknown = (
            None if "fixed" in terms else pricing.unknown_in(request, self._notes, limits)
        )
        draws = draws_of(request.contents.likely_input, tokens, request.limit)
        return Quote({**terms, "draws": draws}, tokens, ratio)


class RelayedCall:
    """What one call's steps hand on to each other."""

    pause_s: float | None = None  # after which it is to be made again

    _gone: asyncio.Future[Any]
    _entry: Entry | None = None  # its place in its job's journal
    _answer: Reply | None = None  # whole, for that place

    def __init__(
        self,
        admitter: Admitter,
        upstream: Upstream,
        sender: Sender,
        envelope: Envelope,
        request: ModelRequest,
        notes: ModelNotes,
        asked_at: float,
    ) -> None:
        self._admitter, self._upstream, self._meter = admitter, upstream, sender.meter
        self._envelope, self._request, self._notes = envelope, request, notes
        self._quoter = _Quoter(sender, envelope, request, notes)
        self._paid = PaidCall(sender.payer, self._quoter, request.model)
        self._asked_at = asked_at
        self._ended = CallEnd(id=self._paid.id)  # but for its cost
        self._grant: Grant | None = None
        self._sending = Sending()
        self._reader: ReplyReader | None = None  # None while nothing can have been billed
        self._hold: dict[str, Any] | None = None
        self._passed_on: list[bytes] = []  # to the listener, if the journal needs them

    async def make(
        self, gone: asyncio.Future[Any], listener: Listener | None, entry: Entry | None = None
    ) -> Reply | None:
        self._gone, self._entry = gone, entry
        try:
            grant = await self.admit(gone)
            return await self.send(grant, gone, listener) if grant else None
        finally:
            # Before the sender has the end of its reply, and so before it can ask again.
            self.charge()

    async def admit(self, gone: asyncio.Future[Any]) -> Grant | None:
        """None if the sender goes first."""
        granted, woken, loop = self._paid.granted, asyncio.Event(), gone.get_loop()

        def wake(_: object) -> None:
            woken.set()

        gone.add_done_callback(wake)
        granted.add_done_callback(lambda _: loop.call_soon_threadsafe(woken.set))
        (self._meter or self._admitter).ask(self._paid)
        try:
            await woken.wait()
            self._grant = None if gone.done() else granted.result()
        except LowtideError as error:
            raise self._note_refusal(error) from None
        finally:
            gone.remove_done_callback(wake)
            granted.cancel()
        return self._grant

    async def send(
        self, grant: Grant, gone: asyncio.Future[Any], listener: Listener | None
    ) -> Reply | None:
        request, notes, limits = self._request, self._notes, grant.limits
        first = self._sending = Sending(
            grant.limit,
            notes.limit_field.value or limits.dialect_of(request.model).limit_field,
            is_capped=grant.bound > 0,
            is_flex=self._takes_flex(limits),
            allowed=limits.allow_fields,
            refused=notes.refused.value,
        )
        try:
            reply = await self._send_once(grant, listener)
            while not self._hold and (mended := mend(request, self._sending, reply)):
                self._sending = mended
                reply = await self._send_once(grant, listener)
            if self._sending.is_flex and reply.status != 200 and lacks_capacity(reply):
                self._wait_for_flex(limits, reply)
            # Only a success shows that the change was needed: an error may quote anything.
            if reply.status == 200 and self._sending.is_switched:
                notes.limit_field.keep(self._sending.limit_field)
            if reply.status == 200 and self._sending.refused != first.refused:
                notes.refused.keep(self._sending.refused)
            return reply
        except NOT_SENT as error:
            self._reader, problem = None, f"The provider cannot be reached: {error}"
            self._want_hold(OUTAGE, self._quoter.route.mask_text(str(error)))
        except (aiohttp.ClientError, TimeoutError) as error:
            problem = f"The provider's reply broke off: {type(error).__name__}"
        if gone.done():
            return None
        raise NoReply(self._quoter.route.mask_text(problem))

    def charge(self) -> None:
        """Also withdraws a call that still waits."""
        grant, reader, ended = self._grant, self._reader, self._ended
        if grant and reader:
            if self._meter and grant.cap and reader.is_at_limit and not self._sending.is_lowered:
                self._meter.note_refusal(grant.cap, is_cut=True)
                self._answer = None  # With more money, it would be a better one.
            ended |= self._cost(grant, reader)
            if self._entry and self._meter and self._meter.journal:
                self._meter.journal.note_end(self._entry, ended, self._answer)
        elif self._hold:
            ended["hold"] = self._hold
        (self._meter or self._admitter).end(self._paid, ended)

    def _takes_flex(self, limits: Provider) -> bool:
        request, leeway = self._request, self._meter and self._meter.leeway
        if not (leeway and request.leaves_tier_open) or self._notes.refused.value & {FLEX, TIER}:
            return False
        return leeway.takes_flex(limits.tiers_of(request.model), self._asked_at)

    def _wait_for_flex(self, limits: Provider, refusal: Reply) -> None:
        meter, tiers = self._meter, limits.tiers_of(self._request.model)
        assert meter and meter.leeway and tiers
        pause_s = meter.leeway.pause_s(tiers, self._asked_at, wanted_wait_s(refusal.headers))
        meter.note_no_flex(waits_in_line=meter.leeway.waits_in_line)
        if meter.leeway.waits_in_line:
            self._ended["back_in_ms"] = math.ceil(pause_s * 1000)
        else:
            self.pause_s = pause_s

    def _cost(self, grant: Grant, reader: ReplyReader) -> CallEnd:
        charge = Charge(self._request, self._quoter.quoted, grant, reader)
        charge.teach(self._notes, self._sending.limit or self._request.limit)
        if excess := charge.excess:
            logger.warning(excess)
        ended = charge.as_end(self._paid.id)
        if self._meter and ended.get("is_estimate"):
            self._meter.note_estimate(charge.doubts[0])
        return ended

    def _note_refusal(self, error: LowtideError) -> LowtideError:
        if isinstance(error, Refused) and error.blocker.get("cause") == "no_price":
            no_price = f"Model {self._request.model} has no price, and {error}. Give it a `price`."
            error = UsageError(self._quoter.unknown or no_price)
        if self._meter:
            self._meter.note_refusal(error)
        return error

    async def _send_once(self, grant: Grant, listener: Listener | None) -> Reply:
        request, route = self._request, self._quoter.route
        reader = self._reader = request.new_reader()
        withholder = Withholder(listener, reader) if listener and self._sending.is_flex else None
        listener = withholder or listener
        async with await self._upstream.send(route, request.to_send(self._sending)) as response:
            status, headers = response.status, route.reply_headers(response.headers.items())
            if (stated := stated_in(response.headers)) or status < 300:
                self._ended["stated"] = stated
            if status >= 300:
                self._reader = None
                return self._turned_away(Reply(status, route.mask(await response.read()), headers))
            if self._meter and tariff_of(grant.limits, request.model):
                self._meter.note_metered()
            reader.is_stream &= response.content_type != "application/json"
            is_all_here = response.content.is_eof() and not reader.is_stream
            has_begun = bool(listener) and not is_all_here
            if is_all_here:
                body = reader.feed(await response.read())
            else:
                if listener:
                    await listener.begin(Reply(status, b"", headers))
                body = await self._read_pieces(response.content, reader, listener)
            reply = Reply(status, route.mask(body + reader.feed(b"")), headers)
            if self._entry and reader.is_whole:
                self._answer = reply._replace(body=b"".join([*self._passed_on, reply.body]))
            if not reader.refusal:
                if withholder:
                    await withholder.release()
                return reply
            self._reader, refusal = None, behind_200(reader.refusal, headers)
            refusal = self._turned_away(refusal._replace(body=route.mask(refusal.body)))
            return reply if has_begun and not withholder else refusal

    async def _read_pieces(
        self, pieces: aiohttp.StreamReader, reader: ReplyReader, listener: Listener | None
    ) -> bytes:
        """Returns what no listener has taken."""
        kept = []
        async for piece in pieces.iter_any():
            if self._meter:
                self._meter.note_life()
            lines = reader.feed(piece)
            if not listener:
                kept.append(lines)
            elif lines:
                await listener.write(lines := self._quoter.route.mask(lines))
                if self._entry:
                    self._passed_on.append(lines)
                    self._entry.is_given |= reader.has_output and not self._gone.done()
        return b"".join(kept)

    def _turned_away(self, reply: Reply) -> Reply:
        is_flex = self._sending.is_flex or self._request.contents.options.get(TIER) == FLEX
        if is_flex and lacks_capacity(reply):
            return reply
        if not (hold := hold_for(reply)):
            if self._meter and is_unknown(reply):
                self._meter.note_unknown_refusal(_in_words(reply))
            return reply
        quotes_key = hold.kind == "bad_credentials"  # in part, and the reason is stored
        self._want_hold(hold, f"HTTP {reply.status}" if quotes_key else _in_words(reply))
        return retell(self._envelope.wire, reply, hold)

    def _want_hold(self, hold: Hold, reason: str) -> None:
        self._hold = {"kind": hold.kind, "duration_ms": hold_ms(hold), "scope": "provider"}
        self._hold |= {"reason": reason, "is_guess": hold.is_guess}


def _in_words(refusal: Reply) -> str:
    return f"HTTP {refusal.status} {one_line(refusal.body[:8192].decode(errors='replace'), 160)}"
