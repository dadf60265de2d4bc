"""The judge's rules for what a fault run meets too seldom to show them at work."""

import pytest

from lowtide.jobs.model.request import JobRequest
from tests.chaos.history import Order
from tests.chaos.judge import Case
from tests.chaos.ledger import Line


@pytest.mark.parametrize(
    ("target", "ledger", "summary", "is_earned"),
    [
        ("llm", "done:1 start:1", "row 1", True),
        ("llm", "done:1 start:1 done:2", "row 1", True),
        ("llm", "done:1 start:1 done:2", "row 2", False),
        ("llm", "done:1 start:1 start:1", "row 1", False),
        ("llm", "fail:1 start:1", "row 1", False),
        ("llm", "done:1 start:1", "another 1", False),
        ("llm", "", "row 1", False),
        ("function", "start:1 done:1 start:2 done:2", "row 2", True),
        ("function", "start:1 done:1 start:2", "row 1", False),
    ],
)
def test_a_success_must_have_its_own_answer(target, ledger, summary, is_earned):
    pairs = (line.split(":") for line in ledger.split())
    lines = [Line(event, int(number), 0, "") for event, number in pairs]
    case = Case("row", Order(JobRequest(target=target), 0, "id"), None, lines, [], [], [])
    assert case.has_earned(summary) == is_earned


@pytest.mark.parametrize(
    ("target", "ledger", "kills", "excused"),
    [
        ("agent", "start:10 start:20 step:21", [11], 1),
        ("agent", "start:10 step:11 start:20", [12], 0),
        ("agent", "start:10 start:20 step:21", [1, 22], 0),
        ("function", "start:10 start:20", [11], 0),
    ],
)
def test_only_an_agent_that_is_killed_before_a_step_may_start_anew(target, ledger, kills, excused):
    pairs = (line.split(":") for line in ledger.split())
    lines = [Line(event, 1, int(at), "") for event, at in pairs]
    case = Case("job", Order(JobRequest(target=target), 0, "id"), None, lines, [], [], [])
    assert case.lost_before_a_step(kills) == excused
