"""The JSON that scripts get, from `--json` and from the API alike."""

from dataclasses import dataclass, fields, is_dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from lowtide.admission.reasons import Reason
from lowtide.admission.scope import Scope
from lowtide.dispatcher.health import DispatcherHealth
from lowtide.jobs.model.enqueued import Enqueued
from lowtide.jobs.query import why
from lowtide.jobs.query.history import HistoryEntry
from lowtide.jobs.query.records import JobRecord
from lowtide.jobs.query.status import Status
from lowtide.store import present


def plain(value: Any) -> Any:
    """Times become ISO 8601 with this host's offset, durations seconds, and money numbers."""
    match value:
        case datetime():
            precision = "milliseconds" if value.microsecond else "seconds"
            return value.astimezone().isoformat(timespec=precision)
        case timedelta():
            return value.total_seconds()
        case Decimal():
            return float(value)
        case Scope():
            return str(value)
        case dict():
            return {key: plain(item) for key, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
        case _ if is_dataclass(value):
            return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    return value


def added_view(job: Enqueued) -> dict[str, Any]:
    """It has `batch` only where there is one."""
    return present(plain(job))


@dataclass(frozen=True)
class Job:
    """For a tenant, `details` and all that names a host or a person are empty."""

    id: str
    state: str
    title: str
    handler: str | None
    provider: str
    account: str
    tenant: str
    priority: int
    attempts: int
    summary: str | None
    error: str | None
    needs_person: bool
    cost: Decimal | None
    cost_basis: str | None
    tokens: int | None
    calls: int | None
    replayed: int
    replay_saved: Decimal
    created_at: datetime
    due_at: datetime | None
    deadline: datetime | None
    started_at: datetime | None
    ended_at: datetime | None
    worker: str | None
    remote_id: Any
    workspace: str | None
    branch: str | None
    review: str | None
    heard_at: datetime | None
    details: dict[str, Any]
    key: str | None
    batch: str | None
    metadata: dict[str, Any]
    parent: str | None
    children: int
    progress: dict[str, Any] | None
    is_parked: bool
    question: str | None
    reply: str | None
    replies_to: str | None
    version: str
    history: list[HistoryEntry]


@dataclass(frozen=True)
class Why:
    id: str
    state: str
    earliest_start: datetime | None
    reasons: list[Reason]


def job_view(job: JobRecord) -> dict[str, Any]:
    """A field of `Job` is the record's of that name, or else the receipt's."""
    receipt = job.receipt
    view = {f.name: getattr(job, f.name, getattr(receipt, f.name, None)) for f in fields(Job)}
    view["summary"] = receipt and (receipt.summary or receipt.error)
    view |= {"error": job.last_error or None, "remote_id": job.remote}
    view |= {"details": view["details"] or {}}
    return {name: plain(value) for name, value in view.items()}


def why_view(answer: why.Why) -> Any:
    return plain(Why(answer.job.id, answer.job.state, answer.earliest_start, answer.reasons))


def status_view(status: Status, health: DispatcherHealth) -> dict[str, Any]:
    view: dict[str, Any] = plain(status) | plain(health)
    for provider in view["providers"]:
        del provider["wait_time"], provider["run_time"], provider["used"]  # for the metrics
    return view
