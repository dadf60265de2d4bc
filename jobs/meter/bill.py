"""What one execution has spent so far: its calls, and what it has reported."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple

from lowtide.admission.policy import Provider
from lowtide.admission.usage import NOT_REPORTED, Usage
from lowtide.jobs.meter.admitter import Admitter
from lowtide.jobs.meter.call import (
    CallEnd,
    PaidCall,
    Payer,
    Refused,
    by_model,
    in_micros,
    sum_of,
    totals_of,
)

# A call whose client has gone is read to its end. One that outlasts its job by more than this is
# charged its bound with the job, and corrected when it does end.
_LAST_CALLS_S = 3.0


class Paid(NamedTuple):
    """The sum of the calls that were billed."""

    calls: int = 0
    unpriced: int = 0  # of those
    tokens: int = 0
    cost: float = 0  # in millionths

    def plus(self, ended: CallEnd) -> "Paid":
        return Paid(
            self.calls + 1,
            self.unpriced + ("cost" not in ended),
            self.tokens + ended.get("tokens", 0),
            self.cost + ended.get("cost", 0),
        )


class Statement(NamedTuple):
    """A bill as it stood at the end."""

    paid: Paid = Paid()
    # Once the meter has priced a call: what the job has reported beyond the meter's count.
    unmetered: Usage | None = None
    unconfirmed: Sequence[CallEnd] = ()  # ends of calls that Redis may not have heard of yet


class Bill:
    """Any thread may use it. The first payer is the job's own provider, to which it reports."""

    paid = Paid()
    ends_at_answer = False  # its job is over as soon as one call is billed
    _metered = Paid()  # what the meter counted itself, with the answers that it replayed
    _reported = NOT_REPORTED
    _earlier: Usage | None = None  # what was reported before the meter first priced a call
    _reported_cost = 0.0
    _waits_until: float | None = None
    _all_ended: threading.Condition | None = None  # made by whoever waits for the calls

    def __init__(
        self,
        admitter: Admitter,
        payers: Sequence[Payer],
        limits: Provider,
        *,
        in_peak: bool,
        allowance: Decimal | None,
    ) -> None:
        self.payer, self.payers = payers[0], payers
        self.allowance = allowance  # what is left of its cap
        self._admitter, self._limits, self._in_peak = admitter, limits, in_peak
        self._lock = threading.RLock()
        self._open: set[PaidCall] = set()
        self.paid_at: dict[str, Paid] = {}  # by provider
        self._unconfirmed: dict[str, CallEnd] = {}

    def payer_at(self, provider: str) -> Payer:
        return next(payer for payer in self.payers if payer.provider == provider)

    @property
    def open_calls(self) -> set[PaidCall]:
        return self._open.copy()

    @property
    def is_past_allowance(self) -> bool:
        spent = self._reported_cost + self.paid.cost
        return self.allowance is not None and spent > in_micros(self.allowance)

    def ask(self, call: PaidCall) -> None:
        with self._lock:
            self._open.add(call)
            self._waits_until = None
        self._admitter.ask(call)

    def end(self, call: PaidCall, ended: CallEnd) -> None:
        with self._lock:
            self._unconfirmed[call.id] = ended
            if ended.get("calls"):
                self.paid, provider = self.paid.plus(ended), call.payer.provider
                self.paid_at[provider] = self.paid_at.get(provider, Paid()).plus(ended)
            if ended.get("basis", "reported") != "reported":
                self.count_metered(ended.get("tokens", 0), ended.get("cost", 0))
            if not self._goes_with_outcome(ended):
                self._admitter.end(call, ended)
            self._open.discard(call)
            if self._all_ended:
                self._all_ended.notify_all()
        call.settled.add_done_callback(lambda _: self._unconfirmed.pop(ended["id"], None))

    def _goes_with_outcome(self, ended: CallEnd) -> bool:
        """An outcome carries the ends that Redis lacks, so the last needs no script of its own."""
        is_last = self.ends_at_answer and bool(ended.get("calls"))
        return is_last and not self._admitter.is_awaiting_ends

    def let_go(self, call: PaidCall) -> None:
        """Of one that is in a provider batch, and is charged by whoever collects that."""
        with self._lock:
            self._open.discard(call)

    @property
    def has_metered(self) -> bool:
        return self._earlier is not None

    def note_metered(self) -> None:
        """From here on, a report may tell of a call that the meter has counted too."""
        if self._earlier is None:
            self._earlier = self._reported

    @property
    def has_unmetered_cost(self) -> bool:
        return self._reported_cost >= 1  # Less than a millionth is only rounding.

    def count_metered(self, tokens: int, cost: float) -> None:
        with self._lock:
            before = self._metered
            self._metered = Paid(tokens=before.tokens + tokens, cost=before.cost + cost)

    def note_report(self, usage: Usage) -> None:
        """Takes the total of the job's reports so far."""
        self._reported = usage

    def charge_reports(self, *, at_once: bool) -> Future[Refused | None] | None:
        """Answers as `Admitter.report` does. None if there is nothing to charge."""
        with self._lock:
            if self._reported is NOT_REPORTED:
                return None
            totals = totals_of(self._unmetered(), self._limits, in_peak=self._in_peak)
            self._reported_cost = totals.get("cost", 0)
            totals_for = {"job": self.payer.job, "execution": self.payer.execution, **totals}
            return self._admitter.report(str(self.payer.execution), totals_for, at_once=at_once)

    def patience_s(self) -> float:
        """How much longer its last calls are waited for, counted from the first who asks."""
        self._waits_until = self._waits_until or time.monotonic() + _LAST_CALLS_S
        return max(0, self._waits_until - time.monotonic())

    def wait_for_calls(self) -> None:
        if self._open:
            with self._lock:
                self._all_ended = self._all_ended or threading.Condition(self._lock)
                self._all_ended.wait_for(lambda: not self._open, self.patience_s())

    def close(self) -> Statement:
        with self._lock:
            self.ends_at_answer = False  # A call that is still out misses the outcome.
        if self._reported is not NOT_REPORTED:
            self._admitter.take_back_report(str(self.payer.execution))
        unmetered = self._unmetered() if self.has_metered else None
        return Statement(self.paid, unmetered, list(self._unconfirmed.copy().values()))

    def _unmetered(self) -> Usage:
        """The reports, less as much of the later ones as the meter's own count explains."""
        if self._earlier is None or self._earlier is self._reported:
            return self._reported
        earlier, shares = (
            {(it.model, it.tier): it for it in by_model(usage, self._limits, in_peak=self._in_peak)}
            for usage in (self._earlier, self._reported)
        )
        cost, tokens = Decimal(f"{self._metered.cost:.6f}") / 1_000_000, self._metered.tokens
        for name, share in shares.items():
            before = earlier.get(name, NOT_REPORTED)
            share_cost, share_tokens = share.cost or Decimal(0), share.tokens or 0
            less_cost = min(cost, max(Decimal(0), share_cost - (before.cost or 0)))
            less_tokens = min(tokens, max(0, share_tokens - (before.tokens or 0)))
            cost, tokens = cost - less_cost, tokens - less_tokens
            shares[name] = replace(
                share, cost=share_cost - less_cost, tokens=share_tokens - less_tokens
            )
        return sum_of(list(shares.values()))
