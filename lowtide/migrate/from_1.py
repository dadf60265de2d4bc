"""What only format 1 left. A store that is marked 2 may hold any of it, so each record is judged.

Its jobs have no indexes and their costs no rows, which lua/convert_jobs.lua mends.
"""

from collections.abc import Iterator
from typing import cast

from lowtide.dispatcher.keys import source_keys
from lowtide.dispatcher.todos.ledger import Entry
from lowtide.jobs.query.records import STATES
from lowtide.migrate.fenced import FencedStore
from lowtide.store import keys
from lowtide.store.transport import RQ_PREFIX

_JOBS_AT_ONCE = 200


def count_batches(store: FencedStore) -> Iterator[int]:
    """A batch that was begun in format 1 kept no sum of its cost, and had a tally beside it."""
    for key in store.names(keys.BATCH + "*"):
        if store.redis.hexists(key, "is_counted"):
            continue
        name, spent = key.removeprefix(keys.BATCH), 0
        for jobs in _jobs_of(store, name):
            with store.redis.pipeline(transaction=False) as pipeline:
                for job in jobs:
                    pipeline.hget(job, "lt_spent")
                spent += sum(int(float(cost or 0)) for cost in pipeline.execute())
            store.write(("HDEL", job, "lt_batch") for job in jobs)
            yield len(jobs)
        store.write([("DEL", keys.TALLY + name)])
        if spent:
            store.write([("HSET", key, "spent", spent)])


def _jobs_of(store: FencedStore, batch: str) -> Iterator[list[str]]:
    for index in (f"{keys.INDEX}{state} batch {batch}" for state in STATES):
        for start in range(0, store.redis.zcard(index), _JOBS_AT_ONCE):
            ids = cast(list[bytes], store.redis.zrange(index, start, start + _JOBS_AT_ONCE - 1))
            yield [f"{RQ_PREFIX}:job:{job_id.decode()}" for job_id in ids]


def hold_lists(store: FencedStore) -> Iterator[int]:
    """Make each to-do file with an old ledger wait, until ledgers.py has carried that over."""
    for name, part in old_ledgers(store):
        store.write([("SET", source_keys(name)["unmigrated"], part)])
        yield 1


def old_ledgers(store: FencedStore) -> Iterator[tuple[str, str]]:
    """Each source, with "all", or with "entries" if the second release has read its file since.

    Only the first release recorded no encoding. Lists at a service are read as they always were.
    """
    for name, place in store.fields(keys.SOURCES):
        own, is_file = source_keys(name), place.partition(":")[2].startswith("/")
        if not (is_file and store.text(own["version"])):
            continue
        if store.text(f"{keys.SOURCE}{name}:reader") != "2":
            yield name, "all"
        elif any(not Entry.parse(entry).encoding for _, entry in store.fields(own["ledger"])):
            yield name, "entries"
