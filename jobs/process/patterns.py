"""The variables that a pattern in a handler's `env` gives. What is lowtide's own must be named."""

import os
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase

from lowtide.jobs.model.secrets import SHORTEST_SECRET
from lowtide.jobs.policy.handlers import Handler


def is_pattern(name: str) -> bool:
    return "*" in name


def matching(listed: Iterable[str], names: Iterable[str]) -> list[str]:
    patterns = list(filter(is_pattern, listed))
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def matched_variables(
    listed: Collection[str], own_variables: Iterable[str], handlers: Mapping[str, Handler]
) -> dict[str, str]:
    """Never one of `own_variables` or that a handler withholds, nor one with such a value."""
    if not any(map(is_pattern, listed)):
        return {}
    present, withheld = dict(os.environ), {"LOWTIDE_REDIS_URL", *own_variables}
    for handler in handlers.values():
        withheld.update(handler.withheld)
    values = (present.get(name, "").strip() for name in withheld)
    secrets = [value for value in values if len(value) >= SHORTEST_SECRET]
    return {
        name: present[name]
        for name in matching(listed, present.keys() - withheld)
        if not (name.startswith("LOWTIDE_") or any(secret in present[name] for secret in secrets))
    }
