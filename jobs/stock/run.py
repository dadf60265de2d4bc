"""Taking a stock RQ job through a work horse to an outcome."""

import json
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from lowtide.admission.usage import NOTHING_USED
from lowtide.jobs.kinds.runner import Runner
from lowtide.jobs.model.outcome import Outcome, RqFields
from lowtide.jobs.model.secrets import Secrets
from lowtide.jobs.running.job import Cancellation, Execution
from lowtide.jobs.running.reports import Reports

# RQ's own defaults.
_TIMEOUT_S = 180
_CALLBACK_TIMEOUT_S = 60
# A job gets RQ's timeout exception first. If it catches that and goes on, it is killed.
_KILL_AFTER_S = 3

_PICKLE_REFUSED = (
    "the job is pickled, and `lowtide worker` opens pickles only with allow_pickle = true "
    "(or LOWTIDE_ALLOW_PICKLE=true). Set that and retry it, or use `rq worker -w lowtide.Worker`."
)

RunHorse = Callable[[Execution], Outcome]


@dataclass(frozen=True)
class StockOptions:
    """How a worker treats the jobs of stock producers."""

    run_horse: RunHorse
    with_scheduler: bool = True
    result_ttl_s: int = 500
    keeps_failures: bool = True  # in RQ's registry of failed jobs


def in_children(runner: Runner, redis_url: str, *, allow_pickle: bool) -> RunHorse:
    """Runs horses in the worker's reused children, and tells JSON from pickle job by job."""

    def run(execution: Execution) -> Outcome:
        is_json = _is_json(execution.args[1].get(b"data", b""))
        if not is_json and not allow_pickle:
            return Outcome("failed", error=_PICKLE_REFUSED, usage=NOTHING_USED, needs_person=True)
        args = [redis_url, "json" if is_json else "pickle", *execution.args]
        function = "lowtide.jobs.stock.horse.run_with_url"
        return runner.call_as_host(function, replace(execution, args=args))

    return run


def run_stock(execution: Execution, flat_fields: list[bytes], options: StockOptions) -> Outcome:
    fields = dict(zip(flat_fields[::2], flat_fields[1::2], strict=True))
    args = [execution.job_id, fields, "run", ""]  # the arguments of `Horse.serve`
    execution = replace(execution, args=args, timeout_s=_patience_s(fields))
    outcome = options.run_horse(execution)
    rq: RqFields = {}
    if outcome.state == "canceled":
        if fields.get(b"stopped_callback_name"):
            _epilogue(execution, "stopped", outcome, options)
        outcome = replace(outcome, error="Job stopped by user, work-horse terminated.")
        rq = {"rq_status": "stopped", "rq_registry": "failed", "rq_result": "failed"}
    elif outcome.state == "succeeded":
        report = json.loads(outcome.result_json or "")
        outcome, rq = _read(report, execution), report.get("rq", {})
    elif outcome.state == "failed" and not outcome.needs_person and outcome.usage != NOTHING_USED:
        rq = _epilogue(execution, "died", outcome, options).get("rq", {})

    if outcome.state == "failed" and not options.keeps_failures:
        rq["rq_registry"] = "none"
    if b"result_ttl" not in fields and rq.get("result_ttl_s") is None:
        rq["result_ttl_s"] = options.result_ttl_s
    return replace(outcome, rq=rq)


def _read(report: dict[str, Any], execution: Execution) -> Outcome:
    reports = Reports(execution, Secrets({}))
    for entry in report["entries"]:
        reports.add(entry)
    texts = {name: report.get(name, "") for name in ("output", "error", "traceback")}
    return reports.apply_to(Outcome(report["state"], **texts))


def _epilogue(
    execution: Execution, action: str, outcome: Outcome, options: StockOptions
) -> dict[str, Any]:
    """Let a second horse do what RQ does after the first has died: callbacks, retries."""
    args = [*execution.args[:2], action, outcome.error]
    timeout_s = _CALLBACK_TIMEOUT_S + _KILL_AFTER_S
    second = replace(execution, args=args, timeout_s=timeout_s, cancellation=Cancellation())
    return dict(json.loads(options.run_horse(second).result_json or "{}"))


def _patience_s(fields: dict[bytes, bytes]) -> float:
    """When to kill the horse: after RQ's own timeouts for the job and its callbacks have passed."""
    timeout_s = float(fields.get(b"timeout") or _TIMEOUT_S)
    callbacks_s = sum(
        float(fields.get(kind + b"_callback_timeout") or _CALLBACK_TIMEOUT_S)
        for kind in (b"success", b"failure")
        if fields.get(kind + b"_callback_name")
    )
    webhooks_s = _CALLBACK_TIMEOUT_S if fields.get(b"webhooks") else 0
    return math.inf if timeout_s < 0 else timeout_s + callbacks_s + webhooks_s + _KILL_AFTER_S


def _is_json(data: bytes) -> bool:
    try:
        return zlib.decompressobj().decompress(data, 1) == b"["
    except zlib.error:
        return data.startswith(b"[")
