"""A running job's bill: its calls, what it has reported, and the cap that it met."""

import hashlib
import itertools
import logging
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from decimal import Decimal
from typing import Any

from lowtide.admission.policy import Provider
from lowtide.admission.prices import cost_of, cost_of_tokens
from lowtide.admission.reasons import Reason
from lowtide.admission.usage import NOT_REPORTED, NOTHING_USED, Usage
from lowtide.base.units import format_money
from lowtide.jobs.meter.admitter import Admitter
from lowtide.jobs.meter.call import CallEnd, PaidCall, Payer, Quote, Refused, Terms, in_micros
from lowtide.jobs.model.outcome import Hold, Outcome
from lowtide.jobs.model.retries import hold_ms
from lowtide.jobs.query.log import Log
from lowtide.store import present

# A call whose client has gone is given two seconds to end. One that takes longer is charged an
# estimate with its job, and corrected when it does end.
_LAST_CALLS_S = 3.0

_TOKEN_KEY, _token_numbers = secrets.token_bytes(32), itertools.count()

logger = logging.getLogger(__name__)


class Bill:
    """Any thread may use it. `bills` maps the tokens that are good at present to their bills."""

    answer: Callable[[str, dict[str, Any]], Any] | None = None  # its other requests
    has_paid = False  # for a call
    is_over_max_cost = False
    hold: Hold | None = None  # that turned its latest call away
    refusal: Refused | None = None  # by a rule, of its latest call
    problem = ""  # why the meter would not pass its latest call
    _changed: threading.Condition | None = None  # made by whoever waits for the calls
    _calls_cost = 0.0
    _has_metered = _has_unpriced = _has_tokens = _is_cut = False
    _cap: Refused | None = None
    _reported = NOT_REPORTED
    _heard_at = -math.inf

    def __init__(
        self,
        admitter: Admitter,
        bills: dict[str, "Bill"],
        payer: Payer,
        limits: Provider,
        *,
        attempt: int,
        in_peak: bool,
        allowance: Decimal | None,
        cap: str,
        log: Log,
        stop: Callable[[], None],
        link_port: int,
        meter_url: str | None,
    ) -> None:
        self.payer, self.attempt = payer, attempt
        self.api = limits.api if meter_url else None
        self.allowance = allowance  # what is left of `cap`
        self._cap_in_words = cap
        self._admitter, self._bills, self._limits = admitter, bills, limits
        self._in_peak, self._log, self._stop, self._meter_url = in_peak, log, stop, meter_url
        self._lock = threading.RLock()
        self._open: set[PaidCall] = set()
        self._unconfirmed: dict[str, CallEnd] = {}
        self._said: set[str] = set()
        self._link_port = link_port
        self._token: str | None = None
        self._is_closed = False

    @property
    def token(self) -> str:
        """Made on demand, since a job in a thread seldom needs one."""
        with self._lock:
            if not self._token:
                self._token = new_token()
                if not self._is_closed:
                    self._bills[self._token] = self
            return self._token

    @property
    def link(self) -> str:
        return f"{self._link_port}:{self.token}"

    @property
    def heard_at(self) -> float:
        """By the monotonic clock. A job whose call the policy keeps waiting is not idle."""
        is_waiting = any(not call.granted.done() for call in self._open.copy())
        return time.monotonic() if is_waiting else self._heard_at

    def note_life(self) -> None:
        self._heard_at = time.monotonic()

    @property
    def addresses(self) -> dict[str, str]:
        """The meter's base URL for each SDK that the provider speaks to."""
        sdks = self.api.addresses if self.api else ()
        return {sdk: f"{self._meter_url}/{self.payer.provider}/{sdk}" for sdk in sdks}

    @property
    def key(self) -> dict[str, str]:
        """The provider's real key by the name of its variable, to keep it from the job."""
        name = self.api and self.api.key_env
        return {name: os.environ.get(name, "").strip()} if name else {}

    @contextmanager
    def lent_to(self, token: str) -> Iterator[None]:
        """Makes a reused process's own token stand for this job."""
        self._bills[token] = self
        try:
            yield
        finally:
            del self._bills[token]

    def ask(self, call: PaidCall) -> None:
        call.on_wait, self.refusal = call.on_wait or self._note_wait, None
        self.note_life()
        call.granted.add_done_callback(lambda _: self.note_life())
        with self._lock:
            self._open.add(call)
        self._admitter.ask(call)

    def end(self, call: PaidCall, ended: CallEnd) -> None:
        self.note_life()
        with self._lock:
            self._unconfirmed[call.id] = ended
            if ended.get("calls"):
                self.has_paid, self.hold, self.problem = True, None, ""
                self._calls_cost += ended.get("cost", 0)
                self._has_unpriced |= "cost" not in ended
                self._has_tokens |= bool(ended.get("tokens"))
            elif "hold" in ended:
                self.hold = Hold(ended["hold"]["kind"], 0)
            self._admitter.end(call, ended)
            self._open.discard(call)
            if self._changed:
                self._changed.notify_all()
        call.settled.add_done_callback(lambda _: self._unconfirmed.pop(call.id, None))

    def place_hold(self, hold: Hold, reason: str) -> None:
        """Holds the job's account while the job runs on. It travels as the end of a call does."""
        self.note(f"the account is held: {reason}")
        call = PaidCall(self.payer, lambda _: Quote(Terms(), 0))
        wanted = {"kind": hold.kind, "duration_ms": hold_ms(hold), "reason": reason}
        ended = CallEnd(id=call.id, hold=wanted | {"payer": present(self.payer._asdict())})
        self._unconfirmed[call.id] = ended
        call.settled.add_done_callback(lambda _: self._unconfirmed.pop(call.id, None))
        self._admitter.end(call, ended)

    def note_metered(self) -> None:
        """From here on the meter counts, and a report would count the same call again."""
        self._has_metered = True

    def note_refusal(self, error: Exception, *, is_cut: bool = False) -> None:
        self.note(f"a reply was cut short: {error}" if is_cut else f"a call was refused: {error}")
        self.refusal = error if isinstance(error, Refused) else None
        if isinstance(error, Refused) and error.is_cap:
            self._cap, self._is_cut = error, self._is_cut or is_cut
        elif isinstance(error, Refused) and error.hold:
            self.hold = error.hold
        else:
            self.problem = str(error)

    def note(self, text: str, topic: str = "") -> None:
        """Tell the job's log, once for each topic."""
        if (topic := topic or text) not in self._said and len(self._said) < 20:
            self._said.add(topic)
            self._log.note(text)

    def report(self, usage: Usage) -> None:
        """Takes the total of the job's reports so far."""
        if self._has_metered:
            self.note("the meter counts this job's calls, so its own figures are not added")
            return
        self._reported = usage
        cost = cost_of(usage, self._limits, in_peak=self._in_peak)
        totals = {
            "job": self.payer.job,
            "execution": self.payer.execution,
            "cost": None if cost is None else in_micros(cost),
            "tokens": usage.total_tokens,
            "model": usage.model,
        }
        self._admitter.report(str(self.payer.execution), present(totals))
        spent = in_micros(cost or Decimal(0)) + self._calls_cost
        if self.allowance is not None and spent > in_micros(self.allowance):
            self.is_over_max_cost = True
            self._stop()

    @property
    def has_open_calls(self) -> bool:
        return bool(self._open)

    def wait_for_calls(self) -> None:
        if self._open:
            with self._lock:
                self._changed = self._changed or threading.Condition(self._lock)
                self._changed.wait_for(lambda: not self._open, _LAST_CALLS_S)

    @property
    def has_met_cap(self) -> bool:
        return self.is_over_max_cost or self._cap is not None

    def at_cap(self, outcome: Outcome, *, has_spent: bool) -> Outcome | None:
        """What becomes of a job that met a cap; None if it met none, or that changes nothing."""
        if self.is_over_max_cost and outcome.state in ("canceled", "failed"):
            error = f"stopped at {self._cap_in_words}, which what it reported has passed"
        elif not self._cap or outcome.state in ("canceled", "unknown"):
            return None
        elif outcome.state == "succeeded" and not self._is_cut:
            # It has dealt with the refusal itself, and its result is paid for.
            return replace(outcome, error=f"a call was refused: {self._cap}")
        elif not has_spent and self._cap.passes_with_time:
            needs = self._cap.blocker["needed"]
            error = str(self._cap)
            return Outcome("put_back", error=error, usage=NOTHING_USED, is_at_cap=True, needs=needs)
        else:
            error = (
                f"{'a reply was cut short' if self._is_cut else 'stopped'} at a cap: {self._cap}"
            )
        if outcome.result_json and outcome.result_json != "null":
            self._log.note_returned(outcome.result_json)
        return replace(outcome, state="failed", error=error, needs_person=True, is_at_cap=True)

    def close(self, outcome: Outcome, *, has_own_keys: bool) -> Outcome:
        """The outcome with what is left to charge.

        `has_own_keys` says that the job could have paid somewhere around the meter.
        """
        with self._lock:
            self._is_closed = True
            if self._token:
                del self._bills[self._token]
        if self._reported is not NOT_REPORTED:
            self._admitter.report(str(self.payer.execution), None)
            self._warn_if_cost_is_low()
        elif not (self.api or self.has_paid or self._unconfirmed):
            return outcome
        usage = self._reported if self._has_metered else outcome.usage
        may_have_strayed = not self.has_paid and has_own_keys and outcome.state == "succeeded"
        is_counted = self.has_paid or (self.api and not may_have_strayed)
        if usage == NOT_REPORTED and is_counted:
            # Its calls are charged already, so its estimates are not charged as well.
            tokens = 0 if self.api or self._has_tokens else None
            usage = Usage(None if self._has_unpriced else Decimal(0), tokens)
        elif usage == NOT_REPORTED and self.api:
            self.note("no call passed the meter, so the job is charged its estimate")
        if self.problem and outcome.state == "failed" and self.problem[:40] not in outcome.error:
            outcome = replace(outcome, error=f"{self.problem} ({outcome.error})")
        return replace(outcome, usage=usage, calls=list(self._unconfirmed.copy().values()))

    def _note_wait(self, reason: Reason) -> None:
        self.note(f"a call waits: {reason.detail}", topic=f"{reason.code} {reason.scope}")

    def _warn_if_cost_is_low(self) -> None:
        cost = self._reported.cost
        worth = (
            None if cost is None else cost_of_tokens(self._reported, self._limits, in_peak=False)
        )
        if cost is not None and worth and worth > 2 * cost:
            warning = (
                f"the reported cost of {format_money(cost)} is charged, though the reported "
                f"tokens are worth {format_money(worth)}; report a cost for every call, or for none"
            )
            self.note(warning)
            logger.warning("Job %s: %s.", self.payer.job, warning)


def new_token() -> str:
    """Derived from one secret, since asking the system for chance lets other threads cut in."""
    number = next(_token_numbers).to_bytes(8)
    return f"lowtide-{hashlib.blake2s(number, key=_TOKEN_KEY, digest_size=16).hexdigest()}"
