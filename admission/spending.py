"""What was spent on each day, from the rows that jobs/lua/lib/money/charges.lua keeps."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Literal, Self

from lowtide.base.units import from_micros
from lowtide.store import Store, keys

KEPT_DAYS = 400

Grouping = Literal["provider", "tenant", "model", "handler", "day"]
Group = str | None  # None for what was recorded without a name of that kind

_PAGE = 1000
_NAMES = ("measure", "provider", "account", "tenant", "handler", "tier", "model")


@dataclass(frozen=True, slots=True)
class Used:
    cost: Decimal
    estimated: Decimal  # the part of the cost that nothing measured
    saved: Decimal  # how much more it would have cost in the peaks that its jobs waited out
    tokens: int
    calls: int

    @classmethod
    def from_counts(cls, counts: Mapping[str, int], prefix: str = "") -> Self:
        cost, estimated, saved, tokens, calls = (
            counts.get(prefix + name, 0)
            for name in ("cost", "estimated", "saved", "tokens", "calls")
        )
        return cls(from_micros(cost), from_micros(estimated), from_micros(saved), tokens, calls)


def read_spending(
    store: Store, days: Iterable[date], by: Grouping, tenant: str | None = None
) -> dict[Group, Used]:
    """Of one tenant, or of all. It reads in pages, so that Redis serves others in between."""
    groups = defaultdict[Group, Counter[str]](Counter)
    with store.errors():
        for day in map(date.isoformat, days):
            for field, amount in _scan(store, day, tenant).items():
                names = dict(zip(_NAMES, field.split(" ", len(_NAMES) - 1), strict=True), day=day)
                # The scan's pattern also matches a word in a model's name.
                if tenant in (None, names["tenant"]):
                    groups[names[by] or None][names["measure"]] += amount
    return {group: Used.from_counts(sums) for group, sums in groups.items() if any(sums.values())}


def _scan(store: Store, day: str, tenant: str | None) -> dict[str, int]:
    """A scan may give a field twice, which a dict takes once."""
    pattern = f"* * * {tenant or '*'} * * *"
    found = dict(store.redis.hscan_iter(keys.CHARGES + day, pattern, _PAGE))
    return {field.decode(errors="replace"): int(amount) for field, amount in found.items()}
