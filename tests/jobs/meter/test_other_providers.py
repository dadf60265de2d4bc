"""A job whose own provider is p, and which calls q too."""

import shutil
from decimal import Decimal
from pathlib import Path

import pytest
from pydantic import ValidationError

from lowtide import Client
from lowtide.admission.pause import pause
from lowtide.admission.scope import Scope
from lowtide.jobs.control.resume import resume
from lowtide.jobs.model.outcome import Hold
from tests.jobs.meter.conftest import held, spent
from tests.jobs.meter.test_metered_jobs import ended
from tests.support import calls, wait_until
from tests.support.billing_provider import KEY, PRICE, BillingProvider, Reply


def handler(name):
    return f"""
        [handlers.{name}]
        kind = "function"
        function = "work.{name}"
        provider = "p"
        other_providers = ["q"]
    """


def apply(fleet, q="", p=""):
    fleet.apply(f"[providers.p]\n{p}\n[providers.q]\n{q}\n{handler('both')}")


def test_real_sdks_are_each_charged_to_their_own_provider(project, server, provider):
    shutil.copy(Path(__file__).with_name("work.py"), project.folder)
    with BillingProvider() as other, Client(server.url) as client:
        project.apply(f"""
            [providers.p]
            api = {{ anthropic = "{provider.url}", key_env = "REAL_KEY" }}
            price = {PRICE}

            [providers.q]
            api = {{ openai = "{other.url}/v1", key_env = "OTHER_KEY" }}
            price = {PRICE}

            {handler("embed_and_answer")}
            {handler("call_by_name")}
        """)
        project.start_workers(1, "--slots", 1, env={"REAL_KEY": KEY, "OTHER_KEY": KEY})

        assert client.submit("embed_and_answer").wait(60) == "Hello"
        paths = [[seen.path for seen in it.seen] for it in (provider, other)]
        assert paths == [["/v1/messages"], ["/v1/embeddings"]]

        before = provider.bill + other.bill
        capped = ended(client.submit("embed_and_answer", args=[1000], max_cost=0.02))
        assert "the job's max_cost" in capped.error
        assert capped.cost == provider.bill + other.bill - before <= Decimal("0.02")

        assert client.submit("call_by_name", args=["q"]).wait(60) == "Hello"
        assert "`other_providers`" in ended(client.submit("call_by_name", args=["r"])).error
        at_p, at_q = (spent(project.store, f"provider:{name}") for name in "pq")
        assert (at_p, at_q) == (provider.bill, other.bill + Decimal("0.25"))
        assert spent(project.store, "tenant:default") == at_p + at_q

        other.usual = Reply(status=429, headers={"retry-after": "3600"})
        job = client.submit("embed_and_answer")
        (reason,) = wait_until(lambda: job.history and job.why(), "the hold")
        assert (reason.code, reason.scope) == ("hold", "provider:q")
        assert held(project.store) == []


def test_it_waits_while_another_of_its_providers_is_paused_and_holds_up_no_other_job(fleet, store):
    apply(fleet)
    pause(store, Scope.of("q"))
    job = fleet.add("both", target="both")
    fleet.add("plain")
    assert fleet.drain() == ["plain"]
    fleet.pass_time(1)
    assert fleet.why(job)["paused"].fix == "lowtide resume q"
    assert fleet.provider().backlog == {"paused": 1}
    resume(store, Scope.of("q"))
    assert (fleet.drain(), fleet.leaks()) == (["both"], [])


def test_it_waits_for_the_budget_that_refused_its_call(fleet, store, clock):
    apply(fleet, "budget = { daily = 1 }", "budget = { daily = 0.1 }\ndefault_cost = 0.01")
    calls.admit(store, "earlier", 0.7, provider="q")
    calls.end(store, "earlier", 0.7)
    job = fleet.add("both", target="both")
    (claim,) = fleet.claim()
    assert "blockers" in calls.admit(store, "call", 0.5, claim, provider="q")
    fleet.settle(claim, "put_back", cost=0, is_at_cap=True, needs=500_000)
    assert fleet.claim() == []
    assert fleet.why(job)["budget"].scope == "provider:q"
    clock.advance(days=1)
    assert fleet.drain() == ["both"]


def test_another_providers_outage_is_not_blamed_on_its_own(fleet, store):
    apply(fleet, p="breaker = { min_jobs = 1 }")
    jobs = fleet.add_many(3, target="both")
    for claim in fleet.claim():
        calls.admit(store, claim.job_id, 0.1, claim, provider="q")
        fleet.settle(
            claim, "put_back", hold=Hold("outage", 0), extra={"calls": [{"id": claim.job_id}]}
        )
    assert fleet.why(jobs[0])["hold"].scope == "provider:q"
    fleet.add("plain")
    assert fleet.drain() == ["plain"]


def test_an_unknown_provider_is_refused(fleet):
    with pytest.raises(ValidationError, match="there is no provider 'q'"):
        fleet.apply(f"[providers.p]\n{handler('both')}")
