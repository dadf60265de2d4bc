"""Takes a process's paid calls through admission, and charges them.

One thread talks to Redis, and sends all that is due in one round trip. So a busy process costs
Redis few scripts, and a call's charge always arrives before the next call's admission.
"""

import atexit
import logging
import math
import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from lowtide.admission.reasons import Blocker, by_weight, explain
from lowtide.base.errors import LowtideError, UsageError, did_you_mean
from lowtide.base.units import to_ms
from lowtide.jobs.meter.call import CallEnd, Grant, PaidCall, Refused
from lowtide.jobs.meter.call_queues import CallQueues, queue_of
from lowtide.jobs.meter.script_load import MOST_CALLS, first_load, size_of_call, size_of_end
from lowtide.jobs.policy.applied import Applied, read_applied
from lowtide.jobs.policy.fleet import FleetPolicy, parse_document
from lowtide.jobs.upkeep.sweep import Sweeper
from lowtide.store import Call, Script, Store, present

# Agents give up on a request that is silent for five minutes.
LONGEST_WAIT_S = 240

_ADMIT = Script("jobs/admit_calls")
_SETTLE = Script("jobs/settle_calls")
_RETRY_S = 0.25
_LINGER_S = 0.01  # a job that ends right after its report needs no script for it
_IDLE_S = 5.0
_EXIT_PATIENCE_S = 5.0

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Report:
    due_at: float
    totals: dict[str, Any]
    passed: Future[Refused | None] = field(default_factory=Future)


@dataclass(slots=True)
class _Round:
    asking: list[PaidCall]
    ended: list[tuple[PaidCall, CallEnd]]
    reports: dict[str, _Report]
    renewed: list[str]


class Admitter:
    """With a `fallback` policy it fails open, as the worker that has it does."""

    def __init__(self, store: Store, fallback: FleetPolicy | None = None) -> None:
        self._store = store
        self._fallback = fallback
        self._policy = fallback
        self._revision: str | None = None
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._queues = CallQueues()
        self._unanswered: set[str] = set()
        self._leased: set[str] = set()
        self._ended: dict[str, tuple[PaidCall, CallEnd]] = {}
        self._reports: dict[str, _Report] = {}
        self._renew_at = self._sweep_at = 0.0
        self._sweeper = Sweeper(store)

    def ask(self, call: PaidCall) -> None:
        """The answer comes through `call.granted`. Whatever it is, `end` must follow."""
        with self._changed:
            self._queues.add(call)
            self._wake()

    def end(self, call: PaidCall, ended: CallEnd) -> None:
        """Also withdraws a call that still waits. It is held until Redis confirms it."""
        with self._changed:
            self._queues.remove(call)
            self._leased.discard(call.id)
            self._ended[call.id] = (call, ended)
            self._wake()

    @property
    def is_awaiting_ends(self) -> bool:
        """Whether some call waits for money or tokens that another's end may give back."""
        with self._changed:
            return self._queues.any_awaits_ends

    def report(
        self, execution: str, totals: dict[str, Any], *, at_once: bool = False
    ) -> Future[Refused | None]:
        """Charge what a running job has reported so far. The answer is a cap that is passed.

        No answer comes if a newer report takes its place before it is sent.
        """
        with self._changed:
            unsent = self._reports.pop(execution, None)
            due_at = unsent.due_at if unsent else time.monotonic() + _LINGER_S
            report = self._reports[execution] = _Report(0 if at_once else due_at, totals)
            self._wake()
        return report.passed

    def take_back_report(self, execution: str) -> None:
        with self._changed:
            self._reports.pop(execution, None)

    def read_policy(self) -> FleetPolicy | None:
        return read_applied(self._store).policy or self._fallback

    def _wake(self) -> None:
        if self._thread and self._thread.is_alive():  # none is, after a fork
            self._changed.notify()
            return
        self._thread = threading.Thread(target=self._run, name="lowtide-admitter", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        # Python ends this thread as it exits. If that is inside pydantic, the process aborts.
        (is_resting := threading.Event()).set()
        atexit.register(let_rest := partial(is_resting.wait, _EXIT_PATIENCE_S))
        try:
            self._serve(is_resting)
        finally:
            atexit.unregister(let_rest)

    def _serve(self, is_resting: threading.Event) -> None:
        while due := self._await_round():
            is_resting.clear()
            try:
                self._exchange(due)
            except Exception as error:
                if not isinstance(error, LowtideError):
                    logger.exception("Could not admit or charge calls")
                for call in due.asking:
                    call.waits_for = str(error)
                is_resting.set()
                time.sleep(_RETRY_S)
            is_resting.set()

    def _await_round(self) -> _Round | None:
        with self._changed:
            while (now := time.monotonic()) < (due_at := self._due_at()):
                is_woken = self._changed.wait(min(due_at - now, _IDLE_S))
                if not is_woken and self._due_at() == math.inf:
                    self._thread = None
                    return None
            ended = first_load(self._ended.values(), lambda it: size_of_end(it[1]))
            reports = ((name, it) for name, it in self._reports.items() if it.due_at <= now)
            asking = self._queues.next_to_ask(now, MOST_CALLS, after_ends=bool(ended))
            return _Round(
                first_load(asking, size_of_call),
                ended,
                dict(islice(reports, MOST_CALLS)),
                list(self._leased) if now >= self._renew_at else [],
            )

    def _due_at(self) -> float:
        if self._ended:
            return 0
        times = [report.due_at for report in self._reports.values()]
        return min(self._queues.due_at, self._renew_at if self._leased else math.inf, *times)

    def _exchange(self, due: _Round) -> None:
        calls: dict[str, Call] = {}
        if due.ended or due.reports or due.renewed:
            ended = [ended for _, ended in due.ended]
            reports = [report.totals for report in due.reports.values()]
            calls["settle"] = _SETTLE, {"ended": ended, "reports": reports, "renewed": due.renewed}
        # Where no worker runs, a call that was lost would otherwise hold its money for ever.
        is_held_up = any(not c.payer.job and self._queues.awaits_ends(c) for c in due.asking)
        if is_held_up and time.monotonic() >= self._sweep_at:
            calls["sweep"] = self._sweeper.call()
        if asking := self._describe_all(due.asking):
            request = {"revision": self._revision, "fail_open": self._fallback is not None}
            calls["admit"] = _ADMIT, request | {"calls": list(asking.values())}
            self._unanswered.update(call.id for call in asking)
        replies = self._store.run_together(list(calls.values())) if calls else []
        for name, reply in zip(calls, replies, strict=True):
            if isinstance(reply, LowtideError):
                raise reply
            if name == "settle":
                self._confirm(due, reply)
            elif name == "sweep":
                self._sweep_at = time.monotonic() + self._sweeper.read(reply) / 2
            else:
                self._read_answers(list(asking), reply)

    def _describe_all(self, asking: list[PaidCall]) -> dict[PaidCall, dict[str, Any]]:
        applied = self._refresh() if asking and self._revision is None else None
        known = self._revision
        described = {}
        for call in asking:
            try:
                described[call] = self._describe(call)
            except LowtideError as error:
                # The provider or its price may be in a newer policy than the one that we know.
                applied = applied or self._refresh()
                if self._revision != known:
                    return self._describe_all(asking)
                if applied.policy or self._fallback:
                    self._answer(call, error)
                else:
                    blocker = {"code": "no_policy", "scope": "global", "cause": applied.problem}
                    self._wait_or_refuse(call, [blocker], to_ms(applied.now))
            except Exception as error:  # One odd call must not hold up those that go with it.
                logger.exception("Could not price a call")
                self._answer(call, LowtideError(f"The call cannot be priced: {error!r:.200}"))
        return described

    def _refresh(self) -> Applied:
        applied = read_applied(self._store)
        if applied.policy:
            self._policy, self._revision = applied.policy, applied.revision
        return applied

    def _describe(self, call: PaidCall) -> dict[str, Any]:
        payer, policy = call.payer, self._policy
        described: dict[str, Any] = payer._asdict() | {
            "id": call.id,
            "line": hash(queue_of(call)) % 10**12,
            "is_repeat": call.id in self._unanswered,
            "model": call.model,
            "tier": call.tier,
            "joins": call.joins,
            "terms": {},
            "tokens": 0,
        }
        if policy:  # without one, the script only says what is wrong
            if payer.provider not in (known := policy.provider_names):
                hint = did_you_mean(payer.provider, known)
                raise UsageError(f"There is no provider {payer.provider!r}. {hint}")
            limits = policy.provider(payer.provider)
            terms, tokens, ratio = call.quote(limits)
            described |= {"terms": terms, "tokens": tokens, "peak_ratio": ratio and float(ratio)}
            described["listed_model"] = limits.listed_model(call.model)
        return present(described)

    def _confirm(self, due: _Round, reply: dict[str, Any]) -> None:
        with self._changed:
            for call, _ in due.ended:
                del self._ended[call.id]
                self._unanswered.discard(call.id)
            for name, report in due.reports.items():
                if self._reports.get(name) is report:
                    del self._reports[name]
            if due.renewed:
                self._renew_at = time.monotonic() + min(1, reply["lease_ms"] / 6000)
        for name, report in due.reports.items():
            cap = reply["passed"].get(name) if reply["passed"] else None
            report.passed.set_result(cap and Refused(cap, reply["now_ms"]))
        for call, _ in due.ended:
            with suppress(InvalidStateError):
                call.settled.set_result(None)

    def _read_answers(self, asking: list[PaidCall], reply: dict[str, Any]) -> None:
        if "revision" in reply:
            if not (policy := parse_document(reply.get("document"))):
                raise LowtideError("This lowtide cannot read the applied policy.")
            self._policy, self._revision = policy, reply["revision"]
            return
        for call, answer in zip(asking, reply["answers"], strict=True):
            self._unanswered.discard(call.id)
            if answer and "grant" in answer:
                self._answer(call, self._to_grant(call, answer["grant"], reply["now_ms"]))
            elif answer and "is_over" in answer:
                self._answer(call, LowtideError("The job is over, so it can make no more calls."))
            elif answer:
                self._wait_or_refuse(call, answer["blockers"], reply["now_ms"])

    def _to_grant(self, call: PaidCall, found: dict[str, Any], now_ms: int) -> Grant:
        limits = (self._policy or FleetPolicy()).provider(call.payer.provider)
        cap = Refused(found["cap"], now_ms) if "cap" in found else None
        bound, ratio, in_peak = found["bound"], found["ratio"], found["in_peak"]
        return Grant(limits, bound, ratio, in_peak, found.get("limit"), cap)

    def _wait_or_refuse(self, call: PaidCall, blockers: list[Blocker], now_ms: int) -> None:
        for blocker in blockers:
            if blocker.get("is_final") or (not call.is_patient and _is_long(blocker, call)):
                self._answer(call, Refused(blocker, now_ms))
                return
        reason = min((explain(blocker, now_ms) for blocker in blockers), key=by_weight)
        call.waits_for = reason.detail
        with self._changed:
            self._queues.put_off(call, blockers)
        if call.on_wait:
            call.on_wait(reason)

    def _answer(self, call: PaidCall, answer: Grant | LowtideError) -> None:
        with self._changed:
            if self._queues.remove(call) and isinstance(answer, Grant) and not call.payer.job:
                self._leased.add(call.id)
        with suppress(InvalidStateError):  # whoever asked has gone
            if isinstance(answer, Grant):
                call.granted.set_result(answer)
            else:
                call.granted.set_exception(answer)


def _is_long(blocker: Blocker, call: PaidCall) -> bool:
    if blocker.get("is_brief") or (blocker["code"] == "no_policy" and call.payer.job):
        return False
    if blocker.get("is_for_person"):
        return True
    return bool(blocker.get("wait_us", math.inf) > LONGEST_WAIT_S * 1e6)
