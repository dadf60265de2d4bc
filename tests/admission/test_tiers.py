from datetime import timedelta
from decimal import Decimal

import pytest
from pydantic import ValidationError

from lowtide.admission.prices import cost_of
from lowtide.admission.tiers import Tiers, choose_way, longest_wait
from lowtide.admission.usage import Usage
from lowtide.jobs.policy.applied import read_applied

MINUTE = timedelta(minutes=1)
SETTINGS = """
[providers.p]
api = { openai = "http://127.0.0.1:9/v1" }
price = { input = 2, output = 8 }
tiers = { batch = 0.5, flex = 0.75, margin = "10m" }
models.old.tiers = { batch = 0.25 }
models.new.tiers = { margin = "30m" }
[handlers.h]
kind = "llm"
provider = "p"
model = "m"
by = "12h"
"""


@pytest.mark.parametrize(
    ("tiers", "minutes", "may_batch", "way"),
    [
        ({"batch": 0.5, "flex": 0.5}, 60, True, "batch"),
        ({"batch": 0.5, "flex": 0.5}, 59, True, "flex"),
        ({"batch": 0.5, "flex": 0.5}, 60, False, "flex"),
        ({"batch": 0.5, "flex": 0.5}, 30, True, "standard"),
        ({"batch": 0.5, "flex": 0.4}, 600, True, "flex"),
        ({"batch": 0.5}, 59, True, "standard"),
        ({"batch": 1, "flex": 1}, 600, True, "standard"),
        ({"batch": 0.5, "flex": 0.5}, None, True, "standard"),
    ],
)
def test_the_way_is_the_cheapest_that_has_time(tiers, minutes, may_batch, way):
    left = minutes and minutes * MINUTE
    assert choose_way(Tiers(**tiers), left, may_batch=may_batch) == way


@pytest.mark.parametrize(("needed", "wait"), [(0, 570), (100, 485), (590, 30), (700, 570)])
def test_slow_rates_shorten_the_wait_while_that_can_help(needed, wait):
    assert longest_wait(30 * MINUTE, 600 * MINUTE, needed * MINUTE) == wait * MINUTE


def test_a_model_has_its_own_tiers_or_its_providers(fleet, store):
    fleet.apply(SETTINGS)
    limits = read_applied(store).policy.provider("p")

    def cost(model, tier):
        return cost_of(Usage(input_tokens=10**6, model=model, tier=tier), limits, in_peak=False)

    assert [cost("m", "batch"), cost("m", "flex"), cost("old", "batch")] == [1, 1.5, Decimal("0.5")]
    assert cost("new", "batch") is None
    assert [limits.tiers_of(name).margin / MINUTE for name in ("m", "old", "new")] == [10, 10, 30]


def test_settings_price_flex_in_one_place(fleet, store):
    with pytest.raises(ValidationError, match="belongs in `tiers`"):
        fleet.apply(SETTINGS.replace("tiers = {", "dialect.tier_prices.flex = 0.5\ntiers = {", 1))
    fleet.apply(SETTINGS.replace("tiers = {", 'dialect = "openai"\ntiers = {', 1))
    assert read_applied(store).policy


def test_tiers_need_the_meter(fleet):
    with pytest.raises(ValidationError, match="need an `api`"):
        fleet.apply("[providers.p]\ntiers = { batch = 0.5 }")


@pytest.mark.parametrize(
    ("options", "hours"), [({}, 12), ({"by": "2h"}, 2), ({"deadline": "1h"}, 1), ({"by": 3600}, 1)]
)
def test_a_claim_knows_how_long_its_job_has(fleet, options, hours):
    fleet.apply(SETTINGS)
    fleet.add(target="h", args=["hi"], **options)
    assert fleet.claim()[0].by_in_ms == hours * 3_600_000
