"""Tenants, with their budgets and what they have spent."""

from fastapi import APIRouter, Response

from lowtide.admission.scope import Scope
from lowtide.jobs.query.status import Spending
from lowtide.service.tenants import TenantInfo
from lowtide.web.pages.visit import Visiting

_PAGE = 50
_MOST_NEAR = 6

router = APIRouter()


@router.get("/tenants")
def tenants_page(visit: Visiting, after: str = "") -> Response:
    status, _ = visit.service.fleet.status()
    tenants = visit.service.tenants.page(_PAGE + 1, after or None)
    in_use = [row for row in status.tenant_spending if row.spent or row.reserved]
    return visit.show(
        "tenants.html",
        nearest=sorted(in_use, key=_share_left)[:_MOST_NEAR],
        rows=[(tenant, _spending(tenant)) for tenant in tenants[:_PAGE]],
        has_more=len(tenants) > _PAGE,
        pauses={pause.scope: pause for pause in status.pauses},
    )


def _share_left(row: Spending) -> float:
    return float(row.room / row.limit) if row.limit else 0


def _spending(tenant: TenantInfo) -> list[Spending]:
    scope = Scope("tenant", tenant.name)
    return [
        Spending(scope, period, spent, tenant.reserved, tenant.budget.get(period))
        for period, spent in tenant.spent.items()
    ]
