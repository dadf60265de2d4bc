from datetime import UTC, datetime
from decimal import Decimal

import pytest

from lowtide.admission.usage import Usage
from lowtide.base.errors import UsageError
from lowtide.jobs.control import control
from lowtide.jobs.query.status import read_status
from tests.support.fleet import titles


def books(fleet, period=0):
    spending = fleet.provider().spending[period]
    return f"{spending.spent} + {spending.reserved}"


def test_the_arithmetic_is_exact(fleet):
    fleet.apply("[providers.p]\nbudget.daily = 0.3\ndefault_cost = 0.1")
    jobs = fleet.add_many(4)
    assert len(fleet.drain()) == 3
    assert books(fleet) == "0.3 + 0"
    assert fleet.why(jobs[3])["budget"].until == datetime(2027, 1, 5, tzinfo=UTC)
    assert fleet.provider().backlog == {"budget": 1}


def test_the_estimate_is_reserved_and_the_actual_cost_settled(fleet):
    fleet.apply("[providers.p]\nbudget.daily = 10")
    jobs = fleet.add_many(3, cost=4)
    first, _ = fleet.claim()
    assert books(fleet) == "0 + 8"
    assert fleet.why(jobs[2])["budget"].until is None
    fleet.settle(first, cost="1.25")
    assert len(fleet.claim()) == 1
    assert books(fleet) == "1.25 + 8"
    assert fleet.job(jobs[0]).receipt.cost == Decimal("1.25")


def test_the_estimate_is_the_jobs_or_else_the_handlers_or_else_the_providers(fleet):
    fleet.apply(
        '[providers.p]\ndefault_cost = 1\n[handlers.h]\nkind = "command"\nargv = ["x"]\ncost = 20'
    )
    fleet.add(target="h", cost=300)
    fleet.add(target="h")
    fleet.add()
    fleet.claim()
    assert books(fleet) == "0 + 321"


@pytest.mark.parametrize(
    ("usage", "hour", "cost"),
    [
        (Usage(input_tokens=10**6, cached_tokens=10**6, output_tokens=10**5), 12, "0.213"),
        (Usage(input_tokens=10**6, cached_tokens=10**6, output_tokens=10**5), 15, "0.426"),
        (Usage(tokens=10**6), 12, "0.6"),
        (Usage(cached_tokens=1), 12, "0.000001"),
        (Usage(cost=Decimal(2), tokens=10**6), 15, "2"),
        (Usage(), 15, "7"),
    ],
)
def test_cost_is_as_reported_else_from_the_price_else_the_estimate(fleet, clock, usage, hour, cost):
    fleet.apply(
        "[providers.p]\nprice = {input = 0.15, cached = 0.003, output = 0.60, peak_ratio = 2}\n"
        'peak.windows = ["14:00-18:00"]'
    )
    clock.set(datetime(2027, 1, 4, hour, tzinfo=UTC))
    job = fleet.add(cost=7, allow_peak=True)
    fleet.settle(fleet.claim()[0], usage=usage)
    assert fleet.job(job).receipt.cost == Decimal(cost)


@pytest.mark.parametrize(
    ("zone", "period", "spent_at", "opens_at"),
    [
        ("Asia/Shanghai", "daily", "2027-01-04T12:00Z", "2027-01-04T16:00Z"),
        ("Europe/Berlin", "daily", "2027-03-28T00:00Z", "2027-03-28T22:00Z"),
        ("America/Santiago", "daily", "2027-04-03T12:00Z", "2027-04-04T04:00Z"),
        ("America/Santiago", "daily", "2027-09-04T12:00Z", "2027-09-05T04:00Z"),
        ("America/New_York", "monthly", "2027-12-02T12:00Z", "2028-01-01T05:00Z"),
        ("UTC", "monthly", "2028-02-01T00:00Z", "2028-03-01T00:00Z"),
    ],
)
def test_a_budget_opens_again_at_local_midnight(fleet, clock, zone, period, spent_at, opens_at):
    clock.set(datetime.fromisoformat(spent_at))
    fleet.apply(f'timezone = "{zone}"\n[providers.p]\nbudget.{period} = 1')
    _, second = fleet.add_many(2, cost=1)
    fleet.drain()
    assert fleet.why(second)["budget"].until == datetime.fromisoformat(opens_at)

    clock.set(datetime.fromisoformat(opens_at))
    clock.advance(seconds=-1)
    fleet.sweeper.catch_up()
    assert fleet.claim() == []
    fleet.pass_time(1)
    assert len(fleet.claim()) == 1


def test_a_tenants_budget_spans_providers_and_holds_no_other_tenant(fleet, store):
    fleet.apply('[providers.p]\n[providers.q]\n[tenants."*"]\nbudget.monthly = 5')
    fleet.add("a", tenant="a", cost=3)
    fleet.add("a again", tenant="a", provider="q", cost=3)
    fleet.add("b", tenant="b", cost=3)
    assert fleet.drain() == ["a", "b"]
    assert [(str(s.scope), s.spent) for s in read_status(store).tenant_spending] == [
        ("tenant:a", 3),
        ("tenant:b", 3),
    ]


def test_a_head_that_does_not_fit_hides_no_other_lane_and_its_cancel_frees_its_own(fleet, store):
    fleet.apply("[providers.p]\nbudget.daily = 10")
    fleet.add(cost=6)
    fleet.drain()
    big = fleet.add(cost=6)
    fleet.add("behind", cost=1)
    fleet.add("beside", cost=1, priority=-1)
    assert titles(fleet.claim()) == ["beside"]
    control.cancel(store, big)
    assert titles(fleet.claim()) == ["behind"]


@pytest.mark.parametrize("settings", ["budget.daily = 1", "[tenants.default]\nbudget.monthly = 1"])
@pytest.mark.parametrize(
    ("cost", "message"), [(None, "needs an estimate"), (1.01, "can never fit")]
)
def test_under_a_budget_a_job_needs_an_estimate_that_can_fit(fleet, settings, cost, message):
    fleet.apply(f"[providers.p]\n{settings}")
    with pytest.raises(UsageError, match=message):
        fleet.add(cost=cost)
    assert fleet.leaks() == []


def test_a_job_from_before_the_budget_does_not_run_for_free(fleet):
    fleet.apply()
    job = fleet.add()
    fleet.apply("[providers.p]\nbudget.daily = 1")
    assert fleet.claim() == []
    assert "default_cost" in fleet.why(job)["budget"].detail


def test_an_unknown_job_keeps_its_charge_until_a_late_outcome_corrects_it_once(fleet, store):
    fleet.apply()
    job = fleet.add(cost=4)
    (lost,) = fleet.claim()
    fleet.pass_time(16)
    assert books(fleet) == "4 + 0"
    control.resolve(store, job, "failed")
    assert books(fleet) == "4 + 0"

    assert fleet.settle(lost, cost=1) is fleet.settle(lost, cost=1) is False
    assert books(fleet) == books(fleet, period=1) == "1 + 0"
    assert fleet.job(job).state == "failed"
