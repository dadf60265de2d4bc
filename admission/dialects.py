"""How providers that speak one format differ in what a call can cost."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from lowtide.base.errors import UsageError
from lowtide.base.model import Model, Name


class Dialect(Model):
    """What is left out is taken from the provider's address, or else from the model's name."""

    like: str | None = None  # a known provider, whose dialect comes first
    # The field of a chat's limit on output. None: the one that the client chose.
    limit_field: Literal["max_tokens", "max_completion_tokens"] | None = None
    # The most tokens of reasoning that can be billed on top of that limit.
    reasoning_beyond_limit: Annotated[int, Field(ge=0, le=10**9)] | None = None
    # Whether a reply's `usage.cost` is the whole bill, in the currency of the budgets.
    states_cost: bool | None = None
    # The price of each tier that a reply may name, as a multiple of the standard one. Settings
    # price the cheaper ways in `tiers`, so flex is here only for the providers that are known.
    tier_prices: dict[Name, Annotated[Decimal, Field(gt=0, le=1000)]] | None = None

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, given: Any) -> Any:
        given = {"like": given} if isinstance(given, str) else given
        like = given.get("like") if isinstance(given, dict) else None
        if like is not None and str(like) not in _PRESETS:
            raise UsageError(
                f"name one of {', '.join(_PRESETS)}, or write a table like "
                '{ limit_field = "max_tokens" }.'
            )
        return given

    def over(self, other: "Dialect") -> "Dialect":
        if self.like:
            other = Dialect.model_validate(_PRESETS[self.like]).over(other)
        prices = {"tier_prices": (other.tier_prices or {}) | (self.tier_prices or {})}
        return other.model_copy(update=self.model_dump(exclude_none=True) | prices)


def _check_given(dialect: Dialect) -> Dialect:
    for name in {"batch", "flex"}.intersection(dialect.tier_prices or ()):
        raise UsageError(f"the price of {name} belongs in `tiers`, like tiers.{name} = 0.5.")
    return dialect


GivenDialect = Annotated[Dialect, AfterValidator(_check_given)]


_HALF_PRICE_FLEX = {"tier_prices": {"flex": "0.5"}}
_PRESETS: dict[str, dict[str, Any]] = {
    # DeepSeek ignores the newer name of the limit without a word.
    "deepseek": {"limit_field": "max_tokens"},
    "gemini": _HALF_PRICE_FLEX,
    "groq": {"tier_prices": {"flex": 1}},
    "openai": {"limit_field": "max_completion_tokens", **_HALF_PRICE_FLEX},
    "openrouter": {"states_cost": True},
    "siliconflow": {"limit_field": "max_tokens", "reasoning_beyond_limit": 32_768},
    "xai": {"reasoning_beyond_limit": 128_000},
}
_HOSTS = {
    "api.deepseek.com": "deepseek",
    "generativelanguage.googleapis.com": "gemini",
    "api.groq.com": "groq",
    "api.openai.com": "openai",
    "openrouter.ai": "openrouter",
    "api.siliconflow.cn": "siliconflow",
    "api.siliconflow.com": "siliconflow",
    "api.x.ai": "xai",
}
_OPENAIS = re.compile(r"gpt-(?!oss)|o\d")


@lru_cache(maxsize=256)
def usual_dialect(addresses: tuple[str, ...], model: str) -> Dialect:
    """That of a known address, over what the model's name suggests."""
    name = _bare_name(model)
    guessed: dict[str, Any] = {}
    if name.startswith("deepseek"):
        guessed = _PRESETS["deepseek"]
    elif name.startswith("grok") and "non-reasoning" not in name:
        guessed = _PRESETS["xai"]
    elif is_openais(model):  # A gateway may know only the older field, so the client's stays.
        guessed = _HALF_PRICE_FLEX
    for host in (urlsplit(address).hostname for address in addresses):
        if host in _HOSTS:
            guessed = guessed | _PRESETS[_HOSTS[host]]
    return Dialect.model_validate(guessed)


def is_openais(model: str) -> bool:
    return bool(_OPENAIS.match(_bare_name(model)))


def _bare_name(model: str) -> str:
    """Without the maker, which a gateway puts in front."""
    return model.lower().rpartition("/")[2]
