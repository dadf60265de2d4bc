"""Taking a claim through its handler to a settlement. It begins in a slot's thread."""

import json
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from lowtide.admission.usage import NOT_REPORTED, NOTHING_USED
from lowtide.base.errors import LowtideError
from lowtide.jobs.in_job.call import ROW
from lowtide.jobs.kinds.agent.sub_agents import tell_results
from lowtide.jobs.kinds.remote import advance
from lowtide.jobs.kinds.runner import Runner
from lowtide.jobs.meter.call import Payer
from lowtide.jobs.meter.meter import Meter, lacks
from lowtide.jobs.model import payload
from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.model.request import option_in_force
from lowtide.jobs.model.retries import retry_in_ms
from lowtide.jobs.model.session import Session
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.policy.handlers import (
    AgentHandler,
    CommandHandler,
    FunctionHandler,
    Handler,
    RemoteHandler,
)
from lowtide.jobs.process.launch import host_fault, not_started
from lowtide.jobs.query.workers import handler_key
from lowtide.jobs.running.job import Execution
from lowtide.jobs.running.requests import Requests
from lowtide.jobs.running.sessions import keeping_session
from lowtide.jobs.running.steps import Steps
from lowtide.jobs.stock.run import StockOptions, run_stock
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.jobs.worker.claims import TOO_LATE, Claim
from lowtide.jobs.worker.settlement import Settlement, to_settlement
from lowtide.store import Store

GIVEN_BACK = Outcome("put_back", usage=NOTHING_USED)

_RECHECK_S = 2.0


class Performer:
    def __init__(
        self, runner: Runner, stock: StockOptions, meter: Meter, store: Store, host: str = ""
    ) -> None:
        self._host = host
        self._store, self._enqueuer = store, Enqueuer(store)
        self._meter = meter
        self._runner = runner
        self._stock = stock
        # Pairs of provider and handler that jobs have shown to go together, beside the policy's.
        self._seen: set[tuple[str, str]] = set()
        self._unable: dict[str, str] = {}
        self._checked: tuple[FleetPolicy, float] | None = None

    def unable(self, policy: FleetPolicy) -> dict[str, str]:
        """The providers and handlers whose jobs this host would only burn, and why."""
        checked = self._checked
        if not checked or checked[0] is not policy or time.monotonic() > checked[1]:
            self._checked = (policy, time.monotonic() + _RECHECK_S)
            self._unable = dict(self._find_lacks(policy))
        return self._unable

    def perform(self, claim: Claim) -> Steps[Settlement]:
        return to_settlement(claim, (yield from self._run(claim)))

    def _run(self, claim: Claim) -> Steps[Outcome]:
        job = claim.job
        if claim.is_stale and not claim.is_poll:
            return host_fault(TOO_LATE)
        if not isinstance(claim.payload, bytes):
            return run_stock(_execution(claim, [], {}, _any_job()), claim.payload, self._stock)
        try:
            handler, execution = _unpack(claim, claim.payload)
        except ValueError as error:
            if claim.is_poll and job.is_stopping:
                remark = f"; the provider may still be running it: {error}"
                return Outcome("canceled", remark=remark)
            problem = f"the job cannot be read: {error}"
            usage = NOT_REPORTED if claim.is_poll else NOTHING_USED
            return Outcome("failed", error=problem, usage=usage, needs_person=True)

        if claim.log_offset and not claim.is_poll:
            stage = f", stage {job.stage + 1}" if job.stage else ""
            stage += ", going on in its session" if job.session else ""
            claim.log.write(b"\n")
            claim.log.note(f"attempt {job.attempt}{stage}")
        if isinstance(handler, RemoteHandler):
            outcome = advance(self._runner, handler, execution, job)
        else:
            outcome = yield from self._run_with_bill(claim, handler, execution)
        if outcome.state == "failed" and outcome.usage == NOTHING_USED and not claim.is_poll:
            outcome = self._give_back_if_host_fault(claim, handler, execution, outcome)
        if outcome.state == "failed" and not outcome.needs_person:
            return replace(outcome, retry_in_ms=retry_in_ms(job.options, handler, job.failures))
        return outcome

    def _run_with_bill(
        self, claim: Claim, handler: Handler, execution: Execution
    ) -> Steps[Outcome]:
        job = claim.job
        has_run = job.attempt > 1 or job.session
        if claim.allowance is not None and claim.allowance <= 0 and has_run:
            error = "not started again, since its earlier attempts have used up its max_cost"
            return replace(not_started(error, needs_person=True), is_at_cap=True)
        limits = claim.policy.provider(job.lane.provider)
        try:
            self._meter.listen(limits)
        except (OSError, RuntimeError) as error:  # the latter without room for a thread
            return host_fault(f"the worker cannot listen on loopback: {error}")
        claim.execution = execution
        open_bill = partial(self._open_bill, claim, handler, execution)
        if isinstance(handler, AgentHandler):
            outcome = self._run_agent(claim, handler, execution, open_bill())
        else:
            if limits.api or claim.allowance is not None:  # These decide where it can run.
                open_bill()
            outcome = yield from self._runner.steps(handler, execution, open_bill)
            outcome = execution.with_next_step(outcome)
        if not (bill := execution.bill):
            return outcome
        env = getattr(handler, "env", ())
        own_keys = env and set(env) - bill.key.keys()
        # In a thread, an SDK that was not handed the meter finds the worker's real key.
        sees_real_key = self._runner.has_threads and getattr(handler, "passes_api", False)
        return bill.close(outcome, has_own_keys=bool(own_keys or sees_real_key))

    def _open_bill(self, claim: Claim, handler: Handler, execution: Execution) -> Requests:
        job, lane = claim.job, claim.job.lane
        execution.bill = bill = self._meter.open_bill(
            Payer(lane.provider, lane.account, lane.tenant, False, job.id, execution.id),
            claim.policy.provider(lane.provider),
            attempt=job.attempt,
            in_peak=job.in_peak,
            allowance=claim.allowance,
            cap=claim.cap,
            log=claim.log,
            stop=claim.cancellation.request,
        )
        requests = Requests(self._store, self._enqueuer, claim, handler)
        bill.answer, execution.with_next_step = requests.answer, requests.apply_to
        execution.note_place = requests.note_place
        return requests

    def _run_agent(
        self, claim: Claim, handler: AgentHandler, execution: Execution, requests: Requests
    ) -> Outcome:
        if claim.job.stage and execution.session:
            try:
                execution.args, execution.kwargs = [tell_results(requests.children())], {}
            except LowtideError as error:
                return host_fault(f"its children's results cannot be read: {error}")
        execution.has_new_children = requests.has_new_children
        with keeping_session(self._store, self._host, handler, execution):
            outcome = requests.apply_to(self._runner.run(handler, execution))
        return replace(
            outcome, session=outcome.session and replace(outcome.session, host=self._host)
        )

    def _give_back_if_host_fault(
        self, claim: Claim, handler: Handler, execution: Execution, outcome: Outcome
    ) -> Outcome:
        job = claim.job
        if execution.bill and execution.bill.has_paid:
            return outcome
        if not self._runner.lacks(handler if job.handler else _any_job(), execution.is_metered):
            return outcome
        if job.handler:
            self._seen = self._seen | {(job.lane.provider, job.handler)}
        self._checked = None
        return replace(GIVEN_BACK, error=outcome.error)

    def _find_lacks(self, policy: FleetPolicy) -> Iterable[tuple[str, str]]:
        if lack := self._runner.lacks(_any_job()):
            return [(provider, lack) for provider in policy.provider_names]
        pairs = self._seen | {(handler.provider, name) for name, handler in policy.handlers.items()}
        found = {name: lacks(limits) for name, limits in policy.providers.items()}
        for provider, name in sorted(pairs):
            handler, is_metered = policy.handlers.get(name), bool(policy.provider(provider).api)
            if handler and (lack := self._runner.lacks(handler, is_metered)):
                found[handler_key(provider, name)] = f"handler {name} cannot run: {lack}"
        return [(provider, lack) for provider, lack in found.items() if lack]


def _unpack(claim: Claim, data: bytes) -> tuple[Handler, Execution]:
    job, call = claim.job, payload.decode(data)
    handler: Handler
    if call.function == payload.COMMAND:
        handler, call = CommandHandler(argv=tuple(call.args)), replace(call, args=[])
    elif call.function != payload.HANDLER:
        handler = _function_handler(call.function)
    elif (name := job.handler or "") in claim.policy.handlers:
        handler = claim.policy.handlers[name]
    else:
        raise ValueError(f"this worker knows no handler {name!r}")

    if job.next_step:
        call = payload.decode(job.next_step.encode())
        if call.function != payload.HANDLER:
            if not isinstance(handler, FunctionHandler):
                raise ValueError("its handler is no longer a function")
            handler = handler.model_copy(update={"function": call.function})
    if claim.is_poll and not isinstance(handler, RemoteHandler):
        raise ValueError("its handler is no longer a remote one")

    if job.row and isinstance(handler, FunctionHandler):
        call = replace(call, kwargs=call.kwargs | {ROW: json.loads(job.row)})
    return handler, _execution(claim, call.args, call.kwargs, handler)


def _execution(
    claim: Claim, args: list[Any], kwargs: dict[str, Any], handler: Handler
) -> Execution:
    job, idle_timeout = claim.job, getattr(handler, "idle_timeout", None)
    return Execution(
        id=claim.execution_id,
        job_id=job.id,
        attempt=job.attempt,
        provider=job.lane.provider,
        account=job.lane.account,
        tenant=job.lane.tenant,
        args=args,
        kwargs=kwargs,
        timeout_s=option_in_force("timeout", job.options, handler).total_seconds(),
        idempotent=option_in_force("idempotent", job.options, handler),
        title=job.title,
        repo=option_in_force("repo", job.options, None),
        idle_timeout_s=idle_timeout.total_seconds() if idle_timeout else None,
        log=claim.log,
        cancellation=claim.cancellation,
        session=Session.parse(job.session) if job.session else None,
        is_child=job.is_child,
        trace=claim.trace,
    )


@lru_cache(maxsize=256)
def _function_handler(path: str) -> FunctionHandler:
    return FunctionHandler(function=path)


def _any_job() -> FunctionHandler:
    """A handler that needs only what every job needs."""
    return _function_handler("os.getpid")
