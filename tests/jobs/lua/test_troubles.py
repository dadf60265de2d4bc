"""Holds that only a person can mend, and the net under refusals."""

import pytest

from lowtide import Client
from lowtide.admission.scope import Scope
from lowtide.dispatcher.receipts.notify import NotifyDestination
from lowtide.jobs.control.resume import resume
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.query.events import Held, read_events
from lowtide.jobs.query.status import read_status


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

    fleet.clock.advance(hours=1)
    assert run(fleet, "failed", error=errors[3], has_worked=False) == "waiting"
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
