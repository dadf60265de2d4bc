"""What a provider's refusals do to `llm` jobs, through the whole meter."""

import socket

import pytest
from aiohttp import web

from tests.jobs.meter import test_llm_handler
from tests.jobs.meter.test_llm_handler import SCHEMA, claim_of
from tests.support.billing_provider import Reply

apply, bench, perform = test_llm_handler.apply, test_llm_handler.bench, test_llm_handler.perform


@pytest.mark.parametrize(
    ("sdk", "field", "then"),
    [("openai", "response_format", {"type": "json_object"}), ("anthropic", "output_config", None)],
)
def test_a_schema_that_is_refused_is_left_out_from_then_on(
    fleet, provider, apply, perform, sdk, field, then
):
    apply(SCHEMA, sdk=sdk)
    provider.script = [Reply(status=400, error={"message": "That type is unavailable now"})]
    provider.usual = Reply(text='{"mood": "good"}')
    assert [perform(claim_of(fleet))[1] for _ in range(2)] == [{"mood": "good"}] * 2
    first, *later = (seen.body.get(field) for seen in provider.seen)
    assert "'required': ['mood']" in str(first) and later == [then, then]


@pytest.mark.parametrize(("status", "jobs"), [(529, 1), (500, 3), (503, 3), (None, 1)])
def test_an_outage_holds_the_provider_and_fails_no_job(
    fleet, provider, apply, perform, monkeypatch, status, jobs
):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        if not status:
            monkeypatch.setattr(provider, "url", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        apply()
        provider.usual = Reply(status=status)
        ended = [perform(claim_of(fleet))[0] for _ in range(jobs)]
    assert {(job.state, job.attempts) for job in ended} == {("waiting", 0)}
    assert "on hold: outage" in fleet.why(ended[0].id)["hold"].detail


@pytest.mark.parametrize(
    ("message", "last"), [("Out of tea", "waiting"), ("Your prompt is too long", "failed")]
)
def test_three_unknown_refusals_hold_the_provider(fleet, provider, apply, perform, message, last):
    apply()
    provider.usual = Reply(status=400, error={"message": message})
    ended = [perform(claim_of(fleet))[0] for _ in range(3)]
    assert [job.state for job in ended] == ["failed", "failed", last]
    assert ("hold" in fleet.why(fleet.add())) == (last == "waiting")


@pytest.mark.parametrize(
    ("status", "headers", "lengths"),
    [(529, {}, [2, 4, 2]), (429, {}, [10, 20, 10]), (429, {"retry-after": "10"}, [10, 10, 10])],
)
def test_a_hold_of_unknown_length_grows_until_a_call_is_answered(
    fleet, provider, apply, perform, status, headers, lengths
):
    apply()
    refusal, held = Reply(status=status, headers=headers), []
    provider.script = [refusal, refusal, Reply(text=""), refusal]  # The answer fails its job.
    while provider.script:
        job, _ = perform(claim_of(fleet))
        if job.state == "waiting":
            held.append(fleet.why(job.id)["hold"].until.timestamp() - fleet.clock.us / 1e6)
            fleet.clock.advance(seconds=held[-1])
    assert held == pytest.approx(lengths)


def test_an_error_with_the_status_200_holds_too(fleet, provider, apply, perform, monkeypatch):
    said = {"error": {"code": 429, "message": "Provider returned error"}}
    respond = web.json_response
    monkeypatch.setattr(web, "json_response", lambda *_, **__: respond(said))
    apply()
    provider.usual = Reply(status=400)
    job, _ = perform(claim_of(fleet))
    assert job.state == "waiting" and "rate limited" in fleet.why(job.id)["hold"].detail


def test_a_first_call_waits_for_a_new_day_and_buys_no_cut_answer(fleet, provider, apply, perform):
    apply("cost = 0.001\n[providers.p.budget]\ndaily = 1")
    fleet.add(cost="0.98")
    fleet.settle(fleet.claim()[0], cost="0.98")
    provider.usual = Reply(output=3000)
    job, _ = perform(claim_of(fleet))
    assert (job.state, provider.bill) == ("waiting", 0)
    assert fleet.why(job.id)["budget"].until
    fleet.clock.advance(days=1)
    assert perform(fleet.claim()[0])[1] == "Hello"
