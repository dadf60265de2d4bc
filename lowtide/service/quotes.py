"""The ways in which some jobs could be bought, each with its cost and its likely end."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from urllib.parse import urlsplit

from lowtide.admission import peaks
from lowtide.admission.policy import Provider
from lowtide.admission.prices import price_ratio
from lowtide.admission.tiers import Tiers, choose_way
from lowtide.admission.usage import BATCH, FLEX, STANDARD
from lowtide.base.units import format_duration, from_micros, from_ms
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.submit.prepare import Prepared

_BATCH_WINDOW = timedelta(hours=24)  # within which providers promise a provider batch
_HALF_PRICE_BATCHES = ("api.openai.com", "api.anthropic.com", "api.groq.com")


@dataclass(frozen=True)
class Way:
    provider: str
    handler: str | None
    name: str  # a tier, or "off peak" for the standard tier after a wait for the cheap hours
    share: Decimal  # of the estimates, which are at the standard price off peak
    cost: Decimal | None  # None if a job has no estimate
    finishes_at: datetime | None  # for a provider batch, the latest that its answers are awaited
    is_taken: bool
    needs: str | None  # what must be given or set before it can be taken


@dataclass
class Lot:
    """The jobs of one handler at one provider. The most urgent stands for them all."""

    cost: Decimal | None = Decimal(0)
    by: datetime | None = None
    left: timedelta | None = None  # from when that job is due
    allow_peak: bool = True
    short_answers: int = 0  # the jobs whose estimates suppose one

    def add(self, job: Prepared, due: datetime, allow_peak: bool) -> None:
        estimate, by_ms = job.wanted.get("estimate"), job.wanted["fields"].get("lt_by")
        is_priced = self.cost is not None and estimate is not None
        self.cost = (self.cost or 0) + from_micros(estimate or 0) if is_priced else None
        self.allow_peak &= allow_peak
        self.short_answers += job.supposes_short_answer
        if by_ms and (self.left is None or from_ms(by_ms) - due < self.left):
            self.by, self.left = from_ms(by_ms), from_ms(by_ms) - due


def quote_ways(
    policy: FleetPolicy,
    provider: str,
    handler_name: str | None,
    lot: Lot,
    start: datetime,
    end_off_peak: datetime | None,
    end_at_once: datetime | None,
) -> list[Way]:
    """Nothing if there is only the standard way."""
    limits, handler = policy.provider(provider), policy.handlers.get(handler_name or "")
    model, may_batch = (handler.called_model, handler.is_model_call) if handler else (None, False)
    own = limits.tiers_of(model)
    tiers, taken = (
        own or _known_tiers(limits, model),
        choose_way(own, lot.left, may_batch=may_batch),
    )
    last_chance = lot.by and lot.by - tiers.margin
    peak = limits.peak and next(
        iter(peaks.peaks_between(limits.peak, policy.zone.key, start, start + peaks.HORIZON)), None
    )
    meets_peak = bool(peak and peak[0] <= (end_at_once or start))
    waits = meets_peak and not lot.allow_peak

    def way(
        name: str, share: Decimal, end: datetime | None, is_taken: bool, needs: str | None = None
    ) -> Way:
        cost = lot.cost and (lot.cost * share).quantize(Decimal("0.000001"))
        return Way(provider, handler_name, name, share, cost, end, is_taken, needs)

    def tier(name: str, share: Decimal, end: datetime | None, least: timedelta) -> Way:
        lacking = [] if own else [f"tiers = {{ {name} = {share} }} for provider {provider}"]
        if lot.left is None or lot.left < least:
            lacking.append(f"a --by over {format_duration(least)} away")
        return way(name, share, end, name == taken, ", and ".join(lacking) or None)

    ways = []
    if tiers.batch and may_batch:
        end = start + _BATCH_WINDOW
        end = min(end, last_chance) if last_chance and last_chance > start else end
        ways.append(tier(BATCH, tiers.batch, end, 2 * tiers.margin))
    if tiers.flex:
        ways.append(tier(FLEX, tiers.flex, end_off_peak if waits else end_at_once, tiers.margin))
    if meets_peak:
        ways.append(way("off peak", Decimal(1), end_off_peak, waits and taken == STANDARD))
    ratio = (price_ratio(limits) if meets_peak else None) or Decimal(1)
    standard = way(
        STANDARD,
        ratio,
        end_at_once,
        not waits and taken == STANDARD,
        "--allow-peak" if waits else None,
    )
    return [*ways, standard] if ways else []


def _known_tiers(limits: Provider, model: str | None) -> Tiers:
    """What a provider without `tiers` is known to offer."""
    hosts = {urlsplit(address).hostname for address in limits.addresses} if limits.api else set()
    flex = (limits.dialect_of(model or "").tier_prices or {}).get(FLEX, 1) if limits.api else 1
    batch = "0.5" if hosts.intersection(_HALF_PRICE_BATCHES) else None
    return Tiers.model_validate({"batch": batch, "flex": flex if flex < 1 else None})
