import pytest

from lowtide.jobs.kinds.agent.cause import cause_in

MAKE = "make: *** [Makefile:2: test] Error 1"


@pytest.mark.parametrize(
    ("before", "cause", "after"),
    [
        ("", "make: .venv/bin/pytest: No such file or directory", f"{MAKE}\n.venv/bin/pytest -q"),
        ("E  KeyError: 1", "FAILED tests/test_a.py::test_b - KeyError: 1", "1 failed in 0.1s"),
        ("FAIL: test_tax\nTraceback", "AssertionError: 7 != 19", "FAILED (failures=1)"),
        ("> web@1.0.0 test\n> mocha", "sh: 1: mocha: not found", "npm error code 127"),
        ("ok 1 - handles an error", "not ok 2 - pads", "# fail 1\n# duration_ms 40"),
        ("  1) pads:", "AssertionError [ERR_ASSERTION]: 1 == 2", "  at Context.<anonymous>"),
        ("", "a.ts(1,7): error TS2322: Type 'string' is wrong", "Found 1 error."),
        ("./test.sh\n3 passed, 0 failed", "the rate is missing", MAKE),
        ("", "make: *** No rule to make target 'test'.  Stop.", ""),
        ("", MAKE, ""),
        ("", "", ""),
    ],
)
def test_it_is_found_among_echoes_and_counts(before, cause, after):
    assert cause_in(f"{before}\n\x1b[31m{cause}\x1b[0m\n{after}\n") == " ".join(cause.split())
