"""One worker's turn at a provider batch: it sends, looks for, polls or collects it, and lets go.

A call ends in one of three ways. It is *answered* and charged. It is *missed*, where it is known
not to be billed, and its job goes back in line. Or it is *lost*, and its job is `unknown`.
"""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from datetime import timedelta
from itertools import islice

from lowtide.admission.policy import Policy, Provider
from lowtide.admission.tiers import Tiers, longest_wait
from lowtide.base.errors import RedisUnavailable
from lowtide.base.units import to_ms
from lowtide.jobs.meter.batching.anthropic import AnthropicBatches
from lowtide.jobs.meter.batching.openai import OpenAIBatches
from lowtide.jobs.meter.batching.protocol import (
    CLOCK_SLACK_S,
    Connection,
    Intent,
    Missing,
    NotSent,
    Protocol,
    Status,
    Trouble,
    TurnedAway,
    scratch_file,
)
from lowtide.jobs.meter.batching.records import MOST_READ, End, ProviderBatch
from lowtide.jobs.meter.batching.results import Results, lost, missed, wanted_hold
from lowtide.jobs.meter.upstream import Envelope
from lowtide.jobs.meter.wire.formats import FORMATS
from lowtide.jobs.meter.wire.refusals import OUT_OF_CREDIT, hold_for, hold_in_words
from lowtide.jobs.meter.wire.request import Sending

_PROTOCOLS: dict[str, type[Protocol]] = {"openai": OpenAIBatches, "anthropic": AnthropicBatches}
_FIRST_POLL_MS, _LONGEST_POLL_MS, _LONGEST_LATE_POLL_MS = 1000, 60_000, 10_000
_LONGEST_SEARCH_MS = 600_000
# A provider that is silent, or does not finish a cancel, may yet deliver what it has billed.
_OVERTIME_MS = 86_400_000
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
        _Errand(batch, _PROTOCOLS[wire.name](connection), envelope, limits, policy).run()


def _time_for(limits: Provider, model: str, rows: int, tokens: int) -> timedelta:
    """What the rates need for these at the standard price."""
    minutes = [rows / limits.qps / 60 if limits.qps else 0]
    for each in (limits, limits.models.get(limits.listed_model(model) or "", limits)):
        minutes.append(rows / (each.requests_per_minute or math.inf))
        minutes.append(tokens / (each.tokens_per_minute or math.inf))
    return timedelta(minutes=min(max(minutes), 10**9))


class _Errand:
    def __init__(
        self,
        batch: ProviderBatch,
        protocol: Protocol,
        envelope: Envelope,
        limits: Provider,
        policy: Policy,
    ) -> None:
        self._batch, self._progress, self._protocol = batch, batch.progress, protocol
        self._envelope, self._limits = envelope, limits
        self._current = policy.provider(batch.provider)
        self._tiers = limits.tiers_of(batch.model) or Tiers()
        self._margin_ms = to_ms(self._tiers.margin)
        # How long a create may take to show in the provider's list.
        self._search_ms = max(to_ms(policy.lease), min(self._margin_ms // 3, _LONGEST_SEARCH_MS))
        # For `why`: where it is, and when lowtide stops waiting for that.
        self._where, self._until_ms = "", batch.by_ms - self._margin_ms

    def run(self) -> None:
        batch, progress = self._batch, self._progress
        try:
            if batch.open:
                self._move_on()
            if not batch.open:
                self._tidy()
                return batch.close()
            progress.trouble_ms = None
        except Trouble as trouble:
            if self._gives_up_at(trouble):
                return batch.close()
        longest_ms = _LONGEST_LATE_POLL_MS if progress.is_late else _LONGEST_POLL_MS
        wait_ms = min(round(_FIRST_POLL_MS * 1.5 ** min(progress.polls, 20)), longest_ms)
        if (left_ms := self._until_ms - batch.now_ms) > 0:
            wait_ms = min(wait_ms, left_ms)
        progress.polls += 1
        batch.save(wait_ms=wait_ms, where=self._where, until_ms=self._until_ms)
        return None

    def _move_on(self) -> None:
        if not self._progress.intent_ms:
            return self._send()
        if not self._progress.remote_id:
            self._search()
        if remote_id := self._progress.remote_id:
            self._follow(remote_id)
        return None

    def _gives_up_at(self, trouble: Trouble) -> bool:
        batch, progress = self._batch, self._progress
        logger.warning("Provider batch %s at %s: %s", batch.name, batch.provider, trouble)
        progress.trouble_ms = since_ms = progress.trouble_ms or batch.now_ms
        if not batch.open:
            return batch.now_ms > since_ms + _TIDYING_MS
        self._where = f"{self._name} has trouble at the provider: {trouble}"
        if not progress.intent_ms:
            return False
        is_denied = isinstance(trouble, TurnedAway) and trouble.reply.status != 429
        patience_ms = 0 if is_denied or isinstance(trouble, Missing) else _OVERTIME_MS
        self._until_ms = max(batch.by_ms + patience_ms, since_ms + self._margin_ms // 2)
        if batch.now_ms < self._until_ms:
            return False
        # Nothing is deleted at the provider, where a person may still find the results.
        batch.end_the_rest(lost(self._where))
        return True

    @property
    def _name(self) -> str:
        return f"provider batch {self._progress.remote_id or self._batch.name}"

    # Before it is with the provider

    def _send(self) -> None:
        batch = self._batch
        if batch.predates_setback:
            return batch.end_the_rest(lost(f"Redis lost data, so {self._name} may have been sent"))
        if not self._tiers.batch:
            return batch.end_the_rest(missed("its provider has no `batch` tier", "final"))
        self._until_ms = self._stop_ms() - self._margin_ms // 2
        if batch.now_ms >= self._until_ms:
            return batch.end_the_rest(missed("it could not be sent in time", "final"))
        if batch.quota and batch.is_wanted:
            if batch.tokens > batch.quota and batch.size > 1:
                return batch.end_the_rest(missed("it is split to fit the quota", "blameless"))
            if (ahead := self._tokens_ahead()) and ahead + batch.tokens > batch.quota:
                self._where = f"{self._name} waits for room in the provider's quota"
                return None
        try:
            return self._create()
        except TurnedAway as refusal:
            return self._take_refusal(refusal)

    def _create(self) -> None:
        batch, progress, protocol = self._batch, self._progress, self._protocol
        with scratch_file() as file:
            file.writelines(protocol.write(self._calls_to_send()))
            if not batch.open:
                return
            file.seek(0)
            progress.uploads += 1
            batch.save()
            progress.file_id = protocol.upload(batch.name, file)

            progress.intent_ms, asked_at = batch.now_ms, time.monotonic()
            is_paused = batch.save(where=f"{self._name} is being sent")
            # Whoever takes over believes an empty list after a while, so it must arrive by then.
            left_s = self._search_ms / 1000 - (time.monotonic() - asked_at)
            try:
                if is_paused or left_s <= 0:
                    raise NotSent("it was held back at the last moment")
                progress.remote_id = protocol.create(file, progress.file_id, left_s)
            except (NotSent, TurnedAway):
                progress.intent_ms = None
                raise
        progress.polls = 0
        self._save_remote_id()
        self._note_waiting()

    def _save_remote_id(self) -> None:
        """It outwaits a restart of Redis, since finding the id again may take hours."""
        for _ in range(60):
            with suppress(RedisUnavailable):
                self._batch.save(is_sent=True)
                return
            time.sleep(1)

    def _calls_to_send(self) -> Iterator[tuple[str, bytes]]:
        held_back: list[End] = []
        self._progress.size = 0
        for call_id, text, limit in self._batch.unsent():
            if text is None:
                held_back.append(missed("a pause or a hold came first", "blameless", call_id))
                continue
            body = text.encode()
            if limit:
                body = self._envelope.wire.paid[self._envelope.path](body).to_send(Sending(limit))
            self._progress.size += 1
            yield f"{self._batch.name}-{call_id}", body
        self._batch.end(held_back)

    def _take_refusal(self, refusal: TurnedAway) -> None:
        hold, why = hold_for(refusal.reply), f"the provider refused its batch: {refusal}"
        if not hold:
            self._batch.end_the_rest(missed(why, "final"))
        elif hold.kind != "rate_limited":
            self._batch.save(hold=wanted_hold(hold, str(refusal)))
            self._batch.end_the_rest(missed(why, "blameless"))
        elif self._protocol.refuses_at_quota:
            self._learn_quota(None, why)
        else:
            raise refusal

    def _tokens_ahead(self) -> int:
        batch = self._batch
        return sum(
            other.tokens
            for other in batch.others()
            if other.model == batch.model and other.name != batch.name
            if other.progress.intent_ms or other.opened_us < batch.opened_us
        )

    def _learn_quota(self, stated: int | None, why: str) -> None:
        """Other programs may share it, so even a stated one may prove too high."""
        ahead, own = self._tokens_ahead(), self._batch.tokens
        quota = stated if stated and stated < ahead + own else max(ahead, own // 2, 1)
        self._batch.save(quota=quota)
        self._batch.end_the_rest(missed(why, "counted"))

    def _search(self) -> None:
        """The create is sent only once, so this is the only way to learn what became of it."""
        batch, progress = self._batch, self._progress
        progress.doubt_ms = doubt_ms = progress.doubt_ms or batch.now_ms
        self._until_ms = doubt_ms + self._search_ms
        self._where = f"the provider's reply to {self._name} was lost, so it is looked for there"
        if is_last := batch.now_ms >= self._until_ms:
            # A create that is still on its way then finds no file.
            self._delete_uploads()
        from_s = (progress.intent_ms or 0) / 1000 - CLOCK_SLACK_S
        until_s = self._until_ms / 1000 + CLOCK_SLACK_S
        intent = Intent(batch.name, progress.size, progress.file_id, from_s, until_s)
        known = {other.progress.remote_id or "" for other in batch.others()}
        progress.remote_id, is_open = self._protocol.search(intent, known)
        if progress.remote_id:
            batch.save(is_sent=True)
        elif is_open:
            self._where += "; one there may be it, which shows only when that ends"
            self._wait_overtime()
        elif is_last:
            batch.end_the_rest(missed("the provider never got its batch", "counted"))

    # While it is with the provider

    def _stop_ms(self) -> int:
        """When to cancel it, so that the rest can be done in time at the standard price."""
        batch, rows, tokens = self._batch, 0, 0
        if _time_for(self._current, batch.model, 1, 1):
            for other in batch.others():
                if other.by_ms <= batch.by_ms + self._margin_ms:
                    rows += (unanswered := other.size - other.progress.answered)
                    tokens += other.tokens * unanswered // other.size
        opened_ms = batch.opened_us // 1000
        left = timedelta(milliseconds=batch.by_ms - opened_ms)
        needed = _time_for(self._current, batch.model, rows, tokens)
        return opened_ms + to_ms(longest_wait(self._tiers.margin, left, needed))

    def _note_waiting(self) -> None:
        progress, self._until_ms = self._progress, self._stop_ms()
        self._where = (
            f"it is in {self._name}, with {progress.answered:,} of {progress.size:,} answered; "
            "lowtide then cancels that, and runs the rest at the standard price"
        )

    def _wait_overtime(self) -> None:
        self._until_ms = self._batch.by_ms + _OVERTIME_MS
        if self._batch.now_ms >= self._until_ms:
            raise Missing("it has not ended a day after its deadline")

    def _follow(self, remote_id: str) -> None:
        batch, progress = self._batch, self._progress
        self._note_waiting()
        status = self._protocol.check(remote_id)
        progress.answered = status.answered or 0
        if status.has_ended:
            return self._collect(status)
        self._note_waiting()
        if not progress.is_late and (batch.now_ms >= self._until_ms or not batch.is_wanted):
            progress.is_late, progress.polls = True, 0
        if progress.is_late:
            self._where = f"{self._name} is being canceled; what it has not answered then runs anew"
            self._wait_overtime()
            if not status.is_canceling:
                with suppress(TurnedAway):  # It has just ended, or the next poll tries again.
                    self._protocol.cancel(remote_id)
        return None

    def _collect(self, status: Status) -> None:
        batch, progress = self._batch, self._progress
        progress.leftovers = status.leftovers
        batch.save(where=f"the results of {self._name} are being collected")
        answered = sum(self._collect_file(path) for path in status.downloads)
        if not batch.open:
            return
        # Only the provider's own count can show that the calls without a result were not billed.
        if status.answered is None or answered < status.answered:
            raise Missing("it has ended, but some of its results are missing")
        if status.is_over_quota:
            self._learn_quota(status.quota, f"its batch was over the quota: {status.failure}")
        elif hold_in_words(status.failure) == OUT_OF_CREDIT:
            batch.save(hold=wanted_hold(OUT_OF_CREDIT, status.failure))
            batch.end_the_rest(missed(status.failure, "blameless"))
        elif status.failure:
            batch.end_the_rest(missed(f"{self._name} was refused: {status.failure}", "final"))
        else:
            batch.end_the_rest(self._unanswered())

    def _collect_file(self, path: str) -> int:
        """Returns how many answers it has, whether or not an earlier errand has stored them."""
        batch, answered = self._batch, set[str]()
        pricing = Results(self._envelope, batch.model, self._limits)
        results = self._protocol.results(path)
        while some := list(islice(results, MOST_READ)):
            replies = {it.custom_id.removeprefix(f"{batch.name}-"): it.reply for it in some}
            answered.update(key for key, it in replies.items() if it and it.status == 200)
            batch.end(
                [
                    pricing.end_of(call_id, reply, admitted)
                    if (reply := replies[call_id])
                    else self._unanswered(call_id)
                    for call_id, admitted in batch.admitted(list(replies)).items()
                ]
            )
        return len(answered)

    def _unanswered(self, call_id: str = "") -> End:
        is_final = self._progress.is_late or self._batch.now_ms >= self._until_ms
        why = f"{self._name} ended without answering it"
        return missed(why, "final" if is_final else "counted", call_id)

    # Afterwards

    def _tidy(self) -> None:
        progress = self._progress
        for path in progress.leftovers:
            self._protocol.delete(path)
        if progress.uploads > bool(progress.leftovers):
            self._delete_uploads()

    def _delete_uploads(self) -> None:
        for path in self._protocol.uploads(self._batch.name):
            self._protocol.delete(path)
