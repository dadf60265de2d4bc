"""History is added to, decisions are audited, and a wrong charge can be taken back."""

from datetime import timedelta
from decimal import Decimal

import pytest

from lowtide.admission.audit import read_audit
from lowtide.admission.scope import Scope
from lowtide.admission.usage import Usage
from lowtide.dispatcher.receipts.wording import explanation
from lowtide.jobs.control import control
from lowtide.jobs.control.control import Seen, WrongState
from lowtide.jobs.control.resume import resume
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.query.events import read_events
from lowtide.service.caller import Caller
from lowtide.store import keys
from tests.support.calls import admit, end

PRICED = 'lease = "2s"\n[providers.p]\ndefault_cost = 0.25\nbudget = { monthly = 100 }\n'


@pytest.fixture
def job(fleet):
    fleet.apply(PRICED)
    return fleet.add()


def run(fleet, state, seconds=0, **outcome):
    (claim,) = fleet.claim()
    fleet.clock.advance(seconds=seconds)
    fleet.settle(claim, state, **outcome)


def story(fleet, job):
    return [(e.event, e.state, e.cost and float(e.cost)) for e in fleet.job(job).history]


def ledger(store, prefix):
    return {
        (key.decode().removeprefix(prefix), field.decode()): int(amount)
        for key in store.redis.scan_iter(f"{prefix}*")
        for field, amount in store.redis.hgetall(key).items()
        if not field.startswith(b"tenant:")
    }


def test_resolving_keeps_what_the_job_said_and_how_long_it_took(fleet, store, job):
    run(fleet, "failed", 8, error="blocked: which key?", output="Half done", needs_person=True)
    before = fleet.job(job).receipt
    fleet.clock.advance(minutes=10)
    control.resolve(store, job, "succeeded", by="ada")
    for receipt in (fleet.job(job).receipt, read_events(store)[-1].receipt):
        assert (receipt.state, receipt.needs_person) == ("succeeded", False)
        assert (receipt.error, receipt.summary) == ("blocked: which key?", "Half done")
        assert (receipt.duration, receipt.ended_at) == (timedelta(seconds=8), before.ended_at)
        assert (receipt.resolved_by, receipt.issued_at) == ("ada", store.now())
        assert explanation(receipt)[-1] == "resolved as succeeded by ada"
    assert story(fleet, job) == [("ran", "failed", 0.25), ("resolve", "succeeded", None)]


def test_each_execution_keeps_its_times_cost_workspace_and_error(fleet, store, job):
    run(fleet, "put_back", cost=0, error="429", hold=Hold("rate_limited", 0))
    run(fleet, "failed", 3, cost=1, error="first", details={"workspace": "/a"}, retry_in_ms=0)
    run(fleet, "failed", 4, cost=2, error="second", details={"workspace": "/b"})
    control.retry(store, job, by="ada")
    run(fleet, "succeeded", 5, cost=4, output="done")
    assert [entry.describe() for entry in fleet.job(job).history] == [
        "put back, took 0s, cost 0.00: 429",
        "failed, took 3s, cost 1.00, in /a: first",
        "failed, took 4s, cost 2.00, in /b: second",
        "retry by ada",
        "succeeded, took 5s, cost 4.00: done",
    ]
    seen = Caller("acme", "default").view(fleet.job(job)).history
    assert {(entry.workspace, entry.worker, entry.by) for entry in seen} == {(None, None, None)}


def test_a_late_report_fills_in_its_own_execution(fleet, store, job):
    (lost,) = fleet.claim()
    fleet.pass_time(4)
    control.retry(store, job)
    run(fleet, "succeeded", cost=2)
    assert story(fleet, job)[0] == ("ran", "unknown", 0.25)
    fleet.settle(lost, "failed", cost=1, details={"workspace": "/a"})
    assert story(fleet, job) == [
        ("ran", "failed", 1),
        ("retry", None, None),
        ("ran", "succeeded", 2),
    ]
    assert (fleet.job(job).state, fleet.job(job).history[0].workspace) == ("succeeded", "/a")


def test_a_long_history_is_bounded_and_still_adds_up(fleet, store, job):
    for _ in range(110):
        run(fleet, "failed", cost="0.01", retry_in_ms=0)
    history = fleet.job(job).history
    assert (len(history), history[0].event) == (100, "left_out")
    assert sum(entry.cost for entry in history) == Decimal("1.10")


def test_decisions_are_audited_once_each(fleet, store, job):
    control.cancel(store, job, by="ada")
    control.cancel(store, job, by="bob")
    control.retry(store, job, by="cy")
    run(fleet, "unknown")
    control.resolve(store, job, "failed", by="di")
    told = [(e.action, e.by) for e in read_audit(store) if e.scope == f"job:{job}"]
    assert told == [("cancel", "ada"), ("retry", "cy"), ("resolve", "di")]


def test_a_decision_on_a_stale_view_does_nothing(fleet, store, job):
    run(fleet, "unknown")
    saw = fleet.job(job)
    control.resolve(store, job, "failed")
    for seen in (Seen(if_state=saw.state), Seen(if_version=saw.version)):
        with pytest.raises(WrongState, match="has changed since you saw it: its state is failed"):
            control.retry(store, job, seen=seen)
    saw = fleet.job(job)
    control.retry(store, job, seen=Seen(saw.state, saw.version))
    run(fleet, "failed")
    with pytest.raises(WrongState, match="has changed"):
        control.retry(store, job, seen=Seen(saw.state, saw.version))


@pytest.mark.parametrize("tokens", [1_790_000_000, 10**12])
def test_an_absurd_count_of_tokens_holds_for_an_hour_or_until_lifted(fleet, store, tokens):
    fleet.apply("[providers.p]\ntokens_per_minute = 10_000")
    for lift in (
        lambda _: resume(store, Scope.of("p", None, None)),
        lambda job: control.correct(store, job, tokens=500),
        lambda _: fleet.clock.advance(hours=1),
    ):
        wrong = fleet.add()
        run(fleet, "succeeded", tokens=tokens)
        waiting = fleet.add()
        assert fleet.why(waiting)["tokens"].until == store.now() + timedelta(hours=1)
        assert fleet.provider().backlog
        lift(wrong)
        run(fleet, "succeeded")


def test_a_correction_reaches_the_days_and_rows_that_were_charged(fleet, store, job):
    first = store.now().date().isoformat()
    run(fleet, "failed", usage=Usage(Decimal(9000), 10**9, model="big"))
    control.retry(store, job)
    assert "budget" in fleet.why(job)
    fleet.clock.advance(days=1)
    control.correct(store, job, cost=Decimal(1), tokens=70, reason="cents", by="ada")
    run(fleet, "succeeded")
    second = store.now().date().isoformat()
    control.correct(store, job, cost=Decimal("1.25"))

    assert ledger(store, keys.CHARGES) == {
        (first, "cost p default default  standard big"): 1_000_000,
        (first, "tokens p default default  standard big"): 70,
        (second, "cost p default default  standard "): 250_000,
    }
    assert ledger(store, keys.SPENT) == {
        (first, "provider:p"): 1_000_000,
        (second, "provider:p"): 250_000,
        (first[:7], "provider:p"): 1_250_000,
    }
    record = fleet.job(job)
    assert (record.cost, record.receipt.tokens) == (Decimal("1.25"), 70)
    assert record.receipt.cost_basis == "reported"
    assert sum(entry.cost or 0 for entry in record.history) == record.cost
    entry = next(e for e in read_audit(store) if e.action == "correct")
    assert (entry.by, entry.reason) == (
        "ada",
        "cost 9000.00 -> 1.00, tokens 1000000000 -> 70: cents",
    )


def test_late_reports_do_not_undo_a_correction(fleet, store, job):
    (claim,) = fleet.claim()
    admit(store, "call", 2, claim)
    with pytest.raises(WrongState, match="still running"):
        control.correct(store, job, cost=Decimal(0))
    fleet.pass_time(4)
    control.correct(store, job, cost=Decimal(3))
    end(store, "call", 0.5)
    assert fleet.settle(claim, cost=0) == "succeeded"
    assert set(ledger(store, keys.SPENT).values()) == {3_000_000}
    assert fleet.job(job).cost == 3


def test_the_api_takes_a_version_and_a_correction_from_operators(fleet, store, client_of):
    job = fleet.add(provider="default", tenant="acme")
    run(fleet, "failed", cost=5)
    operator, path = client_of("ana"), f"/api/v1/jobs/{job}"
    version = operator.get(path).json()["version"]
    assert client_of("acme").post(f"{path}/correct", json={"cost": 0}).status_code == 403
    fixed = operator.post(f"{path}/correct", json={"cost": 0.5}).json()
    assert [entry["cost"] for entry in fixed["history"]] == [5, -4.5]
    assert operator.post(f"{path}/retry", json={"if_version": version}).status_code == 409
    assert operator.post(f"{path}/retry", json={"if_version": fixed["version"]}).is_success
    assert "cost 5.00 -&gt; 0.50" in operator.get(f"/jobs/{job}").text


def test_the_commands(project):
    project.apply("[providers.default]\ndefault_cost = 9")
    job = project.json("add", "--", "false")["id"]
    project.run("worker", "--burst")
    assert "cost 9.00 -> 0.10" in project.run("correct", job, "--cost", "0.1").stdout
    assert "has changed" in project.run("retry", job, "--if-state", "unknown", status=1).stderr
    shown = project.run("show", job).stdout
    assert "history" in shown and "correct by" in shown
