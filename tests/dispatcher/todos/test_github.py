from contextlib import closing

import pytest
from pydantic import ValidationError

from lowtide.dispatcher.todos.snapshot import read_snapshot
from lowtide.dispatcher.todos.sources import github as github_source
from lowtide.dispatcher.todos.sources import github_api
from lowtide.dispatcher.todos.sources.source import SourceError
from tests.dispatcher.conftest import Desk
from tests.support.fake_github import ADA, EVE, TOKEN, FakeGitHub


@pytest.fixture
def github(monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(github_api, "WRITE_EVERY_S", 0)
    monkeypatch.setattr(github_source, "EVENT_LAG_S", 0)
    with FakeGitHub() as server:
        yield server
        server.shutdown()


@pytest.fixture
def desk(store, github):
    repo = {"repo": "acme/shop", "label": "agent work", "token_env": "GITHUB_TOKEN"}
    return Desk(store, "issues", kind="github", base_url=github.url, **repo)


@pytest.fixture
def source(desk):
    with closing(desk.source()) as source:
        yield source


def reasons(desk):
    return [row.reason for row in read_snapshot(desk.store, desk.name)]


def test_a_labelled_issue_runs_once_gets_a_comment_and_loses_its_label(desk, github):
    github.open("Fix @all", body="it is\r\na 500")
    github.open("No label", labeler=None)
    github.open("A pull request", pull_request={})
    assert desk.run_all() == ["Fix @all\n\nit is\na 500\n\nlink/1"]
    assert desk.run_all() == []
    ((comment,),) = filter(None, github.comments.values())
    mark, outcome, rest = comment["body"].split("\n", 2)
    assert (mark, ": succeeded " in outcome) == ("<!-- lowtide -->", True)
    assert rest == "\n```text\ndid Fix @all it is a 500 link/1\n```"
    assert (github.issues[1]["labels"], github.issues[1]["state"]) == ([], "open")
    github.label(1)
    assert len(desk.run_all()) == 1


@pytest.mark.parametrize(("more", "is_told"), [({}, False), ({"reply_with": "summary"}, True)])
def test_a_public_issue_gets_the_outcome_alone_by_default(desk, github, more, is_told):
    github.is_private = False
    desk.settings |= more
    github.open("Fix it")
    desk.run_all()
    assert ("did Fix it" in github.comments[1][0]["body"]) == is_told


def test_a_write_back_that_is_cut_off_comments_once_and_runs_nothing_again(desk, github, clock):
    github.open("Fix it")
    github.refusals["DELETE"] = 502, {}, "Bad Gateway"
    desk.run_all()
    assert github.issues[1]["labels"] and desk.run_all() == []
    clock.advance(minutes=1)
    desk.dispatch()
    assert (len(github.comments[1]), github.issues[1]["labels"]) == (1, [])


def test_a_locked_issue_is_not_blamed_on_the_token(desk, github, source):
    github.open("Fix it")
    github.refusals["POST"] = 403, {}, "Unable to create comment because issue is locked."
    with pytest.raises(SourceError, match="unlock it"), source.throwaway("a test"):
        pass


def test_only_the_label_of_an_allowed_person_counts(desk, github):
    github.open("By a template", author=EVE, labeler=EVE)
    github.relabel(github.open("Set again by a stranger"), EVE)
    github.open("By nobody", labeler=None, labels=[{"name": "agent work"}])
    github.label(github.open("By a deleted account", labeler=None), actor=None)
    assert desk.run_all() == []
    assert set(desk.verdicts().values()) == {"held"}
    assert "set by eve, who has no write access" in reasons(desk)[0]
    github.relabel(1)
    assert desk.run_all() == ["By a template\n\nlink/1"]


def test_senders_replace_write_access(desk, github):
    desk.settings["senders"] = EVE["id"]
    github.open("Ada's")
    github.open("Eve's", labeler=EVE)
    desk.dispatch()
    assert desk.waiting() == ["Eve's"]


def test_a_strangers_edit_after_the_label_holds_the_task(desk, github):
    github.open("Eve's", author=EVE)
    github.open("Ada's")
    desk.dispatch()
    for issue in github.issues.values():
        issue["body"] = "and more"
    assert desk.run_all() == ["Ada's\n\nand more\n\nlink/2"]
    assert "may have changed since the label" in reasons(desk)[0]
    github.relabel(1)
    assert desk.run_all() == ["Eve's\n\nand more\n\nlink/1"]


def test_a_failed_issue_keeps_its_label_and_runs_again_only_when_asked(desk, github):
    github.open("It will fail", author=EVE)
    desk.run_all()
    assert "it broke" in github.comments[1][0]["body"]
    github.label(1, "bug")
    assert desk.run_all() == []
    github.issues[1]["body"] = "again"
    assert desk.run_all() == []
    github.relabel(1)
    assert len(desk.run_all()) == 1


def test_labels_are_tags_but_a_strangers_choose_nothing(desk, github):
    desk.settings["handlers"] = ["other"]
    github.label(github.open("Ada's"), "Other")
    github.label(github.open("Eve's"), "Other", EVE)
    github.label(github.open("Manual"), "manual", EVE)
    desk.dispatch()
    assert {title: desk.job_of(title).handler for title in desk.waiting()} == {
        "Ada's": "other",
        "Eve's": "agent",
    }


def test_closing_or_unlabelling_withdraws_a_waiting_job(desk, github):
    github.open("Closed")
    github.open("Unlabelled")
    desk.dispatch()
    github.issues[1]["state"] = "closed"
    github.label(2, event="unlabeled")
    assert desk.run_all() == []
    assert github.comments == {1: [], 2: []}


def test_a_label_set_anew_during_a_run_outlasts_that_run(desk, github):
    github.open("Fix it")
    desk.dispatch()
    (claim,) = desk.claim()
    github.relabel(1)
    desk.settle(claim)
    assert len(desk.run_all()) == 1
    assert len(github.comments[1]) == 2


def test_unchanged_pages_are_free_and_a_new_page_is_seen(source, github, monkeypatch):
    monkeypatch.setattr(github_api, "PAGE_SIZE", 3)
    for count in range(1, 8):
        github.open(f"Issue {count}")
        assert len(source.poll().tasks) == count
    github.statuses.clear()
    assert len(source.poll().tasks) == 7
    assert set(github.statuses) == {304}


def test_the_token_follows_no_link_to_another_server(source, github, monkeypatch):
    monkeypatch.setattr(github_api, "PAGE_SIZE", 1)
    github.open("One")
    github.open("Two")
    with FakeGitHub() as other:
        github.link_url = other.url
        with pytest.raises(SourceError, match="next page"):
            source.poll()
        other.shutdown()
    assert other.statuses == []


@pytest.mark.parametrize(
    ("status", "headers", "wait_s"),
    [
        (403, {"retry-after": 90, "x-ratelimit-remaining": 0, "x-ratelimit-reset": 600}, 90),
        (403, {"x-ratelimit-remaining": 0, "x-ratelimit-reset": 600}, 600),
        (403, {}, 60),
        (429, {}, 60),
    ],
)
def test_every_process_keeps_silent_as_long_as_github_asks(
    desk, source, github, clock, status, headers, wait_s
):
    if "x-ratelimit-reset" in headers:
        headers = headers | {"x-ratelimit-reset": int(clock.now.timestamp()) + 600}
    github.refusals["GET"] = status, headers, "You have exceeded a secondary rate limit"
    with closing(desk.source()) as other:
        for each, then_s in ((source, wait_s - 1), (other, 1)):
            with pytest.raises(SourceError, match="rate limit was reached"):
                each.poll()
            clock.advance(seconds=then_s)
    assert github.statuses == [status]
    assert source.poll().tasks == []


def test_a_failed_poll_names_its_cause_and_withdraws_nothing(desk, github, monkeypatch):
    github.open("Fix it")
    desk.dispatch()

    def error():
        with closing(desk.dispatcher()) as dispatcher:
            return str(*dispatcher.run_once())

    for status, cause in {404: "Check `repo`", 403: "read and write", 200: "base_url"}.items():
        github.refusals["GET"] = status, {}, {"message": "no"}
        assert cause in error()
    for token, cause in {"wrong": "Renew the token in $GITHUB_TOKEN", "": "holds no token"}.items():
        monkeypatch.setenv("GITHUB_TOKEN", token)
        assert cause in error()
    assert desk.waiting() == ["Fix it"]


def test_the_self_tests_issue_runs_and_is_closed(desk, source, github):
    with source.throwaway("self-test") as task_id:
        assert [task.id for task in source.poll().tasks] == [task_id]
        assert not source.is_completed(task_id)
        desk.run_all()
        assert source.is_completed(task_id)
    assert github.issues[1]["state"] == "closed"


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"repo": "https://github.com/acme/shop"}, "acme/shop"),
        ({"repo": "acme/.."}, "no repository"),
        ({"label": "a,b"}, "comma"),
        ({"senders": ["ada"]}, "login can change hands"),
    ],
)
def test_wrong_settings_are_told_apart(desk, wrong, cause):
    with pytest.raises(ValidationError, match=cause):
        desk.all_settings(**wrong)


def test_an_odd_issue_is_held_and_the_others_run(desk, github):
    github.open("Odd one", body=17)
    github.open("Last")
    assert desk.run_all() == ["Last\n\nlink/2"]
    assert desk.verdicts()["Odd one"] == "held"


def test_a_sub_issue_is_held_back_with_its_parent(desk, github):
    def under(number):
        return {"parent_issue_url": f"{github.url}/repos/Acme/shop/issues/{number}"}

    github.label(manual := github.open("By hand", labeler=None), "manual")
    dropped = github.open("Dropped", labeler=None, state="closed", state_reason="not_planned")
    middle = github.open("Middle", labeler=None, **under(manual))
    for parent in (manual, dropped, middle, github.open("Plain", labeler=None)):
        github.open(f"Under {parent}", **under(parent))
    desk.dispatch()
    assert desk.waiting() == ["Under 4"]


def test_a_strangers_edit_between_the_label_and_the_first_poll_is_held(desk, github):
    for title, author, second in [("As read", EVE, 1), ("Edited", EVE, 20), ("Own", ADA, 20)]:
        number = github.open(title, author, updated_at=f"2027-01-04T12:00:{second:02}Z")
        github.events[number][-1]["created_at"] = "2027-01-04T12:00:00Z"
    desk.dispatch(2)
    assert (desk.waiting(), desk.verdicts()["Edited"]) == (["As read", "Own"], "held")
