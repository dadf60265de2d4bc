"""Why a job waits, and until when."""

from dataclasses import dataclass
from datetime import datetime

from lowtide.admission.reasons import Reason, by_weight, explain
from lowtide.base.text import count_of
from lowtide.base.units import from_ms
from lowtide.jobs.query.records import JobRecord, NoSuchJob, to_record
from lowtide.jobs.query.workers import WorkerInfo, are_slots_taken, explain_no_worker
from lowtide.store import Script, Store

_WHY = Script("jobs/why")


@dataclass(frozen=True)
class Why:
    job: JobRecord
    now: datetime
    # Nothing that is known today lets it start sooner. None if it waits for a person.
    earliest_start: datetime | None
    reasons: list[Reason]
    awaited: tuple[str, ...] = ()  # the first few of the jobs that must end before it starts

    @property
    def misses_deadline(self) -> bool:
        deadline = self.job.deadline
        return deadline is not None and deadline < (self.earliest_start or self.now)


def why(store: Store, job_id: str) -> Why:
    if not (reply := store.run(_WHY, {"id": job_id})):
        raise NoSuchJob(job_id)
    job, now_ms = to_record(reply["job"]), reply["now_ms"]
    reasons = [explain(blocker, now_ms) for blocker in reply["blockers"]]
    workers = [WorkerInfo.from_reply(worker) for worker in reply["workers"]]
    no_worker = explain_no_worker(workers, job.provider, job.handler)
    if no_worker and job.state in ("waiting", "tracking"):
        reasons.append(no_worker)
    if job.state != "waiting":  # though a call of a running job may be, or a poll
        return Why(job, from_ms(now_ms), None, reasons)

    first = reply.get("first")
    if ahead := reply["ahead"]:
        named = f"; job {first} goes first" if first else ""
        reasons.append(
            Reason("behind", f"it is behind {count_of(ahead, 'job')} in its lane{named}")
        )
    elif not reasons and are_slots_taken(workers, job.provider, job.handler):
        reasons.append(Reason("behind", "every worker's slots are taken"))
    elif not reasons and first:
        reasons.append(Reason("behind", f"job {first} goes first"))
    elif not reasons and "lt_tried" in reply["job"]:
        detail = "a worker could not import it or take its arguments, so it waits for another"
        reasons.append(Reason("behind", detail))
    earliest = from_ms(reply["earliest_ms"]) if "earliest_ms" in reply else None
    awaited = tuple(it["id"] for blocker in reply["blockers"] for it in blocker.get("jobs", ()))
    return Why(job, from_ms(now_ms), earliest, sorted(reasons, key=by_weight), awaited)
