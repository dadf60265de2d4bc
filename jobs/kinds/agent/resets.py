"""When a usage limit ends, as agents put it in their error messages."""

import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from lowtide.base.units import parse_duration

_LONGEST_S = 35 * 86_400  # no plan's limit lasts longer, so anything later was misread
_SPARE_S = 60  # times are shown rounded down to the minute
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_EPOCH = re.compile(r"limit reached\|(\d{10})\b")
_DATE = re.compile(r"regain access on (\d{4}-\d\d-\d\d)(?: at (\d\d:\d\d) UTC)?")
_SPAN = re.compile(r"try again in ((?:\d+(?:\.\d+)? ?(?:ms|[dhms][a-z]*)[ ,]*){1,4})", re.I)
_MOMENT = re.compile(
    r"""(?:resets|try\ again)\s+(?:at\s+|on\s+)?
        (?:(?P<month>[a-z]{3})[a-z]*\.?\s+(?P<day>\d\d?)(?:st|nd|rd|th)?,?\s+
           (?:(?P<year>\d{4}),?\s+)?(?:at\s+)?)?
        (?P<hour>\d\d?)(?::(?P<minute>\d\d))?\s*(?P<half>[ap])m
        (?:\s+\((?P<zone>[\w/+-]{1,64})\))?""",
    re.IGNORECASE | re.VERBOSE,
)


def seconds_until(moment: float, now: float) -> float | None:
    return moment - now if now < moment < now + _LONGEST_S else None


def seconds_until_reset(message: str, now: float) -> float | None:
    """None if the message names no time to come. A time without a zone is this host's."""
    try:
        if found := _EPOCH.search(message):
            return seconds_until(int(found[1]), now)
        if found := _DATE.search(message):  # This form cannot be misread, however far off it is.
            moment = datetime.fromisoformat(f"{found[1]} {found[2] or '00:00'}").replace(tzinfo=UTC)
            return moment.timestamp() - now if moment.timestamp() > now else None
        if found := _SPAN.search(message):
            span = parse_duration(found[1].replace(",", " "))
            return seconds_until(now + span.total_seconds(), now)
        if found := _MOMENT.search(message):
            return seconds_until(_next_moment(found, now) + _SPARE_S, now)
    except (ValueError, KeyError, OSError, OverflowError):
        pass
    return None


def _next_moment(found: re.Match[str], now: float) -> float:
    moment = datetime.fromtimestamp(now, ZoneInfo(found["zone"]) if found["zone"] else None)
    hour = int(found["hour"]) % 12 + (12 if found["half"].lower() == "p" else 0)
    moment = moment.replace(hour=hour, minute=int(found["minute"] or 0), second=0, microsecond=0)
    if not found["month"]:
        # A time that has only just passed means that the clocks differ, not tomorrow.
        return (moment + timedelta(days=moment.timestamp() < now - 600)).timestamp()
    month = _MONTHS.index(found["month"].lower()) + 1
    year = int(found["year"] or moment.year + (month < moment.month))
    return moment.replace(year=year, month=month, day=int(found["day"])).timestamp()
