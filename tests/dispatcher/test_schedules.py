import json
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from lowtide.dispatcher.intake import Intake
from lowtide.dispatcher.schedules.scheduler import Scheduler
from lowtide.dispatcher.schedules.settings import ScheduleSettings
from lowtide.dispatcher.schedules.state import read_schedules, remove_other_schedules
from lowtide.dispatcher.settings import DispatcherSettings
from lowtide.jobs.query.selection import list_jobs
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.store import keys
from tests.support.crashes import crashing_at_enqueue

HANDLER = '[providers.p]\n[handlers.h]\nkind = "command"\nargv = ["cat"]\nprovider = "p"\n'


@pytest.fixture
def make(fleet, store):
    fleet.apply(HANDLER)

    def make(cron="0 * * * *", text="Digest", **settings):
        settings = ScheduleSettings(cron=cron, handler="h", text=text, **settings)
        scheduler = Scheduler(store, Enqueuer(store), {"digest": settings}, "UTC")
        scheduler.step()
        return scheduler

    return make


def run(fleet, schedulers, minutes, every=10):
    """The times at which jobs ran."""
    times = []
    for _ in range(minutes // every):
        fleet.clock.advance(minutes=every)
        for scheduler in schedulers:
            scheduler.step()
        times += [fleet.clock.now for _ in fleet.drain()]
    return times


def test_two_dispatchers_make_one_job_for_each_occurrence(fleet, make):
    assert [at.hour for at in run(fleet, [make(), make()], 180)] == [13, 14, 15]
    assert run(fleet, [make()], 10) == []


@pytest.mark.parametrize(("day", "daily"), [((2027, 3, 27), "03:00"), ((2027, 10, 30), "02:30")])
@pytest.mark.parametrize("cron", ["30 2 * * *", "30 * * * *"])
def test_both_daylight_saving_nights(fleet, make, clock, day, daily, cron):
    clock.set(datetime(*day, 12, tzinfo=UTC))
    times = run(fleet, [make(cron, timezone="Europe/Berlin")], 24 * 60, every=30)
    local = [f"{at.astimezone(ZoneInfo('Europe/Berlin')):%H:%M}" for at in times]
    assert local == [daily] if cron.startswith("30 2") else len(local) == 24


@pytest.mark.parametrize(("catch_up", "late"), [(True, 1), (False, 0)])
def test_missed_occurrences_are_caught_up_once(fleet, make, clock, catch_up, late):
    make(catch_up=catch_up)
    clock.advance(days=400, minutes=10)
    scheduler = make(catch_up=catch_up)
    assert len(fleet.drain()) == late
    assert len(run(fleet, [scheduler], 60)) == 1


@pytest.mark.parametrize(("overlap", "jobs"), [(False, 1), (True, 3)])
def test_jobs_do_not_pile_up_behind_one_that_has_not_ended(
    fleet, make, store, clock, overlap, jobs
):
    scheduler = make(overlap=overlap)
    for _ in range(3):
        clock.advance(hours=1)
        scheduler.step()
    assert len(list_jobs(store)) == jobs
    assert ("previous job" in read_schedules(store, clock.now)[0].problem) != overlap
    fleet.drain()
    scheduler.step()
    assert len(fleet.drain()) == (0 if overlap else 1)


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_crash_around_storing_loses_and_doubles_nothing(fleet, make, clock, is_stored):
    scheduler = make()
    clock.advance(hours=1)
    with crashing_at_enqueue(is_stored=is_stored):
        scheduler.step()
    ran = fleet.drain()
    make()
    assert ran + fleet.drain() == ["Digest"]


@pytest.mark.parametrize("text", ["Digest", "Reworded"])
def test_a_job_that_was_dropped_while_still_owed_is_not_added_again(
    fleet, make, store, clock, text
):
    scheduler = make("0 13 1 * *")
    clock.advance(days=31)
    with crashing_at_enqueue(is_stored=True):
        scheduler.step()
    assert fleet.drain() == ["Digest"]
    clock.advance(days=8)
    fleet.sweeper.catch_up()
    make("0 13 1 * *", text=text)
    assert list_jobs(store) == []
    assert not read_schedules(store, clock.now)[0].problem


def test_changing_the_time_catches_up_on_nothing(fleet, make, clock):
    make("0 7 * * *")
    clock.advance(hours=5)
    make("0 14 * * *")
    assert fleet.drain() == []


def test_a_time_that_has_only_just_passed_is_not_caught_up_after_a_change(fleet, make, clock):
    stale = make("0 3 * * *")
    clock.advance(hours=1, seconds=30)
    changed = make("0 13 * * *")
    assert fleet.drain() == []
    # A dispatcher that still has the old time leaves the new one alone.
    times = []
    for _ in range(24):
        clock.advance(hours=1)
        changed.step(), stale.step()
        times += [clock.now.hour for _ in fleet.drain()]
    assert times == [13]


def test_a_removed_schedule_is_not_listed_and_starts_afresh_when_put_back(
    fleet, make, store, clock
):
    running = make("25 12 * * *")
    remove_other_schedules(store, ["another"])
    running.step()  # before its dispatcher takes up the new settings
    assert read_schedules(store, clock.now) == []
    clock.advance(minutes=26)
    put_back = make("25 12 * * *")
    assert fleet.drain() == [] and len(read_schedules(store, clock.now)) == 1
    assert len(run(fleet, [put_back], 24 * 60, every=60)) == 1


def test_a_dispatcher_with_other_settings_keeps_its_schedule(fleet, make, store):
    elsewhere = make("5 12 * * *")
    remove_other_schedules(store, [])
    assert len(run(fleet, [elsewhere], 10)) == 1


def test_a_job_that_cannot_be_added_is_shown_and_added_later(fleet, make, store, clock):
    scheduler = make()
    fleet.apply(HANDLER.replace("]\n", "]\nbudget = { daily = 1 }\n", 1))
    assert run(fleet, [scheduler], 70) == []
    assert "needs an estimate" in read_schedules(store, clock.now)[0].problem
    fleet.apply(HANDLER)
    assert len(run(fleet, [scheduler], 10)) == 1
    clock.advance(minutes=5)
    assert read_schedules(store, clock.now)[0].problem == "no dispatcher serves it"


def many(count, cron="0 * * * *"):
    return {f"s{n}": ScheduleSettings(cron=cron, handler="h", text="x") for n in range(count)}


def test_idle_schedules_share_one_thread_and_a_few_requests(fleet, store, clock, round_trips):
    fleet.apply(HANDLER)
    settings = DispatcherSettings(schedules=many(500))
    (loop,) = Intake(store, Enqueuer(store), settings, "UTC", lambda *_: None).loops
    loop.step()
    trips = []
    for _ in range(130):
        clock.advance(seconds=1)
        trips.append(round_trips(loop.step))
    # The test's clock saves each step one request. Twice a minute, all are marked as served.
    assert sorted(trips) == [1] * 126 + [7] * 4
    assert {schedule.problem for schedule in read_schedules(store, clock.now)} == {""}


def test_schedules_that_are_held_up_take_turns(fleet, store, clock, round_trips):
    fleet.apply(HANDLER)
    scheduler = Scheduler(store, Enqueuer(store), many(50), "UTC")
    for _ in range(3):
        scheduler.step()
        clock.advance(hours=1)
    scheduler.step()
    assert round_trips(scheduler.step) == 21
    assert len(fleet.drain()) == 50
    for _ in range(3):
        clock.advance(seconds=1)
        scheduler.step()
    assert len(fleet.drain()) == 50


def test_a_damaged_schedule_holds_up_no_other_and_is_logged_once(fleet, store, clock, caplog):
    fleet.apply(HANDLER)
    scheduler = Scheduler(store, Enqueuer(store), many(3), "UTC")
    scheduler.step()
    sound = store.redis.hget(keys.SCHEDULES, "s0")
    store.redis.hset(keys.SCHEDULES, "s0", json.dumps(json.loads(sound) | {"done_ms": "never"}))
    assert len(run(fleet, [scheduler], 120)) == 4
    assert [record.message for record in caplog.records] == ["Schedule s0"]
    store.redis.hset(keys.SCHEDULES, "s0", sound)
    scheduler.step()
    assert len(fleet.drain()) == 1


def test_the_commands_show_the_next_time_and_name_mistakes(project):
    schedule = '[schedules.digest]\ncron = "@yearly"\nhandler = "h"\n'
    project.apply(HANDLER + schedule)
    assert "no dispatcher serves it" in project.run("plan").stdout
    project.run("dispatch", "--once")
    assert "-01-01T00:00:00" in project.json("status")["schedules"][0]["next_at"]
    assert "0 0 1 1 * (UTC)" in project.run("status").stdout
    project.write("lowtide.toml", HANDLER)
    project.run("apply")
    assert project.json("status")["schedules"] == []
    for wrong, words in [("0 0 30 2 *", "is no schedule"), ("0 7 * * * *", "Write minute")]:
        project.write("lowtide.toml", HANDLER + schedule.replace("@yearly", wrong))
        assert words in project.run("plan", status=2).stderr
