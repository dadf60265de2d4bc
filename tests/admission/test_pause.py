from datetime import timedelta

import pytest

from lowtide.admission.audit import read_audit
from lowtide.admission.pause import pause
from lowtide.admission.scope import Scope
from lowtide.jobs.control.resume import resume
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.query.status import read_status
from tests.support import wait_until
from tests.support.fleet import titles

TWO = "[providers.p]\nqps = 100\nburst = 100\n[providers.q]"


@pytest.mark.parametrize(
    ("key", "free"),
    [
        ("lowtide:pause", []),
        ("rq:suspended", []),
        ("lowtide:pause:provider:p", ["other provider"]),
        ("lowtide:pause:account:p:main", ["other account", "other provider"]),
        ("lowtide:pause:tenant:acme", ["other tenant", "other provider"]),
    ],
)
def test_a_key_pauses_its_scope_and_no_other(fleet, store, key, free):
    fleet.apply(TWO)
    held = fleet.add("held", account="main", tenant="acme")
    fleet.add("other account", tenant="acme")
    fleet.add("other tenant", account="main")
    fleet.add("other provider", provider="q", account="main")
    store.redis.set(key, "because")

    assert sorted(fleet.drain()) == sorted(free)
    assert "paused" in fleet.why(held)
    store.redis.delete(key)
    fleet.sweeper.catch_up()
    assert "held" in fleet.drain()
    assert fleet.leaks() == []


@pytest.mark.parametrize("command", [("SET", ""), ("SET", b"\xff"), ("RPUSH", "x"), ("SADD", "0")])
def test_a_key_of_any_type_or_value_pauses(fleet, store, command):
    fleet.apply()
    job = fleet.add()
    store.redis.execute_command(command[0], "lowtide:pause", command[1])
    fleet.sweeper.catch_up()
    assert fleet.claim() == []
    assert list(fleet.why(job)) == ["paused"]


def test_a_pause_spends_no_token_and_stops_no_running_job(fleet, store):
    fleet.apply("[providers.p]\nqps = 0.001\nburst = 2")
    fleet.add("first")
    (running,) = fleet.claim()
    pause(store, Scope.of("p"))
    fleet.add("second")
    assert fleet.claim() == fleet.claim() == []
    assert fleet.settle(running) == "succeeded"
    resume(store, Scope.of("p"))
    assert titles(fleet.claim()) == ["second"]


def test_a_pause_records_who_why_and_when_and_may_be_repeated(fleet, store, clock):
    began = clock.now
    pause(store, Scope.of("p"), reason="outage", by="ada")
    clock.advance(minutes=5)
    again = pause(store, Scope.of("p"), reason="outage", by="ada")
    assert (again.by, again.reason, again.since, again.until) == ("ada", "outage", began, None)
    assert [entry.action for entry in read_audit(store)] == ["pause"]


def test_a_timed_pause_ends_by_itself(fleet, store, clock):
    fleet.apply()
    job = fleet.add()
    pause(store, Scope.of(), duration=timedelta(hours=1))
    assert fleet.claim() == []
    assert (
        timedelta(minutes=59) < fleet.why(job)["paused"].until - clock.now < timedelta(minutes=61)
    )
    pause(store, Scope.of(), duration=timedelta(milliseconds=20))
    wait_until(fleet.claim)


def test_resume_counts_what_it_releases_and_warns_where_no_qps_limits_it(fleet, store):
    fleet.apply(TWO + "\n[providers.r]")
    fleet.add_many(3)
    fleet.add(delay="1h")
    fleet.add_many(2, provider="q")
    fleet.add_many(4, provider="r")
    pause(store, Scope.of())
    pause(store, Scope.of("r"))

    resumed = resume(store, Scope.of())
    assert (resumed.released, resumed.unlimited) == ({"p": 3, "q": 2}, ["q"])
    assert resumed.still_paused == [Scope.of("r")]
    assert resume(store, Scope.of()).lifted == []


def test_resuming_a_tenant_frees_its_jobs_at_once(fleet, store):
    fleet.apply()
    pause(store, Scope.of(tenant="acme"))
    fleet.add_many(2, tenant="acme")
    assert fleet.provider().backlog == {"paused": 2}
    assert resume(store, Scope.of(tenant="acme")).released == {"p": 2}
    assert len(fleet.claim()) == 2


def test_resuming_a_tenant_releases_nothing_that_its_budget_holds(fleet, store):
    fleet.apply("[providers.p]\n[tenants.acme]\nbudget = { daily = 1 }")
    fleet.add_many(3, tenant="acme", cost="1")
    fleet.settle(*fleet.claim(), cost="1")
    fleet.add_many(5)
    pause(store, Scope.of(tenant="acme"))
    resumed = resume(store, Scope.of(tenant="acme"))
    assert (resumed.released, resumed.still_held) == ({}, 2)


@pytest.mark.parametrize("hold", [Hold("out_of_credit"), None], ids=["hold", "breaker"])
def test_only_the_providers_own_resume_releases_what_it_holds(fleet, store, hold):
    fleet.apply("[providers.p]\nbreaker = {}")
    fleet.add_many(30)
    while claims := fleet.claim(1):
        fleet.settle(*claims, "put_back" if hold else "failed", hold=hold)
    waiting = fleet.provider().waiting
    pause(store, Scope.of())
    resumed = resume(store, Scope.of())
    assert (resumed.released, resumed.still_held) == ({}, waiting)
    assert resume(store, Scope.of("p")).released == {"p": waiting}


def test_a_pause_from_outside_is_audited_as_external(fleet, store):
    fleet.apply()
    store.redis.set("lowtide:pause:tenant:acme", "unpaid")
    assert [(str(p.scope), p.by) for p in read_status(store).pauses] == [
        ("tenant:acme", "external")
    ]
    fleet.sweeper.catch_up()
    store.redis.delete("lowtide:pause:tenant:acme")
    fleet.sweeper.catch_up()

    applied, paused, resumed = read_audit(store)
    assert (applied.action, applied.by) == ("apply", "tester")
    assert (paused.action, paused.by, paused.reason) == ("pause", "external", "unpaid")
    assert (resumed.action, resumed.scope, resumed.by) == ("resume", "tenant:acme", "external")
