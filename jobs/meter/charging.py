"""What a model call has cost, by the most exact thing that its reply says."""

from collections.abc import Mapping
from dataclasses import replace

from lowtide.admission.policy import Provider
from lowtide.admission.prices import tariff_of
from lowtide.admission.usage import FLEX, Usage
from lowtide.base.units import format_money, from_micros
from lowtide.jobs.meter.call import CallEnd, Grant, Quote, in_micros
from lowtide.jobs.meter.notes import ModelNotes, Thread
from lowtide.jobs.meter.pricing import SURCHARGES, Rate, rate_of
from lowtide.jobs.meter.wire.reply import TIER, ReplyReader
from lowtide.jobs.meter.wire.request import ModelRequest

_ROUNDING = 1.001  # a stated cost that is this near to ours is the same


class Charge:
    """Of a call that may have reached the provider, and that it did not turn away."""

    def __init__(
        self, request: ModelRequest, quote: Quote, grant: Grant, reader: ReplyReader
    ) -> None:
        self._request, self._quote, self._grant, self._reader = request, quote, grant, reader
        self.doubts: list[str] = []  # in words, why it is an estimate
        self._unpriced: dict[str, str] = {}  # in words, by the name that allows each
        self._fee = 0.0  # what the reply states beyond the price of its tokens

        self._usage = usage = reader.usage or Usage()
        if request.contents.sure_searches > usage.web_searches:
            self._usage = replace(usage, web_searches=request.contents.sure_searches)
        self._options = reader.options
        self._attempts = reader.other_attempts
        # No call uses nothing, but a gateway may say so where it has not counted.
        self._is_told = reader.is_final and bool(usage.total_tokens or reader.stated_cost)
        self._model = _priced_model(grant.limits, request.model, self._usage.model or reader.model)
        self._rate = rate_of(grant.limits, self._model, self._options)
        self._cost = self._find_cost()

    def as_end(self, call_id: str) -> CallEnd:
        reader = self._reader
        if reader.has_failed and not reader.usage and not reader.has_output:
            return CallEnd(id=call_id)
        tokens = sum(usage.total_tokens or 0 for usage in [self._usage, *self._attempts])
        tokens = tokens if self._is_told else max(tokens, self._quote.tokens)
        ended = CallEnd(id=call_id, calls=1, tokens=tokens, model=self._model)
        if (TIER, tier := self._options.get(TIER, "")) in SURCHARGES:
            ended["tier"] = tier
        if self._cost is not None:
            ended["cost"] = self._cost
            if self.doubts:
                ended["is_estimate"] = True
            else:
                ended["basis"] = "metered"
                if saved := self._saved():
                    ended["saved"] = saved
        if self._is_told:
            ended["kinds"] = _kinds([self._usage, *self._attempts])
        return ended

    @property
    def excess(self) -> str | None:
        """In words, if it has cost more than was reserved for it."""
        if self._cost is None or not 0 < self._grant.bound < self._cost:
            return None
        cost, bound = (format_money(from_micros(round(n))) for n in (self._cost, self._grant.bound))
        return f"A call to {self._model} cost {cost}, more than the {bound} that it was allowed."

    def teach(self, notes: ModelNotes, limit: int | None) -> None:
        """Notes what the request does not explain. `limit` is the one that it was sent with."""
        contents, usage, reader = self._request.contents, self._usage, self._reader
        if not self._is_told:
            return
        output = (usage.output_tokens or 0) // contents.choices
        notes.longest_output = max(notes.longest_output or 0, output)
        if contents.unlisted or self._attempts:
            return
        written = usage.output_tokens or 0
        given = (usage.total_tokens or 0) - written
        before = notes.thread_before(contents.follows)
        if reader.follow_id and given and before and not contents.has_unseen_input:
            notes.keep_thread(reader.follow_id, Thread(given, before.all_output + written))
        if self._model != self._request.model:
            notes.served_as.keep(self._model)
        if self._options not in ({}, {TIER: FLEX}) and not contents.options:
            notes.options.keep(self._options)
        if self._unpriced:
            notes.unpriced.keep(self._unpriced)
        if limit and not contents.searches:  # The next may go further than this one did.
            notes.extra_output.raise_to(2 * (output - limit))
        if contents.is_plain:
            notes.fee.raise_to(self._fee)
            if given > contents.most_input:
                notes.extra_input.raise_to(given - contents.likely_input)

    def _find_cost(self) -> float | None:
        """In millionths. None if nothing gives it a price."""
        reader, limits = self._reader, self._grant.limits
        counted = self._count(self._rate) if self._rate else None
        if not self._is_told:
            self.doubts = ["its reply did not say what it had used"]
            # An error that comes before any output tells that only the input can have been billed.
            is_seen = reader.has_failed and not reader.has_output
            return counted if counted is None or is_seen else max(counted, self._bound())
        if reader.stated_cost is not None:
            stated = in_micros(reader.stated_cost)
            is_more = stated > (counted or 0) * _ROUNDING
            self._fee = stated - (counted or 0) if is_more else 0
            if limits.dialect_of(self._request.model).states_cost:
                self.doubts, self._unpriced = [], {}
                return stated
            if is_more:
                self.doubts.append("its reply states a higher cost, in no known currency")
                counted = stated
        self.doubts += self._unpriced.values()
        return max(counted or 0, self._bound()) if self._unpriced else counted

    def _count(self, rate: Rate) -> float:
        limits = self._grant.limits
        self._doubt_options(rate.guessed)
        if self._usage.web_searches and not rate.tariff.prices_searches:
            self._note_unpriced("web_search", "web search")
        cost = self._at(rate, self._usage)
        for attempt in self._attempts:
            own = rate_of(limits, attempt.model or self._request.model, self._options)
            cost += self._at(own or rate, attempt)
            if not own:
                self._note_unpriced("fallbacks", f"an attempt by {attempt.model}")
            elif not attempt.output_tokens:
                self.doubts.append("an attempt that declined before any output may be free")
        return cost

    def _saved(self) -> float:
        """By its tier, against the standard one."""
        others = {name: value for name, value in self._options.items() if name != TIER}
        if not self._rate or others == self._options:
            return 0
        standard = rate_of(self._grant.limits, self._model, others) or self._rate
        return max(0, self._at(standard, self._usage) - self._at(self._rate, self._usage))

    def _doubt_options(self, guessed: Mapping[str, str]) -> None:
        for name, value in guessed.items():
            if (name, value) in SURCHARGES:
                self.doubts.append(f"the settings have no price for `{name}` = {value!r}")
            else:
                self._note_unpriced(name, f"`{name}` = {value!r}")

    def _note_unpriced(self, name: str, what: str) -> None:
        if name not in self._grant.limits.allow_fields:
            self._unpriced[name] = f"{what}, which a reply has shown and which has no price"

    def _at(self, rate: Rate, usage: Usage) -> float:
        ratio = rate.tariff.peak_ratio if self._grant.in_peak else None
        return in_micros(rate.tariff.cost(usage) * (ratio or 1))

    def _bound(self) -> float:
        """Without a cap nothing was reserved, but the request has its worst case all the same."""
        return self._grant.bound or self._quote.terms.get("guess", 0) * self._grant.ratio


def _kinds(usages: list[Usage]) -> dict[str, int]:
    kinds = {
        "input_tokens": sum(it.input_tokens or 0 for it in usages),
        "cached_tokens": sum(it.cached_tokens or 0 for it in usages),
        "cache_write_tokens": sum(
            it.cache_write_tokens + it.long_cache_write_tokens for it in usages
        ),
        "output_tokens": sum(it.output_tokens or 0 for it in usages),
    }
    return {kind: tokens for kind, tokens in kinds.items() if tokens}


def _priced_model(limits: Provider, asked: str, served: str | None) -> str:
    """The model that answered decides, if it has a price of its own."""
    listed = limits.listed_model(served)
    if not served or (listed or served) == asked or not (tariff := tariff_of(limits, served)):
        return asked
    return listed or (served if tariff.is_published and not limits.listed_model(asked) else asked)
