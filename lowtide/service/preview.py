"""What some jobs would cost, and when they would finish, if they were added now."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime
from decimal import Decimal

from lowtide.admission.prices import cost_of
from lowtide.admission.usage import BATCH
from lowtide.base.units import from_micros, from_ms, to_ms
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.policy.applied import read_applied
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.records import Lane
from lowtide.jobs.query.status import Status, read_status
from lowtide.jobs.submit.enqueue import NewBatch
from lowtide.jobs.submit.prepare import Prepared
from lowtide.service import Service
from lowtide.service.forecast import drain_time
from lowtide.service.quotes import Lot, Way, quote_ways


@dataclass(frozen=True)
class Preview:
    """It supposes that nothing is paused or held, and that the present backlog goes first."""

    jobs: int  # the new ones
    duplicates: int  # rows whose key has a job already
    cost: Decimal  # of the estimates
    likely_cost: Decimal  # with the cheaper tiers that are taken
    cost_at_max_tokens: Decimal | None  # the same, if the answers supposed short were the longest
    unpriced: int  # jobs without one
    finishes_at: datetime | None  # None if nothing tells the pace, or it is over a year away
    limited_by: str | None
    ways: list[Way]  # for each handler whose provider has a cheaper way, or could have

    def goes_in_waves(self, money: Decimal) -> bool:
        """Calls in a provider batch all hold their bounds at once, and for hours."""
        is_batched = any(way.is_taken and way.name == BATCH for way in self.ways)
        return is_batched and (self.cost_at_max_tokens or 0) > money


@dataclass
class _Load:
    jobs: int = 0
    cost: int = 0
    tokens: int = 0
    waits_out_peaks: bool = False


def preview(service: Service, requests: Iterable[JobRequest], batch: NewBatch) -> Preview:
    """Check the jobs as `Batches.add` does, and store nothing."""
    service.caller.must_be_operator()
    store = service.store
    policy = read_applied(store).policy_or_blank
    jobs = service.shared.enqueuer.dry_run(requests, batch)
    return _sum_up(jobs, policy, read_status(store), store.now())


def _sum_up(
    checked: Iterable[tuple[Prepared, bool]], policy: FleetPolicy, status: Status, now: datetime
) -> Preview:
    loads, duplicates, unpriced = defaultdict[str, _Load](_Load), 0, 0
    first_due = last_due = None
    lots = defaultdict[tuple[str, str | None], Lot](Lot)  # by provider and handler
    for job, is_known in checked:
        duplicates += is_known
        if is_known:
            continue
        lane = Lane.parse(job.wanted["lane"])
        load = loads[lane.provider]
        load.jobs, load.tokens = load.jobs + 1, load.tokens + job.tokens
        load.cost += job.wanted.get("estimate", 0)
        load.waits_out_peaks |= not lane.allow_peak
        unpriced += "estimate" not in job.wanted
        due = max(
            now, from_ms(job.wanted.get("due_ms", to_ms(now) + job.wanted.get("delay_ms", 0)))
        )
        fields = job.wanted["fields"]
        lots[lane.provider, fields.get("lt_handler")].add(job, due, lane.allow_peak)
        first_due, last_due = min(first_due or due, due), max(last_due or due, due)

    ends = [_end(policy, status, name, load, first_due or now) for name, load in loads.items()]
    end, limit = max(ends, key=lambda it: (it[0] is None, it[0] or now), default=(None, None))
    ways, saved, for_long_answers = list[Way](), Decimal(0), Decimal(0)
    for (name, handler), lot in lots.items():
        off_peak, at_once = (
            _end(
                policy, status, name, replace(loads[name], waits_out_peaks=waits), first_due or now
            )[0]
            for waits in (True, False)
        )
        quoted = quote_ways(policy, name, handler, lot, first_due or now, off_peak, at_once)
        ways += quoted
        cheaper = next((way for way in quoted if way.is_taken and way.share < 1), None)
        if cheaper and cheaper.cost and lot.cost:
            saved += lot.cost - cheaper.cost
        if handler and lot.short_answers:
            more = lot.short_answers * _cost_of_long_answer(policy, name, handler)
            for_long_answers += more * (cheaper.share if cheaper else 1)
    # A provider batch does not go at the workers' pace.
    awaited = [way.finishes_at for way in ways if way.is_taken and way.name == BATCH]
    latest = max(filter(None, awaited), default=None)
    if latest and (len(awaited) == len(lots) or (end and end < latest)):
        end, limit = latest, "the wait for a provider batch"
    cost = from_micros(sum(load.cost for load in loads.values()))
    return Preview(
        jobs=sum(load.jobs for load in loads.values()),
        duplicates=duplicates,
        cost=cost,
        likely_cost=cost - saved,
        cost_at_max_tokens=round(cost - saved + for_long_answers, 6) if for_long_answers else None,
        unpriced=unpriced,
        finishes_at=end and max(end, last_due or end),
        limited_by=limit,
        ways=ways,
    )


def _cost_of_long_answer(policy: FleetPolicy, provider: str, name: str) -> Decimal:
    """What it adds to a short one, at the standard price."""
    usage = (handler := policy.handlers.get(name)) and handler.unlikely_usage
    return (usage and cost_of(usage, policy.provider(provider), in_peak=False)) or Decimal(0)


def _end(
    policy: FleetPolicy, status: Status, name: str, load: _Load, start: datetime
) -> tuple[datetime | None, str | None]:
    if not (found := status.provider(name)):
        return None, None
    limits = policy.provider(name)
    if not load.waits_out_peaks:
        limits = limits.model_copy(update={"peak": None})
    jobs = load.jobs + found.due
    use = from_micros(load.cost) / load.jobs, load.tokens / load.jobs
    return drain_time(policy, limits, found, status, jobs, use, start)
