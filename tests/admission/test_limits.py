"""Rate, concurrency, tokens and peaks."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lowtide.jobs.query.why import why
from tests.support.fleet import Fleet, titles

PEAK = '[providers.p.peak]\nwindows = ["Mon-Fri 09:00-14:00"]\n'


def test_the_bucket_gives_a_burst_and_then_the_rate(fleet, clock):
    fleet.apply("[providers.p]\nqps = 2\nburst = 3")
    jobs = fleet.add_many(10)
    assert len(fleet.claim()) == 3
    assert fleet.wait_s == 0.5
    clock.advance(microseconds=499_999)
    assert fleet.claim() == []
    assert fleet.why(jobs[3])["rate"].until - clock.now <= timedelta(milliseconds=1)
    clock.advance(microseconds=1)
    assert len(fleet.claim()) == 1
    clock.advance(hours=1)
    assert len(fleet.claim()) == 3


def test_a_clock_that_steps_back_refills_nothing_twice(fleet, clock):
    fleet.apply("[providers.p]\nqps = 1")
    fleet.add_many(3)
    assert len(fleet.claim()) == 1
    clock.advance(seconds=-60)
    assert fleet.claim() == []
    clock.advance(seconds=60.5)
    assert fleet.claim() == []


def test_applying_leaves_spent_tokens_alone(fleet):
    fleet.apply("[providers.p]\nqps = 0.01")
    fleet.add_many(2)
    assert len(fleet.claim()) == 1
    assert fleet.apply("[providers.p]\nqps = 0.02") == ["~ providers.p.qps = 0.02 (was 0.01)"]
    assert fleet.claim() == []


@pytest.mark.parametrize(
    ("settings", "first", "second"),
    [
        ("[providers.p]\nconcurrency = 2", {"tenant": "a"}, {"account": "b"}),
        (
            "[providers.p]\naccounts.a.concurrency = 2",
            {"account": "a"},
            {"account": "a", "tenant": "t"},
        ),
        ('[providers.p]\naccounts."*".concurrency = 2', {}, {"priority": -1}),
        ('[providers.p]\n[providers.q]\n[tenants."*"]\nconcurrency = 2', {}, {"provider": "q"}),
    ],
)
def test_a_cap_counts_every_job_in_its_scope(fleet, settings, first, second):
    fleet.apply(settings)
    fleet.add(**first)
    _, blocked = fleet.add_many(2, **second)
    running = fleet.claim()
    assert len(running) == 2
    assert list(fleet.why(blocked)) == ["concurrency"]
    fleet.settle(running[0])
    assert [claim.job_id for claim in fleet.claim()] == [blocked]


def test_a_default_cap_holds_for_each_name_apart_and_a_listed_one_wins(fleet):
    fleet.apply('[providers.p]\n[tenants."*"]\nconcurrency = 1\n[tenants.big]\nconcurrency = 3')
    for tenant in ["a", "b", "big"] * 4:
        fleet.add(tenant, tenant=tenant)
    assert sorted(titles(fleet.claim())) == ["a", "b", "big", "big", "big"]


def test_tokens_are_charged_by_the_estimate_and_corrected_by_the_use(fleet):
    fleet.apply("[providers.p]\ntokens_per_minute = 6000")
    jobs = fleet.add_many(3, tokens=4000)
    (first,) = fleet.claim()
    assert fleet.wait_s == 20
    assert list(fleet.why(jobs[1])) == ["tokens"]
    fleet.settle(first, tokens=1000)
    (second,) = fleet.claim()
    fleet.settle(second, tokens=11_000)
    assert fleet.claim() == []
    assert fleet.wait_s == 100


def test_small_jobs_do_not_starve_one_that_is_bigger_than_the_bucket(fleet, clock):
    fleet.apply("[providers.p]\ntokens_per_minute = 600")
    small = fleet.add_many(50, title="small", tokens=100, tenant="a")
    fleet.add("big", tokens=5000, tenant="b")
    assert fleet.drain() == ["small"]
    assert "which goes first, needs 5,000" in fleet.why(small[1])["tokens"].detail
    clock.advance(seconds=10)
    assert fleet.drain() == ["big"]


def test_a_peak_and_its_margin_hold_all_but_exempt_jobs(fleet, store, clock):
    fleet.apply(PEAK + 'margin = "30m"')
    job = fleet.add("cheap")
    fleet.add("urgent", allow_peak=True)
    assert fleet.drain() == ["urgent"]
    assert fleet.wait_s == 7200
    assert why(store, job).earliest_start == datetime(2027, 1, 4, 14, tzinfo=UTC)
    assert fleet.provider().backlog == {"peak": 1}

    clock.set(datetime(2027, 1, 5, 8, 30, tzinfo=UTC))
    assert "about to begin" in fleet.why(job)["peak"].detail
    clock.advance(microseconds=-1)
    assert fleet.drain() == ["cheap"]


def test_allow_peak_skips_no_other_rule(fleet):
    fleet.apply("[providers.p]\nqps = 0.1\n" + PEAK)
    _, second = fleet.add_many(2, allow_peak=True)
    assert len(fleet.claim()) == 1
    assert list(fleet.why(second)) == ["rate"]


def test_by_waits_for_the_cheap_hours_only_if_they_come_in_time(fleet, clock):
    fleet.apply(PEAK)
    fleet.add("in time", by="14:31")
    fleet.add("too late", by="14:29")
    fleet.add("short", by="14:29", timeout="5m")
    assert fleet.drain() == ["too late"]

    fleet.apply(PEAK.replace("14:00", "18:00"))
    clock.set(datetime(2027, 1, 4, 14, 0, 59, tzinfo=UTC))
    assert fleet.drain() == []
    clock.advance(seconds=1)
    assert fleet.drain() == ["in time"]


def test_a_backlog_is_not_old_for_the_time_that_it_waited_for_a_peak(fleet, clock):
    fleet.apply(PEAK)
    fleet.add()
    assert fleet.provider().runnable_since is None
    clock.set(datetime(2027, 1, 4, 13, 59, 59, tzinfo=UTC))
    fleet.pass_time(3)
    assert clock.now - fleet.provider().runnable_since < timedelta(seconds=3)


def test_the_table_ends_closed_and_a_sweep_extends_it(fleet, clock):
    fleet.apply(PEAK)
    job = fleet.add("late")
    clock.set(datetime(2028, 6, 4, 12, tzinfo=UTC))  # a Sunday
    assert fleet.claim() == []
    assert list(fleet.why(job)) == ["no_policy"]
    fleet.sweeper.sweep()
    assert fleet.drain() == ["late"]


@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    zone=st.sampled_from(["Europe/Berlin", "America/New_York", "Australia/Lord_Howe"]),
    day=st.sampled_from([(3, 14), (3, 28), (4, 3), (10, 2), (10, 31), (11, 7)]),
    start=st.integers(0, 23),
    hours=st.integers(1, 12),
    margin=st.integers(0, 90),
    minutes=st.lists(st.integers(-600, 1440), min_size=5, max_size=5),
)
def test_the_script_agrees_with_zoneinfo_across_daylight_saving(
    store, clock, zone, day, start, hours, margin, minutes
):
    store.redis.flushall()
    clock.set(datetime(2027, 1, 4, tzinfo=UTC))
    fleet = Fleet(store, clock)
    fleet.apply(
        f'[providers.p.peak]\ntimezone = "{zone}"\nmargin = "{margin}m"\n'
        f'windows = ["{start:02}:00-{(start + hours) % 24:02}:00"]'
    )
    for minute in minutes:
        clock.set(datetime(2027, *day, tzinfo=UTC) + timedelta(minutes=minute, seconds=20))
        ahead = (clock.now + timedelta(minutes=n) for n in range(margin + 1))
        in_peak = any((t.astimezone(ZoneInfo(zone)).hour - start) % 24 < hours for t in ahead)
        fleet.add()
        assert bool(fleet.drain()) is not in_peak
