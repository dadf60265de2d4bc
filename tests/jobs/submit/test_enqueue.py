from decimal import Decimal

import pytest

from lowtide.base.errors import LowtideError, UsageError
from lowtide.base.text import one_line
from lowtide.jobs.control import control
from lowtide.jobs.query.batches import Tally
from lowtide.jobs.query.events import read_events
from lowtide.jobs.query.records import NoSuchJob
from lowtide.jobs.query.selection import list_jobs
from lowtide.jobs.submit.enqueue import BadRequest
from lowtide.store import keys

POLICY = '[providers.p]\n[providers.deepseek]\n[handlers.report]\nkind = "command"\nargv = ["cat"]'


def nested(levels):
    return [nested(levels - 1)] if levels else 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"provider": "deepsek"}, "Did you mean 'deepseek'"),
        ({"target": "reprot"}, "Did you mean 'report'"),
        ({"target": "__main__.work"}, "cannot import"),
        ({"target": "./script.sh"}, "after `--`"),
        ({"args": [object()]}, "not JSON"),
        ({"args": [float("nan")]}, "not JSON"),
        ({"args": [{1: "a"}]}, "not JSON"),
        ({"args": "text"}, "must be a list"),
        ({"args": [nested(101)]}, "nested"),
        ({"args": ["x" * 2**20]}, "1 MiB"),
        ({"tenant": "a.b"}, "no valid tenant"),
        ({"account": ""}, "no valid account"),
        ({"priority": 1001}, "-1000 to 1000"),
        ({"cost": -1}, "not an amount"),
        ({"timeout": 0}, "longer than zero"),
        ({"delay": "soon"}, "not a duration"),
        ({"delay": "1m", "at": "13:00"}, "not both"),
        ({"key": ""}, "A key is text"),
        ({"target": None, "argv": ["a\0b"]}, "NUL"),
    ],
)
def test_a_bad_job_is_refused_clearly_and_nothing_of_its_batch_is_stored(
    fleet, store, options, message
):
    fleet.apply(POLICY)
    keys = set(store.redis.keys())
    with pytest.raises(BadRequest, match=message) as refusal:
        fleet.enqueuer.enqueue([*[fleet.request()] * 60, fleet.request(**options)])
    assert refusal.value.index == 60
    assert set(store.redis.keys()) == keys


def test_a_producer_learns_of_a_newer_policy(fleet):
    fleet.apply()
    fleet.add()
    fleet.apply(POLICY)
    assert fleet.job(fleet.add(provider="deepseek")).provider == "deepseek"
    fleet.apply()
    with pytest.raises(UsageError, match="no provider 'deepseek'"):
        fleet.add(provider="deepseek")


def test_a_key_is_scoped_to_tenant_and_handler(fleet):
    fleet.apply(POLICY)
    first = fleet.add(key="k")
    assert fleet.add(key="k") == first
    assert len({first, fleet.add(key="k", tenant="t"), fleet.add(key="k", target="report")}) == 3


def test_a_key_holds_however_its_function_is_spelt(fleet):
    fleet.apply()
    assert fleet.add(key="k", target="myapp:ocr") == fleet.add(key="k", target="myapp.ocr")


def test_a_key_with_other_arguments_is_an_error_that_stores_nothing(fleet):
    fleet.apply()
    fleet.add(key="k", args=[1])
    with pytest.raises(UsageError, match="other arguments"):
        fleet.enqueuer.enqueue([*[fleet.request()] * 200, fleet.request(key="k", args=[2])])
    assert fleet.provider().waiting == 1


def test_a_key_outlives_the_result_by_weeks(fleet, store, clock):
    fleet.apply()
    job = fleet.add(key="k")
    fleet.drain()
    assert 29 * 86_400 < store.redis.ttl(store.redis.keys("lowtide:key:*")[0]) <= 30 * 86_400

    clock.advance(days=8)
    fleet.sweeper.catch_up()
    with pytest.raises(NoSuchJob):
        fleet.job(job)
    (again,) = fleet.enqueuer.enqueue([fleet.request(key="k")])
    assert (again.id, again.state, again.duplicate) == (job, "succeeded", True)
    assert store.redis.keys("rq:*") == []


def test_only_so_many_ended_jobs_are_kept_and_no_unread_event_is_dropped(fleet, store):
    fleet.apply("max_ended_jobs = 10\n[providers.p]")
    store.redis.hset(keys.CURSORS, "slow", "0-0")
    fleet.add_many(300)
    fleet.drain()
    fleet.sweeper.catch_up()
    assert len(list_jobs(store)) == len(store.redis.keys("rq:job:*")) == 10
    assert len(read_events(store, count=1000)) == 601
    store.redis.hdel(keys.CURSORS, "slow")
    fleet.sweeper.catch_up()
    assert len(read_events(store, count=1000)) < 200


def test_the_backlog_has_a_limit(fleet):
    fleet.apply("max_backlog = 100\n[providers.p]")
    fleet.add_many(40)
    with pytest.raises(LowtideError, match="max_backlog"):
        fleet.add_many(61)
    assert fleet.provider().waiting == 40


def test_a_batch_gets_one_tally_when_its_last_job_ends(fleet, store):
    fleet.apply()
    jobs = fleet.add_many(120, cost="0.5")
    control.cancel(store, jobs[0])
    fleet.settle(fleet.claim(1)[0], "failed")
    fleet.drain()
    (tally,) = [event for event in read_events(store, count=999) if isinstance(event, Tally)]
    assert tally.counts == {"succeeded": 118, "failed": 1, "canceled": 1}
    assert tally.cost == Decimal("59.5")
    assert fleet.leaks() == []


def test_listing_misses_no_job_even_if_many_ended_at_once(fleet, store):
    fleet.apply()
    jobs = fleet.add_many(250, deadline="1s") + fleet.add_many(150)
    fleet.pass_time(2)
    assert sorted(job.id for job in list_jobs(store)) == sorted(jobs)
    assert [job.state for job in list_jobs(store, "waiting", 3)] == ["waiting"] * 3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\x1b[31mred\x1b[0m\r\n\x1b]0;title\x07 ok\x00", "red ok"),
        ("完" * 20, "完" * 9 + "…"),
        ("1234567👨‍👩‍👧 and more", "1234567…"),
        ("123456🇩🇪🇫🇷 and more", "123456🇩🇪…"),
    ],
)
def test_a_summary_is_one_clean_line_cut_between_characters(text, expected):
    assert one_line(text, 10) == expected
