"""One worker's turn at a provider batch: it sends, looks for, polls or collects it, and lets go.

A call ends in one of three ways. It is *answered* and charged. It is *missed*, where it is known
not to be billed, and its job goes back in line. Or it is *lost*, and its job is `unknown`.
"""

import logging
from contextlib import closing

from lowtide.admission.policy import Policy, Provider
from lowtide.jobs.meter.batching.anthropic import AnthropicBatches
from lowtide.jobs.meter.batching.errand import OVERTIME_MS, Errand
from lowtide.jobs.meter.batching.following import follow
from lowtide.jobs.meter.batching.openai import OpenAIBatches
from lowtide.jobs.meter.batching.protocol import (
    Connection,
    Missing,
    Protocol,
    Trouble,
    TurnedAway,
)
from lowtide.jobs.meter.batching.records import ProviderBatch
from lowtide.jobs.meter.batching.results import lost
from lowtide.jobs.meter.batching.sending import search, send
from lowtide.jobs.meter.wire.envelope import Envelope
from lowtide.jobs.meter.wire.formats import FORMATS

_PROTOCOLS: dict[str, type[Protocol]] = {"openai": OpenAIBatches, "anthropic": AnthropicBatches}
_FIRST_POLL_MS, _LONGEST_POLL_MS, _LONGEST_LATE_POLL_MS = 1000, 60_000, 10_000
_TIDYING_MS = 3_600_000

logger = logging.getLogger(__name__)


def run_errand(batch: ProviderBatch, policy: Policy) -> None:
    """Raises LowtideError if Redis fails, or another worker has taken over."""
    limits = policy.provider(batch.provider)
    if batch.limits and batch.progress.intent_ms:
        # It stays with the address and the prices that it was sent at, whatever is applied since.
        current, limits = limits.api, Provider.model_validate_json(batch.limits)
        if current and limits.api and current.addresses == limits.api.addresses:
            limits = limits.model_copy(update={"api": current})
    else:
        batch.limits = limits.model_dump_json(by_alias=True, exclude_defaults=True)
    wire = FORMATS[batch.route["wire"]]
    envelope = Envelope(wire, batch.route["path"], batch.route["headers"])
    with closing(Connection(batch.provider, limits.api, envelope)) as connection:
        _run(Errand(batch, _PROTOCOLS[wire.name](connection), envelope, limits, policy))


def _run(errand: Errand) -> None:
    batch, progress = errand.batch, errand.progress
    try:
        if batch.open:
            _move_on(errand)
        if not batch.open:
            _tidy(errand)
            return batch.close()
        progress.trouble_ms = None
    except Trouble as trouble:
        if _gives_up_at(errand, trouble):
            return batch.close()
    longest_ms = _LONGEST_LATE_POLL_MS if progress.is_late else _LONGEST_POLL_MS
    wait_ms = min(round(_FIRST_POLL_MS * 1.5 ** min(progress.polls, 20)), longest_ms)
    if (left_ms := errand.until_ms - batch.now_ms) > 0:
        wait_ms = min(wait_ms, left_ms)
    progress.polls += 1
    batch.save(wait_ms=wait_ms, where=errand.where, until_ms=errand.until_ms)
    return None


def _move_on(errand: Errand) -> None:
    if not errand.progress.intent_ms:
        return send(errand)
    if not errand.progress.remote_id:
        search(errand)
    if remote_id := errand.progress.remote_id:
        follow(errand, remote_id)
    return None


def _gives_up_at(errand: Errand, trouble: Trouble) -> bool:
    batch, progress = errand.batch, errand.progress
    logger.warning("Provider batch %s at %s: %s", batch.name, batch.provider, trouble)
    progress.trouble_ms = since_ms = progress.trouble_ms or batch.now_ms
    if not batch.open:
        return batch.now_ms > since_ms + _TIDYING_MS
    errand.where = f"{errand.name} has trouble at the provider: {trouble}"
    if not progress.intent_ms:
        return False
    is_denied = isinstance(trouble, TurnedAway) and trouble.reply.status != 429
    patience_ms = 0 if is_denied or isinstance(trouble, Missing) else OVERTIME_MS
    errand.until_ms = max(batch.by_ms + patience_ms, since_ms + errand.margin_ms // 2)
    if batch.now_ms < errand.until_ms:
        return False
    # Nothing is deleted at the provider, where a person may still find the results.
    batch.end_the_rest(lost(errand.where))
    return True


def _tidy(errand: Errand) -> None:
    progress = errand.progress
    for path in progress.leftovers:
        errand.protocol.delete(path)
    if progress.uploads > bool(progress.leftovers):
        errand.delete_uploads()
