"""What happened in an execution, as its kind tells it, and the outcome decided from that."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypedDict

from lowtide.admission.usage import NOT_REPORTED, NOTHING_USED, Usage
from lowtide.jobs.model.session import Session

EXCERPT_BYTES = 4096  # how much of a job's output goes into `output`

# "put_back" promises that no work is lost: the job returns to its place and keeps its attempt.
State = Literal["succeeded", "failed", "canceled", "unknown", "put_back", "tracking"]


@dataclass(frozen=True, slots=True)
class Hold:
    """The provider turned the job away, so the whole fleet should leave it alone for a while."""

    kind: Literal["rate_limited", "out_of_credit", "bad_credentials", "outage"]
    seconds: float | None = None  # None: the default for the kind
    scope: Literal["provider", "account"] | None = None  # None: the account, if the job names one
    is_guess: bool = False  # of its length, so it grows while the refusal keeps coming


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


class NextStep(NamedTuple):
    """What a job does once its children have ended."""

    call: str  # as a payload
    run_anyway: bool  # even if some of them fail


class Turn(NamedTuple):
    """The last run of an agent that has named its session, which it may therefore wait in."""

    parks_for: Collection[str] = ()
    stopped_for: str = ""  # why lowtide stopped it between two steps
    error: str = ""  # in the agent's own words
    is_midway: bool = False  # its session has work in it
    has_new_children: bool = False  # and it ended its turn, as it is told to after spawning


class JournalUse(NamedTuple):
    """What a run has made of its job's journal."""

    replayed: int = 0
    saved: float = 0  # what those answers had cost, in millionths
    bought: int = 0  # calls that were billed
    last: str | None = None  # the name of the latest answer that the job was given
    can_resume: bool = False  # another run would get as far for nothing
    is_batched: bool = False  # some of its calls are in provider batches


class Mishap(NamedTuple):
    """The work was done and paid for, but a step after it went wrong, such as its check."""

    error: str
    state: State = "failed"
    traceback: str = ""


# Freezing these two would make each take several times as long to make.
@dataclass(slots=True)
class Happened:
    """A kind's own account of an execution. It knows nothing of reports, the bill or retries.

    The steps around the work add to `details`, or a `mishap`, and leave the rest as it is.
    """

    state: State
    result_json: str | None = None  # the return value, serialized
    output: str = ""  # the text that the receipt's summary is cut from
    error: str = ""  # one line for the receipt
    traceback: str = ""
    usage: Usage = NOT_REPORTED  # NOTHING_USED if no code of the job ran
    needs_person: bool = False  # never retried by itself
    details: dict[str, Any] = field(default_factory=dict)  # for the receipt, such as its workspace
    is_host_fault: bool = False  # it is put back because this host could not start it
    is_uncallable: bool = False  # this worker could not call its function, but another may
    is_at_cap: bool = False  # a budget or its max_cost ended it, which is no fault of the provider
    is_interrupted: bool = False  # it failed since it timed out or was killed, not by itself
    is_parked: bool = False  # it is put back in the middle of its work
    mishap: Mishap | None = None
    branch: str | None = None  # that it worked on, even if that is gone for lack of changes
    hold: Hold | None = None  # to place, where the state already allows for it
    remote: str | None = None  # of a job that is being tracked: what its next poll needs
    poll_in_ms: int | None = None
    remark: str | None = None  # of a canceled job: added to the reason that it was canceled for
    session: Session | None = None  # of an agent that can go on from here
    turn: Turn | None = None
    has_worked: bool | None = None  # of an agent that ended by itself: whether it did anything
    rq: RqFields | None = None
    entry: str = ""  # in its journal, of the answer that its poll got from a provider batch


@dataclass(slots=True)
class Outcome:
    """What becomes of the job. running/ending.py decides it, and nothing changes it afterwards."""

    state: State
    # These mean what they do in `Happened`.
    result_json: str | None = None
    output: str = ""
    error: str = ""
    traceback: str = ""
    usage: Usage = NOT_REPORTED
    needs_person: bool = False
    details: dict[str, Any] = field(default_factory=dict)
    is_host_fault: bool = False
    is_uncallable: bool = False
    is_at_cap: bool = False
    branch: str | None = None
    hold: Hold | None = None
    remote: str | None = None
    poll_in_ms: int | None = None
    remark: str | None = None
    session: Session | None = None
    has_worked: bool | None = None
    rq: RqFields | None = None

    needs: int | None = None  # of a job that is put back: the millionths that its first call needs
    is_parked: bool = False  # of a job that is put back: it goes on in its session or journal
    journal: dict[str, Any] | None = None  # as journal.lua settles it
    next_step: str | None = None  # of a success: what the job does once its children have ended
    run_anyway: bool = False  # even if some of them fail
    calls: Sequence[Mapping[str, Any]] = ()  # ends of calls that Redis may not have heard of yet
    retry_in_ms: int | None = None  # of a failure after which the job runs again
    unkept_json: str | None = None  # a result that counts only if a person accepts it

    @property
    def goes_on(self) -> bool:
        """Whether the job only waits, in the middle of its work."""
        return self.is_parked or self.next_step is not None

    @property
    def is_finished(self) -> bool:
        return self.state == "succeeded" and not self.goes_on


def not_started(error: str, *, needs_person: bool = False) -> Happened:
    return Happened("failed", error=error, usage=NOTHING_USED, needs_person=needs_person)


def host_fault(error: str) -> Happened:
    return Happened("put_back", error=error, usage=NOTHING_USED, is_host_fault=True)
