"""What tokens cost."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial

from lowtide.admission.policy import Price, Provider
from lowtide.admission.presets import PRESETS
from lowtide.admission.published import find_listing
from lowtide.admission.usage import STANDARD, Usage


@dataclass(frozen=True, slots=True)
class Tariff:
    """What one model of a provider charges, in one tier."""

    cost: Callable[[Usage], Decimal]  # off peak, of the tokens and searches
    peak_ratio: Decimal | None
    prices_searches: bool
    context_window: int | None = None
    left_out: tuple[str, ...] = ()  # of "input" and "output"


def tariff_of(limits: Provider, model: str | None, tier: str = STANDARD) -> Tariff | None:
    """By the model's own price, else by the provider's. Those are of the standard tier alone."""
    if tier != STANDARD:
        return None
    listed = limits.listed_model(model)
    if not (price := (listed and limits.models[listed].price) or limits.price):
        return None
    ratio = price.peak_ratio or price_ratio(limits)
    if not price.published:
        left_out = tuple(name for name in ("input", "output") if getattr(price, name) is None)
        return Tariff(partial(_cost_at, price), ratio, price.web_search is not None, None, left_out)
    addresses = limits.api.addresses.values() if limits.api else ()
    listing = model and find_listing(model, tuple(addresses), is_off_peak=bool(limits.peak))
    if not listing:
        return None
    ratio = ratio or listing.peak_ratio
    return Tariff(listing.cost, ratio, listing.prices_searches, listing.context_window)


def cost_of(usage: Usage, limits: Provider, *, in_peak: bool) -> Decimal | None:
    """As reported, else from the tokens; None leaves the estimate standing."""
    return usage.cost if usage.cost is not None else cost_of_tokens(usage, limits, in_peak=in_peak)


def cost_of_tokens(usage: Usage, limits: Provider, *, in_peak: bool) -> Decimal | None:
    total = Decimal(0)
    for share in usage.shares or [usage]:
        tariff = tariff_of(limits, share.model, share.tier)
        if share.total_tokens is None or not tariff:
            return None
        total += cost_by(tariff, share) * (
            tariff.peak_ratio if in_peak and tariff.peak_ratio else 1
        )
    return total


def cost_by(tariff: Tariff, usage: Usage) -> Decimal:
    """Tokens of no stated kind get the highest price, so that a budget errs on the safe side."""
    stated = replace(usage, tokens=None)
    if (rest := (usage.tokens or 0) - (stated.total_tokens or 0)) <= 0:
        return tariff.cost(stated)
    return max(
        tariff.cost(replace(stated, input_tokens=(usage.input_tokens or 0) + rest)),
        tariff.cost(replace(stated, output_tokens=(usage.output_tokens or 0) + rest)),
    )


def price_ratio(limits: Provider) -> Decimal | None:
    if limits.price and limits.price.peak_ratio:
        return limits.price.peak_ratio
    if limits.peak and limits.peak.preset:
        return Decimal(PRESETS[limits.peak.preset].price_ratio)
    return None


def _cost_at(price: Price, usage: Usage) -> Decimal:
    plain = price.input or Decimal(0)
    write = plain if price.cache_write is None else price.cache_write
    long_write = write if price.long_cache_write is None else price.long_cache_write
    millionths = (
        (usage.input_tokens or 0) * plain
        + (usage.cached_tokens or 0) * (plain if price.cached is None else price.cached)
        + usage.cache_write_tokens * write
        + usage.long_cache_write_tokens * long_write
        + (usage.output_tokens or 0) * (price.output or 0)
    )
    return millionths / 1_000_000 + usage.web_searches * (price.web_search or 0)
