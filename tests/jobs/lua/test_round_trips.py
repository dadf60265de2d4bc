"""What speed rests on, as far as it can be counted. `make bench` has the times."""

import pytest

from lowtide.host.settings import load_settings
from lowtide.host.worker import make_engine
from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.query.status import read_status
from lowtide.jobs.query.why import why
from lowtide.jobs.worker.settlement import settle_call, to_settlement
from lowtide.store.failures import ScriptError


def commands(fleet, action):
    """How many Redis runs for an action, those inside its scripts included."""
    fleet.store.redis.config_resetstat()
    action()
    return sum(entry["calls"] for entry in fleet.store.redis.info("commandstats").values())


def add_for_tenants(fleet, count, **options):
    fleet.enqueuer.enqueue([fleet.request(tenant=f"t{n}", **options) for n in range(count)])


def test_submit_status_and_why_take_one_round_trip_each(fleet, round_trips):
    fleet.apply()
    job_id = fleet.add()
    for action in (fleet.add, lambda: read_status(fleet.store), lambda: why(fleet.store, job_id)):
        action()  # Redis learns the script
        assert round_trips(action) == 1
    assert round_trips(lambda: fleet.add_many(320)) == 10


def test_a_worker_settles_a_job_and_claims_the_next_in_one_round_trip(
    fleet, round_trips, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    fleet.apply()
    fleet.add_many(200)
    engine = make_engine(load_settings(), fleet.store, slots=1, isolation="thread")
    # The rest is starting, stopping, and a heartbeat twice a second.
    assert round_trips(lambda: engine.run(max_jobs=200)) < 300
    assert fleet.provider().ended["succeeded"] == 200


LIMITS = "qps = 1000\nburst = 1000\ndefault_cost = 0.01\nbudget.daily = 100"


@pytest.mark.parametrize(
    ("limits", "slots", "most"), [("", 1, 71), ("", 8, 24), (LIMITS, 1, 83), (LIMITS, 8, 27)]
)
def test_settling_a_job_and_claiming_the_next_takes_few_commands(fleet, limits, slots, most):
    handler = '[handlers.h]\nkind = "command"\nargv = ["x"]\nprovider = "p"'
    fleet.apply(f"[providers.p]\n{limits}\n{handler}")
    fleet.add_many(50, target="h")
    claims = []

    def go_round():
        claims[:] = fleet.claim(slots, carrying=[fleet.settlement(claim) for claim in claims])

    go_round()
    go_round()
    assert commands(fleet, go_round) <= most * slots
    assert len(claims) == slots


def test_an_overwritten_index_costs_several_outcomes_nothing_else(fleet, store):
    fleet.apply()
    fleet.add_many(3)
    outcomes = [fleet.settlement(claim) for claim in fleet.claim()]
    store.redis.set("rq:finished:p.default.default.0", "overwritten")
    with pytest.raises(ScriptError, match="WRONGTYPE"):
        store.run(*settle_call(outcomes))
    store.redis.delete("rq:finished:p.default.default.0")
    assert read_status(store).jobs["succeeded"] == 3
    assert fleet.leaks() == []


def test_a_claim_runs_no_more_commands_behind_a_backlog_and_paused_tenants(fleet):
    fleet.apply()
    for number in range(200):
        fleet.store.redis.set(f"lowtide:pause:tenant:t{number}", "unpaid")
    add_for_tenants(fleet, 1)
    fleet.add_many(10)
    fleet.claim(1)
    at_first = commands(fleet, lambda: fleet.claim(1))

    add_for_tenants(fleet, 200)
    fleet.add_many(2000)
    fleet.claim(1)  # As at first, its tenant is then the one that was served last.
    assert commands(fleet, lambda: fleet.claim(1)) == at_first


def test_an_outcome_costs_no_more_beside_lanes_that_wait_for_a_budget(fleet):
    fleet.apply("[providers.p]\nbudget.daily = 10\ndefault_cost = 1")
    fleet.add_many(10)
    claims = fleet.claim(10)

    def settle(batch):
        fleet.store.run(*settle_call([to_settlement(one, Outcome("succeeded")) for one in batch]))

    settle(claims[:1])
    alone = commands(fleet, lambda: settle(claims[1:2]))
    add_for_tenants(fleet, 200, cost=10)
    assert commands(fleet, lambda: settle(claims[2:3])) == alone
