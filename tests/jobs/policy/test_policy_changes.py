"""Changing the policy under jobs that wait or are tracked."""

import tomllib
from datetime import timedelta

import pytest

from lowtide.jobs.control import control
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.policy import fleet as policy
from lowtide.jobs.policy.applied import read_applied
from lowtide.jobs.policy.fleet import FleetPolicy, apply, consequences_of
from lowtide.jobs.upkeep.sweep import Sweeper
from tests.support.fleet import titles

PROVIDERS = "[providers.p]\n[providers.q]\n"


def handler(name="h", provider="p", more=""):
    return f'[handlers.{name}]\nkind = "command"\nargv = ["x"]\nprovider = "{provider}"\n{more}\n'


def remote(name):
    return f'[providers.p]\n[handlers.{name}]\nkind = "remote"\nremote = "a.B"\nprovider = "p"\n'


def pool(members, more=""):
    return f'[handlers.pool]\nkind = "pool"\nmembers = {members}\n{more}'


def parse(settings):
    return FleetPolicy.model_validate(tomllib.loads(settings))


def change(fleet, settings):
    """Apply, and return what the dry run said."""
    said = consequences_of(fleet.store, parse(settings))
    fleet.apply(settings)
    return said


def add(fleet, count=1, target="h", **options):
    return fleet.add_many(count, target=target, **{"provider": None} | options)


def places(fleet, ids):
    return {(job.provider, job.account) for job in map(fleet.job, ids)}


def test_jobs_follow_their_handler_and_obey_its_new_provider(fleet, store):
    fleet.apply(PROVIDERS + handler())
    names = [str(n) for n in range(120)]
    fleet.enqueuer.enqueue([fleet.request(n, target="h", provider=None) for n in names])
    later = add(fleet, delay="1h")
    assert change(fleet, PROVIDERS + handler(provider="q")) == [
        "121 waiting jobs will follow handler h from provider p to q."
    ]
    store.redis.set("lowtide:pause:provider:q", "")
    assert fleet.claim() == []
    assert (fleet.provider("p").waiting, fleet.provider("q").waiting) == (0, 121)
    store.redis.delete("lowtide:pause:provider:q")
    assert fleet.drain() == names
    assert fleet.why(*later)["delayed"].until == fleet.clock.now + timedelta(hours=1)
    control.cancel(store, *later)
    assert fleet.leaks() == []


def test_jobs_follow_even_if_apply_is_cut_off(fleet, store, monkeypatch):
    fleet.apply(PROVIDERS + handler())
    jobs = add(fleet, 4)
    monkeypatch.setattr(policy, "follow", lambda *_: None)
    fleet.apply(PROVIDERS + handler(provider="q"))
    assert [claim.job.lane.provider for claim in fleet.claim(1)] == ["q"]
    store.redis.set("lowtide:pause:provider:p", "")
    fleet.sweeper.catch_up()
    assert places(fleet, jobs) == {("q", "default")}


def test_a_job_that_comes_back_follows_too(fleet, store):
    fleet.apply(PROVIDERS + handler(more='account = "a"'))
    jobs = add(fleet, 3)
    failed, put_back, retried = fleet.claim()
    fleet.settle(failed, "failed")
    fleet.apply(PROVIDERS + handler(provider="q", more='account = "b"'))
    control.retry(store, failed.job_id)
    fleet.settle(put_back, "put_back")
    fleet.settle(retried, "failed", retry_in_ms=1000)
    assert places(fleet, jobs) == {("q", "b")}


def test_a_job_keeps_the_provider_or_account_that_it_named(fleet):
    fleet.apply(PROVIDERS + handler())
    own_account = add(fleet, account="mine")
    fleet.apply(PROVIDERS + handler(provider="q", more='account = "b"'))
    own_provider = add(fleet, provider="p")
    assert places(fleet, own_account) == {("q", "mine")}
    assert places(fleet, own_provider) == {("p", "b")}
    assert {claim.job.lane.provider for claim in fleet.claim()} == {"p", "q"}


def test_a_renamed_provider_takes_its_handlers_jobs_and_the_rest_wait(fleet):
    fleet.apply("[providers.p]\n" + handler())
    add(fleet, 2, title="follows")
    plain = fleet.add("waits")
    assert change(fleet, "[providers.q]\n" + handler(provider="q")) == [
        "1 waiting job cannot start without provider p. Put it back, or cancel them.",
        "2 waiting jobs will follow handler h from provider p to q.",
    ]
    assert fleet.drain() == ["follows"] * 2
    assert list(fleet.why(plain)) == ["no_policy"]
    fleet.apply()
    assert fleet.drain() == ["waits"]


def test_jobs_wait_for_a_handler_that_is_gone_and_keep_their_order(fleet):
    fleet.apply(PROVIDERS + handler())
    add(fleet, 30, title="low")
    add(fleet, title="high", priority=1)
    assert "31 waiting jobs cannot start without handler h" in change(fleet, PROVIDERS)[0]
    assert fleet.claim() == []
    fleet.add("newer")
    fleet.apply(PROVIDERS + handler())
    assert fleet.drain() == ["high", *["low"] * 30, "newer"]
    assert fleet.leaks() == []


def test_a_handler_that_becomes_a_pool_hands_its_jobs_to_the_members(fleet):
    fleet.apply(PROVIDERS + handler("pool"))
    add(fleet, 6, target="pool")
    members = PROVIDERS + handler("a") + handler("b", "q")
    assert "6 waiting jobs of handler pool will go" in change(fleet, members + pool(["a", "b"]))[0]
    assert (fleet.provider("p").waiting, fleet.provider("q").waiting) == (3, 3)
    assert "3 waiting jobs" in change(fleet, PROVIDERS + handler("b", "q") + pool(["b"]))[0]
    claims = fleet.claim()
    assert [(c.job.handler, c.job.lane.provider) for c in claims] == [("b", "q")] * 6
    for claim in claims:
        fleet.settle(claim)
    assert fleet.leaks() == []


def test_a_pool_can_ask_that_jobs_leave_a_member_that_cannot_work(fleet, store):
    members = PROVIDERS + handler("a") + handler("b", "q")
    fleet.apply(members + pool(["a", "b"]))
    names = [f"{n:02}" for n in range(60)]
    fleet.enqueuer.enqueue([fleet.request(n, target="pool", provider=None) for n in names])
    fleet.settle(*fleet.claim(1), "put_back", hold=Hold("out_of_credit"))
    fleet.sweeper.catch_up()
    assert fleet.provider("p").waiting == 30

    store.redis.set("lowtide:pause:provider:q", "")
    fleet.apply(members + pool(["a", "b"], "move_waiting = true"))
    fleet.sweeper.catch_up()
    assert fleet.provider("p").waiting == 30  # there is nowhere better to go
    store.redis.delete("lowtide:pause:provider:q")
    fleet.sweeper.catch_up()
    assert fleet.drain() == names
    assert fleet.leaks() == []


def track(fleet):
    fleet.apply(remote("h"))
    (job,) = add(fleet)
    fleet.settle(*fleet.claim(), "tracking", remote='{"handle": 7}', poll_in_ms=0)
    return job


def test_a_tracked_job_waits_for_its_handler(fleet, clock):
    job = track(fleet)
    assert "1 tracked job cannot be polled" in change(fleet, remote("renamed"))[0]
    assert fleet.claim() == []
    assert "not polled" in fleet.why(job)["no_policy"].detail
    fleet.apply(remote("h"))
    clock.advance(seconds=6)
    assert fleet.claim(unable=["p:h"]) == []
    (poll,) = fleet.claim()
    assert (poll.is_poll, poll.job.remote) == (True, '{"handle": 7}')


def test_a_tracked_job_can_be_canceled_without_its_handler(fleet, store):
    job = track(fleet)
    fleet.apply(remote("renamed"))
    assert fleet.claim() == []
    control.cancel(store, job)
    assert [claim.job.is_stopping for claim in fleet.claim()] == [True]


@pytest.mark.parametrize("zone", ["Pacific/Kiritimati", "Etc/GMT+12"])
def test_the_fleet_keeps_its_zone_whichever_host_applies(fleet, store, monkeypatch, zone):
    limits = "[providers.p]\nbudget.daily = 1\ndefault_cost = 1"
    fleet.apply(limits)
    fleet.add_many(2)
    assert len(fleet.drain()) == 1
    monkeypatch.setattr("lowtide.admission.policy.host_zone", lambda: zone)
    assert apply(store, parse(limits)) == []
    assert read_applied(store).policy.timezone == "UTC"
    assert fleet.claim() == []


def test_naming_a_zone_with_another_date_is_warned_of(fleet, store):
    limits = "[providers.p]\nbudget.daily = 1"
    fleet.apply(limits)
    assert consequences_of(store, parse(f'timezone = "Europe/Paris"\n{limits}')) == []
    (warning,) = consequences_of(store, parse(f'timezone = "Pacific/Kiritimati"\n{limits}'))
    assert "no longer counts" in warning


def test_a_raised_budget_frees_a_job_at_once_beside_many_ended_lanes(fleet, store):
    fleet.apply("[providers.p]\nbudget.daily = 1\ndefault_cost = 1")
    fleet.add_many(2, title="job", tenant="z")
    assert fleet.drain() == ["job"]
    store.redis.zadd("lowtide:lanes", {f"p.default.t{n}.0": 0 for n in range(10_000)})
    fleet.apply("[providers.p]\nbudget.daily = 2\ndefault_cost = 1")
    store.redis.config_resetstat()
    assert titles(fleet.claim()) == ["job"]
    assert store.redis.info("stats")["total_commands_processed"] < 300


def test_among_many_providers_the_sweep_finds_a_stock_producers_job(fleet, store):
    from rq import Queue

    fleet.apply("".join(f"[providers.p{n}]\n" for n in range(50)))
    job = Queue("p33", connection=store.redis).enqueue("os.getpid")
    Sweeper(store).sweep()
    assert [claim.job_id for claim in fleet.claim()] == [job.id]
