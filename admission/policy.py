"""The limits that every worker obeys. A limit that is left out is no limit."""

import re
from datetime import timedelta
from decimal import Decimal
from functools import cache, cached_property
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from lowtide.admission.dialects import Dialect, GivenDialect, usual_dialect
from lowtide.admission.peaks import PeakRules
from lowtide.admission.presets import APIS, PRESETS
from lowtide.admission.tiers import Tiers
from lowtide.base.errors import UsageError
from lowtide.base.model import Model, Money, Name, PositiveDuration, Url, Variable, ZoneName
from lowtide.base.names import DEFAULT, check_name
from lowtide.base.zones import host_zone

ANY = "*"


def _check_positive(limit: float) -> float:
    if limit <= 0:
        raise UsageError(f"with {limit:g}, no job could start. Use more, or `lowtide pause`.")
    return limit


Count = Annotated[int, Field(le=10**12), AfterValidator(_check_positive)]
PerSecond = Annotated[float, AfterValidator(_check_positive), Field(ge=1e-6, le=1e9)]
NameOrAny = Annotated[str, AfterValidator(lambda name: name if name == ANY else check_name(name))]


class Budget(Model):
    daily: Money | None = None
    monthly: Money | None = None

    @property
    def smallest(self) -> Decimal | None:
        daily, monthly = self.daily, self.monthly
        return monthly if daily is None else daily if monthly is None else min(daily, monthly)


class Price(Model):
    """Off-peak prices for a million tokens."""

    input: Money | None = None  # None: such tokens cannot be priced
    cached: Money | None = None  # None: the price of input
    output: Money | None = None  # None: as when `input` is left out
    peak_ratio: Annotated[Decimal, Field(gt=0, le=1000)] | None = None
    cache_write: Money | None = None  # None: 1.25 times the price of input
    long_cache_write: Money | None = None  # for an hour or more; None: twice that of input
    web_search: Money | None = None  # for one search, not for a million
    published: bool = False  # list prices, in place of those above

    @model_validator(mode="after")
    def _check_published(self) -> Self:
        if self.published and self.model_fields_set - {"published", "peak_ratio"}:
            raise UsageError("give either published prices or your own.")
        return self


def _price_by_name(given: Any) -> Any:
    if isinstance(given, str | int | float) and given != "published":
        raise UsageError('write "published", or a table like { input = 0.15, output = 0.60 }.')
    return {"published": True} if given == "published" else given


AnyPrice = Annotated[Price | None, BeforeValidator(_price_by_name)]
PerMinute = Count | None


class Api(Model):
    """Where the meter sends a provider's calls. Each address is that SDK's base URL."""

    openai: Url | None = None
    anthropic: Url | None = None
    key_env: Variable | None = None  # None: the provider asks for no key

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, given: Any) -> Any:
        if isinstance(given, str) and given not in APIS:
            raise UsageError(
                f"name one of {', '.join(APIS)}, or write a table like "
                '{ openai = "https://host/v1", key_env = "MY_KEY" }.'
            )
        return APIS[given] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_addresses(self) -> Self:
        if not self.addresses:
            raise UsageError('give an address, like openai = "https://host/v1".')
        if any(re.search(r"[@?#\s]", url) for url in self.addresses.values()):
            # Not echoed, nor stored in Redis: this is where a key would stand.
            raise UsageError("an address has no password, query or space. Use `key_env` for a key.")
        return self

    @cached_property
    def addresses(self) -> dict[str, str]:
        """By the name of the SDK that speaks to each."""
        both = {"openai": self.openai, "anthropic": self.anthropic}
        return {sdk: url.rstrip("/") for sdk, url in both.items() if url}

    @cached_property
    def preset(self) -> str | None:
        """The name of the provider that these addresses are known to belong to."""
        own = set(self.addresses.values())
        return next((name for name, api in APIS.items() if own & set(api.values())), None)


class ModelLimits(Model):
    """One model's own price and limits, within those of its provider."""

    price: AnyPrice = None
    requests_per_minute: Count | None = None
    tokens_per_minute: Count | None = None
    context_window: Count | None = None  # bounds a call whose input we cannot see
    max_output: Count | None = None  # bounds a call that names no limit
    dialect: GivenDialect | None = None
    tiers: Tiers | None = None  # in the place of its provider's


class Breaker(Model):
    """Opens when `failure_rate` of the last `window` jobs failed, were slow or became unknown."""

    failure_rate: Annotated[float, Field(gt=0, le=1)] = 0.5
    window: Annotated[int, Field(ge=1, le=1000)] = 20
    min_jobs: Annotated[int, Field(ge=1)] = 5
    cooldown: PositiveDuration = timedelta(minutes=1)
    slow_after: PositiveDuration | None = None
    closes: Literal["by_probe", "by_hand"] = "by_probe"

    @model_validator(mode="after")
    def _check_window(self) -> Self:
        if self.min_jobs > self.window:
            raise UsageError(
                f"min_jobs is {self.min_jobs} but the window holds {self.window}, "
                "so the breaker could never open. Lower min_jobs."
            )
        return self


class Account(Model):
    concurrency: Count | None = None


class Tenant(Model):
    concurrency: Count | None = None
    budget: Budget = Field(default_factory=Budget)
    requests_per_minute: PerMinute = None
    tokens_per_minute: PerMinute = None


class Provider(Model):
    qps: PerSecond | None = None
    burst: Annotated[Count, Field(le=10**9)] = 1
    concurrency: Count | None = None
    tokens_per_minute: Count | None = None
    poll_qps: PerSecond | None = None
    budget: Budget = Field(default_factory=Budget)
    default_cost: Money | None = None
    price: AnyPrice = None
    peak: PeakRules | None = None
    breaker: Breaker | None = None
    accounts: dict[NameOrAny, Account] = Field(default_factory=dict)
    requests_per_minute: PerMinute = None
    api: Api | None = None
    dialect: GivenDialect | None = None
    tiers: Tiers | None = None
    allow_fields: tuple[str, ...] = ()  # that the meter passes although it cannot price them
    models: dict[str, ModelLimits] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _name_misplaced_settings(cls, given: Any) -> Any:
        if isinstance(given, dict) and "max_cost" in given:
            raise UsageError("`max_cost` belongs to a handler or a job. A provider has a `budget`.")
        return given

    @model_validator(mode="after")
    def _check_tiers(self) -> Self:
        if not self.api and (self.tiers or any(model.tiers for model in self.models.values())):
            raise UsageError("`tiers` are for calls through the meter, so they need an `api`.")
        return self

    def listed_model(self, name: str | None) -> str | None:
        """The entry of `models` that a model goes by: its name, or that without its date."""
        if name and self.models and name not in self.models:
            name = re.sub(r"-\d{4}-?\d\d-?\d\d$", "", name)
        return name if name in self.models else None

    @property
    def addresses(self) -> tuple[str, ...]:
        return tuple(self.api.addresses.values()) if self.api else ()

    @property
    def prices(self) -> list[Price]:
        """Its own, and those of its models."""
        prices = [self.price, *(model.price for model in self.models.values())]
        return [price for price in prices if price]

    @property
    def dear_hours(self) -> PeakRules | None:
        """When the peak price applies, whether or not jobs wait for it to end."""
        if not self.peak and self.api and self.api.preset in PRESETS:
            return PeakRules(preset=self.api.preset)
        return self.peak

    def tiers_of(self, model: str | None) -> Tiers | None:
        own = self.models[listed].tiers if (listed := self.listed_model(model)) else None
        if own and self.tiers and not own.own_margin:
            return own.model_copy(update={"own_margin": self.tiers.own_margin})
        return own or self.tiers

    def dialect_of(self, model: str) -> Dialect:
        dialect, listed = usual_dialect(self.addresses, model), self.listed_model(model)
        for given in (self.dialect, self.models[listed].dialect if listed else None):
            dialect = given.over(dialect) if given else dialect
        return dialect


class Policy(Model):
    lease: PositiveDuration = timedelta(seconds=15)
    timezone: ZoneName | None = None  # `apply` keeps the fleet's, or else takes its host's
    providers: dict[Name, Provider] = Field(default_factory=dict)
    tenants: dict[NameOrAny, Tenant] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_lease(self) -> Self:
        if self.lease < timedelta(seconds=1):
            raise UsageError("lease: under 1s, healthy jobs would be taken for lost. Use more.")
        return self

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.timezone or host_zone())

    @property
    def provider_names(self) -> list[str]:
        """The listed providers, and the one for jobs that name none."""
        return list(dict.fromkeys([*self.providers, DEFAULT]))

    # A worker asks for these two at each job.
    @cached_property
    def metered(self) -> frozenset[str]:
        """The providers whose calls pass the meter."""
        return frozenset(name for name, limits in self.providers.items() if limits.api)

    @cached_property
    def key_variables(self) -> dict[str, str]:
        """Those that hold a metered provider's key, each with that provider's name."""
        apis = {name: limits.api for name, limits in self.providers.items()}
        return {api.key_env: name for name, api in apis.items() if api and api.key_env}

    def provider(self, name: str) -> Provider:
        return self.providers.get(name) or _unlisted()

    def tenant(self, name: str) -> Tenant:
        return self.tenants.get(name) or self.tenants.get(ANY) or Tenant()


@cache
def _unlisted() -> Provider:
    """Made once, since a worker asks for each job's provider."""
    return Provider()
