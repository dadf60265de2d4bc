"""Paid calls and reports of use, in the forms that the scripts in lib/money/ take."""

import secrets
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple, Required, TypedDict, cast

from lowtide.admission.policy import Provider
from lowtide.admission.prices import cost_of
from lowtide.admission.reasons import Blocker, Reason, explain
from lowtide.admission.usage import NOT_REPORTED, STANDARD, Usage
from lowtide.base.errors import LowtideError
from lowtide.base.names import DEFAULT
from lowtide.base.units import MOST_MONEY
from lowtide.jobs.model.outcome import Hold
from lowtide.store import present


class Payer(NamedTuple):
    provider: str
    account: str = DEFAULT
    tenant: str = DEFAULT
    allow_peak: bool = False
    job: str | None = None
    execution: str | None = None


class Terms(TypedDict, total=False):
    """admission/lua/lib/caps.lua explains them."""

    fixed: float
    per_token: float
    limit: int
    floor: int
    usual: int
    ceiling: int
    guess: float  # its worst case, which it is charged if its end is never heard of
    hint: str
    draws: dict[str, int]  # on each rate limit, as admission/lua/lib/headroom.lua takes them


class Quote(NamedTuple):
    """What a call asks of the rules."""

    terms: Terms
    tokens: int  # an estimate
    peak_ratio: Decimal | None = None


class Grant(NamedTuple):
    limits: Provider  # as they were when it was admitted
    bound: int  # in millionths; 0 where no cap applies
    ratio: float  # of its price to the off-peak one
    in_peak: bool
    limit: int | None  # on its output, if that had to be lowered
    cap: "Refused | None"  # which lowered it


class Spent(TypedDict, total=False):
    """The spool keeps this and its kinds, so their fields are a stored format."""

    cost: float  # in millionths; absent if it has no price
    tokens: int
    model: str
    tier: str


class Totals(Spent, total=False):
    """All that an execution has reported so far."""

    parts: list[Spent]  # of several models: what is known to have fallen on each
    is_partial: bool  # some of its tokens have no price, so its estimate stands too


class CallEnd(Spent, total=False):
    """What a call used and cost."""

    id: Required[str]
    is_estimate: bool
    basis: str
    calls: int  # 1 if it was billed
    hold: dict[str, Any]
    back_in_ms: int  # for how long its job stays out of line, if it is put back
    saved: float  # by its tier
    kinds: dict[str, int]  # of its tokens
    stated: dict[str, dict[str, int]]  # what its reply says of the rate limits
    kept: tuple[str, str]  # an answer for its job's journal: a name and a text


class Refused(LowtideError):
    """A call that cannot be paid for, or that would have to wait too long."""

    def __init__(self, blocker: Blocker, now_ms: int) -> None:
        self.blocker = blocker
        self.reason: Reason = explain(blocker, now_ms)
        super().__init__(self.reason.detail)

    @property
    def is_cap(self) -> bool:
        return self.reason.code == "budget"

    @property
    def passes_with_time(self) -> bool:
        """Whether the call would fit in its budget on another day, or once its batch has more."""
        found = self.blocker
        if found.get("scope", "").startswith("batch:") or found.get("cause") == "in_flight":
            return "needed" in found
        return "period" in found and "needed" in found and found["needed"] <= found["limit"]

    @property
    def is_for_a_while(self) -> bool:
        """Whether a job that waits will get past it. None gets past its max_cost."""
        if self.blocker.get("cause") == "lowered":  # A fresh budget may leave room for the reply.
            return "period" in self.blocker and self.blocker["spent"] > 0
        return self.passes_with_time if self.is_cap else self.reason.code in ("peak", "paused")

    @property
    def hold(self) -> Hold | None:
        """The hold that refused it, with a length of zero, since it is in place already."""
        return Hold(self.blocker["cause"], 0) if self.reason.code == "hold" else None


@dataclass(eq=False, slots=True)
class PaidCall:
    payer: Payer
    quote: Callable[[Provider], Quote]  # asked again if the policy changes while it waits
    model: str | None = None
    is_patient: bool = False  # whether it sits out a long wait, such as a peak
    on_wait: Callable[[Reason], None] | None = None
    tier: str = STANDARD
    joins: dict[str, Any] | None = None  # a provider batch, as money/provider_batches.lua takes it
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    granted: Future[Grant] = field(default_factory=Future)
    settled: Future[None] = field(default_factory=Future)
    waits_for: str = "Redis has not answered yet"


def in_micros(amount: Decimal) -> float:
    """With the fraction, which the scripts carry over from one charge to the next."""
    return float(min(amount, MOST_MONEY) * 1_000_000)


def by_model(usage: Usage, limits: Provider, *, in_peak: bool) -> list[Usage]:
    """For each model and tier, its tokens and as much of its cost as is stated or has a price."""
    sums: dict[tuple[str | None, str], Usage] = {}
    for share in usage.shares or [usage]:
        before = sums.get((share.model, share.tier), NOT_REPORTED)
        cost = _sum([before.cost, cost_of(share, limits, in_peak=in_peak)])
        tokens = _sum([before.tokens, share.total_tokens])
        sums[share.model, share.tier] = Usage(cost, tokens, model=share.model, tier=share.tier)
    return list(sums.values())


def sum_of(shares: list[Usage]) -> Usage:
    """Of what `by_model` gives."""
    if len(shares) == 1:
        return shares[0]
    cost, tokens = _sum(it.cost for it in shares), _sum(it.tokens for it in shares)
    return Usage(cost, tokens, shares=tuple(shares))


def totals_of(usage: Usage, limits: Provider, *, in_peak: bool) -> Totals:
    whole = sum_of(by_model(usage, limits, in_peak=in_peak))
    totals = cast(Totals, _spent(whole))
    if whole.shares and (whole.cost or 0) <= MOST_MONEY:
        totals["parts"] = [_spent(share) for share in whole.shares]
    if usage.cost is None and any(share.cost is None for share in whole.shares):
        totals["is_partial"] = True
    return totals


def _sum(amounts: Iterable[Any]) -> Any:
    """None if none of them is known."""
    known = [amount for amount in amounts if amount is not None]
    return sum(known) if known else None


def _spent(usage: Usage) -> Spent:
    micros = None if usage.cost is None else in_micros(usage.cost)
    spent = {"cost": micros, "tokens": usage.tokens, "model": usage.model, "tier": usage.tier}
    return cast(Spent, present(spent))
