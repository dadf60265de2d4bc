"""A job whose call goes into a provider batch: its launch, and a poll that finds no reply."""

from concurrent.futures import CancelledError

from lowtide.admission.tiers import choose_way
from lowtide.admission.usage import NOTHING_USED
from lowtide.base.errors import LowtideError, UsageError
from lowtide.jobs.meter.batching.joining import Answer, batched_call, can_be_batched, read_answers
from lowtide.jobs.meter.call import CallEnd, Refused
from lowtide.jobs.meter.job_meter import JobMeter
from lowtide.jobs.meter.journal import digest_of, entry_name
from lowtide.jobs.meter.wire.envelope import Envelope
from lowtide.jobs.meter.wire.interface import BuiltRequest, WireFormat
from lowtide.jobs.model.outcome import Happened
from lowtide.jobs.process.launch import describe_timeout
from lowtide.jobs.running.job import RunningJob


def goes_in_batch(job: RunningJob, model: str) -> bool:
    claim = job.claim
    tiers = claim.policy.provider(claim.job.lane.provider).tiers_of(model)
    return choose_way(tiers, claim.time_left, may_batch=claim.job.may_batch) == "batch"


def put_in_batch(
    job: RunningJob, meter: JobMeter, wire: WireFormat, built: BuiltRequest
) -> Happened | None:
    """None if the call has to go the standard way, which also says why if it cannot pass at all.

    So does one that is paid for already, since that way answers it from the journal.
    """
    claim, payer = job.claim, meter.bill.payer
    try:
        request = wire.read_built(built)
    except UsageError:
        return None
    if not (can_be_batched(request) and (time_left := claim.time_left)):
        return None
    envelope = Envelope(wire, built.path, built.headers)
    entry = entry_name(digest_of(payer.provider, envelope, request))
    if meter.journal and meter.journal.may_have(entry):
        return None
    limits = claim.policy.provider(payer.provider)
    meter.ask(call := batched_call(payer, wire, built, request, limits, time_left, entry=entry))
    try:
        with job.cancellation.calling(call.granted.cancel):
            call.granted.result(job.timeout_s)
    except (LowtideError, CancelledError, TimeoutError) as error:
        meter.end(call, CallEnd(id=call.id))
        return _not_admitted(job, meter, error)
    meter.bill.let_go(call)
    return Happened("tracking")


def _not_admitted(job: RunningJob, meter: JobMeter, error: BaseException) -> Happened | None:
    if isinstance(error, CancelledError):
        return Happened("canceled")
    if isinstance(error, TimeoutError):
        return Happened("failed", error=describe_timeout(job))
    if not isinstance(error, Refused) or error.blocker.get("cause") == "no_price":
        return None
    meter.note_refusal(error)
    return Happened("failed", error=str(error))


def back_from_batch(job: RunningJob) -> Happened:
    """The poll of an idempotent function. It finds its answers in its journal when it runs."""
    if job.claim.job.is_stopping:
        return Happened("canceled")
    answers = read_answers(job.claim.job.answers).values()
    if doubted := next((answer for answer in answers if answer.unknown), None):
        return without_reply(job, doubted)
    for why in {answer.missed for answer in answers} - {""}:
        job.log.note(f"a call came back from its provider batch without an answer: {why}")
    return Happened(
        "put_back", error="its provider batch has ended", is_parked=True, has_worked=True
    )


def without_reply(job: RunningJob, answer: Answer | None) -> Happened:
    if not answer:
        return Happened("canceled" if job.claim.job.is_stopping else "tracking")
    if answer.unknown:
        return Happened("unknown", error=f"its call may or may not be billed: {answer.unknown}")
    job.log.note(f"its call came back unanswered, and was not billed: {answer.missed}")
    return Happened("put_back", error=answer.missed, usage=NOTHING_USED)
