"""What Redis knows of jobs' branches: which wait for a review, and what a person decided."""

import json
from collections.abc import Iterator
from typing import Literal, cast

from lowtide.jobs.control.control import WrongState
from lowtide.jobs.query.records import ENDED, JobRecord, fetch_many
from lowtide.jobs.submit.reply import last_reply
from lowtide.store import Script, Store, keys, present

Decision = Literal["kept", "dropped"]

_REVIEW_BRANCH = Script("jobs/review_branch")


def check_at_rest(store: Store, job: JobRecord) -> None:
    """Refuse while this job, or one that goes on from it, may still add to the branch."""
    ids = store.run(_REVIEW_BRANCH, {"id": job.id})["jobs"]
    for other in [job, last_reply(store, job), *fetch_many(store, ids)]:
        if other.state not in ENDED:
            who = f"Job {other.id}" + ", a reply on this branch," * bool(other.replies_to)
            raise WrongState(
                f"{who} is still {'parked' if other.is_parked else other.state}. "
                f"Let it end, or run `lowtide cancel {other.id}`."
            )


def all_open(store: Store) -> list[JobRecord]:
    """For each branch that waits for a review, the latest job that worked on it, oldest first."""
    with store.errors():
        stored = cast(list[bytes], store.redis.hvals(keys.BRANCHES))
    jobs = fetch_many(store, [json.loads(branch)["jobs"][-1] for branch in stored])
    return sorted(jobs, key=lambda job: job.created_at)


def unreviewed(store: Store) -> Iterator[JobRecord]:
    """Those that can be reviewed now."""
    for job in all_open(store):
        if job.state in ENDED and last_reply(store, job).state in ENDED:
            yield job


def close(store: Store, job: JobRecord, decision: Decision, commit: str | None, *, by: str) -> None:
    """The audit log names the `commit`, from which dropped work can be brought back."""
    request = {"id": job.id, "decision": decision, "commit": commit, "by": by}
    store.run(_REVIEW_BRANCH, present(request))
