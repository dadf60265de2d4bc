"""The policy in the form that the scripts read: a hash of small entries, and the peak tables."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from lowtide.admission.peaks import HORIZON, compile_table
from lowtide.admission.policy import Budget, Policy, Provider, Tenant
from lowtide.admission.prices import price_ratio
from lowtide.base.units import from_micros, to_micros, to_ms
from lowtide.base.zones import offsets
from lowtide.store import RAW, Script, Store, present

VERSION = "1"
EXTEND_AFTER = timedelta(days=30)

_APPLY = Script("admission/apply")
_READ_TENANT = Script("admission/read_tenant")
_MINUTE = timedelta(minutes=1)
_PER_MINUTE = {"requests_per_minute", "tokens_per_minute"}


@dataclass
class Entries:
    """`settings` and `scopes` are open, so that a higher layer can add what its scripts need."""

    settings: dict[str, Any]
    scopes: dict[str, dict[str, Any]]
    tables: dict[str, bytes]
    providers: list[str]


def compile_entries(policy: Policy, now: datetime) -> Entries:
    zone = policy.zone
    # A day back, in case the clock steps back after a failover.
    first_minute = int(now.timestamp() // 60 - 1440) // 8 * 8
    minutes = HORIZON // _MINUTE
    entries = Entries(
        settings={
            "lease_ms": to_ms(policy.lease),
            "offsets": _offsets(zone, now - timedelta(days=2), now + HORIZON),
            "extend_at_ms": to_ms(now + EXTEND_AFTER),
            "budgeted_tenants": [
                name for name, t in policy.tenants.items() if t.budget.smallest is not None
            ][:101],  # one more than `status` lists, so that it knows of the rest
        },
        scopes={f"tenant:{name}": tenant_entry(tenant) for name, tenant in policy.tenants.items()},
        tables={},
        providers=policy.provider_names,
    )
    for name in policy.provider_names:
        provider = policy.provider(name)
        entry = _provider(provider) | {"is_listed": name in policy.providers}
        if rules := provider.dear_hours:
            entries.tables[name] = compile_table(rules, zone.key, first_minute, minutes)
            margin_ms = to_ms(rules.margin)
            table = {"first": first_minute, "minutes": minutes, "margin_ms": margin_ms}
            entry["peak"] = table if provider.peak else table | {"is_for_prices": True}
        entries.scopes[f"provider:{name}"] = entry
        for model, own in provider.models.items():
            entries.scopes[f"model:{name}:{model}"] = own.model_dump(include=_PER_MINUTE)
        for account, limits in provider.accounts.items():
            entries.scopes[f"account:{name}:{account}"] = {"concurrency": limits.concurrency}
    return entries


def publish(
    store: Store,
    entries: Entries,
    document: str,
    *,
    by: str | None = None,
    changes: str | None = None,
    replaces: str | None = None,
) -> None:
    """Replace the policy in one step, or only if the revision `replaces` is still in force."""
    fields = {
        "version": VERSION,
        "revision": _digest(document)[:16],
        "document": document,
        **{scope: seal(entry) for scope, entry in entries.scopes.items()},
    }
    # The count shows when an entry has gone missing.
    fields["fleet"] = seal(entries.settings | {"fields": len(fields) + 1})
    store.run(
        _APPLY,
        {
            "fields": fields,
            "providers": entries.providers,
            "tables": list(entries.tables),
            RAW: list(entries.tables.values()),
            "by": by,
            "changes": changes,
            "replaces": replaces,
        },
    )


def tenant_entry(tenant: Tenant) -> dict[str, Any]:
    return tenant.model_dump(exclude={"budget"}) | _budget(tenant.budget)


def _provider(provider: Provider) -> dict[str, Any]:
    entry = provider.model_dump(include={"qps", "burst", "concurrency", "poll_qps", *_PER_MINUTE})
    if provider.api:
        entry["is_metered"] = True
    if ratio := price_ratio(provider):
        entry["peak_ratio"] = float(ratio)
    if provider.default_cost is not None:
        entry["default_cost"] = to_micros(provider.default_cost)
    if breaker := provider.breaker:
        entry["breaker"] = breaker.model_dump(exclude={"cooldown", "slow_after"})
        entry["breaker"]["cooldown_ms"] = to_ms(breaker.cooldown)
        if breaker.slow_after:
            entry["breaker"]["slow_ms"] = to_ms(breaker.slow_after)
    return entry | _budget(provider.budget)


def _budget(budget: Budget) -> dict[str, int]:
    return {period: to_micros(limit) for period, limit in budget if limit is not None}


def _offsets(zone: ZoneInfo, start: datetime, end: datetime) -> list[tuple[int, int]]:
    """In milliseconds, as the scripts count."""
    first, last = (int(moment.timestamp()) // 60 for moment in (start, end))
    return [(minute * 60_000, offset * 60_000) for minute, offset in offsets(zone, first, last)]


def seal(entry: Mapping[str, Any]) -> str:
    """Its JSON after a checksum, by which the scripts know a damaged entry."""
    text = json.dumps(present(entry), separators=(",", ":"))
    return _digest(text)[:8] + text


def _digest(text: str) -> str:
    return hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()


def read_limits(store: Store, name: str) -> Tenant:
    """Those in force for a tenant: its own, or else those of "*". Damaged ones read as empty."""
    return limits_of(store.run(_READ_TENANT, {"name": name}) or {})


def limits_of(entry: Mapping[str, Any]) -> Tenant:
    """The reverse of `tenant_entry`."""
    money = {name: from_micros(entry[name]) for name in Budget.model_fields if name in entry}
    counts = {name: entry[name] for name in Tenant.model_fields if name in entry}
    return Tenant(budget=Budget(**money), **counts)
