"""Which budgets hold a provider's waiting jobs. The status counts those jobs, and names none."""

from contextlib import suppress

from lowtide.admission.reasons import Reason
from lowtide.jobs.query.records import NoSuchJob
from lowtide.jobs.query.status import Status
from lowtide.service import Service
from lowtide.service.selectors import Selectors

_MOST_ASKED = 5  # of each kind: tenants, batches, and the latest jobs


def full_budgets(service: Service, status: Status, provider: str) -> list[Reason]:
    """A reason for each budget that is found by asking `why` of a few likely jobs."""

    def latest(most: int, selectors: Selectors) -> list[str]:
        waiting: Selectors = {"provider": provider, "state": "waiting"}
        return [job.id for job in service.jobs.page(waiting | selectors, most).jobs]

    job_ids = latest(_MOST_ASKED, {})
    for row in sorted(status.tenant_spending, key=lambda row: row.room)[:_MOST_ASKED]:
        job_ids += latest(1, {"tenant": row.scope.name})
    for batch, _ in list(service.batches.out_of_budget())[:_MOST_ASKED]:
        job_ids += latest(1, {"batch": batch.name})

    by_scope: dict[str | None, Reason] = {}
    for job_id in dict.fromkeys(job_ids):
        with suppress(NoSuchJob):
            reasons = service.jobs.why(job_id).reasons
            by_scope |= {reason.scope: reason for reason in reasons if reason.code == "budget"}
    return list(by_scope.values())
