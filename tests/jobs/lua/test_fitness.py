"""Jobs that some workers cannot run, and what the backlog is said to wait for."""

from types import SimpleNamespace

import pytest

from lowtide.admission.usage import NOTHING_USED
from lowtide.jobs.query.why import why
from lowtide.jobs.worker.claims import Claimer
from lowtide.jobs.worker.heartbeat import Heartbeat
from tests.support.fleet import titles

POLICY = '[providers.p]\n[handlers.h]\nkind = "command"\nargv = ["x"]\nprovider = "p"\n'
LACK = {"p:h": "it lacks KEY"}


def report(fleet, name, unable=None, busy=0, is_leaving=False):
    heartbeat = Heartbeat(name, None, SimpleNamespace(size=2, busy=[None] * busy))
    call = heartbeat.call([], ["p"], unable or {}, is_draining=False, is_leaving=is_leaving)
    fleet.store.run(*call)


def fail_to_import(fleet, claim):
    outcome = {"error": "cannot import", "usage": NOTHING_USED, "is_uncallable": True}
    return fleet.settle(claim, "failed", **outcome)


def test_only_the_jobs_of_a_handler_that_a_worker_lacks_wait(fleet, store):
    fleet.apply(POLICY)
    report(fleet, "worker", LACK)
    left = fleet.add_many(30, title="left", target="h")
    fleet.add("other")
    assert titles(fleet.claim(unable=LACK)) == ["other"]
    assert fleet.claim(unable=LACK) == []
    reason = why(store, left[0]).reasons[0]
    assert reason.code == "no_worker"
    assert "no worker can run handler h" in reason.detail and "it lacks KEY" in reason.detail
    assert fleet.provider().backlog == {"no_worker": 30}
    assert fleet.provider().reasons_to_show == [reason]
    report(fleet, "fit")
    assert fleet.provider().backlog == {"behind": 30}

    fleet.add("newer")
    assert fleet.drain() == [*["left"] * 30, "newer"]


def test_a_function_that_one_worker_cannot_import_goes_to_another(fleet):
    fleet.apply()
    for name in ("worker", "newer"):
        report(fleet, name)
    job = fleet.add("new function")
    fleet.add("old function")
    assert fail_to_import(fleet, *fleet.claim(1)) == "waiting"
    assert fleet.drain() == ["old function"]
    assert "could not import" in fleet.why(job)["behind"].detail
    fleet.claimer = Claimer("newer")
    assert fleet.drain() == ["new function"]
    assert fleet.job(job).attempts == 1


@pytest.mark.parametrize("other", ["tries", "leaves"])
def test_a_function_that_no_worker_can_import_fails(fleet, other):
    fleet.apply()
    for name in ("worker", "other"):
        report(fleet, name)
    fleet.add()
    assert fail_to_import(fleet, *fleet.claim()) == "waiting"
    assert fleet.claim() == []
    if other == "tries":
        fleet.claimer = Claimer("other")
    else:
        report(fleet, "other", is_leaving=True)
    assert fail_to_import(fleet, *fleet.claim()) == "failed"


def test_the_backlog_waits_for_slots_if_all_are_taken_and_else_for_the_rate(fleet, clock):
    fleet.apply("[providers.p]\nqps = 1")
    fleet.add_many(5)
    fleet.claim()
    for _ in ("with an empty bucket", "with a token in it"):
        report(fleet, "worker", busy=2)
        assert fleet.provider().backlog == {"behind": 4}
        assert fleet.provider().reasons_to_show == []
        report(fleet, "worker", busy=1)
        assert fleet.provider().backlog == {"rate": 4}
        assert [reason.code for reason in fleet.provider().reasons_to_show] == ["rate"]
        clock.advance(seconds=1)


def test_why_names_the_job_that_goes_first(fleet):
    fleet.apply()
    report(fleet, "worker")
    first, second = fleet.add_many(2, priority=1)
    assert first in fleet.why(fleet.add())["behind"].detail
    assert first in fleet.why(second)["behind"].detail
    assert fleet.why(first) == {}
