"""The stream of launches, receipts, tallies and holds, kept for up to seven days."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, cast

from lowtide.admission.reasons import Reason, explain
from lowtide.base.units import from_ms
from lowtide.jobs.model.receipt import Receipt
from lowtide.jobs.query.batches import Tally
from lowtide.jobs.query.records import origin_of, to_receipt
from lowtide.store import Store, StreamEntries, decode_fields, keys

BEGINNING = "0-0"


@dataclass(frozen=True, slots=True)
class Started:
    id: str
    at: datetime
    job_id: str
    title: str
    origin: dict[str, Any] | None
    is_tallied: bool = False  # people hear only of its batch's tally


@dataclass(frozen=True, slots=True)
class Ended:
    id: str
    at: datetime
    receipt: Receipt
    is_tallied: bool = False


@dataclass(frozen=True, slots=True)
class Held:
    """A provider, an account or a batch is held by something that only a person can mend."""

    id: str
    at: datetime
    reason: Reason


@dataclass(frozen=True, slots=True)
class Replied:
    """A job that came from a to-do or a message has been answered, by a reply or a review."""

    id: str
    at: datetime
    job_id: str
    attempts: int
    origin: dict[str, Any] | None


Event = Started | Ended | Tally | Held | Replied


def read_events(store: Store, after: str = BEGINNING, count: int = 100) -> list[Event]:
    with store.errors():
        entries = cast(StreamEntries, store.redis.xrange(keys.EVENTS, f"({after}", "+", count))
    return [_to_event(event_id.decode(), decode_fields(fields)) for event_id, fields in entries]


def stream_entries(store: Store, key: str) -> Iterator[tuple[str, dict[str, str]]]:
    """All of a stream as it is stored, a page at a time."""
    after = BEGINNING
    with store.errors():
        while entries := cast(StreamEntries, store.redis.xrange(key, f"({after}", "+", 500)):
            for entry_id, fields in entries:
                after = entry_id.decode()
                yield after, decode_fields(fields)


def job_of(event: Event) -> str | None:
    """The id of the job whose text it carries."""
    if isinstance(event, Ended):
        return event.receipt.job_id
    return event.job_id if isinstance(event, Started | Replied) else None


def latest_event_id(store: Store) -> str:
    with store.errors():
        entries = cast(StreamEntries, store.redis.xrevrange(keys.EVENTS, count=1))
    return entries[0][0].decode() if entries else BEGINNING


def await_ends(store: Store, after: str, timeout_s: float) -> tuple[str, list[str]]:
    """Sleeps until there are events. Returns the id of the last, and the jobs that they ended."""
    with store.errors():
        streams: Any = store.redis.xread({keys.EVENTS: after}, 500, round(timeout_s * 1000))
    entries: StreamEntries = streams[0][1] if streams else []
    ended = [fields[b"id"].decode() for _, fields in entries if fields[b"kind"] == b"ended"]
    return entries[-1][0].decode() if entries else after, ended


def _to_event(event_id: str, fields: dict[str, str]) -> Event:
    at = from_ms(float(fields["at"]))
    if fields["kind"] == "ended":
        return Ended(event_id, at, to_receipt(fields), "is_tallied" in fields)
    if fields["kind"] == "tally":
        return Tally.parse(event_id, at, fields)
    if fields["kind"] == "held":
        return Held(event_id, at, explain(json.loads(fields["hold"]), int(fields["at"])))
    if fields["kind"] == "replied":
        attempts = int(fields.get("lt_attempts", 0))
        return Replied(event_id, at, fields["id"], attempts, origin_of(fields))
    title = fields.get("description", "")
    return Started(event_id, at, fields["id"], title, origin_of(fields), "is_tallied" in fields)
