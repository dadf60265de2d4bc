"""What a handler reports when an execution is over."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from lowtide.admission.usage import NOT_REPORTED, Usage
from lowtide.jobs.model.session import Session


@dataclass(frozen=True, slots=True)
class Hold:
    """The provider turned the job away, so the whole fleet should leave it alone for a while."""

    kind: Literal["rate_limited", "out_of_credit", "bad_credentials"]
    seconds: float | None = None  # None: the default for the kind
    scope: Literal["provider", "account"] | None = None  # None: the account, if the job names one


class RqFields(TypedDict, total=False):
    """What RQ's own code decided about a stock job, in the form that settle.lua takes."""

    return_value: str
    result_ttl_s: int | None
    retry_in_ms: int
    at_front: bool
    rq_fields: dict[str, Any]  # to write to its record
    rq_result: str
    rq_status: str
    rq_registry: str


# Freezing it would make each one take several times as long to make.
@dataclass(slots=True)
class Outcome:
    """How an execution ended. Some are shared, so it is changed only with `replace`.

    "put_back" promises that no work is lost: the job returns to its place and keeps its attempt.
    """

    state: Literal["succeeded", "failed", "canceled", "unknown", "put_back", "tracking"]
    result_json: str | None = None  # the return value, serialized
    output: str = ""  # the text that the receipt's summary is cut from
    error: str = ""  # one line for the receipt
    traceback: str = ""
    usage: Usage = NOT_REPORTED
    hold: Hold | None = None
    needs_person: bool = False  # never retried by itself
    details: dict[str, Any] = field(default_factory=dict)  # for the receipt: workspace, follow_ups
    retry_in_ms: int | None = None  # of a failure after which the job runs again
    remote: str | None = None  # of a job that is being tracked: what its next poll needs
    poll_in_ms: int | None = None
    remark: str | None = None  # of a canceled job: added to the reason that it was canceled for
    session: Session | None = None  # of an agent that can go on from here
    is_parked: bool = False  # of a job that is put back: it goes on in that session
    rq: RqFields | None = None
    calls: Sequence[Mapping[str, Any]] = ()  # ends of calls that Redis may not have heard of yet
    next_step: str | None = None  # of a success: what the job does once its children have ended
    run_anyway: bool = False  # even if some of them fail
    is_host_fault: bool = False  # it is put back because this host could not start it
    is_at_cap: bool = False  # a budget or its max_cost ended it, which is no fault of the provider
    is_unimportable: bool = False  # its function was not found here, but may be on another worker
    needs: int | None = None  # of a job that is put back: the millionths that its first call needs
    has_worked: bool | None = None  # of an agent that ended by itself: whether it did anything

    @property
    def goes_on(self) -> bool:
        """Whether the job only waits, in the middle of its work."""
        return self.is_parked or self.next_step is not None
