"""Carrying the ledger of a to-do file over from the first release, which read lines differently.

Only the file can tell which lines the entries stand for, so this runs on the file's own host. What
has run must not run again, and what only the present reader would run waits for a person.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from datetime import tzinfo
from functools import partial
from uuid import uuid4

from lowtide.base.errors import LowtideError, RedisUnavailable, UsageError
from lowtide.base.text import TITLE_LENGTH, count_of, one_line
from lowtide.base.textfile import ASCII_SUPERSETS
from lowtide.base.units import to_ms
from lowtide.dispatcher.keys import source_keys
from lowtide.dispatcher.settings import FileSettings, zone_of
from lowtide.dispatcher.todos.binding import bound_place
from lowtide.dispatcher.todos.inputs import job_text
from lowtide.dispatcher.todos.ledger import Entry, Ledger
from lowtide.dispatcher.todos.reread import reread
from lowtide.dispatcher.todos.sources.checklist import Checklist
from lowtide.dispatcher.todos.sources.file import FileSource, known_as
from lowtide.dispatcher.todos.task import Task
from lowtide.host.settings import Settings
from lowtide.jobs.control.control import reword
from lowtide.jobs.query.records import NoSuchJob, fetch_many
from lowtide.migrate.fenced import FencedStore
from lowtide.migrate.first_reader import read_as_first
from lowtide.store import Store, keys


def waiting_lists(store: FencedStore) -> list[str]:
    names = sorted(name for name, _ in store.fields(keys.SOURCES))
    return [name for name in names if store.redis.exists(source_keys(name)["unmigrated"])]


def migrate_list(store: Store, settings: Settings, name: str) -> str:
    """Returns a sentence for the person, which says whether the list still waits."""
    place, own = bound_place(store, name), settings.dispatcher.sources.get(name)
    if isinstance(own, FileSettings):
        zone = zone_of(own, settings.policy.timezone)
        with closing(FileSource(own, zone)) as source:
            try:
                if source.place == place:
                    return _carry_over(store, name, source, zone)
            except RedisUnavailable:
                raise
            except LowtideError as error:
                return f"The list {name} waits for another `lowtide migrate`: {error}"
    return (
        f"The list {name} waits until `lowtide migrate` is run where {place} is, with its settings."
        f" If it has moved, first run `lowtide sources adopt {name}`."
    )


def _carry_over(store: Store, name: str, source: FileSource, zone: tzinfo) -> str:
    marker = source_keys(name)["unmigrated"]
    ledger = Ledger.read(store, name, source.place)
    text, codec = source.read_text()
    old = [entry for entry in ledger.entries.values() if not entry.encoding]
    if not text.strip() and any(entry.absent_since_ms is None for entry in old):
        raise LowtideError(
            "its file is blank, as a half-saved one would be. If it is meant to be, run "
            f"`lowtide sources forget {name}` instead."
        )
    tasks = Checklist(text, zone).tasks
    # The first release did not record which encoding it had guessed.
    known = known_as(text, codec, tasks, partial(read_as_first, zone=zone), ASCII_SUPERSETS)
    for entry, task, is_unedited in reread(old, lambda _: known):
        if is_unedited and task.fingerprint != entry.fingerprint:
            with suppress(UsageError, NoSuchJob):  # A job that still waits gets the new text.
                title = one_line(task.title, TITLE_LENGTH)
                reword(store, entry.job_id, job_text(store, name, task), title)
            entry = replace(entry, fingerprint=task.fingerprint)
        ledger.put(replace(entry, task_id=task.id, encoding=codec))
    for entry in [entry for entry in ledger.entries.values() if not entry.encoding]:
        ledger.put(replace(_without_its_line(store, entry, zone), encoding=codec))

    if store.redis.get(marker) == b"all":
        _hold(ledger, list(_newly_seen(text, tasks, zone)), codec, to_ms(store.now()))
    if not ledger.save():
        raise LowtideError("its ledger was changed meanwhile.")
    store.redis.delete(marker)
    if held := sum(entry.needs_approval for entry in ledger.entries.values()):
        return (
            f"The list {name} is migrated. It has {count_of(held, 'task')} that the first release "
            f"passed over, now held: see `lowtide sources show {name}` after the next poll, then "
            f"`lowtide sources approve {name}`."
        )
    return f"The list {name} is migrated."


def _without_its_line(store: Store, entry: Entry, zone: tzinfo) -> Entry:
    """The line may be between cut and paste. Its job's title can stand in, if the digest agrees."""
    for job in fetch_many(store, [entry.job_id]):
        line = f"- [ ] {job.title}"
        for old, new in zip(read_as_first(line, zone), Checklist(line, zone).tasks, strict=False):
            if old.id == entry.task_id:
                is_whole = old.fingerprint == entry.fingerprint
                fingerprint = new.fingerprint if is_whole else entry.fingerprint
                return replace(entry, task_id=new.id, fingerprint=fingerprint)
    return entry


def _newly_seen(text: str, tasks: Sequence[Task], zone: tzinfo) -> Iterator[Task]:
    """The open tasks that the first release would not have run, or not as soon."""

    def soonest(task: Task) -> float:
        return max((when.moment.timestamp() for when in (task.start, task.due) if when), default=0)

    before = {task.where: soonest(task) for task in read_as_first(text, zone) if not task.problem}
    return (t for t in tasks if not t.closed and soonest(t) < before.get(t.where, math.inf))


def _hold(ledger: Ledger, tasks: Sequence[Task], encoding: str, now_ms: int) -> None:
    ids = {task.id for task in tasks}
    for entry in list(ledger.entries.values()):
        if entry.state == "withdrawn" and entry.task_id in ids:
            ledger.forget(entry)
    for task in tasks:
        ledger.put(
            Entry(
                job_id=uuid4().hex[:16],
                task_id=task.id,
                fingerprint=task.fingerprint,
                terms="",
                made_ms=now_ms,
                state="withdrawn",  # It has no job.
                encoding=encoding,
                needs_approval=True,
            )
        )
