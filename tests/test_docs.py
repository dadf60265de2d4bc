"""What the manual and the messages send people to."""

import re

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_no_hint_installs_lowtide_from_an_index():
    layers = ("admission", "jobs", "dispatcher", "lowtide")
    sources = [path for layer in layers for path in (ROOT / layer).rglob("*.py")]
    by_name = re.compile(r"""lowtide\[\w|install ['"]?lowtide\b""")
    assert [p for p in PAGES + sources if by_name.search(p.read_text(encoding="utf-8"))] == []
