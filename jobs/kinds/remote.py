"""One step of a remote job: its submit, a poll, or its cancel, and what the answer means."""

import base64
import json
from dataclasses import replace
from decimal import Decimal
from typing import Any

from lowtide.admission.usage import NOTHING_USED, Usage
from lowtide.base.units import LONGEST_DURATION
from lowtide.jobs.in_job.reporting import COUNTS
from lowtide.jobs.kinds.runner import Runner
from lowtide.jobs.meter.reported import Reported
from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.policy.handlers import FunctionHandler, RemoteHandler
from lowtide.jobs.running.job import Cancellation, Execution
from lowtide.jobs.worker.claims import ClaimedJob
from lowtide.store import present

LONGEST_POLL_BACKOFF_S = 600


def advance(
    runner: Runner, handler: RemoteHandler, execution: Execution, job: ClaimedJob
) -> Outcome:
    remote = _RemoteJob(runner, handler, execution, json.loads(job.remote))
    if not job.is_tracked:
        return remote.submit()
    return remote.cancel() if job.is_stopping else remote.poll()


class _RemoteJob:
    def __init__(
        self, runner: Runner, handler: RemoteHandler, execution: Execution, stored: dict[str, Any]
    ) -> None:
        self._runner = runner
        self._handler = handler
        self._execution = execution
        self._handle = stored.get("handle")
        self._errors: int = stored.get("errors", 0)
        self._used: dict[str, Any] = stored.get("used", {})  # what the steps so far have reported
        self._model: str | None = stored.get("model")

    def submit(self) -> Outcome:
        execution, self._used = self._execution, {}
        args = [execution.job_id, *execution.args]
        outcome, answer = self._call("submit", args, execution.kwargs, execution.timeout_s)
        if "not_sent" in answer:
            failed = Outcome("failed", error=answer["not_sent"], usage=NOTHING_USED)
            return replace(failed, is_unimportable="unloaded" in answer)
        if answer:
            return self._obey(outcome, answer)
        if outcome.state == "put_back" or outcome.hold or outcome.usage == NOTHING_USED:
            return outcome
        error = f"the provider may or may not have taken the job: {outcome.error}"
        return replace(outcome, state="unknown", error=error)

    def poll(self) -> Outcome:
        outcome, answer = self._call("query", [self._handle])
        if outcome.is_host_fault:
            return outcome
        if answer and "not_sent" not in answer:
            self._errors = 0
            return self._obey(outcome, answer)
        if outcome.hold and outcome.hold.kind == "rate_limited":  # the job itself is well
            return self._track(outcome, outcome.hold.seconds)

        self._errors += 1
        if self._errors < self._handler.max_poll_errors:
            every_s = self._handler.poll_every.total_seconds()
            longest_s = max(every_s, LONGEST_POLL_BACKOFF_S)
            return self._track(outcome, min(every_s * 2 ** min(self._errors, 30), longest_s))
        error = (
            f"{self._errors} polls failed in a row, and the provider may still be running it: "
            f"{answer.get('not_sent') or outcome.error}"
        )
        return replace(outcome, state="failed", error=error, usage=self._usage, needs_person=True)

    def cancel(self) -> Outcome:
        outcome, answer = self._call("cancel", [self._handle])
        if outcome.is_host_fault:
            return outcome
        remark = ""
        if not answer.get("is_canceled"):
            cause = answer.get("not_sent") or outcome.error or "its handler cannot cancel"
            remark = f"; the provider may still be running it: {cause}"
        return Outcome("canceled", usage=self._usage, remark=remark)

    def _call(
        self, method: str, args: list[Any], kwargs: Any = None, timeout_s: float | None = None
    ) -> tuple[Outcome, dict[str, Any]]:
        handler = self._handler
        function = FunctionHandler(
            function="lowtide.jobs.in_job.remote.step",
            env=handler.env,
            workspace=handler.workspace,
        )
        execution = replace(
            self._execution,
            args=[handler.remote, method, args, kwargs or {}],
            kwargs={},
            timeout_s=timeout_s or handler.poll_timeout.total_seconds(),
            # A submit that is cut off leaves a job that nobody can cancel. The next step does that.
            cancellation=Cancellation(),
        )
        outcome = self._runner.run(function, execution)
        if outcome.state == "succeeded" or outcome.usage != NOTHING_USED:
            for name in ("cost", *COUNTS):
                if (amount := getattr(outcome.usage, name)) is not None:
                    self._used[name] = str(Decimal(self._used.get(name, 0)) + amount)
            self._model = outcome.usage.model or self._model
        answer = (
            json.loads(outcome.result_json)
            if outcome.state == "succeeded" and outcome.result_json
            else {}
        )
        return outcome, answer

    @property
    def _usage(self) -> Usage:
        reported = Reported()
        for name, amount in self._used.items():
            reported.add(name, amount, self._model)
        return reported.usage()

    def _obey(self, outcome: Outcome, answer: dict[str, Any]) -> Outcome:
        if "handle" in answer:
            self._handle = json.loads(base64.b64decode(answer["handle"]))
            return self._track(outcome, answer["poll_in_s"])
        if "error" in answer:
            return Outcome("failed", error=answer["error"], usage=self._usage)
        result = answer["result"]
        result_json = json.dumps(result)
        shown = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
        output = "" if result is None else shown[:4000]
        return replace(outcome, result_json=result_json, output=output, usage=self._usage)

    def _track(self, outcome: Outcome, poll_in_s: float | None) -> Outcome:
        if poll_in_s is None:
            poll_in_s = self._handler.poll_every.total_seconds()
        stored = {"handle": self._handle, "errors": self._errors, "used": self._used}
        return Outcome(
            "tracking",
            error=outcome.error,
            usage=self._usage,
            hold=outcome.hold,
            remote=json.dumps(stored | present({"model": self._model})),
            poll_in_ms=round(min(poll_in_s, LONGEST_DURATION.total_seconds()) * 1000),
        )
