"""The value of an option, from a cell as a spreadsheet writes it."""

import re
import unicodedata
from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from typing import Any

from lowtide.base.dates import EXAMPLE, UnreadableDate, begins_with_date, read_date
from lowtide.base.errors import UsageError
from lowtide.base.names import check_name
from lowtide.base.units import parse_duration, parse_money
from lowtide.files.rows import TRUTH

_LONGEST_NUMBER = 100
_NO_ZONE = timezone(timedelta(0), "none")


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


# By the kind of the option.
READER_OF: dict[str, Callable[[str], Any]] = {
    "text": str,
    "name": check_name,
    "whole": _whole_number,
    "flag": _truth,
    "amount": _money,
    "duration": _duration,
    "time": _moment,
    "duration|time": _moment,
}
