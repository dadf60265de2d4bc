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
