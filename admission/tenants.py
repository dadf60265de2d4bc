"""Tenants that are set at run time. They are stored apart from the policy that `apply` replaces."""

from collections.abc import Collection, Mapping
from typing import Any

from lowtide.admission.policy import Budget, Tenant
from lowtide.base.units import from_micros
from lowtide.store import Script, Store, keys

_READ = Script("admission/read_tenant")


def read_limits(store: Store, name: str) -> Tenant:
    """Those in force for a tenant: its own, or else those of "*". Damaged ones read as empty."""
    return limits_of(store.run(_READ, {"name": name}) or {})


def limits_of(entry: Mapping[str, Any]) -> Tenant:
    """The reverse of `entries.tenant_entry`."""
    money = {name: from_micros(entry[name]) for name in Budget.model_fields if name in entry}
    counts = {name: entry[name] for name in Tenant.model_fields if name in entry}
    return Tenant(budget=Budget(**money), **counts)


def set_at_run_time(store: Store, names: Collection[str]) -> list[str]:
    """Those of these tenants that are."""
    if not names:
        return []
    with store.errors():
        scores = store.redis.zmscore(keys.TENANT_NAMES, list(names))
    return [name for name, score in zip(names, scores, strict=True) if score is not None]
