"""What each result of a provider batch costs, and means for its job."""

import json
from typing import Any, cast

from lowtide.admission.policy import Provider
from lowtide.admission.tiers import Tiers
from lowtide.admission.usage import BATCH
from lowtide.jobs.meter.batching.joining import Answer
from lowtide.jobs.meter.batching.protocol import in_words
from lowtide.jobs.meter.batching.records import Admitted, End, Miss
from lowtide.jobs.meter.call import Grant, Quote, Terms
from lowtide.jobs.meter.charging import Charge
from lowtide.jobs.meter.journal import Kept
from lowtide.jobs.meter.wire.envelope import Envelope
from lowtide.jobs.meter.wire.refusals import OUT_OF_CREDIT, behind_200, hold_for, is_about_request
from lowtide.jobs.meter.wire.reply import Reply
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.model.retries import hold_ms


def missed(why: str, miss: Miss, call_id: str = "") -> End:
    return End(id=call_id, outcome=Answer(missed=why).encode(), miss=miss)


def lost(why: str) -> End:
    return End(id="", outcome=Answer(unknown=why).encode(), is_lost=True)


def wanted_hold(hold: Hold, reason: str) -> dict[str, Any]:
    return {"kind": hold.kind, "duration_ms": hold_ms(hold), "scope": "provider", "reason": reason}


class Results:
    """Of one provider batch, whose calls share a path and a model."""

    def __init__(self, envelope: Envelope, model: str, limits: Provider) -> None:
        # Of a call that can be batched, charging needs no more than this.
        self._request = envelope.wire.paid[envelope.path](json.dumps({"model": model}).encode())
        self._wire, self._limits = envelope.wire.name, limits

    def end_of(self, call_id: str, reply: Reply, admitted: Admitted) -> End:
        if reply.status != 200:
            return self._refused(call_id, reply, admitted)
        reader = self._request.new_reader()
        reader.feed(reply.body)
        reader.feed(b"")
        if reader.refusal:
            return self._refused(call_id, behind_200(reader.refusal, {}), admitted)
        reader.name_tier(BATCH)
        bound, ratio, in_peak, limit, guess, tokens, entry, is_whole_job = admitted
        grant = Grant(self._limits, bound, ratio, in_peak, limit, None)
        quote = Quote(Terms(guess=guess / ratio), tokens)
        ended = Charge(self._request, quote, grant, reader).as_end(call_id)
        cut_at = limit if reader.is_at_limit else None
        if reader.is_whole and not cut_at:
            share = (self._limits.tiers_of(self._request.model) or Tiers()).batch or 1
            kept = Kept.of(reply, ended)
            ended["kept"] = (
                entry,
                kept._replace(cost=kept.cost / float(share), is_batched=True).pack(),
            )
        elif not is_whole_job:
            return cast(End, {**missed("its answer was cut short", "final"), **ended})
        answer = Answer(200)
        if is_whole_job:
            answer = Answer(200, reply.body.decode(), self._wire, cut_at, entry)
        return cast(End, {**ended, "outcome": answer.encode()})

    def _refused(self, call_id: str, reply: Reply, admitted: Admitted) -> End:
        """It is not billed."""
        why, hold = f"the provider refused it: {in_words(reply)}", hold_for(reply)
        if hold == OUT_OF_CREDIT:
            return missed(why, "blameless", call_id) | End(id=call_id, hold=wanted_hold(hold, why))
        if hold:
            return missed(why, "counted", call_id)
        # A journal keeps no errors, so a function has to meet this one the standard way.
        if is_about_request(said := reply.body.decode()) and admitted.is_whole_job:
            return End(id=call_id, outcome=Answer(reply.status, said, self._wire).encode())
        # The standard way mends some requests, and takes some that a Batch API does not.
        return missed(why, "final", call_id)
