"""One running job's side of the meter: how it gets there, and what its calls have met."""

import hashlib
import itertools
import math
import secrets
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from lowtide.admission.policy import Api
from lowtide.admission.reasons import Reason, cap_in_words
from lowtide.admission.usage import Usage
from lowtide.jobs.meter.bill import Bill, Statement
from lowtide.jobs.meter.call import CallEnd, PaidCall, Quote, Refused, Terms
from lowtide.jobs.meter.flex import Leeway
from lowtide.jobs.meter.journal import Journal
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.model.retries import hold_ms
from lowtide.jobs.query.log import Log
from lowtide.store import present

if TYPE_CHECKING:
    from lowtide.jobs.meter.batching.gathering import Gathering

_MOST_NOTES = 20
_ANSWER_S = 1.0  # A job is not kept waiting while Redis is away.
_TOKEN_KEY, _token_numbers = secrets.token_bytes(32), itertools.count()


class Job(Protocol):
    """What the meter and the link need of the running job."""

    @property
    def log(self) -> Log: ...

    def describe(self) -> dict[str, Any]: ...

    def answer(self, name: str, arguments: dict[str, Any]) -> Any: ...

    def stop(self) -> None: ...

    @property
    def is_under_cap(self) -> bool: ...


class Entrance(NamedTuple):
    """Where a worker's proxy listens, and the tokens that are good there at present."""

    tokens: dict[str, "JobMeter"]
    proxy_url: str | None


class Refusals(NamedTuple):
    """What has stood in the way of a job's spending."""

    latest: Refused | None = None  # by a rule, of its latest call
    hold: Hold | None = None  # that turned its latest call away
    unknown: str = ""  # how its provider refused its latest call, if nobody knows those words
    problem: str = ""  # why the meter would not pass its latest call
    cap: Refused | None = None  # that any of its calls met
    lacks_flex: bool = False  # its only call is to wait in line for capacity at that tier
    is_cut: bool = False  # a cap has cut a reply short
    passed_cap: str = ""  # in words, if its own reports went past that


class JobMeter:
    """Any thread may use it. `apis` are those of its providers whose calls pass the proxy."""

    refusals = Refusals()
    journal: Journal | None = None  # an agent has its session instead
    gathering: "Gathering | None" = None  # if its calls may go into provider batches
    leeway: Leeway | None = None  # if the job has a `by`
    _token: str | None = None
    _is_closed = False
    ignores_reports = False  # once a call is metered, for a job that can pay in no other way
    _heard_at = -math.inf
    _said: frozenset[str] = frozenset()

    def __init__(
        self, job: Job, bill: Bill, apis: Mapping[str, Api], entrance: Entrance, *, cap: str
    ) -> None:
        self.job, self.bill, self.apis = job, bill, apis
        self._entrance, self._cap_in_words = entrance, cap
        self._lock = threading.RLock()

    @property
    def token(self) -> str:
        """Its key at the proxy. Made on demand, since a job in a thread seldom needs one."""
        with self._lock:
            if not self._token:
                self._token = new_token()
                if not self._is_closed:
                    self._entrance.tokens[self._token] = self
            return self._token

    @property
    def addresses(self) -> dict[str, str]:
        """For each SDK, the proxy's base URL for the first provider that speaks to it."""
        found: dict[str, str] = {}
        for provider in self.apis:
            for sdk, url in self.addresses_of(provider).items():
                found.setdefault(sdk, url)
        return found

    def addresses_of(self, provider: str) -> dict[str, str]:
        sdks = self.apis[provider].addresses if provider in self.apis else ()
        return {sdk: f"{self._entrance.proxy_url}/{provider}/{sdk}" for sdk in sdks}

    @contextmanager
    def lent_to(self, token: str) -> Iterator[None]:
        """Makes a reused process's own token stand for this job."""
        self._entrance.tokens[token] = self
        try:
            yield
        finally:
            del self._entrance.tokens[token]

    @property
    def heard_at(self) -> float:
        """By the monotonic clock. A job whose call the policy keeps waiting is not idle."""
        is_waiting = any(not call.granted.done() for call in self.bill.open_calls)
        return time.monotonic() if is_waiting else self._heard_at

    def note_life(self) -> None:
        self._heard_at = time.monotonic()

    def ask(self, call: PaidCall) -> None:
        call.on_wait = call.on_wait or self._note_wait
        if self.refusals.latest or self.refusals.unknown:
            self._remember(latest=None, unknown="")
        self.note_life()
        call.granted.add_done_callback(lambda _: self.note_life())
        self.bill.ask(call)

    def end(self, call: PaidCall, ended: CallEnd) -> None:
        self.note_life()
        is_billed = ended.get("calls")
        if is_billed and (self.refusals.hold or self.refusals.problem):
            self._remember(hold=None, problem="")
        elif not is_billed and "hold" in ended:
            self._remember(hold=Hold(ended["hold"]["kind"], 0))
        self.bill.end(call, ended)
        if self.bill.has_metered:
            self._charge_reports(waits=False)

    def place_hold(self, hold: Hold, reason: str) -> None:
        """Holds the job's account while the job runs on. It travels as the end of a call does."""
        self._note(f"the account is held: {reason}")
        payer = self.bill.payer
        call = PaidCall(payer, lambda _: Quote(Terms(), 0))
        wanted = {"kind": hold.kind, "duration_ms": hold_ms(hold), "reason": reason}
        self.bill.end(call, CallEnd(id=call.id, hold=wanted | {"payer": present(payer._asdict())}))

    def note_metered(self) -> None:
        # A job reports to its own provider. If the meter sees no call there, it counts none twice.
        if self.bill.payer.provider in self.apis:
            self.bill.note_metered()

    def note_replay(self) -> None:
        self.note_life()
        self._note("calls that it has paid for already are answered from its journal")

    def note_estimate(self, why: str) -> None:
        self._note(f"a call is charged an estimate: {why}")

    def note_no_flex(self, *, waits_in_line: bool) -> None:
        self._note("a call waits: the flex tier has no capacity")
        self._remember(lacks_flex=waits_in_line)

    def note_unknown_refusal(self, words: str) -> None:
        self._remember(unknown=words)

    def note_refusal(self, error: Exception, *, is_cut: bool = False) -> None:
        self._note(f"a reply was cut short: {error}" if is_cut else f"a call was refused: {error}")
        if not isinstance(error, Refused):
            self._remember(latest=None, problem=str(error))
        elif error.is_cap:
            self._remember(latest=error, cap=error, **({"is_cut": True} if is_cut else {}))
        elif error.hold:
            self._remember(latest=error, hold=error.hold)
        else:
            self._remember(latest=error, problem=str(error))

    def report(self, usage: Usage) -> None:
        """Takes the total of the job's reports so far, and stops a job that is past a cap."""
        if self.bill.has_metered and self.ignores_reports:
            return
        self.bill.note_report(usage)
        # The report may be of a call whose end is about to be counted, which then charges it.
        if not (self.bill.has_metered and self.bill.open_calls):
            self._charge_reports(waits=self.job.is_under_cap)

    def close(self) -> Statement:
        with self._lock:
            self._is_closed, self.gathering = True, None
            if self._token:
                del self._entrance.tokens[self._token]
        return self.bill.close()

    def _charge_reports(self, *, waits: bool) -> None:
        """A job that `waits` for the answer cannot pay for another step before it is stopped."""
        if self._is_closed or not (answer := self.bill.charge_reports(at_once=waits)):
            return
        if self.bill.is_past_allowance:
            self._stop_at(self._cap_in_words)
            return
        if waits:
            with suppress(TimeoutError):
                answer.result(_ANSWER_S)
        answer.add_done_callback(self._heed)

    def _heed(self, answer: Future[Refused | None]) -> None:
        if (passed := answer.result()) and not self._is_closed:
            self._stop_at(cap_in_words(passed.blocker))

    def _stop_at(self, cap: str) -> None:
        self._remember(passed_cap=cap)
        self.job.stop()

    def _remember(self, **changes: Any) -> None:
        with self._lock:
            self.refusals = self.refusals._replace(**changes)

    def _note(self, text: str, topic: str = "") -> None:
        """Tell the job's log, once for each topic."""
        if (topic := topic or text) not in self._said and len(self._said) < _MOST_NOTES:
            self._said |= {topic}
            self.job.log.note(text)

    def _note_wait(self, reason: Reason) -> None:
        self._note(f"a call waits: {reason.detail}", topic=f"{reason.code} {reason.scope}")


def new_token() -> str:
    """Derived from one secret, since asking the system for chance lets other threads cut in."""
    number = next(_token_numbers).to_bytes(8)
    return f"lowtide-{hashlib.blake2s(number, key=_TOKEN_KEY, digest_size=16).hexdigest()}"
