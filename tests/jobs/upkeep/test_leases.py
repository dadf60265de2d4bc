import pytest

from lowtide.jobs.control import control
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.events import Ended, read_events
from lowtide.jobs.query.records import fetch_with_result
from lowtide.jobs.upkeep.sweep import Sweeper
from lowtide.service import Service
from lowtide.store import Store, keys
from tests.support.fleet import Fleet


def receipts(store):
    return [event.receipt for event in read_events(store) if isinstance(event, Ended)]


def test_a_lost_job_is_unknown_frees_its_slot_and_does_not_run_again(fleet):
    fleet.apply("[providers.p]\nconcurrency = 1")
    job = fleet.add("lost")
    fleet.add("next")
    fleet.claim()
    fleet.pass_time(14.5)
    assert fleet.job(job).state == "running"
    fleet.pass_time(0.5)
    assert (fleet.job(job).state, fleet.job(job).receipt.needs_person) == ("unknown", True)
    assert fleet.drain() == ["next"]
    assert fleet.store.redis.ttl(f"rq:job:{job}") == -1
    assert fleet.leaks() == []


def test_an_idempotent_job_runs_again_but_not_for_ever(fleet):
    fleet.apply('lease = "2s"\n[providers.p]')
    job = fleet.add(idempotent=True)
    while fleet.claim():
        fleet.pass_time(3)
    assert (fleet.job(job).state, fleet.job(job).attempts) == ("unknown", 5)


def test_a_late_outcome_settles_the_job_with_a_correcting_receipt(fleet, store):
    fleet.apply()
    fleet.add()
    (late,) = fleet.claim()
    fleet.pass_time(16)
    assert fleet.settle(late, output="done after all") == "succeeded"
    assert [(r.state, r.corrects, r.needs_person) for r in receipts(store)] == [
        ("unknown", None, True),
        ("succeeded", "unknown", False),
    ]


def test_a_late_outcome_corrects_the_charge_where_it_fell(fleet, store):
    handler = 'kind = "command"\nargv = ["true"]\nidempotent = true\ncost = 2\nprovider ='
    fleet.apply(
        f'[providers.p]\n[providers.q]\n[handlers.a]\n{handler} "p"\n[handlers.b]\n{handler} "q"'
    )
    fleet.add(target="a")
    (late,) = fleet.claim()
    fleet.pass_time(16)
    move = Service(store, FleetPolicy()).changes.edit({"handler": "a"}, control.Edit(to="b"))
    assert move.make().changed == 1
    fleet.settle(late, cost="1")
    (usage,) = store.redis.keys(keys.CHARGES + "*")
    rows = store.redis.hgetall(usage)
    assert rows == {b"cost p default default a standard ": b"1000000"}


def test_a_late_outcome_spares_an_idempotent_job_its_second_run(fleet):
    fleet.apply()
    fleet.add(idempotent=True)
    (late,) = fleet.claim()
    fleet.pass_time(16)
    assert fleet.settle(late) == "succeeded"
    assert fleet.claim() == []
    assert fleet.leaks() == []


def test_an_old_execution_cannot_overwrite_a_newer_one(fleet, store):
    fleet.apply()
    job = fleet.add()
    (old,) = fleet.claim()
    fleet.pass_time(16)
    control.retry(store, job)
    (new,) = fleet.claim()
    assert fleet.settle(old, result_json='"old"') is False
    assert fleet.job(job).state == "running"
    fleet.settle(new, result_json='"new"')
    assert fleet.settle(old, result_json='"old"') is False
    assert fetch_with_result(store, job)[1] == "new"


def test_a_claim_that_was_never_launched_returns_even_from_unknown(fleet):
    fleet.apply()
    fleet.add("job")
    (frozen,) = fleet.claim()
    fleet.pass_time(16)
    assert fleet.settle(frozen, "put_back") == "waiting"
    assert fleet.drain() == ["job"]


def test_asking_again_after_a_lost_reply_gives_the_same_claims(fleet, store):
    fleet.apply()
    fleet.add_many(5)
    fleet.claim(0)
    overtaken = fleet.claimer.call(2)
    lost = store.run(*overtaken)[0]["claims"]
    again = fleet.claimer.read(store.run(*fleet.claimer.call(2))).claims
    assert [claim.execution_id for claim in again] == [claim["execution"] for claim in lost]

    assert len(fleet.claim(1)) == 1
    store.run(*overtaken)
    assert fleet.provider().running == 3


def test_settling_twice_counts_once(fleet, store):
    fleet.apply()
    fleet.add(cost=1)
    (claim,) = fleet.claim()
    assert [fleet.settle(claim), fleet.settle(claim)] == ["succeeded", False]
    assert (len(receipts(store)), fleet.provider().spending[0].spent) == (1, 1)


def test_after_an_outage_nobody_reaps_for_one_lease(fleet, clock):
    fleet.apply()
    job = fleet.add()
    fleet.claim()
    fleet.pass_time(1)
    clock.advance(minutes=5)
    fleet.pass_time(14.5)
    assert fleet.job(job).state == "running"
    fleet.pass_time(0.5)
    assert fleet.job(job).state == "unknown"


def test_a_laptop_that_sleeps_loses_no_job(fleet, store, clock):
    fleet.apply()
    job = fleet.add()
    (claim,) = fleet.claim()
    fleet.pass_time(1)
    clock.advance(hours=8)
    Sweeper(store).catch_up()  # Someone who reads the status is the first to wake.
    fleet.pass_time(10)
    assert fleet.job(job).state == "running"
    assert fleet.settle(claim) == "succeeded"
    assert [receipt.state for receipt in receipts(store)] == ["succeeded"]


def test_after_a_restart_even_a_new_process_reaps_nothing_for_one_lease(start_redis, clock):
    server = start_redis("--appendonly", "yes")
    fleet = Fleet(Store.connect(server.url, clock), clock)
    fleet.apply('lease = "1m"\n[providers.p]')
    job = fleet.add()
    fleet.claim()
    fleet.pass_time(1)
    server.kill()
    server.start()
    clock.advance(minutes=5)
    fleet.sweeper = Sweeper(fleet.store)
    fleet.pass_time(20)
    assert fleet.job(job).state == "running"
    fleet.pass_time(40)
    assert fleet.job(job).state == "unknown"


def test_a_new_process_after_everyone_died_waits_only_a_moment(fleet, store, clock):
    fleet.apply()
    job = fleet.add()
    fleet.claim()
    fleet.pass_time(1)
    clock.advance(minutes=5)
    fleet.sweeper = Sweeper(store)
    fleet.pass_time(1)
    assert fleet.job(job).state == "unknown"


@pytest.mark.parametrize(
    "damage", [["DEL"], ["SET", "garbage"], ["HDEL", "data"], ["HSET", "origin", "x"]]
)
@pytest.mark.parametrize("options", [{}, {"delay": "1s"}])
def test_a_damaged_record_ends_with_a_receipt_and_stops_no_lane(
    fleet, store, clock, damage, options
):
    fleet.apply()
    bad = fleet.add(**options)
    fleet.add("good", **options)
    store.redis.execute_command(damage[0], f"rq:job:{bad}", *damage[1:])
    clock.advance(seconds=1)
    assert fleet.drain() == ["good"]
    assert "damaged" in fleet.job(bad).receipt.error
    assert fleet.leaks() == []


def test_a_record_deleted_in_mid_run_leaks_no_slot(fleet, store):
    fleet.apply("[providers.p]\nconcurrency = 1")
    job = fleet.add(cost=1)
    (claim,) = fleet.claim()
    store.redis.delete(f"rq:job:{job}")
    assert fleet.settle(claim) == "succeeded"
    assert fleet.leaks() == []


def test_a_cancel_in_mid_run_prevents_a_retry_but_not_a_success(fleet, store):
    fleet.apply()
    fleet.add_many(2)
    first, second = fleet.claim()
    for claim in (first, second):
        assert control.cancel(store, claim.job_id).is_stopping
    assert fleet.settle(first, "failed", extra={"retry_in_ms": 0}) == "canceled"
    assert fleet.settle(second) == "succeeded"


@pytest.mark.parametrize(
    "action", [control.cancel, control.retry, lambda *a: control.resolve(*a, "failed")]
)
def test_a_job_that_succeeded_stays_so(fleet, store, action):
    fleet.apply()
    job = fleet.add()
    fleet.drain()
    with pytest.raises(control.WrongState, match="succeeded"):
        action(store, job)
