"""An outcome in the form that settle.lua takes."""

import base64
import json
import re
import zlib
from itertools import compress
from operator import attrgetter
from typing import Any, Required, cast

from lowtide.admission.usage import NOT_REPORTED, NOTHING_USED
from lowtide.base.text import digest, one_line
from lowtide.jobs.meter.call import CallEnd, Totals, totals_of
from lowtide.jobs.model.outcome import Outcome, RqFields
from lowtide.jobs.model.retries import hold_ms
from lowtide.jobs.process.lifeline import Lost
from lowtide.jobs.query.log import Log, fold
from lowtide.jobs.running.claim import Claim
from lowtide.store import Call, Script, present

GIVEN_BACK = Outcome("put_back", usage=NOTHING_USED)

_SETTLE = Script("jobs/settle")
# Times and ids differ between two tellings of one error. A status code has three digits, and stays.
_PASSING = re.compile(r"\b(?!\d{3}\b)[\w-]*\d[\w-]*")
# These go into a settlement as they are, unless they are empty or false.
_PASSED_ON = (
    *("needs_person", "remote", "remark", "calls", "next_step", "run_anyway", "has_worked"),
    *("is_at_cap", "is_host_fault", "is_parked", "journal"),
)
_read_passed_on = attrgetter(*_PASSED_ON)
_PLACE = ("workspace", "repo", "branch", "base")


class Settlement(RqFields, Totals, total=False):
    """It is also what the spool keeps on disk, so its fields are a stored format."""

    job: Required[str]
    execution: Required[str]
    state: Required[str]
    payer: tuple[str, str, str]  # provider, account and tenant, should Redis forget the job
    paid: dict[str, dict[str, float]]  # its calls at each provider, should Redis forget those
    summary: str
    error: str
    exc_string: str
    needs_person: bool
    details: str
    place: str  # of a job on a repository, as are the next two
    branch: str
    has_changes: bool
    hold: dict[str, Any]
    remote: str
    poll_in_ms: int
    remark: str
    calls: list[CallEnd]
    is_at_cap: bool
    is_unimportable: bool  # an outcome's `is_uncallable`
    is_host_fault: bool
    needs: int
    session: dict[str, str]
    is_parked: bool
    journal: dict[str, Any]
    is_lost: bool  # its worker never told how it ended, and none of its processes is left
    next_step: str
    run_anyway: bool
    has_worked: bool
    early_error: str  # a digest, of an agent that failed before any work
    folded_log: dict[str, Any]


def settle_call(settlements: list[Settlement], *, with_costs: bool = False) -> Call:
    """Its reply has, for each, the job's new state; "absent"; or false if it came too late."""
    return _SETTLE, {"outcomes": settlements, "with_costs": with_costs}


def to_settlement(claim: Claim, outcome: Outcome, log: Log | None = None) -> Settlement:
    """A field without a value is left out, since Lua would take JSON's null for true."""
    settlement: Any = {"job": claim.job.id, "execution": claim.execution_id, "state": outcome.state}
    if outcome.output and (summary := one_line(outcome.output)):
        settlement["summary"] = summary
    if any(passed_on := _read_passed_on(outcome)):
        settlement.update(compress(zip(_PASSED_ON, passed_on, strict=True), passed_on))
    if outcome.error and (error := one_line(outcome.error, 400)):
        settlement["error"] = error
    if outcome.details:
        settlement["details"] = json.dumps(outcome.details)
    if outcome.session:
        settlement["session"] = outcome.session.as_fields()
    if outcome.branch:
        # A branch with nothing on it may be gone already.
        place = {name: outcome.details[name] for name in _PLACE if "branch" in outcome.details}
        settlement["place"] = json.dumps(place)
        settlement |= {"branch": outcome.branch, "has_changes": "diffstat" in outcome.details}
    if hold := outcome.hold:
        wanted = {"kind": hold.kind, "duration_ms": hold_ms(hold), "scope": hold.scope}
        settlement["hold"] = present(wanted) | {"reason": one_line(outcome.error)}
    if outcome.state != "succeeded":
        settlement |= present(_short_of_success(outcome))
    elif outcome.result_json not in (None, "null"):
        settlement["return_value"] = encode_result(result := str(outcome.result_json).encode())
        if log and log.is_long and (parts := fold(log.whole(), result)):
            settlement["folded_log"] = {"offset": claim.log_offset, "parts": parts}
    if outcome.unkept_json and outcome.unkept_json != "null":  # in case a person accepts it
        settlement["return_value"] = encode_result(outcome.unkept_json.encode())
    if outcome.usage is not NOT_REPORTED and outcome.usage != NOT_REPORTED:
        limits = claim.policy.provider(claim.job.lane.provider)
        settlement |= present(totals_of(outcome.usage, limits, in_peak=claim.job.in_peak))
        settlement["payer"] = claim.job.lane[:3]
    if outcome.rq:
        settlement |= present(outcome.rq)
    return cast(Settlement, settlement)


def _short_of_success(outcome: Outcome) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "retry_in_ms": outcome.retry_in_ms,
        "poll_in_ms": outcome.poll_in_ms,
        "needs": outcome.needs,
        "is_unimportable": outcome.is_uncallable or None,
    }
    if outcome.has_worked is False and outcome.state == "failed" and not outcome.is_at_cap:
        fields["early_error"] = digest(_PASSING.sub("", outcome.error))
    if report := outcome.traceback or outcome.error:
        fields["exc_string"] = encode_result(zlib.compress(report.encode(errors="replace")))
    return fields


def settlement_of_lost(lost: Lost) -> Settlement:
    """An agent that has worked goes on as if it had parked."""
    settlement = Settlement(job=lost.job, execution=lost.execution, state="put_back", is_lost=True)
    settlement["error"] = "its worker was lost, and none of its processes is left"
    if lost.session:
        settlement |= {"session": lost.session, "is_parked": True, "has_worked": True}
    return settlement


def encode_result(serialized: bytes) -> str:
    return base64.b64encode(serialized).decode()
