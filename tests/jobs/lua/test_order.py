"""Priority, turns, delays, deadlines and locks."""

from datetime import timedelta

import pytest

from lowtide.admission.pause import pause
from lowtide.admission.scope import Scope
from lowtide.jobs.control import control
from lowtide.jobs.control.resume import resume
from lowtide.jobs.query.events import Ended, read_events
from tests.support.fleet import titles


def test_higher_priority_goes_first_across_providers_and_then_the_older(fleet):
    fleet.apply("[providers.p]\n[providers.q]")
    fleet.add("low", priority=-1)
    fleet.add("first")
    fleet.add("second", provider="q")
    fleet.add("third", account="other")
    fleet.add("fourth")
    fleet.add("high", provider="q", priority=1000)
    assert fleet.drain() == ["high", "first", "second", "third", "fourth", "low"]


def test_tenants_take_turns_however_many_lanes_they_have(fleet):
    fleet.apply()
    for account in "xyz":
        fleet.add_many(2, title="a", tenant="a", account=account)
    fleet.add_many(3, title="b", tenant="b")
    fleet.add("c", tenant="c")
    assert "".join(fleet.drain()) == "abcababaaa"


def test_a_claim_does_no_more_work_behind_many_paused_tenants(fleet, store):
    fleet.apply('[providers.p]\n[tenants."*"]\nconcurrency = 1')

    def commands_to_start_one(paused):
        store.redis.mset({f"lowtide:pause:tenant:t{n}": "" for n in paused})
        fleet.enqueuer.enqueue([fleet.request(tenant=f"t{n}") for n in paused] * 3)
        fleet.add("free")
        fleet.claim(0)
        store.redis.config_resetstat()
        assert fleet.drain() == ["free"]
        return store.redis.info("stats")["total_commands_processed"]

    few = commands_to_start_one(range(10))
    assert commands_to_start_one(range(10, 2000)) <= few


def test_a_delayed_job_hides_no_other_and_starts_on_time(fleet, clock):
    fleet.apply()
    later = fleet.add("later", delay="10m")
    fleet.add("at", at="12:05")
    fleet.add("now")
    assert fleet.drain() == ["now"]
    assert fleet.wait_s == 300
    assert fleet.why(later)["delayed"].until == clock.now + timedelta(minutes=10)
    assert fleet.provider().backlog == {"delayed": 2}
    clock.advance(minutes=10)
    assert fleet.drain() == ["at", "later"]
    assert fleet.leaks() == []


def test_deadlines_and_cancels_end_jobs_through_a_pause_without_a_token(fleet, store):
    fleet.apply("[providers.p]\nqps = 0.0001")
    store.redis.set("lowtide:pause", "")
    fleet.add("survivor")
    expiring = [fleet.add(deadline="5s"), fleet.add(deadline="5s", delay="1h")]
    for job in (fleet.add(), fleet.add(delay="1h")):
        assert control.cancel(store, job).state == "canceled"
    fleet.pass_time(4.5)
    assert [fleet.job(job).state for job in expiring] == ["waiting"] * 2
    fleet.pass_time(0.5)

    ends = [event.receipt.state for event in read_events(store) if isinstance(event, Ended)]
    assert ends == ["canceled", "canceled", "expired", "expired"]
    store.redis.delete("lowtide:pause")
    assert fleet.drain() == ["survivor"]
    assert fleet.leaks() == []


def test_no_job_starts_past_its_deadline_even_before_a_sweep(fleet, clock):
    fleet.apply()
    job = fleet.add(deadline="1s")
    clock.advance(seconds=1)
    assert fleet.claim() == []
    assert fleet.job(job).state == "expired"


def test_a_job_that_is_put_back_keeps_its_place_and_its_attempt(fleet):
    fleet.apply()
    for title in "abc":
        fleet.add(title)
    for claim in fleet.claim(2):
        assert fleet.settle(claim, "put_back") == "waiting"
        assert fleet.job(claim.job_id).attempts == 0
    assert fleet.drain() == ["a", "b", "c"]


def test_a_retry_waits_out_its_backoff_and_passes_admission_again(fleet, store, clock):
    fleet.apply()
    job = fleet.add()
    fleet.settle(fleet.claim()[0], "failed", error="boom", extra={"retry_in_ms": 5000})
    assert list(fleet.why(job)) == ["delayed"]
    clock.advance(seconds=5)
    store.redis.set("lowtide:pause", "")
    assert fleet.claim() == []
    store.redis.delete("lowtide:pause")
    fleet.drain()
    assert (fleet.job(job).attempts, fleet.job(job).receipt.error) == (2, "")


def test_jobs_that_share_a_lock_run_one_at_a_time_in_order_and_hide_no_other(fleet):
    fleet.apply()
    jobs = [fleet.add(f"serial {n}", serial="thread") for n in range(5)]
    fleet.add("free")
    first, free = fleet.claim()
    assert titles([first, free]) == ["serial 0", "free"]
    assert list(fleet.why(jobs[1])) == ["concurrency"]
    fleet.settle(free)
    fleet.settle(first)
    assert fleet.drain() == [f"serial {n}" for n in range(1, 5)]
    assert fleet.leaks() == []


def test_a_cancel_deep_in_a_long_lane_leaves_a_tombstone_that_is_swept(fleet, store):
    fleet.apply()
    jobs = fleet.add_many(1100)
    for job in reversed(jobs):
        control.cancel(store, job)
    assert store.redis.llen("rq:queue:p.default.default.0") == 100
    assert fleet.leaks() == []


def test_a_new_budget_goes_by_priority_and_then_by_turn(fleet, clock):
    fleet.apply("[providers.p]\nbudget.daily = 10\ndefault_cost = 1")
    fleet.add(cost=10)
    fleet.drain()
    tenants = [f"t{n}" for n in reversed(range(400))]
    wanted = [fleet.request(t, tenant=t, priority=1000 if t[-1] == "7" else -1000) for t in tenants]
    fleet.enqueuer.enqueue(wanted)
    assert fleet.claim() == []
    clock.advance(days=1)
    assert titles(fleet.claim()) == [t for t in tenants if t[-1] == "7"][:10]


@pytest.mark.parametrize(
    "limit",
    [
        "[tenants.default]\nconcurrency = 1",
        "accounts.default.concurrency = 1",
        "[tenants.default]\nbudget.daily = 1",
        "budget.daily = 1",
    ],
)
def test_room_under_a_limit_goes_by_priority(fleet, limit):
    fleet.apply(f"[providers.p]\ndefault_cost = 1\n{limit}")
    priorities = [n * 37 % 60 for n in range(60)]
    fleet.enqueuer.enqueue([fleet.request(str(n), priority=n) for n in priorities])
    started = []
    while claims := fleet.claim():
        started += titles(claims)
        fleet.settle(*claims, cost=0)
    assert started == [str(n) for n in reversed(range(60))]
    assert fleet.leaks() == []


@pytest.mark.parametrize("scope", ["tenant:default", "account:p:default"])
def test_the_end_of_a_pause_frees_jobs_by_priority(fleet, store, scope):
    fleet.apply()
    pause(store, Scope.parse(scope))
    fleet.enqueuer.enqueue([fleet.request(str(n), priority=n) for n in range(60)])
    assert fleet.claim() == []
    resume(store, Scope.parse(scope))
    fleet.add("new", priority=-1, tenant="other", account="other")
    assert fleet.drain() == [*(str(n) for n in reversed(range(60))), "new"]


def test_a_free_workspace_goes_by_priority_and_then_by_turn(fleet):
    fleet.apply(
        '[providers.p]\n[handlers.h]\nkind = "command"\nargv = ["x"]\nworkspace = "/srv/one"'
    )
    fleet.add_many(38, title="low", target="h", priority=-1000)
    (running,) = fleet.claim()
    high = fleet.add_many(3, title="a", target="h", priority=1000, tenant="a")
    fleet.add_many(2, title="b", target="h", priority=1000, tenant="b")
    assert fleet.claim() == []
    assert running.job_id in fleet.why(high[0])["concurrency"].detail
    fleet.settle(running)
    assert fleet.drain() == [*"ababa", *["low"] * 37]
    assert fleet.leaks() == []


@pytest.mark.parametrize("owner", ["", "[tenants.default]"])
def test_cheap_jobs_do_not_starve_one_that_waits_for_reserved_money(fleet, owner):
    fleet.apply(f"[providers.p]\n{owner}\nbudget.daily = 10")
    cheap = fleet.add_many(30, title="cheap", cost=1, priority=-1000)
    running = fleet.claim(5)
    big = fleet.add("big", cost=8, priority=1000)
    for claim in running[:3]:
        assert fleet.claim() == []
        assert f"job {big}, which goes first" in fleet.why(cheap[5])["budget"].detail
        fleet.settle(claim, cost=0)
    assert titles(fleet.claim()) == ["big"]


@pytest.mark.parametrize("owner", ["", "[tenants.default]"])
def test_a_job_that_keeps_its_turn_lets_others_go_once_it_is_canceled(fleet, store, owner):
    fleet.apply(f"[providers.p]\n{owner}\nbudget.daily = 10")
    fleet.add_many(6, title="cheap", cost=1)
    fleet.claim(5)
    big = fleet.add(cost=8, priority=1)
    assert fleet.claim() == []
    control.cancel(store, big)
    assert titles(fleet.claim()) == ["cheap"]


def test_many_jobs_that_fall_due_together_start_by_priority(fleet, clock):
    fleet.apply()
    fleet.add_many(50, title="low", delay="1s")
    fleet.add("high", delay="2s", priority=1)
    clock.advance(seconds=2)
    assert titles(fleet.claim(1)) == ["high"]


def test_clearing_at_one_provider_holds_up_only_lower_priorities_elsewhere(fleet, store):
    fleet.apply("[providers.p]\n[providers.q]")
    fleet.add_many(100, serial="thread")
    fleet.claim(1)
    fleet.add("equal", provider="q")
    fleet.add("lower", provider="q", priority=-1)
    answer = fleet.claimer.read(store.run(*fleet.claimer.call(5)))
    assert (titles(answer.claims), answer.wait_s) == (["equal"], 0)
    assert titles(fleet.claim()) == ["lower"]


@pytest.mark.parametrize("limit", ["", 'accounts."*".concurrency = 1'])
def test_a_job_costs_no_more_beside_many_accounts_and_idle_providers(fleet, store, limit):
    def commands_for_ten_jobs(count):
        fleet.apply(
            f"[providers.p]\n{limit}\n" + "".join(f"[providers.i{n}]\n" for n in range(count))
        )
        fleet.enqueuer.enqueue([fleet.request(account=f"a{n}") for n in range(count)] * 2)
        fleet.settle(*fleet.claim(1))
        store.redis.config_resetstat()
        for _ in range(10):
            fleet.settle(*fleet.claim(1))
        return store.redis.info("stats")["total_commands_processed"]

    few = commands_for_ten_jobs(20)
    assert commands_for_ten_jobs(400) <= few * 1.1
