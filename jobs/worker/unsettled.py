"""What a worker owes Redis: outcomes, and the output of its executions."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from lowtide.jobs.query.records import Fields, money
from lowtide.jobs.running.job import RunningJob
from lowtide.jobs.worker.settlement import Settlement, settle_call
from lowtide.jobs.worker.spans import end_span
from lowtide.jobs.worker.spool import Spool
from lowtide.store import RAW, Call, Script

_APPEND_LOG = Script("jobs/append_log")
# Redis serves nobody else during a script.
_MOST_OUTCOMES = 16
_MOST_BYTES = 2 * 1024 * 1024

Exchange = tuple[Call, Callable[[Any], None]]  # a script, and what takes its reply
Settled = tuple[RunningJob, Settlement, str, Fields]  # with the job's new state, and its cost


class Unsettled:
    """Holds each outcome until Redis confirms it."""

    def __init__(self, spool: Spool, on_settled: Callable[[list[Settled]], None]) -> None:
        self._spool = spool
        self._on_settled = on_settled
        self._owed: dict[str, tuple[RunningJob | None, Settlement]] = {}

    def __len__(self) -> int:
        return len(self._owed)

    @property
    def jobs(self) -> list[RunningJob]:
        return [job for job, _ in self._owed.values() if job]

    def add(self, job: RunningJob | None, settlement: Settlement) -> None:
        self._owed[settlement["execution"]] = (job, settlement)

    def adopt_spooled(self) -> None:
        for settlement in self._spool.left_by_others():
            self.add(None, settlement)

    def spool(self) -> None:
        for _, settlement in self._owed.values():
            self._spool.keep(settlement)

    def exchanges(self, *, with_costs: bool = True) -> list[Exchange]:
        """The logs go first, so that whoever sees a job end can read all that it printed."""
        batch, printed, size = [], [], 0
        for owed in islice(self._owed.values(), _MOST_OUTCOMES):
            batch.append(owed)
            job, settlement = owed
            size += len(settlement.get("return_value", ""))
            if job and (log_size := job.log.unsent_size):
                printed.append(job)
                size += log_size
            if size >= _MOST_BYTES:
                break
        if not batch:
            return []

        def confirm(reply: Any) -> None:
            states, costs = (reply["states"], reply["costs"] or {}) if with_costs else (reply, {})
            settled = []
            for (job, settlement), state in zip(batch, states, strict=True):
                del self._owed[settlement["execution"]]
                self._spool.forget(settlement, job_exists=state != "absent")
                cost = costs.get(settlement["job"], {})
                if job and job.span:
                    end_span(job, settlement, money(cost, "lt_spent"))
                if job and state and state != "absent":
                    settled.append((job, settlement, state, cost))
            self._on_settled(settled)

        settle = settle_call([settlement for _, settlement in batch], with_costs=with_costs)
        return [*ship_logs(printed), (settle, confirm)]


def settled_in_claim(settling: Exchange, claiming: Exchange) -> Exchange:
    """One script for both, which reads the policy and writes each counter once."""
    ((_, outcomes), confirm), ((script, request), read_claims) = settling, claiming

    def read(reply: Any) -> None:
        confirm((reply[0] if isinstance(reply, list) else reply)["settled"])
        read_claims(reply)

    return (script, {**request, **outcomes}), read


def ship_logs(jobs: Iterable[RunningJob]) -> list[Exchange]:
    pieces, size = [], 0
    for job in jobs:
        if job.log.unsent_size and size < _MOST_BYTES:
            offset, chunk = job.log.unsent()
            pieces.append((job, offset, chunk))
            size += len(chunk)
    if not pieces:
        return []

    def confirm(_: Any) -> None:
        for job, _offset, chunk in pieces:
            job.log.confirm(len(chunk))

    described = [
        {
            "job": job.id,
            "execution": job.claim.execution_id,
            "offset": job.claim.log_offset + offset,
        }
        for job, offset, _ in pieces
    ]
    return [((_APPEND_LOG, {"pieces": described, RAW: [chunk for *_, chunk in pieces]}), confirm)]
