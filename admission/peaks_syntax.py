"""Weekly windows and ranges of dates, as people write them in peak rules."""

import re
import unicodedata
from dataclasses import dataclass
from datetime import date, datetime

from lowtide.base.errors import UsageError
from lowtide.base.units import WEEKDAYS

MINUTES_IN_DAY = 24 * 60

_DAY_GROUPS = {"daily": "mon-sun", "weekdays": "mon-fri", "weekends": "sat-sun"}
_WINDOW = re.compile(r"([a-z, -]*?)[, ]*([0-9]{1,2}):([0-5][0-9])-([0-9]{1,2}):([0-5][0-9])")
_DATED = re.compile(r"(.*?)(?:,? from (\S+))?(?:,? until (\S+))?")


@dataclass(frozen=True, slots=True)
class Window:
    weekdays: frozenset[int]  # the days on which it begins; Monday is 0
    start_minute: int  # since that day's midnight
    end_minute: int  # likewise, so over 1440 if it runs past the next
    first_day: date = date.min  # of those on which it holds
    last_day: date = date.max


def parse_window(text: str) -> Window:
    """Read "Mon-Fri 09:00-12:00", "Sat,Sun 18:00-24:00" or "22:00-06:00" (every day).

    "from 2027-03-01" and "until 2027-06-30" may follow, in that order.
    """
    plain = " ".join(unicodedata.normalize("NFKC", text).lower().split())
    dated = _DATED.fullmatch(plain)
    assert dated
    plain, first, last = dated.groups()
    if not (match := _WINDOW.fullmatch(re.sub(r" ?[-–—~] ?", "-", plain))):
        raise UsageError(
            f'{text!r:.80} is not a window. Write it like "Mon-Fri 09:00-12:00", "22:00-06:00" '
            'or "09:00-12:00 from 2027-03-01 until 2027-06-30".'
        )
    start, end = (int(match[group]) * 60 + int(match[group + 1]) for group in (2, 4))
    if start >= MINUTES_IN_DAY or end > MINUTES_IN_DAY:
        raise UsageError(f"{text!r}: a window starts by 23:59 and ends by 24:00.")
    if start == end:
        raise UsageError(f'{text!r} starts when it ends. Write a whole day as "00:00-24:00".')
    first_day = parse_dates(first)[0] if first else date.min
    last_day = parse_dates(last)[1] if last else date.max
    if last_day < first_day:
        raise UsageError(f"{text!r} would hold on no day. Put the earlier date after `from`.")
    end += MINUTES_IN_DAY * (end < start)
    return Window(_weekdays(match[1] or "daily"), start, end, first_day, last_day)


def _weekdays(text: str) -> frozenset[int]:
    days: set[int] = set()
    for part in re.split(r"[, ]+", text):
        first_name, dash, last_name = _DAY_GROUPS.get(part, part).partition("-")
        first = _weekday(first_name)
        last = _weekday(last_name) if dash else first
        days.update((first + step) % 7 for step in range((last - first) % 7 + 1))
    return frozenset(days)


def _weekday(name: str) -> int:
    for number, full_name in enumerate(WEEKDAYS):
        if len(name) >= 3 and full_name.startswith(name):
            return number
    raise UsageError(f"{name!r} is not a day. Use Mon, Tue, Wed, Thu, Fri, Sat or Sun.")


def parse_dates(text: str) -> tuple[date, date]:
    """The first and last day of "2027-01-01..2027-01-03", or of "2027-06-09"."""
    first_text, dots, last_text = text.partition("..")
    try:
        first, last = (
            datetime.strptime(part.strip().replace("/", "-"), "%Y-%m-%d").date()
            for part in (first_text, last_text if dots else first_text)
        )
    except ValueError:
        raise UsageError(
            f'{text!r:.80} is not a date. Write it like "2027-06-09" or "2027-01-01..2027-01-03".'
        ) from None
    if last < first:
        raise UsageError(f"{text!r} ends before it starts. Put the earlier date first.")
    return first, last
