"""Provider batches and the journal after a restore, a retry, or a move to another provider."""

# ruff: noqa: F811

import pytest

from lowtide.jobs.control import control
from lowtide.jobs.control.control import Edit, cancel, edit, retry
from lowtide.jobs.kinds import llm
from lowtide.jobs.model import payload
from lowtide.jobs.worker.settlement import settle_call
from lowtide.store import keys
from tests.jobs.meter.conftest import held
from tests.jobs.meter.test_half_price import add  # noqa: F401
from tests.jobs.meter.test_provider_batches import both, night, provider, sdk  # noqa: F401
from tests.support.batch_provider import PRICE, Fate


def set_back(night):
    night.clock.advance(seconds=10)
    night.store.redis.hset(keys.SETBACK, "at_us", night.clock.us + 1)


@pytest.mark.parametrize("state", ["cancelled", "expired", "failed"])
def test_jobs_of_a_batch_that_ended_in_the_time_that_redis_lost_may_have_run(night, state):
    night.provider.script = [Fate(share=0)]
    night.add(1)
    night.run(2, 1)
    night.provider.created[0].state = state
    set_back(night)
    night.run(5, 2, 2, 2)
    assert (night.states(), night.provider.paid) == (["unknown"], {})
    assert held(night.store) == []


def test_those_of_a_batch_that_was_seen_at_work_since_cannot_have(night):
    night.provider.script = [Fate(share=0)]
    night.add(1)
    night.run(2)
    set_back(night)
    night.run(1)
    night.provider.created[0].state = "cancelled"
    night.run(5, 2, 2, 2)
    assert (night.states(), night.provider.paid) == (["succeeded"], {"row 0 ": 1})


def canceled_in_a_batch(night, add, kind):
    """Another job keeps that provider batch going, which bills both in ten minutes."""
    night.provider.script = [Fate(after_s=600)]
    if kind == "llm":
        job_id, _ = (night.fleet.add(target="h", args=[text]) for text in ("Hi", "Ho"))
    else:
        job_id, _ = (add("in_turn", text, 1) for text in ("Hi", "Ho"))
    night.run(2)
    cancel(night.store, job_id)
    night.work()
    return job_id


def check_paid(night, job_id, times=1):
    assert (night.fleet.job(job_id).state, night.provider.paid["Hi"]) == ("succeeded", times)
    night.check_books()
    night.check_clean()


@both
def test_a_model_call_that_was_canceled_and_billed_is_retried_for_nothing(night, add):
    job_id = canceled_in_a_batch(night, add, "llm")
    night.run(600)
    retry(night.store, job_id)
    night.run(2, 1)
    check_paid(night, job_id)


@pytest.mark.parametrize("kind", ["llm", "function"])
def test_a_retry_waits_for_the_call_that_is_still_out(night, add, kind):
    job_id = canceled_in_a_batch(night, add, kind)
    retry(night.store, job_id)
    night.run(2, 1, 100)
    assert "provider batch" in night.fleet.why(job_id)["delayed"].detail
    night.run(600, 60)
    check_paid(night, job_id)


def test_a_batched_answer_that_failed_its_job_is_not_replayed(night):
    job_id = night.fleet.add(target="h", args=["Hi"])
    night.run(2)
    [(_, reply)] = night.provider.created[0].results.values()
    reply["choices"][0]["finish_reason"] = "content_filter"
    night.run(1)
    retry(night.store, job_id)
    night.run(2, 1)
    check_paid(night, job_id, times=2)
    assert night.provider.standard_calls == 0


@pytest.fixture
def two_providers(night, add):
    """The function `f` and the model call `h` are at p, and `f2` and `h2` at q."""
    function = 'kind = "function"\nfunction = "tests.jobs.meter.conversations.in_turn"\n'
    function += 'idempotent = true\nby = "3h"\n'
    night.apply(
        f"[providers.q]\napi = {night.provider.api('openai')}\nprice = {PRICE}\ntiers.batch = 0.5\n"
        f'[handlers.f]\n{function}provider = "p"\n[handlers.f2]\n{function}provider = "q"\n'
        '[handlers.h2]\nkind = "llm"\nprovider = "q"\nmodel = "m"\nby = "3h"'
    )


def until_back_in_line(night, job_id):
    night.run(2)
    while night.fleet.job(job_id).state != "waiting":
        if claims := night.fleet.claim(1):
            night.store.run(*settle_call([night.bench.perform(claims[0])]))
        else:
            night.clock.advance(seconds=1)
            night.carry()


@pytest.mark.parametrize("change", ["provider", "text"])
def test_answers_to_what_a_function_asked_before_a_change_do_not_keep_it_from_batching(
    night, two_providers, change
):
    job_id = night.fleet.add(target="f", args=["Hi"])
    until_back_in_line(night, job_id)
    if change == "provider":
        edit(night.store, job_id, Edit(to="f2"))
    else:
        cancel(night.store, job_id)
        data = payload.encode(payload.HANDLER, ["Ho"], {})
        control._act(night.store, job_id, "retry", title="Ho", **{control.RAW: [data]})
    night.run(*[2, 1] * 3)
    assert (night.fleet.job(job_id).state, night.provider.standard_calls) == ("succeeded", 0)
    assert night.fleet.leaks() == []


@pytest.mark.parametrize("change", ["provider", "retry"])
def test_a_job_that_batches_have_failed_tries_them_again_after(night, two_providers, change):
    night.provider.script = [Fate(create="403")]
    job_id = night.fleet.add(target="h", args=["Hi"])
    night.work()
    night.clock.advance(seconds=2)
    night.carry()
    night.store.run(*settle_call([night.bench.perform(night.fleet.claim(1)[0])]))
    if change == "provider":
        edit(night.store, job_id, Edit(to="h2"))
    else:
        cancel(night.store, job_id)
        retry(night.store, job_id)
    night.run(2, 1)
    assert (night.fleet.job(job_id).state, night.provider.standard_calls) == ("succeeded", 0)


def test_a_forgotten_call_at_another_provider_makes_its_job_unknown(night):
    night.apply(
        '[providers.own]\n[handlers.f]\nkind = "function"\nprovider = "own"\n'
        'function = "tests.jobs.meter.conversations.in_turn"\nother_providers = ["p"]'
    )
    job_id = night.fleet.add(target="f", provider="own", args=["Hi"], idempotent=True, by="3h")
    night.fleet.settle(night.fleet.claim()[0], "tracking")
    night.store.run(*settle_call([night.bench.perform(night.fleet.claim()[0])]))
    assert night.fleet.job(job_id).state == "unknown"
    night.check_books()


@both
@pytest.mark.parametrize("sends_first", [False, True])
def test_a_batched_answer_comes_back_with_or_without_the_schema(night, monkeypatch, sends_first):
    night.apply(handler='schema = { type = "string" }')
    monkeypatch.setattr(llm._Asker, "sends_schema", sends_first)
    job_id = canceled_in_a_batch(night, None, "llm")
    night.run(600)
    monkeypatch.setattr(llm._Asker, "sends_schema", not sends_first)
    retry(night.store, job_id)
    night.run(2, 1)
    assert "is not JSON" in night.fleet.job(job_id).receipt.error  # so it has read the answer
    assert night.provider.paid["Hi"] == 1


@pytest.mark.parametrize("kind", ["llm", "function"])
def test_an_answer_that_arrives_after_a_fresh_retry_is_not_replayed(night, add, kind):
    job_id = canceled_in_a_batch(night, add, kind)
    retry(night.store, job_id, fresh=True)
    night.clock.advance(seconds=600)
    night.carry()
    assert night.provider.paid["Hi"] == 1
    night.run(2, 1)
    check_paid(night, job_id, times=2)


def test_an_answer_that_arrives_after_a_move_does_not_keep_its_job_from_batching(
    night, two_providers
):
    night.provider.script = [Fate(after_s=600)]
    job_id, _ = (night.fleet.add(target="f", args=[text, 2]) for text in ("Hi", "Ho"))
    night.run(2)
    cancel(night.store, job_id)
    night.work()
    retry(night.store, job_id)
    edit(night.store, job_id, Edit(to="f2"))
    night.run(600, 60, *[2, 1] * 2)
    assert (night.fleet.job(job_id).state, night.provider.standard_calls) == ("succeeded", 0)


@both
def test_a_batch_is_canceled_at_its_margin_while_no_slot_is_free(night):
    night.provider.usual = Fate(share=0)
    night.add(1)
    night.run(2)
    night.clock.advance(minutes=150)
    night.carry()
    assert night.provider.created[0].state == "cancelling"


@pytest.mark.parametrize("kind", ["llm", "function"])
def test_a_cancel_ends_a_job_and_its_batch_while_no_slot_is_free(night, add, kind):
    night.provider.usual = Fate(share=0)
    job_id = night.add(1)[0] if kind == "llm" else add("in_turn", "Hi")
    night.run(2)
    assert cancel(night.store, job_id, by="ada").receipt.error == "canceled by ada"
    night.carry()
    assert night.provider.created[0].state == "cancelling"
    night.run(2)
    assert (night.fleet.job(job_id).state, night.provider.bill) == ("canceled", 0)
    night.check_books()
    night.check_clean()
