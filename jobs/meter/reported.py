"""Reports of use, added up."""

from collections import Counter, defaultdict
from decimal import Decimal
from typing import Any

from lowtide.admission.usage import NOT_REPORTED, Usage
from lowtide.base.units import MOST_MONEY, parse_money
from lowtide.jobs.in_job.reporting import COUNTS, MOST_TOKENS, parse_count, parse_model

_COUNTS = (*COUNTS, "cache_write_tokens", "long_cache_write_tokens")
USAGE_FIELDS = ("cost", *_COUNTS, "model")


class Reported:
    def __init__(self) -> None:
        self.cost: Decimal | None = None
        self._counts: dict[str | None, Counter[str]] = defaultdict(Counter)

    def __bool__(self) -> bool:
        return bool(self.cost) or any(counts.total() for counts in self._counts.values())

    def add(self, name: str, value: Any, model: Any = None) -> None:
        """One field of a report that is about `model`. Raises UsageError if it makes no sense."""
        if name == "cost":
            self.cost = min((self.cost or 0) + parse_money(value), MOST_MONEY)
        elif name in _COUNTS:
            count, counts = parse_count(value), self._counts[parse_model(model)]
            counts[name] = min(counts[name] + count, MOST_TOKENS)

    def usage(self) -> Usage:
        if self.cost is None and not self._counts:
            return NOT_REPORTED
        total = Counter[str]()
        for counts in self._counts.values():
            total.update(counts)
        shares = tuple(_usage(counts, model=model) for model, counts in self._counts.items())
        if len(shares) > 1:
            return _usage(total, cost=self.cost, shares=shares)
        return _usage(total, cost=self.cost, model=next(iter(self._counts), None))


def _usage(counts: Counter[str], **fields: Any) -> Usage:
    return Usage(**fields, **dict(counts))  # type: ignore[arg-type]
