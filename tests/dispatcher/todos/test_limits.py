from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from pydantic import ValidationError

from lowtide.base.units import to_ms
from lowtide.dispatcher.todos.snapshot import read_snapshot
from lowtide.dispatcher.todos.sources.checklist import Checklist
from lowtide.dispatcher.todos.task import Limits
from lowtide.jobs.model.request import option_in_force
from lowtide.jobs.policy.fleet import FleetPolicy, apply
from tests.dispatcher.conftest import HANDLER


def task(words):
    return Checklist(f"- [ ] {words}\n", UTC).tasks[0]


def limits(todo, title):
    fields = todo.job_of(title).options
    return tuple(option_in_force(name, fields, None) for name in ("max_cost", "timeout"))


@pytest.mark.parametrize(
    "marks",
    [
        "max_cost:0.50 timeout:20m by:09:00",
        "max_cost: $0.50 by: 9am timeout: 20 minutes",
        "[max_cost:: 0.5]  [timeout:: 20m]  (by:: 9:00)",
        "\n  max-cost=0.5, timeout: 20m\n  - by: 09:00",
    ],
)
def test_the_spellings_of_limits(marks):
    read = task(f"a {marks}")
    assert (read.title, read.problem, read.doubts) == ("a", None, ())
    assert read.limits == Limits(Decimal("0.5"), timedelta(minutes=20), "09:00")


@pytest.mark.parametrize(
    "words", ["Fix the timeout: it is short", "Set timeout: 30s in nginx", "Review [by:: Ann]"]
)
def test_prose_sets_no_limit(words):
    assert (task(words).title, task(words).limits, task(words).problem) == (words, Limits(), None)


@pytest.mark.parametrize(
    "mark",
    [
        *("max_cost:cheap", "max_cost: 0,50", "max_cost:0", "max_cost:-1", "max_cost:nan"),
        *("timeout:soon", "by:25:00", "by:1/2/2027", "max_cost:1 max_cost:2", "\n  max_cost: low"),
    ],
)
def test_an_unreadable_limit_holds_the_task(mark):
    assert task(f"a {mark}").problem


def test_a_job_gets_the_lines_limits_or_else_the_sources(todo):
    todo.settings |= {"max_cost": 2, "timeout": "1h"}
    todo.write("- [ ] a max_cost:0.50 timeout:45m\n- [ ] b\n- [ ] c max_cost:3\n- [ ] d timeout:2h")
    todo.dispatch()
    assert limits(todo, "a") == (Decimal("0.5"), timedelta(minutes=45))
    assert limits(todo, "b") == (2, timedelta(hours=1))
    assert [(row.verdict, row.reason) for row in read_snapshot(todo.store, "todo")][2:] == [
        ("held", "its max_cost of 3.00 is above its source's 2.00. Lower it"),
        ("held", "its timeout of 2h is above its source's 1h. Lower it"),
    ]


@pytest.mark.parametrize("handler", ["agent", "pool"])
def test_a_line_cannot_lift_its_handlers_limits(todo, handler):
    pool = {"kind": "pool", "members": ["other", "agent"]}
    handlers = {"agent": HANDLER | {"max_cost": 1}, "other": HANDLER, "pool": pool}
    apply(todo.store, FleetPolicy.model_validate({"handlers": handlers}))
    todo.write("- [ ] a max_cost:1.01\n- [ ] b timeout:31m\n- [ ] c max_cost:1 timeout:30m\n")
    todo.dispatch(handler=handler)
    assert todo.verdicts() == {"a": "held", "b": "held", "c": "waiting"}


def test_a_new_limit_reaches_a_waiting_job_and_makes_no_new_task(todo):
    todo.write("- [ ] started\n- [ ] waiting\n")
    todo.dispatch()
    todo.claim(1)
    todo.write("- [ ] started max_cost:0.5\n- [ ] waiting max_cost:0.5\n")
    todo.dispatch()
    assert limits(todo, "waiting")[0] == Decimal("0.5")
    assert todo.work() == ["waiting"]


def test_by_is_in_the_sources_zone(todo):
    todo.write("- [ ] a by:2027-01-06 09:00 timeout:10m\n- [ ] b timeout:10m\n")
    todo.dispatch(timezone="Asia/Shanghai", by="08:30")
    stored = [todo.store.redis.hget(f"rq:job:{todo.job_of(t).id}", "lt_peak_from") for t in "ab"]
    starts = datetime(2027, 1, 6, 0, 50, tzinfo=UTC), datetime(2027, 1, 5, 0, 20, tzinfo=UTC)
    assert list(map(int, stored)) == list(map(to_ms, starts))
    with pytest.raises(ValidationError, match="not a time of day"):
        todo.all_settings(by="dawn")


def test_the_next_occurrence_keeps_its_limits(todo):
    todo.write("- [ ] a 🔁 every day max_cost:0.5 📅 2027-01-04 by:2027-01-04 18:00\n")
    todo.run_all()
    assert todo.read().startswith(
        "- [ ] a 🔁 every day max_cost:0.5 📅 2027-01-05 by:2027-01-05 18"
    )
