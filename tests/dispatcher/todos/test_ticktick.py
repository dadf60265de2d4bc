import copy
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from lowtide.dispatcher.health import read_health
from lowtide.dispatcher.todos.poller import DOUBT_EMPTY_FOR
from lowtide.dispatcher.todos.sources.source import SourceError
from tests.support.fake_ticktick import BUILTIN_INBOX, INBOX, OUTBOX, RATE_LIMITED, stamp


def midnight(dida, days=0, zone="Asia/Shanghai"):
    """An all-day date as the API gives it: local midnight, in UTC."""
    local = dida.store.now().astimezone(ZoneInfo(zone)) + timedelta(days=days)
    return stamp(local.replace(hour=0, minute=0, second=0).astimezone(UTC))


def test_success_completes_and_comments_and_writes_nothing_else(dida, api):
    task = api.add("read", content="chapter 1", priority=3, dueDate=midnight(dida), isAllDay=True)
    before = copy.deepcopy(task)
    assert dida.run_all() == ["read\n\nchapter 1"]
    assert task == before | {"status": 2}
    (comment,) = api.comments[task["id"]]
    assert comment.startswith("lowtide: succeeded") and "did read" in comment


def test_a_failure_is_commented_and_runs_again_only_after_an_edit(dida, api):
    task = api.add("fail")
    assert dida.run_all() + dida.run_all() == ["fail"]
    assert task["status"] == 0 and "it broke" in api.comments[task["id"]][0]
    task["title"] = "mended"
    assert dida.run_all() == ["mended"]
    assert task["status"] == 2


def test_kinds_of_task(dida, api):
    parent = api.add("parent", childIds=["t2"])
    api.add("child", parentId=parent["id"], priority=5)
    rows = [{"title": "socks", "status": 1}, {"title": "hat", "status": 0}]
    api.add("pack", kind="CHECKLIST", desc="light", items=rows)
    api.add("reopened", completedTime="2026-01-01T00:00:00.000+0000")
    api.add("a note", kind="NOTE")
    api.add("abandoned", status=-1)
    api.add("mine #Manual")
    api.add("odd date", dueDate="soon")
    api.add("odd zone", dueDate=midnight(dida), timeZone="Mars/Olympus")
    assert dida.run_all() == [
        "child",
        "parent",
        "pack\n\nlight\n- [x] socks\n- [ ] hat",
        "reopened",
    ]
    assert dida.verdicts() == {
        "a note": "closed",
        "mine #Manual": "listed",
        "odd date": "held",
        "odd zone": "held",
    }


@pytest.mark.parametrize("zone", ["Asia/Shanghai", "America/Los_Angeles"])
def test_an_all_day_task_runs_from_midnight_in_its_own_zone(dida, api, clock, zone):
    due = midnight(dida, 1, zone)
    api.add("a", dueDate=due, isAllDay=True, timeZone=zone)
    clock.advance(seconds=(datetime.fromisoformat(due) - dida.store.now()).total_seconds() - 1)
    dida.dispatch()
    assert dida.verdicts() == {"a": "later"}
    clock.advance(seconds=1)
    assert dida.run_all() == ["a"]


def test_a_range_of_days_is_seen_on_its_first_and_run_on_its_last(dida, api, clock):
    api.add("a", startDate=midnight(dida), dueDate=midnight(dida, 2), isAllDay=True)
    dida.dispatch()
    assert dida.verdicts() == {"a": "listed"}
    clock.advance(days=1)
    assert dida.run_all() == ["a"]


def test_a_listing_that_lags_after_completion_runs_nothing_again(dida, api):
    api.add("a")
    api.add("other #manual")
    api.lag()
    stale = api.stale
    assert dida.run_all() + dida.run_all() == ["a"]
    api.stale = None
    dida.dispatch()
    api.stale = stale
    assert dida.run_all() == []


@pytest.mark.parametrize(
    "rule", ["RRULE:FREQ=DAILY;INTERVAL=1", "ERULE:NAME=CUSTOM;TT_SKIP=HOLIDAY"]
)
def test_each_occurrence_of_a_repeating_task_runs_once(dida, api, clock, rule):
    task = api.add("daily", dueDate=midnight(dida), isAllDay=True, repeatFlag=rule)
    api.lag()
    first_day = api.stale
    assert dida.run_all() + dida.run_all() == ["daily"]
    api.stale = None
    assert dida.run_all() == []

    clock.advance(days=1)
    dida.dispatch()
    api.stale = first_day
    assert dida.run_all() == ["daily"]
    api.stale = None
    assert dida.run_all() == []
    assert task["dueDate"] == midnight(dida, 1)


@pytest.mark.parametrize("lost", ["/comment", "/complete"])
def test_a_write_back_whose_reply_was_lost_is_not_done_twice(dida, api, clock, lost):
    task = api.add("daily", dueDate=midnight(dida), isAllDay=True, repeatFlag="RRULE:FREQ=DAILY")
    api.lose_reply.add(lost)
    dida.run_all()
    assert read_health(dida.store).undelivered == 1
    clock.advance(seconds=5)
    assert dida.run_all() == []
    assert (task["dueDate"], len(api.comments[task["id"]])) == (midnight(dida, 1), 1)
    assert read_health(dida.store).undelivered == 0


def test_a_refused_comment_does_not_keep_the_task_open(dida, api):
    task = api.add("a")
    api.refuse["/comment"] = (500, None)
    dida.run_all()
    assert (task["status"], read_health(dida.store).undelivered) == (2, 1)


def test_a_waiting_job_follows_its_task(dida, api):
    finished, deleted, postponed, reworded = map(api.add, ["one", "two", "three", "four"])
    dida.dispatch()
    job = dida.job_of("four")
    api.complete(finished)
    api.deleted.add(deleted["id"])
    postponed["dueDate"] = midnight(dida, 3)
    reworded["title"] = "five"
    dida.dispatch()
    assert dida.job_of("five").id == job.id
    assert dida.run_all() == ["five"]
    assert list(api.comments) == [reworded["id"]]


def test_a_task_that_is_edited_while_it_runs_does_not_run_again(dida, api):
    task = api.add("a")
    dida.dispatch()
    (claim,) = dida.claim()
    task |= {"title": "b", "dueDate": midnight(dida)}
    dida.dispatch()
    dida.settle(claim)
    assert dida.run_all() == []


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((200, {}), "unknown id"),
        ((200, None), "unknown id"),
        ((200, b"<html>"), "other than JSON"),
        ((200, {"project": {}, "tasks": [{"title": "no id"}]}), "does not describe"),
        ((401, None), "has expired"),
        ((500, None), "HTTP 500"),
        (RATE_LIMITED, "rate limit"),
    ],
)
def test_a_failed_poll_says_why_and_withdraws_nothing(dida, api, answer, message):
    api.add("a")
    dida.dispatch()
    api.refuse["/data"] = answer
    (error,) = dida.dispatcher().run_once()
    assert message in str(error) and message in dida.health().error
    assert (dida.waiting(), dida.verdicts(), dida.health().failures) == (["a"], {"a": "waiting"}, 1)


def test_an_empty_listing_is_doubted_but_for_what_is_known_to_be_finished(dida, api, clock):
    finished = api.add("finished")
    api.add("missing")
    dida.dispatch()
    api.complete(finished)
    api.stale = []
    dida.dispatch(times=3)
    assert dida.waiting() == ["missing"]
    clock.advance(seconds=DOUBT_EMPTY_FOR.total_seconds())
    dida.dispatch()
    assert dida.waiting() == []


@pytest.mark.parametrize(
    ("projects", "message"),
    [
        ([{**INBOX, "id": "p-new"}, OUTBOX], "unknown id 'p-in'; the list .* has the id 'p-new'"),
        ([{**INBOX, "name": "Shopping"}, OUTBOX], "is named 'Shopping'"),
        ([{**INBOX, "closed": True}, OUTBOX], "archived"),
        ([{**INBOX, "kind": "NOTE"}, OUTBOX], "list of notes"),
        ([INBOX, {**INBOX, "id": "p-twin"}, OUTBOX], "duplicate name"),
        ([INBOX], "the outbox has the unknown id"),
    ],
)
def test_the_lists_are_checked(dida, api, projects, message):
    api.projects = projects
    with pytest.raises(SourceError, match=message):
        dida.source().poll()


def test_the_built_in_inbox_is_a_list_too(dida, api):
    dida.settings["inbox"] = {"id": "inbox", "name": "Inbox"}
    task = api.add("a", projectId=BUILTIN_INBOX)
    assert dida.run_all() == ["a"]
    assert task["status"] == 2


def test_a_missing_token_is_named_and_nothing_is_sent(dida, api, monkeypatch):
    monkeypatch.delenv("DIDA_TOKEN")
    with pytest.raises(SourceError, match=r"\$DIDA_TOKEN holds no token"):
        dida.source().poll()
    assert api.requests == []


def test_after_the_rate_limit_it_keeps_silent(dida, api):
    api.refuse["/project"] = RATE_LIMITED
    source = dida.source()
    for _ in range(3):
        with pytest.raises(SourceError, match="rate limit"):
            source.poll()
    assert len(api.requests) == 1


def test_all_dispatchers_together_stay_under_the_rate_limit(dida, api, clock):
    for number in range(40):
        api.add(f"task {number}")
    dida.run_all(then_dispatch=False)
    clock.advance(minutes=1)
    by_minute = []
    while api.titles_in(INBOX) and len(by_minute) < 10:
        api.requests.clear()
        for _ in range(2):
            dida.dispatcher().run_once()
        by_minute.append(len(api.requests))
        clock.advance(minutes=1)
    assert api.titles_in(INBOX) == []
    assert max(by_minute) <= 100 and sum(by_minute[:5]) <= 300


def test_the_outbox_gets_each_item_once_and_without_tags(dida, api, clock):
    api.add("blocked")
    api.add("propose")
    api.bodiless_writes = True
    api.lose_reply.add("/task")
    dida.run_all()
    clock.advance(seconds=5)
    assert dida.run_all() == []
    assert api.titles_in(OUTBOX) == ["Needs you: blocked", "next ＃peak"]
    assert api.titles_in(INBOX) == ["blocked"]


@pytest.mark.parametrize("bodiless_writes", [False, True])
def test_a_throwaway_task_runs_and_is_deleted(dida, api, clock, bodiless_writes):
    api.bodiless_writes = bodiless_writes
    clock.set(datetime.now(UTC))
    source = dida.source()
    with source.throwaway("self-test") as task_id:
        assert not source.is_completed(task_id)
        assert dida.run_all() == ["self-test"]
        assert source.is_completed(task_id)
    assert api.deleted == {task_id}


def test_an_overdue_series_runs_once(dida, api):
    daily = {"isAllDay": True, "repeatFlag": "RRULE:FREQ=DAILY"}
    task = api.add("daily", dueDate=midnight(dida, -5), **daily)
    assert dida.run_all() + dida.run_all() == ["daily"]
    assert task["dueDate"] == midnight(dida, 1)


def test_a_subtask_is_held_back_with_its_parent(dida, api):
    later = api.add("later", dueDate=midnight(dida, 3))
    parents = [later, api.add("by hand #manual"), api.add("dropped", status=-1)]
    for parent in [*parents, api.add("done", status=2), {"id": "gone", "title": "gone"}]:
        child = api.add(f"under {parent['id']}", parentId=parent["id"])
        api.add(f"deep under {parent['title'][:4]}", parentId=child["id"])
    api.add("own date", parentId=later["id"], dueDate=midnight(dida))
    dida.dispatch()
    ran = ["deep under done", "deep under gone", "own date", "under gone", "under t4"]
    assert dida.waiting() == ran
