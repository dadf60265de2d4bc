"""Holds that only a person can mend, and the net under refusals."""

from types import SimpleNamespace

import pytest

from lowtide import Client
from lowtide.admission.scope import Scope
from lowtide.dispatcher.receipts.notify import NotifyDestination
from lowtide.jobs.control.resume import resume
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.query.events import Held, read_events
from lowtide.jobs.query.status import read_status
from lowtide.jobs.worker.heartbeat import Heartbeat


@pytest.fixture
def fleet(fleet):
    fleet.apply("[providers.p]\ndefault_cost = 0.25")
    fleet.add_many(20, account="team")
    return fleet


def run(fleet, state, **outcome):
    (claim,) = fleet.claim(1)
    return fleet.settle(claim, state, **outcome)


def told(store):
    return [event for event in read_events(store, count=1000) if isinstance(event, Held)]


def held_s(fleet, store):
    holds = read_status(store).holds
    return holds and round(holds[0].until.timestamp() - fleet.clock.us / 1e6)


def break_down(fleet, claim):
    return fleet.settle(claim, "put_back", cost=0, hold=Hold("outage", 0), error="HTTP 500")


def test_an_outage_holds_briefly_then_longer_and_fails_no_job(fleet, store):
    first = [claim.job_id for claim in fleet.claim(1) if break_down(fleet, claim)]
    break_down(fleet, *fleet.claim(1))
    assert not held_s(fleet, store)
    lengths = []
    for _ in range(40):
        assert {break_down(fleet, claim) for claim in fleet.claim(4)} == {"waiting"}
        lengths.append(held_s(fleet, store))
        assert "outage (HTTP 500)" in read_status(store).outages[0].detail and not fleet.claim()
        fleet.clock.advance(seconds=lengths[-1])
    assert lengths[:10] == [2, 4, 8, 16, 32, 64, 128, 256, 300, 300] and not told(store)
    fleet.clock.advance(minutes=1)
    claims = fleet.claim()
    assert (len(claims), claims[0].job_id) == (20, *first)
    assert {claim.job.attempt for claim in claims} == {1}


@pytest.mark.parametrize(("serves_others", "tries"), [(True, 4), (False, 20)])
def test_one_bad_request_holds_nothing_and_ends(fleet, store, serves_others, tries):
    bad, states = fleet.add(priority=1), []
    for _ in range(tries):
        (claim,) = fleet.claim(1)
        assert claim.job_id == bad
        states.append(break_down(fleet, claim))
        assert not held_s(fleet, store)
        if serves_others:
            assert run(fleet, "succeeded") == "succeeded"
        fleet.clock.advance(minutes=1)
    assert states == ["waiting"] * (tries - 1) + ["failed"]


def join(store, name, known=("p",), **how):
    presence = Heartbeat(name, None, SimpleNamespace(size=4, busy=()))
    store.run(*presence.call([], known, {}, is_draining=False, **how))


def refuse_key(fleet, store):
    stale = fleet.claimer.call(0, None, ())[1]["worker"]
    join(store, stale)
    run(fleet, "put_back", cost=0, hold=Hold("bad_credentials", scope="provider"), error="401")
    return stale


def test_a_stale_key_sidelines_its_worker_alone(fleet, store):
    join(store, "fresh")
    stale = refuse_key(fleet, store)
    (hold,) = read_status(store).holds_for_person
    assert hold.detail == f"worker {stale} of p is on hold: bad credentials (401)"
    assert hold.fix == "lowtide resume p" and len(told(store)) == 1
    assert not fleet.claim()
    script, request = fleet.claimer.call(1, None, ())
    assert fleet.claimer.read(store.run(script, request | {"worker": "fresh"})).claims

    join(store, "fresh", is_leaving=True)
    assert f"refuses the key of worker {stale}" in fleet.provider().reasons[0].detail
    resume(store, Scope.parse("provider:p"))
    assert fleet.claim(1)


def test_the_last_stale_key_holds_the_provider_until_a_new_worker_comes(fleet, store):
    stale = refuse_key(fleet, store)
    join(store, stale)
    (hold,) = read_status(store).holds_for_person
    assert hold.scope == "provider:p" and stale in hold.detail
    join(store, "fresh", known=["default"])  # It reports before it has read the policy.
    assert fleet.claim(1)


def test_a_hold_is_told_once_until_the_provider_has_worked_again(fleet, store):
    run(fleet, "put_back", cost=0, hold=Hold("rate_limited", 1))
    assert not told(store)
    for _ in range(3):
        fleet.clock.advance(hours=1)
        run(fleet, "put_back", cost=0, hold=Hold("bad_credentials"), error="401 @all")
    (event,) = told(store)
    message = NotifyDestination("json://127.0.0.1:9/", ["end"]).compose(event)
    assert message["title"].startswith("on hold (needs you): account")
    assert "bad credentials (401 ＠all)" in message["body"] and "lowtide resume" in message["body"]

    fleet.clock.advance(hours=1)
    run(fleet, "succeeded")
    run(fleet, "put_back", cost=0, hold=Hold("bad_credentials"))
    assert len(told(store)) == 2


def test_the_same_early_error_from_three_agents_holds_the_account(fleet, store):
    errors = [f"HTTP 418: out of tea (request req_{n}f3a, 10:0{n}:11)" for n in range(5)]
    states = [run(fleet, "failed", error=error, has_worked=False) for error in errors[:3]]
    assert states == ["failed", "failed", "waiting"] and not fleet.claim()
    (event,) = told(store)
    assert event.reason.scope == "account:p:team" and "out of tea" in event.reason.detail
    assert fleet.provider().spending[0].spent == 0.5

    fleet.clock.advance(minutes=1)
    assert run(fleet, "failed", error=errors[3], has_worked=False) == "waiting"
    assert held_s(fleet, store) == 120
    assert len(told(store)) == 1
    # If the fault was the job's own after all, a person's word lets it fail.
    resume(store, Scope.parse("account:p:team"))
    assert run(fleet, "failed", error=errors[4], has_worked=False) == "failed"


@pytest.mark.parametrize(
    "between",
    [{"error": "HTTP 500", "has_worked": False}, {"error": "HTTP 418", "has_worked": True}],
)
def test_another_error_or_some_work_breaks_the_row(fleet, store, between):
    early = {"error": "HTTP 418", "has_worked": False}
    for outcome in (early, early, between, early, early):
        assert run(fleet, "failed", **outcome) == "failed"
    assert not told(store)


def test_one_jobs_retries_are_no_row(fleet, store):
    fleet.add(priority=1)
    for _ in range(4):
        run(fleet, "failed", error="HTTP 418", has_worked=False, retry_in_ms=0)
    assert not told(store)


def test_agents_with_an_unknown_refusal_do_not_burn_the_backlog(project):
    failure = '{"type": "turn.failed", "error": {"message": "We are out of tea."}}'
    project.write("codex", f"#!/bin/sh\necho '{failure}'\nexit 1\n")
    (project.folder / "codex").chmod(0o755)
    project.apply('[handlers.bot]\nkind = "agent"\nagent = "codex"\nprogram = "./codex"')
    with Client(project.env["LOWTIDE_REDIS_URL"]) as tide:
        jobs = tide.submit_many([{"text": "Work"}] * 6, target="bot")
        project.run("worker", "default", "--burst", "--slots", "1")
        assert [job.state for job in jobs] == ["failed"] * 2 + ["waiting"] * 4
        assert "out of tea" in jobs[5].why()[0].detail


def test_such_a_hold_is_listed_wherever_people_look(web, client_of, fleet, store):
    run(fleet, "put_back", cost=0, hold=Hold("rate_limited", 1))
    assert not read_status(store).holds_for_person
    fleet.clock.advance(seconds=2)
    run(fleet, "put_back", cost=0, hold=Hold("out_of_credit"))
    (hold,) = read_status(store).holds_for_person
    page = client_of("ana").get("/").text
    needs = page.partition('id="needs-you"')[2].partition("</section>")[0]
    assert hold.detail in needs.lower() and "Resume account team of p?" in needs
    assert (
        'lowtide_hold_needs_person{name="p:team",scope="account"} 1'
        in client_of().get("/metrics").text
    )
