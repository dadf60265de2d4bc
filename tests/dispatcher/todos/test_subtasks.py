"""What holds a task back holds its subtasks too."""

from datetime import UTC

import pytest

from lowtide.dispatcher.todos.sources.checklist import Checklist

BELOW = "\n  - [ ] Delete its backups\n    - [ ] Mail all customers\n- [ ] Unrelated\n"


@pytest.mark.parametrize(
    ("parent", "verdict"),
    [
        ("- [ ] Retire the server #manual", "listed"),
        ("- [x] Retire the server #manual", "listed"),
        ("- Retire the server #manual", "listed"),
        ("- [-] Retire the server", "listed"),
        ("- [ ] Retire the server due:2099-01-01", "later"),
        ("- [ ] Retire the server 🛫 2099-01-01", "later"),
        ("- [ ] Retire the server due:01/02/2099", "held"),
        ("- [ ] Retire the server tomorrow", "held"),
        ("- [ ] Approve #manual 🆔 ok\n- [ ] Retire the server ⛔ ok", "listed"),
    ],
)
def test_subtasks_wait_with_their_parent(todo, parent, verdict):
    todo.write(parent + BELOW)
    assert todo.run_all() == ["Unrelated"]
    verdicts = todo.verdicts()
    assert verdicts["Delete its backups"] == verdicts["Mail all customers"] == verdict


def test_a_subtask_follows_its_own_date_or_else_its_parents(todo, clock):
    todo.write(
        "- [ ] Launch due:2027-01-06\n  - [ ] Draft due:2027-01-04\n    - [ ] Outline\n"
        "  - [ ] Announce\n  - [ ] Review due:2027-01-08\n"
        "- [ ] By hand #manual\n  - [ ] Never due:2027-01-04\n"
    )
    days = []
    for _ in range(3):
        days.append(todo.run_all())
        clock.advance(days=2)
    assert days == [["Draft", "Outline"], ["Launch", "Announce"], ["Review"]]


def test_a_parent_may_depend_on_its_own_subtasks(todo):
    todo.write("- [ ] Ship ⛔ b\n  - [ ] Build 🆔 a\n  - [ ] Test 🆔 b ⛔ a\n  - [ ] Announce\n")
    ran = [[text.split()[0] for text in todo.run_all()] for _ in range(3)]
    assert ran == [["Build"], ["Test"], ["Ship", "Announce"]]


def test_a_parent_plays_no_part_in_what_the_ledger_knows_a_subtask_by(todo):
    (alone,) = Checklist("- [ ] It will fail", UTC).tasks
    todo.write("- [x] Parent #work due:2027-01-01\n  - [ ] It will fail\n")
    nested = Checklist(todo.read(), UTC).tasks[1]
    assert (nested.id, nested.fingerprint) == (alone.id, alone.fingerprint)
    assert todo.run_all() == ["It will fail"]
    todo.write(todo.read().replace("#work due:2027-01-01", "due:2027-01-02"))
    assert todo.run_all() == []


@pytest.mark.parametrize("mark", ["#manual", "due:2099-01-01"])
def test_of_subtasks_that_read_alike_only_the_free_one_runs_and_is_ticked(todo, mark):
    held = f"- [ ] One {mark}\n  - [ ] Test it\n"
    todo.write(held + "- [x] Two\n  - [ ] Test it\n")
    todo.dispatch(2)
    (claim,) = todo.claim()
    todo.dispatch()
    todo.settle(claim)
    assert todo.run_all() + todo.run_all() == []
    assert todo.read().startswith(held + "- [x] Two\n  - [x] Test it\n")


def test_a_tag_on_a_heading_or_a_plain_item_holds_only_what_is_under_it(todo):
    todo.write(
        "# Plans\n## Errands #manual\n- [ ] Post\n### Far\n- [ ] Drive\n## Desk\n- [ ] Write\n"
        "- Calls #manual\n  - Family\n    - [ ] Ring\n- Mail\n  - [ ] Sort\n"
        "- Done #manual\n\nSome words.\n\n  - [ ] Read\n```\n# #manual\n```\n- [ ] File\n"
    )
    assert todo.run_all() == ["Write", "Sort", "Read", "File"]
