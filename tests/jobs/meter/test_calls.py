"""The scripts behind calls and permits, under the test's clock."""

import asyncio
import math
import queue
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from lowtide import CapReached, RateLimited, UsageError, current_job, report
from lowtide.admission.pause import pause
from lowtide.admission.scope import Scope
from lowtide.admission.usage import Usage
from lowtide.jobs.in_job.permit import Permit
from lowtide.jobs.meter.admitter import Admitter
from lowtide.jobs.meter.call import PaidCall, Payer, Quote, Terms
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.service import Service
from lowtide.store import keys
from tests.jobs.meter.conftest import held, spent
from tests.support.calls import admit, end

BUDGET = "[providers.p]\nbudget = { daily = 1 }\ndefault_cost = 0.3\n"


@pytest.fixture
def permit(store):
    calls = Service(store, FleetPolicy()).calls

    def permit(cost=None, tokens=None, provider="p", timeout=20):
        return Permit(
            calls.permits(provider, None, "acme", allow_peak=False), cost, tokens, None, timeout
        )

    return permit


def reserved(store):
    return int(store.redis.hget(keys.RESERVED, "provider:p") or 0) / 1e6


def start_job(fleet, **options):
    fleet.add(**options)
    (claim,) = fleet.claim()
    return claim


def test_the_launch_estimate_is_the_first_part_of_what_calls_reserve(fleet, store):
    fleet.apply(BUDGET)
    claim = start_job(fleet)
    admit(store, "a", 0.2, claim)
    assert reserved(store) == 0.3
    assert "grant" in admit(store, "b", 0.8, claim)
    assert reserved(store) == 1
    end(store, "a", 0.1)
    end(store, "b", 0.1)
    assert (reserved(store), spent(store)) == (0.1, Decimal("0.2"))
    fleet.settle(claim, cost=0)
    assert (fleet.job(claim.job_id).receipt.cost, fleet.leaks()) == (Decimal("0.2"), [])


def test_a_call_waits_for_calls_in_flight_but_not_for_other_jobs_estimates(fleet, store):
    fleet.apply(BUDGET)
    mine, other = start_job(fleet), start_job(fleet)
    assert admit(store, "a", 0.8, mine)["blockers"][0]["is_final"]
    admit(store, "b", 0.6, other)
    assert "is_final" not in admit(store, "c", 0.5, mine)["blockers"][0]
    assert "waits for the calls in flight" in fleet.why(mine.job_id)["budget"].detail
    end(store, "b", 0.3)
    assert "grant" in admit(store, "c", 0.5, mine)
    assert fleet.why(mine.job_id) == {}


def test_both_scripts_are_safe_to_send_twice_and_fenced_by_the_execution(fleet, store):
    fleet.apply(BUDGET)
    claim = start_job(fleet)
    assert admit(store, "a", 0.9, claim) == admit(store, "a", 0.9, claim)
    assert reserved(store) == 0.9
    end(store, "a", 0.4)
    end(store, "a", 0.4)
    fleet.settle(claim, cost=0, extra={"calls": [{"id": "a", "cost": 400_000, "calls": 1}]})
    assert spent(store) == Decimal("0.4")
    assert admit(store, "b", 0.1, claim) == {"is_over": True}


@pytest.mark.parametrize("is_of_job", [True, False])
def test_a_lost_call_is_charged_its_guess_until_its_true_cost_comes(fleet, store, is_of_job):
    fleet.apply(BUDGET + 'api = "openai"')
    claim = start_job(fleet) if is_of_job else None
    admit(store, "a", 0.2, claim)
    fleet.pass_time(20)
    assert (spent(store), held(store)) == (Decimal("0.1"), [])
    if claim:
        assert fleet.job(claim.job_id).receipt.cost_basis == "estimate"

    for _ in range(2):
        end(store, "a", 0.15)
    assert spent(store) == Decimal("0.15")
    if claim:
        receipt = fleet.job(claim.job_id).receipt
        assert (receipt.cost, receipt.cost_basis, receipt.calls) == (Decimal("0.15"), "metered", 1)


def test_a_running_jobs_calls_pass_a_pause(fleet, store):
    fleet.apply(BUDGET)
    claim = start_job(fleet)
    pause(store, Scope.of(), by="ann")
    assert "grant" in admit(store, "a", 0.1, claim)
    assert admit(store, "b", 0.1)["blockers"][0]["code"] == "paused"
    store.redis.delete(keys.POLICY)
    assert admit(store, "c", 0.1, claim)["blockers"][0]["code"] == "no_policy"


@pytest.mark.parametrize("known_before", [None, "[providers.q]"], ids=["none", "an older one"])
def test_a_jobs_call_waits_out_an_unreadable_policy_whichever_its_worker_knew(
    fleet, store, known_before
):
    admitter = Admitter(store)
    if known_before:
        fleet.apply(known_before)
        admitter._refresh()
    fleet.apply(BUDGET)
    claim = start_job(fleet, max_cost=1)
    store.redis.delete(keys.POLICY)

    heard = queue.SimpleQueue()
    payer = Payer("p", job=claim.job_id, execution=claim.execution_id)
    call = PaidCall(payer, lambda _: Quote(Terms(fixed=200_000), 0), on_wait=heard.put)
    call.granted.add_done_callback(heard.put)
    admitter.ask(call)
    first = heard.get(timeout=20)
    assert first is not call.granted, first.exception()
    assert first.code == "no_policy"

    fleet.apply(BUDGET)
    assert call.granted.result(timeout=20).bound == 200_000


def test_a_permit_is_charged_its_report_or_else_its_estimate(fleet, store, permit):
    fleet.apply(BUDGET + "price = { input = 1, output = 2 }")
    with permit(0.5) as held_one:
        assert reserved(store) == 0.5
        held_one.report(cost=0.1)
    with permit(tokens=10_000):
        report(input_tokens=1000, cost=math.nan)
    with pytest.raises(ZeroDivisionError), permit():
        1 / 0  # noqa: B018
    assert (spent(store, "tenant:acme"), held(store)) == (Decimal("0.401"), [])
    with pytest.raises(CapReached, match="daily budget of provider p"), permit(0.6):
        pass


def test_a_permit_that_its_provider_turns_away_is_free_and_holds_the_fleet(fleet, store, permit):
    fleet.apply(BUDGET)
    with pytest.raises(RateLimited), permit(0.5):
        raise RateLimited(retry_after=600)
    with pytest.raises(TimeoutError, match="on hold"):
        while True:  # until Redis has answered within the permit's patience
            try:
                permit(0.1, timeout=0.1).__enter__()
            except TimeoutError as error:
                if "not answered" not in str(error):
                    raise
    assert spent(store) == 0


def test_async_permits_wait_their_turn_without_blocking_the_loop(fleet, store, permit):
    fleet.apply(BUDGET)
    inside = most = 0

    async def call():
        nonlocal inside, most
        async with permit(0.4) as held_one:
            most = max(most, inside := inside + 1)
            await asyncio.sleep(0.01)
            held_one.report(cost=0.01)
            inside -= 1

    async def main():
        await asyncio.gather(*(call() for _ in range(10)))

    asyncio.run(main())
    assert (most, spent(store), held(store)) == (2, Decimal("0.1"), [])


@pytest.mark.parametrize("wanted", [{"cost": "NaN"}, {"tokens": "many"}, {"model": "a\nb"}])
def test_a_request_that_makes_no_sense_holds_up_no_other(fleet, store, wanted):
    fleet.apply(BUDGET)
    ask = Service(store, FleetPolicy()).calls.permits("p", None, None, allow_peak=False)
    odd, plain = ask(wanted), ask({"cost": "0.1"})
    assert isinstance(odd.granted.exception(20), UsageError)
    assert plain.granted.exception(20) is None
    plain.end({}).result(20)


def test_mistakes_with_permits_are_named(fleet, permit):
    fleet.apply("[providers.paid]\nbudget = { daily = 1 }")
    with pytest.raises(UsageError, match="Did you mean 'paid'"), permit(provider="payd"):
        pass
    with pytest.raises(UsageError, match="Give the permit a cost"), permit(provider="paid"):
        pass
    with pytest.raises(UsageError, match="only inside a job"):
        current_job()


def test_a_presets_ratio_is_charged_and_waiting_out_its_peak_counts_as_saved(fleet, store, clock):
    fleet.apply('[providers.p]\npeak = { preset = "deepseek" }\nprice = { input = 1, output = 1 }')
    clock.set(datetime(2027, 1, 5, 2, tzinfo=UTC))
    million = Usage(input_tokens=10**6)
    fleet.settle(start_job(fleet, allow_peak=True), usage=million)
    assert spent(store) == 2

    clock.advance(hours=-2)  # It is added before the peak, and is still waiting when that begins.
    fleet.add()
    clock.advance(hours=4)
    fleet.add()
    for claim in fleet.claim():
        fleet.settle(claim, usage=million)
    day = store.redis.hgetall(keys.CHARGES + "2027-01-05")
    row = b" p default default  standard "
    assert (day[b"cost" + row], day[b"saved" + row]) == (b"4000000", b"1000000")


def test_a_remote_job_is_charged_as_it_reports_and_canceled_past_its_max_cost(fleet, store):
    fleet.apply(BUDGET + '[handlers.r]\nkind = "remote"\nremote = "a.B"\nprovider = "p"')
    claim = start_job(fleet, target="r", max_cost=0.5)
    for total, is_stopping in [("0.4", False), ("0.6", True)]:
        fleet.settle(claim, "tracking", cost=total, remote="{}")
        (claim,) = fleet.claim()
        assert (spent(store), claim.job.is_stopping) == (Decimal(total), is_stopping)
    fleet.settle(claim, "canceled", cost="0.6")
    assert (fleet.job(claim.job_id).receipt.cost, held(store)) == (Decimal("0.6"), [])
