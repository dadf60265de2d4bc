"""Whatever is wrong with one job's record, it ends with a receipt and harms no other job."""

import pytest
from rq import Queue

from lowtide.jobs.control import control
from lowtide.jobs.query.batches import Tally
from lowtide.jobs.query.events import Ended, read_events
from lowtide.jobs.query.records import fetch_with_result, read_log
from lowtide.jobs.query.selection import list_jobs
from lowtide.jobs.worker.unsettled import ship_logs
from tests.support.executions import running

SETTINGS = """
lease = "1s"
[providers.p]
[handlers.remote]
kind = "remote"
remote = "some.Provider"
"""
FIELDS = [
    *("origin", "data", "status", "created_at", "lt_state", "lt_seq", "lt_attempts", "lt_losses"),
    *("lt_cost", "lt_tokens", "lt_due", "lt_deadline", "lt_peak_from", "lt_started", "lt_spent"),
    *("lt_stop", "lt_origin", "lt_details", "lt_remote", "lt_put_backs"),
]
DAMAGES = [
    ["DEL"],
    ["SET", "no hash"],
    ["HDEL", "lt_state"],
    *(["HSET", field, value] for field in FIELDS for value in (b"\xffgarbage", "nan")),
    ["HSET", "lt_attempts", "1.5"],
    ["HSET", "lt_cost", "inf"],
]
TRACKING = {"state": "tracking", "remote": "{}", "poll_in_ms": 0}


def reach(fleet, moment):
    """Brings a job to that moment, and returns its id and the claims that will be settled."""
    options = {"delay": "1s"} if moment == "delayed" else {}
    job = fleet.add("bad", target="remote", cost=1, **options)
    claims = [] if moment in ("waiting", "delayed") else fleet.claim()
    if moment in ("tracking", "poll lost"):
        fleet.settle(claims.pop(), extra=TRACKING)
    if moment == "poll lost":
        fleet.claim()
    return job, [] if moment == "lost" else claims


@pytest.mark.parametrize(
    "moment", ["waiting", "delayed", "running", "lost", "tracking", "poll lost"]
)
def test_no_damage_stops_a_script_a_reader_or_another_job(fleet, store, moment):
    fleet.apply(SETTINGS)
    for damage in DAMAGES:
        job, claims = reach(fleet, moment)
        good = fleet.add("good")
        store.redis.execute_command(damage[0], f"rq:job:{job}", *damage[1:])
        for claim in claims:
            fleet.settle(claim)
        fleet.pass_time(3 if "lost" in moment else 1)
        fleet.drain()

        events = read_events(store)
        ended = [event.receipt.job_id for event in events if isinstance(event, Ended)]
        assert sorted(ended) == sorted([job, good]), damage
        assert fleet.job(good).state == "succeeded", damage
        assert list_jobs(store, limit=2), damage
        assert fleet.leaks() == [], damage
        store.redis.delete("lowtide:events")


@pytest.mark.parametrize("victim", [0, 1], ids=["awaited", "deferred"])
def test_damage_in_a_chain_strands_no_job(fleet, store, victim):
    fleet.apply(SETTINGS)
    for damage in [*DAMAGES[:3], ["HDEL", "origin"], ["HSET", "lt_attempts", "nan"]]:
        chain = [fleet.add()]
        chain += [fleet.add(after=chain[-1:], run_anyway=True)]
        chain += [fleet.add(after=chain[-1:], run_anyway=True)]
        fleet.pass_time(1)
        store.redis.execute_command(damage[0], f"rq:job:{chain[victim]}", *damage[1:])
        for _ in chain:
            fleet.pass_time(1)
            fleet.drain()

        assert all(fleet.job(job).receipt for job in chain), damage
        assert fleet.job(chain[-1]).state == "succeeded", damage
        assert fleet.leaks() == [], damage
        control.resolve(store, chain[victim], "failed")
        fleet.clock.advance(days=8)
        fleet.sweeper.catch_up()
        assert [key for job in chain for key in store.redis.keys(f"*{job}*")] == [], damage


def test_what_is_left_of_a_damaged_record_still_leads_its_receipt_home(fleet, store):
    fleet.apply()
    requests = [fleet.request("bad", origin={"source": "todo"}, key="k"), fleet.request()]
    bad, _ = fleet.enqueuer.enqueue(requests)
    store.redis.hdel(f"rq:job:{bad.id}", "data")
    fleet.drain()

    receipt = fleet.job(bad.id).receipt
    assert (receipt.state, receipt.title, receipt.origin) == ("failed", "bad", {"source": "todo"})
    (tally,) = (event for event in read_events(store) if isinstance(event, Tally))
    assert tally.counts == {"failed": 1, "succeeded": 1}
    control.resolve(store, bad.id, "failed")
    (key,) = store.redis.keys("lowtide:key:*")
    assert store.redis.ttl(key) > 0


@pytest.mark.parametrize("moment", ["waiting", "running"])
@pytest.mark.parametrize("key", ["rq:results:{}", "lowtide:log:{}", "rq:executions:{}"])
def test_a_key_of_the_wrong_type_beside_a_record_blocks_no_worker(fleet, store, key, moment):
    fleet.apply(SETTINGS)
    job, claims = reach(fleet, moment)
    store.redis.delete(key.format(job))
    store.redis.sadd(key.format(job), "garbage")
    (claim,) = claims or fleet.claim()
    claim.log_offset = 1
    held = running(claim)
    held.log.write(b"output")
    for call, _ in ship_logs([held]):
        store.run(*call)

    assert fleet.settle(claim, result_json="7") == "succeeded"
    assert fetch_with_result(store, job)[1] == 7
    assert read_log(store, job).endswith(b"output")
    assert fleet.leaks() == []


def test_a_damaged_charge_does_not_keep_a_late_outcome_out(fleet, store):
    fleet.apply(SETTINGS)
    job, (claim,) = reach(fleet, "running")
    fleet.pass_time(3)
    store.redis.hset(f"rq:job:{job}", f"lt_charge:{claim.execution_id}", "garbage")
    assert fleet.settle(claim, cost=1, tokens=1) == "succeeded"
    assert fleet.job(job).receipt.cost == 1


@pytest.mark.parametrize("damage", [["HSET", "lt_state", "garbage"], ["HDEL", "lt_state"], ["DEL"]])
def test_a_stock_job_that_is_damaged_in_mid_run_leaves_nothing_behind(fleet, store, damage):
    fleet.apply()
    job = Queue("p", store.redis).enqueue("os.getpid")
    (claim,) = fleet.claim()
    store.redis.execute_command(damage[0], job.key, *damage[1:])
    assert fleet.settle(claim) == "succeeded"
    assert fleet.leaks() == []
