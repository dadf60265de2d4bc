"""What is live keeps what it needs, however small the limits on ended jobs are."""

from datetime import UTC
from decimal import Decimal

import pytest
from rq import Queue
from rq.job import Job
from rq.serializers import JSONSerializer

from lowtide.jobs.control import control
from lowtide.jobs.control.control import Edit
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.records import NoSuchJob
from lowtide.jobs.submit.enqueue import NewBatch
from lowtide.service import Service
from lowtide.service.report import make_report
from lowtide.store import keys
from tests.jobs.lua.test_dependencies import FAMILY, asker, go_on, one, spawn, start

SETTINGS = f'lease = "300d"\nretention = "3s"\nmax_ended_jobs = 1\n{FAMILY}cost = 0.1'


@pytest.fixture(autouse=True)
def service(fleet):
    fleet.apply(SETTINGS)
    return Service(fleet.store, FleetPolicy())


def wait_long(fleet):
    fleet.clock.advance(days=1)
    fleet.sweeper.catch_up()


def answer_all(fleet, count):
    for claim in fleet.claim(count):
        fleet.settle(claim, result_json=f'"{claim.job.title}"')


def add_rows(service, fleet, name, budget=None):
    rows = [fleet.request(str(n), key=str(n), batch=name, cost="0.1") for n in range(3)]
    return service.batches.add(rows, NewBatch(budget))[0].batch


def test_a_parent_that_has_ended_keeps_its_cap_and_can_still_stop_its_family(fleet, store):
    parent = start(fleet, target="h", max_cost="0.3")
    children = spawn(asker(fleet, parent), *"abcde")
    fleet.settle(parent, cost=0)
    wait_long(fleet)
    assert fleet.drain() == ["a", "b", "c"]
    wait_long(fleet)
    control.retry(store, children[-1])
    control.cancel(store, parent.job_id)
    assert fleet.job(children[-1]).state == "canceled"


def test_a_parent_can_be_given_a_cap_after_it_has_spawned(fleet, store):
    parent = start(fleet, target="h")
    spawn(asker(fleet, parent), *"abcde")
    go_on(fleet, parent, cost="0.1")
    fleet.settle(one(fleet))
    control.edit(store, parent.job_id, Edit(max_cost="0.4"))
    assert fleet.drain() == ["b", "c"]


def test_children_that_end_before_their_parent_keep_their_results(fleet):
    parent = start(fleet, target="h")
    spawn(asker(fleet, parent), *"abc")
    answer_all(fleet, 3)
    wait_long(fleet)
    go_on(fleet, parent)
    assert asker(fleet, one(fleet))("inputs", skipped=0) == ["a", "b", "c"]


def test_a_family_goes_together_and_leaves_no_key(fleet, store):
    parent = start(fleet, target="h", max_cost=5)
    ask = asker(fleet, parent)
    spawn(ask, "a")
    ask("write_board", name="n", text="1")
    fleet.add(after=[parent.job_id], run_anyway=True)
    child = one(fleet)
    spawn(asker(fleet, child), "b")
    go_on(fleet, child)
    fleet.settle(parent, "failed")
    assert len(fleet.drain()) == 3
    wait_long(fleet)
    for key in ("rq:*", f"*{parent.job_id}*", f"*{child.job_id}*", "*spared", "*drop_order*"):
        assert store.redis.keys(key) == []


def test_a_failed_parent_finds_its_children_for_as_long_as_it_can_be_retried(fleet, store):
    parent = start(fleet, target="h")
    children = spawn(asker(fleet, parent), *"abc")
    answer_all(fleet, 3)
    fleet.settle(parent, "failed")
    fleet.sweeper.catch_up()
    control.retry(store, parent.job_id)
    assert spawn(asker(fleet, one(fleet)), *"abc") == children
    assert fleet.claim() == []


@pytest.mark.parametrize("plan", ["ca", "ba", "a", ""])
def test_a_parent_waits_only_for_what_its_last_run_has_spawned(fleet, store, plan):
    parent = start(fleet, target="h")
    spawn(asker(fleet, parent), *"abx")
    answer_all(fleet, 2)
    fleet.settle(one(fleet), "failed")
    fleet.settle(parent, "failed", extra={"retry_in_ms": 0})
    parent = one(fleet)
    for _ in range(2):  # as after a lost reply
        spawn(asker(fleet, parent), *plan)
    answer_all(fleet, 3)
    go_on(fleet, parent)
    assert asker(fleet, one(fleet))("inputs", skipped=0) == list(plan)


def test_a_canceled_parent_that_is_retried_gets_the_children_that_ended_with_it(fleet, store):
    parent = start(fleet, target="h")
    children = spawn(asker(fleet, parent), *"abc")
    control.cancel(store, children[0])
    control.cancel(store, parent.job_id)
    fleet.settle(parent, "canceled")
    control.retry(store, parent.job_id)
    spawn(asker(fleet, parent := one(fleet)), *"ab")
    fleet.settle(parent)
    assert fleet.drain() == ["b"]


def test_a_failed_job_stays_under_needs_you_while_another_waits_for_it(fleet, store, service):
    first = start(fleet, "first")
    fleet.add("second", after=[first.job_id])
    fleet.settle(first, "failed")
    wait_long(fleet)
    assert first.job_id in [need.job_id for need in make_report(service, None, UTC).needs_you]
    control.retry(store, first.job_id)
    assert fleet.drain() == ["first", "second"]


def test_a_retry_never_takes_none_for_a_result_that_is_gone(fleet, store):
    first = start(fleet)
    second = fleet.add(after=[first.job_id], run_anyway=True)
    fleet.settle(first, "canceled")
    fleet.claim()
    fleet.clock.advance(seconds=1)
    store.redis.delete(f"rq:job:{first.job_id}")
    receipt = control.retry(store, second).receipt
    assert (receipt.state, receipt.needs_person) == ("failed", True)
    assert f"{first.job_id}, which it waited for, is no longer kept" in receipt.error


def test_a_retry_gets_the_result_of_a_job_that_has_succeeded_since(fleet, store):
    first = start(fleet)
    second = fleet.add(after=[first.job_id], run_anyway=True)
    fleet.settle(first, "failed")
    fleet.settle(one(fleet), "failed")
    control.retry(store, first.job_id)
    fleet.settle(one(fleet), result_json="7")
    control.retry(store, second)
    assert asker(fleet, one(fleet))("inputs", skipped=0) == [7]


def test_a_retry_of_many_takes_each_job_after_those_that_it_waits_for(fleet, service):
    parent = start(fleet, "parent", target="h", batch="c")
    spawn(asker(fleet, parent), *"ab")
    go_on(fleet, parent)
    last = parent.job_id
    for number in range(10):
        fleet.clock.advance(seconds=1)
        last = fleet.add(str(number), batch="c", after=[last])
    service.changes.cancel({"batch": "c"}).make()
    assert service.changes.retry({"batch": "c", "state": "canceled"}).make().changed == 13
    assert sorted(fleet.drain()) == [*"0123456789ab", "parent"]


def test_a_retry_of_many_does_not_count_a_job_that_is_canceled_again(fleet, store, service):
    first = fleet.add()
    fleet.add(batch="c", after=[first])
    control.cancel(store, first)
    assert service.changes.retry({"batch": "c", "state": "canceled"}).make().changed == 0


def test_a_batch_holds_the_rows_that_it_borrows_to_its_budget_and_keeps_them(fleet, service):
    first = add_rows(service, fleet, None)
    add_rows(service, fleet, "two", Decimal("0.1"))
    assert fleet.drain() == ["0"]
    assert service.changes.cancel({"batch": "two"}).make().changed == 2
    service.batches.delete(first)
    fleet.sweeper.catch_up()
    states = [row["state"] for row in service.batches.results("two").rows]
    assert states == ["succeeded", "canceled", "canceled"]
    status = service.batches.read("two")
    assert (status.ended, status.total, status.cost) == (3, 3, Decimal("0.1"))
    wait_long(fleet)
    assert fleet.store.redis.keys("rq:*") == fleet.store.redis.keys("*batch*") == []


def test_a_batch_without_a_name_keeps_its_rows_while_it_is_under_way(fleet, service):
    name = add_rows(service, fleet, None)
    answer_all(fleet, 2)
    wait_long(fleet)
    assert [row["result"] for row in service.batches.results(name).rows] == ["0", "1", None]


def test_a_longer_retention_holds_for_the_jobs_that_have_ended_already(fleet):
    fleet.settle(job := start(fleet))
    fleet.apply(SETTINGS.replace('"3s"', '"36h"'))
    wait_long(fleet)
    assert (fleet.job(job.job_id).state, fleet.store.redis.ttl(f"rq:job:{job.job_id}")) == (
        "succeeded",
        -1,
    )
    wait_long(fleet)
    with pytest.raises(NoSuchJob):
        fleet.job(job.job_id)


@pytest.mark.parametrize("state", ["succeeded", "failed"])
def test_a_stock_job_that_ran_twice_and_is_not_to_be_kept_leaves_no_key(fleet, store, state):
    queue = Queue("p", store.redis, serializer=JSONSerializer)
    queue.enqueue("os.getpid", job_id="x", result_ttl=0, failure_ttl=0)
    fleet.settle(one(fleet), state, extra={"retry_in_ms": 0})
    fleet.settle(one(fleet), state)
    assert not Job.exists("x", store.redis)


def test_nothing_is_dropped_by_the_default_limits_while_the_policy_is_lost(fleet, store):
    fleet.apply('retention = "30d"\n[providers.p]')
    job_id = fleet.add()
    fleet.drain()
    fleet.sweeper.catch_up()
    store.redis.delete(keys.POLICY)
    fleet.clock.advance(days=8)
    fleet.sweeper.catch_up()
    assert fleet.job(job_id).state == "succeeded"
