"""The keys of metered providers. Only the meter uses them, whichever provider a job names."""

import os
import threading
from collections.abc import Mapping

from lowtide.admission.policy import Policy

_hidden: dict[str, str] = {}
_hidden_for: Policy | None = None
_hiding = threading.Lock()


def read(name: str) -> str | None:
    """A variable of the worker's, even if it is hidden from the jobs in its threads."""
    with _hiding:
        return os.environ.get(name, _hidden.get(name))


def of(policy: Policy) -> dict[str, str]:
    """By the names of their variables."""
    return {name: (read(name) or "").strip() for name in policy.key_variables}


def without(variables: Mapping[str, str], policy: Policy) -> dict[str, str]:
    """It goes by the values, since a key may stand under a second name, or in a header."""
    if not variables:
        return {}
    keys = [key for key in of(policy).values() if key]
    return {
        name: value for name, value in variables.items() if not any(_holds(value, k) for k in keys)
    }


def hide(policy: Policy) -> None:
    """Takes them out of this process's environment, which the jobs in its threads share."""
    global _hidden_for
    if policy is _hidden_for:
        return
    with _hiding:
        everything = {**_hidden, **os.environ}
    shown = without(everything, policy)
    with _hiding:
        for name in everything.keys() - shown.keys():
            _hidden[name] = os.environ.pop(name, everything[name])
        for name in _hidden.keys() & shown.keys():
            os.environ.setdefault(name, _hidden.pop(name))
        _hidden_for = policy


def put_back() -> None:
    hide(Policy())


def _holds(value: str, key: str) -> bool:
    """A local server's key may be a word like "none", which other values hold by chance."""
    return key in value if len(key) >= 16 else key == value.strip()
