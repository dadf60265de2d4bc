"""Selecting jobs, and changing many at once."""

import itertools
from decimal import Decimal

import pytest
from rq import Queue

from lowtide.base.errors import UsageError
from lowtide.jobs.control.control import Edit, WrongState
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.selection import list_jobs
from lowtide.jobs.upkeep.repair import check_books
from lowtide.service import Service
from lowtide.service.caller import Caller, Forbidden

POLICY = """
[providers.p]
[providers.q]
[handlers.a]
kind = "command"
provider = "p"
argv = ["cat"]
[handlers.b]
kind = "command"
provider = "q"
argv = ["cat"]
[handlers.both]
kind = "pool"
members = ["a", "b"]
"""


@pytest.fixture
def service(fleet):
    fleet.apply(POLICY)
    return Service(fleet.store, FleetPolicy())


def ids(service, size=None, **selectors):
    found, cursor = [], None
    while True:
        page = service.jobs.page(selectors, size, cursor)
        found += [job.id for job in page.jobs]
        if not (cursor := page.cursor):
            return found
        assert len(page.jobs) == size


def mix(fleet):
    for handler, tenant in itertools.product("ab", ["default", "acme", "globex"]):
        fleet.add_many(7, target=handler, provider=None, tenant=tenant)
    for number, claim in enumerate(fleet.claim(30)[:24]):
        fleet.settle(claim, "failed" if number % 3 else "succeeded")


def assert_exact(service):
    everything = list_jobs(service.store)
    choices = {"provider": "pq", "handler": "a", "tenant": ["default", "acme"]}
    choices["state"] = ["waiting", "failed"]
    for values in itertools.product(*([None, *some] for some in choices.values())):
        given = {name: value for name, value in zip(choices, values, strict=True) if value}
        expected = [j.id for j in everything if all(getattr(j, n) == v for n, v in given.items())]
        assert sorted(ids(service, 9, **given)) == sorted(expected), given


def test_pages_hold_each_matching_job_once(service, fleet):
    mix(fleet)  # The clock stands still, so most of them share a score.
    assert_exact(service)


@pytest.mark.parametrize("given", [{"tenant": "acme"}, {"handler": "b"}, {"provider": "q"}])
def test_a_page_costs_the_same_however_many_other_jobs_there_are(service, fleet, store, given):
    def commands():
        store.redis.config_resetstat()
        assert len(service.jobs.page(given, 5).jobs) == 5
        return sum(stat["calls"] for stat in store.redis.info("commandstats").values())

    fleet.add_many(10, target="b", provider=None, tenant="acme")
    fleet.add_many(10)
    commands()
    before = commands()
    fleet.add_many(600)
    assert commands() == before


def test_the_entries_of_expired_records_are_dropped(service, fleet, store):
    job = fleet.add(tenant="acme")
    fleet.drain()
    store.redis.delete(f"rq:job:{job}")
    fleet.clock.advance(days=8)
    for _ in range(3):
        fleet.sweeper.catch_up()
    assert store.redis.keys("lowtide:index*") == []


def test_since_and_search(service, fleet):
    old = fleet.add("Große Rechnung", key="inv-7")
    fleet.clock.advance(hours=2)
    new = fleet.add("other")
    assert ids(service, since="1h") == [new]
    assert ids(service, search="GROSSE") == ids(service, search="inv-7") == [old]
    fleet.settle(fleet.claim(1)[0], "failed", error="no such page")
    assert ids(service, since="1h", search="such page") == [old]
    assert fleet.job(old).key == fleet.job(old).receipt.key == "inv-7"
    with pytest.raises(UsageError, match="Search for 1 to"):
        ids(service, search="")
    with pytest.raises(UsageError, match="no cursor"):
        service.jobs.page({}, 5, "page 2")


def test_waiting_stock_jobs_are_paged_and_canceled_too(service, fleet, store):
    queue = Queue("p", connection=store.redis)
    stock = [job.id for job in queue.enqueue_many([Queue.prepare_data("os.getpid")] * 130)]
    own = fleet.add_many(5)
    assert sorted(ids(service, 40, provider="p")) == sorted(stock + own)
    assert ids(service, provider="q") == []
    assert service.changes.edit({"provider": "p"}, Edit(priority=1)).count == 5
    assert service.changes.cancel({"provider": "p"}).make().changed == 135
    assert queue.count == 0


def test_a_retry_of_many_runs_each_failure_once_and_in_order(service, fleet):
    jobs = [fleet.add(str(number)) for number in range(6)]
    for claim in fleet.claim():
        fleet.clock.advance(seconds=1)
        fleet.settle(claim, "unknown" if claim.job_id == jobs[5] else "failed")
    mine, theirs = (service.changes.retry({"provider": "p"}) for _ in range(2))
    assert (mine.make(dry_run=True).changed, mine.states) == (0, {"failed": 5})
    assert mine.make().changed == 5
    fleet.settle(fleet.claim(1)[0], "failed")
    assert theirs.make().changed == 0
    assert fleet.drain() == ["1", "2", "3", "4"]
    assert "5 jobs of provider p" in [entry.reason for entry in service.fleet.audit(9)]
    assert [entry.event for entry in fleet.job(jobs[1]).history] == ["ran", "retry", "ran"]
    assert service.changes.resolve({"provider": "p"}, "succeeded").make().changed == 1
    assert fleet.job(jobs[5]).state == "succeeded"


def test_a_cancel_of_many_stops_a_job_that_has_started_unless_its_state_was_named(service, fleet):
    first, _ = fleet.add_many(2)
    waiting, every = map(service.changes.cancel, [{"state": "waiting"}, {"provider": "p"}])
    fleet.claim(1)
    late = fleet.add()
    assert waiting.make().changed == 1
    assert not fleet.job(first).is_stopping
    every.make()
    assert fleet.job(first).is_stopping
    assert fleet.job(late).state == "waiting"


def test_a_change_needs_a_selector_and_a_tenant_reaches_only_its_own(service, fleet):
    own, other = fleet.add(tenant="acme"), fleet.add(tenant="globex")
    with pytest.raises(UsageError, match="Say which jobs"):
        service.changes.cancel({"batch": None})
    with pytest.raises(UsageError, match="does not apply"):
        service.changes.retry({"state": "succeeded"})
    acme = service.acting_for(Caller("acme", "acme"))
    with pytest.raises(Forbidden):
        acme.changes.edit({"state": "waiting"}, Edit(priority=9))
    acme.changes.cancel({"state": "waiting"}).make()
    assert [fleet.job(job).state for job in (own, other)] == ["canceled", "waiting"]


def test_an_edited_job_keeps_its_place_wherever_it_waits(service, fleet, store):
    first = fleet.add("first", target="both", provider=None)
    fleet.add("second", target="b", provider=None, priority=5)
    later = fleet.add("later", target="a", delay="1h")
    after = fleet.add("after", target="a", after=[first])
    edit = Edit(priority=5, to="b", max_cost="2", allow_peak=False)
    assert service.changes.edit({"handler": "a"}, edit).make().changed == 3
    assert ids(service, provider="p") == []
    assert fleet.job(after).options == {"lt_max_cost": 2_000_000}
    assert (list(fleet.why(later)), list(fleet.why(after))) == (["delayed"], ["dependency"])
    service.jobs.edit(later, Edit(to="both", allow_peak=True))
    checked = check_books(store)
    assert checked.miscounts == checked.strays == []
    assert fleet.drain() == ["first", "second", "after"]
    with pytest.raises(WrongState, match="Only a waiting job"):
        service.jobs.edit(first, Edit(priority=1))
    with pytest.raises(WrongState, match="another handler"):
        service.jobs.edit(fleet.add(), Edit(to="a"))
    with pytest.raises(UsageError, match="Did you mean 'both'"):
        service.jobs.edit(later, Edit(to="bothe"))


def test_raising_a_waiting_parents_max_cost_raises_that_of_its_family(service, fleet, store):
    parent = fleet.add(max_cost="1")
    (claim,) = fleet.claim()
    asker = {"job": parent, "execution": claim.execution_id}
    fleet.enqueuer.enqueue([fleet.request("child", cost="3")], parent=asker)
    fleet.settle(claim, next_step='["lowtide.handler","lowtide",[],{}]')
    service.jobs.edit(parent, Edit(max_cost=Decimal(5)))
    assert fleet.drain()[0] == "child"
    assert fleet.job(parent).state == "succeeded"
