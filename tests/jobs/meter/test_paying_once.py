"""Provider batches and the journal after a restore, a retry, or a move to another provider."""

# ruff: noqa: F811

import pytest

from lowtide.jobs.control.control import Edit, cancel, edit, retry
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
