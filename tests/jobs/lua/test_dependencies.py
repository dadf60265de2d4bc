"""Jobs that wait for others, under the test's clock."""

import pytest
from rq.job import Job
from rq.registry import DeferredJobRegistry
from rq.serializers import JSONSerializer

from lowtide.base.errors import UsageError
from lowtide.jobs.control import control
from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.running.cancellation import Cancellation
from lowtide.jobs.running.requests import Requests
from lowtide.jobs.upkeep.repair import Checked, check_books
from lowtide.jobs.worker.settlement import settle_call, to_settlement
from lowtide.store import keys
from tests.support.fleet import titles

FAMILY = """
[providers.p]
[handlers.h]
kind = "function"
function = "os.getpid"
provider = "p"
spawns = ["h"]
"""


@pytest.fixture(autouse=True)
def _policy(fleet):
    fleet.apply(FAMILY)


def start(fleet, title=None, **options):
    fleet.add(title, **options)
    return one(fleet)


def one(fleet):
    (claim,) = fleet.claim(1)
    return claim


def asker(fleet, claim):
    handler = claim.policy.handlers["h"]
    requests = Requests(fleet.store, fleet.enqueuer, claim, handler, Cancellation(), {})
    return lambda what, **arguments: requests.answer(what, arguments)


def spawn(ask, *texts):
    return [ask("spawn", handler="h", args=[text], kwargs={}, title=None) for text in texts]


def go_on(fleet, claim, **outcome):
    return fleet.settle(claim, next_step='["a.merge","lowtide",[],{}]', **outcome)


def test_a_job_waits_for_all_and_gets_their_results_in_order(fleet, store):
    first, second = start(fleet), start(fleet)
    last = fleet.add("last", after=[second.job_id, first.job_id])
    assert f"{first.job_id} (running)" in fleet.why(last)["dependency"].detail
    assert fleet.provider().backlog == {"dependency": 1}
    assert check_books(store) == Checked([], [], [])

    seen = Job.fetch(last, store.redis, JSONSerializer)
    assert seen.get_status() == "deferred"
    assert [job.id for job in seen.fetch_dependencies()] == [second.job_id, first.job_id]
    assert DeferredJobRegistry(seen.origin, store.redis).get_job_ids() == [last]
    assert not store.redis.keys("*:dependents")

    fleet.settle(first, result_json='"one"')
    assert fleet.claim() == []
    fleet.settle(second, result_json="[2]")
    store.redis.delete(f"rq:job:{first.job_id}", f"rq:results:{first.job_id}")
    claim = one(fleet)
    assert asker(fleet, claim)("inputs", skipped=0) == [[2], "one"]
    fleet.settle(claim)
    assert fleet.leaks() == []


def test_a_released_job_takes_the_place_that_it_was_added_at(fleet):
    first = start(fleet)
    fleet.add("chained", after=[first.job_id])
    fleet.add("chained, but later", after=[first.job_id], delay="1m")
    fleet.add("added later")
    fleet.settle(first)
    assert fleet.drain() == ["chained", "added later"]
    fleet.pass_time(61)
    assert fleet.drain() == ["chained, but later"]


def test_after_a_failure_it_waits_for_a_person_unless_told_to_run_anyway(fleet, store):
    first = start(fleet, "first")
    strict = fleet.add("strict", after=[first.job_id])
    fleet.add("anyway", after=[first.job_id], run_anyway=True)
    fleet.settle(first, "failed")

    claim = one(fleet)
    assert (claim.job.title, asker(fleet, claim)("inputs", skipped=0)) == ("anyway", [None])
    assert fleet.why(strict)["dependency"].fix == f"lowtide retry {first.job_id}"
    control.retry(store, first.job_id)
    assert fleet.drain() == ["first", "strict"]


def test_an_unknown_job_releases_nothing_until_it_is_resolved(fleet, store):
    first = start(fleet)
    fleet.add("next", after=[first.job_id], run_anyway=True)
    fleet.pass_time(20)
    assert fleet.drain() == []
    control.resolve(store, first.job_id, "succeeded")
    assert fleet.drain() == ["next"]


def test_a_cancel_goes_down_a_long_chain_and_retries_bring_it_back(fleet, store):
    chain = [fleet.add("0")]
    for number in range(1, 150):
        chain.append(fleet.add(str(number), after=[chain[-1]]))
    control.cancel(store, chain[0])
    assert {fleet.job(job).state for job in chain} == {"canceled"}
    assert fleet.leaks() == []
    for job in chain[:3]:
        control.retry(store, job)
    assert fleet.drain() == ["0", "1", "2"]


def test_a_release_happens_once_though_the_outcome_is_sent_twice(fleet, store):
    first = start(fleet)
    waiters = fleet.add_many(300, after=[first.job_id])
    last = fleet.add("last", after=waiters)
    settlement = to_settlement(first, Outcome("succeeded"))
    for _ in range(2):
        store.run(*settle_call([settlement]))
    ran = []
    while claims := fleet.claim(16):
        ran += [claim.job_id for claim in claims]
        for claim in claims:
            fleet.settle(claim)
    assert (sorted(ran[:-1]), ran[-1], fleet.leaks()) == (sorted(waiters), last, [])


def test_a_job_goes_on_waiting_when_its_handler_moves(fleet):
    first = start(fleet)
    job = fleet.add("next", target="h", provider=None, after=[first.job_id])
    fleet.apply("[providers.q]" + FAMILY.replace('provider = "p"', 'provider = "q"'))
    assert fleet.drain() == []
    fleet.settle(first)
    assert (fleet.drain(), fleet.job(job).provider, fleet.leaks()) == (["next"], "q", [])


def test_a_deadline_runs_while_it_waits(fleet):
    job = fleet.add(after=[fleet.add(delay="1h")], deadline="5s")
    fleet.pass_time(6)
    assert fleet.job(job).state == "expired"


def test_an_id_that_names_no_job_is_refused(fleet):
    with pytest.raises(UsageError, match="There is no job 'nope'"):
        fleet.add(after=["nope"])


def test_a_parent_holds_no_slot_and_goes_on_with_its_childrens_results(fleet):
    fleet.apply(FAMILY.replace("[providers.p]", "[providers.p]\nconcurrency = 1"))
    parent = start(fleet, "parent", target="h", tenant="acme", deadline="5s")
    children = spawn(asker(fleet, parent), "a", "b", "a")
    assert go_on(fleet, parent) == "waiting"
    assert {(fleet.job(c).tenant, fleet.job(c).parent) for c in children} == {
        ("acme", parent.job_id)
    }
    fleet.pass_time(6)
    assert "its children" in fleet.why(parent.job_id)["dependency"].detail

    for number in range(3):
        fleet.settle(one(fleet), result_json=str(number))
    again = one(fleet)
    assert (again.job_id, again.job.attempt, again.job.stage) == (parent.job_id, 1, 1)
    ask = asker(fleet, again)
    spawn(ask, "a")
    assert ask("inputs", skipped=0) == [0, 1, 2]
    go_on(fleet, again)
    fleet.settle(one(fleet), result_json='"second round"')
    assert asker(fleet, last := one(fleet))("inputs", skipped=0) == ["second round"]
    assert (fleet.settle(last), fleet.leaks()) == ("succeeded", [])


def test_a_parent_that_runs_again_finds_the_same_children(fleet, store):
    parent = start(fleet, target="h", priority=5)
    stale = asker(fleet, parent)
    children = spawn(stale, "a", "b", "a")
    fleet.settle(parent, "put_back")
    with pytest.raises(UsageError, match="the job is over"):
        spawn(stale, "c")
    assert spawn(asker(fleet, one(fleet)), "b", "a", "a") == [children[i] for i in (1, 0, 2)]
    assert fleet.job(parent.job_id).children == 3


@pytest.mark.parametrize("policy", [None, "[providers.p]"], ids=["unreadable", "without it"])
@pytest.mark.parametrize("provider", ["p", "q"])
def test_a_child_waits_for_a_handler_that_went_while_its_parent_ran(fleet, store, policy, provider):
    parent = start(fleet, target="h")
    if policy:
        fleet.apply(policy)
    else:
        store.redis.delete(keys.POLICY)
    (child,) = spawn(asker(fleet, parent), "a")
    assert (fleet.claim(), list(fleet.why(child))) == ([], ["no_policy"])

    fleet.apply(FAMILY.replace('provider = "p"', f'provider = "{provider}"') + "[providers.q]")
    claim = one(fleet)
    assert (claim.job_id, claim.job.lane.provider) == (child, provider)


def test_canceling_a_parent_cancels_all_below_it(fleet, store):
    parent = start(fleet, target="h")
    children = spawn(asker(fleet, parent), *map(str, range(100)))
    go_on(fleet, parent)
    child = one(fleet)
    (grandchild,) = spawn(asker(fleet, child), "x")
    control.cancel(store, parent.job_id)
    assert fleet.job(child.job_id).is_stopping
    go_on(fleet, child)
    assert fleet.drain() == []
    assert {fleet.job(job).state for job in [*children, grandchild]} == {"canceled"}


def test_a_family_shares_its_max_cost(fleet):
    fleet.apply(FAMILY + "cost = 0.3")
    parent = start(fleet, target="h", max_cost=1)
    children = spawn(asker(fleet, parent), *"abcd")
    go_on(fleet, parent, cost="0.2")
    running = fleet.claim()
    assert titles(running) == ["a", "b"]
    assert str(running[0].allowance) == "0.8"
    assert "with its children" in fleet.why(children[2])["budget"].detail

    for claim in running:
        fleet.settle(claim, cost="0.2")
    assert fleet.drain() == ["c"]
    receipt = fleet.job(children[3]).receipt
    assert (receipt.state, receipt.needs_person) == ("failed", True)
    assert "used up their max_cost" in receipt.error


def test_only_listed_handlers_and_so_many_generations(fleet):
    claim = start(fleet, target="h")
    with pytest.raises(UsageError, match="not in the `spawns` of handler h"):
        asker(fleet, claim)("spawn", handler="os.system", args=[], kwargs={}, title=None)
    for _ in range(5):
        spawn(asker(fleet, claim), "deeper")
        claim = one(fleet)
    with pytest.raises(UsageError, match="5 generations"):
        spawn(asker(fleet, claim), "deeper")


def test_a_board_is_bounded(fleet):
    ask = asker(fleet, start(fleet, target="h"))
    for number in range(100):
        ask("write_board", name=str(number), text="1")
    with pytest.raises(UsageError, match="100 names"):
        ask("write_board", name="more", text="1")
    with pytest.raises(UsageError, match="16 KiB"):
        ask("write_board", name="1", text=f'"{"x" * 20_000}"')
