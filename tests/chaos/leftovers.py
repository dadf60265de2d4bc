"""What must be gone once every job has ended and every daemon has stopped."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lowtide.jobs.query.records import fetch_many
from lowtide.jobs.query.selection import list_jobs
from lowtide.jobs.upkeep.repair import Miscount, check_books
from lowtide.store.keys import (
    CALL_LEASES,
    CALLS,
    IN_FLIGHT,
    JOURNAL,
    POOLED,
    RESERVATIONS,
    RESERVED,
    TIED,
)
from tests.chaos.changes import MOVING
from tests.chaos.fleet import Fleet
from tests.chaos.history import History
from tests.chaos.judge import Violation
from tests.chaos.processes import Stuck, command_of, descendants, wait_for

# Slots, reservations, leases, lanes and counts are in none of these.
_LASTING = (
    *("lowtide:audit", "lowtide:buckets", "lowtide:events", "lowtide:format", "lowtide:key:"),
    *("lowtide:lanes", "lowtide:needs_person", "lowtide:policy", "lowtide:providers"),
    *("lowtide:seq", "lowtide:sizes", "lowtide:stats:", "lowtide:sweep", "lowtide:turns"),
    *("lowtide:pooled", "lowtide:review", "lowtide:rounds", "lowtide:schedules"),
    *(f"lowtide:jobs:{state}" for state in ("succeeded", "failed", "canceled", "expired")),
    *("lowtide:jobs:unknown", "lowtide:source", "lowtide:destination"),
    *("lowtide:index", "lowtide:batch", "lowtide:rows:", "lowtide:shared:batch:", "rq:group"),
    *("lowtide:branches", "lowtide:unreviewed:", "lowtide:drop_order:", "lowtide:large_logs"),
    *("lowtide:deleted", "lowtide:likenesses:"),
    *("rq:queues", "rq:finished:", "rq:failed:", "rq:canceled:"),
)
_HOLDING_MONEY = (RESERVATIONS, RESERVED, IN_FLIGHT, CALLS, CALL_LEASES)
_OF_A_JOB = ("rq:job:", "rq:results:", "lowtide:log:")
_OF_A_JOB += ("lowtide:children:", "lowtide:inputs:", "lowtide:waiters:")
_OF_A_JOB += ("lowtide:keepers:", "lowtide:shared:family:", JOURNAL)


def leftovers(fleet: Fleet, history: History) -> Iterator[Violation]:
    with suppress(Stuck):
        wait_for(lambda: not _stray_processes(fleet), "processes to end", 15)
    for command in _stray_processes(fleet):
        yield Violation("process left", command[:200])

    redis: Any = fleet.store.redis
    kept = {
        job.id for job in list_jobs(fleet.store)
    }  # The sweep finds these, and drops their keys.
    keys = [key.decode() for key in redis.scan_iter(count=5000)]
    keys = [key for key in keys if not key.startswith(_LASTING)]
    # A damaged record no longer says that it is listed there. The hourly check drops it.
    if {job_id.decode() for job_id in redis.zrange(TIED, 0, -1)} <= history.damaged_ids:
        keys = [key for key in keys if key != TIED]
    with redis.pipeline(transaction=False) as pipeline:
        for key in keys:
            pipeline.ttl(key)
        for key, ttl_s in zip(keys, pipeline.execute(), strict=True):
            is_kept = key.startswith(_OF_A_JOB) and kept & {*key.split(":")}
            if key in _HOLDING_MONEY:
                yield Violation("money still held", key)
            elif ttl_s == -1 and not is_kept:
                yield Violation("key left", key)

    paid_up = [JOURNAL + job.id for job in list_jobs(fleet.store) if job.state == "succeeded"]
    for key in sorted(set(keys) & set(paid_up)):
        yield Violation("journal left after a success", key)

    for site in fleet.sites:
        was_locked = any((s.kind, s.site) == ("read-only home", site.name) for s in history.strikes)
        for outcome in site.home.glob("outcomes/*.json"):
            # The file of one that arrived while its folder was read-only could not be removed.
            jobs = fetch_many(fleet.store, [json.loads(outcome.read_text())["job"]])
            if was_locked and jobs and jobs[0].state != "unknown":
                continue
            yield Violation("outcome not delivered", f"{site.name}: {outcome.read_text():.200}")


def ask_doctor(fleet: Fleet, history: History) -> Iterator[Violation]:
    """Only a job's record says that it counts for a pool's member, so damage may leave a count."""
    checked = check_books(fleet.store)
    damaged = (order for order in history.orders.values() if order.id in history.damaged_ids)
    pools = {name for name, it in fleet.policy.handlers.items() if it.kind == "pool"}
    excused = sum(order.request.target in {*pools, *MOVING} for order in damaged)
    for found in (*checked.strays, *checked.miscounts, *checked.too_busy):
        is_pooled = isinstance(found, Miscount) and found.key == POOLED
        if is_pooled and 0 < int(found.stored) <= excused:
            excused -= int(found.stored)
        else:
            yield Violation("doctor finds a fault", str(found))


def _stray_processes(fleet: Fleet) -> list[str]:
    servers = {server.process.pid for server in fleet.redis.servers}
    servers |= {child for pid in servers for child in descendants(pid)}
    commands = (command_of(pid) for pid in descendants(os.getpid()) if pid not in servers)
    return [command for command in commands if command not in ("", "sleep infinity ")]
