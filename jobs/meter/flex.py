"""Whether a job's call goes at the flex tier, and how it waits where that has no capacity."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from lowtide.admission.tiers import Tiers, choose_way
from lowtide.admission.usage import FLEX
from lowtide.jobs.meter.admitter import LONGEST_WAIT_S
from lowtide.jobs.meter.wire.reply import Listener, Reply, ReplyReader

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 300.0


@dataclass(frozen=True, slots=True)
class Leeway:
    """How long one execution can wait for a lower price. Times are by the monotonic clock."""

    by: float
    # Flex is slow, so a job that has used half its `timeout` does the rest at the standard tier.
    hurries_from: float
    waits_in_line: bool  # It is one call, so it loses nothing by giving up its slot.

    @classmethod
    def of(cls, time_left: timedelta, timeout_s: float, *, is_one_call: bool) -> "Leeway":
        now = time.monotonic()
        return cls(now + time_left.total_seconds(), now + timeout_s / 2, is_one_call)

    def takes_flex(self, tiers: Tiers | None, asked_at: float) -> bool:
        """For a call that its client has waited for since `asked_at`."""
        now = time.monotonic()
        way = choose_way(tiers, timedelta(seconds=self.by - now), may_batch=False)
        return way == FLEX and (self.waits_in_line or now < self._patient_until(asked_at))

    def pause_s(self, tiers: Tiers, asked_at: float, wanted_s: float | None) -> float:
        """Until the next try, which is no later than when the standard tier takes over."""
        until = self.by - tiers.margin.total_seconds()
        if not self.waits_in_line:
            until = min(until, self._patient_until(asked_at))
        spare_s = max(0, until - time.monotonic())
        usual_s = min(max(spare_s / 10, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
        return min(wanted_s or usual_s, spare_s)

    def _patient_until(self, asked_at: float) -> float:
        return min(self.hurries_from, asked_at + LONGEST_WAIT_S)


async def sit_out(pause_s: float, gone: asyncio.Future[Any], note_life: Callable[[], None]) -> None:
    """Until the pause is over or the sender has gone. Its job is not idle meanwhile."""
    until = time.monotonic() + pause_s
    while not gone.done() and (left_s := until - time.monotonic()) > 0:
        note_life()
        await asyncio.wait([gone], timeout=min(left_s, _SHORTEST_PAUSE_S))


class Withholder:
    """Keeps the start of a stream from a listener until the model is at work.

    A lack of capacity may come inside the stream, and a reply that has begun cannot be replaced.
    """

    def __init__(self, listener: Listener, reader: ReplyReader) -> None:
        self._listener, self._reader = listener, reader
        self._head: Reply | None = None
        self._pieces: list[bytes] = []

    async def begin(self, reply: Reply) -> None:
        self._head = reply

    async def write(self, data: bytes) -> None:
        self._pieces.append(data)
        if self._reader.has_output:
            await self.release()

    async def release(self) -> None:
        head, pieces, self._head, self._pieces = self._head, self._pieces, None, []
        if head:
            await self._listener.begin(head)
        if pieces:
            await self._listener.write(b"".join(pieces))
