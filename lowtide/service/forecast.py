"""Estimates for a provider's backlog: when it should drain, and what waiting for off-peak saves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from lowtide.admission import peaks
from lowtide.admission.policy import Provider
from lowtide.admission.prices import price_ratio
from lowtide.jobs.model.request import option_in_force
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.records import JobRecord
from lowtide.jobs.query.status import ProviderStatus, Status

_DAYS_IN = {"daily": 1, "monthly": 30}


@dataclass(frozen=True)
class Forecast:
    """It supposes that nothing is paused or held, and leaves out jobs that are not due yet."""

    jobs: int
    drained_at: datetime | None  # None if nothing tells the pace, or it is over a year away
    limited_by: str | None  # the setting that sets the pace, or "workers"
    saving: Decimal | None  # of the jobs that a peak holds now; None without costs or a ratio


def forecast(
    policy: FleetPolicy, status: Status, name: str, sample: Sequence[JobRecord], start: datetime
) -> Forecast | None:
    """None if nothing waits. `sample` is some of the fleet's waiting jobs, for their estimates."""
    if not (found := status.provider(name)) or not (jobs := found.due):
        return None
    limits = policy.provider(name)
    cost, tokens = _typical_use(policy, limits, [job for job in sample if job.provider == name])

    end, limit = drain_time(policy, limits, found, status, jobs, (cost, tokens), start)
    ratio, held = price_ratio(limits), found.backlog.get("peak", 0)
    saving = held * cost * (ratio - 1) if held and cost and ratio else None
    return Forecast(jobs, end, limit, saving)


def drain_time(
    policy: FleetPolicy,
    limits: Provider,
    found: ProviderStatus,
    status: Status,
    jobs: int,
    use: tuple[Decimal | None, float],
    start: datetime,
) -> tuple[datetime | None, str | None]:
    """When so many jobs would be through, each with that cost and tokens, and what limits them."""
    cost, tokens = use
    needs_s = _seconds_by_limit(limits, found, status, jobs, tokens)
    ends = {
        limit: _after_free_time(limits, policy.zone.key, start, seconds)
        for limit, seconds in needs_s.items()
    }
    if cost and (days := _days_by_budget(found, jobs * cost)):
        is_near = days < peaks.HORIZON.days
        ends["budget"] = start + timedelta(days=days) if is_near else None
    limit = max(
        ends, key=lambda it: end.timestamp() if (end := ends[it]) else math.inf, default=None
    )
    return ends[limit] if limit else None, limit


def _typical_use(
    policy: FleetPolicy, limits: Provider, jobs: Sequence[JobRecord]
) -> tuple[Decimal | None, float]:
    costs, tokens = [], []
    for job in jobs:
        handler = policy.handlers.get(job.handler or "")
        estimates = (option_in_force("cost", job.options, handler), limits.default_cost)
        costs += [cost for cost in estimates if cost is not None][:1]
        tokens.append(option_in_force("tokens", job.options, handler) or 0)
    cost = sum(costs, Decimal(0)) / len(costs) if costs else limits.default_cost
    return cost, sum(tokens) / max(len(tokens), 1)


def _seconds_by_limit(
    limits: Provider, found: ProviderStatus, status: Status, jobs: int, tokens: float
) -> dict[str, float]:
    """How long each limit alone would take to let the jobs through."""
    seconds = {}
    if limits.qps:
        seconds["qps"] = max(jobs - limits.burst, 0) / limits.qps
    if limits.tokens_per_minute and tokens:
        seconds["tokens_per_minute"] = max(jobs * tokens / limits.tokens_per_minute - 1, 0) * 60
    if found.run_time.count:
        run_s = found.run_time.sum_s / found.run_time.count
        slots = sum(worker.slots for worker in status.workers if worker.serves(found.name))
        for limit, at_once in (("concurrency", limits.concurrency), ("workers", slots)):
            if at_once:
                seconds[limit] = math.ceil(jobs / at_once) * run_s
    return seconds


def _days_by_budget(found: ProviderStatus, cost: Decimal) -> int:
    """About how many days pass before the budgets have renewed often enough to pay `cost`."""
    renewals = [
        math.ceil((cost + row.spent + row.reserved) / row.limit - 1) * _DAYS_IN[row.period]
        for row in found.spending
        if row.limit
    ]
    return max([0, *renewals])


def _after_free_time(
    limits: Provider, zone: str, start: datetime, seconds: float
) -> datetime | None:
    """When `seconds` will have passed in which jobs may start."""
    if seconds > peaks.HORIZON.total_seconds():
        return None
    at, left = start.astimezone(UTC), timedelta(seconds=seconds)
    if rules := limits.peak:
        for begins, ends in peaks.peaks_between(rules, zone, start, start + peaks.HORIZON):
            gap = begins.astimezone(UTC) - rules.margin - at
            if left < gap:
                break
            at, left = ends.astimezone(UTC), left - max(gap, timedelta(0))
    return at + left if at + left < start + peaks.HORIZON else None
