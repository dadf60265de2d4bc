"""Job files for `lowtide add --from`: a text, options, and columns of the rows' own."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from lowtide.base.dates import EXAMPLE, UnreadableDate, begins_with_date, read_date
from lowtide.base.errors import UsageError, did_you_mean
from lowtide.base.names import check_name, column_name
from lowtide.base.textfile import Lines
from lowtide.base.units import parse_duration, parse_money
from lowtide.files.rows import TRUTH, Row, rows_of
from lowtide.files.template import Template
from lowtide.jobs.model.request import OPTIONS, JobRequest

_TEXT = "text"
_LONGEST_NUMBER = 100
_TOTAL = re.compile(r"(?i)(?:(?:grand |sub)?totals?|合计|总计|小计)[:：]?")
_GIVE_TEMPLATE = 'Add a header row, or name your own column, as in --template "{review}".'
_MEND_TEMPLATE = "Check the name in the template, or add a header row."
_NO_ZONE = timezone(timedelta(0), "none")


class JobFile:
    """A request for each row, read anew each time. An empty cell keeps what `defaults` has.

    Beside a template, the key may be one too. A column that either names is data, even if an
    option has its name.
    """

    def __init__(
        self,
        path: Path,
        defaults: JobRequest,
        *,
        template: str | None = None,
        encoding: str | None = None,
    ) -> None:
        self._path, self._defaults = path, defaults
        self._template = None if template is None else Template(template)
        self._texts = self._template.columns if self._template else [_TEXT]
        key = defaults.options.get("key")
        self._key = Template(key) if self._template and key and Template.is_one(key) else None
        self._named = [*self._template.columns] if self._template else []
        self._named += self._key.columns if self._key else []
        taken = {_TEXT, *self._named} if self._template else set()
        taken |= {"key"} if self._key else set()
        self._readers = {name: read for name, read in _READERS.items() if name not in taken}
        self._lines = Lines(path, encoding=encoding)

    def __iter__(self) -> Iterator[JobRequest]:
        return (request for _, request in self.numbered())

    def numbered(self) -> Iterator[tuple[int, JobRequest]]:
        """Each with its row's number."""
        checked = {*_READERS, *self._named, *OPTIONS}
        for row in self._rows():
            try:
                for name in sorted(row.cells.keys() - checked):
                    _refuse_misspelt(name)
                    checked.add(name)
                request = self._request(row)
            except UsageError as error:
                raise UsageError(f"{self._path}, row {row.number}: {error}") from None
            yield row.number, request

    def option_columns(self) -> list[str]:
        """The headings in the first row that are taken for options of the jobs."""
        headings = next((row.own for row in self._rows()), {})
        return [it for it in headings if column_name(it) in self._readers.keys() - {_TEXT, "key"}]

    def close(self) -> None:
        self._lines.close()

    def _rows(self) -> Iterator[Row]:
        advice = _MEND_TEMPLATE if self._template else _GIVE_TEMPLATE
        return rows_of(self._path, self._lines, self._texts[0], advice)

    def _request(self, row: Row) -> JobRequest:
        options = {}
        for name in filter(self._readers.__contains__, row.cells):
            try:
                if isinstance(row.cells[name], list | dict):
                    raise UsageError("must be a single value.")
                options[name] = self._readers[name](str(row.cells[name]))
            except UsageError as error:
                raise UsageError(f"`{name}`: {error}") from None
        columns = {column_name(heading): cell for heading, cell in row.own.items()}
        for name in self._named:
            if name not in columns:
                hint = did_you_mean(name, columns)
                raise UsageError(f"the template names `{name}`, which is no column. {hint}")
        filled = [text for name in self._texts if (text := str(row.cells.get(name, "")).strip())]
        if not filled:
            raise UsageError(f"`{self._texts[0]}` is empty. Fill it in, or delete the row.")
        if len(filled) == 1 and _TOTAL.fullmatch(filled[0]):
            raise UsageError(
                f"{filled[0]!r} looks like a row of totals, not a job. Delete or reword it."
            )
        text = self._template.fill(row.cells) if self._template else options.pop(_TEXT)
        if self._key:
            # Rows with an empty cell would share a key, and be taken for one another.
            if empty := next((name for name in self._key.columns if name not in row.cells), None):
                raise UsageError(f"`{empty}` is empty, and the key is made of it. Fill it in.")
            options["key"] = self._key.fill(row.cells)
        if options.keys() & {"at", "delay"}:  # either replaces both: they say the same thing
            options = {"at": None, "delay": None} | options
        data = {name: cell for name, cell in columns.items() if name not in self._readers}
        return JobRequest(
            target=self._defaults.target,
            args=[text],
            row=row.own,
            offered=data,
            **{**self._defaults.options, **options},
        )


def _refuse_misspelt(name: str) -> None:
    if nearest := get_close_matches(name, _READERS, n=1, cutoff=0.8):
        raise UsageError(
            f"unknown column {name!r}. Did you mean {nearest[0]!r}? If it is your own, rename it, "
            "or use it in a --template."
        )


def _number(cell: str) -> Decimal:
    """Read 1234.5, 1,234.5 or 1 234,5, as the spreadsheet's locale has it."""
    if len(cell) > _LONGEST_NUMBER:
        raise UsageError(f"a number has at most {_LONGEST_NUMBER} characters. Check the column.")
    text = re.sub(r"[\s'’]", "", unicodedata.normalize("NFKC", cell)).replace("−", "-")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}(\.\d{3})+,\d+|[-+]?[1-9]\d{0,2}(\.\d{3}){2,}", text):
        text = text.replace(".", "")
    elif re.fullmatch(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?", text):
        text = text.replace(",", "")
    if not re.fullmatch(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d\d?)?", text):
        raise UsageError(f"{cell!r:.80} is not a number. Write it like 1200 or 0.05.")
    return Decimal(text.replace(",", "."))


def _whole_number(cell: str) -> int:
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}\.\d{3}", cell):
        raise UsageError(f"{cell!r} is ambiguous. Write it without the point.")
    if (number := _number(cell)) != int(number):
        raise UsageError(f"{cell!r:.80} is not a whole number. Round it.")
    return int(number)


def _money(cell: str) -> Decimal:
    amount = cell.strip("$€£¥￥ \u00a0")
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", amount):
        either, other = amount.replace(",", ""), amount.replace(",", ".")
        raise UsageError(f"{cell!r} is ambiguous. Write {either} or {other}.")
    return parse_money(_number(amount))


def _truth(cell: str) -> bool:
    if cell.casefold() not in TRUTH:
        raise UsageError(f"{cell!r:.80} is neither true nor false. Write one of those.")
    return TRUTH[cell.casefold()]


def _duration(cell: str) -> timedelta:
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", cell):
        return parse_duration("{}h{}m{}s".format(*clock.groups()))
    return parse_duration(cell)


def _moment(cell: str) -> str | datetime:
    """Spreadsheets rewrite dates in their locale's way. Anything else is left as it is typed."""
    if re.fullmatch(r"(4[5-9]|5\d)\d{3}([.,]\d+)?", cell):  # as a deadline it would be seconds
        raise UsageError(
            f"{cell} looks like a spreadsheet's number for a date. Format the column as dates, "
            f'or write "{cell}s" for seconds.'
        )
    if not begins_with_date(cell):
        return cell
    try:
        when, length = read_date(cell, _NO_ZONE)
    except UnreadableDate as error:
        raise UsageError(f"the date {cell!r:.80} {error}.") from None
    if cell[length:].strip():
        raise UsageError(f"the date {cell!r:.80} is unreadable. Write it like {EXAMPLE}.")
    # A time without a zone is in the policy's, which is not known here.
    return when.moment.replace(tzinfo=None) if when.moment.tzinfo is _NO_ZONE else when.moment


_READER_OF: dict[str, Callable[[str], Any]] = {
    "text": str,
    "name": check_name,
    "whole": _whole_number,
    "flag": _truth,
    "amount": _money,
    "duration": _duration,
    "time": _moment,
    "duration|time": _moment,
}
_READERS = {_TEXT: _READER_OF["text"]} | {
    name: _READER_OF[option.kind] for name, option in OPTIONS.items() if option.is_column
}
