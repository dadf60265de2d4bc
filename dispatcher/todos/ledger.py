"""Which job each task became. It outlives the jobs, and is what keeps a task from running twice.

Nobody locks it. A dispatcher reads the ledger, then the list, and may write only if the ledger is
still as it was read. An entry is written before its job is enqueued, under the job's id, so whoever
comes after a crash enqueues the same job.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Self
from uuid import uuid4

from lowtide.dispatcher.keys import source_keys
from lowtide.store import Script, Store
from lowtide.store.keys import SOURCES

_WRITE = Script("dispatcher/write_ledger")

IN_FLIGHT = ("enqueuing", "waiting", "running", "tracking")


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    job_id: str
    task_id: str
    fingerprint: str  # of the task as the job has it
    terms: str  # what a waiting job cannot change: its handler, priority and so on
    made_ms: int
    # The job's state as last seen; or "enqueuing", "withdrawn", or "lost" if it went unseen.
    state: str = "enqueuing"
    shown_as: str = ""  # the true state of a job that is "running" only in that no edit changes it
    error: str = ""
    needs_person: bool = False
    is_kept: bool = False  # a person has merged the job's branch
    ended_ms: int = 0
    reported_ms: int = 0  # the end of the last outcome that was written back
    missed: bool = False  # the task was not there when that outcome came
    reruns: int = 0
    occurrence: float | None = None
    spent_occurrence: float | None = None  # of a repeating task: the last earlier one that ran
    noted_job: str | None = None  # the earlier job whose note the task still carried
    absent_since_ms: int | None = None
    encoding: str = ""  # of the file, when the task's id and fingerprint were taken
    needs_approval: bool = False  # it `replaces` a job, or `lowtide migrate` brought it to light
    replaces: str | None = None  # the job that had started when its line was edited into this task
    is_replaced: bool = False  # its line was edited into another task
    replies_to: str | None = None  # the job in whose session this one goes on
    replied_at: str | None = None  # if the reply is a note: the task's fingerprint without it

    @property
    def in_flight(self) -> bool:
        return self.state in IN_FLIGHT

    @property
    def unreported(self) -> bool:
        return self.reported_ms < self.ended_ms

    @classmethod
    def parse(cls, stored: str | bytes) -> Self:
        given = json.loads(stored)
        return cls(**{f.name: given[f.name] for f in fields(cls) if f.name in given})


def awaits_migration(store: Store, name: str) -> bool:
    with store.errors():
        return bool(store.redis.exists(source_keys(name)["unmigrated"]))


class Ledger:
    """A source's entries as of one moment, and the changes to them that are not yet saved."""

    def __init__(
        self,
        store: Store,
        name: str,
        place: str,
        version: str,
        stored: Iterable[str | bytes],
    ) -> None:
        self.name = name
        self._store = store
        self._source = {"keys": source_keys(name), "sources": SOURCES, "name": name, "place": place}
        self._version = version
        self._saved = {entry.job_id: entry for entry in map(Entry.parse, stored)}
        self.entries = dict(self._saved)

    @classmethod
    def read(cls, store: Store, name: str, place: str, job_ids: Sequence[str] = ()) -> Self:
        """All of it, or only the entries of some jobs."""
        keys = source_keys(name)
        with store.errors(), store.redis.pipeline() as pipeline:
            pipeline.get(keys["version"])
            if job_ids:
                pipeline.hmget(keys["ledger"], list(job_ids))
            else:
                pipeline.hvals(keys["ledger"])
            version, stored = pipeline.execute()
        return cls(store, name, place, (version or b"").decode(), filter(None, stored))

    def put(self, entry: Entry) -> Entry:
        self.entries[entry.job_id] = entry
        return entry

    def forget(self, entry: Entry) -> None:
        self.entries.pop(entry.job_id, None)

    def save(self) -> bool:
        """False, with nothing written, if someone else changed the ledger since it was read."""
        if self._version and self.entries == self._saved:
            return True
        new_version = uuid4().hex
        change = {
            "read_version": self._version,
            "new_version": new_version,
            "put": {
                job_id: json.dumps(asdict(entry))
                for job_id, entry in self.entries.items()
                if entry != self._saved.get(job_id)
            },
            "forget": list(self._saved.keys() - self.entries.keys()),
            "new_jobs": sum(
                not self.entries[job_id].needs_approval
                for job_id in self.entries.keys() - self._saved.keys()
            ),
        }
        if not self._store.run(_WRITE, self._source | change):
            return False
        self._version, self._saved = new_version, dict(self.entries)
        return True
