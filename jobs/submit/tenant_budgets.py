"""The budgets of tenants that may have been set at run time, which the policy does not tell.

A producer remembers them, so that storing a job takes one round trip. It sends along what it went
by, and the script refuses the jobs as stale if that has changed.
"""

from decimal import Decimal

from lowtide.admission.entries import read_limits
from lowtide.base.units import to_micros
from lowtide.store import Store

_MOST_REMEMBERED = 10_000
_MOST_ASSUMED = 32  # The script checks each, and must stay short.

Smallest = dict[str, Decimal | None]  # by tenant, the smaller of its daily and monthly budgets


class TenantBudgets:
    """For the jobs that are added together."""

    def __init__(self, store: Store, remembered: Smallest) -> None:
        self._store, self._remembered = store, remembered
        self._found: Smallest = {}
        self.assumed: Smallest = {}

    def smallest(self, tenant: str) -> Decimal | None:
        if tenant not in self._found:
            self._found[tenant] = self._find(tenant)
        return self._found[tenant]

    def for_script(self) -> dict[str, int]:
        """Those that were not read afresh, with -1 for no budget."""
        return {name: -1 if it is None else to_micros(it) for name, it in self.assumed.items()}

    def _find(self, tenant: str) -> Decimal | None:
        if tenant in self._remembered and len(self.assumed) < _MOST_ASSUMED:
            self.assumed[tenant] = budget = self._remembered[tenant]
            return budget
        budget = read_limits(self._store, tenant).budget.smallest
        if tenant in self._remembered or len(self._remembered) < _MOST_REMEMBERED:
            self._remembered[tenant] = budget
        return budget
