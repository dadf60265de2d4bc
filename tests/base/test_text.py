import subprocess
import sys

import pytest

from lowtide.base.text import one_line


@pytest.mark.parametrize(
    "character", ["\u1112\u1161\u11ab", "क्षि", "🇨🇳", "👩‍👩‍👧", "a", "e\u0301", "\u06001"]
)
def test_a_cut_never_parts_a_character(character):
    for length in range(2, 12):
        assert (
            one_line(character * 20, length) == character * ((length - 1) // len(character)) + "…"
        )


def test_slow_libraries_are_not_loaded_before_they_are_needed():
    program = """
import sys
from lowtide import Client
from lowtide.base.text import one_line
one_line("short"), one_line("long " * 100)
print(*sys.modules.keys() & {"chardet", "holidays", "regex"})
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []
