"""What a worker says in its log. A lasting trouble is said once, and again only if it changes.

It quotes no job's text, since `lowtide delete` cannot reach a log.
"""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from lowtide.admission.reasons import APPLY, POLICY_PROBLEMS
from lowtide.base.errors import LowtideError
from lowtide.base.logs import about_job
from lowtide.base.text import count_of
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.records import Fields, basis_of, money
from lowtide.jobs.running.job import RunningJob
from lowtide.jobs.worker.settlement import Settlement
from lowtide.jobs.worker.unsettled import Settled

logger = logging.getLogger("lowtide.worker")
_outcomes = logger.getChild("outcomes")


class LogMessages:
    def __init__(self, providers: Sequence[str] | None) -> None:
        self._providers = providers or ()
        self._troubles: dict[str, str] = {}

    @property
    def tells_outcomes(self) -> bool:
        return _outcomes.isEnabledFor(logging.INFO)

    def began(self, name: str, slots: int) -> None:
        served = ", ".join(self._providers) or "all providers"
        logger.info("Worker %s serves %s with %s", name, served, count_of(slots, "slot"))

    def draining(self, running: int) -> None:
        if running:
            logger.info("Stopping after %s", count_of(running, "running job"))

    def left(self, undelivered: int) -> None:
        if undelivered:
            logger.warning("Left %s for the next worker here", count_of(undelivered, "outcome"))

    def started(self, jobs: Sequence[RunningJob]) -> None:
        if logger.isEnabledFor(logging.INFO):
            for job in jobs:
                if not job.claim.is_poll:
                    about = _about(job, starts_in_batch=job.claim.job.is_in_batch)
                    logger.info("%s started", job.id, extra=about)

    def settled(self, settled: Sequence[Settled]) -> None:
        if self.tells_outcomes:
            for one in settled:
                _tell_outcome(*one)

    def outage(self, error: LowtideError | None) -> None:
        if not error and self._troubles.get("redis"):
            logger.info("Redis is back")
        self._warn("redis", f"{error} Nothing starts until then." if error else "")

    def lacks(self, unable: Mapping[str, str]) -> None:
        self._warn("lacks", "; ".join(f"Not serving {p}: {lack}" for p, lack in unable.items()))

    def host_fault(self, cause: str | None) -> None:
        """Its cause may name a job, so only the first is said."""
        if cause and not self._troubles.get("host"):
            logger.warning("Backing off, and putting jobs back: %s", cause)
        self._troubles["host"] = cause or ""

    def slow_link(self) -> None:
        self._warn("link", "Claims reach this worker late, so each is confirmed before it starts.")

    def policy(self, problem: str | None, known: FleetPolicy) -> None:
        words = POLICY_PROBLEMS[problem] if problem else ""
        unknown = self._providers and set(self._providers) - set(known.provider_names)
        if unknown and not words:
            words = f"the applied one has no provider {', '.join(sorted(unknown))}"
        self._warn("policy", words and f"No policy: {words}. Run `{APPLY}`.")

    def _warn(self, topic: str, message: str) -> None:
        if message and message != self._troubles.get(topic):
            logger.warning("%s", message)
        self._troubles[topic] = message


def _tell_outcome(job: RunningJob, settlement: Settlement, state: str, cost: Fields) -> None:
    if state == "tracking" and job.claim.is_poll:
        return
    fields = _about(job, state=state, cost=money(cost, "lt_spent"), cost_basis=basis_of(cost))
    # `up` leaves outcomes to the receipts, but a job that must wait again has none.
    is_parked = state == "waiting" and settlement.get("is_parked")
    is_held = state == "waiting" and "hold" in settlement
    told = "parked" if is_parked else state
    if is_held:
        told += f": {settlement['hold']['kind'].replace('_', ' ')}"
    elif is_parked:  # These are lowtide's own words.
        told += f": {settlement.get('error')}"
    log = logger if is_parked or is_held else _outcomes
    log.info("%s %s", job.id, told, extra=fields)


def _about(job: RunningJob, **more: Any) -> dict[str, Any]:
    claimed = job.claim.job
    return about_job(
        job=claimed.id,
        tenant=claimed.lane.tenant,
        provider=claimed.lane.provider,
        handler=claimed.handler,
        attempt=claimed.attempt,
        traceparent=job.trace.get("traceparent"),
        **more,
    )
