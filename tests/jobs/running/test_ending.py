"""Each row is what happened, what else is known, and the part of the outcome that must follow."""

from copy import deepcopy
from decimal import Decimal

import pytest

from lowtide.admission.usage import NOT_REPORTED, NOTHING_USED, Usage
from lowtide.jobs.meter.bill import Paid, Statement
from lowtide.jobs.meter.call import Refused
from lowtide.jobs.meter.job_meter import Refusals
from lowtide.jobs.model.outcome import Happened, Hold, Mishap, NextStep, Turn, not_started
from lowtide.jobs.running.ending import Heard, Spending, decide

DONE, FAILED = Happened("succeeded", '"paid"'), Happened("failed", error="oops")
CANCELED, TRACKING = Happened("canceled"), Happened("tracking", remote="{}")
USED, HOLD, THEN = Usage(Decimal(2)), Hold("rate_limited"), NextStep("merge", False)
WENT_ON = "it went on without that call"


def budget(needed):
    found = {"code": "budget", "scope": "provider:p", "period": "daily", "cause": "call"}
    return Refused(found | {"limit": 100, "spent": 90, "reserved": 0, "needed": needed}, 0)


FOR_TODAY, FOR_EVER = budget(20), budget(200)
HELD = Refused({"code": "hold", "scope": "provider:p", "cause": "rate_limited"}, 0)


def heard(usage=NOT_REPORTED, hold=None, **refusals):
    return Heard(usage, (), hold, usage != NOT_REPORTED, Refusals(**refusals))


def agent(state="failed", error="", mishap=None, **turn):
    return Happened(state, error=error, needs_person=True, turn=Turn(**turn), mishap=mishap)


def with_mishap(**mishap):
    return Happened("succeeded", '"paid"', mishap=Mishap("no check", **mishap))


def metered(paid=Paid(), *, unmetered=None):  # noqa: B008
    return Spending(Statement(paid, unmetered), True)


def row(name, happened, *, then, **known):
    return pytest.param(happened, known, then, id=name)


TABLE = [
    row("a success", DONE, retry_in_ms=5, then={"state": "succeeded", "retry_in_ms": None}),
    row("a failure is retried", FAILED, retry_in_ms=5, then={"state": "failed", "retry_in_ms": 5}),
    row(
        "reports are added",
        DONE,
        heard=Heard(USED, ["Call Ann"]),
        then={"usage": USED, "details": {"follow_ups": ["Call Ann"]}},
    ),
    row(
        "a job that caught an outage and spent nothing waits",
        DONE,
        heard=Heard(refusals=Refusals(hold=Hold("outage", 0))),
        then={"state": "put_back"},
    ),
    row(
        "one that had spent needs a person",
        DONE,
        heard=Heard(has_spent=True, refusals=Refusals(hold=Hold("outage", 0))),
        then={"state": "failed", "needs_person": True, "unkept_json": DONE.result_json},
    ),
    row(
        "one that fails halfway in an outage has its retries",
        FAILED,
        heard=Heard(has_spent=True, refusals=Refusals(hold=Hold("outage", 0))),
        retry_in_ms=5,
        then={"state": "failed", "retry_in_ms": 5},
    ),
    # Caps
    row(
        "reports past a cap are no cancel, and are not retried",
        CANCELED,
        heard=heard(USED, passed_cap="its max_cost"),
        retry_in_ms=5,
        then={"state": "failed", "is_at_cap": True, "needs_person": True, "retry_in_ms": None},
    ),
    row(
        "work that was whole at the cap stands",
        DONE,
        heard=heard(USED, passed_cap="its max_cost"),
        then={"state": "succeeded", "is_at_cap": False},
    ),
    row(
        "a job that spent nothing waits for its budget",
        FAILED,
        heard=heard(cap=FOR_TODAY),
        then={"state": "put_back", "usage": NOTHING_USED, "needs": 20, "is_at_cap": True},
    ),
    row(
        "but not for one that will never do",
        FAILED,
        heard=heard(cap=FOR_EVER),
        then={"state": "failed", "needs_person": True},
    ),
    row(
        "a job that caught the refusal and spent nothing waits too",
        DONE,
        heard=heard(cap=FOR_TODAY),
        then={"state": "put_back", "result_json": None, "needs": 20},
    ),
    row(
        "one that has paid for a part needs a person, who gets its result",
        DONE,
        heard=heard(USED, cap=FOR_TODAY),
        retry_in_ms=5,
        then={"state": "failed", "needs_person": True, "unkept_json": '"paid"'},
    ),
    row(
        "so does one whose only call the meter would not pass",
        DONE,
        heard=heard(problem="no price"),
        then={"needs_person": True, "error": f"no price ({WENT_ON})"},
    ),
    row(
        "and one whose only call its provider refused, which counts towards a streak",
        DONE,
        heard=heard(unknown="HTTP 403"),
        then={"state": "failed", "has_worked": False, "error": f"{WENT_ON}: HTTP 403"},
    ),
    row(
        "a job that has an answer may do without one more",
        DONE,
        heard=heard(USED, unknown="HTTP 403"),
        then={"state": "succeeded"},
    ),
    row(
        "a cut reply is no result, and no next step follows",
        DONE,
        heard=heard(USED, cap=FOR_TODAY, is_cut=True),
        next_step=THEN,
        then={"state": "failed", "unkept_json": '"paid"', "next_step": None},
    ),
    row(
        "a cap comes before a hold",
        FAILED,
        heard=heard(USED, HOLD, cap=FOR_TODAY),
        is_idempotent=True,
        then={"state": "failed", "hold": None},
    ),
    row("a cancel stands", CANCELED, heard=heard(cap=FOR_TODAY), then={"state": "canceled"}),
    row("so does tracking", TRACKING, heard=heard(cap=FOR_TODAY), then={"state": "tracking"}),
    # Holds
    row(
        "turned away for nothing",
        FAILED,
        heard=heard(hold=HOLD),
        then={"state": "put_back", "hold": HOLD, "error": "rate limited: oops"},
    ),
    row(
        "turned away halfway",
        FAILED,
        heard=heard(USED, HOLD),
        retry_in_ms=5,
        then={"state": "failed", "needs_person": True, "retry_in_ms": None},
    ),
    row(
        "turned away halfway, but idempotent",
        FAILED,
        heard=heard(USED, HOLD),
        is_idempotent=True,
        then={"state": "put_back", "usage": USED},
    ),
    row(
        "a tracked job is not lost to a hold",
        TRACKING,
        heard=heard(hold=HOLD),
        then={"state": "tracking", "hold": HOLD},
    ),
    row(
        "the meter's own refusal holds no provider",
        FAILED,
        heard=heard(hold=HOLD, problem="no price"),
        then={"state": "failed", "hold": None, "error": "no price (oops)"},
    ),
    # Agents
    row(
        "an agent parks at a budget",
        agent(parks_for=["budget"], is_midway=True),
        heard=heard(USED, cap=FOR_TODAY, latest=FOR_TODAY),
        then={"state": "put_back", "is_parked": True, "needs": 20, "needs_person": False},
    ),
    row(
        "but never past its max_cost",
        agent(stopped_for="a peak", is_midway=True),
        heard=heard(USED, passed_cap="its max_cost"),
        then={"state": "failed", "is_parked": False},
    ),
    row(
        "with no work done it is simply put back",
        agent(stopped_for="a peak"),
        then={"state": "put_back", "is_parked": False, "error": "a peak"},
    ),
    row(
        "it parks for the hold that it met, whatever it calls that",
        agent(parks_for=["hold"], error="Quota exceeded."),
        heard=Heard(refusals=Refusals(HELD, HELD.hold)),
        then={"state": "put_back", "error": "provider p is on hold: rate limited"},
    ),
    row(
        "it waits for its children, whatever its verdict",
        agent(has_new_children=True),
        then={"state": "succeeded", "goes_on": True, "run_anyway": True, "needs_person": False},
    ),
    # Later steps
    row("a success goes on", DONE, next_step=THEN, then={"next_step": "merge", "goes_on": True}),
    row("a failure does not", FAILED, next_step=THEN, then={"next_step": None}),
    row(
        "a mishap is never paid for again",
        with_mishap(),
        retry_in_ms=5,
        then={"state": "failed", "error": "no check", "result_json": None, "retry_in_ms": None},
    ),
    row(
        "a check may be canceled",
        with_mishap(state="canceled"),
        then={"state": "canceled", "needs_person": False},
    ),
    # Money
    row("calls are charged once", DONE, spending=metered(Paid(1)), then={"usage": NOTHING_USED}),
    row(
        "a call with no price leaves the estimate",
        DONE,
        spending=metered(Paid(2, unpriced=1)),
        then={"usage": Usage(None, 0)},
    ),
    row(
        "reports do not count a metered call again",
        DONE,
        heard=heard(USED),
        spending=metered(Paid(1), unmetered=NOT_REPORTED),
        then={"usage": NOTHING_USED},
    ),
    row(
        "a metered job without a call costs nothing",
        DONE,
        spending=metered(),
        then={"usage": NOTHING_USED},
    ),
    row("a parent is not charged for each run", DONE, next_step=THEN, then={"usage": NOTHING_USED}),
    row("but for what it reports", DONE, heard=heard(USED), next_step=THEN, then={"usage": USED}),
    # The worker
    row(
        "an unfit host burns no attempt",
        not_started("no program"),
        is_host_unfit=True,
        retry_in_ms=5,
        then={"state": "put_back", "error": "no program", "retry_in_ms": None},
    ),
    row(
        "unless the job has paid",
        FAILED,
        spending=metered(Paid(1)),
        is_host_unfit=True,
        then={"state": "failed"},
    ),
    row("an abort is no cancel", CANCELED, is_aborted=True, then={"state": "failed"}),
    row("and spoils no success", DONE, is_aborted=True, then={"state": "succeeded"}),
]


@pytest.mark.parametrize(("happened", "known", "then"), TABLE)
def test_the_outcome(happened, known, then):
    before = deepcopy(happened)
    outcome = decide(happened, **known)
    assert {name: getattr(outcome, name) for name in then} == then
    assert (happened, outcome) == (before, decide(happened, **known))
