"""Ordered pools, in the scripts, with no worker."""

from datetime import timedelta

import pytest

from lowtide.admission.pause import pause
from lowtide.admission.scope import Scope
from lowtide.jobs.control.control import Edit, WrongState, edit
from lowtide.jobs.control.resume import resume
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.model.session import Session
from lowtide.jobs.worker.claims import Claimer
from tests.jobs.lua.test_fitness import report

COMMAND, AGENT = 'kind = "command"\nargv = ["x"]', 'kind = "agent"\nagent = "claude"'
SESSION = Session("claude", "s-1", "/work", "/work.own", host="here", handler="a")
LIMIT = Hold("rate_limited", 5 * 3600)
PEAK = 'peak = { windows = ["11:00-15:00"] }'  # The clock starts at noon.


def apply(fleet, a="", b="", c="", kinds=(COMMAND,) * 3):
    members = "".join(
        f'[providers.{name}]\n{limits}\n[handlers.{name}]\n{kind}\nprovider = "{name}"\n'
        for name, limits, kind in zip("abc", (a, b, c), kinds, strict=True)
    )
    pool = 'kind = "pool"\nmembers = ["a", "b", "c"]\nstrategy = "ordered"'
    fleet.apply(f"{members}[handlers.pool]\n{pool}")


def add(fleet, **options):
    return fleet.add(target="pool", provider=None, args=["text"], **options)


def members(fleet, *jobs):
    fleet.sweeper.catch_up()
    return "".join(fleet.job(job).handler for job in jobs)


def park(fleet):
    fleet.claimer = Claimer("worker", host="here")
    job = add(fleet)
    fleet.settle(*fleet.claim(), "put_back", hold=LIMIT, is_parked=True, session=SESSION)
    return job


def test_jobs_fall_back_at_a_pause_and_return_after_it_in_their_order(fleet, store):
    apply(fleet)
    jobs = [add(fleet, title=f"{n:02}") for n in range(45)]
    assert members(fleet, *jobs) == "a" * 45
    pause(store, Scope.of("a"))
    assert members(fleet, *jobs, add(fleet, title="45")) == "b" * 46
    pause(store, Scope.of("b"))
    assert members(fleet, *jobs) == "c" * 45
    resume(store, Scope.of("a"))
    assert members(fleet, *jobs, add(fleet, title="46")) == "a" * 46
    assert fleet.drain() == [f"{n:02}" for n in range(47)]
    assert fleet.leaks() == []


@pytest.mark.parametrize("hold", [LIMIT, Hold("outage")], ids=["limit", "outage"])
def test_a_job_that_is_turned_away_starts_at_the_next_member_at_once(fleet, hold):
    apply(fleet)
    add(fleet)
    fleet.settle(*fleet.claim(), "put_back", hold=hold)
    (claim,) = fleet.claim()
    assert (claim.job.handler, claim.job.attempt) == ("b", 1)


def test_with_an_outage_everywhere_a_job_backs_off(fleet):
    apply(fleet)
    job = add(fleet)
    for _ in "abc":
        fleet.settle(*fleet.claim(), "put_back", hold=Hold("outage"))
    assert (fleet.claim(), members(fleet, job)) == ([], "c")


def test_an_open_breaker_sends_jobs_on(fleet):
    apply(fleet, "breaker = { min_jobs = 1 }")
    _, second = add(fleet), add(fleet)
    fleet.settle(*fleet.claim(1), "failed")
    assert members(fleet, second) == "b"


def test_a_spent_budget_sends_on_the_jobs_that_it_has_no_room_for(fleet, clock):
    apply(fleet, "budget = { daily = 1 }\ndefault_cost = 0.5")
    _, dear, cheap = add(fleet), add(fleet), add(fleet, cost=0.1)
    fleet.settle(*fleet.claim(1), cost="0.8")
    assert members(fleet, dear, cheap) == "ba"
    assert fleet.job(add(fleet)).handler == "b"
    clock.advance(days=1)
    assert fleet.job(add(fleet)).handler == "a"


def test_a_call_that_fits_no_budget_is_tried_once_at_each_member(fleet):
    apply(fleet, *["budget = { daily = 1 }\ndefault_cost = 0.01"] * 3)
    job = add(fleet)
    for member in "abc":
        (claim,) = fleet.claim()
        assert claim.job.handler == member
        fleet.settle(claim, "put_back", cost="0.6", is_at_cap=True, needs=500_000)
    assert (members(fleet, job), fleet.claim()) == ("c", [])


def test_a_member_that_no_worker_can_run_is_passed_over(fleet):
    apply(fleet)
    job = add(fleet)
    report(fleet, "worker", {"a:a": "it lacks KEY"})
    assert members(fleet, job) == "b"


def test_a_peak_moves_only_a_job_that_would_miss_its_time(fleet):
    apply(fleet, PEAK)
    jobs = [add(fleet, by=by) for by in (None, timedelta(hours=5), timedelta(hours=2), "1m")]
    assert members(fleet, *jobs) == "aabb"


def test_a_job_that_is_late_everywhere_pays_the_first_members_peak(fleet):
    apply(fleet, PEAK, PEAK, PEAK)
    add(fleet, by="2h")
    assert [claim.job.handler for claim in fleet.claim()] == ["a"]


def test_a_parked_agent_goes_to_the_next_agent_on_its_host_and_stays_there(fleet, store):
    apply(fleet, kinds=(AGENT, COMMAND, AGENT))
    job = park(fleet)
    assert members(fleet, job) == "c"
    resume(store, Scope.of("a"))
    assert members(fleet, job) == "c"
    here, fleet.claimer = fleet.claimer, Claimer("other", host="elsewhere")
    assert fleet.claim() == []
    fleet.claimer = here
    (claim,) = fleet.claim()
    assert Session.parse(claim.job.session) == SESSION


def test_a_job_in_a_later_stage_stays_with_its_member(fleet, store):
    apply(fleet)
    pause(store, Scope.of("a"))
    job = add(fleet)
    (claim,) = fleet.claim()
    resume(store, Scope.of("a"))
    pause(store, Scope.of("b"))
    fleet.settle(claim, next_step="{}")
    assert members(fleet, job) == "b"


def test_a_person_can_give_a_parked_agents_task_to_another_agent(fleet, store):
    apply(fleet, kinds=(AGENT, COMMAND, AGENT))
    for name in "bc":
        pause(store, Scope.of(name))
    job = park(fleet)
    with pytest.raises(WrongState, match="another handler"):
        edit(store, job, Edit(to="b"))
    assert edit(store, job, Edit(to="c")).handler == "c"
    resume(store, Scope.of("c"))
    assert [bool(claim.job.session) for claim in fleet.claim()] == [True]
