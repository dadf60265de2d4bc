"""Reports of use, added up."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from lowtide.admission.usage import NOT_REPORTED, Usage
from lowtide.base.errors import UsageError
from lowtide.base.units import MOST_MONEY, parse_money
from lowtide.jobs.in_job.reporting import COUNTS, MOST_TOKENS, parse_count, parse_model

_COUNTS = (*COUNTS, "cache_write_tokens", "long_cache_write_tokens")
USAGE_FIELDS = ("cost", *_COUNTS, "model")


class Reported:
    """Each report is a piece of use of its own. Its tokens are priced unless it states a cost."""

    def __init__(self) -> None:
        self._costs: dict[str | None, Decimal] = {}  # by model
        # By model, and by whether a stated cost pays for them.
        self._counts: dict[tuple[str | None, bool], Counter[str]] = defaultdict(Counter)

    def __bool__(self) -> bool:
        return any(self._costs.values()) or any(counts.total() for counts in self._counts.values())

    def add(self, name: str, entry: Mapping[str, Any]) -> None:
        """One field of a report. Raises UsageError if it makes no sense."""
        if name == "cost":
            cost, model = parse_money(entry[name]), None
            with suppress(UsageError):  # The money counts, whatever it was for.
                model = parse_model(entry.get("model"))
            self._costs[model] = min(self._costs.get(model, 0) + cost, MOST_MONEY)
            self._counts.setdefault((model, True), Counter())
        elif name in _COUNTS:
            count = parse_count(entry[name])
            counts = self._counts[parse_model(entry.get("model")), _states_cost(entry)]
            counts[name] = min(counts[name] + count, MOST_TOKENS)

    def usage(self) -> Usage:
        shares = tuple(
            _usage(counts, model=model, cost=self._costs.get(model) if is_paid else None)
            for (model, is_paid), counts in self._counts.items()
        )
        if len(shares) < 2:
            return shares[0] if shares else NOT_REPORTED
        total, models = Counter[str](), {share.model for share in shares}
        for counts in self._counts.values():
            total.update(counts)
        cost = min(sum(self._costs.values(), Decimal(0)), MOST_MONEY) if self._costs else None
        model = models.pop() if len(models) == 1 else None
        return _usage(total, cost=cost, model=model, shares=shares)


def _states_cost(entry: Mapping[str, Any]) -> bool:
    with suppress(UsageError):
        return entry.get("cost") is not None and parse_money(entry["cost"]) >= 0
    return False


def _usage(counts: Counter[str], **fields: Any) -> Usage:
    return Usage(**fields, **dict(counts))  # type: ignore[arg-type]
