"""An edit of a line whose job has started does not pay for the work again unasked."""

import pytest

from lowtide.dispatcher.todos.reread import approve

LINE = "- [ ] Sumarise the report\n"
MENDED = "- [ ] Summarise the report\n"


@pytest.fixture
def running(todo):
    todo.write(LINE)
    todo.dispatch()
    (claim,) = todo.claim()
    return claim


@pytest.mark.parametrize(
    "saves",
    [
        [MENDED],
        ["# Today\n\n" + MENDED],
        ["- [ ] Sumarise the report due:2027-01-01\n"],
        ["- [ ] Boil the quarter's figures down\n"],
        ["- [ ] Su\n", "- [ ] Summ\n", MENDED],
        ["# Cut\n", "# Pasted\n" + MENDED],
        [MENDED, LINE, MENDED],
    ],
)
@pytest.mark.parametrize("state", ["succeeded", "unknown"])
def test_the_edited_line_waits_for_approval(todo, running, clock, saves, state):
    for text in saves:
        todo.write(text)
        todo.dispatch()
        assert todo.waiting() == []
    todo.settle(running, state)
    for _ in range(2):
        assert (todo.run_all(), list(todo.verdicts().values())) == ([], ["held"])
        clock.advance(hours=2)
    assert approve(todo.store, "todo") == 1
    assert len(todo.run_all() + todo.run_all()) == 1


def test_so_it_does_if_the_job_ends_before_the_next_poll(todo, running):
    todo.write(MENDED)
    todo.settle(running)
    assert todo.run_all() + todo.run_all() == []


@pytest.mark.parametrize("state", ["failed", "canceled"])
def test_it_runs_by_itself_if_the_old_job_does_not_succeed(todo, running, state):
    todo.write(MENDED)
    todo.dispatch()
    todo.settle(running, state)
    assert todo.run_all() + todo.run_all() == ["Summarise the report"]


def test_other_new_lines_run(todo, running):
    todo.write("- [ ] Water the plants\n" + MENDED)
    todo.dispatch()
    todo.append("- [ ] Summarise the reports\n")
    assert todo.run_all() == ["Water the plants", "Summarise the reports"]
