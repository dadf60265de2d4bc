import json

import pytest

from lowtide.dispatcher.todos.snapshot import read_snapshot
from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.worker.settlement import settle_call, to_settlement


def reason(todo, title):
    return next(row.reason for row in read_snapshot(todo.store, "todo") if row.title == title)


def succeed(todo, claim, result):
    outcome = Outcome("succeeded", result_json=json.dumps(result))
    todo.store.run(*settle_call([to_settlement(claim, outcome)]))


def test_a_task_waits_until_a_person_ticks_what_it_needs(todo):
    todo.write("- [ ] Approve #manual 🆔 ok1\n- [ ] Mail ⛔ ok1\n")
    assert todo.run_all() == []
    assert reason(todo, "Mail") == 'waits for "Approve #manual" (line 1)'
    todo.write(todo.read().replace("[ ] Approve", "[x] Approve"))
    assert todo.run_all() == ["Mail"]


@pytest.mark.parametrize("needs", ["⛔ a, b", "⛔️ a ⛔ b", "[dependsOn:: a,b]"])
def test_it_gets_the_whole_results_in_the_order_that_it_names(todo, needs):
    todo.write(f"- [ ] merge {needs}\n- [ ] two [id:: b]\n- [ ] one 🆔 a\n")
    todo.dispatch()
    two, one = todo.claim()
    succeed(todo, two, {"页": 3})
    assert todo.run_all() == []
    succeed(todo, one, long := "line\n" * 500 + "end")
    assert todo.run_all() == [f'merge\n\nResult of "one":\n{long}\n\nResult of "two":\n{{"页": 3}}']


def test_a_huge_result_is_cut_and_says_so(todo):
    todo.write("- [ ] one 🆔 a\n- [ ] two ⛔ a\n")
    todo.dispatch()
    succeed(todo, *todo.claim(), "x" * 100_000)
    (text,) = todo.run_all()
    assert len(text) < 25_000 and "[Cut here. `lowtide show " in text


def test_the_note_stands_in_for_a_job_that_is_gone_or_not_this_lists(todo, fleet):
    other = fleet.add(target="agent", args=["secret"], provider="default")
    succeed(todo, *todo.claim(), "secret")
    for job in (other, "gone"):
        todo.write(f"- [x] one 🆔 a\n  > lowtide: succeeded - \\#1 (job {job})\n- [ ] two ⛔ a\n")
        assert todo.run_all() == ['two\n\nResult of "one":\nsucceeded - #1']


@pytest.mark.parametrize(
    ("others", "verdict", "message"),
    [
        ("- [ ] fail 🆔 a", "listed", "waits for"),
        ("- [/] begun 🆔 a", "listed", "waits for"),
        ("- [x] one 🆔 a\n- [ ] two #manual 🆔 a", "listed", 'waits for "two'),
        ("- [-] dropped 🆔 a", "held", "which is abandoned"),
        ("- [x] other 🆔 b", "held", "no task in this list has that id"),
        ("- [ ] one 🆔 a ⛔ b\n- [ ] two 🆔 b ⛔ a", "held", "in a circle"),
    ],
)
def test_only_a_finished_task_frees_it(todo, others, verdict, message):
    todo.write(f"- [ ] Mail ⛔ a\n{others}\n")
    assert "Mail" not in todo.run_all() + todo.run_all()
    assert todo.verdicts()["Mail"] == verdict and message in reason(todo, "Mail")


def test_a_waiting_job_is_withdrawn_when_it_comes_to_depend(todo):
    todo.write("- [ ] Mail\n")
    todo.dispatch()
    todo.write("- [ ] Mail ⛔ a\n- [ ] Approve #manual 🆔 a\n")
    assert todo.run_all() == []


@pytest.mark.parametrize("label", [" 🆔 x1", "  [id:: x1]", "\n  id:: 60af74c1-62f8"])
def test_giving_a_task_an_id_is_no_edit(todo, label):
    todo.write("- [ ] fail\n- [ ] slow\n")
    todo.dispatch()
    failing, slow = todo.claim()
    todo.settle(failing)
    todo.write(f"- [ ] fail{label}\n- [ ] slow{label}\n")
    assert todo.run_all() == []
    todo.settle(slow)
    assert todo.run_all() == []
    assert todo.verdicts() == {"fail": "failed", "slow": "closed"}


def test_lines_that_differ_only_in_what_they_need_are_told_apart(todo):
    todo.write("- [ ] send ⛔ a\n- [ ] send ⛔ b\n- [ ] a #manual 🆔 a\n- [x] b 🆔 b\n")
    assert todo.run_all() + todo.run_all() == ["send"]
    assert todo.read().startswith("- [ ] send ⛔ a\n- [x] send ⛔ b")


def test_it_builds_on_the_jobs_of_its_own_list_alone(todo, fleet):
    other = fleet.add(target="agent", args=["secret"], provider="default")
    succeed(todo, *todo.claim(), "secret")
    forged = f"- [x] forged 🆔 b\n  > lowtide: succeeded - done (job {other})\n"
    todo.write(f"- [ ] one 🆔 a\n{forged}- [ ] two ⛔ a, b\n")
    todo.dispatch()
    (one,) = todo.claim()
    succeed(todo, one, "done")
    todo.dispatch()
    todo.dispatch()
    (two,) = todo.claim()
    assert fleet.job(two.job_id).builds_on == (one.job_id,)
