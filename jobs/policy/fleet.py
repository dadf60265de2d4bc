"""What `apply` publishes: the limits, the handlers and how long things are kept."""

import json
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, model_validator

from lowtide.admission.entries import Entries, compile_entries, publish
from lowtide.admission.policy import Policy
from lowtide.admission.prices import check_prices
from lowtide.admission.tenants import set_at_run_time
from lowtide.base.errors import UsageError, did_you_mean
from lowtide.base.model import Name, PositiveDuration, Size
from lowtide.base.names import DEFAULT, current_user
from lowtide.base.units import to_micros, to_ms
from lowtide.jobs.policy.applied import read_applied
from lowtide.jobs.policy.handler_changes import describe_touched, follow, note_places
from lowtide.jobs.policy.handlers import Handler
from lowtide.jobs.policy.stray_keys import stray_keys
from lowtide.store import Store


class FleetPolicy(Policy):
    handlers: dict[Name, Handler] = Field(default_factory=dict)
    retention: PositiveDuration = timedelta(days=7)
    key_retention: PositiveDuration = timedelta(days=30)
    max_ended_jobs: Annotated[int, Field(ge=1, le=10**9)] = 100_000  # for each outcome
    max_ended_bytes: Size | None = None  # for all outcomes together
    max_backlog: Annotated[int, Field(ge=1, le=10**9)] = 5_000_000
    accept_data_loss: bool = False  # of a Redis with neither an append-only file nor a replica
    withheld: tuple[str, ...] = ()  # the variables that no pattern in a handler's `env` matches

    @model_validator(mode="after")
    def _check_providers(self) -> Self:
        for name, handler in self.handlers.items():
            for provider in (handler.provider, *handler.also_calls):
                if provider not in self.provider_names:
                    hint = did_you_mean(provider, self.provider_names)
                    raise UsageError(
                        f"handlers.{name}: there is no provider {provider!r}. {hint} "
                        f"A new one needs a table [providers.{provider}]."
                    )
            if handler.is_model_call and not self.provider(handler.provider).api:
                raise UsageError(
                    f"handlers.{name}: its calls go through the meter, so give it a provider "
                    'that has an `api`, like api = "deepseek".'
                )
        return self

    @model_validator(mode="after")
    def _check_spawns(self) -> Self:
        for name, handler in self.handlers.items():
            for child in sorted(set(handler.may_spawn) - self.handlers.keys()):
                hint = did_you_mean(child, self.handlers)
                raise UsageError(f"handlers.{name}.spawns: there is no handler {child!r}. {hint}")
        return self

    @model_validator(mode="after")
    def _check_pools(self) -> Self:
        plain = [name for name, handler in self.handlers.items() if handler.kind != "pool"]
        for name, handler in self.handlers.items():
            for member in handler.members if handler.kind == "pool" else ():
                if member not in plain:
                    hint = did_you_mean(member, plain)
                    raise UsageError(
                        f"handlers.{name}: {member!r} is no handler, or is a pool. {hint}"
                    )
        return self


def parse_document(document: str | None) -> FleetPolicy | None:
    """None if it is damaged, or has a setting that this version would not obey."""
    try:
        return FleetPolicy.model_validate(json.loads(document or ""))
    except (ValidationError, ValueError):
        return None


def apply(
    store: Store, policy: FleetPolicy, *, by: str | None = None, dry_run: bool = False
) -> list[str]:
    """Publish the policy in one step, and return what changes, a line for each setting."""
    check_prices(policy)
    for name in set_at_run_time(store, policy.tenants):
        raise UsageError(
            f"tenants.{name}: that tenant was set at run time. Take it out of the settings file, "
            f"or first run `lowtide tenant remove {name}`."
        )
    applied = read_applied(store)
    policy = _with_zone(policy, applied.policy)
    changes = _differences(applied.policy, policy)
    if not dry_run:
        for name, problem, fix in stray_keys(policy, policy.handlers):
            raise UsageError(f"handlers.{name}: {problem} {fix}")
        summary = "; ".join(changes)[:2000]
        entries = _compile(policy, applied.now)
        by = by or current_user()
        publish(store, entries, _document(policy), by=by, changes=summary)
        note_places(store, policy.handlers)  # The next `apply` may find this policy unreadable.
        follow(store, applied.handlers, policy.handlers)
    return changes


def consequences_of(store: Store, policy: FleetPolicy) -> list[str]:
    """What applying the policy would do to the jobs and the budgets, and what to do about it."""
    applied = read_applied(store)
    if not (old := applied.policy):
        return []
    gone = set(old.provider_names) - set(policy.provider_names)
    found = describe_touched(store, old.handlers, policy.handlers, gone)
    zone = _with_zone(policy, old).zone
    day, was = (applied.now.astimezone(z).date() for z in (zone, old.zone))
    budgets = [p.budget for p in policy.providers.values()]
    budgets += [t.budget for t in policy.tenants.values()]
    if day != was and any(budget.smallest is not None for budget in budgets):
        found.append(
            f"in {zone.key} it is {day}, so what was spent on {was} no longer counts against "
            "today's budgets. To avoid that, apply when both zones have the same date."
        )
    return found


def _with_zone(policy: FleetPolicy, applied: FleetPolicy | None) -> FleetPolicy:
    """A fleet keeps its zone until a file names another, since a new date means a new budget."""
    decides = applied if applied and not policy.timezone else policy
    return policy.model_copy(update={"timezone": decides.zone.key})


def extend(store: Store) -> None:
    """Compile the peak tables and zone offsets afresh, from the rules stored beside them."""
    applied = read_applied(store)
    if policy := applied.policy:
        entries = _compile(policy, applied.now)
        publish(store, entries, _document(policy), replaces=applied.revision)


def _settings(policy: FleetPolicy) -> dict[str, Any]:
    # Without defaults, so that `apply` lists only the settings that a person wrote.
    settings = policy.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    for name, handler in policy.handlers.items():
        settings["handlers"][name]["kind"] = handler.kind
    return settings


def _document(policy: FleetPolicy) -> str:
    return json.dumps(_settings(policy), separators=(",", ":"))


def _compile(policy: FleetPolicy, now: datetime) -> Entries:
    entries = compile_entries(policy, now)
    entries.settings |= {
        "retention_ms": to_ms(policy.retention),
        "key_retention_ms": to_ms(policy.key_retention),
        "max_ended_jobs": policy.max_ended_jobs,
        "max_ended_bytes": policy.max_ended_bytes,
        "max_backlog": policy.max_backlog,
        "moving_pools": [
            name for name, h in policy.handlers.items() if h.kind == "pool" and h.moves_jobs
        ],
    }
    for name, handler in policy.handlers.items():
        entries.scopes[f"handler:{name}"] = {
            "cost": None if handler.cost is None else to_micros(handler.cost),
            "max_cost": None if handler.max_cost is None else to_micros(handler.max_cost),
            "tokens": handler.tokens,
            "idempotent": handler.idempotent,
            "lock": handler.lock,
            "max_unreviewed": getattr(handler, "max_unreviewed", None),
            "is_remote": handler.is_remote,
            "others": handler.also_calls or None,
            "is_agent": handler.is_agent or None,
            "is_model_call": handler.is_model_call or None,
            "can_track": handler.can_track or None,
            "parks": dict.fromkeys(getattr(handler, "park", ()), True) or None,
        } | (
            {
                "members": handler.members,
                "moves": handler.moves_jobs,
                "is_ordered": handler.strategy == "ordered",
            }
            if handler.kind == "pool"
            else {"provider": handler.provider, "account": handler.account or DEFAULT}
        )
    return entries


def _differences(old: FleetPolicy | None, new: FleetPolicy) -> list[str]:
    before, after = dict(_flatten(_settings(old))) if old else {}, dict(_flatten(_settings(new)))
    lines = [f"- {key} = {value}" for key, value in before.items() if key not in after]
    for key, value in after.items():
        if key not in before:
            lines.append(f"+ {key} = {value}")
        elif before[key] != value:
            lines.append(f"~ {key} = {value} (was {before[key]})")
    return lines


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", json.dumps(value, ensure_ascii=False)
