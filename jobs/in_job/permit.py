"""A permit, as a job or a web app holds it. Child processes import this, so it stays light."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, wait
from datetime import timedelta
from decimal import Decimal
from typing import Any, Protocol, Self, TypedDict

from lowtide.base.errors import LowtideError, UsageError
from lowtide.base.units import parse_duration, parse_money
from lowtide.jobs.in_job import reporting
from lowtide.jobs.in_job.reporting import find_turned_away, parse_count, parse_model, usage_entry

_CONFIRM_S = 2.0

logger = logging.getLogger(__name__)


class CapReached(LowtideError):
    """A budget or the job's `max_cost` has no room for the call. The message says which."""


class Wanted(TypedDict, total=False):
    cost: str
    tokens: int
    model: str
    provider: str


class PermitEnd(TypedDict, total=False):
    is_unused: bool
    reports: list[dict[str, Any]]
    hold: str
    retry_after: float | None


class PermitRequest(Protocol):
    """One request for admission, to Redis or through the job's worker."""

    @property
    def granted(self) -> Future[None]: ...

    @property
    def waits_for(self) -> str: ...

    def end(self, ending: PermitEnd) -> Future[None]: ...


class Permit:
    """Admission for one paid call: use it with `with` or `async with`.

    Entering waits for the call's turn. It raises CapReached if the call cannot be paid for, and
    TimeoutError after `timeout`. Leaving charges what was reported, or else the estimate.
    """

    def __init__(
        self,
        ask: Callable[[Wanted], PermitRequest],
        cost: str | float | Decimal | None,
        tokens: int | None,
        model: str | None,
        timeout: str | float | timedelta | None,
        provider: str | None = None,
    ) -> None:
        self._ask = ask
        self._wanted = Wanted()
        if cost is not None:
            self._wanted["cost"] = str(parse_money(cost))
        if tokens is not None:
            self._wanted["tokens"] = parse_count(tokens)
        if name := parse_model(model):
            self._wanted["model"] = name
        if provider is not None:
            self._wanted["provider"] = provider
        self._timeout_s = None if timeout is None else parse_duration(timeout).total_seconds()
        self._reports: list[dict[str, Any]] | None = None
        self._request: PermitRequest | None = None

    def report(
        self,
        *,
        cost: str | float | Decimal | None = None,
        tokens: int | None = None,
        input_tokens: int | None = None,
        cached_tokens: int | None = None,
        output_tokens: int | None = None,
        model: str | None = None,
    ) -> None:
        """Say what the call used. A value that makes no sense is left out, with a warning."""
        if self._reports is None:
            raise UsageError(
                "Report inside the permit's `with` block; leaving it charges the call."
            )
        entry, problems = usage_entry(
            cost, tokens, input_tokens, cached_tokens, output_tokens, model
        )
        for problem in problems:
            logger.warning("Ignored in a permit's report: %s", problem)
        self._reports.append(entry)

    def __enter__(self) -> Self:
        request = self._begin()
        try:
            wait([request.granted], self._patience_s)
            return self._enter(request)
        except BaseException:
            request.end({"is_unused": True})
            raise

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        # If Redis is away, the charge follows later. Raising would lose a result that is paid for.
        wait([self._leave(error)], _CONFIRM_S)

    async def __aenter__(self) -> Self:
        request = self._begin()
        try:
            await _wait(request.granted, self._patience_s)
            return self._enter(request)
        except BaseException:
            request.end({"is_unused": True})
            raise

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        await _wait(self._leave(error), _CONFIRM_S)

    @property
    def _patience_s(self) -> float | None:
        """Even a permit that will not wait must give Redis time to answer."""
        return None if self._timeout_s is None else max(self._timeout_s, 0.1)

    def _begin(self) -> PermitRequest:
        if self._request:
            raise UsageError("A permit is good for one call. Ask for a new one each time.")
        self._request = self._ask(self._wanted)
        return self._request

    def _enter(self, request: PermitRequest) -> Self:
        if not request.granted.done():
            raise TimeoutError(f"No permit within {self._timeout_s:g}s: {request.waits_for}")
        request.granted.result()
        self._reports = []
        self._outer = reporting.permit_listener.get()
        reporting.permit_listener.set(self._reports.append)
        return self

    def _leave(self, error: BaseException | None) -> Future[None]:
        reporting.permit_listener.set(self._outer)
        ending = PermitEnd(reports=self._reports or [])
        if away := find_turned_away(error):
            ending["hold"], ending["retry_after"] = away.kind, away.retry_after
        self._reports = None
        assert self._request
        return self._request.end(ending)


async def _wait(future: Future[None], timeout_s: float | None) -> None:
    import asyncio

    waiter = asyncio.wrap_future(future)
    waiter.add_done_callback(lambda done: done.cancelled() or done.exception())  # it is read later
    await asyncio.wait([waiter], timeout=timeout_s)
