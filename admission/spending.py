"""What was spent on each day, from the rows that jobs/lua/lib/money/charges.lua keeps."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import date
from decimal import Decimal
from typing import Literal, Self

from lowtide.admission.usage import STANDARD
from lowtide.base.units import format_money, from_micros
from lowtide.store import Store, keys

KEPT_DAYS = 400

Grouping = Literal["provider", "tenant", "model", "handler", "tier", "day"]
Group = str | None  # None for what was recorded without a name of that kind

_PAGE = 1000
_NAMES = ("measure", "provider", "account", "tenant", "handler", "tier", "model")


@dataclass(frozen=True, slots=True)
class Used:
    cost: Decimal
    estimated: Decimal  # the part of the cost that nothing measured
    saved: Decimal  # how much more it would have cost at the standard tier, and in the peaks
    tokens: int
    calls: int
    # Those of the tokens whose kind the meter saw. No token is of two kinds.
    input_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0

    @classmethod
    def from_counts(cls, counts: Mapping[str, int], prefix: str = "") -> Self:
        cost, estimated, saved, *counted = (counts.get(prefix + it.name, 0) for it in fields(cls))
        return cls(from_micros(cost), from_micros(estimated), from_micros(saved), *counted)


def cost_by_tier(cost: Decimal, counts: Mapping[str, int | str]) -> dict[str, Decimal]:
    """Only the tiers beside the standard one are counted, each as `tier:NAME`. It has the rest."""
    named = {name.partition("tier:")[2]: amount for name, amount in sorted(counts.items())}
    tiers = {tier: from_micros(int(amount)) for tier, amount in named.items() if tier}
    return {STANDARD: cost - sum(tiers.values()), **tiers}


def tiers_of_job(charges: str) -> Iterator[tuple[str, Decimal]]:
    """The tier and the cost of each row in a job's `lt_charges`."""
    for names, amounts in re.findall(r"([^\t\n]+)\t(\S+)", charges):
        yield names.split(" ")[_NAMES.index("tier")], from_micros(int(amounts))


def tiers_in_words(costs: Mapping[str, Decimal]) -> str:
    """Nothing if all was bought at the standard tier."""
    paid = {tier: cost for tier, cost in sorted(costs.items(), reverse=True) if cost}
    words = ", ".join(f"{format_money(cost)} {tier}" for tier, cost in paid.items())
    return words if paid.keys() - {STANDARD} else ""


def read_spending(
    store: Store, days: Iterable[date], by: Grouping, tenant: str | None = None
) -> dict[Group, Used]:
    return {group: used for (group,), used in read_crossed(store, days, [by], tenant).items()}


def read_crossed(
    store: Store, days: Iterable[date], by: Sequence[Grouping], tenant: str | None = None
) -> dict[tuple[Group, ...], Used]:
    """Of one tenant, or of all. It reads in pages, so that Redis serves others in between."""
    groups = defaultdict[tuple[Group, ...], Counter[str]](Counter)
    with store.errors():
        for day in map(date.isoformat, days):
            for field, amount in _scan(store, day, tenant).items():
                names = dict(zip(_NAMES, field.split(" ", len(_NAMES) - 1), strict=True), day=day)
                # The scan's pattern also matches a word in a model's name.
                if tenant in (None, names["tenant"]):
                    groups[tuple(names[it] or None for it in by)][names["measure"]] += amount
    return {group: Used.from_counts(sums) for group, sums in groups.items() if any(sums.values())}


def _scan(store: Store, day: str, tenant: str | None) -> dict[str, int]:
    """A scan may give a field twice, which a dict takes once."""
    pattern = f"* * * {tenant or '*'} * * *"
    found = dict(store.redis.hscan_iter(keys.CHARGES + day, pattern, _PAGE))
    return {field.decode(errors="replace"): int(amount) for field, amount in found.items()}
