"""The releases did not note what a batch knows its rows by, when their file is added again."""

from collections.abc import Iterator
from contextlib import suppress
from typing import cast

from lowtide.jobs.query.records import LANE
from lowtide.jobs.submit.likeness import Likenesses
from lowtide.migrate.fenced import Command, FencedStore
from lowtide.store import decode_fields, keys
from lowtide.store.transport import RQ_PREFIX

_ROWS_AT_ONCE = 100


def note_likenesses(store: FencedStore) -> Iterator[int]:
    for key in store.names(keys.ROWS + "*"):
        noted, likenesses = keys.LIKENESSES + key.removeprefix(keys.ROWS), Likenesses()
        for start in range(0, store.redis.llen(key), _ROWS_AT_ONCE):
            entries = cast(list[bytes], store.redis.lrange(key, start, start + _ROWS_AT_ONCE - 1))
            rows = [entry.decode().partition(" ")[::2] for entry in entries if b" " in entry]
            with store.redis.pipeline(transaction=False) as pipeline:
                for job_id, _ in rows:
                    pipeline.hgetall(f"{RQ_PREFIX}:job:{job_id}")
                records = pipeline.execute()
            commands = list[Command]()
            for (job_id, row), record in zip(rows, records, strict=True):
                data, fields = record.pop(b"data", None), decode_fields(record)
                if data:
                    with suppress(ValueError):  # A damaged job is like no other.
                        likeness = likenesses.next(fields, fields[LANE], data, row)
                        commands.append(("HSET", noted, likeness, job_id))
            store.write(commands)
            yield len(entries)
