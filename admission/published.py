"""List prices in dollars, from the package genai-prices."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any

from lowtide.admission.usage import Usage

SAMPLE = Usage(input_tokens=1000, output_tokens=1000)


@dataclass(frozen=True)
class Listing:
    prices: Any  # the package's ModelPrice
    context_window: int | None = None
    peak_ratio: Decimal | None = None

    @cached_property
    def prices_searches(self) -> bool:
        return self.cost(Usage(web_searches=1)) > 0

    def cost(self, usage: Usage) -> Decimal:
        import genai_prices

        written = usage.cache_write_tokens + usage.long_cache_write_tokens
        counted = genai_prices.Usage(
            input_tokens=(usage.input_tokens or 0) + (usage.cached_tokens or 0) + written,
            cache_read_tokens=usage.cached_tokens or None,
            cache_write_tokens=written or None,
            cache_write_1h_tokens=usage.long_cache_write_tokens or None,
            output_tokens=usage.output_tokens or 0,
            web_searches=usage.web_searches or None,
        )
        return Decimal(self.prices.calc_price(counted)["total_price"])


def find_listing(model: str, addresses: tuple[str, ...], *, is_off_peak: bool) -> Listing | None:
    """Today's price: that of this hour, or with `is_off_peak` that of the cheapest.

    The package knows a provider's dear hours, but not that weekends and holidays have none. So
    where lowtide has a peak table, that table decides when `peak_ratio` applies.
    """
    now = datetime.now(UTC)
    at = now.replace(minute=now.minute // 30 * 30, second=1, microsecond=0)
    return _find(model, addresses, at, is_off_peak)


@lru_cache(maxsize=256)
def _find(
    model: str, addresses: tuple[str, ...], at: datetime, is_off_peak: bool
) -> Listing | None:
    from genai_prices.data_snapshot import get_snapshot  # It is slow to import.

    # A reseller has prices of its own. An unknown address is taken to charge the maker's.
    for address in (*addresses, None):
        with suppress(LookupError):
            _, found = get_snapshot().find_provider_model(model, None, None, address)
            break
    else:
        return None
    if not is_off_peak:
        return Listing(found.get_prices(at), found.context_window)
    hours = [Listing(found.get_prices(at.replace(hour=hour))) for hour in range(24)]
    cheapest, *_, dearest = sorted(hours, key=lambda listing: listing.cost(SAMPLE))
    least, most = cheapest.cost(SAMPLE), dearest.cost(SAMPLE)
    return Listing(
        cheapest.prices, found.context_window, most / least if most > least > 0 else None
    )
