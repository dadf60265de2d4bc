"""A job from its claim until it is settled: one launch, or one poll."""

import json
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lowtide.base.errors import LowtideError
from lowtide.base.names import DEFAULT
from lowtide.jobs.meter.batching.gathering import Gathering
from lowtide.jobs.meter.bill import Paid
from lowtide.jobs.meter.call import Payer
from lowtide.jobs.meter.flex import Leeway
from lowtide.jobs.meter.job_meter import JobMeter
from lowtide.jobs.meter.journal import Journal
from lowtide.jobs.meter.link_server import LinkServer
from lowtide.jobs.meter.meter import Meter
from lowtide.jobs.model.outcome import Happened, Outcome
from lowtide.jobs.model.request import OPTIONS, option_in_force
from lowtide.jobs.model.retries import retry_in_ms
from lowtide.jobs.model.secrets import Secrets
from lowtide.jobs.model.session import Session
from lowtide.jobs.model.tracing import HEADERS, RunSpan, Trace
from lowtide.jobs.policy.handlers import BaseHandler
from lowtide.jobs.running.claim import Claim
from lowtide.jobs.running.ending import NOTHING_HEARD, Heard, Spending, decide
from lowtide.jobs.running.reports import Reports
from lowtide.jobs.running.requests import Requests
from lowtide.jobs.running.sessions import SessionKeeper
from lowtide.jobs.running.watched import Watched
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.store import Script, Store

_NOTE_PLACE = Script("jobs/note_place")
_HEADER_IN = {str(OPTIONS[name].stored): name for name in HEADERS}
# The link answers each request in a thread of its own, and the first makes what they need.
_making = threading.RLock()


class Shared(NamedTuple):
    """What all the running jobs of one worker use."""

    store: Store
    enqueuer: Enqueuer
    meter: Meter
    host_name: str = ""  # where its sessions are kept


class RunningJob(Watched):
    """Its meter, reports and requests are made at first use, since a short job may need none."""

    # What it is to do, from `begin` on. A job made from text has that as its only argument.
    handler = BaseHandler.model_construct()
    args: list[Any]
    kwargs: dict[str, Any]
    session: Session | None = None  # an agent's, to go on in

    place: dict[str, str] | None = None  # its workspace and branch, once it has any
    before_spawn: Callable[[], None] | None = None
    span: RunSpan | None = None
    meter: JobMeter | None = None
    is_metered = False  # its calls pass the proxy
    is_capped = False  # it has a `max_cost`, or its batch a budget
    paid_at: Mapping[str, Paid] = {}  # its calls by provider, even once its bill is closed

    _is_aborted = _is_over = False
    _link_server: LinkServer | None = None  # once it may spend
    _link = ""
    _reports: Reports | None = None
    _requests: Requests | None = None
    _heard: Heard | None = None

    def __init__(self, claim: Claim, shared: Shared) -> None:
        super().__init__(claim.job.id)
        self.claim, self.shared = claim, shared

    def begin(self, handler: BaseHandler, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Raises ValueError if its record is damaged."""
        self.handler, self.args, self.kwargs = handler, args, kwargs
        self.timeout_s = self.option("timeout").total_seconds()
        self.idle_timeout_s = handler.idle_timeout_s
        if session := self.claim.job.session:
            self.session = Session.parse(session)

    def side_call(self, args: list[Any], timeout_s: float) -> "RunningJob":
        """A call on the job's behalf, which shares its log. It has no bill, and is not canceled."""
        side_call = RunningJob(self.claim, self.shared)
        side_call.handler, side_call.log, side_call.span = self.handler, self.log, self.span
        side_call.args, side_call.kwargs, side_call.timeout_s = args, {}, timeout_s
        return side_call

    def option(self, name: str) -> Any:
        return option_in_force(name, self.claim.job.fields, self.handler)

    @property
    def own_repo(self) -> str | None:
        repo: str | None = option_in_force("repo", self.claim.job.fields, None)
        return repo

    @property
    def trace(self) -> Trace:
        """The context for whatever the job does, as the headers of W3C Trace Context."""
        if self.span:
            return self.span.trace
        options = self.claim.job.fields
        if options.keys().isdisjoint(_HEADER_IN):
            return {}
        return {name: got for field, name in _HEADER_IN.items() if (got := options.get(field))}

    def stop(self) -> None:
        self.cancellation.request()

    def abort(self) -> None:
        """Stop it for its worker's sake."""
        self._is_aborted = True
        self.stop()

    # Money

    def allow_spending(self) -> None:
        """Let it have a bill. Raises OSError or RuntimeError if the worker cannot listen."""
        claim = self.claim
        providers = (claim.job.lane.provider, *self.handler.also_calls)
        self.is_metered = not claim.policy.metered.isdisjoint(providers)
        self.is_capped = claim.allowance is not None
        self._link_server = self.shared.meter.listen(with_proxy=self.is_metered)
        if self.is_metered or self.is_capped:
            self.open_meter()

    @property
    def link(self) -> str:
        """The address at which its processes ask the worker. Empty unless it may spend."""
        if self._link_server and not (self._link or self._is_over):
            self._link = self._link_server.admit(self.open_meter)
        return self._link

    def open_meter(self) -> JobMeter | None:
        """A thread that has outlived the job gets a closed one, whose token is good for nothing."""
        with _making:
            return self.meter or (self._make_meter() if self._link_server else None)

    def _make_meter(self) -> JobMeter:
        claim, lane = self.claim, self.claim.job.lane
        own = Payer(lane.provider, lane.account, lane.tenant, False, self.id, claim.execution_id)
        names = (name for name in dict.fromkeys(self.handler.also_calls) if name != lane.provider)
        others = (own._replace(provider=name, account=DEFAULT) for name in names)
        meter = self.shared.meter.open(
            self,
            [own, *others],
            claim.policy,
            in_peak=claim.job.in_peak,
            allowance=claim.allowance,
            cap=claim.cap,
        )
        if (left := claim.time_left) is not None:
            meter.leeway = Leeway.of(left, self.timeout_s, is_one_call=self.handler.is_model_call)
        # An agent retells its calls, and at prices of its own.
        meter.ignores_reports = self.handler.is_agent
        if meter.apis and not self.handler.is_agent:
            meter.journal = Journal(
                self.shared.store, meter.bill, self.log, has_paid=claim.job.has_paid
            )
            if self._may_park_for_batches:
                meter.gathering = Gathering(
                    meter, meter.journal, claim.policy, lambda: claim.time_left
                )
        if self._is_over:
            meter.close()
        else:
            self.meter, self.paid_at = meter, meter.bill.paid_at
        return meter

    @property
    def _may_park_for_batches(self) -> bool:
        has_time = self.claim.by_in_ms is not None and self.claim.job.may_batch
        return has_time and self.handler.is_function and self.option("idempotent")

    @property
    def is_under_cap(self) -> bool:
        """Of its own, or any budget."""
        policy, lane = self.claim.policy, self.claim.job.lane
        if self.is_capped or policy.provider(lane.provider).budget.smallest is not None:
            return True
        return self.claim.has_tenant_budget

    @property
    def is_past_cap(self) -> bool:
        """By its own reports, for which it is being stopped."""
        return bool(self.meter and self.meter.refusals.passed_cap)

    def open_reports(self, secrets: Secrets) -> Reports:
        self._reports, self._heard = Reports(self.log, secrets, self.open_meter()), None
        return self._reports

    def start_turn(self) -> None:
        """Its work goes on, after its outcome so far was looked at."""
        self._heard = None
        if self._reports:
            self._reports.start_turn()

    # Signs of life

    def _last_heard(self, heard_at: float) -> float:
        """The meter hears of it too."""
        return max(heard_at, meter.heard_at) if (meter := self.meter) else heard_at

    # What it tells Redis, and asks

    @property
    def requests(self) -> Requests:
        with _making:
            if not self._requests:
                store, enqueuer, *_ = self.shared
                self._requests = Requests(
                    store, enqueuer, self.claim, self.handler, self.cancellation, self.trace
                )
            return self._requests

    def describe(self) -> dict[str, Any]:
        job = self.claim.job
        return {"id": job.id, "tenant": job.lane.tenant, "attempt": job.attempt}

    def answer(self, name: str, arguments: dict[str, Any]) -> Any:
        if name == "spawn" and (before := self.before_spawn):
            before()
        return self.requests.answer(name, arguments)

    def note_place(self, place: dict[str, str]) -> bool:
        """Blocks, and says whether Redis has it."""
        self.place = place
        request = {"job": self.id, "execution": self.claim.execution_id, "place": json.dumps(place)}
        try:
            return bool(self.shared.store.run(_NOTE_PLACE, request))
        except LowtideError:
            return False

    def keep_sessions(self, *, asks_why_park: bool) -> SessionKeeper:
        return SessionKeeper(self.shared.store, self.claim, asks_why_park=asks_why_park)

    # Its end

    def hear(self) -> Heard:
        """Waits for its last calls. The answer then stands, so that later steps cannot disagree."""
        if self._heard is None:
            self._heard = self._gather() if self.meter or self._reports else NOTHING_HEARD
        return self._heard

    def outcome_so_far(self, happened: Happened) -> Outcome:
        """For a step that follows the work, and must know how that went."""
        return decide(
            happened,
            self.hear(),
            is_idempotent=self.option("idempotent"),
            next_step=self._requests.next_step if self._requests else None,
        )

    def end(self, happened: Happened, *, is_host_unfit: bool = False) -> Outcome:
        """Closes its bill, and decides its outcome."""
        heard, job = self.hear(), self.claim.job
        with _making:
            self._is_over = True
        if self._link_server and self._link:
            self._link_server.dismiss(self._link)
            self._link = ""
        may_retry = happened.state == "failed" and not self.claim.is_stock
        outcome = decide(
            happened,
            heard,
            is_idempotent=heard.has_spent and self.option("idempotent"),
            next_step=self._requests.next_step if self._requests else None,
            spending=self._close(self.meter) if self.meter else None,
            is_host_unfit=is_host_unfit,
            retry_in_ms=retry_in_ms(job.fields, self.handler, job.failures) if may_retry else None,
            is_aborted=self._is_aborted,
        )
        if outcome.unkept_json:
            self.log.note_returned(outcome.unkept_json)
        return outcome

    def _gather(self) -> Heard:
        heard = self._gather_spending()
        if not (self.meter and self.meter.journal):
            return heard
        # A job that was given an answer may have acted on it, whichever run paid for that.
        use = self.meter.journal.use
        return heard._replace(journal=use, has_spent=heard.has_spent or bool(use.last))

    def _gather_spending(self) -> Heard:
        has_paid, refusals = False, NOTHING_HEARD.refusals
        if meter := self.meter:
            meter.bill.wait_for_calls()
            has_paid, refusals = meter.bill.paid.calls > 0, meter.refusals
        if (reports := self._reports) and not reports.is_empty:
            return Heard(reports.usage, reports.follow_ups, reports.hold, reports.spent, refusals)
        if has_paid or refusals != NOTHING_HEARD.refusals:
            return Heard(has_spent=has_paid, refusals=refusals)
        return NOTHING_HEARD

    def _close(self, meter: JobMeter) -> Spending:
        # These two lead back to the job, which would leave each one to the garbage collector.
        self.meter = self._reports = None
        return Spending(meter.close(), meter.bill.payer.provider in meter.apis)
