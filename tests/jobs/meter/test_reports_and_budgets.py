"""What jobs report: how it is charged, and where a budget stops them."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import UTC
from decimal import Decimal

import pytest

import lowtide
from lowtide.admission.spending import read_spending
from lowtide.jobs.worker.settlement import settle_call
from tests.jobs.meter.conftest import held, spent
from tests.support.billing_provider import PRICE
from tests.support.executions import Bench

CALL = {"model": "m", "max_tokens": 100, "messages": [{"role": "user", "content": "Hi"}]}


def steps(*steps):
    """Each is a report, or "call"; or "retell", for a report of the last call's tokens."""
    for step in steps:
        with suppress(Exception):
            if step == "call":
                api = lowtide.current_job().api.openai
                url, key = f"{api['base_url']}/chat/completions", {"x-api-key": api["api_key"]}
                request = urllib.request.Request(url, json.dumps(CALL).encode(), key)
                with urllib.request.urlopen(request) as reply:
                    used = json.load(reply)["usage"]
            elif step == "retell":
                given, written = used["prompt_tokens"], used["completion_tokens"]
                lowtide.report(input_tokens=given, output_tokens=written, model="m")
            else:
                lowtide.report(**step)
    return "done"


@pytest.fixture
def run(fleet, store, tmp_path):
    """Runs jobs side by side, and gives their records."""

    def run(settings, *what, jobs=1, isolation="thread", **options):
        handler = f'kind = "function"\nfunction = "{__name__}.steps"\nprovider = "p"\n'
        fleet.apply(f"[handlers.h]\n{handler}passes_api = true\n[providers.p]\n{settings}")
        ids = fleet.add_many(jobs, target="h", args=list(what), **options)
        with (
            closing(Bench(store, tmp_path, isolation=isolation)) as bench,
            ThreadPoolExecutor(jobs) as pool,
        ):
            store.run(*settle_call(list(pool.map(bench.perform, fleet.claim()))))
        assert held(store) == []
        return [fleet.job(job_id) for job_id in ids]

    return run


def by_model(store):
    found = read_spending(store, [store.now().astimezone(UTC).date()], "model")
    return {model: str(used.cost.normalize()) for model, used in found.items() if used.cost}


@pytest.mark.parametrize(
    ("budget", "isolation", "jobs", "words"),
    [
        ("budget = { daily = 1 }", "process", 2, "the daily budget of provider p"),
        ("budget = { daily = 1 }", "thread", 4, "the daily budget of provider p"),
        ('[tenants."*"]\nbudget = { monthly = 1 }', "thread", 4, "monthly budget of tenant"),
    ],
)
def test_a_budget_stops_each_job_at_its_first_report_past_it(
    run, store, budget, isolation, jobs, words
):
    work = [{"cost": 0.25}] * 30
    ended = run(f"default_cost = 0.05\n{budget}", *work, jobs=jobs, isolation=isolation)

    assert 1 < spent(store) <= 1 + jobs * Decimal("0.25")
    for job in ended:
        assert job.state == "failed"
        assert words in job.receipt.error


def test_a_job_may_use_a_budget_to_the_last(run):
    (job,) = run("default_cost = 0.05\nbudget = { daily = 1 }", *[{"cost": 0.25}] * 4)
    assert (job.state, job.receipt.cost) == ("succeeded", 1)


@pytest.mark.parametrize(
    ("reports", "expected"),
    [
        (
            [{"cost": 0.02, "tokens": 10, "model": "c"}, {"cost": 0.03, "tokens": 9, "model": "d"}],
            {"c": "0.02", "d": "0.03"},
        ),
        ([{"cost": 8, "model": "c"}], {"c": "8"}),
        ([{"cost": 0.01}, {"output_tokens": 10**6}], {None: "5.01"}),
        ([{"cost": 0.01, "output_tokens": 10**6}], {None: "0.01"}),
        (
            [{"cost": 1, "model": "c"}, {"input_tokens": 10**6, "model": "c"}, {"cost": 3}],
            {"c": "2", None: "3"},
        ),
    ],
)
def test_each_report_is_charged_under_its_model(run, store, reports, expected):
    run("price = { input = 1, output = 5 }", *reports)
    assert by_model(store) == expected


def test_tokens_without_a_price_hide_neither_the_others_nor_the_estimate(run, store):
    settings = "default_cost = 3\nmodels.c.price = { input = 1, output = 1 }"
    run(settings, {"tokens": 10**6, "model": "c"}, {"tokens": 5, "model": "d"})
    assert by_model(store) == {"c": "1", None: "2"}


def test_a_metered_job_pays_the_larger_of_the_two_counts(run, store, provider):
    metered = f"api = {provider.api}\nprice = {PRICE}"
    (retold,) = run(metered, {"cost": 1}, "call", "retell", "call", "retell")
    assert retold.receipt.cost == 1 + provider.bill

    (more,) = run(metered, "call", {"cost": 0.5})
    assert more.receipt.cost == Decimal("0.5")

    (capped,) = run(metered, "call", {"cost": 0.5}, {"cost": 0.5}, max_cost="0.10")
    assert (capped.state, capped.receipt.cost) == ("failed", Decimal("0.5"))


def test_a_job_that_catches_the_refusal_of_its_first_call_waits(run, provider):
    limits = "budget = { daily = 1 }\ndefault_cost = 0"
    settings = f"api = {provider.api}\nprice = {PRICE}\n{limits}"
    run(settings, {"cost": 1})
    (job,) = run(settings, "call")
    assert (job.state, provider.bill) == ("waiting", 0)


def test_a_metered_job_that_makes_no_call_costs_nothing(run, provider):
    (job,) = run(f"api = {provider.api}\nprice = {PRICE}\ndefault_cost = 1")
    assert (job.state, job.receipt.cost) == ("succeeded", 0)


@pytest.mark.parametrize("max_cost", ["0", "0.05"])
def test_a_max_cost_does_not_lower_the_estimate(fleet, max_cost):
    fleet.apply("[providers.p]\nbudget = { daily = 1 }\ndefault_cost = 0.4")
    ids = fleet.add_many(3, max_cost=max_cost)
    assert len(fleet.drain()) == 2
    assert fleet.job(ids[0]).receipt.cost == Decimal("0.4")
    assert "budget" in fleet.why(ids[2])
