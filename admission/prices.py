"""What tokens cost."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial

from lowtide.admission.policy import Policy, Price, Provider
from lowtide.admission.presets import DEARER_MODELS, PRESETS
from lowtide.admission.published import SAMPLE, find_listing
from lowtide.admission.usage import STANDARD, Usage
from lowtide.base.errors import UsageError

# Of the price of input. These are the highest that providers charge for writing to the cache.
_WRITE_RATIO, _LONG_WRITE_RATIO = Decimal("1.25"), Decimal(2)


@dataclass(frozen=True, slots=True)
class Tariff:
    """What one model of a provider charges, in one tier."""

    cost: Callable[[Usage], Decimal]  # off peak, of the tokens and searches
    peak_ratio: Decimal | None
    prices_searches: bool
    context_window: int | None = None
    left_out: tuple[str, ...] = ()  # of "input" and "output"
    is_published: bool = False

    def times(self, ratio: Decimal) -> "Tariff":
        """A tier changes the price of tokens, but not that of a search."""

        def cost(usage: Usage) -> Decimal:
            return self.cost(usage) + (ratio - 1) * self.cost(replace(usage, web_searches=0))

        return replace(self, cost=cost)

    def covers(self, usage: Usage) -> bool:
        """Whether each kind of token that was used has a price."""
        output = usage.output_tokens or 0
        used = {"input": (usage.total_tokens or 0) - output, "output": output or usage.tokens}
        return not any(used[kind] for kind in self.left_out)


def tariff_of(limits: Provider, model: str | None, tier: str = STANDARD) -> Tariff | None:
    """By the model's own price, else by the provider's."""
    tariff = _standard_tariff(limits, model)
    if not tariff or tier == STANDARD:
        return tariff
    ratio = tiers.share_of(tier) if (tiers := limits.tiers_of(model)) else None
    ratio = ratio or (limits.dialect_of(model or "").tier_prices or {}).get(tier)
    return tariff.times(ratio) if ratio else None


def _standard_tariff(limits: Provider, model: str | None) -> Tariff | None:
    listed = limits.listed_model(model)
    if listed and (own := limits.models[listed].price):
        return _tariff_at(own, limits, model)
    tariff = _tariff_at(limits.price, limits, model) if limits.price else None
    if not (tariff and model and limits.api and limits.api.preset) or tariff.left_out:
        return tariff
    # One price for a whole provider is that of the model which its owner had in mind.
    published = _tariff_at(_list_price(limits.api.preset, model), limits, model)
    if published and published.cost(SAMPLE) > tariff.cost(SAMPLE):
        return replace(published, is_published=True)
    return tariff


def _list_price(preset: str, model: str) -> Price:
    for names, price in DEARER_MODELS.get(preset, {}).items():
        if model.startswith(names):
            return Price.model_validate(price)
    return Price(published=True)


def _tariff_at(price: Price, limits: Provider, model: str | None) -> Tariff | None:
    ratio = price.peak_ratio or price_ratio(limits)
    if not price.published:
        left_out = _left_out(price)
        return Tariff(partial(_cost_at, price), ratio, price.web_search is not None, None, left_out)
    listing = model and find_listing(model, limits.addresses, is_off_peak=bool(limits.dear_hours))
    if not listing:
        return None
    ratio = ratio or listing.peak_ratio
    return Tariff(
        listing.cost, ratio, listing.prices_searches, listing.context_window, is_published=True
    )


def _left_out(price: Price) -> tuple[str, ...]:
    return tuple(name for name in ("input", "output") if getattr(price, name) is None)


def check_prices(policy: Policy) -> None:
    """The meter refuses a call that half a price does not cover. Nothing can refuse a report."""
    for name, provider in policy.providers.items():
        for missing in map(_left_out, [] if provider.api else provider.prices):
            if len(missing) == 1:
                raise UsageError(
                    f"provider {name}: a price has no `{missing[0]}`, so its budgets would not "
                    f"count those tokens. Add it, as `{missing[0]} = 0` if they are free."
                )


def cost_of(usage: Usage, limits: Provider, *, in_peak: bool) -> Decimal | None:
    """As reported, else from the tokens; None leaves the estimate standing."""
    if usage.cost is not None:
        return usage.cost
    tariff = tariff_of(limits, usage.model, usage.tier)
    if usage.total_tokens is None or not (tariff and tariff.covers(usage)):
        return None
    return cost_by(tariff, usage) * (tariff.peak_ratio if in_peak and tariff.peak_ratio else 1)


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
    if (hours := limits.dear_hours) and hours.preset:
        return Decimal(PRESETS[hours.preset].price_ratio)
    return None


def _cost_at(price: Price, usage: Usage) -> Decimal:
    plain = price.input or Decimal(0)
    write = plain * _WRITE_RATIO if price.cache_write is None else price.cache_write
    long_write = price.long_cache_write
    if long_write is None:
        long_write = max(write, plain * _LONG_WRITE_RATIO)
    millionths = (
        (usage.input_tokens or 0) * plain
        + (usage.cached_tokens or 0) * (plain if price.cached is None else price.cached)
        + usage.cache_write_tokens * write
        + usage.long_cache_write_tokens * long_write
        + (usage.output_tokens or 0) * (price.output or 0)
    )
    return millionths / 1_000_000 + usage.web_searches * (price.web_search or 0)
