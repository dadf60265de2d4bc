"""A worker's part of a job's trace: the wait, and the run from its claim until it is settled."""

from decimal import Decimal

from lowtide.jobs.model import tracing
from lowtide.jobs.running.job import RunningJob
from lowtide.jobs.worker.settlement import Settlement


def begin_span(job: RunningJob) -> None:
    claimed = job.claim.job
    attributes = {
        "job": claimed.id,
        "tenant": claimed.lane.tenant,
        "provider": claimed.lane.provider,
        "handler": claimed.handler,
        "attempt": claimed.attempt,
    }
    name, waited_s = (
        ("lowtide.poll", None) if job.claim.is_poll else ("lowtide.run", job.claim.waited_s)
    )
    job.span = tracing.RunSpan(name, job.trace, attributes, waited_s)


def end_span(job: RunningJob, settlement: Settlement, cost: Decimal | None) -> None:
    if job.span:
        state = settlement["state"]
        error = settlement.get("error", "") if state in ("failed", "unknown") else None
        job.span.end({"state": state, "cost": None if cost is None else float(cost)}, error)
