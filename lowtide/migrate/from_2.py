"""What formats 1 and 2 share: the old names of keys, jobs' records, and the ways of waiting.

Each step yields how many records it has done. It may be cut off anywhere and run again.
"""

from collections.abc import Iterator
from datetime import timedelta
from zoneinfo import ZoneInfo

from lowtide.admission.spending import KEPT_DAYS
from lowtide.base.zones import offsets
from lowtide.dispatcher.router.triage.llm import INSTRUCTIONS
from lowtide.jobs.model import payload
from lowtide.jobs.policy.applied import read_applied
from lowtide.migrate.fenced import PROGRESS, Command, FencedStore, pages
from lowtide.store import Script, keys
from lowtide.store.transport import RQ_PREFIX

RENAMED = {
    "lowtide:holdings": keys.RESERVATIONS,
    "lowtide:aftercare": keys.RQ_MAINTENANCE,
    "lowtide:channels": keys.DESTINATIONS,
    "lowtide:groups": keys.BATCHES,
}

_CONVERT_JOBS = Script("migrate/convert_jobs")
_LINE_UP_LANES = Script("migrate/line_up_lanes")
_LINE_UP_JOBS = Script("migrate/line_up_jobs")
_JOBS_AT_ONCE = 100
_JOB = f"{RQ_PREFIX}:job:"
_ASIDE = "lowtide:aside:"
# By the second part of their names, the keys that only say where to look for waiting jobs.
_DERIVED = {"ready", "parked", "desks", "placed", "line", "lines", "saving", "review", "asides"}
# By the start of a scope, the reason for which jobs were set aside under it. The first match holds.
_REASONS = {
    "family:": "budget",
    "batch:": "budget",
    "lock:review:": "review",
    "lock:": "concurrency",
    "unable:": "no_worker",
    "host:": "host",
    "": "no_policy",
}


def rename_tallies(store: FencedStore) -> Iterator[int]:
    """This is a step of its own, since the next gives their names to other keys."""
    return _rename_all(store, "lowtide:batch:", keys.TALLY)


def rename_the_rest(store: FencedStore) -> Iterator[int]:
    store.write(("RENAME", old, new) for old, new in RENAMED.items())
    yield from _rename_all(store, "lowtide:group:", keys.BATCH)
    yield from _rename_all(store, "lowtide:channel:", keys.DESTINATION)


def _rename_all(store: FencedStore, old: str, new: str) -> Iterator[int]:
    for names in pages(store.names(old + "*"), _JOBS_AT_ONCE):
        store.write(("RENAME", name, new + name.removeprefix(old)) for name in names)
        yield len(names)


def convert_jobs(store: FencedStore) -> Iterator[int]:
    """It goes by the records, since a stock job may have been charged and be in no index."""
    applied = read_applied(store)
    zone = applied.policy.zone if applied.policy else ZoneInfo("UTC")
    first, last = (
        int((applied.now - timedelta(days=days)).timestamp()) // 60 for days in (KEPT_DAYS, 0)
    )
    changes = [(minute * 60_000, offset * 60_000) for minute, offset in offsets(zone, first, last)]
    for names in pages(store.names(_JOB + "*"), _JOBS_AT_ONCE):
        ids = [name.removeprefix(_JOB) for name in names]
        store.run(_CONVERT_JOBS, {"ids": ids, "offsets": changes})
        for job_id in ids:
            if job_id.startswith("score-"):
                _convert_question(store, job_id)
        yield len(ids)


def _convert_question(store: FencedStore, job_id: str) -> None:
    """A question for `lowtide.llm_score` becomes one that a handler of the kind "llm" takes."""
    asked = payload.read_call(store, job_id)
    if asked and asked.kwargs.keys() == {"model", "criteria"}:
        how = {"system": INSTRUCTIONS.format(criteria=asked.kwargs["criteria"])}
        data = payload.encode(asked.function, asked.args, how).decode()
        store.write([("HSET", _JOB + job_id, "data", data)])


def drop_what_is_replaced(store: FencedStore) -> Iterator[int]:
    """Follows the steps that read any of it, and precedes those that build the lines anew."""
    for names in pages(store.names("lowtide:*"), 10 * _JOBS_AT_ONCE):
        store.write(command for name in names for command in _removals(store, name))
        yield len(names)


def _removals(store: FencedStore, name: str) -> Iterator[Command]:
    kind = name.split(":")[1]
    is_reader = kind == "source" and name.endswith(":reader")
    if kind in _DERIVED or kind in ("unindexed", "usage") or is_reader:
        yield "UNLINK", name
    elif kind == "spent":
        yield "HDEL", name, "opened"
    elif kind == "batch":
        yield "HDEL", name, "is_counted"
    elif kind == "backlog":
        for field, _ in store.fields(name):
            if not field.endswith((" delayed", " dependency")):
                yield "HDEL", name, field


def line_up_lanes(store: FencedStore) -> Iterator[int]:
    while done := store.run(_LINE_UP_LANES, {"progress": PROGRESS}):
        yield done


def line_up_jobs(store: FencedStore) -> Iterator[int]:
    """Those that were set aside."""
    for key in store.names(_ASIDE + "*"):
        scope = key.removeprefix(_ASIDE)
        # For the sake of format 1's workers, a lack was written as a lock.
        scope = scope.removeprefix("lock:") if scope.startswith("lock:unable:") else scope
        code = next(code for start, code in _REASONS.items() if scope.startswith(start))
        while done := store.run(_LINE_UP_JOBS, {"key": key, "scope": scope, "code": code}):
            yield done
