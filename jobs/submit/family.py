"""Jobs and their relatives: those that they wait for, their children, and a family's board."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lowtide.base.errors import LowtideError, UsageError
from lowtide.jobs.model.request import JobRequest, ids_of
from lowtide.jobs.query.records import JobRecord, NoSuchJob, fetch_many, to_record
from lowtide.store import Script, Store

_DO_CHORES = Script("jobs/do_chores")
_READ_FAMILY = Script("jobs/read_family")
_MOST_SHOWN, _MOST_CHILDREN_SHOWN = 100, 50
_MOST_ROUNDS = 2000


@dataclass(frozen=True)
class Family:
    members: list[tuple[int, JobRecord]]  # with their depth, parents before their children
    board: dict[str, Any]


def check_awaited(store: Store, requests: Sequence[JobRequest]) -> bool:
    """Whether any of the jobs waits for others. Refuses an id that it could wait for in vain."""
    lists = {id(after): after for r in requests if (after := r.options.get("after"))}
    ids = list(dict.fromkeys(job_id for after in lists.values() for job_id in ids_of(after)))
    found = {job.id: job for job in fetch_many(store, ids)}
    for job_id in ids:
        if job_id not in found:
            raise UsageError(f"after: {NoSuchJob(job_id)}")
        if found[job_id].is_stock:
            raise UsageError(f"after: job {job_id} is a stock RQ job. Use RQ's depends_on for it.")
    return bool(ids)


def do_chores(store: Store) -> None:
    """So that the caller's next look shows the effect. The workers do whatever is left."""
    with suppress(LowtideError):
        for _ in range(_MOST_ROUNDS):
            if not store.run(_DO_CHORES):
                return


def read_family(store: Store, job_id: str) -> Family:
    request = {"id": job_id, "most": _MOST_SHOWN, "most_children": _MOST_CHILDREN_SHOWN}
    if not (reply := store.run(_READ_FAMILY, request)):
        raise NoSuchJob(job_id)
    members = [(fields["depth"], to_record(fields)) for fields in reply["members"]]
    return Family(
        members, {name: json.loads(text) for name, text in sorted(reply["board"].items())}
    )
