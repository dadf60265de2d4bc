"""What one execution has spent so far: its calls, and what it has reported."""

import threading
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from lowtide.admission.policy import Provider
from lowtide.admission.prices import cost_of_tokens
from lowtide.admission.usage import NOT_REPORTED, Usage
from lowtide.base.units import format_money
from lowtide.jobs.meter.admitter import Admitter
from lowtide.jobs.meter.call import CallEnd, PaidCall, Payer, in_micros, totals_of

# A call whose client has gone is given two seconds to end. One that takes longer is charged an
# estimate with its job, and corrected when it does end.
_LAST_CALLS_S = 3.0


class Paid(NamedTuple):
    """The sum of the calls that were billed."""

    calls: int = 0
    unpriced: int = 0  # of those
    tokens: int = 0
    cost: float = 0  # in millionths


class Statement(NamedTuple):
    """A bill as it stood at the end."""

    paid: Paid = Paid()
    # Once the meter has priced a call: the reports from before that, which alone count.
    earlier_reports: Usage | None = None
    unconfirmed: Sequence[CallEnd] = ()  # ends of calls that Redis may not have heard of yet


class Bill:
    """Any thread may use it. The first payer is the job's own provider, to which it reports."""

    paid = Paid()
    counts_reports = True  # Once the meter has priced a call, a report would count that again.
    _reported = NOT_REPORTED
    _reported_cost = 0.0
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
        self.payer, self._payers = payers[0], payers
        self.allowance = allowance  # what is left of its cap
        self._admitter, self._limits, self._in_peak = admitter, limits, in_peak
        self._lock = threading.RLock()
        self._open: set[PaidCall] = set()
        self._unconfirmed: dict[str, CallEnd] = {}

    def payer_at(self, provider: str) -> Payer:
        return next(payer for payer in self._payers if payer.provider == provider)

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
        self._admitter.ask(call)

    def end(self, call: PaidCall, ended: CallEnd) -> None:
        with self._lock:
            self._unconfirmed[call.id] = ended
            if ended.get("calls"):
                calls, unpriced, tokens, cost = self.paid
                self.paid = Paid(
                    calls + 1,
                    unpriced + ("cost" not in ended),
                    tokens + ended.get("tokens", 0),
                    cost + ended.get("cost", 0),
                )
            self._admitter.end(call, ended)
            self._open.discard(call)
            if self._all_ended:
                self._all_ended.notify_all()
        call.settled.add_done_callback(lambda _: self._unconfirmed.pop(call.id, None))

    def report(self, usage: Usage) -> None:
        """Takes the total of the job's reports so far."""
        totals = totals_of(usage, self._limits, in_peak=self._in_peak)
        self._reported, self._reported_cost = usage, totals.get("cost", 0)
        whose = {"job": self.payer.job, "execution": self.payer.execution}
        self._admitter.report(str(self.payer.execution), {**whose, **totals})

    def wait_for_calls(self) -> None:
        if self._open:
            with self._lock:
                self._all_ended = self._all_ended or threading.Condition(self._lock)
                self._all_ended.wait_for(lambda: not self._open, _LAST_CALLS_S)

    def doubt(self) -> str | None:
        """Why the cost that the job reported looks too low."""
        if (cost := self._reported.cost) is None:
            return None
        worth = cost_of_tokens(self._reported, self._limits, in_peak=False)
        if not worth or worth <= 2 * cost:
            return None
        return (
            f"the reported cost of {format_money(cost)} is charged, though the reported "
            f"tokens are worth {format_money(worth)}; report a cost for every call, or for none"
        )

    def close(self) -> Statement:
        if self._reported is not NOT_REPORTED:
            self._admitter.report(str(self.payer.execution), None)
        earlier_reports = None if self.counts_reports else self._reported
        return Statement(self.paid, earlier_reports, list(self._unconfirmed.copy().values()))
