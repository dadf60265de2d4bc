"""Spending by the day, as charts."""

from collections import defaultdict
from dataclasses import dataclass, replace
from datetime import date, timedelta
from decimal import Decimal
from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Query, Response

from lowtide.admission.entries import read_limits
from lowtide.admission.spending import KEPT_DAYS, Group, Used
from lowtide.web.pages.visit import Visit, Visiting

By = Literal["provider", "model", "tenant", "handler", "tier"]

_COLORS = 5  # the dearest groups get one each, and the others share a sixth
_MOST_ROWS = 20

router = APIRouter()


@dataclass(frozen=True)
class Series:
    name: Group
    used: Used
    costs: list[Decimal]  # by day
    color: int
    daily_budget: Decimal | None


@router.get("/spending")
def spending_page(
    visit: Visiting,
    by: By = "provider",
    days: Annotated[int, Query(ge=1, le=KEPT_DAYS)] = 30,
    since: str = "",
    until: str = "",
) -> Response:
    spend = visit.service.spend
    whole = spend.read(since or (None if until else f"{days}d"), until or None, by, None)
    dates = [whole.first + timedelta(days=n) for n in range((whole.last - whole.first).days + 1)]
    costs = defaultdict[Group, dict[date, Decimal]](dict)
    for (name, day), used in spend.read(whole.first, whole.last, [by, "day"], None).groups.items():
        costs[name][date.fromisoformat(str(day))] = used.cost
    series = [
        Series(
            name=name,
            used=used,
            costs=[costs[name].get(day, Decimal(0)) for day in dates],
            color=min(place, _COLORS),
            daily_budget=_daily_budget(visit, by, name) if place < _MOST_ROWS else None,
        )
        for place, ((name,), used) in enumerate(whole.groups.items())
    ]
    stacks = [[Decimal(0)] * (_COLORS + 1) for _ in dates]
    for each in series:
        for stack, cost in zip(stacks, each.costs, strict=True):
            stack[each.color] += cost
    status, _ = visit.service.fleet.status()
    periods = [*(row for p in status.providers for row in p.spending), *status.tenant_spending]
    return visit.show(
        "spending.html",
        by=by,
        groupings=get_args(By),
        undated=replace(visit, query={"by": by}),
        days=None if until else len(dates),
        ends_today=whole.last == visit.now.astimezone(visit.zone).date(),
        dates=dates,
        series=series,
        most_rows=_MOST_ROWS,
        stacks=stacks,
        top=_round_up(max(sum(stack, Decimal(0)) for stack in stacks)),
        budgets=[row for row in periods if row.limit is not None],
    )


def _daily_budget(visit: Visit, by: By, name: Group) -> Decimal | None:
    if not visit.policy or not name or by not in ("provider", "tenant"):
        return None
    if by == "provider":
        return visit.policy.provider(name).budget.daily
    return read_limits(visit.service.store, name).budget.daily


def _round_up(amount: Decimal) -> Decimal:
    """To a number that is easy to read, and whose half is too."""
    unit = Decimal(10) ** amount.adjusted() if amount else Decimal(1)
    return next(unit * n for n in (1, 2, 3, 4, 5, 6, 8, 10) if unit * n >= amount)
