"""One step of a remote job: its submit, a poll, or its cancel, and what the answer means."""

import base64
import json
from decimal import Decimal
from typing import Any

from lowtide.admission.usage import NOTHING_USED, Usage
from lowtide.base.units import LONGEST_DURATION
from lowtide.jobs.in_job import remote
from lowtide.jobs.kinds import function
from lowtide.jobs.kinds.host import Host
from lowtide.jobs.kinds.kind import attempt
from lowtide.jobs.meter.call import by_model, sum_of
from lowtide.jobs.meter.reported import Reported
from lowtide.jobs.model.outcome import Happened, Outcome, State
from lowtide.jobs.policy.handlers import FunctionHandler, RemoteHandler
from lowtide.jobs.running.job import RunningJob
from lowtide.jobs.running.steps import block_on
from lowtide.store import present

LONGEST_POLL_BACKOFF_S = 600


def lacks(handler: RemoteHandler, host: Host, is_metered: bool) -> str | None:
    return function.lacks(_as_function(handler), host, is_metered)


def run(handler: RemoteHandler, host: Host, job: RunningJob) -> Happened:
    claimed = job.claim.job
    remote_job = _RemoteJob(handler, host, job, json.loads(claimed.remote))
    if not job.claim.is_poll:
        return remote_job.submit()
    return remote_job.cancel() if claimed.is_stopping else remote_job.poll()


def _as_function(handler: RemoteHandler) -> FunctionHandler:
    """Each step is the call of a function, with an outcome of its own."""
    path = f"{remote.__name__}.{remote.step.__name__}"
    return FunctionHandler(function=path, env=handler.env, workspace=handler.workspace)


def _after(step: Outcome, state: State, error: str, usage: Usage, **more: Any) -> Happened:
    """What happened to the job, with all that its step has left."""
    left: dict[str, Any] = {"output": step.output, "needs_person": step.needs_person} | more
    return Happened(
        state,
        error=error,
        usage=usage,
        traceback=step.traceback,
        details=step.details,
        hold=step.hold,
        is_host_fault=step.is_host_fault,
        is_uncallable=step.is_uncallable,
        **left,
    )


def _like(step: Outcome) -> Happened:
    return _after(step, step.state, step.error, step.usage)


class _RemoteJob:
    def __init__(
        self, handler: RemoteHandler, host: Host, job: RunningJob, stored: dict[str, Any]
    ) -> None:
        self._handler, self._host, self._job = handler, host, job
        self._handle = stored.get("handle")
        self._errors: int = stored.get("errors", 0)
        self._used: dict[str, Any] = stored.get("used", {})  # what the steps so far have reported
        self._model: str | None = stored.get("model")

    def submit(self) -> Happened:
        job, self._used = self._job, {}
        args = [job.id, *job.args]
        step, answer = self._call("submit", args, job.kwargs, job.timeout_s)
        if "not_sent" in answer:
            error, is_unloaded = answer["not_sent"], "unloaded" in answer
            return Happened("failed", error=error, usage=NOTHING_USED, is_uncallable=is_unloaded)
        if answer:
            return self._obey(step, answer)
        if step.state == "put_back" or step.hold or step.usage == NOTHING_USED:
            return _like(step)
        error = f"the provider may or may not have taken the job: {step.error}"
        return _after(step, "unknown", error, step.usage)

    def poll(self) -> Happened:
        step, answer = self._call("query", [self._handle])
        if step.is_host_fault:
            return _like(step)
        if answer and "not_sent" not in answer:
            self._errors = 0
            return self._obey(step, answer)
        if step.hold and step.hold.kind == "rate_limited":  # the job itself is well
            return self._track(step, step.hold.seconds)

        self._errors += 1
        if self._errors < self._handler.max_poll_errors:
            every_s = self._handler.poll_every.total_seconds()
            longest_s = max(every_s, LONGEST_POLL_BACKOFF_S)
            return self._track(step, min(every_s * 2 ** min(self._errors, 30), longest_s))
        error = (
            f"{self._errors} polls failed in a row, and the provider may still be running it: "
            f"{answer.get('not_sent') or step.error}"
        )
        return _after(step, "failed", error, self._usage, needs_person=True)

    def cancel(self) -> Happened:
        step, answer = self._call("cancel", [self._handle])
        if step.is_host_fault:
            return _like(step)
        remark = ""
        if not answer.get("is_canceled"):
            cause = answer.get("not_sent") or step.error or "its handler cannot cancel"
            remark = f"; the provider may still be running it: {cause}"
        return Happened("canceled", usage=self._usage, remark=remark)

    def _call(
        self, method: str, args: list[Any], kwargs: Any = None, timeout_s: float | None = None
    ) -> tuple[Outcome, dict[str, Any]]:
        handler = self._handler
        # A submit that is cut off leaves a job that nobody can cancel. The next step does that.
        side_call = self._job.side_call(
            [handler.remote, method, args, kwargs or {}],
            timeout_s or handler.poll_timeout.total_seconds(),
        )
        happened = block_on(attempt(function, _as_function(handler), self._host, side_call))
        step = side_call.outcome_so_far(happened)
        if step.state == "succeeded" or step.usage != NOTHING_USED:
            # Each step is priced by itself, since only some of them may state a cost.
            claim = self._job.claim
            limits = claim.policy.provider(claim.job.lane.provider)
            used = sum_of(by_model(step.usage, limits, in_peak=claim.job.in_peak))
            for name, amount in (("cost", used.cost), ("tokens", used.tokens)):
                if amount is not None:
                    self._used[name] = str(Decimal(self._used.get(name, 0)) + amount)
            self._model = step.usage.model or self._model
        answer = (
            json.loads(step.result_json) if step.state == "succeeded" and step.result_json else {}
        )
        return step, answer

    @property
    def _usage(self) -> Usage:
        reported = Reported()
        for name in self._used:
            reported.add(name, self._used | {"model": self._model})
        return reported.usage()

    def _obey(self, step: Outcome, answer: dict[str, Any]) -> Happened:
        if "handle" in answer:
            self._handle = json.loads(base64.b64decode(answer["handle"]))
            return self._track(step, answer["poll_in_s"])
        if "error" in answer:
            return Happened("failed", error=answer["error"], usage=self._usage)
        result = answer["result"]
        result_json = json.dumps(result)
        shown = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
        output = "" if result is None else shown[:4000]
        return _after(step, "succeeded", "", self._usage, result_json=result_json, output=output)

    def _track(self, step: Outcome, poll_in_s: float | None) -> Happened:
        if poll_in_s is None:
            poll_in_s = self._handler.poll_every.total_seconds()
        stored = {"handle": self._handle, "errors": self._errors, "used": self._used}
        return Happened(
            "tracking",
            error=step.error,
            usage=self._usage,
            hold=step.hold,
            remote=json.dumps(stored | present({"model": self._model})),
            poll_in_ms=round(min(poll_in_s, LONGEST_DURATION.total_seconds()) * 1000),
        )
