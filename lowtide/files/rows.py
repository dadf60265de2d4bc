"""The rows of a CSV, TSV or JSON Lines file, as spreadsheets and scripts save them."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from lowtide.base.errors import UsageError
from lowtide.base.names import column_name
from lowtide.base.textfile import BOM, Lines

TRUTH = {
    **dict.fromkeys(["true", "yes", "y", "1", "x", "是", "wahr", "vrai"], True),
    **dict.fromkeys(["false", "no", "n", "0", "否", "falsch", "faux"], False),
}

MOST_TITLE_ROWS = 20

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\0"
_BEGINS_OBJECT = re.compile(r"""\{\s*(?:["'}]|$)""")
_MOST_HEADER_LINES = 200  # A heading in quotes may hold line breaks.
_LONGEST_HEADER = 2**20
_LONGEST_CELL = 2**31 - 1


class Row(NamedTuple):
    number: int  # as a spreadsheet numbers it
    cells: dict[str, Any]  # the filled ones, by their columns' names
    own: dict[str, Any]  # all of them, under their headings as they are written

    @classmethod
    def of(cls, number: int, own: dict[str, Any]) -> "Row":
        return cls(number, {column_name(k): v for k, v in own.items() if v not in (None, "")}, own)


def read_rows(path: Path, required: str, *, encoding: str | None = None) -> Iterator[Row]:
    with closing(Lines(path, encoding=encoding)) as lines:
        yield from rows_of(path, lines, [required])


def rows_of(
    path: Path, text: Iterable[str], sought: Sequence[str], advice: str = "Add a header row."
) -> Iterator[Row]:
    """The rows that hold anything. A table's header is the first to name most of `sought`.

    `advice` is given if there is none.
    """
    lines, head = _without_nuls(path, text), list[str]()
    for line in lines:
        head.append(line)
        if line.strip():
            break
    if head and re.fullmatch(r"```\w*\n", head[0]):  # as pasted from a chat
        whole = "".join([*head, *lines])
        fenced = re.fullmatch(r"(?s)```\w*(\n.*)\n```\s*", whole)
        head = [f"{line}\n" for line in (fenced[1] if fenced else whole).split("\n")]
    if not (first := next((line.lstrip() for line in head if line.strip()), "")):
        raise UsageError(f"{path} is empty. Give it a `{sought[0]}` column and some rows.")
    if _BEGINS_OBJECT.match(first) or path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return _json_rows(path, chain(head, lines), is_array=first.startswith("["))
    return _table_rows(path, chain(head, lines), sought, first.strip(), advice)


def _without_nuls(path: Path, lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        if _NO_DELIMITER in line:
            raise UsageError(f"{path} is not text: it holds a NUL. Save it as .xlsx or CSV.")
        yield line


def _json_rows(path: Path, lines: Iterable[str], *, is_array: bool) -> Iterator[Row]:
    values: Iterable[tuple[int, Any]]
    if is_array and (array := _json("".join(lines := list(lines)))) is not None:
        values = enumerate(array, 1)
    else:
        values = ((number, _json(line)) for number, line in enumerate(lines, 1) if line.strip())
    for number, own in values:
        if not isinstance(own, dict):
            raise UsageError(
                f'{path}, row {number}: not a JSON object. Put one on each line: {{"text": "..."}}'
            )
        yield Row.of(number, own)


def _json(text: str) -> Any:
    try:
        return json.loads(text.strip().removesuffix(","), parse_int=_whole_or_text)
    except (ValueError, RecursionError):
        return None


def _whole_or_text(digits: str) -> int | str:
    """Python refuses thousands of digits. As text, they get their column's own refusal."""
    return int(digits) if len(digits) < 1000 else digits


def _table_rows(
    path: Path, lines: Iterator[str], sought: Sequence[str], first: str, advice: str
) -> Iterator[Row]:
    csv.field_size_limit(_LONGEST_CELL)
    head = list(islice(lines, MOST_TITLE_ROWS + _MOST_HEADER_LINES))
    if not (header := _find_header(path, head, {*sought})):
        raise UsageError(
            f"{path} has no `{sought[0]}` column: it begins {first[:80]!r:.80}. {advice}"
        )
    start, delimiter = header
    records = _records(path, chain(head[start:], lines), start, delimiter)
    yield from rows_under_header(path, records, delimiter)


def rows_under_header(
    path: Path, records: Iterator[tuple[int, list[str]]], delimiter: str = ","
) -> Iterator[Row]:
    """`records` are a table's numbered rows of cells, and the first is its header."""
    header_number, written = next(records)
    headings = _headings(written)
    names = [column_name(heading) for heading in headings]
    for name, count in Counter(names).items():
        if count > 1:
            raise UsageError(f"{path}, row {header_number}: two columns are `{name}`. Rename one.")
    width = _width(written)
    for number, cells in records:
        if any(cells[len(headings) :]):
            raise UsageError(
                f"{path}, row {number}: more cells than the header has. Name the column, or put "
                f"text that contains {delimiter!r} in double quotes."
            )
        cells = cells[: _width(cells)]
        # Joined files repeat their header, each with its byte order mark.
        if cells and [cells[0].removeprefix(BOM), *cells[1:]] != written[:width]:
            filled = {name: cell for name, cell in zip(names, cells, strict=False) if cell}
            cells += [""] * (width - len(cells))
            yield Row(number, filled, dict(zip(headings, cells, strict=False)))


def _width(cells: Sequence[str]) -> int:
    """Without the empty cells at the end, of which spreadsheets save any number."""
    return next((width for width in range(len(cells), 0, -1) if cells[width - 1]), 0)


def _headings(written: Sequence[str]) -> list[str]:
    """A column without a name is called by its place, so that its cells are not lost."""
    return [it if column_name(it) else f"Column {at}" for at, it in enumerate(written, 1)]


def _find_header(path: Path, head: list[str], sought: set[str]) -> tuple[int, str] | None:
    """Its line and its delimiter."""
    best, most = None, 0
    for index, line in enumerate(head[:MOST_TITLE_ROWS]):
        for delimiter in _NO_DELIMITER + _DELIMITERS if len(line) <= _LONGEST_HEADER else ():
            with suppress(UsageError):  # Its quotes may fit another delimiter.
                _, cells = next(_records(path, iter(head[index:]), index, delimiter))
                # Under a lone heading, a comma is part of the text: many locales do not quote it.
                fits = "\t" not in line if delimiter == _NO_DELIMITER else len(cells) > 1
                if fits and (count := len(sought.intersection(map(column_name, cells)))) > most:
                    best, most = (index, delimiter), count
            if most == len(sought):
                return best
    return best


def _records(
    path: Path, lines: Iterator[str], start: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    # A cell in quotes may go on over further lines, which the reader then takes.
    for number, line in enumerate(lines, start + 1):
        rest = chain([line], lines)
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
        except csv.Error:
            if reader.line_num > 1 or any(cell.count('"') % 2 for cell in line.split(delimiter)):
                raise UsageError(
                    f"{path}, row {number}: a double quote is not closed where its cell ends. "
                    'Close it, and write a quote within quotes as "".'
                ) from None
            # The quotes are part of the text, as in: "Dune" in ten lines
            cells = [re.sub(r'^"([^"]*)"$', r"\1", cell.strip()) for cell in line.split(delimiter)]
        yield number, [cell.strip() for cell in cells]
