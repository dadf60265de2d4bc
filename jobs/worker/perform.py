"""Taking a claimed job through its kind to a settlement. It begins in a slot's thread."""

import json
from functools import lru_cache

from lowtide.admission.usage import NOT_REPORTED, NOTHING_USED
from lowtide.jobs.in_job.call import ROW
from lowtide.jobs.kinds import table
from lowtide.jobs.kinds.host import Host
from lowtide.jobs.kinds.kind import lost_track
from lowtide.jobs.model import payload
from lowtide.jobs.model.outcome import Happened, Outcome, host_fault
from lowtide.jobs.policy.handlers import CommandHandler, FunctionHandler, Handler
from lowtide.jobs.running.claim import Claim
from lowtide.jobs.running.ending import decide
from lowtide.jobs.running.job import RunningJob
from lowtide.jobs.running.steps import Steps
from lowtide.jobs.stock.run import StockOptions, run_stock
from lowtide.jobs.worker.claims import TOO_LATE
from lowtide.jobs.worker.fitness import Fitness
from lowtide.jobs.worker.settlement import Settlement, to_settlement

_USED_UP = Happened(
    "failed",
    error="not started again, since its earlier attempts have used up its max_cost",
    usage=NOTHING_USED,
    needs_person=True,
    is_at_cap=True,
)


def perform(
    host: Host, stock: StockOptions, fitness: Fitness, job: RunningJob
) -> Steps[Settlement]:
    """Never raises, since one bad job must not take a slot with it."""
    try:
        outcome = yield from _run(job, host, stock, fitness)
        settlement = to_settlement(job.claim, outcome, job.log)
    except Exception as error:
        settlement = to_settlement(job.claim, decide(lost_track(job, error)))
    if job.paid_at:
        settlement["paid"] = {
            provider: {"cost": paid.cost, "tokens": paid.tokens, "calls": paid.calls}
            for provider, paid in dict(job.paid_at).items()  # A late call may still add to it.
        }
        settlement["payer"] = job.claim.job.lane[:3]
    job.log.close()
    return settlement


def _run(job: RunningJob, host: Host, stock: StockOptions, fitness: Fitness) -> Steps[Outcome]:
    claim = job.claim
    if claim.is_stale and not claim.is_poll:
        return job.end(host_fault(TOO_LATE))
    if not isinstance(claim.payload, bytes):
        return job.end(run_stock(job, claim.payload, stock))
    try:
        handler, call = _unpack(claim, claim.payload)
        job.begin(handler, call.args, call.kwargs)
    except ValueError as error:
        return job.end(_unreadable(claim, error))

    if claim.log_offset and not claim.is_poll:
        _head_log(job)
    # The poll of a model call only reads its answer.
    if not (handler.is_remote or (claim.is_poll and handler.is_model_call)):
        if claim.allowance is not None and claim.allowance <= 0 and _has_run(claim):
            return job.end(_USED_UP)
        try:
            job.allow_spending()
        except (OSError, RuntimeError) as error:  # the latter without room for a thread
            return job.end(host_fault(f"the worker cannot listen on loopback: {error}"))

    happened = yield from table.run(handler, host, job)
    # A metered job may have cost nothing even though its code has run.
    may_be_free = happened.state == "failed" and (happened.usage == NOTHING_USED or job.is_metered)
    is_host_unfit = may_be_free and not claim.is_poll and fitness.is_unfit_for(handler, job)
    return job.end(happened, is_host_unfit=is_host_unfit)


def _unpack(claim: Claim, data: bytes) -> tuple[Handler, payload.Call]:
    job, call = claim.job, payload.decode(data)
    handler: Handler
    if call.function == payload.COMMAND:
        handler, call.args = CommandHandler(argv=tuple(call.args)), []
    elif call.function != payload.HANDLER:
        handler = _function_handler(call.function)
    elif (name := job.handler or "") in claim.policy.handlers:
        if (handler := claim.policy.handlers[name]).is_pool:
            raise ValueError(f"its handler {name!r} has become a pool")
    else:
        raise ValueError(f"this worker knows no handler {name!r}")

    if job.next_step:
        call = payload.decode(job.next_step.encode())
        if call.function != payload.HANDLER:
            handler = handler.going_on_in(call.function)
    if claim.is_poll and not handler.can_track:
        raise ValueError("its handler is no longer one that polls")
    if job.row and handler.is_function:
        call.kwargs[ROW] = json.loads(job.row)
    return handler, call


@lru_cache(maxsize=256)
def _function_handler(path: str) -> FunctionHandler:
    return FunctionHandler(function=path)


def _unreadable(claim: Claim, error: ValueError) -> Happened:
    if claim.is_poll and claim.job.is_stopping:
        return Happened("canceled", remark=f"; the provider may still be running it: {error}")
    usage = NOT_REPORTED if claim.is_poll else NOTHING_USED
    problem = f"the job cannot be read: {error}"
    return Happened("failed", error=problem, usage=usage, needs_person=True)


def _head_log(job: RunningJob) -> None:
    """The log goes on from the job's earlier runs."""
    claimed = job.claim.job
    stage = f", stage {claimed.stage + 1}" if claimed.stage else ""
    stage += ", going on in its session" if claimed.session else ""
    job.log.write(b"\n")
    job.log.note(f"attempt {claimed.attempt}{stage}")


def _has_run(claim: Claim) -> bool:
    """Whether this would start it again."""
    return not claim.is_poll and (claim.job.attempt > 1 or bool(claim.job.session))
