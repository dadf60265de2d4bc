"""A worker's part of a job's trace: the wait, and the run from its claim until it is settled."""

from decimal import Decimal

from lowtide.jobs.model import tracing
from lowtide.jobs.worker.claims import Claim
from lowtide.jobs.worker.settlement import Settlement


def begin_span(claim: Claim) -> None:
    job = claim.job
    attributes = {
        "job": job.id,
        "tenant": job.lane.tenant,
        "provider": job.lane.provider,
        "handler": job.handler,
        "attempt": job.attempt,
    }
    name, waited_s = ("lowtide.poll", None) if claim.is_poll else ("lowtide.run", claim.waited_s)
    claim.span = tracing.RunSpan(name, claim.trace, attributes, waited_s)


def end_span(claim: Claim, settlement: Settlement, cost: Decimal | None) -> None:
    if claim.span:
        state = settlement["state"]
        error = settlement.get("error", "") if state in ("failed", "unknown") else None
        claim.span.end({"state": state, "cost": None if cost is None else float(cost)}, error)
