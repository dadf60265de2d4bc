"""When a worker asks for jobs, how many, and what it does with those that it gets."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from lowtide.admission.usage import NOTHING_USED
from lowtide.jobs.model import tracing
from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.running.job import RunningJob, Shared
from lowtide.jobs.upkeep.witness import Witness
from lowtide.jobs.worker.backoff import Backoff
from lowtide.jobs.worker.claims import TOO_LATE, Claimer
from lowtide.jobs.worker.fitness import Fitness
from lowtide.jobs.worker.late import LateClaims
from lowtide.jobs.worker.messages import LogMessages
from lowtide.jobs.worker.settlement import GIVEN_BACK, to_settlement
from lowtide.jobs.worker.slots import Slots
from lowtide.jobs.worker.spans import begin_span
from lowtide.jobs.worker.unsettled import Exchange, Unsettled

_TOO_LATE = Outcome("put_back", error=TOO_LATE, usage=NOTHING_USED)


class Intake:
    """Used from the worker's thread only."""

    def __init__(
        self,
        worker: str,
        providers: list[str] | None,
        fallback: FleetPolicy | None,
        shared: Shared,
        slots: Slots,
        unsettled: Unsettled,
        fitness: Fitness,
        witness: Witness,
        log: LogMessages,
    ) -> None:
        self.providers = providers
        self.claimer = Claimer(worker, fallback=fallback, host=shared.host_name)
        self.late = LateClaims(self._start, self._give_back, fail_open=fallback is not None)
        self.backoff = Backoff(slots.size)
        self.claimed, self.most_jobs = 0, math.inf
        self.order: Callable[[str], list[str]] | None = None
        self.next_job_in_s = 0.0  # at the soonest, by the latest answer
        self.is_draining = self.is_tracing = False
        self._shared, self._slots, self._unsettled = shared, slots, unsettled
        self._fitness, self._witness, self._log = fitness, witness, log
        self._claim_at = 0.0

    @property
    def is_ending(self) -> bool:
        return self.is_draining or self.claimed >= self.most_jobs

    @property
    def may_take_work(self) -> bool:
        return self._witness.has_looked and not (self.is_ending or self._witness.objection)

    def wanted(self) -> int:
        return max(0, self.backoff.slots - len(self._slots.busy)) if self.may_take_work else 0

    def due_at(self) -> float:
        return min(self._claim_at if self.wanted() else math.inf, self.backoff.step_at)

    def ask_soon(self) -> None:
        self._claim_at = 0

    def drain(self) -> None:
        self.is_draining = True
        self.late.give_all_back()

    def back_off(self, job: RunningJob, cause: str) -> None:
        """This host could not start the job."""
        self.claimed -= not job.claim.is_poll
        self.backoff.note_fault(cause, running=len(self._slots.busy), asked_at=job.claim.asked_at)

    def recover(self, now: float) -> None:
        """Tries for more slots, if it has backed off for long enough."""
        if now >= self.backoff.step_at:
            self.backoff.step()
            self.ask_soon()
        self._log.host_fault(self.backoff.cause)

    def unable(self) -> dict[str, str]:
        """Those of its providers and handlers that this host cannot serve, and why."""
        unable = self._fitness.unable(self.claimer.policy)
        if self.providers:
            unable = {k: lack for k, lack in unable.items() if k.split(":")[0] in self.providers}
        self._log.lacks(unable)
        return unable

    def exchange(self, now: float, wanted: int) -> Exchange | None:
        """The claim, if one is due."""
        if not (self.claimer.is_unanswered or (wanted and now >= self._claim_at)):
            return None
        script, request = self.claimer.call(wanted, self.providers, self.unable())
        return (script, {**request, "mark": self._witness.mark}), self.read

    def read(self, reply: Any) -> None:
        answer = self.claimer.read(reply)
        if answer.claims and (event_id := reply[0].get("event")):
            self._witness.saw_event(event_id)
        self.is_tracing = self.is_tracing or tracing.is_on()  # A job's module may set it up.
        wait_s = math.inf if answer.wait_s is None else answer.wait_s
        self._claim_at = math.inf if answer.is_covered else time.monotonic() + wait_s
        self.next_job_in_s = 0 if answer.claims else wait_s
        self.late.receive([RunningJob(claim, self._shared) for claim in answer.claims])
        self._log.policy(answer.problem, self.claimer.policy)

    def refuse(self, reply: Any) -> None:
        """Gives back all that a claim has brought."""
        for claim in self.claimer.read(reply).claims:
            self._give_back(RunningJob(claim, self._shared), GIVEN_BACK)

    def _start(self, jobs: Sequence[RunningJob]) -> None:
        self._log.started(jobs)
        for job in jobs:
            if self.is_tracing:
                begin_span(job)
            self._slots.start(job)
            self.claimed += not job.claim.is_poll
            if self.order:
                self.providers = self.order(job.claim.job.lane.provider)

    def _give_back(self, job: RunningJob, outcome: Outcome = _TOO_LATE) -> None:
        self._unsettled.add(job, to_settlement(job.claim, outcome))
        self.ask_soon()
