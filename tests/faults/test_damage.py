"""Whatever is wrong with one job's record, it ends with a receipt and harms no other job."""

import pytest

from lowtide.jobs.events import Ended, Tally, read_events
from lowtide.jobs.records import list_jobs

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
    *("lt_stop", "lt_aside", "lt_origin", "lt_details", "lt_remote", "lt_put_backs"),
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
    (key,) = store.redis.keys("lowtide:key:*")
    assert store.redis.ttl(key) > 0
