"""Parked jobs and replies, in the scripts, with no worker."""

import json
from datetime import UTC

import pytest

from lowtide.admission.audit import read_audit
from lowtide.base.errors import UsageError
from lowtide.cli.fleet.report import report_lines
from lowtide.jobs.control import control
from lowtide.jobs.model import payload
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.model.session import Session, Totals, name_host
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.records import NoSuchJob
from lowtide.jobs.query.selection import list_jobs
from lowtide.jobs.worker.claims import Claimer
from lowtide.service import Service
from lowtide.service.caller import Caller, Forbidden
from lowtide.service.report import make_report
from lowtide.store import keys

SETTINGS = """
[providers.p]
concurrency = 1

[handlers.code]
kind = "agent"
agent = "claude"
provider = "p"
park = ["hold"]

[handlers.plain]
kind = "command"
argv = ["cat"]
provider = "p"
"""
SESSION = Session("claude", "s-1", "/work", "/work.own", Totals({"m": {"n": 1}}, 0.5), host="here")
ASKS = {"needs_person": True, "error": "blocked: Why?", "details": {"question": "Why?\nOr how?"}}


@pytest.fixture
def jobs(fleet):
    fleet.apply(SETTINGS)
    fleet.claimer = Claimer("worker", host="here")
    return Service(fleet.store, FleetPolicy()).jobs


def add(fleet, **options):
    return fleet.add(target="code", args=["Paint it"], **options)


def park(fleet, hold_s=60):
    (claim,) = fleet.claim()
    parked = {"is_parked": True, "has_worked": True, "session": SESSION, "error": "rate limited"}
    fleet.settle(claim, "put_back", cost="0.5", hold=Hold("rate_limited", hold_s), **parked)
    return claim


def ask(fleet, **options):
    job = add(fleet, **options)
    fleet.settle(*fleet.claim(), "failed", session=SESSION, **ASKS)
    return job


def text_of(claim):
    return payload.decode(claim.payload).args[0]


def test_it_keeps_its_attempt_and_its_place_and_outlasts_deadline_and_refusals(fleet, jobs):
    job, later = add(fleet, deadline="90s"), add(fleet)
    for _ in range(22):
        assert park(fleet).job_id == job
        assert fleet.job(job).is_parked
        assert (fleet.provider().running, "hold" in fleet.why(job)) == (0, True)
        fleet.clock.advance(seconds=61)
        fleet.sweeper.catch_up()

    (claim,) = fleet.claim()
    assert (claim.job.attempt, Session.parse(claim.job.session)) == (1, SESSION)
    fleet.settle(claim, cost="1", session=SESSION)
    record = fleet.job(job)
    assert (record.receipt.times_parked, record.cost, record.is_parked) == (22, 12, False)
    assert [(e.state, e.cost) for e in record.history[-2:]] == [("parked", 0.5), ("succeeded", 1)]
    assert fleet.drain() == [fleet.job(later).title]
    assert fleet.leaks() == []


def test_another_host_leaves_it_and_takes_the_jobs_behind(fleet, jobs):
    job, later = add(fleet), add(fleet)
    park(fleet, hold_s=0)
    own, fleet.claimer = fleet.claimer, Claimer("other", host="there")
    assert fleet.drain() == [fleet.job(later).title]
    assert "host here" in fleet.why(job)["host"].detail

    fleet.claimer = own
    assert fleet.drain() == [fleet.job(job).title]
    assert fleet.leaks() == []


def pass_hours(fleet, hours, beat=lambda: None):
    for _ in range(hours):
        fleet.clock.advance(hours=1)
        beat()
        fleet.sweeper.catch_up()


def test_if_its_host_stays_away_it_needs_a_person_and_a_retry_starts_anywhere(fleet, jobs):
    job = add(fleet)
    park(fleet)
    fleet.clock.advance(days=3)  # The whole fleet was off, which counts as one look.
    pass_hours(fleet, 23)
    assert fleet.job(job).is_parked
    pass_hours(fleet, 1)
    receipt = fleet.job(job).receipt
    assert (receipt.state, receipt.needs_person) == ("failed", True)
    assert "host here" in receipt.error

    jobs.retry(job)
    fleet.claimer = Claimer("other", host="there")
    (claim,) = fleet.claim()
    assert claim.job.session is None


def test_it_waits_for_any_time_while_its_host_is_there(fleet, jobs):
    def beat():
        worker = {"name": "w", "host": "h", "sessions_at": "here", "slots": 1, "busy": 0}
        worker |= {"unable": {}, "is_draining": False, "queues": []}
        worker["until_ms"] = fleet.clock.us // 1000 + 10_000
        fleet.store.redis.hset(keys.WORKERS, "w", json.dumps(worker))

    job = add(fleet)
    park(fleet, hold_s=7 * 86400)
    pass_hours(fleet, 26, beat)
    assert set(fleet.why(job)) == {"hold"}


def test_a_parked_job_can_be_canceled_but_not_withdrawn_or_reworded(fleet, jobs):
    job = add(fleet)
    park(fleet)
    assert not control.withdraw(fleet.store, job, "edited")
    assert not control.reword(fleet.store, job, "new", "new")
    assert jobs.cancel(job).state == "canceled"
    assert fleet.leaks() == []


def test_a_reply_takes_over_the_session_and_the_job_needs_nobody(fleet, jobs):
    job = ask(fleet, tenant="acme", priority=3, max_cost=2, origin={"source": "todo"})
    assert fleet.job(job).question == "Why?\nOr how?"
    reply = jobs.reply(job, "Blue").id

    asked = fleet.job(job)
    assert (asked.state, asked.receipt.needs_person, asked.reply) == ("failed", False, reply)
    assert [entry.event for entry in asked.history] == ["ran", "reply"]
    assert list_jobs(fleet.store, "needs_person") == []
    assert read_audit(fleet.store)[-1].action == "reply"
    own, fleet.claimer = fleet.claimer, Claimer("other", host="there")
    assert fleet.claim() == []

    fleet.claimer = own
    (claim,) = fleet.claim()
    assert (text_of(claim), Session.parse(claim.job.session)) == ("Blue", SESSION)
    assert (claim.job.lane.tenant, claim.job.lane.priority, claim.allowance) == ("acme", 3, 2)
    fleet.settle(claim, session=SESSION)
    assert fleet.job(reply).receipt.origin == {"source": "todo"}
    assert fleet.leaks() == []


def test_the_report_says_how_to_answer_until_that_is_done(fleet, jobs):
    def steps():
        report = make_report(Service(fleet.store, FleetPolicy()), "1h", UTC)
        return [need.next for need in report.needs_you if need.job_id]

    job = ask(fleet)
    assert steps() == [f"lowtide reply {job} TEXT"]
    jobs.reply(job, "Blue")
    assert steps() == []


@pytest.mark.parametrize("state", ["failed", "unknown"])
def test_the_report_offers_to_go_on_in_any_session_that_broke_off(fleet, jobs, state):
    job = add(fleet)
    fleet.settle(*fleet.claim(), state, session=SESSION, has_worked=True)
    report = make_report(Service(fleet.store, FleetPolicy()), "1h", UTC)
    assert [need.then for need in report.needs_you] == [(f"lowtide reply {job} TEXT",)]


def test_the_report_tells_what_a_parked_job_has_cost(fleet, jobs):
    job = add(fleet)
    park(fleet)
    lines = report_lines(make_report(Service(fleet.store, FleetPolicy()), "1h", UTC), is_brief=True)
    assert f"  job {job} goes on by itself, 0.50 so far" in lines


def test_a_session_has_one_end(fleet, jobs):
    job = ask(fleet)
    first = jobs.reply(job, "Blue", key="k")
    assert jobs.reply(job, "Blue", key="k").id == first.id
    with pytest.raises(UsageError, match=f"Job {first.id} is still waiting"):
        jobs.reply(job, "No, red")
    with pytest.raises(control.WrongState, match=f"goes on as job {first.id}"):
        jobs.retry(job)

    fleet.settle(*fleet.claim(), "failed", session=SESSION)
    jobs.retry(first.id)
    (claim,) = fleet.claim()
    assert claim.job.session
    fleet.settle(claim, session=SESSION)
    assert fleet.job(jobs.reply(job, "No, red").id).replies_to == first.id


def test_what_waits_for_the_job_gets_the_result_of_its_reply(fleet, jobs):
    job = ask(fleet)
    waiter = fleet.add(after=[job])
    reply = jobs.reply(job, "Blue").id
    assert reply in fleet.why(waiter)["dependency"].detail
    fleet.settle(*fleet.claim(), result_json='"painted"')
    assert [claim.job_id for claim in fleet.claim()] == [waiter]
    assert fleet.store.redis.hget(keys.INPUTS + waiter, job) == b"InBhaW50ZWQi"


def test_a_reply_joins_the_batch_and_answers_the_jobs_row(fleet, jobs):
    service, job = Service(fleet.store, FleetPolicy()), ask(fleet, batch="b", cost=1)
    assert jobs.reply(job, "Blue").batch == "b"
    assert service.changes.retry({"batch": "b"}).count == 0
    service.batches.set_budget("b", "1.5")
    assert fleet.claim() == []
    service.batches.set_budget("b", 2)
    fleet.settle(*fleet.claim(), result_json='"painted"')
    (row,) = service.batches.results("b").rows
    assert row == {"state": "succeeded", "result": "painted", "error": None, "cost": 2}


def test_with_no_session_a_new_one_is_told_the_story(fleet, jobs):
    job = add(fleet)
    fleet.settle(*fleet.claim(), "unknown", error="lost")
    jobs.reply(job, "Try again")
    assert (fleet.job(job).state, fleet.job(job).receipt.needs_person) == ("failed", False)
    (claim,) = fleet.claim()
    assert claim.job.session is None
    assert all(words in text_of(claim) for words in ("Paint it", "unknown", "Try again"))


def test_the_story_is_found_under_another_key_prefix(project):
    project.env["RQ_KEY_PREFIX"] = "other"
    project.apply(SETTINGS)
    job = project.json("add", "code", "Paint it\nin two coats")["id"]
    project.run("cancel", job)
    reply = project.json("reply", job, "Blue")["id"]
    assert b"in two coats" in project.store.redis.hget(f"other:job:{reply}", "data")


def test_a_tenant_may_reply_to_the_job_that_its_pool_handed_on(fleet, jobs):
    fleet.apply(SETTINGS + '[handlers.any]\nkind = "pool"\nmembers = ["code"]')
    tenant = Service(fleet.store, FleetPolicy(), Caller("t", "acme", ("any",))).jobs
    (job,) = tenant.submit([JobRequest(target="any", args=["Paint it"])])
    fleet.settle(*fleet.claim(), "failed", session=SESSION, **ASKS)
    assert fleet.job(tenant.reply(job.id, "Blue").id).handler == "code"


def test_bad_replies_are_refused_and_change_nothing(fleet, jobs):
    plain = fleet.add(target="plain")
    fleet.drain()
    job = ask(fleet, tenant="acme")
    with pytest.raises(UsageError, match="no agent's job"):
        jobs.reply(plain, "Hello")
    with pytest.raises(UsageError, match="Say what"):
        jobs.reply(job, " \n")

    def as_tenant(name, *handlers):
        return Service(fleet.store, FleetPolicy()).acting_for(Caller("t", name, handlers)).jobs

    with pytest.raises(NoSuchJob):
        as_tenant("other", "code").reply(job, "Blue")
    with pytest.raises(Forbidden):
        as_tenant("acme").reply(job, "Blue")
    assert fleet.job(job).receipt.needs_person
    assert fleet.job(as_tenant("acme", "code").reply(job, "Blue").id).tenant == "acme"


def test_a_host_keeps_its_name_with_its_folder(tmp_path, monkeypatch):
    name = name_host(tmp_path / "one")
    monkeypatch.setattr("socket.gethostname", lambda: "renamed")
    assert name_host(tmp_path / "one") == name != name_host(tmp_path / "two")


def test_earlier_jobs_are_kept_until_the_last_reply_has_ended(fleet, jobs):
    def kept_after_a_month():
        fleet.clock.advance(days=30)
        fleet.pass_time(2)
        return fleet.store.redis.exists(f"rq:job:{job}", f"rq:job:{first}")

    job = ask(fleet)
    first = jobs.reply(job, "Blue").id
    fleet.settle(*fleet.claim(), session=SESSION)
    jobs.reply(job, "No, red")
    park(fleet)
    assert (kept_after_a_month(), fleet.job(job).reply) == (2, first)
    fleet.settle(*fleet.claim(), session=SESSION)
    assert kept_after_a_month() == 0
    assert fleet.leaks() == []


def test_a_reply_that_tells_the_story_is_sent_once_for_its_key(fleet, jobs):
    job = add(fleet)
    jobs.cancel(job)
    assert jobs.reply(job, "Blue", key="k").id == jobs.reply(job, "Blue", key="k").id
