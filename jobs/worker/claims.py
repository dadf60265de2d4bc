"""Asking Redis for work."""

import secrets
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from lowtide.base.text import digest
from lowtide.jobs.model.request import OPTIONS, only_options
from lowtide.jobs.model.tracing import HEADERS, RunSpan, Trace
from lowtide.jobs.policy.fleet import FleetPolicy, parse_document
from lowtide.jobs.query.log import Log
from lowtide.jobs.query.records import LANE, Fields, Lane, money
from lowtide.jobs.running.job import Cancellation, Execution
from lowtide.store import Call, Script

LAUNCH_WITHIN_S = 1.0
TOO_LATE = "its worker could not launch it within a second of asking, and gave it back"

_CLAIM = Script("jobs/claim")
_HEADER_FIELDS = [(name, str(OPTIONS[name].stored)) for name in HEADERS]
# Redis serves nobody else during a script.
_MOST_A_CLAIM = 16
# A job's log goes on through its attempts, and starts afresh when it has grown this long.
_LONGEST_LOG_BYTES = 2 * 1024 * 1024


class ClaimedJob(NamedTuple):
    id: str
    lane: Lane
    title: str
    handler: str | None
    options: Fields  # for `option_in_force`
    attempt: int
    failures: int
    in_peak: bool  # when it was launched
    is_tracked: bool
    is_stopping: bool
    remote: str  # what the last step of a remote job left for the next
    stage: int = 0  # how often it has waited for its children
    next_step: str | None = None  # what it then said to do
    session: str | None = None  # that it goes on in
    has_new_children: bool = False  # that it has not waited for yet
    is_child: bool = False
    row: str | None = None  # as JSON, the columns that its function may ask for

    @classmethod
    def parse(cls, fields: Fields) -> "ClaimedJob":
        """A job whose record was lost has only its id."""
        return cls(
            id=fields["id"],
            lane=Lane.parse(fields.get(LANE, "")),
            title=fields.get("description", ""),
            handler=fields.get("lt_handler"),
            options=only_options(fields),
            attempt=int(fields.get("lt_attempts", 1)),
            failures=int(fields.get("lt_failures", 0)),
            in_peak="lt_peak_price" in fields,
            is_tracked=fields.get("state") == "tracking",
            is_stopping="lt_stop" in fields,
            remote=fields.get("lt_remote", "{}"),
            stage=int(fields.get("lt_stage", 0)),
            row=fields.get("lt_row"),
            next_step=fields.get("lt_then"),
            session=fields.get("lt_session") if "lt_resumes" in fields else None,
            has_new_children=int(fields.get("lt_children", 0)) > int(fields.get("lt_stage_to", 0)),
            is_child="lt_parent" in fields,
        )


@dataclass(slots=True)
class Claim:
    """One execution that this worker holds: a launch, or one poll of a remote job."""

    execution_id: str
    job: ClaimedJob
    payload: bytes | list[bytes]  # of a stock RQ job, the whole of its hash
    policy: FleetPolicy
    asked_at: float  # by the monotonic clock
    log_offset: int
    allowance: Decimal | None = None  # what its earlier attempts have left of its max_cost
    cap: str = "its max_cost"  # or the budget of its batch, if that has less left
    launch_within_s: float = LAUNCH_WITHIN_S
    log: Log = field(default_factory=Log)
    cancellation: Cancellation = field(default_factory=Cancellation)
    execution: Execution | None = None  # once it is handed to its handler
    waited_s: float | None = None  # of a job that is part of a trace
    span: RunSpan | None = None

    @property
    def trace(self) -> Trace:
        """The context for whatever the execution does."""
        if self.span:
            return self.span.trace
        options = self.job.options
        return {name: got for name, field in _HEADER_FIELDS if (got := options.get(field))}

    @property
    def job_id(self) -> str:
        return self.job.id

    @property
    def is_stock(self) -> bool:
        return not isinstance(self.payload, bytes)

    @property
    def is_poll(self) -> bool:
        return self.job.is_tracked

    @property
    def is_stale(self) -> bool:
        """A pause may have come since it was admitted."""
        return time.monotonic() - self.asked_at > self.launch_within_s


@dataclass(frozen=True, slots=True)
class Answer:
    claims: list[Claim]
    wait_s: float | None  # until asking again may give more; None if only a wake-up can change that
    problem: str | None  # with the policy
    is_covered: bool = False  # another worker will ask after `wait_s`


class Claimer:
    """Numbers its requests, so that asking again after a lost reply returns the same claims."""

    def __init__(self, worker: str, *, fallback: FleetPolicy | None = None, host: str = "") -> None:
        """With a `fallback`, the worker goes on under it while there is no policy."""
        self._worker, self._host = worker, host
        self._fallback = fallback
        # From the time, so that a worker that comes back under the same name counts on.
        self._number = time.time_ns() // 1_000_000
        self._prefix = secrets.token_hex(4)
        self._revision: str | None = None
        self._first_asked_at: float | None = None
        self._asked_at = 0.0
        self.policy = fallback or FleetPolicy()

    @property
    def is_unanswered(self) -> bool:
        return self._first_asked_at is not None

    def call(
        self, slots: int, providers: Sequence[str] | None = None, skip: Collection[str] = ()
    ) -> Call:
        self._asked_at = time.monotonic()
        self._first_asked_at = self._first_asked_at or self._asked_at
        return _CLAIM, {
            "worker": self._worker,
            "host": self._host,
            "number": self._number,
            "execution": f"{self._prefix}{self._number:x}",
            "slots": min(slots, _MOST_A_CLAIM),
            "revision": self._revision,
            "providers": providers,
            "skip": dict.fromkeys(skip, True),
            "kind": _kind(tuple(providers or ()), tuple(skip), self._fallback is not None),
            "in_order": providers is not None,  # among stock jobs, as RQ orders its queues
            "fail_open": self._fallback is not None,
        }

    def read(self, reply: Any) -> Answer:
        answer, *payloads = reply if isinstance(reply, list) else [reply]
        is_repeat = answer.get("is_repeat")
        asked_at = (is_repeat and self._first_asked_at) or self._asked_at
        self._number, self._first_asked_at = self._number + 1, None

        if "revision" in answer:
            if not (policy := parse_document(answer.get("document"))):
                return Answer([], None, "unreadable")
            self.policy, self._revision = policy, answer["revision"]
            return Answer([], 0, None)

        claims = [
            Claim(
                execution_id=found["execution"],
                job=ClaimedJob.parse(found["job"]),
                payload=data,
                policy=self.policy,
                asked_at=asked_at,
                log_offset=found["log_size"] if found["log_size"] < _LONGEST_LOG_BYTES else 0,
                allowance=money(found, "allowance"),
                cap=_cap_in_words(found.get("cap", "")),
                waited_s=found.get("waited_s"),
            )
            for found, data in zip(answer["claims"], payloads, strict=True)
        ]
        if is_repeat or len(claims) == _MOST_A_CLAIM:
            return Answer(claims, 0, None)
        wait_s = answer["wait_us"] / 1e6 if "wait_us" in answer else None
        return Answer(claims, wait_s, answer.get("problem"), "is_covered" in answer)


@lru_cache(maxsize=16)
def _kind(providers: tuple[str, ...], skip: tuple[str, ...], fails_open: bool) -> str:
    """Is the same for workers that can run the same jobs."""
    return digest(sorted(providers), sorted(skip), fails_open)


def _cap_in_words(scope: str) -> str:
    kind, _, name = scope.partition(":")
    return f"the budget of batch {name}" if kind == "batch" else "its max_cost"
