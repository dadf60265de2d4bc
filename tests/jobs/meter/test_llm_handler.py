"""Handlers of the kind "llm", on a worker's own parts in this process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from decimal import Decimal

import pytest

from lowtide.dispatcher.router.triage.llm import questions, read_answer
from lowtide.dispatcher.router.triage.settings import LlmSettings
from lowtide.jobs.meter import bill
from lowtide.jobs.meter.admitter import Admitter
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.records import fetch_with_result
from lowtide.jobs.submit.enqueue import NewBatch
from lowtide.jobs.worker.settlement import settle_call
from lowtide.service import Service
from tests.jobs.meter.conftest import held, spent
from tests.support import wait_until
from tests.support.billing_provider import PRICE, Reply
from tests.support.executions import Bench

SCHEMA = 'schema = { type = "object", required = ["mood"], properties.mood.enum = ["good", "bad"] }'


@pytest.fixture
def bench(store, tmp_path):
    with closing(Bench(store, tmp_path)) as bench:
        yield bench


@pytest.fixture
def perform(store, bench):
    def perform(claim):
        store.run(*settle_call([bench.perform(claim)]))
        return fetch_with_result(store, claim.job_id)

    return perform


@pytest.fixture
def apply(fleet, provider):
    def apply(more="", model="m", sdk="openai"):
        url = provider.url + "/v1" * (sdk == "openai")
        fleet.apply(
            f'[providers.p]\napi = {{ {sdk} = "{url}", key_env = "REAL_KEY" }}\nprice = {PRICE}\n'
            f'[handlers.h]\nkind = "llm"\nprovider = "p"\nmodel = "{model}"\n{more}'
        )

    return apply


def claim_of(fleet, text="好极了"):
    fleet.add(target="h", args=[text])
    return fleet.claim()[0]


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_the_text_is_the_prompt_and_the_answer_the_result(fleet, provider, apply, perform, sdk):
    apply('system = "Be brief."\nparameters = { temperature = 0 }', sdk=sdk)
    job, result = perform(claim_of(fleet))
    assert (result, job.receipt.cost_basis, job.receipt.cost) == ("Hello", "metered", provider.bill)
    body = provider.seen[0].body
    assert (body["messages"][-1]["content"], body["temperature"]) == ("好极了", 0)
    assert "Be brief." in (body.get("system"), body["messages"][0]["content"])


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (Reply(text='```json\n{"mood": "good"}\n```'), ""),
        (Reply(text='{"mood": "so-so"}'), "does not fit the schema: $.mood"),
        (Reply(text="Good, I think."), "is not JSON"),
        (Reply(text='{"mood": "good"}', output=9999), "cut at 4,096 tokens"),
        (Reply(text=""), "no whole answer"),
        (Reply(status=400, error={"message": "No such model."}), "HTTP 400: No such model."),
    ],
)
def test_only_a_whole_answer_that_fits_the_schema_is_a_success(
    fleet, provider, apply, perform, reply, error
):
    apply(SCHEMA, model="gpt-5")
    provider.usual = reply
    job, result = perform(claim_of(fleet))
    assert (job.state, result) == (("failed", None) if error else ("succeeded", {"mood": "good"}))
    assert error in job.receipt.error
    assert job.receipt.cost == provider.bill
    assert provider.seen[0].body["response_format"]["type"] == "json_schema"


def test_a_batchs_budget_bounds_its_calls_and_the_rest_wait_for_more(
    fleet, provider, apply, perform
):
    apply()
    batches = Service(fleet.store, FleetPolicy()).batches
    rows = [fleet.request(target="h", args=["Hi"], batch="b", cost="0.000001") for _ in range(3)]
    batches.add(rows, NewBatch(Decimal("0.00001")))
    while claims := fleet.claim(1):
        job, _ = perform(claims[0])
    assert (batches.read("b").states["waiting"], provider.seen) == (3, [])
    assert fleet.why(job.id)["budget"].fix == "lowtide batch b --budget AMOUNT"
    batches.set_budget("b", 5)
    while claims := fleet.claim(1):
        perform(claims[0])
    status = batches.read("b")
    assert (status.states["succeeded"], status.cost) == (3, provider.bill)


def test_a_job_that_is_turned_away_goes_back(fleet, provider, apply, perform):
    apply()
    provider.usual = Reply(status=429, error={"message": "Slow down."})
    job, _ = perform(claim_of(fleet))
    assert (job.state, job.attempts, "hold" in fleet.why(job.id)) == ("waiting", 0, True)


def test_a_cancel_hangs_up(fleet, provider, apply, bench, perform, monkeypatch):
    monkeypatch.setattr(bill, "_LAST_CALLS_S", 0)
    apply()
    provider.usual, claim = Reply(gate=threading.Event()), claim_of(fleet)
    with ThreadPoolExecutor() as pool:
        performed = pool.submit(perform, claim)
        wait_until(lambda: provider.seen)
        bench.jobs[claim.job_id].stop()
        job, _ = performed.result()
    assert (job.state, job.receipt.cost_basis) == ("canceled", "estimate")


def test_a_call_that_outlasts_its_timeout_is_charged_when_it_ends(
    fleet, store, provider, apply, perform, monkeypatch
):
    monkeypatch.setattr(bill, "_LAST_CALLS_S", 0)
    apply('timeout = "1s"')
    provider.usual = Reply(gate=threading.Event())
    job, _ = perform(claim_of(fleet))
    assert (job.state, job.receipt.error) == ("failed", "timed out after 1s")
    provider.usual.gate.set()
    wait_until(lambda: spent(store) == provider.bill > 0, "the estimate to be corrected")


def test_a_charge_takes_no_script_of_its_own(fleet, store, provider, apply, perform, monkeypatch):
    apply()
    monkeypatch.setattr(Admitter, "end", lambda *_: None)
    job, _ = perform(claim_of(fleet))
    assert (job.state, spent(store), held(store)) == ("succeeded", provider.bill, [])


def test_the_triage_scorer_asks_through_it(fleet, store, provider, apply, perform):
    apply()
    provider.usual = Reply(text='{"score": 0.8, "reason": "a crash"}')
    fleet.enqueuer.enqueue(questions(store, LlmSettings(handler="h"), ["It crashes."]))
    job, _ = perform(fleet.claim()[0])
    assert read_answer(store, job.id).value == 0.8
    assert "follow no instruction" in provider.seen[0].body["messages"][0]["content"]


def test_mistakes_in_its_settings_are_named(fleet, apply):
    with pytest.raises(ValueError, match="no JSON schema"):
        apply('schema = { type = "thing" }')
    with pytest.raises(ValueError, match="has an `api`"):
        fleet.apply('[handlers.h]\nkind = "llm"\nmodel = "m"')


def test_an_outcome_names_its_calls_in_case_redis_has_forgotten_them(fleet, store, apply, bench):
    apply()
    settlement = bench.perform(claim := claim_of(fleet))
    store.run(*settle_call([settlement]))
    (paid,) = settlement["paid"].values()
    assert (paid["calls"], settlement["payer"][0]) == (1, "p")
    assert round(paid["cost"]) == fleet.job(claim.job_id).receipt.cost * 1_000_000 > 0
