"""Counters are checked against the jobs, and mended."""

import pytest

from lowtide.admission.audit import read_audit
from lowtide.doctor.books import check_counters
from lowtide.jobs.upkeep import repair
from lowtide.jobs.upkeep.repair import Checked, check_books
from lowtide.store import keys
from tests.support.calls import admit, end

SETTINGS = """
lease = "2s"
[providers.p]
default_cost = 0.25
budget = { daily = 50 }
[handlers.one]
kind = "remote"
remote = "app.Ocr"
provider = "p"
[handlers.any]
kind = "pool"
members = ["one"]
"""
SOUND = Checked([], [], [])


@pytest.fixture
def running(fleet, store):
    """A fleet with something in every counter. Gives the claims that are under way."""
    fleet.apply(SETTINGS)
    fleet.add(args=["x" * 5000])
    fleet.drain()
    fleet.add_many(6, target="any", provider=None)
    claims = fleet.claim(3)
    fleet.settle(claims.pop(), "tracking", remote="{}", poll_in_ms=10**7)
    fleet.add(delay="1h", tenant="acme")
    fleet.add(cost=49.9, tenant="big")
    admit(store, "of a job", 1, claims[0])
    admit(store, "of none", 2)
    assert check_books(store) == SOUND
    return claims


def counters(store):
    names = [
        "active",
        "reserved",
        "in_flight",
        "*backlog:*",
        "pooled",
        "tally:*",
        "spent:*",
        "sizes",
    ]
    found = (key for name in names for key in store.redis.keys(f"lowtide:{name}"))
    return {key: store.redis.hgetall(key) for key in found}


@pytest.mark.parametrize("step", [5000, 2])
def test_every_counter_is_found_out_and_put_right(store, running, step):
    right = counters(store)
    fields = [
        (key, field)
        for key in right
        for field in right[key]
        if field != b"size" and (key != keys.SIZES.encode() or field == b" total")
    ]
    assert len({key.split(b":")[1] for key, _ in fields}) == 9
    for key, field in fields:
        store.redis.hset(key, field, 1 if b"spent" in key else 77)
    store.redis.hset(keys.ACTIVE, "lock:gone", "junk")
    damaged = counters(store)
    assert len(check_books(store, step=step).miscounts) >= len(fields) - 1
    assert counters(store) == damaged
    check_books(store, repair=True, step=step)
    assert counters(store) == right and check_books(store, step=step) == SOUND
    assert any("lock:gone: junk -> 0" in entry.reason for entry in read_audit(store))


def test_a_long_count_of_a_moving_fleet_changes_nothing(fleet, store, running, monkeypatch):
    run = store.run

    def run_beside_a_worker(script, *request):
        if script is repair._RECOUNT:
            fleet.add(priority=5)
            running.extend(fleet.claim(1))
            fleet.settle(running.pop(1), cost=0)
        return run(script, *request)

    with monkeypatch.context() as patch:
        patch.setattr(store, "run", run_beside_a_worker)
        assert check_books(store, repair=True) == SOUND
        stepwise = check_books(store, repair=True, step=2)
    assert not stepwise.miscounts and "under_way" in stepwise.too_busy
    assert check_books(store) == SOUND


@pytest.mark.parametrize(
    ("command", "fault"),
    [
        (["DEL", keys.LEASES], "no_lease"),
        (["DEL", keys.POLLS + "p"], "no_poll"),
        (["DEL", keys.RESERVATIONS], "no_reservation"),
        (["HSET", keys.RESERVATIONS, "odd", "{"], "damaged_reservation"),
        (["DEL", keys.CALLS], "missing_call"),
        (["HDEL", keys.CALLS, "of none"], "lease_without_call"),
        (["HSET", keys.CALLS, "odd", "7"], "damaged_call"),
        (["DEL", keys.CALL_LEASES], "call_without_lease"),
        (["DEL", keys.LANE + "p.default.default.0"], "in_no_lane"),
        (["DEL", keys.DELAYED], "in_no_lane"),
        (["ZADD", keys.NEEDS_PERSON, 1, "gone"], "wrongly_listed"),
    ],
)
def test_after_a_repair_every_job_ends_and_nothing_is_held(fleet, store, running, command, fault):
    store.redis.execute_command(*command)
    assert fault in {stray.fault for stray in check_books(store).strays}
    assert {finding.level for finding in check_counters(store, repair=False)} == {"problem"}
    assert {finding.level for finding in check_counters(store, repair=True)} == {"ok"}
    assert check_books(store) == SOUND

    end(store, "of a job", 0.5)
    assert [fleet.settle(claim) for claim in running] == ["succeeded"] * 2
    fleet.pass_time(4)
    fleet.apply(SETTINGS.replace("50", "500"))
    fleet.clock.advance(hours=3)
    fleet.sweeper.catch_up()
    fleet.drain()
    assert fleet.leaks() == [] and check_books(store) == SOUND
