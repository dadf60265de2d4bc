"""The calls of an idempotent function that go into provider batches, and end its run.

The function gets an error for each. Once their answers are in its journal, it runs from the top.
"""

import asyncio
import time
from collections.abc import Callable
from datetime import timedelta

from lowtide.admission.policy import Policy
from lowtide.admission.tiers import choose_way
from lowtide.base.errors import LowtideError
from lowtide.jobs.in_job.call import PARKED
from lowtide.jobs.meter.batching.joining import batched_call, can_be_batched
from lowtide.jobs.meter.call import CallEnd, PaidCall, Payer, Refused
from lowtide.jobs.meter.job_meter import JobMeter
from lowtide.jobs.meter.journal import Journal
from lowtide.jobs.meter.wire.envelope import Envelope
from lowtide.jobs.meter.wire.interface import BuiltRequest
from lowtide.jobs.meter.wire.request import ModelRequest

# Calls count as made at once until none has come for this long.
_QUIET_S, _LONGEST_S = 0.2, 5.0
# Calls that are not admitted this soon after the others wait for the next run.
_STRAGGLERS_S = 1.0
# A function that catches the error and goes on trying is stopped.
_GRACE_S = 5.0


class Parked(LowtideError):
    def __init__(self) -> None:
        super().__init__(
            f"{PARKED} Let this error end it: it runs again, and then gets its answers."
        )


class Gathering:
    """It is for the event loop of the job's calls."""

    def __init__(
        self,
        meter: JobMeter,
        journal: Journal,
        policy: Policy,
        time_left: Callable[[], timedelta | None],
    ) -> None:
        self._meter, self._journal = meter, journal
        self._policy, self._time_left = policy, time_left
        self._calls: list[PaidCall] = []
        self._joining: asyncio.Task[None] | None = None
        self._has_joined = False

    async def take(
        self, payer: Payer, envelope: Envelope, request: ModelRequest, entry: str
    ) -> None:
        """Returns if the call has to go another way. Raises Parked or Refused if it must not."""
        if not self._has_joined and (call := self._to_call(payer, envelope, request, entry)):
            self._calls.append(call)
            self._joining = self._joining or asyncio.create_task(self._join())
            await asyncio.shield(self._joining)
            error = call.granted.exception() if call.granted.done() else None
            # The standard way says in better words what has no price.
            if (
                isinstance(error, Refused)
                and error.blocker.get("cause") != "no_price"
                and not self._has_joined
            ):
                self._meter.note_refusal(error)
                raise error
        if self._has_joined:  # Any later call may only be what the job makes of that error.
            raise Parked

    def _to_call(
        self, payer: Payer, envelope: Envelope, request: ModelRequest, entry: str
    ) -> PaidCall | None:
        limits, left = self._policy.provider(payer.provider), self._time_left()
        way = choose_way(limits.tiers_of(request.model), left, may_batch=True)
        if not (left and way == "batch" and can_be_batched(whole := request.unstreamed())):
            return None
        built = BuiltRequest(envelope.path, envelope.own_headers, {})
        return batched_call(payer, envelope.wire, built, whole, limits, left, entry=entry)

    async def _join(self) -> None:
        meter, until, count = self._meter, time.monotonic() + _LONGEST_S, 0
        while count != (count := len(self._calls)) and time.monotonic() < until:
            await asyncio.sleep(_QUIET_S)
        calls, self._calls, self._joining = self._calls, [], None
        # By now the job has had the answers that it asks for together with these.
        if self._has_joined or not self._journal.use.can_resume:
            return
        for call in calls:
            meter.ask(call)
        await self._await_answers(calls)
        if self._has_joined:
            self._journal.note_batched()
            meter.job.log.note("its calls go into a provider batch, and it goes on after that")
            asyncio.get_running_loop().call_later(_GRACE_S, meter.job.stop)
        for call in calls:
            if _is_admitted(call):
                meter.bill.let_go(call)
            else:
                meter.end(call, CallEnd(id=call.id))

    async def _await_answers(self, calls: list[PaidCall]) -> None:
        """One may wait for the very money that the others hold for hours."""
        waiting = {asyncio.wrap_future(call.granted) for call in calls}
        while waiting:
            done, waiting = await asyncio.wait(
                waiting,
                timeout=_STRAGGLERS_S if self._has_joined else None,
                return_when=asyncio.FIRST_COMPLETED,
            )
            if not done:
                return
            self._has_joined |= None in [answer.exception() for answer in done]


def _is_admitted(call: PaidCall) -> bool:
    return call.granted.done() and not call.granted.exception()
