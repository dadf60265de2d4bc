"""A provider's row on the overview. It says "open" only if a job that is added now could start."""

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

from lowtide.admission.pause import Pause
from lowtide.admission.policy import Provider
from lowtide.admission.reasons import LIFTABLE, Reason, by_weight
from lowtide.admission.scope import Scope
from lowtide.base.names import DEFAULT
from lowtide.base.text import count_of
from lowtide.base.units import format_money
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.status import ProviderStatus, Spending, Status
from lowtide.service import Service
from lowtide.service.full_budgets import full_budgets
from lowtide.web.pages import peak_chart


@dataclass(frozen=True)
class ProviderRow:
    status: ProviderStatus
    scope: Scope
    reasons: list[Reason]
    pause: Pause | None  # its own
    liftable: list[Reason]  # what resuming it would lift
    open_until: datetime | None  # when the margin of its next peak begins
    bands: list[peak_chart.Band] | None  # None without peak hours

    @property
    def stopped_by(self) -> Reason | None:
        """The first reason that is about more than one tenant's, batch's or account's jobs."""
        whole = (None, "global", str(self.scope), f"account:{self.scope.name}:{DEFAULT}")
        return next((reason for reason in self.reasons if reason.scope in whole), None)


def provider_rows(
    service: Service, status: Status, policy: FleetPolicy | None
) -> list[ProviderRow]:
    stopped = {pause.scope.provider for pause in status.pauses}
    shown = [p for p in status.providers if p.is_in_use or p.name in stopped]
    return [_row(service, provider, status, policy) for provider in shown or status.providers]


def _row(
    service: Service, provider: ProviderStatus, status: Status, policy: FleetPolicy | None
) -> ProviderRow:
    scope = Scope("provider", provider.name)
    limits = policy.provider(provider.name) if policy else Provider()
    reasons, peak, changes_at = provider.reasons_to_show, limits.peak, provider.peak_changes_at
    if not any(reason.code == "budget" for reason in reasons):
        of_budgets = _of_budgets(service, status, provider, limits.default_cost)
        reasons = sorted([*reasons, *of_budgets], key=by_weight)
    return ProviderRow(
        status=provider,
        scope=scope,
        reasons=reasons,
        pause=next((pause for pause in status.pauses if pause.scope == scope), None),
        liftable=[r for r in provider.reasons if r.code in LIFTABLE and r.scope == str(scope)],
        open_until=changes_at - peak.margin if peak and changes_at else None,
        bands=peak_chart.bands(peak, policy.zone.key, status.now) if policy and peak else None,
    )


def _of_budgets(
    service: Service, status: Status, provider: ProviderStatus, default_cost: Decimal | None
) -> list[Reason]:
    """The rules judge a budget for one job at a time, so a provider's reasons have none."""
    details = [detail for row in provider.spending if (detail := _lack_of_room(row, default_cost))]
    if details or not (jobs := provider.backlog.get("budget")):
        return [Reason("budget", detail) for detail in details]
    unnamed = f"a budget has no room for {count_of(jobs, 'waiting job')}; each job's page names it"
    return full_budgets(service, status, provider.name) or [Reason("budget", unnamed, scope="job")]


def _lack_of_room(row: Spending, default_cost: Decimal | None) -> str | None:
    if row.limit is None:
        return None
    budget, left = f"its {row.period} budget", row.room
    if row.spent >= row.limit:
        return f"{budget} is spent"
    if left <= 0:
        return f"the rest of {budget} is reserved for jobs under way"
    if default_cost and left < default_cost:
        usual = format_money(default_cost)
        return f"{budget} has {format_money(left)} left, and a job usually needs {usual}"
    return None
