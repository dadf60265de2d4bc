"""Whether a control's planted mistakes have had their chance to do harm.

What a fault hits is luck, so a control goes on until then. It does not ask the judge, which is what
it tests.
"""

import time
from collections import Counter
from collections.abc import Callable
from itertools import chain

from lowtide.jobs.query.records import JobRecord, fetch_many
from lowtide.jobs.query.selection import list_jobs
from tests.chaos.fleet import Fleet
from tests.chaos.history import History
from tests.chaos.ledger import Line, read_ledger, read_unanswered
from tests.chaos.processes import Stuck
from tests.chaos.provider import CAPPED_TENANTS, TENANT_BUDGET

_MOST_ROUNDS = 20
_SEVERAL = 3


def repeat(strike: Callable[[], object], *, until: Callable[[], bool]) -> None:
    for _ in range(_MOST_ROUNDS):
        strike()
        if until():
            return
    raise Stuck(f"the planted mistakes had no chance in {_MOST_ROUNDS} rounds")


def calls_were_lost(fleet: Fleet) -> bool:
    """With their worker. The estimate for a call that the provider dropped could hide the loss."""
    items, unanswered = list(fleet.provider.items), read_unanswered(fleet.folder)
    names = {item.name for item in items if item.provider == "model" and item.call in unanswered}
    names -= {item.name for item in items if item.is_dropped}
    return sum(job.title in names for job in list_jobs(fleet.store, "unknown")) >= _SEVERAL


def a_budget_ran_out(fleet: Fleet) -> bool:
    unanswered = read_unanswered(fleet.folder)
    items = [item for item in list(fleet.provider.items) if item.call not in unanswered]
    return sum(item.cost for item in items if item.tenant == CAPPED_TENANTS[0]) > TENANT_BUDGET


def jobs_ran_again(fleet: Fleet) -> bool:
    return sum(line.event == "start" and line.attempt > 1 for line in _lines(fleet)) >= _SEVERAL


def jobs_wait(fleet: Fleet) -> bool:
    """More than the workers can take before the next fault has struck."""
    return len(list_jobs(fleet.store, "waiting")) > 60


def every_kind_ran(fleet: Fleet, history: History) -> bool:
    """Replies, editors, tasks that have had time to linger, and a batch that ended plainly."""
    events = Counter(line.event for line in _lines(fleet) if line.at < time.time() - 2)
    replies = sum(bool(order.answers) for order in list(history.orders.values()))
    batches = (
        [history.orders[row].id or "" for row in b.rows] for b in [*history.batches.values()]
    )
    return min(replies, events["wrote"], events["looped"]) >= _SEVERAL and any(
        _ended_plainly(fetch_many(fleet.store, ids)) for ids in batches
    )


def _ended_plainly(rows: list[JobRecord]) -> bool:
    """With one row after the others, and with no retry that would account for a second tally."""
    ends = sorted(job.receipt.ended_at for job in rows if job.receipt)
    has_retries = any(job.state == "failed" or job.attempts > 1 for job in rows)
    return len(ends) == len(rows) and ends[-1] > ends[-2] and not has_retries


def every_family_ran(fleet: Fleet) -> bool:
    """Documents with a fifth page, jobs that waited for others, and two turns of the schedule."""
    ledger = read_ledger(fleet.folder)
    long_documents = sum(name.endswith(".4") for name in ledger)
    ticks = sum(name.startswith("tick") for name in ledger)
    released = sum(line.event == "inputs" for line in _lines(fleet))
    return long_documents >= _SEVERAL and ticks >= 6 and released >= 30


def _lines(fleet: Fleet) -> list[Line]:
    return list(chain.from_iterable(read_ledger(fleet.folder).values()))
