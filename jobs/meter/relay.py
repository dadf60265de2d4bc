"""Answers each model call: from its job's journal, by a provider batch, or by making it.

It does not know who asks. The proxy does so for HTTP clients, and any code on the same event loop
can.
"""

import asyncio
import time
from functools import lru_cache
from typing import Any

import aiohttp

from lowtide.base.errors import RedisUnavailable
from lowtide.jobs.meter.admitter import Admitter
from lowtide.jobs.meter.flex import sit_out
from lowtide.jobs.meter.journal import Entry, digest_of
from lowtide.jobs.meter.notes import ModelNotes
from lowtide.jobs.meter.relayed_call import RelayedCall
from lowtide.jobs.meter.sender import NoReply, Sender
from lowtide.jobs.meter.upstream import Route, Upstream
from lowtide.jobs.meter.wire.envelope import Envelope
from lowtide.jobs.meter.wire.reply import Listener, Reply
from lowtide.jobs.meter.wire.request import ModelRequest


class Relay:
    """A process needs one. No reply or error that it gives has the provider's key in it."""

    def __init__(self, admitter: Admitter) -> None:
        self._admitter = admitter
        self._upstream = Upstream()
        self._notes = lru_cache(maxsize=1024)(lambda provider, model: ModelNotes())

    async def call(
        self,
        sender: Sender,
        envelope: Envelope,
        request: ModelRequest,
        *,
        gone: asyncio.Future[Any],
        listener: Listener | None = None,
    ) -> Reply | None:
        """The provider's reply, also if that is an error. However it ends, the call is charged.

        The sender completes `gone` to give up, and may then get None. A call that has been sent
        is still read to its end, since only that tells what it cost. A reply that comes in pieces
        goes to the `listener` if there is one, and the body that is returned is the last piece.

        An answer that the sender's job has paid for already comes from its journal, and takes
        neither rate nor money.

        Raises Refused if a rule refuses the call, NoReply if the provider fails, and another
        LowtideError if the meter will not pass it.
        """
        if not ((meter := sender.meter) and meter.journal):
            return await self._make(sender, envelope, request, gone, listener)
        digest = digest_of(sender.payer.provider, envelope, request)
        async with meter.journal.entry(digest, gone) as entry:
            if gone.done():
                return None
            if entry.kept:
                meter.note_replay()
                return meter.journal.replay(entry.kept, request)
            if meter.gathering:
                await meter.gathering.take(sender.payer, envelope, request, entry.name)
            return await self._make(sender, envelope, request, gone, listener, entry)

    async def ask_free(self, sender: Sender, envelope: Envelope, body: bytes) -> Reply:
        """For what the format lists as free. Raises NoReply or UsageError."""
        provider = sender.payer.provider
        try:
            if sender.meter:
                api = sender.meter.apis.get(provider)
            else:
                policy = await asyncio.to_thread(self._admitter.read_policy)
                api = policy.provider(provider).api if policy else None
            route = Route(envelope, provider, api, is_guest=not sender.meter)
            async with await self._upstream.send(route, body) as response:
                headers = route.reply_headers(response.headers.items())
                return Reply(response.status, route.mask(await response.read()), headers)
        except (aiohttp.ClientError, TimeoutError, RedisUnavailable) as error:
            raise NoReply(f"The provider could not be asked: {type(error).__name__}") from None

    async def close(self) -> None:
        await self._upstream.close()

    async def _make(
        self,
        sender: Sender,
        envelope: Envelope,
        request: ModelRequest,
        gone: asyncio.Future[Any],
        listener: Listener | None,
        entry: Entry | None = None,
    ) -> Reply | None:
        """While the flex tier has no capacity, the call holds nothing, and is admitted anew."""
        notes, asked_at = self._notes(sender.payer.provider, request.model), time.monotonic()
        while True:
            call = RelayedCall(
                self._admitter, self._upstream, sender, envelope, request, notes, asked_at
            )
            reply = await call.make(gone, listener, entry)
            if call.pause_s is None or not sender.meter:
                return reply
            await sit_out(call.pause_s, gone, sender.meter.note_life)
            if gone.done():
                return None
