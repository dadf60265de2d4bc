"""A job's side of a provider batch: putting a call into one, and finding what came of it."""

import json
import math
from datetime import timedelta
from typing import Any, NamedTuple

from lowtide.admission.policy import Provider
from lowtide.admission.usage import BATCH
from lowtide.base.errors import UsageError
from lowtide.base.units import to_ms
from lowtide.jobs.meter import pricing
from lowtide.jobs.meter.call import PaidCall, Payer, Quote
from lowtide.jobs.meter.notes import ModelNotes
from lowtide.jobs.meter.wire.interface import BuiltRequest, WireFormat
from lowtide.jobs.meter.wire.reply import Reply
from lowtide.jobs.meter.wire.request import ModelRequest, Sending

# Within what each provider takes in one batch.
MOST_CALLS, MOST_BYTES = 50_000, 90_000_000

_NO_NOTES = ModelNotes()


class Answer(NamedTuple):
    """What came of a call in a provider batch. It has a status, or else `missed` or `unknown`."""

    status: int = 0
    body: str = ""
    wire: str = ""  # the format of that body
    cut_at: int | None = None  # the limit on its output, if a cap lowered that and it was reached
    entry: str = ""  # where its job's journal has it too
    missed: str = ""  # why it came back unanswered and unbilled
    unknown: str = ""  # why nobody knows whether it was billed

    @property
    def reply(self) -> Reply:
        return Reply(self.status, self.body.encode())

    def encode(self) -> str:
        return json.dumps({name: value for name, value in self._asdict().items() if value})


def read_answers(stored: str) -> dict[str, Answer]:
    """A job's, by the ids of their calls."""
    pairs = (entry.partition(" ") for entry in stored.splitlines())
    return {call_id: Answer(**json.loads(answer)) for call_id, _, answer in pairs}


def can_be_batched(request: ModelRequest) -> bool:
    """Not a stream, nor a call whose price depends on more than its tokens."""
    return not (request.is_stream or request.contents.options or request.contents.searches)


def batched_call(
    payer: Payer,
    wire: WireFormat,
    built: BuiltRequest,
    request: ModelRequest,
    limits: Provider,
    time_left: timedelta,
    entry: str,
) -> PaidCall:
    """Its admission puts it into a provider batch, and from then on no worker has it.

    `built` gives only its path and headers. It is refused with a UsageError if it has no such tier.
    Its answer goes to that `entry` of its job's journal.
    """
    model, tiers = request.model, limits.tiers_of(request.model)
    body = request.to_send(Sending(limit_field=limits.dialect_of(model).limit_field))
    route = json.dumps({"wire": wire.name, "path": built.path, "headers": dict(built.headers)})
    # The soonest `by` in a provider batch ends it, so those that are far apart do not share one.
    urgency = int(math.log2(time_left.total_seconds() + 1))
    joins: dict[str, Any] = {
        "group": f"{payer.provider} {model} {urgency} {route}",
        "route": route,
        "body": body.replace(b"\n", b" ").decode(errors="replace"),
        "tokens": request.contents.likely_input,
        "by_in_ms": to_ms(time_left),
        "margin_ms": to_ms(tiers.margin) if tiers else 0,
        "most_calls": MOST_CALLS,
        "most_bytes": MOST_BYTES,
        "entry": entry,
    }
    return PaidCall(payer, lambda now: _quote(request, now), model, tier=BATCH, joins=joins)


def _quote(request: ModelRequest, limits: Provider) -> Quote:
    if not ((tiers := limits.tiers_of(request.model)) and tiers.batch):
        raise UsageError(f"Model {request.model} has no `batch` in its `tiers`.")
    quote = pricing.quote(request, _NO_NOTES, limits)
    for name in ("fixed", "per_token", "guess"):
        if name in quote.terms:
            quote.terms[name] *= float(tiers.batch)
    return quote
