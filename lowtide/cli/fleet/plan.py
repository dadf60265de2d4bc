"""`lowtide plan`"""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated

import typer

from lowtide.admission.presets import PRESETS
from lowtide.admission.prices import price_ratio
from lowtide.base.errors import RedisUnavailable
from lowtide.base.text import count_of
from lowtide.base.units import format_duration, format_money, parse_moment
from lowtide.cli.context import AsJson, open_service
from lowtide.cli.fleet.schedules import schedule_table
from lowtide.cli.output import Cell, complain, print_json, render, say, table
from lowtide.host.settings import Settings, load_settings
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.service.plan import Peak, Plan, Planner, midnight_of
from lowtide.service.views import plain

_CELL = timedelta(minutes=30)
_PEAK, _MARGIN, _FREE, _PAST = "█", "▒", "·", " "


def plan(
    provider: Annotated[str | None, typer.Argument(help="A provider; by default, all.")] = None,
    at: Annotated[
        str | None, typer.Option(metavar="TIME", help="Plan from this time instead of now.")
    ] = None,
    days: Annotated[int, typer.Option(min=1, max=366, help="How many days to show.")] = 7,
    as_json: AsJson = False,
) -> None:
    """Draw the coming peaks, with estimates of when the backlog drains and what waiting saves."""
    settings = load_settings()
    planner = _planner(settings)
    now, applied, plans = planner.now, planner.applied, []
    for name, policy in planner.policies(provider).items():
        start = (parse_moment(at, policy.zone, now) if at else now).astimezone(policy.zone)
        plans.append(made := planner.plan(policy, name, start, days))
        if not as_json:
            say("\n" * (len(plans) > 1) + f"{name}, in {policy.zone.key} time")
            render(table([], _rows(made, policy, start, days)))
        if applied and settings.path and settings.policy.provider(name) != applied.provider(name):
            complain(f"Provider {name} in {settings.path.name} differs from the applied policy.")
    if as_json:
        print_json(plain(plans[0] if provider else plans))
    elif schedules := planner.schedules():
        say("")
        render(table(*schedule_table(schedules, now)))


def _planner(settings: Settings) -> Planner:
    try:
        return Planner.of_fleet(settings, open_service(settings))
    except RedisUnavailable as error:
        if not settings.policy.providers:
            raise
        complain(f"This plan is from the local settings alone. {error}")
        return Planner(settings)


def _rows(made: Plan, policy: FleetPolicy, start: datetime, days: int) -> Iterator[list[Cell]]:
    limits = policy.provider(made.provider)
    if rules := limits.peak:
        yield from _timeline(made.peaks, rules.margin, start, days)
        margin = f"  {_MARGIN} margin of {format_duration(rules.margin)}" * bool(rules.margin)
        yield ["", (f"{_PEAK} peak{margin}  {_FREE} off peak", "dim")]
        yield ["Next start", _moment(made.earliest_start, start)]
        if preset := PRESETS.get(rules.preset or ""):
            yield ["Preset", f"{rules.preset}: hours of {preset.as_of}, from {preset.source}"]
    else:
        yield ["Peaks", "none"]

    if estimate := made.estimate:
        jobs = count_of(estimate.jobs, "job")
        if estimate.limited_by:
            drained = f"{_moment(estimate.drained_at, start)}, limited by {estimate.limited_by}"
            yield ["Backlog", f"{jobs}; estimated to drain {drained}, unless paused or held"]
        else:
            yield ["Backlog", f"{jobs}; no estimate of its end until one has run"]
        if estimate.saving:
            saving = format_money(estimate.saving.quantize(Decimal("0.0001")))
            ratio = f"the peak costs {price_ratio(limits):g} times as much"
            yield ["Saving", f"an estimated {saving} by waiting, since {ratio}"]
    for warning in made.warnings:
        yield [("Warning", "yellow"), warning]


def _timeline(
    coming: list[Peak], margin: timedelta, start: datetime, days: int
) -> Iterator[list[Cell]]:
    """A line for each day, and in it a mark for each half hour of the wall clock."""
    yield ["", ("".join(f"{hour:02}".ljust(6) for hour in range(0, 24, 3)), "dim")]
    spans = [(p.start.astimezone(start.tzinfo), p.end.astimezone(start.tzinfo)) for p in coming]
    for number in range(days):
        midnight = midnight_of(start) + timedelta(days=number)
        cells = [midnight + index * _CELL for index in range(timedelta(days=1) // _CELL)]
        marks = [_PAST if at + _CELL <= start else _mark(at, spans, margin) for at in cells]
        hours = [
            f"{begins:%H:%M}-{ends:%H:%M}"
            for begins, ends in spans
            if begins.date() == midnight.date()
        ]
        yield [f"{midnight:%a %m-%d}", " ".join(["".join(marks), *hours])]


def _mark(at: datetime, spans: list[tuple[datetime, datetime]], margin: timedelta) -> str:
    for mark, lead in ((_PEAK, timedelta(0)), (_MARGIN, margin)):
        if any(begins - lead < at + _CELL and at < ends for begins, ends in spans):
            return mark
    return _FREE


def _moment(moment: datetime | None, start: datetime) -> str:
    if moment is None:
        return "not within a year"
    if (wait := moment.astimezone(UTC) - start) <= timedelta(0):
        return "at once"
    return f"{moment.astimezone(start.tzinfo):%a %Y-%m-%d %H:%M} (in {format_duration(wait)})"
