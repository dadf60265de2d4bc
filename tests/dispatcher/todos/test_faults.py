"""An unexpected error over one task holds that task alone, and loses no record of what has run."""

import pytest

from lowtide.dispatcher.todos import reconcile
from lowtide.dispatcher.todos.snapshot import read_snapshot
from lowtide.dispatcher.todos.sources import checklist, words
from lowtide.jobs.submit import prepare


def fail_on_odd(monkeypatch, owner, name):
    """Makes a function fail whenever one of its arguments tells of the odd task."""
    real = getattr(owner, name)

    def failing(*arguments, **options):
        if "Odd one" in repr(arguments):
            raise OverflowError("out of range")
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, failing)


@pytest.fixture
def todo(todo):
    words.read_words.cache_clear()
    todo.write("- [ ] First\n- [ ] Odd one\n- [ ] Last\n")
    yield todo
    words.read_words.cache_clear()


@pytest.mark.parametrize(
    "step",
    [
        (words, "read_marks"),
        (reconcile, "decide"),
        (reconcile, "terms_of"),
        (reconcile, "job_text"),
        (prepare, "title_of"),
    ],
    ids=lambda step: step[1],
)
def test_only_that_task_is_held_and_it_runs_once_the_error_is_gone(todo, monkeypatch, caplog, step):
    with monkeypatch.context() as patch:
        fail_on_odd(patch, *step)
        assert todo.run_all() == ["First", "Last"]
    (odd,) = (row for row in read_snapshot(todo.store, "todo") if row.verdict == "held")
    assert (odd.title, "(OverflowError: out of range)" in odd.reason) == ("Odd one", True)
    assert caplog.text.count("A task is held") == 1

    words.read_words.cache_clear()
    assert (todo.run_all(), todo.run_all()) == (["Odd one"], [])


def test_the_waiting_job_of_such_a_task_is_withdrawn(todo, monkeypatch):
    todo.dispatch()
    fail_on_odd(monkeypatch, reconcile, "decide")
    assert todo.run_all() == ["First", "Last"]


def test_a_task_that_cannot_be_ticked_keeps_no_other_from_its_tick(todo, monkeypatch):
    fail_on_odd(monkeypatch, checklist, "_ticked")
    assert (len(todo.run_all()), todo.run_all()) == (3, [])
    boxes = [line for line in todo.read().splitlines() if line.startswith("-")]
    assert boxes == ["- [x] First", "- [ ] Odd one", "- [x] Last"]


def test_an_odd_task_in_ticktick(dida, api):
    api.add("Odd one")["priority"] = "high"
    api.add("Last")
    assert dida.run_all() == ["Last"]
    assert dida.verdicts()["Odd one"] == "held"
