"""A provider with a Batch API, which numbers each answer that it sells and has moods."""

import json
import time
from contextlib import suppress
from decimal import Decimal
from random import Random
from typing import NamedTuple

from tests.support.batch_provider import NO_CREDIT, BatchProvider, Fate, prompt_of, standard_price
from tests.support.billing_provider import KEY
from tests.support.loopback import DROP

DOWN, OUT_OF_CREDIT = (529, "Overloaded."), (402, NO_CREDIT)

_FATES = [
    (Fate(), 6),
    (Fate(after_s=2, late_polls=1), 3),
    (Fate(share=0.5, cancel_polls=1), 3),
    (Fate(share=0.5, expires=True), 1),
    (Fate(create="lost"), 1),
    (Fate(create="dropped"), 1),
]
# A batch of Anthropic's whose create had no reply cannot be canceled, so none stalls for ever.
_EXPIRES_S = 25
# Each search reads the whole list, which in real life would not have grown so fast.
_LISTED_S = 120


class Purchase(NamedTuple):
    """An item of the bill."""

    answer: str  # which no other has
    prompt: str  # it begins with the name of its job
    provider: str
    tier: str
    cost: Decimal
    sent_at: float  # when it arrived, alone or in its provider batch
    flaw: str = ""  # "dropped" on its way, or "filtered", which fails a job of the kind `llm`
    run: str = ""  # of the function that asked, unless that was in a provider batch

    @property
    def name(self) -> str:
        return self.prompt.split()[0]


class Sent(NamedTuple):
    """A provider batch. Its worker must look for a pause after its upload."""

    names: set[str]
    uploaded_at: float | None
    created_at: float


class Vendor(BatchProvider):
    def __init__(self, name: str, sdk: str, host: str, random: Random) -> None:
        super().__init__(host=host)
        self.name, self.sdk, self.key, self._luck = name, sdk, KEY, random
        self.mood: tuple[int, str] | None = None  # in which it refuses
        self.is_kind = False  # then it neither stalls nor spoils anything
        self.purchases: list[Purchase] = []
        self.sent: list[Sent] = []
        self.refusals: list[tuple[float, str]] = []  # when, and of which job if of one
        self._kept_at: dict[str, float] = {}
        self._arrival: tuple[float, str] = (0, "")  # of the call being served, and its run

    def answer(self, method, path, headers, raw):
        # The request's sender was killed halfway, or it asks for the page after a deleted file.
        with suppress(ValueError):
            return self._answer(method, path, headers, raw)
        return DROP

    def _answer(self, method, path, headers, raw):
        is_call = path.endswith(("/completions", "/messages"))
        is_paid = is_call or (method == "POST" and path.endswith("/batches"))
        if (mood := self.mood) and (is_paid or mood is DOWN):
            name = prompt_of(json.loads(raw)).split()[0] if is_call else ""
            self.refusals.append((time.time(), name))
            return mood[0], {"type": "error", "error": {"message": mood[1]}}
        with self._lock:
            self._arrival = time.time(), headers.get("x-run", "")
            reply = super().answer(method, path, headers, raw)
            is_dropped = is_call and self.purchases[-1].flaw == "dropped"
        if is_call:
            time.sleep(self._luck.uniform(0, 0.4))
        return DROP if is_dropped else reply

    def _serve(self, sdk, body, share):
        reply, prompt = super()._serve(sdk, body, share), prompt_of(body)
        answer = f"{self.name}{len(self.purchases)}"
        luck = 1 if self.is_kind else self._luck.random()
        flaw = "filtered" if luck < 0.03 else "dropped" if luck < 0.05 and share == 1 else ""
        if sdk == "anthropic":
            reply["content"][0]["text"] = answer
            reply["stop_reason"] = "refusal" if flaw == "filtered" else "end_turn"
        else:
            reply["choices"][0]["message"]["content"] = answer
            reply["choices"][0]["finish_reason"] = (
                "content_filter" if flaw == "filtered" else "stop"
            )
        tier, (sent_at, run) = "standard" if share == 1 else "batch", self._arrival
        cost = standard_price(prompt) * share
        self.purchases.append(Purchase(answer, prompt, self.name, tier, cost, sent_at, flaw, run))
        return reply

    def _keep(self, filename, content):
        self._kept_at[name := super()._keep(filename, content)] = time.time()
        return name

    def _create(self, asked):
        fates, weights = zip(*_FATES, strict=True)
        self.usual = Fate() if self.is_kind else self._luck.choices(fates, weights)[0]
        known, reply = len(self.created), super()._create(asked)
        for batch in self.created[known:]:
            names = {prompt_of(body).split()[0] for _, body in batch.calls}
            self.sent.append(Sent(names, self._kept_at.get(batch.file_id or ""), batch.created_at))
        for batch in [*self.batches.values()]:
            is_tidied = batch.file_id and batch.file_id not in self.files
            if is_tidied and batch.created_at < time.time() - _LISTED_S:
                del self.batches[batch.id]
        return reply

    def _work(self, batch, *, may_end=True):
        if batch.fate.share < 1 and (self.is_kind or batch.created_at < time.time() - _EXPIRES_S):
            batch.fate = Fate(share=batch.fate.share, expires=True)
        self._arrival = batch.created_at, ""
        super()._work(batch, may_end=may_end)
