"""Excel workbooks, through openpyxl, which is the extra `xlsx`."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse
from zipfile import ZipFile

from lowtide.base.errors import UsageError, did_you_mean, quoted
from lowtide.base.loose_json import value_as_text
from lowtide.base.names import column_name
from lowtide.base.textfile import MIB
from lowtide.files.rows import MOST_TITLE_ROWS, Row, rows_under_header
from lowtide.jobs.model.sheet_row import SheetCell, SheetRow

try:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.utils import coordinate_to_tuple, get_column_letter, range_boundaries
    from openpyxl.utils.datetime import to_excel
    from openpyxl.utils.escape import unescape
except ImportError:
    raise UsageError('Workbooks need the extra `xlsx`: pip install ".[xlsx]"') from None

_MOST_UNPACKED = 512 * MIB
_MOST_ROWS, _LONGEST_CELL, _MOST_DIGITS = 1_048_576, 32_767, 15  # Excel's limits
# What XML cannot hold, and an underscore that would be taken for the escape of such a character.
_ESCAPED = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9a-fA-F]{4}_)")

_Place = tuple[int, int]  # a row and a column, each from 1


class _Shown(str):
    """The text of a cell that is no text in its sheet."""

    original: SheetCell


@dataclass
class _Sheet:
    name: str
    rows: dict[int, list[str | float]] = field(default_factory=dict)  # those that hold anything
    errors: list[_Place] = field(default_factory=list)  # such as #N/A
    uncalculated: list[_Place] = field(default_factory=list)
    merged: list[tuple[int, int, int, int]] = field(default_factory=list)  # left, top, right, end

    def header(self, sought: Sequence[str]) -> tuple[int, int]:
        """How many of `sought` its likeliest header names, and that row's number."""

        def rank(number: int) -> tuple[int, bool]:
            names = {column_name(str(cell)) for cell in self.rows[number]} - {""}
            return len(names.intersection(sought)), len(names) > 1  # A title is a lone cell.

        if not (first := list(self.rows)[:MOST_TITLE_ROWS]):
            return 0, 0
        best = max(first, key=rank)
        # Of a header that is several rows high, the lowest row names every column.
        lowest = max([best, *(end for _, top, _, end in self.merged if top <= best < end)])
        return rank(best)[0], lowest if lowest in first and rank(lowest) >= rank(best) else best


class Workbook:
    """The sheet that is `named`, or else the one that has the columns which are sought."""

    def __init__(self, path: Path, named: str | None) -> None:
        self._path = path
        try:
            with warnings.catch_warnings(action="ignore"):  # They are about styles and charts.
                self._sheets = _read_sheets(path, named)
        except UsageError:
            raise
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror or error}.") from None
        except Exception as error:  # openpyxl has no error of its own for a damaged file.
            raise UsageError(
                f"{path} is no .xlsx workbook, or is damaged or has a password ({error!s:.80}). "
                "Open it in a spreadsheet program, and save it as .xlsx without one."
            ) from None

    def rows(self, sought: Sequence[str], advice: str) -> Iterator[Row]:
        """As `rows_of`. A row's own cells keep their numbers, and remember their dates."""
        sheet, header = self._choose(sought, advice)
        self._check(sheet, header, sought)
        width = max(map(len, sheet.rows.values()))
        records = (
            (number, [*map(str, cells), *[""] * (width - len(cells))])
            for number, cells in sheet.rows.items()
            if number >= header
        )
        for row in rows_under_header(self._path, records):
            own = row.own | dict(zip(row.own, sheet.rows[row.number], strict=False))
            originals = {name: it.original for name, it in own.items() if isinstance(it, _Shown)}
            yield row._replace(own=SheetRow(own, originals))

    def _choose(self, sought: Sequence[str], advice: str) -> tuple[_Sheet, int]:
        headers = [(sheet, *sheet.header(sought)) for sheet in self._sheets]
        if not (most := max((count for _, count, _ in headers), default=0)):
            found = [
                f"sheet {quoted(sheet.name)} has {quoted(', '.join(map(str, sheet.rows[number])))}"
                for sheet, _, number in headers
                if number
            ]
            instead = "; ".join(found) or "it is empty"
            raise UsageError(f"{self._path} has no `{sought[0]}` column: {instead}. {advice}")
        best = [(sheet, number) for sheet, count, number in headers if count == most]
        if len(best) > 1:
            names = quoted(", ".join(sheet.name for sheet, _ in best))
            raise UsageError(
                f"{self._path} has several sheets with those columns: {names}. "
                "Choose one with --sheet."
            )
        return best[0]

    def _check(self, sheet: _Sheet, header: int, sought: Sequence[str]) -> None:
        def refusal(row: int, column: int, words: str) -> UsageError:
            return UsageError(f"{self._path}, cell {get_column_letter(column)}{row}: {words}")

        names = dict(enumerate((column_name(str(cell)) for cell in sheet.rows[header]), 1))
        for row, column in sheet.uncalculated:
            if row >= header:
                remedy = "Open the file in a spreadsheet program, and save it."
                raise refusal(row, column, f"its formula has never been calculated. {remedy}")
        for row, column in sheet.errors:
            if row > header and names.get(column) in sought:
                error = sheet.rows[row][column - 1]
                raise refusal(row, column, f"its formula gives {error}. Mend it, or empty it.")
        for left, top, right, _ in sheet.merged:
            spanned = [name for column, name in names.items() if name and left <= column <= right]
            if top > header and top in sheet.rows and spanned[1:] and {*spanned} & {*sought}:
                remedy = "Unmerge it, or delete the row if it is a caption."
                raise refusal(top, left, f"it is merged across several columns. {remedy}")


def _read_sheets(path: Path, named: str | None) -> list[_Sheet]:
    with ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist()) > _MOST_UNPACKED:
            raise UsageError(f"{path} unpacks to over {_MOST_UNPACKED // MIB} MiB. Split it.")
        # A program that cannot calculate writes 0 for each formula, and leaves this request.
        has_stand_ins = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        if named is None:
            chosen = [it for it in book.worksheets if it.sheet_state == "visible"]
        elif not (chosen := [it for it in book.worksheets if _same(it.title, named)]):
            hint = did_you_mean(named, book.sheetnames)
            raise UsageError(f"{path} has no sheet {quoted(named)}. {hint}")
        return [_read_sheet(it, has_stand_ins) for it in chosen]


def _same(title: str, named: str) -> bool:
    return title.strip().casefold() == named.strip().casefold()


def _read_sheet(source: Any, has_stand_ins: bool) -> _Sheet:
    sheet = _Sheet(source.title)
    source.reset_dimensions()  # Some programs state a wrong size, which would cut rows off.
    for number, cells in enumerate(source.iter_rows(), 1):
        values = [_with_original(_value(cell), cell) for cell in cells]
        while values and values[-1] == "":
            values.pop()
        if values:
            sheet.rows[number] = values
            sheet.errors += [(number, cell.column) for cell in cells if cell.data_type == "e"]
    # openpyxl tells of merged cells only if it holds the whole sheet, at some 400 bytes a cell.
    with source._get_source() as xml:
        for _, element in iterparse(xml):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                sheet.merged.append(range_boundaries(element.get("ref")))
            elif tag == "c" and element.find("{*}f") is not None and element.get("t") != "str":
                if not (value := element.findtext("{*}v")) or (has_stand_ins and value == "0"):
                    sheet.uncalculated.append(coordinate_to_tuple(element.get("r")))
            elif tag == "row":
                element.clear()
    _fill_merged(sheet)
    return sheet


def _fill_merged(sheet: _Sheet) -> None:
    """A cell that is merged down over several rows belongs to each of them."""
    for left, top, _, end in sheet.merged:
        if value := sheet.rows.get(top, [])[left - 1 : left]:
            for cells in filter(None, map(sheet.rows.get, range(top + 1, end + 1))):
                cells += [""] * (left - len(cells))
                cells[left - 1 : left] = value


def _with_original(value: str | float, cell: Any) -> str | float:
    if not isinstance(value, str) or isinstance(cell.value, str | None):
        return value
    shown = _Shown(value)
    number = cell.value if isinstance(cell.value, int | float) else to_excel(cell.value)
    shown.original = number, cell.number_format
    return shown


def _value(cell: Any) -> str | float:
    """Dates and times as ISO 8601 writes them, whatever the locale shows."""
    match value := cell.value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float():
            return _number(value, cell.number_format or "")
        case datetime() if value.time() == time() and "h" not in cell.number_format.lower():
            return value.date().isoformat()
        case date() | time():
            return str(value)
        case timedelta():
            minutes, seconds = divmod(round(value.total_seconds()), 60)
            return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(unescape(str(value))).replace("\r\n", "\n").strip()


def _number(value: float, shown_as: str) -> str | float:
    """A format counts only where it changes the meaning: for 25%, and for a code such as 00501."""
    if re.fullmatch(r"[#0,.]+ ?%", shown_as.partition(";")[0]):
        return f"{value * 100:.{_MOST_DIGITS}g}%"
    if isinstance(value, float):
        value = float(f"{value:.{_MOST_DIGITS}g}")
    if value != int(value):
        return value
    return f"{int(value):0{len(shown_as)}}" if re.fullmatch("00+", shown_as) else int(value)


def write_workbook(path: Path, columns: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Results")
    sheet.freeze_panes = "A2"
    with path.open("wb") as file:
        try:
            for number, row in enumerate(chain([{it: it for it in columns}], rows), 1):
                sheet.append([_cell(sheet, row, number, it) for it in columns])
        finally:
            book.save(file)  # Only this removes openpyxl's own temporary file.


def _cell(sheet: Any, row: dict[str, Any], number: int, column: str) -> Any:
    if number <= _MOST_ROWS and isinstance(row, SheetRow) and column in row.originals:
        cell = WriteOnlyCell(sheet)
        cell.value, cell.number_format = row.originals[column]
        return cell
    value = row.get(column)
    is_exact = isinstance(value, int | float | Decimal) and abs(value) < 10**_MOST_DIGITS
    if number <= _MOST_ROWS and (is_exact or value in (None, "")):
        return None if value == "" else value
    text = _ESCAPED.sub(lambda found: f"_x{ord(found[0]):04X}_", value_as_text(value))
    if number > _MOST_ROWS or len(text) > _LONGEST_CELL:  # openpyxl would cut it without a word.
        raise UsageError(
            f"Row {number:,}, column {quoted(column)} does not fit: a sheet has {_MOST_ROWS:,} "
            f"rows, and a cell {_LONGEST_CELL:,} characters. Write a .csv or .jsonl file instead."
        )
    cell = WriteOnlyCell(sheet, text)
    cell.data_type = "s"  # Else text that begins with = would be a formula.
    return cell
