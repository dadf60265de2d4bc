"""What people and policy changes do to jobs that have relatives."""

from decimal import Decimal

import pytest

from lowtide.jobs.control import control
from lowtide.jobs.query.records import fetch_with_result
from lowtide.jobs.upkeep.repair import Checked, check_books
from lowtide.store import keys
from tests.jobs.lua.test_dependencies import FAMILY, asker, go_on, one, spawn, start


@pytest.fixture(autouse=True)
def _policy(fleet):
    fleet.apply(FAMILY)


def failed_with_a_waiter(fleet):
    first = start(fleet)
    waiter = fleet.add("waiter", after=[first.job_id])
    fleet.settle(first, "failed", error="bad page")
    assert fleet.drain() == []
    return first.job_id, waiter


def family_at_its_cap(fleet, texts):
    """The first child has used up the max_cost, and the others have failed for that."""
    parent = start(fleet, "parent", target="h", max_cost=1)
    children = spawn(asker(fleet, parent), *texts)
    go_on(fleet, parent)
    fleet.settle(one(fleet), cost="1")
    assert fleet.drain() == []
    assert {fleet.job(child).state for child in children[1:]} == {"failed"}
    return children


def test_a_failure_that_holds_up_others_needs_a_person_who_can_let_them_go_on(fleet, store):
    failed, _ = failed_with_a_waiter(fleet)
    assert fleet.job(failed).receipt.needs_person
    control.resolve(store, failed, "succeeded")
    assert asker(fleet, one(fleet))("inputs", skipped=0) == [None]
    assert store.redis.zcard(keys.NEEDS_PERSON) == 0


def test_a_result_that_was_in_doubt_counts_once_a_person_accepts_it(fleet, store):
    first = start(fleet)
    fleet.add("waiter", after=[first.job_id])
    fleet.settle(first, "failed", needs_person=True, unkept_json='{"pages": 9}')
    assert fleet.drain() == []
    control.resolve(store, first.job_id, "failed")
    assert fetch_with_result(store, first.job_id)[1] is None
    control.resolve(store, first.job_id, "succeeded")
    assert fetch_with_result(store, first.job_id)[1] == {"pages": 9}
    assert asker(fleet, one(fleet))("inputs", skipped=0) == [{"pages": 9}]


def test_a_result_in_doubt_is_not_taken_for_that_of_a_later_run(fleet, store):
    first = start(fleet)
    fleet.settle(first, "failed", needs_person=True, unkept_json='"old"')
    control.retry(store, first.job_id)
    fleet.settle(one(fleet), "failed", needs_person=True)
    control.resolve(store, first.job_id, "succeeded")
    assert fetch_with_result(store, first.job_id)[1] is None


def test_a_confirmed_failure_needs_a_person_for_as_long_as_a_job_waits_for_it(fleet, store):
    failed, waiter = failed_with_a_waiter(fleet)
    assert control.resolve(store, failed, "failed").receipt.needs_person
    control.cancel(store, waiter)
    assert not control.resolve(store, failed, "failed").receipt.needs_person


def test_canceling_a_failed_job_cancels_those_that_wait_for_it(fleet, store):
    failed, waiter = failed_with_a_waiter(fleet)
    assert control.cancel(store, failed).receipt.error == "bad page"
    assert (fleet.job(waiter).state, fleet.leaks()) == ("canceled", [])
    with pytest.raises(control.WrongState, match=f"canceled again: job {failed}"):
        control.retry(store, waiter)


def test_retries_grant_a_familys_max_cost_afresh_once_for_all_that_it_stopped(fleet, store):
    _, second, third = family_at_its_cap(fleet, "abc")
    assert "granted afresh" in control.retry(store, second).history[-1].note
    fleet.pass_time(1)
    fleet.settle(one(fleet), cost="0.75")
    assert control.retry(store, third).history[-1].note is None
    assert one(fleet).allowance == Decimal("0.25")


def test_the_retry_of_another_failure_grants_the_family_nothing(fleet, store):
    parent = start(fleet, target="h", max_cost=1)
    (child,) = spawn(asker(fleet, parent), "a")
    go_on(fleet, parent)
    fleet.settle(one(fleet), "failed", cost="0.75")
    assert fleet.drain() == []
    control.retry(store, child)
    assert one(fleet).allowance == Decimal("0.25")


@pytest.mark.parametrize(("truth", "left"), [("0.1", "0.9"), ("0.8", "0.2")])
def test_a_correction_counts_towards_the_familys_max_cost(fleet, store, truth, left):
    parent = start(fleet, target="h", max_cost=1)
    first, _ = spawn(asker(fleet, parent), "a", "b")
    go_on(fleet, parent)
    fleet.settle(one(fleet), cost="0.5")
    control.correct(store, first, cost=Decimal(truth))
    assert one(fleet).allowance == Decimal(left)


def test_a_correction_gives_nothing_beyond_a_fresh_grant(fleet, store):
    first, second = family_at_its_cap(fleet, "ab")
    control.retry(store, second)
    control.correct(store, first, cost=Decimal(0))
    assert one(fleet).allowance == 1


def test_a_late_report_counts_towards_the_familys_max_cost(fleet):
    parent = start(fleet, target="h", max_cost=1)
    spawn(asker(fleet, parent), "a", "b")
    go_on(fleet, parent)
    lost = one(fleet)
    fleet.pass_time(20)
    fleet.settle(lost, cost="0.75")
    assert one(fleet).allowance == Decimal("0.25")


def test_each_stage_has_its_entry_in_the_history(fleet):
    parent = start(fleet, target="h")
    go_on(fleet, parent, cost="0.1", extra={"summary": "split"})
    fleet.settle(one(fleet), cost="0.2", extra={"summary": "merged"})
    assert [(e.state, e.cost, e.summary) for e in fleet.job(parent.job_id).history] == [
        ("waited_for_children", Decimal("0.1"), "split"),
        ("succeeded", Decimal("0.2"), "merged"),
    ]


def test_why_tells_all_that_holds_a_deferred_job_through_policy_changes(fleet, store):
    first = start(fleet)
    job = fleet.add(target="h", provider=None, after=[first.job_id], delay="1h")
    fleet.apply("[providers.q]" + FAMILY.replace('provider = "p"', 'provider = "q"'))
    assert first.job_id in fleet.why(job)["dependency"].detail
    fleet.apply("[providers.p]\n[providers.q]")
    store.redis.set("lowtide:pause:tenant:default", "audit")
    assert fleet.why(job).keys() >= {"paused", "no_policy", "delayed", "dependency"}


def test_repair_frees_a_job_that_has_lost_what_it_waits_for(fleet, store):
    first = start(fleet)
    job = fleet.add("next", after=[first.job_id])
    store.redis.delete(keys.AWAITED + job)
    fleet.settle(first)
    assert fleet.drain() == []
    assert check_books(store, repair=True) != Checked([], [], [])
    assert fleet.drain() == ["next"]
    assert check_books(store) == Checked([], [], [])


def test_one_retry_is_enough_for_the_child_whose_report_passed_the_familys_max_cost(fleet, store):
    parent = start(fleet, target="h", max_cost=1)
    (child,) = spawn(asker(fleet, parent), "a")
    go_on(fleet, parent)
    fleet.settle(one(fleet), "failed", "1.5", error="stopped at its max_cost", needs_person=True)
    control.retry(store, child)
    assert one(fleet).allowance == 1
