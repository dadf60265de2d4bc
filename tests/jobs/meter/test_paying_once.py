"""Provider batches and the journal after a restore, a retry, or a move to another provider."""

# ruff: noqa: F811

import pytest

from lowtide.store import keys
from tests.jobs.meter.conftest import held
from tests.jobs.meter.test_provider_batches import night, provider, sdk  # noqa: F401
from tests.support.batch_provider import Fate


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
