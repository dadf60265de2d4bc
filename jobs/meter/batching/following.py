"""A provider batch that is with its provider: polling it, canceling it, and collecting it."""

from contextlib import suppress
from itertools import islice

from lowtide.jobs.meter.batching.errand import Errand
from lowtide.jobs.meter.batching.protocol import (
    Missing,
    Status,
    TurnedAway,
)
from lowtide.jobs.meter.batching.records import End
from lowtide.jobs.meter.batching.results import Results, lost, missed, wanted_hold
from lowtide.jobs.meter.script_load import MOST_READ
from lowtide.jobs.meter.wire.refusals import OUT_OF_CREDIT, hold_in_words


def follow(errand: Errand, remote_id: str) -> None:
    batch, progress = errand.batch, errand.progress
    errand.note_waiting()
    asked_ms = batch.now_ms
    status = errand.protocol.check(remote_id)
    progress.answered = status.answered or 0
    if status.has_ended:
        return _collect(errand, status)
    progress.at_work_ms = asked_ms
    errand.note_waiting()
    if not progress.is_late and (batch.now_ms >= errand.until_ms or not batch.is_wanted):
        progress.is_late, progress.polls = True, 0
    if progress.is_late:
        errand.where = f"{errand.name} is being canceled; what it has not answered then runs anew"
        errand.wait_overtime()
        if not status.is_canceling:
            with suppress(TurnedAway):  # It has just ended, or the next poll tries again.
                errand.protocol.cancel(remote_id)
    return None


def _collect(errand: Errand, status: Status) -> None:
    batch, progress = errand.batch, errand.progress
    progress.leftovers = status.leftovers
    batch.save(where=f"the results of {errand.name} are being collected")
    answered = sum(_collect_file(errand, path) for path in status.downloads)
    if not batch.open:
        return
    # Only the provider's own count can show that the calls without a result were not billed.
    if status.answered is None or answered < status.answered:
        raise Missing("it has ended, but some of its results are missing")
    if batch.may_have_ended_unseen:
        batch.end_the_rest(_in_doubt(errand))
    elif status.is_over_quota:
        errand.learn_quota(status.quota, f"its batch was over the quota: {status.failure}")
    elif hold_in_words(status.failure) == OUT_OF_CREDIT:
        batch.save(hold=wanted_hold(OUT_OF_CREDIT, status.failure))
        batch.end_the_rest(missed(status.failure, "blameless"))
    elif status.failure:
        batch.end_the_rest(missed(f"{errand.name} was refused: {status.failure}", "final"))
    else:
        batch.end_the_rest(_unanswered(errand))


def _collect_file(errand: Errand, path: str) -> int:
    """Returns how many answers it has, whether or not an earlier errand has stored them."""
    batch, answered = errand.batch, set[str]()
    pricing = Results(errand.envelope, batch.model, errand.limits)
    results = errand.protocol.results(path)
    while some := list(islice(results, MOST_READ)):
        replies = {it.custom_id.removeprefix(f"{batch.name}-"): it.reply for it in some}
        answered.update(key for key, it in replies.items() if it and it.status == 200)
        ends = [
            pricing.end_of(call_id, reply, admitted)
            if (reply := replies[call_id])
            else _unanswered(errand, call_id)
            for call_id, admitted in batch.admitted(list(replies)).items()
        ]
        if batch.may_have_ended_unseen:
            ends = [_in_doubt(errand, end["id"]) if "miss" in end else end for end in ends]
        batch.end(ends)
    return len(answered)


def _in_doubt(errand: Errand, call_id: str = "") -> End:
    why = f"Redis lost data, so what {errand.name} left unanswered may have been asked again"
    return lost(why) | End(id=call_id)


def _unanswered(errand: Errand, call_id: str = "") -> End:
    is_final = errand.progress.is_late or errand.batch.now_ms >= errand.until_ms
    why = f"{errand.name} ended without answering it"
    return missed(why, "final" if is_final else "counted", call_id)
