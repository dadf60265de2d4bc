"""What becomes of a job whose execution is over. Nothing else decides that, and this is pure."""

from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from lowtide.admission.usage import NOT_REPORTED, NOTHING_USED, Usage
from lowtide.base.text import one_line
from lowtide.jobs.meter.bill import Statement
from lowtide.jobs.meter.call import Refused
from lowtide.jobs.meter.job_meter import Refusals
from lowtide.jobs.model import payload
from lowtide.jobs.model.outcome import Happened, Hold, JournalUse, Mishap, NextStep, Outcome, Turn

# A cap or a hold changes nothing about a job that a person stopped, or that may still be at work.
_OUT_OF_OUR_HANDS = ("canceled", "unknown", "tracking")
_ABORTED = "its worker was told to stop at once"


class Heard(NamedTuple):
    """What the job reported while it ran, and what its calls met."""

    usage: Usage = NOT_REPORTED
    follow_ups: Sequence[str] = ()
    hold: Hold | None = None
    has_spent: bool = False  # or has done something, at whatever cost
    refusals: Refusals = Refusals()
    journal: JournalUse = JournalUse()


class Spending(NamedTuple):
    """The closed bill."""

    statement: Statement
    is_metered: bool = False


NOTHING_HEARD = Heard()


def decide(
    happened: Happened,
    heard: Heard = NOTHING_HEARD,
    *,
    is_idempotent: bool = False,
    next_step: NextStep | None = None,
    spending: Spending | None = None,
    is_host_unfit: bool = False,
    retry_in_ms: int | None = None,
    is_aborted: bool = False,
) -> Outcome:
    """Each rule sees the outcome as the rules before it have left it.

    `is_host_unfit` says that this host lacks something that the job's handler needs.
    `retry_in_ms` is None if the job has had its retries.
    """
    outcome = _as_told(happened)
    if heard is not NOTHING_HEARD:
        _add_reports(outcome, heard)
        if not _stop_at_cap(outcome, heard, is_idempotent):
            _give_way_to_hold(outcome, heard, is_idempotent)
        _wait_for_flex(outcome, heard)
        _doubt_unpaid_success(outcome, heard)
        if heard.journal.is_batched:  # However it has ended, it did so without their answers.
            outcome = Outcome("tracking", usage=outcome.usage, details=outcome.details)
        _tell_journal(outcome, happened, heard.journal)
    if happened.entry:
        _tell_journal(outcome, happened, JournalUse(last=happened.entry))
    if turn := happened.turn:
        _park(outcome, turn, heard.refusals)
        _wait_for_children(outcome, turn)
    if next_step and outcome.state == "succeeded":
        outcome.next_step, outcome.run_anyway = next_step
    if happened.mishap and outcome.is_finished:
        _add_mishap(outcome, happened.mishap)
    if spending:
        _charge(outcome, spending)
    if outcome.next_step and outcome.usage == NOT_REPORTED:
        outcome.usage = NOTHING_USED  # The estimate is for the whole job, so its last run has it.
    if outcome.state == "failed":
        _name_problem(outcome, heard.refusals.problem)
        has_paid = spending and spending.statement.paid.calls
        if is_host_unfit and outcome.usage == NOTHING_USED and not has_paid:
            return Outcome("put_back", error=outcome.error, usage=NOTHING_USED)
        if not outcome.needs_person:
            outcome.retry_in_ms = retry_in_ms
    elif is_aborted and outcome.state == "canceled":  # Nobody asked for this job to be canceled.
        outcome.state, outcome.error = "failed", _ABORTED
    return outcome


def _as_told(it: Happened) -> Outcome:
    return Outcome(
        it.state,
        it.result_json,
        it.output,
        it.error,
        it.traceback,
        it.usage,
        it.needs_person,
        it.details.copy(),
        it.is_host_fault,
        it.is_uncallable,
        it.is_at_cap,
        it.branch,
        it.hold,
        it.remote,
        it.poll_in_ms,
        it.remark,
        it.session,
        it.has_worked,
        it.rq,
        is_parked=it.is_parked,
    )


def _add_reports(outcome: Outcome, heard: Heard) -> None:
    if heard.usage is not NOT_REPORTED:
        outcome.usage = heard.usage
    if heard.follow_ups:
        outcome.details["follow_ups"] = heard.follow_ups


def _stop_at_cap(outcome: Outcome, heard: Heard, is_idempotent: bool) -> bool:
    """Returns whether a cap had a part in how it ended."""
    refusals, cap = heard.refusals, heard.refusals.cap
    if refusals.passed_cap and outcome.state in ("canceled", "failed"):
        error = f"stopped at {refusals.passed_cap}, which what it reported has passed"
    elif not cap or outcome.state in _OUT_OF_OUR_HANDS:
        return False
    elif not heard.has_spent and cap.passes_with_time:
        _wait_for_money(outcome, cap)
        outcome.usage = NOTHING_USED
        return True
    elif is_idempotent and heard.journal.can_resume and cap.is_for_a_while:
        _wait_for_money(outcome, cap)
        outcome.is_parked, outcome.has_worked = True, heard.journal.bought > 0
        return True
    elif outcome.state == "succeeded" and not refusals.is_cut:
        error = f"it went on without a call that a cap refused, so check its result: {cap}"
    else:
        error = f"{'a reply was cut short' if refusals.is_cut else 'stopped'} at a cap: {cap}"
    if outcome.result_json != "null":
        outcome.unkept_json = outcome.result_json
    outcome.state, outcome.error = "failed", error
    outcome.is_at_cap = outcome.needs_person = True
    return True


def _wait_for_money(outcome: Outcome, cap: Refused) -> None:
    outcome.state, outcome.error, outcome.needs = "put_back", str(cap), cap.blocker.get("needed")
    outcome.output, outcome.traceback, outcome.result_json = "", "", None
    outcome.is_at_cap, outcome.needs_person = True, False


def _give_way_to_hold(outcome: Outcome, heard: Heard, is_idempotent: bool) -> None:
    """A job that was turned away goes back in line, unless that would repeat paid work."""
    hold, refusals = heard.hold, heard.refusals
    # The job may have taken the meter's own refusal for the provider's.
    if refusals.problem or (refusals.hold and outcome.state in ("failed", "succeeded")):
        hold = refusals.hold
    if not hold:
        if refusals.unknown and not heard.has_spent:
            outcome.has_worked = False  # so that it counts towards a streak of such refusals
        return
    outcome.hold = hold
    has_finished = heard.has_spent and outcome.state == "succeeded"
    if outcome.state in _OUT_OF_OUR_HANDS or (has_finished and not refusals.hold):
        return
    error = _in_words(hold, outcome.error)
    if not heard.has_spent:
        outcome.state, outcome.error, outcome.usage = "put_back", error, NOTHING_USED
    elif is_idempotent and heard.journal.can_resume:
        outcome.state, outcome.error, outcome.needs_person = "put_back", error, False
        # A run that got no further counts as turned away, which must not go on for ever.
        outcome.is_parked = outcome.has_worked = heard.journal.bought > 0
    elif has_finished:
        outcome.error = f"it went on without its last call, so check its result: {error}"
        outcome.state, outcome.needs_person = "failed", True
        outcome.unkept_json = outcome.result_json
    elif is_idempotent:
        outcome.state, outcome.error = "put_back", error
    elif hold.kind == "outage":  # which is what its `retries` are for
        outcome.error = error
    else:
        outcome.error = (
            f"stopped halfway, and not started again since it is not idempotent; {error}"
        )
        outcome.needs_person = True


def _wait_for_flex(outcome: Outcome, heard: Heard) -> None:
    if heard.refusals.lacks_flex and outcome.state == "failed" and not heard.has_spent:
        outcome.state, outcome.usage, outcome.needs_person = "put_back", NOTHING_USED, False
        outcome.error = "the flex tier has no capacity; near its `by` it takes the standard tier"


def _doubt_unpaid_success(outcome: Outcome, heard: Heard) -> None:
    """A job whose only calls were refused has caught the error, and has no model's answer."""
    problem, unknown = heard.refusals.problem, heard.refusals.unknown
    if outcome.state == "succeeded" and (problem or unknown) and not heard.has_spent:
        outcome.state = "failed"
        outcome.error = "it went on without that call" + (f": {unknown}" if unknown else "")
        outcome.unkept_json, outcome.needs_person = outcome.result_json, True


def _tell_journal(outcome: Outcome, happened: Happened, use: JournalUse) -> None:
    """A job that failed by itself may have done so over its last answer, and gets a new one."""
    has_failed = happened.state == outcome.state == "failed"
    is_interrupted = happened.is_interrupted or outcome.is_at_cap or outcome.hold
    doubted = {"doubted": use.last} if use.last and has_failed and not is_interrupted else {}
    if use.replayed or doubted:
        outcome.journal = {"replayed": use.replayed, "saved": round(use.saved), **doubted}


def _park(outcome: Outcome, turn: Turn, refusals: Refusals) -> None:
    """Some of an agent's endings are only a wait. With no work done, it is simply put back."""
    if outcome.state not in ("failed", "put_back") or refusals.passed_cap:
        return
    refusal, needs = refusals.latest, None
    if turn.stopped_for:
        reason = turn.stopped_for
    elif refusal and refusal.reason.code in turn.parks_for and refusal.is_for_a_while:
        reason, needs = str(refusal), refusal.blocker.get("needed")
    elif outcome.hold and "hold" in turn.parks_for:
        # An agent only retells the meter's refusal, and Codex calls any of them a spent quota.
        reason = str(refusal) if refusal and refusal.hold else _in_words(outcome.hold, turn.error)
    else:
        return
    outcome.state, outcome.error, outcome.needs = "put_back", one_line(reason, 400), needs
    outcome.needs_person, outcome.is_parked = False, turn.is_midway


def _wait_for_children(outcome: Outcome, turn: Turn) -> None:
    """Whatever the agent's verdict, it is resumed once they have ended, in whatever state."""
    if turn.has_new_children and outcome.state in ("succeeded", "failed") and not outcome.is_at_cap:
        outcome.state, outcome.error, outcome.needs_person = "succeeded", "", False
        outcome.next_step = payload.encode(payload.HANDLER, [], {}).decode()
        outcome.run_anyway = True


def _add_mishap(outcome: Outcome, mishap: Mishap) -> None:
    """It never runs again by itself, since its work is paid for."""
    outcome.error, outcome.state, outcome.traceback = mishap
    if outcome.result_json != "null":
        outcome.unkept_json = outcome.result_json
    outcome.result_json, outcome.needs_person = None, mishap.state == "failed"


def _charge(outcome: Outcome, spending: Spending) -> None:
    """Leaves as its usage only what is not charged yet."""
    (paid, unmetered, outcome.calls), is_metered = spending
    if unmetered is not None:
        outcome.usage = unmetered
    if (paid.calls or is_metered) and outcome.usage == NOT_REPORTED:
        # Its calls are charged already, so its estimates are not charged as well.
        tokens = 0 if is_metered or paid.tokens else None
        outcome.usage = Usage(None if paid.unpriced else Decimal(0), tokens)


def _name_problem(outcome: Outcome, problem: str) -> None:
    """A job's own error seldom says why the meter refused its call."""
    if problem and problem[:40] not in outcome.error:
        outcome.error = f"{problem} ({outcome.error})"


def _in_words(hold: Hold, error: str) -> str:
    return hold.kind.replace("_", " ") + (f": {error}" if error else "")
