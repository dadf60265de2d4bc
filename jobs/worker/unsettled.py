"""What a worker owes Redis: outcomes, and the output of its executions."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from lowtide.jobs.query.records import Fields, money
from lowtide.jobs.worker.claims import Claim
from lowtide.jobs.worker.settlement import Settlement, settle_call
from lowtide.jobs.worker.spans import end_span
from lowtide.jobs.worker.spool import Spool
from lowtide.store import RAW, Call, Script

_APPEND_LOG = Script("jobs/append_log")
# Redis serves nobody else during a script.
_MOST_OUTCOMES = 16
_MOST_BYTES = 2 * 1024 * 1024

Exchange = tuple[Call, Callable[[Any], None]]  # a script, and what takes its reply


class Unsettled:
    """Holds each outcome until Redis confirms it."""

    def __init__(
        self, spool: Spool, on_settled: Callable[[Claim, Settlement, str, Fields], None]
    ) -> None:
        self._spool = spool
        self._on_settled = on_settled
        self._owed: dict[str, tuple[Claim | None, Settlement]] = {}

    def __len__(self) -> int:
        return len(self._owed)

    @property
    def claims(self) -> list[Claim]:
        return [claim for claim, _ in self._owed.values() if claim]

    def add(self, claim: Claim | None, settlement: Settlement) -> None:
        self._owed[settlement["execution"]] = (claim, settlement)

    def adopt_spooled(self) -> None:
        for settlement in self._spool.left_by_others():
            self.add(None, settlement)

    def spool(self) -> None:
        for _, settlement in self._owed.values():
            self._spool.keep(settlement)

    def exchanges(self, *, with_costs: bool = True) -> list[Exchange]:
        """The logs go first, so that whoever sees a job end can read all that it printed."""
        batch, size = [], 0
        for claim, settlement in islice(self._owed.values(), _MOST_OUTCOMES):
            batch.append((claim, settlement))
            size += len(settlement.get("return_value", "")) + (
                claim.log.unsent_size if claim else 0
            )
            if size >= _MOST_BYTES:
                break
        if not batch:
            return []

        def confirm(reply: Any) -> None:
            states, costs = (reply["states"], reply["costs"] or {}) if with_costs else (reply, {})
            for (claim, settlement), state in zip(batch, states, strict=True):
                del self._owed[settlement["execution"]]
                self._spool.forget(settlement, job_exists=state != "absent")
                cost = costs.get(settlement["job"], {})
                if claim and claim.span:
                    end_span(claim, settlement, money(cost, "lt_spent"))
                if claim and state and state != "absent":
                    self._on_settled(claim, settlement, state, cost)

        settle = settle_call([settlement for _, settlement in batch], with_costs=with_costs)
        return [*ship_logs(claim for claim, _ in batch if claim), (settle, confirm)]


def settled_in_claim(settling: Exchange, claiming: Exchange) -> Exchange:
    """One script for both, which reads the policy and writes each counter once."""
    ((_, outcomes), confirm), ((script, request), read_claims) = settling, claiming

    def read(reply: Any) -> None:
        confirm((reply[0] if isinstance(reply, list) else reply)["settled"])
        read_claims(reply)

    return (script, {**request, **outcomes}), read


def ship_logs(claims: Iterable[Claim]) -> list[Exchange]:
    pieces, size = [], 0
    for claim in claims:
        if claim.log.unsent_size and size < _MOST_BYTES:
            offset, chunk = claim.log.unsent()
            pieces.append((claim, offset, chunk))
            size += len(chunk)
    if not pieces:
        return []

    def confirm(_: Any) -> None:
        for claim, _offset, chunk in pieces:
            claim.log.confirm(len(chunk))

    described = [
        {"job": claim.job_id, "execution": claim.execution_id, "offset": claim.log_offset + offset}
        for claim, offset, _ in pieces
    ]
    return [((_APPEND_LOG, {"pieces": described, RAW: [chunk for *_, chunk in pieces]}), confirm)]
