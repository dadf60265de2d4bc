"""What was spent in a period, and on what."""

import calendar
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any, cast, get_args

from lowtide.admission.spending import KEPT_DAYS, Group, Grouping, Used, read_crossed
from lowtide.base.errors import UsageError, as_text, did_you_mean, quoted
from lowtide.base.names import check_name
from lowtide.base.units import parse_duration, parse_moment
from lowtide.jobs.policy.applied import read_applied
from lowtide.jobs.upkeep.sweep import sweep_if_nobody_does
from lowtide.service.caller import Caller, Forbidden
from lowtide.service.selectors import first_of_last_days
from lowtide.service.shared import Shared
from lowtide.store import Store

GROUPINGS: tuple[str, ...] = get_args(Grouping)
MEASURES = [field.name for field in fields(Used)]

Day = str | date | timedelta  # a datetime is a date too

_DAYS_AGO = {"today": 0, "yesterday": 1}


@dataclass(frozen=True)
class Statement:
    first: date
    last: date
    zone: str
    is_cut: bool  # it was asked to begin before the first day that is kept
    by: tuple[str, ...]
    groups: dict[tuple[Group, ...], Used]  # by a name for each of those

    @property
    def rows(self) -> list[dict[str, Any]]:
        return [
            dict(zip(self.by, group, strict=True)) | asdict(used)
            for group, used in self.groups.items()
        ]


@dataclass(frozen=True)
class Spend:
    _store: Store
    _caller: Caller
    _shared: Shared

    def read(
        self, since: Day | None, until: Day | None, by: str | Sequence[str], tenant: str | None
    ) -> Statement:
        """Whole days in the policy's zone, both ends included. A tenant gets only its own."""
        for name in (by := by if by and isinstance(by, list | tuple) else [cast(str, by)]):
            if name not in GROUPINGS:
                hint = did_you_mean(name, GROUPINGS)
                raise UsageError(f"Spending is not kept by {quoted(name)}. {hint}")
        by = tuple(dict.fromkeys(by))
        own = self._caller.tenant
        if own and tenant not in (None, own):
            raise Forbidden(f"This token sees only what tenant {own} has spent.")
        tenant = own if tenant is None else check_name(tenant, "tenant")

        sweep_if_nobody_does(self._store)
        applied = read_applied(self._store)
        zone = (applied.policy or self._shared.local_policy).zone
        first, last, is_cut = _period(since, until, applied.now.astimezone(zone))
        days = (first + timedelta(days=n) for n in range((last - first).days + 1))
        groups = read_crossed(self._store, days, cast(Sequence[Grouping], by), tenant)
        return Statement(first, last, zone.key, is_cut, by, _in_order(groups, by))


def _in_order(
    groups: dict[tuple[Group, ...], Used], by: Sequence[str]
) -> dict[tuple[Group, ...], Used]:
    """Rows that begin alike stay together. Days are in order; all else has the dearest first."""
    costs = defaultdict[tuple[Group, ...], Decimal](Decimal)
    for group, used in groups.items():
        for length in range(1, len(by) + 1):
            costs[group[:length]] += used.cost

    def place(group: tuple[Group, ...]) -> list[tuple[Decimal | int, str]]:
        return [
            (0 if name == "day" else -costs[group[: at + 1]], group[at] or "")
            for at, name in enumerate(by)
        ]

    return {group: groups[group] for group in sorted(groups, key=place)}


def _period(since: Day | None, until: Day | None, now: datetime) -> tuple[date, date, bool]:
    """Its first and last day, and whether it was cut to those that are kept."""
    today = now.date()
    oldest = today - timedelta(days=KEPT_DAYS - 1)
    last = today if until is None else min(_days_of(until, now)[1], today)
    first = last.replace(day=1) if since is None else _days_of(since, now)[0]
    if isinstance(since, str):
        first = first_of_last_days(since, today) or first
    if first > today:
        raise UsageError(f"{first} is still to come: in the policy's zone it is {today}.")
    if first > last:
        raise UsageError(f"The period would end on {last}, before it begins on {first}.")
    if last < oldest:
        raise UsageError(f"Spending is kept for {KEPT_DAYS} days, so none before {oldest}.")
    return max(first, oldest), last, first < oldest


def _days_of(given: Day, now: datetime) -> tuple[date, date]:
    """The first and the last day that it names, which differ only for a month."""
    if isinstance(given, str) and (month := re.fullmatch(r"(2\d{3})-(0[1-9]|1[0-2])", given)):
        first = date(int(month[1]), int(month[2]), 1)
        return first, first.replace(day=calendar.monthrange(first.year, first.month)[1])
    day = _day_of(given, now)
    return day, day


def _day_of(given: Day, now: datetime) -> date:
    if isinstance(given, timedelta):
        return (now - parse_duration(given)).date()
    text, zone = as_text(given, "day").strip(), now.tzinfo
    assert zone
    if text.lower() in _DAYS_AGO:
        return now.date() - timedelta(days=_DAYS_AGO[text.lower()])
    with suppress(UsageError):
        if text[-1:].isalpha():  # A bare number would count seconds, which nobody means here.
            return (now - parse_duration(text)).date()
    with suppress(UsageError):
        # A time of day means its last occurrence, which is the next one since yesterday.
        return parse_moment(text, zone, now - timedelta(days=1)).astimezone(zone).date()
    raise UsageError(
        f"{given!r:.80} is no day, month or duration. "
        'Write it like "2027-01-04", "2027-01", "7d" or "yesterday".'
    )
