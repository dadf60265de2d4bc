"""The cheaper ways that a provider sells its answers in, and which of them meets a deadline."""

from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import Field

from lowtide.base.model import Model, PositiveDuration

Way = Literal["batch", "flex", "standard"]
Share = Annotated[Decimal, Field(gt=0, le=1)]


class Tiers(Model):
    """Each cheaper way, as a share of the standard price."""

    batch: Share | None = None
    flex: Share | None = None
    # What is kept before a job's `by` for the standard way. None: the provider's, or the usual.
    own_margin: PositiveDuration | None = Field(None, alias="margin")

    @property
    def margin(self) -> timedelta:
        return self.own_margin or timedelta(minutes=30)

    def share_of(self, tier: str) -> Decimal | None:
        return {"batch": self.batch, "flex": self.flex}.get(tier)


def choose_way(tiers: Tiers | None, left: timedelta | None, *, may_batch: bool) -> Way:
    """The cheapest way that is likely to be in time, with so long `left` until the job's `by`.

    At the same price a provider batch goes before flex, since it takes no slot and no rate.
    """
    if not tiers or left is None:
        return "standard"
    offers: dict[Way, Decimal] = {"standard": Decimal(1)}
    if tiers.batch and may_batch and left >= 2 * tiers.margin:
        offers["batch"] = tiers.batch
    if tiers.flex and left > tiers.margin:
        offers["flex"] = tiers.flex
    return min(offers, key=offers.__getitem__)


def longest_wait(margin: timedelta, left: timedelta, needed: timedelta) -> timedelta:
    """How long to wait for a provider batch that was begun with so long `left` until its `by`.

    `needed` is what the rates need for its unanswered rows at the standard price. Half the margin
    is kept for the provider to cancel. If the rates would be too slow even from the start, the
    provider batch is the only hope, and they do not shorten the wait.
    """
    if needed >= left:
        return left - margin
    return min(left - margin, max(margin, left - needed - margin / 2))
