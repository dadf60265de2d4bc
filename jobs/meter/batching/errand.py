"""What the steps of one worker's turn at a provider batch share."""

import math
from datetime import timedelta

from lowtide.admission.policy import Policy, Provider
from lowtide.admission.tiers import Tiers, longest_wait
from lowtide.base.units import to_ms
from lowtide.jobs.meter.batching.protocol import (
    Missing,
    Protocol,
)
from lowtide.jobs.meter.batching.records import ProviderBatch
from lowtide.jobs.meter.batching.results import missed
from lowtide.jobs.meter.wire.envelope import Envelope

_LONGEST_SEARCH_MS = 600_000
# A provider that is silent, or does not finish a cancel, may yet deliver what it has billed.
OVERTIME_MS = 86_400_000


class Errand:
    def __init__(
        self,
        batch: ProviderBatch,
        protocol: Protocol,
        envelope: Envelope,
        limits: Provider,
        policy: Policy,
    ) -> None:
        self.batch, self.progress, self.protocol = batch, batch.progress, protocol
        self.envelope, self.limits = envelope, limits
        self.current = policy.provider(batch.provider)
        self.tiers = limits.tiers_of(batch.model) or Tiers()
        self.margin_ms = to_ms(self.tiers.margin)
        # How long a create may take to show in the provider's list.
        self.search_ms = max(to_ms(policy.lease), min(self.margin_ms // 3, _LONGEST_SEARCH_MS))
        # For `why`: where it is, and when lowtide stops waiting for that.
        self.where, self.until_ms = "", batch.by_ms - self.margin_ms

    @property
    def name(self) -> str:
        return f"provider batch {self.progress.remote_id or self.batch.name}"

    def tokens_ahead(self) -> int:
        batch = self.batch
        return sum(
            other.tokens
            for other in batch.others()
            if other.model == batch.model and other.name != batch.name
            if other.progress.intent_ms or other.opened_us < batch.opened_us
        )

    def learn_quota(self, stated: int | None, why: str) -> None:
        """Other programs may share it, so even a stated one may prove too high."""
        ahead, own = self.tokens_ahead(), self.batch.tokens
        quota = stated if stated and stated < ahead + own else max(ahead, own // 2, 1)
        self.batch.save(quota=quota)
        self.batch.end_the_rest(missed(why, "counted"))

    def stop_ms(self) -> int:
        """When to cancel it, so that the rest can be done in time at the standard price."""
        batch, rows, tokens = self.batch, 0, 0
        if _time_for(self.current, batch.model, 1, 1):
            for other in batch.others():
                if other.by_ms <= batch.by_ms + self.margin_ms:
                    rows += (unanswered := other.size - other.progress.answered)
                    tokens += other.tokens * unanswered // other.size
        opened_ms = batch.opened_us // 1000
        left = timedelta(milliseconds=batch.by_ms - opened_ms)
        needed = _time_for(self.current, batch.model, rows, tokens)
        return opened_ms + to_ms(longest_wait(self.tiers.margin, left, needed))

    def note_waiting(self) -> None:
        progress, self.until_ms = self.progress, self.stop_ms()
        self.where = (
            f"it is in {self.name}, with {progress.answered:,} of {progress.size:,} answered; "
            "what is unanswered when this wait ends runs at the standard price"
        )

    def wait_overtime(self) -> None:
        self.until_ms = self.batch.by_ms + OVERTIME_MS
        if self.batch.now_ms >= self.until_ms:
            raise Missing("it has not ended a day after its deadline")

    def delete_uploads(self) -> None:
        for path in self.protocol.uploads(self.batch.name):
            self.protocol.delete(path)


def _time_for(limits: Provider, model: str, rows: int, tokens: int) -> timedelta:
    """What the rates need for these at the standard price."""
    minutes = [rows / limits.qps / 60 if limits.qps else 0]
    for each in (limits, limits.models.get(limits.listed_model(model) or "", limits)):
        minutes.append(rows / (each.requests_per_minute or math.inf))
        minutes.append(tokens / (each.tokens_per_minute or math.inf))
    return timedelta(minutes=min(max(minutes), 10**9))
