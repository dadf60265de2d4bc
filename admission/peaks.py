"""A provider's peak hours, and the table of one bit a minute that they compile to.

A minute is peak if the wall clock then shows a time inside a window, on a date on which that
window holds and that is not excepted. A job may not start at t if any minute from t through
t + margin is peak.
"""

import re
from datetime import date, datetime, timedelta
from functools import lru_cache
from itertools import pairwise
from typing import Annotated, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from lowtide.admission.peaks_syntax import MINUTES_IN_DAY, Window, parse_dates, parse_window
from lowtide.admission.presets import PRESETS, china_holidays
from lowtide.base.errors import UsageError, did_you_mean
from lowtide.base.model import ONE_OR_MANY, Duration, Model, ZoneName, readable_by
from lowtide.base.units import format_duration, from_ms, to_ms
from lowtide.base.zones import offsets

HORIZON = timedelta(days=400)
HOLIDAY_NOTICE = timedelta(days=30)

_MS_IN_MINUTE = 60_000
_EPOCH = date(1970, 1, 1)
# Minutes are handled as text, one digit each, so that slicing and searching run at C speed.
_PEAK, _FREE = b"1", b"0"

_Window = Annotated[str, readable_by(parse_window)]
_Dates = Annotated[str, BeforeValidator(str), readable_by(parse_dates)]  # TOML has dates of its own


def _check_preset(name: str) -> str:
    if name not in PRESETS:
        raise UsageError(f"{name!r} is not a preset. {did_you_mean(name, PRESETS)}")
    return name


class PeakRules(Model):
    """When a provider is dear. `windows` and `except` add to those of the preset, if any."""

    preset: Annotated[str, AfterValidator(_check_preset)] | None = None
    timezone: ZoneName | None = None
    windows: Annotated[tuple[_Window, ...], ONE_OR_MANY] = ()
    excepted: Annotated[tuple[_Dates, ...], ONE_OR_MANY] = Field(default=(), alias="except")
    margin: Duration = timedelta(0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.preset and not self.windows:
            raise UsageError(
                'name the peaks, as in windows = ["Mon-Fri 09:00-12:00"], or a preset.'
            )
        if self.preset and self.timezone not in (None, zone := PRESETS[self.preset].timezone):
            raise UsageError(
                f"the hours of preset {self.preset!r} are in {zone}. Leave `timezone` out."
            )
        # The most windows hold at once on a day on which one of them begins to.
        windows = list(map(parse_window, self.all_windows))
        weeks = (_week(_holding_on(window.first_day, windows)) for window in windows)
        gap = timedelta(minutes=min(max(map(len, (week * 2).split(_PEAK))) for week in weeks))
        if not gap:
            raise UsageError(
                "the windows cover the whole week, so no job could start. Leave a gap."
            )
        if gap <= self.margin:
            raise UsageError(
                f"the longest gap between peaks is {format_duration(gap)}, so with a margin of "
                f"{format_duration(self.margin)} no job could start. Shorten the margin."
            )
        return self

    @property
    def all_windows(self) -> tuple[str, ...]:
        return (PRESETS[self.preset].windows if self.preset else ()) + self.windows

    @property
    def holidays(self) -> frozenset[date]:
        has_any = self.preset and PRESETS[self.preset].has_china_holidays_off
        return china_holidays() if has_any else frozenset()

    def zone(self, default_zone: str) -> ZoneInfo:
        own = PRESETS[self.preset].timezone if self.preset else self.timezone
        return ZoneInfo(own or default_zone)


def compile_table(rules: PeakRules, default_zone: str, first_minute: int, minutes: int) -> bytes:
    """One bit for each minute from `first_minute` since the epoch, in the order of GETBIT."""
    digits = _digits(rules, default_zone, first_minute, minutes) + _FREE * (-minutes % 8)
    return int(digits or _FREE, 2).to_bytes(len(digits) // 8, "big")


def peaks_between(
    rules: PeakRules, default_zone: str, start: datetime, end: datetime
) -> list[tuple[datetime, datetime]]:
    """The peaks that overlap the span, whole, without the margin, in the rules' zone."""
    # The week always has a gap, so a peak is shorter than this even where clocks skip the gap.
    reach = 15 * MINUTES_IN_DAY
    first = to_ms(start) // _MS_IN_MINUTE - reach
    digits = _digits(rules, default_zone, first, to_ms(end) // _MS_IN_MINUTE + reach - first)
    spans_ms = (
        ((first + peak.start()) * _MS_IN_MINUTE, (first + peak.end()) * _MS_IN_MINUTE)
        for peak in re.finditer(_PEAK + b"+", digits)
    )
    zone = rules.zone(default_zone)
    return [
        (from_ms(begins).astimezone(zone), from_ms(ends).astimezone(zone))
        for begins, ends in spans_ms
        if begins < to_ms(end) and ends > to_ms(start)
    ]


def earliest_start(rules: PeakRules, default_zone: str, at: datetime) -> datetime | None:
    """The first moment from `at` at which a job may start; None if none is within the horizon."""
    start = at
    for begins, ends in peaks_between(rules, default_zone, at, at + HORIZON):
        if to_ms(start) + to_ms(rules.margin) < to_ms(begins):
            break
        start = ends
    return start.astimezone(at.tzinfo) if start + rules.margin < at + HORIZON else None


def warnings(rules: PeakRules, now: datetime) -> list[str]:
    """What the rules' owner should attend to: a preset's holidays that run out."""
    if not rules.holidays:
        return []
    # Whoever lists a date in a later year has looked up that year's holidays.
    year = max([*rules.holidays, *(parse_dates(text)[1] for text in rules.excepted)]).year
    if now.date() + HOLIDAY_NOTICE <= date(year, 12, 31):
        return []
    return [
        f"preset {rules.preset!r} knows no holidays after {year}, so jobs will wait on those days "
        "though they need not. Add the dates under `except`, or upgrade the package `holidays`."
    ]


def _holding_on(day: date, windows: list[Window]) -> tuple[Window, ...]:
    return tuple(window for window in windows if window.first_day <= day <= window.last_day)


@lru_cache(maxsize=64)
def _week(windows: tuple[Window, ...]) -> bytes:
    """A digit for each wall-clock minute from Monday 00:00."""
    week = bytearray(_FREE * 7 * MINUTES_IN_DAY)
    for window in windows:
        for weekday in window.weekdays:
            for minute in range(window.start_minute, window.end_minute):
                week[(weekday * MINUTES_IN_DAY + minute) % len(week)] = _PEAK[0]
    return bytes(week)


def _digits(rules: PeakRules, default_zone: str, first_minute: int, minutes: int) -> bytes:
    """A digit for each minute of absolute time."""
    windows = list(map(parse_window, rules.all_windows))
    excepted = [parse_dates(text) for text in rules.excepted]
    # No wall clock is as much as a day away from UTC.
    first_day = first_minute // MINUTES_IN_DAY - 1
    wall_clock = bytearray()
    for number in range(first_day, (first_minute + minutes) // MINUTES_IN_DAY + 2):
        day = _EPOCH + timedelta(days=number)
        if day in rules.holidays or any(first <= day <= last for first, last in excepted):
            wall_clock += _FREE * MINUTES_IN_DAY
        else:
            week, midnight = _week(_holding_on(day, windows)), day.weekday() * MINUTES_IN_DAY
            wall_clock += week[midnight : midnight + MINUTES_IN_DAY]
    origin, last = first_day * MINUTES_IN_DAY, first_minute + minutes
    changes = offsets(rules.zone(default_zone), first_minute, last)
    return b"".join(
        wall_clock[start + offset - origin : end + offset - origin]
        for (start, offset), (end, _) in pairwise([*changes, (last, 0)])
    )
