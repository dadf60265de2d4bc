"""The manual's async Python and its FastAPI app, run as they are printed, with the real SDK."""

import asyncio
from datetime import date
from decimal import Decimal
from importlib import import_module

import httpx
from fastapi.testclient import TestClient

from tests.support import ROOT
from tests.support.billing_provider import KEY, BillingProvider
from tests.testing.test_examples import OCR, example, run


def source(name):
    return (ROOT / "docs/examples/summaries" / name).read_text(encoding="utf-8")


def build(start):
    return start(source("lowtide.toml"), work=source("work.py"), app=source("app.py"))


def test_waves_of_requests_share_one_sdk_client_and_are_billed_as_the_provider_bills(
    start, monkeypatch
):
    monkeypatch.setenv("REAL_KEY", KEY)
    fleet = build(start)
    fleet.slots = 10

    async def wave(name):
        transport = httpx.ASGITransport(import_module("app").app)
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as web:
            bodies = [{"url": f"{name} {n}", "text": "A long text."} for n in range(10)]
            posts = (
                web.post("/summaries?wait=60", json=body, headers={"customer": name})
                for body in bodies
            )
            return [reply.json()["text"] for reply in await asyncio.gather(*posts)]

    with BillingProvider() as provider:
        api = f'{{ openai = "{provider.url}/v1", key_env = "REAL_KEY" }}'
        fleet.apply(f"[providers.openai]\napi = {api}\nrequests_per_minute = 1_000_000")
        for name in ("acme", "bolt"):
            with fleet.working():
                assert asyncio.run(wave(name)) == ["Hello"] * 10
    spent = {row["tenant"]: row["cost"] for row in fleet.client.spend(by="tenant")}
    assert spent == {"acme": provider.bill / 2, "bolt": provider.bill / 2}
    assert len(provider.seen) == 20


def test_the_pages_own_tests_pass(start):
    fleet = build(start)
    page = run(source("test_app.py"))
    for _ in page.model.__wrapped__(fleet):
        page.test_a_paused_customer_is_told_why(fleet)
        fleet.client.resume(tenant="acme")
        page.test_a_summary_is_paid_for_once(fleet)
        page.test_a_customer_signs_up_is_billed_and_is_forgotten(fleet)


def test_every_route_answers_bad_input_with_its_cause(start):
    build(start)
    web = TestClient(import_module("app").app)
    for reply in (web.put("/customers/a b"), web.get("/customers/acme/bill?month=a b")):
        assert reply.status_code == 400 and "'a b' is no" in reply.json()["detail"]


def test_taking_jobs_as_they_complete(start, capsys):
    with start(myapp=OCR).working():
        asyncio.run(run(example("docs/python.md", "as_completed")).read_all("ab"))
    assert sorted(capsys.readouterr().out.splitlines()) == ["text of a", "text of b"]


def test_a_typed_function(start):
    with start(myapp=example("docs/python.md", "class Invoice")).working():
        myapp = import_module("myapp")
        assert myapp.with_tax(myapp.Invoice(due=date.today(), total=10)).total == Decimal(12)
