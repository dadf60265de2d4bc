"""Erasing the text that deleted jobs have left in keys that they shared with others.

A job stays in `keys.UNERASED` until all of this is done, so the next deletion finishes what one
that was cut off has left. Every step is safe to take twice.
"""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Any, cast

from lowtide.jobs.query.events import stream_entries
from lowtide.store import Script, Store, keys, present

_ERASE = Script("jobs/erase")
_PAGE = 500


def read_unerased(store: Store) -> dict[str, list[str]]:
    """The jobs' ids, each with the names of its batches."""
    with store.errors():
        found = store.redis.hscan_iter(keys.UNERASED, count=_PAGE)
        return {job_id.decode(): names.decode().split() for job_id, names in found}


def was_cut_off(store: Store, *, job_id: str | None = None, batch: str | None = None) -> bool:
    """Whether a deletion of that job, or in that batch, has yet to erase some copies."""
    return any(id_ == job_id or batch in names for id_, names in read_unerased(store).items())


def erase_events(store: Store, job_ids: Collection[str]) -> set[str]:
    """Returns the ids of the events that it has removed."""
    found = {
        event_id
        for event_id, event in stream_entries(store, keys.EVENTS)
        # A hold is known by the job that was turned away, and may quote its error.
        if event["kind"] != "tally" and event["id"].removeprefix("job ") in job_ids
    }
    for ids in pages(found):
        _step_through(store, "delete_events", ids=ids)
    _step_through(store, "rewrite_events")
    return found


def erase_reasons(store: Store, job_ids: Collection[str]) -> None:
    """The audit log goes on saying who did what to these jobs, and when."""
    ids = [
        entry_id
        for entry_id, entry in stream_entries(store, keys.AUDIT)
        if entry["reason"]
        if entry["scope"].removeprefix("job:") in job_ids
        or entry["by"].removeprefix("job ") in job_ids
    ]
    if ids:
        _step_through(store, "rewrite_audit", ids=ids)


def erase_hold_reasons(store: Store) -> None:
    _step_through(store, "holds")


def erase_rows(store: Store, batches: Iterable[str]) -> None:
    for name in batches:
        _step_through(store, "rows", name=name)
        _step_through(store, "batch", name=name)


def erase_unsent_calls(store: Store) -> None:
    with store.errors():
        names = cast(list[bytes], store.redis.zrange(keys.PROVIDER_BATCHES, 0, -1))
    for name in names:
        _step_through(store, "unsent_calls", name=name.decode())


def note_erased(store: Store, job_ids: Iterable[str]) -> None:
    with store.errors():
        for ids in pages(job_ids):
            store.redis.hdel(keys.UNERASED, *ids)


def pages(ids: Iterable[str]) -> Iterator[list[str]]:
    rest = iter(ids)
    while page := list(islice(rest, _PAGE)):
        yield page


def _step_through(store: Store, action: str, **request: Any) -> None:
    cursor = None
    while cursor := store.run(_ERASE, present(request | {"action": action, "cursor": cursor})):
        pass
