"""The most that a model call can cost before it is sent, and what it cost afterwards."""

import logging
import re
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial

from lowtide.admission.policy import ModelLimits, Provider
from lowtide.admission.prices import Tariff, tariff_of
from lowtide.admission.usage import Usage
from lowtide.base.errors import UsageError
from lowtide.base.units import format_money, from_micros
from lowtide.jobs.meter.call import CallEnd, Grant, Quote, Terms, in_micros
from lowtide.jobs.meter.wire.contents import Contents
from lowtide.jobs.meter.wire.reply import ReplyReader
from lowtide.jobs.meter.wire.request import ModelRequest

# For a model of which the settings and the price list say nothing.
CONTEXT_WINDOW, MAX_OUTPUT = 1_050_000, 400_000
_LIKELY_OUTPUT = 4096
_UNDER_WAY_TOKENS = 64  # written, but not yet streamed, when a stream was cut
_NO_MODEL = ModelLimits()

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class ModelNotes:
    """What earlier replies have shown of the model that is asked for under one name."""

    served_as: str | None = None  # a provider may answer with another, dearer model
    extra_input: int = 0  # a provider may add a prompt of its own
    longest_output: int | None = None
    max_output: int | None = None  # it has refused a higher limit that we had added


def quote(request: ModelRequest, notes: ModelNotes, limits: Provider) -> Quote:
    contents = request.contents
    own = limits.models.get(limits.listed_model(request.model) or "", _NO_MODEL)
    names = dict.fromkeys([request.model, notes.served_as or request.model])
    tariffs = [tariff for name in names if (tariff := tariff_of(limits, name))]
    limit = request.limit if request.has_output else 0
    likely = Usage(
        input_tokens=contents.likely_input + notes.extra_input,
        output_tokens=min(_LIKELY_OUTPUT if limit is None else limit, _LIKELY_OUTPUT)
        * contents.choices,
    )
    tokens = likely.total_tokens or 0
    if notes.longest_output is not None:  # or short replies would wait for tokens in vain
        expected = (2 * notes.longest_output + _UNDER_WAY_TOKENS) * contents.choices
        tokens = min(tokens, (likely.input_tokens or 0) + expected)
    if not tariffs:
        return Quote(Terms(), tokens)

    unpriced = contents.unpriced
    if contents.searches and not all(tariff.prices_searches for tariff in tariffs):
        unpriced = [*unpriced, "web search, unless the price has `web_search`"]
    for kind in (kind for tariff in tariffs for kind in tariff.left_out):
        if kind == "input" or request.has_output:
            unpriced = [*unpriced, f"a `price` that has no `{kind}`"]
    if unpriced:
        raise UsageError(f"The meter cannot price a call with {unpriced[0]}, so it refuses it.")

    most_input = contents.most_input + notes.extra_input
    window = own.context_window or tariffs[0].context_window or CONTEXT_WINDOW
    if contents.has_unseen_input:
        most_input = window
    elif not contents.searches and request.has_output:
        most_input = min(most_input, window)
    bounds = [_bound(tariff, contents, most_input) for tariff in tariffs]
    terms = Terms(
        fixed=max(fixed for fixed, _ in bounds),
        per_token=max(per_token for _, per_token in bounds) * contents.choices,
        limit=own.max_output or notes.max_output or MAX_OUTPUT if limit is None else limit,
        floor=contents.floor,
        guess=in_micros(tariffs[-1].cost(likely)),
    )
    if contents.has_unseen_input:
        terms["hint"] = "it refers to files or earlier replies, so to a whole `context_window`"
    if limit is None:
        terms["usual"] = request.usual_limit
    return Quote(terms, tokens, max(tariff.peak_ratio or Decimal(0) for tariff in tariffs) or None)


def _bound(tariff: Tariff, contents: Contents, tokens: int) -> tuple[float, float]:
    """Of the input, and of each token of output. Both may be dearer in a long context."""
    using = partial(Usage, web_searches=contents.searches)
    ways = [using(input_tokens=tokens), using(cache_write_tokens=tokens)]
    if contents.may_write_long_cache:
        ways.append(using(long_cache_write_tokens=tokens))
    costs = [tariff.cost(usage) for usage in ways]
    with_output = tariff.cost(using(input_tokens=tokens, output_tokens=1000))
    return in_micros(max(costs)), in_micros(with_output - costs[0]) / 1000


def charge(
    call_id: str, request: ModelRequest, notes: ModelNotes, grant: Grant, reader: ReplyReader
) -> CallEnd:
    """For a call that may have reached the provider, and that it did not turn away."""
    contents, usage = request.contents, reader.usage
    if reader.has_failed and not usage and not reader.output_bytes:
        return CallEnd(id=call_id)
    if usage and reader.is_final:
        output = (usage.output_tokens or 0) // contents.choices
        notes.longest_output = max(notes.longest_output or 0, output)
        given = (usage.total_tokens or 0) - (usage.output_tokens or 0)
        if not (contents.has_unseen_input or contents.searches) and given > contents.most_input:
            notes.extra_input = max(notes.extra_input, given - contents.likely_input)
    else:
        usage = _estimate(request, notes, grant, reader)

    # The model that answered decides, if it has a price of its own.
    limits, model = grant.limits, request.model
    is_published = limits.price and limits.price.published and not limits.listed_model(model)
    if (is_published or limits.listed_model(reader.model)) and tariff_of(limits, reader.model):
        model = notes.served_as = limits.listed_model(reader.model) or reader.model or model

    ended = CallEnd(id=call_id, calls=1, tokens=usage.total_tokens or 0, model=model)
    if tariff := tariff_of(limits, model):
        ratio = tariff.peak_ratio if grant.in_peak and tariff.peak_ratio else 1
        cost = in_micros(tariff.cost(usage) * ratio)
        if reader.is_final:
            ended["cost"], ended["basis"] = cost, "metered"
        else:
            ended["cost"], ended["is_estimate"] = min(cost, grant.bound or cost), True
        if reader.is_final and 0 < grant.bound < cost:
            logger.warning(
                "A call to %s cost %s, more than the %s that its request allowed for.",
                model,
                format_money(from_micros(round(cost))),
                format_money(from_micros(grant.bound)),
            )
    return ended


def _estimate(request: ModelRequest, notes: ModelNotes, grant: Grant, reader: ReplyReader) -> Usage:
    contents = request.contents
    known = reader.usage or Usage(input_tokens=contents.likely_input + notes.extra_input)
    if not request.has_output:
        return known
    limit = (grant.limit or request.limit or MAX_OUTPUT) * contents.choices
    # Before the first word, a model may have been thinking or writing for any length of time.
    seen = reader.output_bytes // 3 + _UNDER_WAY_TOKENS if reader.output_bytes else _LIKELY_OUTPUT
    if reader.has_failed:
        seen = reader.output_bytes // 3
    return replace(known, output_tokens=max(known.output_tokens or 0, min(seen, limit)))


def lower_own_limit(notes: ModelNotes, limit: int, error: bytes) -> int | None:
    """A provider has refused a limit that we had added. Returns the next to try, if there is one.

    No API says how much a model can write, but the error often does.
    """
    if limit <= 4096:
        return None
    named = [
        number for number in map(int, re.findall(rb"\b\d{4,6}\b", error)) if 4096 <= number < limit
    ]
    is_first = notes.max_output is None
    notes.max_output = max(named) if named and is_first else max(4096, limit // 2)
    return notes.max_output


def is_priced(request: ModelRequest, grant: Grant) -> bool:
    return tariff_of(grant.limits, request.model) is not None
