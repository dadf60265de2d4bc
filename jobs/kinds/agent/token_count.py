"""The tokens that an agent has used so far, by model."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from lowtide.base.units import from_micros
from lowtide.jobs.model.session import Totals
from lowtide.jobs.running.reports import Reports

_SESSION = "session"


class TokenCount:
    """Reports only what is added to `before`, which earlier runs of the session have reported."""

    def __init__(self, reports: Reports, before: Totals) -> None:
        self._reports, self._before = reports, before
        self._stated: Totals | None = None  # by the agent, unless it has used more since
        self._by_model: dict[str | None, Counter[str]] = defaultdict(Counter)
        self._seen: dict[str, Counter[str]] = defaultdict(Counter)
        self._seen[_SESSION] = sum(map(Counter, before.tokens.values()), Counter[str]())

    @property
    def totals(self) -> Totals:
        """The `before` of the session's next run."""
        if self._stated or not self._by_model:
            return self._stated or self._before
        tokens = {model: Counter(used) for model, used in self._before.tokens.items()}
        for model, used in self._by_model.items():
            tokens[model or ""] = tokens.get(model or "", Counter()) + used
        return Totals({model: dict(used) for model, used in tokens.items()}, None)

    def start_session_at(self, totals: Mapping[str, int]) -> None:
        self._seen[_SESSION] |= Counter(totals)

    def raise_session_to(self, model: str | None, totals: Mapping[str, int]) -> None:
        self.raise_to(_SESSION, model, totals)

    def raise_to(self, subject: str, model: str | None, totals: Mapping[str, int]) -> None:
        """Takes running totals of one subject, such as a reply. What they add counts at once."""
        if added := Counter(totals) - self._seen[subject]:
            self._seen[subject] += added
            self._by_model[model] += added
            self._stated = None
            self._report()

    def take_own_totals(
        self,
        by_model: Mapping[str | None, Mapping[str, int]],
        cost: Any,
        costs: Mapping[str | None, Any],
    ) -> None:
        """Takes the agent's own account of the whole session so far, with each model's `costs`."""
        before, is_number = self._before, type(cost) in (int, float)
        stated = {model or "": dict(used) for model, used in by_model.items()}
        self._stated = Totals(stated or self.totals.tokens, cost if is_number else None)
        added = {
            model: Counter(used) - Counter(before.tokens.get(model or "", {}))
            for model, used in by_model.items()
        }
        seen, claimed = (sum(u.values(), Counter[str]()) for u in (self._by_model, added))
        # After a run that was killed, nobody knows how much of it the agent remembers.
        if before.cost is None or (before.tokens and added and claimed.total() < seen.total()):
            self._report()
            return
        if added:
            self._by_model = defaultdict(Counter, added)
        if is_number and 0 <= cost < math.inf:
            self._report(self._split(Decimal(str(max(0, cost - before.cost))), costs))
        else:
            self._report()

    def _split(self, cost: Decimal, costs: Mapping[str | None, Any]) -> dict[str | None, Decimal]:
        """In the proportions of what the agent says that each model cost, or else of the tokens."""
        weights: dict[str | None, Any] = {model: costs.get(model) for model in self._by_model}
        if not all(type(it) in (int, float) and 0 < it < math.inf for it in weights.values()):
            weights = {model: used.total() + 1 for model, used in self._by_model.items()}
        whole, (*others, last) = sum(weights.values()), weights or [None]
        parts = {it: from_micros(int(float(cost) * weights[it] / whole * 1e6)) for it in others}
        return parts | {last: cost - sum(parts.values())}

    def _report(self, costs: Mapping[str | None, Decimal] = {}) -> None:
        # Without any of these three, a report's total of tokens would be unknown.
        none = {"input_tokens": 0, "cached_tokens": 0, "output_tokens": 0}
        entries = {model: {**none, **used} for model, used in self._by_model.items()}
        shares = (
            {**entries.get(model, {}), "model": model, "cost": costs.get(model)}
            for model in {**entries, **costs}
        )
        self._reports.add(*shares, afresh=True)
