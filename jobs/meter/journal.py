"""The answers that one job has paid for, which it gets back free when it asks for them again.

An answer is kept under a digest of its request, and the number of equal requests that came before
it in that run. So equal prompts get answers of their own, and each run gets the same ones in turn.
It reaches Redis with its call's charge, and lib/records/journal.lua keeps it from there on.
"""

import asyncio
import base64
import json
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lowtide.base.errors import LowtideError
from lowtide.jobs.meter.bill import Bill
from lowtide.jobs.meter.call import CallEnd
from lowtide.jobs.meter.wire.envelope import Envelope
from lowtide.jobs.meter.wire.reply import Reply
from lowtide.jobs.meter.wire.request import ModelRequest
from lowtide.jobs.model.outcome import JournalUse
from lowtide.jobs.query.log import Log
from lowtide.store import Store, keys

MOST_BYTES = 16 * 1024 * 1024  # of one job's answers, as they are stored

_SIZE, _ASIDE = "bytes", "aside"  # the fields of a journal that are no answers
_RETRY_S = 0.25


def digest_of(provider: str, envelope: Envelope, request: ModelRequest) -> str:
    return request.digest(provider, envelope.path, envelope.own_headers)


def entry_name(digest: str, equals_before: int = 0) -> str:
    return f"{digest} {equals_before}"


class Kept(NamedTuple):
    """A whole, successful reply."""

    body: bytes
    content_type: str
    cost: float  # in millionths
    tokens: int
    is_batched: bool = False  # then it is no stream, and `cost` is the standard price

    @classmethod
    def of(cls, reply: Reply, ended: CallEnd) -> "Kept":
        content_type = reply.headers.get("content-type", "application/json")
        return cls(reply.body, content_type, ended.get("cost", 0), ended.get("tokens", 0))

    def pack(self) -> str:
        """As text, since it travels in JSON. A stream shrinks to a small part of its size."""
        head = json.dumps(self[1:]).encode()
        return base64.b64encode(zlib.compress(b"\n".join([head, self.body]), 1)).decode()

    @classmethod
    def unpack(cls, packed: bytes) -> "Kept | None":
        """None if it is damaged."""
        with suppress(ValueError, TypeError, zlib.error):
            head, _, body = zlib.decompress(base64.b64decode(packed)).partition(b"\n")
            return cls(body, *json.loads(head))
        return None


@dataclass(eq=False, slots=True)
class Entry:
    """The place of one answer. It goes from sender to sender until one of them has got that."""

    name: str
    gone: asyncio.Future[Any] | None = None  # of the sender that has it
    kept: Kept | None = None
    is_given: bool = False  # a part of a stream counts, since its sender may want no more
    in_use: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def is_free(self) -> bool:
        return not self.is_given and (self.gone is None or self.gone.done())


@dataclass(slots=True)
class _Equals:
    """The requests of one digest."""

    count: int = 0
    open: list[Entry] = field(default_factory=list)


class Journal:
    """One run's use of its job's journal. All but `use` is for the event loop of its calls."""

    def __init__(self, store: Store, bill: Bill, log: Log, *, has_paid: bool) -> None:
        """Only a job that `has_paid` before can have answers, so no other reads any."""
        self._store, self._bill, self._log = store, bill, log
        self._key = f"{keys.JOURNAL}{bill.payer.job}"
        self._equals: dict[str, _Equals] = defaultdict(_Equals)
        self._has_paid = has_paid
        self._unused: set[str] | None = None  # of the answers that this run is expected to ask for
        self._bytes = 0
        self._is_full = False
        self._use = JournalUse()

    @property
    def use(self) -> JournalUse:
        # A job that leaves answers unused asks differently each time, as with a clock in a prompt.
        is_followed = not self._unused
        # What it has paid for under a permit, or only reported, would be paid for again.
        has_paid_apart = self._bill.paid.calls > self._use.bought or self._bill.has_unmetered_cost
        return self._use._replace(can_resume=is_followed and not (has_paid_apart or self._is_full))

    @asynccontextmanager
    async def entry(self, digest: str, gone: asyncio.Future[Any]) -> AsyncIterator[Entry]:
        """With its answer, if that is paid for. It waits for an equal call that lost its sender."""
        equals = self._equals[digest]
        if not (entry := next((each for each in equals.open if each.is_free), None)):
            equals.open.append(entry := Entry(entry_name(digest, equals.count)))
            equals.count += 1
        entry.gone = gone
        async with entry.in_use:
            try:
                if self._has_paid and not entry.kept:
                    await self._look_up(entry, gone)
                yield entry
            finally:
                entry.is_given = bool(entry.kept) and (entry.is_given or not gone.done())
                if entry.is_given:
                    equals.open.remove(entry)
                    self._use = self._use._replace(last=entry.name)
                elif entry.gone is gone:
                    entry.gone = None

    def may_have(self, name: str) -> bool:
        """It blocks, and is for any thread."""
        try:
            return self._has_paid and bool(self._read(name))
        except LowtideError:
            return True

    def replay(self, kept: Kept, request: ModelRequest) -> Reply:
        use = self._use
        # The job may well report this answer's tokens, which must not be charged again.
        self._bill.note_metered()
        self._bill.count_metered(kept.tokens, kept.cost)
        # A provider batch can reach a job in no other way, so its answers count as no saving here.
        if not kept.is_batched:
            self._use = use._replace(replayed=use.replayed + 1, saved=use.saved + kept.cost)
        elif request.is_stream:
            stream = request.as_stream(json.loads(kept.body))
            return Reply(200, stream, {"content-type": "text/event-stream"})
        return Reply(200, kept.body, {"content-type": kept.content_type})

    def note_batched(self) -> None:
        self._use = self._use._replace(is_batched=True)

    def note_end(self, entry: Entry, ended: CallEnd, whole: Reply | None) -> None:
        """Adds the answer, if the call has had one, to the end that goes to Redis."""
        self._use = self._use._replace(bought=self._use.bought + ended.get("calls", 0))
        if not whole:
            return
        entry.kept = Kept.of(whole, ended)
        if self._is_full:
            return
        if self._bytes + len(packed := entry.kept.pack()) <= MOST_BYTES:
            self._bytes += len(packed)
            ended["kept"] = entry.name, packed
        else:
            self._is_full = True
            self._log.note(
                f"its journal is full at {MOST_BYTES >> 20} MiB, so another run would pay again "
                "for the calls from here on"
            )

    async def _look_up(self, entry: Entry, gone: asyncio.Future[Any]) -> None:
        """While Redis is away it waits, since no call could be admitted either."""
        while not gone.done():
            try:
                if self._unused is None:
                    expected, size = await asyncio.to_thread(self._survey)
                    if self._unused is None:  # Another call may have been quicker.
                        self._unused, self._bytes = expected, size
                        self._is_full = size > MOST_BYTES  # as a provider batch may leave it
                packed = await asyncio.to_thread(self._read, entry.name)
            except LowtideError:
                await asyncio.wait([gone], timeout=_RETRY_S)
                continue
            entry.kept = packed and Kept.unpack(packed)
            if entry.kept:
                self._unused.discard(entry.name)
            return

    def _read(self, name: str) -> Any:
        with self._store.errors():
            return self._store.redis.hget(self._key, name)

    def _survey(self) -> tuple[set[str], int]:
        """The names of its answers that are not set aside, and its size."""
        with self._store.errors(), self._store.redis.pipeline(transaction=False) as asking:
            asking.hkeys(self._key)
            asking.hmget(self._key, [_SIZE, _ASIDE])
            fields, (size, aside) = asking.execute()
        names = set(fields) - set((aside or b"").splitlines())
        return {name.decode() for name in names} - {_SIZE, _ASIDE}, int(size or 0)
