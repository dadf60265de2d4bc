"""Taking a stock RQ job through a work horse and reading its report."""

import json
import math
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lowtide.admission.usage import NOTHING_USED
from lowtide.jobs.kinds.host import Host
from lowtide.jobs.meter import real_keys
from lowtide.jobs.model.outcome import Happened, RqFields, not_started
from lowtide.jobs.model.secrets import NO_SECRETS
from lowtide.jobs.process.launch import Launch
from lowtide.jobs.process.supervision import NotStarted
from lowtide.jobs.process.workspace import Workspace
from lowtide.jobs.running.job import RunningJob

_RUN_WITH_URL = "lowtide.jobs.stock.horse.run_with_url"  # by name, since RQ is slow to import

# RQ's own defaults.
_TIMEOUT_S = 180
_CALLBACK_TIMEOUT_S = 60
# A job gets RQ's timeout exception first. If it catches that and goes on, it is killed.
_KILL_AFTER_S = 3

_PICKLE_REFUSED = (
    "the job is pickled, and `lowtide worker` opens pickles only with allow_pickle = true "
    "(or LOWTIDE_ALLOW_PICKLE=true). Set that and retry it, or use `rq worker -w lowtide.Worker`."
)

RunHorse = Callable[[RunningJob], Happened]


@dataclass(frozen=True)
class StockOptions:
    """How a worker treats the jobs of stock producers."""

    run_horse: RunHorse
    with_scheduler: bool = True
    result_ttl_s: int = 500
    keeps_failures: bool = True  # in RQ's registry of failed jobs


def in_children(host: Host, redis_url: str, *, allow_pickle: bool) -> RunHorse:
    """Runs horses in the worker's reused children, and tells JSON from pickle job by job.

    These children have the worker's own directory and environment, as RQ's horses do, but
    for the metered providers' keys.
    """

    def run(job: RunningJob) -> Happened:
        is_json = _is_json(job.args[1].get(b"data", b""))
        if not is_json and not allow_pickle:
            return not_started(_PICKLE_REFUSED, needs_person=True)
        environment = real_keys.without(os.environ, job.claim.policy)
        launch = Launch(job, environment, NO_SECRETS, Workspace(host.directory, scratch=""))
        first_args = [redis_url, "json" if is_json else "pickle"]
        try:
            return host.children.run(_RUN_WITH_URL, launch, first_args=first_args)
        except NotStarted as error:
            return host.could_not_start(error)

    return run


def run_stock(job: RunningJob, flat_fields: list[bytes], options: StockOptions) -> Happened:
    fields = dict(zip(flat_fields[::2], flat_fields[1::2], strict=True))
    job.args, job.kwargs = [job.id, fields, "run", ""], {}  # the arguments of `Horse.serve`
    job.timeout_s = _patience_s(fields)
    happened = options.run_horse(job)
    rq: RqFields = {}
    if happened.state == "canceled":
        if fields.get(b"stopped_callback_name"):
            _epilogue(job, "stopped", happened.error, options)
        happened.error = "Job stopped by user, work-horse terminated."
        rq = {"rq_status": "stopped", "rq_registry": "failed", "rq_result": "failed"}
    elif happened.state == "succeeded":
        report = json.loads(happened.result_json or "")
        happened, rq = _read(report, job), report.get("rq", {})
    elif (
        happened.state == "failed" and not happened.needs_person and happened.usage != NOTHING_USED
    ):
        rq = _epilogue(job, "died", happened.error, options).get("rq", {})

    if not options.keeps_failures and job.outcome_so_far(happened).state == "failed":
        rq["rq_registry"] = "none"
    if b"result_ttl" not in fields and rq.get("result_ttl_s") is None:
        rq["result_ttl_s"] = options.result_ttl_s
    happened.rq = rq
    return happened


def _read(report: dict[str, Any], job: RunningJob) -> Happened:
    reports = job.open_reports(NO_SECRETS)
    for entry in report["entries"]:
        reports.add(entry)
    texts = {name: report.get(name, "") for name in ("output", "error", "traceback")}
    return Happened(report["state"], **texts)


def _epilogue(job: RunningJob, action: str, error: str, options: StockOptions) -> dict[str, Any]:
    """Let a second horse do what RQ does after the first has died: callbacks, retries."""
    side_call = job.side_call([*job.args[:2], action, error], _CALLBACK_TIMEOUT_S + _KILL_AFTER_S)
    return dict(json.loads(options.run_horse(side_call).result_json or "{}"))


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
