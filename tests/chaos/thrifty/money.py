"""Holds the books against the vendors' bills, and what was sent against the budget and pauses."""

from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from lowtide.store import keys
from tests.chaos.fleet import Fleet
from tests.chaos.history import History
from tests.chaos.judge import CUTTING, LINGERS_S, Violation, life_of
from tests.chaos.thrifty.customer import Budget
from tests.chaos.thrifty.story import Story
from tests.chaos.thrifty.vendor import Vendor
from tests.chaos.workload import TENANTS

TIERS = ("standard", "batch")

# Half price may leave half a millionth, which is credited to that tenant's next charge.
_ROUNDING = Decimal("0.0000005")


def check_cost(story: Story) -> Iterator[Violation]:
    job = story.case.record
    assert job
    cost, bill = job.cost or 0, sum(purchase.cost for purchase in story.purchases)
    slack = _ROUNDING * sum(purchase.tier == "batch" for purchase in story.purchases)
    said = f"{cost} ({job.estimated} estimated), but billed {bill}"
    if not cost - job.estimated - slack <= bill <= cost + slack:
        yield story.violates("charged against the bill", said)
    elif job.estimated and not _may_have_been_cut(story):
        yield story.violates("estimated, though no call was cut", said)


def read_books(fleet: Fleet) -> Counter[tuple[str, ...]]:
    """In millionths, by measure, provider and tier."""
    redis: Any = fleet.store.redis
    books: Counter[tuple[str, ...]] = Counter()
    for key in redis.keys(keys.CHARGES + "*"):
        for row, amount in redis.hgetall(key).items():
            measure, provider, _, _, _, tier, _ = row.decode().split(" ", 6)
            books[measure, provider, tier] += int(amount)
    return books


def compare(books: Counter[tuple[str, ...]], vendor: Vendor, tier: str) -> tuple[Decimal, ...]:
    """What is booked, the part of that which is an estimate, and what is billed."""
    booked = [Decimal(books[it, vendor.name, tier]) / 10**6 for it in ("cost", "estimated")]
    return *booked, sum((it.cost for it in vendor.purchases if it.tier == tier), Decimal(0))


def check_vendor(
    vendor: Vendor, books: Counter[tuple[str, ...]], history: History
) -> Iterator[Violation]:
    slack = _ROUNDING * len(TENANTS)
    for tier in TIERS:
        cost, estimated, bill = compare(books, vendor, tier)
        # A provider batch outlives any worker, so nothing of it is ever a guess.
        is_guess = tier == "batch" and estimated
        if is_guess or not cost - estimated - slack <= bill <= cost + slack:
            detail = f"{vendor.name}, {tier}: {cost} ({estimated} estimated), but billed {bill}"
            yield Violation("books against the bill", detail)
    if vendor.kept:
        yield Violation("left at the provider", f"{vendor.name}: {vendor.kept}")
    for closure in history.closures:
        if (
            closure.why == "pause"
            and not closure.tenant
            and closure.provider in (None, vendor.name)
        ):
            for sent in vendor.sent:
                if closure.began < (sent.uploaded_at or 0) and sent.created_at < closure.ended:
                    yield Violation("sent while paused", f"{sent}, in {closure}")


def check_budget(fleet: Fleet, vendor: Vendor, budgets: list[Budget]) -> Iterator[Violation]:
    """It is a daily one, and only ever raised. Estimates put the books above the bill."""
    redis: Any = fleet.store.redis
    days = len(redis.keys(keys.SPENT + "????-??-??"))
    for budget in budgets:
        bill = sum(it.cost for it in vendor.purchases if it.sent_at < budget.until)
        if bill > days * budget.amount or budget.booked > budget.amount:
            yield Violation("over the budget", f"billed {bill}: {budget}")


def _may_have_been_cut(story: Story) -> bool:
    return (
        any(purchase.flaw == "dropped" for purchase in story.purchases)
        or bool(story.lost_runs)
        or any(
            story.history.struck(
                CUTTING,
                life_of(run.worker or ""),
                run.started_at.timestamp() - LINGERS_S,
                run.at.timestamp(),
            )
            for run in story.case.runs
            if run.started_at
        )
    )
