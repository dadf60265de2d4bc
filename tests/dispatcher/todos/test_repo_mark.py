"""A to-do runs in the repository and with the handler that it names, or not at all."""

from datetime import UTC

import pytest

from lowtide.dispatcher.todos.snapshot import read_snapshot
from lowtide.dispatcher.todos.sources.checklist import Checklist
from lowtide.jobs.policy.fleet import FleetPolicy, apply
from tests.dispatcher.conftest import HANDLER


def task(words):
    return Checklist(f"- [ ] {words}\n", UTC).tasks[0]


def allow(desk):
    handlers = {"agent": HANDLER | {"repo": "/shop", "repos": ["/src"]}, "Other": HANDLER}
    apply(desk.store, FleetPolicy.model_validate({"handlers": handlers}))


def repo_of(desk, title):
    return desk.job_of(title).options.get("lt_repo")


@pytest.mark.parametrize(
    ("mark", "path"),
    [
        ("repo:~/src/web", "~/src/web"),
        ("repo: /src/2099-03-04", "/src/2099-03-04"),
        ("[repo:: ~/my src/web]", "~/my src/web"),
        ('repo:"~/my src/web"', "~/my src/web"),
        ("\n  repo:: ~/src/web", "~/src/web"),
    ],
)
def test_its_spellings(mark, path):
    read = task(f"a {mark}")
    assert (read.title, read.repo, read.problem, read.doubts) == ("a", path, None, ())


@pytest.mark.parametrize(
    "words", ["Tidy the repo: old files", "See `repo:/x`", "Split monorepo:/x"]
)
def test_prose_names_no_repository(words):
    assert (task(words).title, task(words).repo) == (words, None)


@pytest.mark.parametrize("marks", ["repo:/a repo:/b", "repo:/a\n  repo:/b", "[repo:: ]"])
def test_it_takes_exactly_one(marks):
    assert "repository" in task(f"a {marks}").problem


def test_one_that_is_not_allowed_is_held(todo):
    allow(todo)
    todo.write(
        "- [ ] a repo:/src/../etc\n- [ ] b repo:web\n- [ ] c #other\n- [ ] d #other #manual\n"
        "- [ ] e #agent #docs\n"
    )
    todo.dispatch()
    a, b, c, d, e = read_snapshot(todo.store, "todo")
    assert [row.verdict for row in (a, b, c, d, e)] == [*3 * ["held"], "listed", "waiting"]
    assert "`repos`" in a.reason and "whole path" in b.reason and "#Other" in c.reason
    todo.dispatch(handlers=["Other"])
    assert todo.job_of("c #other").handler == "Other"


def test_the_job_and_those_of_its_subtasks_work_there(todo):
    allow(todo)
    todo.write("- [ ] a repo:/src/web\n  - [ ] b\n  - [ ] c repo:/src/api\n- [ ] d\n")
    todo.dispatch()
    assert [repo_of(todo, title) for title in "abcd"] == ["/src/web", "/src/web", "/src/api", None]
    todo.write(todo.read().replace("web", "app"))
    todo.dispatch(times=2)
    assert [repo_of(todo, title) for title in "ab"] == ["/src/app", "/src/app"]
    assert sorted(todo.work()) == list("abcd")


def test_in_ticktick_it_stands_in_the_title(dida, api):
    allow(dida)
    api.add("a repo:/src/web")
    dida.dispatch()
    assert repo_of(dida, "a repo:/src/web") == "/src/web"
