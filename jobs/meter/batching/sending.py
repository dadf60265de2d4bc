"""Getting a provider batch to its provider once: its create, and the search after a doubt."""

import time
from collections.abc import Iterator
from contextlib import suppress

from lowtide.base.errors import RedisUnavailable
from lowtide.jobs.meter.batching.errand import Errand
from lowtide.jobs.meter.batching.protocol import (
    CLOCK_SLACK_S,
    Intent,
    NotSent,
    TurnedAway,
    scratch_file,
)
from lowtide.jobs.meter.batching.records import End
from lowtide.jobs.meter.batching.results import lost, missed, wanted_hold
from lowtide.jobs.meter.wire.refusals import hold_for
from lowtide.jobs.meter.wire.request import Sending


def send(errand: Errand) -> None:
    batch = errand.batch
    if batch.predates_setback:
        return batch.end_the_rest(_forgotten(errand))
    if not errand.tiers.batch:
        return batch.end_the_rest(missed("its provider has no `batch` tier", "final"))
    errand.until_ms = errand.stop_ms() - errand.margin_ms // 2
    if batch.now_ms >= errand.until_ms:
        return batch.end_the_rest(missed("it could not be sent in time", "final"))
    if batch.quota and batch.is_wanted:
        if batch.tokens > batch.quota and batch.size > 1:
            return batch.end_the_rest(missed("it is split to fit the quota", "blameless"))
        if (ahead := errand.tokens_ahead()) and ahead + batch.tokens > batch.quota:
            errand.where = f"{errand.name} waits for room in the provider's quota"
            return None
    try:
        return _create(errand)
    except TurnedAway as refusal:
        return _take_refusal(errand, refusal)


def _forgotten(errand: Errand) -> End:
    return lost(f"Redis lost data, so {errand.name} may have been sent")


def _create(errand: Errand) -> None:
    batch, progress, protocol = errand.batch, errand.progress, errand.protocol
    with scratch_file() as file:
        file.writelines(protocol.write(_calls_to_send(errand)))
        if not batch.open:
            return
        file.seek(0)
        progress.uploads += 1
        batch.save()
        progress.file_id = protocol.upload(batch.name, file)

        progress.intent_ms, asked_at = batch.now_ms, time.monotonic()
        is_paused = batch.save(where=f"{errand.name} is being sent")
        # Whoever takes over believes an empty list after a while, so it must arrive by then.
        left_s = errand.search_ms / 1000 - (time.monotonic() - asked_at)
        try:
            if is_paused or left_s <= 0:
                raise NotSent("it was held back at the last moment")
            progress.remote_id = protocol.create(file, progress.file_id, left_s)
        except (NotSent, TurnedAway):
            progress.intent_ms = None
            raise
    progress.polls = 0
    _save_remote_id(errand)
    errand.note_waiting()


def _save_remote_id(errand: Errand) -> None:
    """It outwaits a restart of Redis, since finding the id again may take hours."""
    for _ in range(60):
        with suppress(RedisUnavailable):
            errand.batch.save(is_sent=True)
            return
        time.sleep(1)


def _calls_to_send(errand: Errand) -> Iterator[tuple[str, bytes]]:
    held_back: list[End] = []
    errand.progress.size = 0
    for call_id, text, limit in errand.batch.unsent():
        if text is None:
            held_back.append(missed("a pause or a hold came first", "blameless", call_id))
            continue
        body = text.encode()
        if limit:
            body = errand.envelope.wire.paid[errand.envelope.path](body).to_send(Sending(limit))
        errand.progress.size += 1
        yield f"{errand.batch.name}-{call_id}", body
    errand.batch.end(held_back)


def _take_refusal(errand: Errand, refusal: TurnedAway) -> None:
    hold, why = hold_for(refusal.reply), f"the provider refused its batch: {refusal}"
    if not hold:
        errand.batch.end_the_rest(missed(why, "final"))
    elif hold.kind != "rate_limited":
        errand.batch.save(hold=wanted_hold(hold, str(refusal)))
        errand.batch.end_the_rest(missed(why, "blameless"))
    elif errand.protocol.refuses_at_quota:
        errand.learn_quota(None, why)
    else:
        raise refusal


def search(errand: Errand) -> None:
    """The create is sent only once, so this is the only way to learn what became of it."""
    batch, progress = errand.batch, errand.progress
    progress.doubt_ms = doubt_ms = progress.doubt_ms or batch.now_ms
    errand.until_ms = doubt_ms + errand.search_ms
    errand.where = f"the provider's reply to {errand.name} was lost, so it is looked for there"
    if is_last := batch.now_ms >= errand.until_ms:
        # A create that is still on its way then finds no file.
        errand.delete_uploads()
    from_s = (progress.intent_ms or 0) / 1000 - CLOCK_SLACK_S
    until_s = errand.until_ms / 1000 + CLOCK_SLACK_S
    intent = Intent(batch.name, progress.size, progress.file_id, from_s, until_s)
    known = {other.progress.remote_id or "" for other in batch.others()}
    progress.remote_id, is_open = errand.protocol.search(intent, known)
    if progress.remote_id:
        batch.save(is_sent=True)
    elif is_open:
        errand.where += "; one there may be it, which shows only when that ends"
        errand.wait_overtime()
    elif is_last and batch.predates_setback:  # It may have been collected, and so deleted.
        batch.end_the_rest(_forgotten(errand))
    elif is_last:
        batch.end_the_rest(missed("the provider never got its batch", "counted"))
