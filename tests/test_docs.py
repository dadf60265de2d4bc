"""What the manual and the messages send people to."""

import re
import tomllib

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = ("admission", "benchmarks", "deploy", "dispatcher", "grafana", "jobs", "lowtide", "tests")


def anchors(page):
    prose = re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def resolves(path, anchor):
    return path.exists() and (not anchor or anchor in anchors(path))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        assert resolves(page.parent / path if path else page, anchor), link


def test_the_source_names_only_pages_and_anchors_that_exist():
    files = [path for folder in SOURCES for path in (ROOT / folder).rglob("*") if path.is_file()]
    mentions = {
        (page.decode(), anchor.decode())
        for path in [*files, ROOT / "pyproject.toml", ROOT / "Makefile"]
        if path.suffix != ".pyc"
        for page, anchor in re.findall(rb"\b(docs/[\w-]+\.md)#?([\w-]*)", path.read_bytes())
    }
    assert ("docs/runbook.md", "lowtidenoworker") in mentions
    assert [(page, anchor) for page, anchor in mentions if not resolves(ROOT / page, anchor)] == []


def test_the_readme_lists_every_page_and_every_picture_is_shown():
    readme, *others = (page.read_text(encoding="utf-8") for page in PAGES)
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name}" not in readme] == []
    pictures = [*(ROOT / "docs").glob("*.png"), *(ROOT / "docs").glob("*.svg")]
    assert [it.name for it in pictures if f"{it.name})" not in "".join([readme, *others])] == []


def test_no_hint_installs_lowtide_from_an_index():
    layers = ("admission", "jobs", "dispatcher", "lowtide")
    sources = [path for layer in layers for path in (ROOT / layer).rglob("*.py")]
    by_name = re.compile(r"""lowtide\[\w|install ['"]?lowtide\b""")
    assert [p for p in PAGES + sources if by_name.search(p.read_text(encoding="utf-8"))] == []


def test_the_changelog_begins_with_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)[0] == version
