"""Workbooks as people keep them, and results as a spreadsheet opens them."""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from zipfile import ZipFile

import openpyxl
import pytest

from lowtide import UsageError
from lowtide.files.jobfile import JobFile
from lowtide.files.results import save
from lowtide.jobs.model.request import JobRequest


@pytest.fixture
def path(tmp_path):
    return tmp_path / "book.xlsx"


def write(path, *rows, merged=(), formats=None, **other_sheets):
    book = openpyxl.Workbook()
    for name, table in {"Sheet": rows, **other_sheets}.items():
        sheet = book[name] if name in book else book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "Hidden" else "visible"
        for row in table:
            sheet.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    for cell, shown_as in (formats or {}).items():
        book.active[cell].number_format = shown_as
    book.save(path)
    return path


def rewrite(path, old, new):
    with ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in part for part in parts.values())
    with ZipFile(path, "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, part.replace(old, new))


def read(path, template="{Review}", **how):
    return list(JobFile(path, JobRequest(target="h"), template=template, **how))


def texts(path, template="{Review}", **how):
    return [request.args[0] for request in read(path, template, **how)]


@pytest.mark.parametrize(
    ("value", "shown_as", "text"),
    [
        (1042, "General", "1042"),
        (0.1 + 0.2, "General", "0.3"),
        (1234.5, "#,##0.00", "1234.5"),
        (0, "General", "0"),
        (501, "00000", "00501"),
        (0.07, "0%", "7%"),
        (True, "General", "TRUE"),
        (date(2027, 1, 4), "m/d/yy", "2027-01-04"),
        (datetime(2027, 1, 4, 9, 30), "m/d/yy h:mm", "2027-01-04 09:30:00"),
        (time(9, 30), "h:mm", "09:30:00"),
        (timedelta(hours=26, minutes=5), "[h]:mm", "26:05:00"),
        ("one_x000D_\ntwo ", "@", "one\ntwo"),
    ],
)
def test_a_cell_is_read_as_what_it_means(path, value, shown_as, text):
    assert texts(write(path, ["Review"], [value], formats={"A2": shown_as})) == [text]


def test_titles_a_tall_header_and_merged_cells(path):
    rows = [["Review"], [], ["Shop", "Review", "Stars"], [None, None, "Now", "Before"]]
    rows += [["North", "Good", 5, 4.5], [None, "Bad", 1], []]
    write(path, *rows, merged=["A1:D1", "A3:A4", "B3:B4", "C3:D3", "A5:A6"])

    assert [request.row for request in read(path)] == [
        {"Shop": "North", "Review": "Good", "Now": 5, "Before": 4.5},
        {"Shop": "North", "Review": "Bad", "Now": 1, "Before": ""},
    ]


def test_cells_set_options(path):
    write(path, ["text", "cost", "timeout", "at"], ["a", 0.05, time(1, 30), date(2027, 1, 4)])

    assert read(path, None)[0].options == {
        "cost": Decimal("0.05"),
        "timeout": timedelta(minutes=90),
        "at": datetime(2027, 1, 4),
    }


def test_the_sheet_is_the_one_with_the_columns_or_must_be_named(path):
    write(path, ["Notes"], May=[["Review"], ["a"]], Hidden=[["Review"], ["old"]])
    assert texts(path) == ["a"]

    write(path, ["Notes"], May=[["Review"], ["a"]], June=[["Review"], ["b"]])
    assert texts(path, sheet="june") == ["b"]
    with pytest.raises(UsageError, match=r"May, June.*--sheet"):
        texts(path)
    with pytest.raises(UsageError, match=r"no sheet 'Jnue'.*June"):
        texts(path, sheet="Jnue")


def test_a_missing_column_is_refused_with_those_that_there_are(path):
    write(path, ["Reviews of May"], ["Order", "Review"], [1, "Good"], Blank=[])
    with pytest.raises(
        UsageError, match=r"no `reveiw` column: sheet 'Sheet' has 'Order, Review'\."
    ):
        read(path, "{Reveiw}")


def test_a_formula_gives_its_stored_value_and_is_refused_without_one(path):
    write(path, ["Review"], ["=6*7"])
    with pytest.raises(UsageError, match="cell A2: its formula has never been calculated"):
        texts(path)

    rewrite(path, b"</f><v", b"</f><v>42</v><x")
    assert texts(path) == ["42"]


def test_what_cannot_be_a_job_is_refused_with_its_cell(path):
    assert texts(write(path, ["Review", "Rate"], ["a", "#N/A"])) == ["a"]
    with pytest.raises(UsageError, match="cell B2: its formula gives #N/A"):
        texts(path, "{Review} {Rate}")
    with pytest.raises(UsageError, match="cell A3: it is merged across"):
        texts(write(path, ["Review", "Stars"], ["a", 1], ["Source: survey"], merged=["A3:B3"]))

    path.write_text("Review\na\n")
    with pytest.raises(UsageError, match=r"is no \.xlsx workbook"):
        texts(path)


def test_text_stays_text_and_numbers_stay_numbers(path):
    values = ["=1+1", "#N/A", "007", "a\x1bb _x0041_", str(10**17 + 1), 5, 0.25, '{"a": 1}']
    given = [*values[:4], 10**17 + 1, 5, Decimal("0.25"), {"a": 1}]
    save(path, ["Review", "=x"], ({"Review": value} for value in given))

    assert [request.row["Review"] for request in read(path)] == values
    cells = [cell for row in openpyxl.load_workbook(path).active for cell in row]
    assert {cell.data_type for cell in cells} == {"s", "n"}


def test_a_result_is_never_cut_to_fit_a_cell(path):
    with pytest.raises(UsageError, match=r"Row 2, column 'result' does not fit.*\.jsonl"):
        save(path, ["result"], [{"result": "x" * 40_000}])

    assert not list(path.parent.iterdir())
