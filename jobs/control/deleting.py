"""Deleting ended jobs. A job goes together with its children and replies, or not at all."""

import secrets
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from lowtide.jobs.query.batches import GONE
from lowtide.jobs.query.events import stream_entries
from lowtide.jobs.query.records import Fields, fetch_many
from lowtide.jobs.query.selection import Selection
from lowtide.jobs.submit.family import do_chores
from lowtide.store import Script, Store, keys, present

UNENDED = ("waiting", "running", "tracking")

_DELETE = Script("jobs/delete")
_SENT_TOGETHER = 50


class Member(NamedTuple):
    fields: Fields
    is_in_use: bool
    head: str | None
    hangers: Sequence[str]  # its children and its reply


def read_members(store: Store, job_ids: Sequence[str]) -> dict[str, Member]:
    """Those of the jobs that exist, and all that hang on them."""
    members: dict[str, Member] = {}
    while job_ids:
        asked = ({"id": job_id, "is_asking": True} for job_id in job_ids)
        found = [
            Member(it["job"], bool(it.get("is_in_use")), it.get("head"), list(it["hangers"]))
            for it in _send(store, asked)
            if it
        ]
        members |= {member.fields["id"]: member for member in found}
        job_ids = [id_ for member in found for id_ in member.hangers if id_ not in members]
    return members


def with_hangers(member: Member, members: dict[str, Member]) -> Iterator[Member]:
    """In the order in which they can go: each before its head."""
    for job_id in member.hangers:
        if job_id in members:
            yield from with_hangers(members[job_id], members)
    yield member


def find_dropped(store: Store, wanted: Selection, job_id: str | None = None) -> list[Fields]:
    """The jobs that are no longer kept, but whose receipts are still among the events."""
    found = {
        event["id"]: {"id": event["id"], "state": GONE, "batch": event.get("batch")}
        for _, event in stream_entries(store, keys.EVENTS)
        if event["kind"] == "ended" and job_id in (None, event["id"])
        if wanted.matches_receipt(event)
    }
    kept = {job.id for job in fetch_many(store, list(found))}
    return [job for id_, job in found.items() if id_ not in kept]


def delete_each(store: Store, jobs: Sequence[Fields], by: str, summary: str) -> Iterator[bool]:
    """Yields whether each was deleted. One that has changed or is needed by now stays."""
    audited = {"summary": summary, "by": by, "token": secrets.token_hex(8)}
    requests = (
        {"id": job["id"], "if_version": job.get("version"), "batch": job.get("batch")}
        | ({} if number else audited)
        for number, job in enumerate(jobs)
    )
    while some := list(islice(requests, _SENT_TOGETHER)):
        replies = list(_send(store, iter(some)))
        # A head that came after a child that had to wait was refused, so all of them go again.
        while any(reply.get("has_chores") for reply in replies):
            do_chores(store)
            replies = list(_send(store, iter(some)))
        yield from (bool(reply.get("is_deleted")) for reply in replies)


def _send(store: Store, requests: Iterator[dict[str, Any]]) -> Iterator[Any]:
    while some := list(islice(requests, _SENT_TOGETHER)):
        for reply in store.run_together([(_DELETE, present(one)) for one in some]):
            if isinstance(reply, Exception):
                raise reply
            yield reply or {}
