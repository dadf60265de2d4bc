from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from lowtide.admission.peaks import (
    PeakRules,
    compile_table,
    earliest_start,
    peaks_between,
    warnings,
)
from lowtide.admission.peaks_syntax import Window, parse_window
from lowtide.base.errors import UsageError

DAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
# Days on which clocks change: by an hour, at midnight, by half an hour, and not at all.
CHANGES = [
    ("America/New_York", date(2027, 3, 14)),
    ("America/New_York", date(2027, 11, 7)),
    ("Europe/Berlin", date(2027, 3, 28)),
    ("Europe/Berlin", date(2027, 10, 31)),
    ("America/Havana", date(2027, 3, 14)),
    ("America/Santiago", date(2027, 4, 4)),
    ("Australia/Lord_Howe", date(2027, 4, 4)),
    ("Asia/Kathmandu", date(2027, 1, 1)),
    ("Pacific/Kiritimati", date(2028, 2, 29)),
]
seeded = settings(derandomize=True, deadline=None, max_examples=60)
windows = st.tuples(
    st.sets(st.integers(0, 6), min_size=1), st.integers(0, 1439), st.integers(0, 1440)
).filter(lambda window: window[1] != window[2])


def rules(**given):
    return PeakRules.model_validate(given)


def at(text):
    return datetime.fromisoformat(text)


def written(days, start, end):
    names = ",".join(DAYS[day] for day in sorted(days))
    return f"{names} {start // 60:02}:{start % 60:02}-{end // 60:02}:{end % 60:02}"


def oracle(windows, excepted, zone, minute):
    local = datetime.fromtimestamp(minute * 60, ZoneInfo(zone))
    clock, today = local.hour * 60 + local.minute, local.weekday()
    return local.date() not in excepted and any(
        (today in days and start <= clock < end)
        if start < end
        else (today in days and clock >= start) or ((today - 1) % 7 in days and clock < end)
        for days, start, end in windows
    )


@seeded
@given(
    st.lists(windows, min_size=1, max_size=3),
    st.sampled_from(CHANGES),
    st.sets(st.integers(-2, 2), max_size=2),
    st.integers(0, 7200),
    st.integers(0, 2 * 86_400),
)
def test_the_table_and_the_earliest_start_agree_with_zoneinfo(
    windows, change, days_off, margin_s, asked_s
):
    zone, day = change
    excepted = {day + timedelta(days=days) for days in days_off}
    try:
        peak = rules(
            windows=[written(*window) for window in windows],
            margin=margin_s,
            **{"except": sorted(excepted)},
        )
    except ValidationError:
        assume(False)
    first, minutes = ((day - date(1970, 1, 1)).days - 1) * 1440, 3 * 1440

    table = compile_table(peak, zone, first, minutes)
    assert [bool(table[n // 8] & 0x80 >> n % 8) for n in range(len(table) * 8)] == [
        oracle(windows, excepted, zone, first + n) for n in range(minutes)
    ]

    start_s = asked_s = first * 60 + asked_s
    minute = start_s // 60
    while minute <= (start_s + margin_s) // 60:
        if oracle(windows, excepted, zone, minute):
            start_s = (minute + 1) * 60
        minute += 1
    asked = datetime.fromtimestamp(asked_s, ZoneInfo(zone))
    assert earliest_start(peak, zone, asked).timestamp() == start_s


@seeded
@given(windows)
def test_a_written_window_reads_back(window):
    days, start, end = window
    assert parse_window(written(*window)) == Window(days, start, end + 1440 * (end < start))


@seeded
@given(st.text("MonFriSat 0129:-,", max_size=24))
def test_any_text_is_a_window_or_a_clear_error(text):
    try:
        window = parse_window(text)
    except UsageError as error:
        assert str(error).endswith(".")
    else:
        assert window.weekdays and 0 < window.end_minute - window.start_minute <= 1440


@pytest.mark.parametrize(
    ("text", "days"),
    [
        ("9:00-12:00", range(7)),
        ("weekdays 09:00 - 12:00", range(5)),
        ("Fri-Mon 09:00–12:00", [4, 5, 6, 0]),
        ("Monday, tues, Thu-Fri 09：00-12：00", [0, 1, 3, 4]),
    ],
)
def test_windows_are_read_as_people_type_them(text, days):
    assert parse_window(text) == Window(frozenset(days), 540, 720)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "name the peaks"),
        ({"windows": ["9-12"]}, "is not a window"),
        ({"windows": ["Mon-Fry 09:00-12:00"]}, "'fry' is not a day"),
        ({"windows": ["09:00-25:00"]}, "ends by 24:00"),
        ({"windows": ["09:00-09:00"]}, "starts when it ends"),
        ({"windows": ["00:00-24:00"]}, "the whole week"),
        ({"windows": ["00:30-24:00"], "margin": "30m"}, "longest gap between peaks is 30m"),
        ({"preset": "deepsek"}, "Did you mean 'deepseek'"),
        ({"preset": "zai", "timezone": "UTC"}, "are in Asia/Shanghai"),
        ({"preset": "zai", "except": ["2027-02-30"]}, "is not a date"),
        ({"preset": "zai", "except": ["2027-01-03..2027-01-01"]}, "ends before it starts"),
    ],
)
def test_bad_rules_say_what_to_change(given, message):
    with pytest.raises(ValidationError, match=message):
        rules(**given)


def test_rules_survive_being_stored():
    peak = rules(preset="zai", windows="22:00-06:00", margin="90s", **{"except": date(2027, 1, 1)})
    assert PeakRules.model_validate(peak.model_dump(mode="json", by_alias=True)) == peak


@pytest.mark.parametrize(
    ("asked", "allowed"),
    [
        ("2027-01-04 08:29:59", "2027-01-04 08:29:59"),
        ("2027-01-04 08:30:00", "2027-01-04 12:00:00"),
        ("2027-01-04 13:45:00", "2027-01-04 18:00:00"),
        ("2027-02-08 10:00:00", "2027-02-08 10:00:00"),  # a Monday in the Spring Festival
        ("2027-02-14 10:00:00", "2027-02-14 10:00:00"),  # the Sunday after it
    ],
)
def test_the_deepseek_preset_keeps_beijing_hours_and_holidays(asked, allowed):
    peak = rules(preset="deepseek", margin="30m")
    assert earliest_start(peak, "UTC", at(f"{asked}+08:00")) == at(f"{allowed}+08:00")


def test_peaks_are_listed_whole():
    peak = rules(windows=["22:00-24:00", "00:00-06:00"])
    assert peaks_between(peak, "UTC", at("2027-01-04 03:00Z"), at("2027-01-04 22:00Z")) == [
        (at("2027-01-03 22:00Z"), at("2027-01-04 06:00Z"))
    ]


def test_holidays_that_are_only_estimated_stay_peak():
    national_day = at("2040-10-01 10:00+08:00")  # a Monday
    assert earliest_start(rules(preset="deepseek"), "UTC", national_day).hour == 12
    assert warnings(rules(preset="deepseek"), national_day)


def test_a_warning_comes_before_the_known_holidays_run_out():
    december = datetime(2027, 12, 10, tzinfo=UTC)
    assert warnings(rules(preset="deepseek"), december - timedelta(days=30)) == []
    assert "no holidays after 2027" in warnings(rules(preset="deepseek"), december)[0]
    assert warnings(rules(preset="deepseek", **{"except": ["2028-01-03"]}), december) == []
    assert warnings(rules(preset="zai"), december) == []


def test_a_window_holds_from_its_first_date_through_its_last():
    dated = rules(windows=["09:00-10:00 until 2027-03-02", "14:00-15:00 from 2027-03-02"])
    start = datetime(2027, 3, 1, tzinfo=UTC)
    found = peaks_between(dated, "UTC", start, start + timedelta(days=3))
    assert [(begins.day, begins.hour) for begins, _ in found] == [(1, 9), (2, 9), (2, 14), (3, 14)]


def test_only_windows_that_hold_together_must_leave_a_gap():
    rules(windows=["00:00-12:00 until 2027-03-01", "12:00-24:00 from 2027-03-02"])
    with pytest.raises(ValidationError, match="cover the whole week"):
        rules(windows=["00:00-12:00 until 2027-03-09", "12:00-24:00 from 2027-03-02"])


@pytest.mark.parametrize(
    ("dates", "message"),
    [("from March", "is not a date"), ("from 2027-03-02 until 2027-03-01", "hold on no day")],
)
def test_a_windows_dates_are_checked(dates, message):
    with pytest.raises(UsageError, match=message):
        parse_window(f"09:00-10:00 {dates}")
