"""Where a policy's budgets and caps would not do what their owner expects."""

from collections.abc import Iterator
from dataclasses import dataclass

from lowtide.admission.policy import Provider
from lowtide.base.text import first_few
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.policy.handlers import Handler
from lowtide.jobs.policy.stray_keys import stray_keys


@dataclass(frozen=True)
class MoneyWarning:
    subject: str
    detail: str
    fix: str

    def __str__(self) -> str:
        return f"{self.subject}: {self.detail} {self.fix}".rstrip()


def money_warnings(policy: FleetPolicy) -> Iterator[MoneyWarning]:
    has_tenant_budget = any(t.budget.smallest is not None for t in policy.tenants.values())
    for name in policy.provider_names:
        provider = policy.provider(name)
        handlers: dict[str, Handler] = {
            handler_name: handler
            for handler_name, handler in policy.handlers.items()
            if handler.provider == name and not handler.is_pool
        }
        if name not in policy.providers and not handlers:
            continue
        budget = "a tenant's budget" if has_tenant_budget else None
        budget = "its budget" if provider.budget.smallest is not None else budget
        for detail, fix in [*_without_price(provider, handlers, budget), *_without_meter(provider)]:
            yield MoneyWarning(f"provider {name}", detail, fix)

    for name, detail, fix in stray_keys(policy, policy.handlers):
        yield MoneyWarning(f"handler {name}", detail, fix)

    limited = [name for name, tenant in policy.tenants.items() if tenant.requests_per_minute]
    if limited and not any(provider.api for provider in policy.providers.values()):
        detail = "Only permits obey `requests_per_minute`, since no provider is metered."
        yield MoneyWarning(_named("tenant", limited), detail, "Give the providers an `api`.")


def _without_price(
    provider: Provider, handlers: dict[str, Handler], budget: str | None
) -> Iterator[tuple[str, str]]:
    capped = [name for name, handler in handlers.items() if handler.max_cost is not None]
    if provider.prices or not (budget or capped):
        return
    cap = budget or f"the `max_cost` of {_named('handler', capped)}"
    if provider.api:
        detail = f"It has no `price`, so the meter refuses every call under {cap}."
    elif budget:
        detail = f"It has no `price`, so {cap} counts only estimates, unless jobs report a cost."
    else:
        detail = f"It has no `price`, so {cap} stops only jobs that report a cost."
    yield detail, 'Set price = "published", or a table like { input = 0.15, output = 0.60 }.'


def _without_meter(provider: Provider) -> Iterator[tuple[str, str]]:
    if provider.api:
        return
    if provider.requests_per_minute or any(m.requests_per_minute for m in provider.models.values()):
        yield (
            "Only permits obey `requests_per_minute`, since it is not metered.",
            "Give it an `api`, or limit launches with `qps`.",
        )


def _named(noun: str, names: list[str]) -> str:
    return f"{noun}{'s' * (len(names) > 1)} {first_few(names)}"
