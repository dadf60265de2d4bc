"""A permit, on the side that talks to Redis: the admission of a call that lowtide does not see."""

from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from lowtide.admission.policy import Provider
from lowtide.admission.prices import cost_by, tariff_of
from lowtide.admission.usage import Usage
from lowtide.base.errors import UsageError
from lowtide.base.units import parse_money
from lowtide.jobs.in_job.permit import CapReached, PermitEnd, Wanted
from lowtide.jobs.in_job.reporting import TURNED_AWAY, RateLimited, parse_count, parse_model
from lowtide.jobs.meter.admitter import Admitter
from lowtide.jobs.meter.call import (
    CallEnd,
    Grant,
    PaidCall,
    Payer,
    Quote,
    Refused,
    Terms,
    by_model,
    in_micros,
    sum_of,
)
from lowtide.jobs.meter.job_meter import JobMeter
from lowtide.jobs.meter.reported import Reported
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.model.retries import hold_ms


class PermitCall:
    """Implements `PermitRequest` of jobs/in_job/permit.py."""

    def __init__(self, admitter: Admitter | JobMeter, payer: Payer, wanted: Wanted) -> None:
        self.granted: Future[None] = Future()
        self._admitter, self._wanted = admitter, wanted
        self._grant: Grant | None = None
        self._estimate: float | None = None  # off peak
        self._call = PaidCall(payer, self._quote, wanted.get("model"), is_patient=not payer.job)
        self._call.granted.add_done_callback(self._pass_on)
        self.granted.set_running_or_notify_cancel()
        admitter.ask(self._call)

    @property
    def waits_for(self) -> str:
        return self._call.waits_for

    def end(self, ending: PermitEnd) -> Future[None]:
        ended = CallEnd(id=self._call.id)
        if self._grant and not ending.get("is_unused"):
            ended = self._used(self._grant, ending)
        self._admitter.end(self._call, ended)
        return self._call.settled

    def _quote(self, limits: Provider) -> Quote:
        # These may have come over a job's link, so they are checked again.
        tokens = parse_count(self._wanted.get("tokens", 0))
        tariff = tariff_of(limits, parse_model(self._call.model))
        if "cost" in self._wanted:
            cost, ratio = parse_money(self._wanted["cost"]), None
        elif tokens and tariff:
            cost, ratio = cost_by(tariff, Usage(tokens=tokens)), tariff.peak_ratio
        elif limits.default_cost is not None:
            cost, ratio = limits.default_cost, None
        else:
            return Quote(Terms(), tokens)
        self._estimate = in_micros(cost)
        return Quote(Terms(fixed=self._estimate, guess=self._estimate), tokens, ratio)

    def _pass_on(self, answer: Future[Grant]) -> None:
        if not (error := answer.exception()):
            self._grant = answer.result()
            self.granted.set_result(None)
            return
        if isinstance(self._admitter, JobMeter) and isinstance(error, Refused):
            self._admitter.note_refusal(error)
        if isinstance(error, Refused) and error.hold:
            error = TURNED_AWAY.get(error.hold.kind, RateLimited)(str(error), retry_after=0)
        elif isinstance(error, Refused) and error.blocker["cause"] == "no_price":
            error = UsageError(f"Give the permit a cost: {error}.")
        elif isinstance(error, Refused):
            error = CapReached(f"No permit: {error}.")
        self.granted.set_exception(error)

    def _used(self, grant: Grant, ending: PermitEnd) -> CallEnd:
        reported, ended = Reported(), CallEnd(id=self._call.id)
        for entry in ending.get("reports", []):
            for name in entry:
                with suppress(UsageError):  # the permit has warned of it
                    reported.add(name, {"model": self._call.model} | entry)
        if kind := ending.get("hold"):
            hold: Any = Hold(kind, ending.get("retry_after"))  # type: ignore[arg-type]
            ended["hold"] = {"kind": kind, "duration_ms": hold_ms(hold)}
            if not reported:
                return ended

        usage = sum_of(by_model(reported.usage(), grant.limits, in_peak=grant.in_peak))
        ended["calls"] = 1
        tokens = usage.total_tokens
        ended["tokens"] = parse_count(self._wanted.get("tokens", 0)) if tokens is None else tokens
        if usage.model:
            ended["model"] = usage.model
        if usage.cost is not None:
            ended["cost"], ended["basis"] = in_micros(usage.cost), "reported"
        elif self._estimate is not None:
            ended["cost"], ended["is_estimate"] = self._estimate * grant.ratio, True
        return ended
