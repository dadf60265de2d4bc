"""Which row a charge falls on, and where a reservation holds its money."""

from decimal import Decimal

import pytest

from lowtide.admission.prices import cost_of
from lowtide.admission.usage import Usage
from lowtide.jobs.control import control
from lowtide.jobs.meter.call import totals_of
from lowtide.jobs.policy.applied import read_applied
from lowtide.jobs.upkeep.repair import Checked, check_books
from lowtide.store import keys
from tests.jobs.meter.conftest import held
from tests.support.calls import admit, end, report_so_far

SETTINGS = """
lease = "2s"
[providers.p]
budget.daily = 10
models.big.price = { input = 3, output = 3 }
models.small.price = { input = 1, output = 1 }
[providers.q]
budget.daily = 1
[handlers.h]
kind = "command"
argv = ["true"]
provider = "p"
cost = 0.5
"""


@pytest.fixture
def claim(fleet):
    fleet.apply(SETTINGS)
    fleet.add(target="h")
    return fleet.claim()[0]


def in_units(store, key, prefix):
    found = ((name.decode(), int(n) / 1e6) for name, n in store.redis.hgetall(key).items())
    return {name.removeprefix(prefix): n for name, n in found if name.startswith(prefix)}


def costs(store):
    return in_units(store, keys.CHARGES + "2027-01-04", "cost ")


def reserved(store):
    return in_units(store, keys.RESERVED, "provider:")


def totals(store, **millions):
    shares = tuple(Usage(input_tokens=n * 10**6, model=name) for name, n in millions.items())
    usage = Usage(input_tokens=sum(millions.values()) * 10**6, shares=shares)
    return totals_of(usage, read_applied(store).policy.provider("p"), in_peak=False)


def test_a_call_is_charged_to_its_own_payer_handler_and_tier(fleet, store, claim):
    admit(store, "a", 0.5, claim, provider="q", account="eu", handler="other", tier="flex")
    admit(store, "b", 0.5, claim, model="asked for")
    end(store, "a", 0.25)
    end(store, "b", 0.5, model="the one that answered")
    fleet.settle(claim, cost=0)
    assert costs(store) == {
        "q eu default other flex ": 0.25,
        "p default default h standard the one that answered": 0.5,
    }
    assert fleet.job(claim.job_id).cost == Decimal("0.75")

    control.correct(store, claim.job_id, cost=Decimal("0.1"))
    assert costs(store) == {"q eu default other flex ": 0.1}
    assert in_units(store, keys.SPENT + "2027-01", "") == {"provider:q": 0.1, "tenant:default": 0.1}


def test_a_reservation_holds_money_at_each_provider(fleet, store, claim):
    # The estimate is held at p, so it leaves no more room at q.
    assert admit(store, "a", 1.25, claim, provider="q")["blockers"][0]["scope"] == "provider:q"
    admit(store, "b", 0.125, claim, provider="q")
    assert reserved(store) == {"p": 0.375, "q": 0.125}
    admit(store, "c", 2, claim)
    assert reserved(store) == {"p": 2, "q": 0.125}
    assert check_books(store) == Checked([], [], [])
    fleet.pass_time(4)
    assert held(store) == []


def test_a_lasting_call_keeps_its_reservation_when_the_worker_is_lost(fleet, store, claim):
    admit(store, "a", 2, claim, is_lasting=True)
    fleet.pass_time(4)
    assert (fleet.job(claim.job_id).state, reserved(store)) == ("tracking", {"p": 2})
    assert (costs(store), check_books(store)) == ({}, Checked([], [], []))
    end(store, "a", 1.5)
    assert (fleet.job(claim.job_id).cost, reserved(store)) == (Decimal("1.5"), {})


@pytest.mark.parametrize("is_late", [False, True])
def test_an_execution_is_charged_a_row_for_each_model(fleet, store, claim, is_late):
    report_so_far(store, claim, {"cost": 1e6, "tokens": 10**6, "model": "small"})
    if is_late:
        fleet.pass_time(4)
    fleet.settle(claim, extra=totals(store, big=1, small=2))
    assert costs(store) == {
        "p default default h standard big": 3,
        "p default default h standard small": 2,
    }


def test_a_tier_without_a_price_is_not_charged_the_standard_one(store, claim):
    limits = read_applied(store).policy.provider("p")
    for tier, cost in [("standard", 3), ("flex", None)]:
        usage = Usage(input_tokens=10**6, model="big", tier=tier)
        assert cost_of(usage, limits, in_peak=False) == cost


def test_a_correction_outranks_the_late_word_on_a_call_of_an_earlier_run(fleet, store, claim):
    admit(store, "a", 2, claim)
    fleet.pass_time(4)
    control.retry(store, claim.job_id)
    fleet.settle(*fleet.claim(), cost=1)
    control.correct(store, claim.job_id, cost=Decimal(3))
    end(store, "a", 0.25)
    assert fleet.job(claim.job_id).cost == sum(costs(store).values()) == 3


def test_what_was_spent_is_kept_for_400_days(fleet, store, claim):
    fleet.settle(claim)
    for key in (keys.CHARGES + "2027-01-04", keys.SPENT + "2027-01-04", keys.SPENT + "2027-01"):
        assert round(store.redis.ttl(key) / 86400) == 400
