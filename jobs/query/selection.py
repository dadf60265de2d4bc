"""Selecting jobs by what they are, a page at a time, the latest to change first."""

import heapq
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice
from typing import Any

from lowtide.base.errors import UsageError, as_text, quoted
from lowtide.base.names import DEFAULT
from lowtide.base.units import to_ms
from lowtide.jobs.query.records import (
    LANE,
    NEEDS_PERSON,
    READ_JOBS,
    STATES,
    Fields,
    JobRecord,
    Lane,
    to_record,
)
from lowtide.store import Store, present

_PAGE = 100
_SEARCHED = ("id", "description", "lt_given_key", "lt_summary", "lt_error")
_CURSOR = re.compile(r"([0-9]{1,12})\.([0-9]{1,12})(?:\.([0-9]{1,18})\.(.+))?", re.DOTALL)


@dataclass(frozen=True)
class Selection:
    """Checked selectors. A job must match all that are given."""

    states: tuple[str, ...] = STATES
    needs_person: bool = False
    batch: str | None = None
    provider: str | None = None
    tenant: str | None = None
    handler: str | None = None
    since: datetime | None = None
    search: str | None = None

    def within(self, *states: str) -> "Selection":
        """Narrowed to those states, of which one may be `needs_person`."""
        if NEEDS_PERSON in states:
            return replace(self.within("failed", "unknown"), needs_person=True)
        return replace(self, states=tuple(state for state in self.states if state in states))

    def matches_receipt(self, event: Fields) -> bool:
        """For the event of a job's end, which outlives the job and its place in the indexes."""
        lane = Lane.parse(event[LANE])
        names = {
            "batch": event.get("batch"),
            "provider": lane.provider,
            "tenant": lane.tenant,
            "handler": event.get("lt_handler"),
        }
        return (
            event["lt_state"] in self.states
            and not self.needs_person
            and all(getattr(self, name) in (None, value) for name, value in names.items())
            and (not self.since or int(event["at"]) >= to_ms(self.since))
            and self.is_found_in(event)
        )

    def is_found_in(self, job: Fields) -> bool:
        needle = (self.search or "").casefold()
        return not needle or any(needle in job.get(name, "").casefold() for name in _SEARCHED)


@dataclass(frozen=True, slots=True)
class Cursor:
    """Where a list has got to. Waiting stock jobs are in no index, so they have a place apart."""

    stock_page: int = 0
    stock_seen: int = 0  # of that page
    score: str | None = None
    id: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Cursor":
        if not (found := _CURSOR.fullmatch(as_text(text, "cursor"))):
            raise UsageError(f"{quoted(text)} is no cursor. Pass the one that the last page gave.")
        return cls(int(found[1]), int(found[2]), found[3], found[4])

    def __str__(self) -> str:
        return f"{self.stock_page}.{self.stock_seen}" + f".{self.score}.{self.id}" * bool(self.id)


_Found = tuple[int, Fields, dict[str, Any]]  # when it changed, the job, and how the cursor moves


def select(
    store: Store, wanted: Selection, cursor: Cursor | None = None, most: int | None = None
) -> Iterator[tuple[Fields, Cursor]]:
    """Each job with the cursor that follows it. `most` is how many the caller expects to take."""
    cursor = cursor or Cursor()
    size = _PAGE if wanted.search else min(most or _PAGE, _PAGE)
    streams = _indexed(store, wanted, cursor, size), _stock(store, wanted, cursor)
    for _, job, step in heapq.merge(*streams, key=lambda found: found[0], reverse=True):
        cursor = replace(cursor, **step)
        if wanted.is_found_in(job):
            yield job, cursor


def list_jobs(store: Store, state: str | None = None, limit: int | None = None) -> list[JobRecord]:
    """The records of the jobs in a state, or of those that need a person, or of all."""
    found = select(store, Selection().within(state) if state else Selection(), most=limit)
    # A job that changes its state while we read may be met twice.
    return list({job["id"]: to_record(job) for job, _ in islice(found, limit)}.values())


def _indexed(store: Store, wanted: Selection, cursor: Cursor, size: int) -> Iterator[_Found]:
    selectors = present(vars(wanted) | {"since": None, "search": None})
    if wanted.since:
        selectors["since_us"] = str(to_ms(wanted.since) * 1000)
    reply: Any = {"place": cursor.id and {"score": cursor.score, "id": cursor.id}}
    while "place" in reply:
        reply = store.run(READ_JOBS, {"wanted": selectors, "place": reply["place"], "count": size})
        for job in reply["jobs"]:
            if job["state"] in wanted.states:
                yield int(job["score"]), job, {"score": job["score"], "id": job["id"]}


def _stock(store: Store, wanted: Selection, cursor: Cursor) -> Iterator[_Found]:
    is_wanted = "waiting" in wanted.states and wanted.tenant in (None, DEFAULT)
    if not is_wanted or wanted.batch or wanted.handler:
        return
    request = {"provider": wanted.provider, "count": _PAGE}
    reply: Any = {"before": cursor.stock_page}
    since_us, skipped = to_ms(wanted.since) * 1000 if wanted.since else 0, cursor.stock_seen
    while (page := reply.get("before")) is not None:
        reply = store.run(READ_JOBS, request | {"before": page})
        jobs = [(to_ms(to_record(job).created_at) * 1000, job) for job in reply["jobs"]]
        jobs.sort(key=lambda it: (it[0], it[1].get("created_at", ""), it[1]["id"]), reverse=True)
        for seen, (at_us, job) in enumerate(jobs[skipped:], skipped + 1):
            if at_us >= since_us:
                yield at_us, job, {"stock_page": page, "stock_seen": seen}
        skipped = 0
