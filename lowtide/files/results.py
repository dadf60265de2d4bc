"""Writing a batch's results, as a table for a spreadsheet or as JSON for a program."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from lowtide.base.errors import UsageError
from lowtide.base.units import format_money

Rows = Iterable[dict[str, Any]]

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[-+]?[0-9]+(?:[.,][0-9]+)?")


def write_table(file: TextIO, columns: Sequence[str], rows: Rows, delimiter: str = ",") -> None:
    writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)


def write_lines(file: TextIO, _: Sequence[str], rows: Rows) -> None:
    file.writelines(f"{_json(row)}\n" for row in rows)


def write_array(file: TextIO, _: Sequence[str], rows: Rows) -> None:
    file.write("[")
    file.writelines(f"{',' * bool(at)}\n{_json(row)}" for at, row in enumerate(rows))
    file.write("\n]\n")


_WRITERS: dict[str, Callable[[TextIO, Sequence[str], Rows], None]] = {
    ".csv": write_table,
    ".tsv": partial(write_table, delimiter="\t"),
    ".jsonl": write_lines,
    ".ndjson": write_lines,
    ".json": write_array,
}


def save(path: Path, columns: Sequence[str], rows: Rows) -> None:
    """In the format of the file's name. An earlier file is replaced only by a whole one."""
    if (suffix := path.suffix.lower()) not in (*_WRITERS, ".xlsx"):
        raise UsageError(f"End the name of {path} in .xlsx, .csv, .tsv, .jsonl or .json.")
    # Without the byte order mark, Excel would take a table for its locale's encoding.
    encoding = "utf-8-sig" if suffix in (".csv", ".tsv") else "utf-8"
    draft = path.with_name(f".{path.name}.part")
    try:
        if suffix == ".xlsx":
            from lowtide.files.workbook import write_workbook

            write_workbook(draft, columns, rows)
        else:
            with draft.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
                _WRITERS[suffix](file, columns, rows)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=float)


def _cell(value: Any) -> str:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if isinstance(value, Decimal):
        return format_money(value)
    if not isinstance(value, str):
        return "" if value is None else _json(value)
    return f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
