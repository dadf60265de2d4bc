"""Tenants that are set at run time. They are stored apart from the policy that `apply` replaces."""

from collections.abc import Collection

from lowtide.store import Store, keys


def set_at_run_time(store: Store, names: Collection[str]) -> list[str]:
    """Those of these tenants that are."""
    if not names:
        return []
    with store.errors():
        scores = store.redis.zmscore(keys.TENANT_NAMES, list(names))
    return [name for name, score in zip(names, scores, strict=True) if score is not None]
