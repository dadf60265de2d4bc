"""Reading jobs: their state, receipts, results and logs."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple, cast

from lowtide.base.errors import LowtideError, UsageError, did_you_mean, quoted
from lowtide.base.loose_json import parse_object
from lowtide.base.names import DEFAULT
from lowtide.base.units import from_micros, from_ms
from lowtide.jobs.model.receipt import Receipt
from lowtide.jobs.model.request import only_options
from lowtide.jobs.model.result import why_unstored
from lowtide.jobs.query.history import HistoryEntry
from lowtide.jobs.query.log import unfold
from lowtide.store import Script, Store, keys

ENDED = ("succeeded", "failed", "canceled", "expired", "unknown")
STATES = ("waiting", "running", "tracking", *ENDED)
NEEDS_PERSON = "needs_person"
LANE = "origin"  # RQ's name for the field that says which queue a job is in

READ_JOBS = Script("jobs/read_jobs")
_READ_LOG = Script("jobs/read_log")
_PAGE = 100
_EARLIER = ("dependency_ids", "lt_builds_on", "lt_parent", "lt_replies_to")
_ID = re.compile(r'[^][", ]+')

Fields = Mapping[str, Any]


def why_not_found(given_id: str) -> str:
    if re.fullmatch("[0-9a-f]{4,15}", str(given_id)):  # The ids that lowtide makes have 16 digits.
        return "if that is the start of an id, give all of it"
    return "an ended one is kept for a while only"


class NoSuchJob(LowtideError):
    def __init__(self, job_id: str) -> None:
        super().__init__(
            f"There is no job {job_id!r:.80}; {why_not_found(job_id)}. "
            "`lowtide list` shows the jobs."
        )


class Lane(NamedTuple):
    provider: str
    account: str = DEFAULT
    tenant: str = DEFAULT
    priority: int = 0
    allow_peak: bool = False
    is_stock: bool = True

    @classmethod
    @lru_cache(maxsize=1024)
    def parse(cls, name: str) -> "Lane":
        match name.split("."):
            case [provider, account, tenant, priority, *peak] if priority.lstrip("-").isdecimal():
                return cls(provider, account, tenant, int(priority), bool(peak), False)
        return cls(name)


@dataclass(frozen=True, slots=True)
class JobRecord:
    id: str
    state: str
    title: str
    handler: str | None
    provider: str
    account: str
    tenant: str
    priority: int
    allow_peak: bool
    options: Fields  # for `option_in_force`
    attempts: int
    created_at: datetime
    started_at: datetime | None
    due_at: datetime | None
    deadline: datetime | None
    worker: str | None
    last_error: str  # also of an attempt after which the job waits again
    is_stopping: bool
    remote: Any  # the provider's handle for a remote job
    receipt: Receipt | None
    is_stock: bool = False
    batch: str | None = None
    parent: str | None = None
    builds_on: tuple[str, ...] = ()
    children: int = 0  # how many it has spawned
    is_awaited: bool = False  # other jobs were added to run after it
    progress: dict[str, Any] | None = None  # done, total and note, as it last said
    cost: Decimal | None = None  # so far, of all attempts, as are those below
    cost_basis: str | None = None
    estimated: Decimal = Decimal(0)  # the part of the cost that nothing measured
    saved: Decimal = Decimal(0)  # by waiting for the cheap hours
    tokens: int | None = None
    calls: int = 0
    replayed: int = 0  # calls that its journal answered, for nothing
    replay_saved: Decimal = Decimal(0)
    workspace: str | None = None
    branch: str | None = None
    review: str | None = None  # of its branch: "open", "kept" or "dropped"
    heard_at: datetime | None = None  # of a running process: its latest sign of life
    version: str = ""  # changes whenever it is launched, ends or is acted on
    history: tuple[HistoryEntry, ...] = ()
    is_parked: bool = False  # it waits in the middle of its work, for `last_error`
    has_started: bool = False  # it has work in hand, even while it waits
    has_session: bool = False
    question: str | None = None  # that its agent ended with
    reply: str | None = None  # the job in which it goes on
    replies_to: str | None = None
    key: str | None = None  # as it was submitted with
    metadata: dict[str, Any] = field(default_factory=dict)
    unstored: str | None = None  # if read with its result: why Redis does not have that

    @property
    def needs_person(self) -> bool:
        return bool(self.receipt and self.receipt.needs_person)

    @property
    def asks(self) -> bool:
        """Whether its agent's question still waits for an answer."""
        return bool(self.question) and self.needs_person


def check_state(state: str | None, *also: str) -> None:
    if state not in (None, *STATES, *also):
        hint = did_you_mean(state, [*STATES, *also])
        raise UsageError(f"There is no state {quoted(state)}. {hint}")


def fetch(store: Store, job_id: str) -> JobRecord:
    return to_record(_read_one(store, job_id))


def is_remembered(store: Store, job_id: str) -> bool:
    """While Redis cannot say, it may be."""
    try:
        return bool(fetch_many(store, [job_id]))
    except LowtideError:
        return True


def fetch_many(store: Store, job_ids: Sequence[str]) -> list[JobRecord]:
    """Those of the jobs that exist."""
    pages = (list(job_ids[at : at + _PAGE]) for at in range(0, len(job_ids), _PAGE))
    return [to_record(job) for ids in pages for job in store.run(READ_JOBS, {"ids": ids})["jobs"]]


def fetch_with_result(store: Store, job_id: str) -> tuple[JobRecord, Any]:
    """The job and its return value."""
    fields = _read_one(store, job_id, with_result=True)
    job, result = to_record(fields), _decode(fields.get("return_value", ""))
    return (replace(job, unstored=why), None) if (why := why_unstored(result)) else (job, result)


def load_result(stored: str) -> Any:
    """None if it is kept in a file, which the job's error then names."""
    return None if why_unstored(result := _decode(stored)) else result


def _decode(stored: str) -> Any:
    """A pickled value is never opened, and reads as None."""
    try:
        return json.loads(base64.b64decode(stored))
    except ValueError:
        return None


def list_parked(store: Store) -> list[JobRecord]:
    """Oldest first."""
    with store.errors():
        ids = cast(list[bytes], store.redis.zrange(keys.TIED, 0, -1))
    jobs = fetch_many(store, [job_id.decode() for job_id in ids])
    return sorted((job for job in jobs if job.is_parked), key=lambda job: job.created_at)


def read_log(store: Store, job_id: str, offset: int = 0) -> bytes:
    answer, log, *result = store.run(_READ_LOG, {"id": job_id, "offset": offset})
    if not result:
        return cast(bytes, log)
    at = answer["folded_at"]
    return cast(bytes, log[:at] + unfold(log[at:], base64.b64decode(result[0])))[offset:]


def to_record(fields: Fields) -> JobRecord:
    lane = Lane.parse(fields[LANE])
    try:
        created_at = datetime.fromisoformat(fields["created_at"])
    except (KeyError, ValueError):
        created_at = from_ms(0)
    has_ended, details = fields["state"] in ENDED, _details(fields)
    return JobRecord(
        id=fields["id"],
        state=fields["state"],
        title=fields.get("description", ""),
        handler=fields.get("lt_handler"),
        provider=lane.provider,
        account=lane.account,
        tenant=lane.tenant,
        priority=lane.priority,
        allow_peak=lane.allow_peak,
        options=only_options(fields),
        attempts=int(fields.get("lt_attempts", 0)),
        created_at=created_at,
        started_at=_moment(fields, "lt_started"),
        due_at=_moment(fields, "lt_due"),
        deadline=_moment(fields, "lt_deadline"),
        worker=fields.get("worker_name") or None,
        last_error=fields.get("lt_error", ""),
        is_stopping="lt_stop" in fields and not has_ended,
        remote=_object(fields, "lt_remote").get("handle"),
        receipt=to_receipt({"lt_ended": created_at.timestamp() * 1e3, **fields})
        if has_ended
        else None,
        is_stock=lane.is_stock,
        batch=fields.get("batch"),
        parent=fields.get("lt_parent"),
        builds_on=_builds_on(fields),
        children=int(fields.get("lt_children", 0)),
        is_awaited="lt_has_waiters" in fields,
        progress=_object(fields, "lt_progress") or None,
        workspace=details.get("workspace"),
        branch=details.get("branch"),
        review=fields.get("lt_review"),
        heard_at=_moment(fields, "lt_heard") if fields["state"] == "running" else None,
        estimated=money(fields, "lt_estimated") or Decimal(0),
        saved=money(fields, "lt_saved") or Decimal(0),
        **_used(fields),
        is_parked="lt_parked" in fields,
        has_started=not fields.keys().isdisjoint(["lt_then", "lt_parked"])
        or {"lt_resumes", "lt_parks"} <= fields.keys(),
        has_session="lt_session" in fields,
        question=_object(fields, "lt_details").get("question"),
        reply=fields.get("lt_reply"),
        replies_to=fields.get("lt_replies_to"),
        version=fields.get("version", ""),
        history=tuple(map(HistoryEntry.parse, fields.get("history") or ())),
        key=fields.get("lt_given_key"),
        metadata=_object(fields, "lt_metadata"),
    )


def to_receipt(fields: Fields) -> Receipt:
    """From a job's record or from its event, which have the same fields."""
    lane = Lane.parse(fields[LANE])
    ended_at, started_at = from_ms(float(fields["lt_ended"])), _moment(fields, "lt_started")
    return Receipt(
        job_id=fields["id"],
        state=fields.get("state") or fields["lt_state"],
        title=fields.get("description", ""),
        summary=fields.get("lt_summary", ""),
        error=fields.get("lt_error", ""),
        provider=lane.provider,
        tenant=lane.tenant,
        handler=fields.get("lt_handler"),
        attempts=int(fields.get("lt_attempts", 0)),
        ended_at=ended_at,
        duration=max(ended_at - started_at, timedelta()) if started_at else None,
        needs_person="lt_needs_person" in fields,
        corrects=fields.get("lt_corrects"),
        origin=origin_of(fields),
        details=_details(fields),
        **_used(fields),
        resolved_at=_moment(fields, "lt_resolved"),
        resolved_by=fields.get("lt_resolved_by"),
        times_parked=int(float(fields.get("lt_parks", 0))),
        key=fields.get("lt_given_key"),
        batch=fields.get("batch"),
        metadata=_object(fields, "lt_metadata"),
        traceparent=fields.get("lt_traceparent"),
    )


def _details(fields: Fields) -> dict[str, Any]:
    """With the workspace and branch noted during its run, which a lost job never reported."""
    return _object(fields, "lt_place") | _object(fields, "lt_details")


def _used(fields: Fields) -> dict[str, Any]:
    return {
        "cost": money(fields, "lt_spent"),
        "cost_basis": basis_of(fields),
        "tokens": int(float(fields["lt_used_tokens"])) if "lt_used_tokens" in fields else None,
        "calls": int(float(fields.get("lt_calls", 0))),
        "replayed": int(float(fields.get("lt_replayed", 0))),
        "replay_saved": money(fields, "lt_replay_saved") or Decimal(0),
    }


def basis_of(fields: Fields) -> str | None:
    estimated, measured = money(fields, "lt_estimated"), fields.get("lt_basis")
    return "estimate" if estimated or (estimated is not None and not measured) else measured


def _builds_on(fields: Fields) -> tuple[str, ...]:
    """The jobs whose work it starts from, as far as they are in its repository."""
    if fields.keys().isdisjoint(_EARLIER):
        return ()
    # Ids in JSON, or one alone. A stock producer may have written anything here.
    return tuple(job_id for name in _EARLIER for job_id in _ID.findall(fields.get(name, "")))


def origin_of(fields: Fields) -> dict[str, Any] | None:
    return _object(fields, "lt_origin") or None


def money(fields: Fields, name: str) -> Decimal | None:
    return from_micros(int(float(fields[name]))) if name in fields else None


def _read_one(store: Store, job_id: str, *, with_result: bool = False) -> Fields:
    for fields in store.run(READ_JOBS, {"ids": [job_id], "with_result": with_result})["jobs"]:
        return cast(Fields, fields)
    raise NoSuchJob(job_id)


def _moment(fields: Fields, name: str) -> datetime | None:
    return from_ms(float(fields[name])) if name in fields else None


def _object(fields: Fields, name: str) -> dict[str, Any]:
    """Empty if it is absent or damaged, so that the rest of the record can still be shown."""
    return (parse_object(fields[name]) or {}) if name in fields else {}
