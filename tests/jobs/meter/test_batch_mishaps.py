"""Provider batches that meet a cancel, a lost lease, missing results, or a Redis that forgot."""

# ruff: noqa: F811

import pytest

from lowtide.jobs.control.control import cancel
from lowtide.jobs.worker.settlement import settle_call
from lowtide.store import keys
from tests.jobs.meter.conftest import held
from tests.jobs.meter.test_half_price import add  # noqa: F401
from tests.jobs.meter.test_provider_batches import night, provider, sdk  # noqa: F401
from tests.support.batch_provider import Fate


def test_a_function_whose_results_are_missing_is_unknown_and_not_bought_again(night, add):
    night.provider.usual = Fate(late_polls=99)
    job_id = add("in_turn", "Hi", 1)
    night.run(2, 1, 3 * 3600, 60)
    job = night.fleet.job(job_id)
    assert (job.state, night.provider.paid) == ("unknown", {"Hi": 1})
    assert night.provider.created[0].id in job.receipt.error
    assert (held(night.store), night.fleet.leaks()) == ([], [])


def test_a_canceled_job_is_not_sent_while_no_slot_is_free_to_end_it(night):
    canceled, other = night.add(2)
    night.work()
    cancel(night.store, canceled)
    night.clock.advance(seconds=2)
    night.carry()
    night.run(1)
    assert night.states() == ["canceled", "succeeded"]
    assert night.provider.paid == {night.prompts[other]: 1}
    night.check_clean()


@pytest.mark.parametrize("sdk", ["anthropic"])
def test_after_a_setback_an_empty_list_does_not_show_that_nothing_was_sent(night):
    """It may have been collected and deleted in the time that Redis has lost."""
    night.provider.script = [Fate(create="lost")]
    night.add(1)
    night.run(2)
    night.provider.batches.clear()
    night.store.redis.hset(keys.SETBACK, "at_us", night.clock.us + 1)
    night.run(2, 601, 2, 2)
    assert (night.states(), len(night.provider.created)) == (["unknown"], 1)


@pytest.mark.parametrize("kind", ["llm", "function"])
def test_a_job_whose_place_in_a_batch_redis_has_forgotten_is_unknown(night, add, kind):
    job_id = night.add(1)[0] if kind == "llm" else add("in_turn", "Hi")
    night.fleet.settle(night.fleet.claim()[0], "tracking")
    night.store.run(*settle_call([night.bench.perform(night.fleet.claim()[0])]))
    assert night.fleet.job(job_id).state == "unknown"
    night.check_books()
    assert (held(night.store), night.fleet.leaks()) == ([], [])


@pytest.mark.parametrize("by", ["3h", "10m"])
def test_a_worker_that_wakes_after_its_lease_does_not_fail_a_call_that_was_never_made(night, by):
    night.add(1, by=by)
    [claim] = night.fleet.claim()
    night.fleet.pass_time(17)
    night.store.run(*settle_call([night.bench.perform(claim)]))
    assert night.states() == ["waiting"]
    night.run(2, 1)
    night.check_done(standard=by == "10m")


def test_nor_does_it_fail_an_idempotent_function(night, add):
    job_id = add("in_turn", "Hi", 1, by="10m")
    [claim] = night.fleet.claim()
    night.fleet.pass_time(17)
    night.store.run(*settle_call([night.bench.perform(claim)]))
    night.work()
    assert (night.fleet.job(job_id).state, night.provider.paid) == ("succeeded", {"Hi": 1})
