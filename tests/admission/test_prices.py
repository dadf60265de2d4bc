"""What tokens cost where the settings leave something out."""

import tomllib
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from lowtide import UsageError
from lowtide.admission.policy import Policy, Provider
from lowtide.admission.prices import check_prices, cost_of
from lowtide.admission.usage import Usage
from tests.support import ROOT
from tests.support.calls import admit

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
MILLION = 10**6
FLASH = {"input": "0.15", "cached": "0.003", "output": "0.60"}


def cost(limits, *, in_peak=False, **used):
    return cost_of(Usage(**used), Provider(**limits), in_peak=in_peak)


def test_a_write_to_the_cache_has_its_surcharge_unless_the_price_says_otherwise():
    used = {"input_tokens": 0, "cache_write_tokens": MILLION, "long_cache_write_tokens": MILLION}
    price = {"input": 1, "output": 10}
    assert cost({"price": price}, **used) == Decimal("3.25")
    assert cost({"price": price | {"cache_write": 1, "long_cache_write": 1}}, **used) == 2


def test_tokens_without_a_price_are_not_free():
    limits = {"price": {"input": 1}}
    assert cost(limits, input_tokens=MILLION) == 1
    assert cost(limits, input_tokens=1000, output_tokens=5 * MILLION) is None
    assert cost(limits, tokens=MILLION) is None
    assert cost({"price": {"peak_ratio": 2}}, input_tokens=MILLION) is None
    with pytest.raises(UsageError, match="provider p: a price has no `output`"):
        check_prices(Policy(**tomllib.loads("[providers.p.models.m]\nprice = { input = 1 }")))


def test_a_dearer_model_is_not_charged_its_providers_one_price():
    def both(model, api="deepseek", **limits):
        limits |= {"api": api, "price": FLASH}
        return cost(limits, input_tokens=MILLION, output_tokens=MILLION, model=model)

    assert both("gpt-5.5", api="openai") > 30
    assert "genai-prices" in str(PROJECT["dependencies"])  # so in every installation
    assert both("deepseek-v4-pro") == both("claude-opus-5-6") == Decimal("2.64")
    assert both("deepseek-flash") == Decimal("0.75")
    assert both("deepseek-v4-pro", models={"deepseek-v4-pro": {"price": FLASH}}) == Decimal("0.75")


@pytest.mark.parametrize("price", ["published", FLASH])
@pytest.mark.parametrize(("day", "expected"), [(9, "0.75"), (12, "1.50")], ids=["Sat", "Tue"])
def test_a_known_api_brings_its_dear_hours_but_keeps_nothing_waiting(
    fleet, store, clock, price, day, expected
):
    clock.set(datetime(2027, 1, day, 2, tzinfo=UTC))  # 10:00 in Beijing
    fleet.apply('[providers.p]\napi = "deepseek"')
    in_peak = admit(store, "call", 1)["grant"]["in_peak"]
    used = {"input_tokens": MILLION, "output_tokens": MILLION, "model": "deepseek-flash"}
    assert cost({"api": "deepseek", "price": price}, in_peak=in_peak, **used) == Decimal(expected)
    fleet.add()
    assert len(fleet.claim()) == 1


@pytest.mark.parametrize(
    ("address", "model", "given", "expected"),
    [
        ("https://api.x.ai/v1", "m", None, 128_000),
        ("https://gateway.example/v1", "x-ai/grok-5", None, 128_000),
        ("https://gateway.example/v1", "m", None, None),
        ("https://gateway.example/v1", "m", "siliconflow", 32_768),
        ("https://api.x.ai/v1", "m", {"reasoning_beyond_limit": 0}, 0),
        ("https://api.x.ai/v1", "own", {"reasoning_beyond_limit": 0}, 7),
    ],
)
def test_a_dialect_goes_by_settings_then_address_then_name(address, model, given, expected):
    models = {"own": {"dialect": {"reasoning_beyond_limit": 7}}}
    limits = Provider(api={"openai": address}, dialect=given, models=models)
    assert limits.dialect_of(model).reasoning_beyond_limit == expected
