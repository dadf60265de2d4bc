"""The most that a model call can cost, before it is sent."""

from collections.abc import Mapping
from decimal import Decimal
from functools import partial
from typing import NamedTuple

from lowtide.admission.policy import ModelLimits, Provider
from lowtide.admission.prices import Tariff, tariff_of
from lowtide.admission.usage import STANDARD, Usage
from lowtide.base.errors import UsageError
from lowtide.jobs.meter.call import Quote, Terms, in_micros
from lowtide.jobs.meter.notes import ModelNotes
from lowtide.jobs.meter.wire.contents import Contents
from lowtide.jobs.meter.wire.reply import TIER
from lowtide.jobs.meter.wire.request import ModelRequest

# For a model of which the settings and the price list say nothing. No model is known to have more.
CONTEXT_WINDOW, MAX_OUTPUT = 1_050_000, 400_000
# Under a cap such a model is sent a limit, so that the bound is a fact. Hardly a reply is longer.
_CEILING = 65_536
# The most that each option is known to cost, as a multiple of the standard price.
SURCHARGES = {
    (TIER, "flex"): Decimal(1),
    (TIER, "priority"): Decimal("2.5"),
    (TIER, "fast"): Decimal("2.5"),
    (TIER, "ultrafast"): Decimal(6),
    ("speed", "fast"): Decimal(2),
    ("inference_geo", "us"): Decimal("1.1"),
}
_LIKELY_OUTPUT, _SPARE_TOKENS = 4096, 64
_NO_MODEL = ModelLimits()


class Rate(NamedTuple):
    """A model's tariff with some options."""

    tariff: Tariff
    guessed: Mapping[str, str]  # those of the options that the settings have no price for


def rate_of(limits: Provider, model: str, options: Mapping[str, str]) -> Rate | None:
    if tariff := tariff_of(limits, model, options.get(TIER, STANDARD)):
        options = {name: value for name, value in options.items() if name != TIER}
    elif not (tariff := tariff_of(limits, model)):
        return None
    for option in options.items():
        tariff = tariff.times(SURCHARGES.get(option, Decimal(1)))
    return Rate(tariff, options)


def quote(request: ModelRequest, notes: ModelNotes, limits: Provider) -> Quote:
    """Its terms have no `fixed` if no cap could be kept. Raises UsageError if it cannot pass."""
    contents, tokens = request.contents, _likely_tokens(request, notes)
    # A call may be served at the standard price whatever it asks for.
    rates = (
        rate_of(limits, model, options)
        for model in dict.fromkeys([request.model, notes.served_as.value or request.model])
        for options in [{}, *filter(None, [contents.options, notes.options.value])]
    )
    if not (tariffs := [rate.tariff for rate in rates if rate]):
        return Quote(Terms(), tokens)
    _refuse_unpriced(request, tariffs, limits)

    own = limits.models.get(limits.listed_model(request.model) or "", _NO_MODEL)
    before = notes.thread_before(contents.follows)
    has_unseen_input = contents.has_unseen_input or before is None
    most_input = contents.most_input + int(notes.extra_input.value) + sum(before or ())
    window = own.context_window or tariffs[0].context_window or CONTEXT_WINDOW
    if has_unseen_input:
        most_input = window
    elif not contents.searches and request.has_output:
        most_input = min(most_input, window)
    bounds = [_bound(tariff, contents, most_input) for tariff in tariffs]
    per_token = max(price for _, price in bounds) * contents.choices if request.has_output else 0
    reasoning = limits.dialect_of(request.model).reasoning_beyond_limit or 0
    fixed = max(fixed for fixed, _ in bounds) + notes.fee.value
    fixed += per_token * max(reasoning, notes.extra_output.value)
    limit = own.max_output or MAX_OUTPUT if request.limit is None else request.limit

    terms = Terms(per_token=per_token, limit=limit, floor=contents.floor)
    terms["guess"] = fixed + per_token * limit
    if not unknown_in(request, notes, limits):
        terms["fixed"] = fixed
    if has_unseen_input:
        terms["hint"] = "it refers to files or earlier replies, so to a whole `context_window`"
    elif reasoning:
        terms["hint"] = f"it may reason for {reasoning:,} tokens: see `reasoning_beyond_limit`"
    if request.has_output and request.limit is None:
        terms["usual"] = request.usual_limit
        if not own.max_output:
            terms["ceiling"] = _CEILING
    return Quote(terms, tokens, max(tariff.peak_ratio or Decimal(0) for tariff in tariffs) or None)


def unknown_in(request: ModelRequest, notes: ModelNotes, limits: Provider) -> str | None:
    """What keeps a call from passing under a cap, in words that say how to let it."""
    unknown = {each.name: each.words for each in request.contents.unlisted} | notes.unpriced.value
    for name, words in unknown.items():
        if name not in limits.allow_fields:
            return _cannot_price(name, words, "refuses it under a cap")
    return None


def _cannot_price(name: str, words: str, action: str) -> str:
    return (
        f"The meter cannot price a call with {words}, so it {action}. If that costs nothing "
        f"more, add {name!r:.40} to the provider's `allow_fields`."
    )


def _refuse_unpriced(request: ModelRequest, tariffs: list[Tariff], limits: Provider) -> None:
    for name, words, is_dear in request.contents.unlisted:
        if is_dear and name not in limits.allow_fields:
            raise UsageError(_cannot_price(name, words, "refuses it"))
    lacking = [
        kind for t in tariffs for kind in t.left_out if kind == "input" or request.has_output
    ]
    if request.contents.searches and not all(tariff.prices_searches for tariff in tariffs):
        lacking.append("web_search")
    if lacking:
        raise UsageError(
            f"The meter cannot price a call with a `price` that has no `{lacking[0]}`, "
            "so it refuses it."
        )


def _likely_tokens(request: ModelRequest, notes: ModelNotes) -> int:
    output = min(request.limit or _LIKELY_OUTPUT, _LIKELY_OUTPUT) if request.has_output else 0
    if notes.longest_output is not None:  # or short replies would wait for tokens in vain
        output = min(output, 2 * notes.longest_output + _SPARE_TOKENS)
    contents = request.contents
    return contents.likely_input + int(notes.extra_input.value) + output * contents.choices


def _bound(tariff: Tariff, contents: Contents, tokens: int) -> tuple[float, float]:
    """Of the input, and of each token of output. Both may be dearer in a long context."""
    using = partial(Usage, web_searches=contents.searches)
    ways = [using(input_tokens=tokens), using(cache_write_tokens=tokens)]
    if contents.may_write_long_cache:
        ways.append(using(long_cache_write_tokens=tokens))
    costs = [tariff.cost(usage) for usage in ways]
    with_output = tariff.cost(using(input_tokens=tokens, output_tokens=1000))
    return in_micros(max(costs)), in_micros(with_output - costs[0]) / 1000
