"""What a person, or the dispatcher, does to one job, or to each of many."""

import json
import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from typing import Any, Literal

from lowtide.base.errors import LowtideError, UsageError, as_text, did_you_mean, quoted
from lowtide.base.names import current_user
from lowtide.base.text import one_line
from lowtide.base.units import format_money, parse_money, to_micros
from lowtide.jobs.model import payload
from lowtide.jobs.model.request import JobRequest, check_whole
from lowtide.jobs.model.title import title_of
from lowtide.jobs.policy.applied import read_applied
from lowtide.jobs.query.records import JobRecord, NoSuchJob, fetch, to_record
from lowtide.jobs.submit.family import do_chores
from lowtide.store import RAW, Script, Store, present

_CONTROL = Script("jobs/control")
_SENT_TOGETHER = 50


class WrongState(LowtideError):
    """The job is not in a state that allows this."""


class Stale(WrongState):
    def __init__(self, job: JobRecord) -> None:
        super().__init__(
            f"Job {job.id} has changed since you saw it: its state is {job.state}. Nothing was "
            f"done. Look again with `lowtide show {job.id}`."
        )


@dataclass(frozen=True)
class Seen:
    """The job as the caller saw it when deciding. If it has changed since, nothing is done."""

    if_state: str | None = None
    if_version: str | None = None


UNSEEN = Seen()


@dataclass(frozen=True)
class Edit:
    """What to change about a waiting job. None leaves a thing as it is."""

    priority: int | None = None
    to: str | None = None  # a handler
    max_cost: str | float | Decimal | None = None
    allow_peak: bool | None = None

    def check(self, store: Store) -> dict[str, Any]:
        """As the script takes it."""
        if not (request := present(vars(self))):
            raise UsageError("Say what to change: the priority, handler, max_cost or allow_peak.")
        shown = dict(request)
        if self.priority is not None:
            check_whole("priority", self.priority)
        if self.allow_peak is not None:
            request["allow_peak"] = shown["allow_peak"] = bool(self.allow_peak)
        if self.max_cost is not None:
            amount = parse_money(self.max_cost)
            request["max_cost"], shown["max_cost"] = to_micros(amount), format_money(amount)
        if self.to is not None:
            handlers = read_applied(store).handlers
            if not isinstance(self.to, str) or self.to not in handlers:
                hint = did_you_mean(self.to, handlers)
                raise UsageError(f"The applied policy has no handler {quoted(self.to)}. {hint}")
            request["timeout_s"] = math.ceil(handlers[self.to].timeout.total_seconds())
        return request | {"note": ", ".join(f"{name} {value}" for name, value in shown.items())}


def cancel(store: Store, job_id: str, *, by: str | None = None, seen: Seen = UNSEEN) -> JobRecord:
    """A waiting job ends at once. One that is under way ends when its worker has stopped it."""
    job, is_done = _act(
        store, job_id, "cancel", by, seen, reason=f"canceled by {by or current_user()}"
    )
    if is_done:
        return job
    hint = f" Decide about it with `lowtide resolve {job.id}`." if job.state == "unknown" else ""
    raise WrongState(f"Job {job.id} has already ended as {job.state}.{hint}")


def is_function(store: Store, job: JobRecord) -> bool:
    if job.handler:
        handler = read_applied(store).handlers.get(job.handler)
        return not handler or handler.is_function
    call = payload.read_call(store, job.id)
    return not call or call.function != payload.COMMAND


def withdraw(store: Store, job_id: str, reason: str) -> bool:
    """Cancel the job only if it is still waiting."""
    return _act(store, job_id, "withdraw", reason=one_line(reason))[1]


def reword(store: Store, job_id: str, text: str, title: str) -> bool:
    """Give a handler's job a new text, only if it is still waiting."""
    title = title_of(JobRequest(args=[text], title=title))
    data = payload.encode(payload.HANDLER, [text], {})
    return _act(store, job_id, "reword", title=title, **{RAW: [data]})[1]


def edit(
    store: Store, job_id: str, changes: Edit, *, by: str | None = None, seen: Seen = UNSEEN
) -> JobRecord:
    """Change a waiting job. It keeps its place in line."""
    job, is_done = _act(store, job_id, "edit", by, seen, **changes.check(store))
    if is_done:
        return job
    if job.state != "waiting":
        raise WrongState(f"Only a waiting job can be edited, and job {job.id} is {job.state}.")
    if job.is_stock:
        raise WrongState(f"Job {job.id} is a stock RQ job, which has none of these options.")
    raise WrongState(
        f"Job {job.id} cannot go to another handler: it has none, or has done part of its work. "
        "Only a parked agent's task can go on, with another agent."
    )


def retry(
    store: Store, job_id: str, *, fresh: bool = False, by: str | None = None, seen: Seen = UNSEEN
) -> JobRecord:
    """Run a job again that ended without success. It passes admission like a new one.

    If `fresh`, it forgets its journal first.
    """
    job, is_done = _act(store, job_id, "retry", by, seen, is_fresh=bool(fresh))
    if is_done and job.receipt and job.state == "canceled":
        raise WrongState(
            f"Job {job.id} is canceled again: {job.receipt.error}. Retry that one first."
        )
    if is_done:
        return job
    if job.reply:
        raise WrongState(f"Job {job.id} was answered, and goes on as job {job.reply}. Retry that.")
    if job.state == "succeeded":
        raise WrongState(f"Job {job.id} succeeded. To pay for it again, add it as a new job.")
    if job.receipt:
        raise WrongState(f"The record of job {job.id} was lost, so add it as a new job.")
    raise WrongState(f"Job {job.id} is still {job.state}, so there is nothing to retry yet.")


def resolve(
    store: Store,
    job_id: str,
    state: Literal["succeeded", "failed"],
    *,
    by: str | None = None,
    seen: Seen = UNSEEN,
) -> JobRecord:
    """Say how a job ended that needs a person. Its times, its words and its charge stay."""
    reason = f"resolved as {state} by {by or current_user()}"
    job, is_done = _act(store, job_id, "resolve", by, seen, state=state, reason=reason)
    if not is_done:
        raise WrongState(f"Job {job.id} needs no decision: its state is {job.state}.")
    return job


def attach(
    store: Store, job_id: str, handle: Any, *, by: str | None = None, seen: Seen = UNSEEN
) -> JobRecord:
    """Go on polling an unknown remote job, under the id that its provider gave it."""
    job, is_done = _act(store, job_id, "attach", by, seen, remote=json.dumps({"handle": handle}))
    if not is_done:
        raise WrongState(f"Job {job.id} is no unknown job of a remote handler.")
    return job


def correct(
    store: Store,
    job_id: str,
    *,
    cost: Decimal | None = None,
    tokens: int | None = None,
    reason: str = "",
    by: str | None = None,
    seen: Seen = UNSEEN,
) -> JobRecord:
    """Say what all of a job's executions really used. Budgets and usage rows follow."""
    job, policy = fetch(store, job_id), read_applied(store).policy
    charged_at = job.receipt.ended_at if job.receipt else job.started_at or job.created_at
    truth = {
        "cost": None if cost is None else to_micros(cost),
        "tokens": tokens,
        "reason": one_line(as_text(reason, "reason")) or None,
        "day": charged_at.astimezone(policy.zone if policy else None).date().isoformat(),
    }
    job, is_done = _act(store, job_id, "correct", by, seen, **present(truth))
    if is_done:
        return job
    if job.state in ("running", "tracking"):
        raise WrongState(f"Job {job.id} is still {job.state}. Correct it once it has ended.")
    raise WrongState(f"Job {job.id} has never run, so it was charged nothing.")


def act_on_many(
    store: Store, jobs: Iterator[dict[str, Any]], request: dict[str, Any], summary: str
) -> Iterator[tuple[int, int]]:
    """A script for each job, so that others are served in between. Yields jobs tried and changed.

    The audit log gets one entry, or a million would push all else out of it.
    """
    request = request | {"token": secrets.token_hex(8), "is_one_of_many": True}
    if "note" in request:
        summary += f": {request['note']}"
    first = {"summary": summary}
    while some := [request | job for job in islice(jobs, _SENT_TOGETHER)]:
        some[0] |= first
        first = {}
        replies = [reply or {} for reply in store.run_together([(_CONTROL, one) for one in some])]
        for error in replies:
            if isinstance(error, Exception):
                raise error
        if any(reply.get("has_chores") for reply in replies):
            do_chores(store)
        yield len(some), sum(reply.get("is_done", False) for reply in replies)


def _act(
    store: Store,
    job_id: str,
    action: str,
    by: str | None = None,
    seen: Seen = UNSEEN,
    /,
    **request: Any,
) -> tuple[JobRecord, bool]:
    request |= {name: as_text(value, name) for name, value in present(vars(seen)).items()}
    request["by"] = by or current_user()
    request |= {"id": job_id, "action": action, "token": secrets.token_hex(8)}
    if not (reply := store.run(_CONTROL, request)):
        raise NoSuchJob(job_id)
    if reply.get("has_chores"):
        do_chores(store)
    job = to_record(reply["job"])
    if reply.get("is_stale"):
        raise Stale(job)
    return job, reply["is_done"]
