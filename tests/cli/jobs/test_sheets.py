"""A workbook in, through Redis, and out."""

from datetime import datetime, time, timedelta

import openpyxl
import pytest

from tests.files.test_workbook import write

CELLS = [
    (datetime(2027, 1, 4), "d.m.yyyy"),
    ("2027-01-04", "General"),
    (datetime(2027, 1, 4, 9, 30, 5), "yyyy-mm-dd hh:mm:ss"),
    (time(9, 30), "h:mm"),
    (timedelta(hours=26, minutes=5), "[h]:mm"),
    (0.25, "0%"),
    ("25%", "General"),
    (501, "00000"),
    ("00501", "General"),
    (True, "General"),
    (1.5, "General"),
]


@pytest.fixture
def add(fleet, server, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOWTIDE_REDIS_URL", server.url)
    fleet.apply()
    options = ["--template", "{a}", "--provider", "p", "--batch", "b"]
    return lambda file: command("add", "os.getenv", "--from", file, *options)


def test_each_cell_comes_back_as_what_it_was(add, command):
    formats = {f"A{row}": shown_as for row, (_, shown_as) in enumerate(CELLS, 2)}
    add(write("in.xlsx", ["a"], *([value] for value, _ in CELLS), formats=formats))
    command("results", "b", "-o", "done.xlsx")
    _, *found = openpyxl.load_workbook("done.xlsx").active["A"]
    assert [(type(it.value), it.value, it.number_format) for it in found] == [
        (type(value), value, shown_as) for value, shown_as in CELLS
    ]
    assert command("results", "b").count('"2027-01-04","waiting"') == 2


def test_a_row_in_a_new_format_is_not_added_again(add):
    add(write("in.xlsx", ["a"], [datetime(2027, 1, 4)], formats={"A2": "d.m.yyyy"}))
    again = add(write("in.xlsx", ["a"], [datetime(2027, 1, 4)], formats={"A2": "m/d/yy"}))
    assert "Added 0 jobs" in again


@pytest.mark.parametrize("suffix", ["xlsx", "csv"])
def test_results_are_suggested_in_the_format_that_went_in(add, fleet, command, tmp_path, suffix):
    write("in.xlsx", ["a"], ["text"])
    (tmp_path / "in.csv").write_text("a\ntext\n")
    add(f"in.{suffix}")
    fleet.drain()
    assert f"-o results.{suffix}`" in command("batch", "b")
