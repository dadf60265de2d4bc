"""The name under which a function travels to its worker."""

import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from lowtide.base.errors import UsageError


def path_of(function: Callable[..., Any]) -> str:
    """The dotted path from which a worker gets this very function. Raises UsageError if none."""
    owner = getattr(function, "__self__", None)
    is_bound = owner is not None and not isinstance(owner, type | ModuleType)
    if is_bound or not hasattr(function, "__qualname__"):
        raise UsageError(f"A worker cannot import {function!r:.80}. Pass a plain function.")
    module, name = function.__module__, function.__qualname__
    if isinstance(owner, type):  # An inherited classmethod is named after its base class.
        module, name = owner.__module__, f"{owner.__qualname__}.{function.__name__}"
        is_other = getattr(owner, function.__name__, None) != function
    else:  # A wrapper is named after what it wraps, which may still hold that name.
        named = getattr(sys.modules.get(module), name, function)
        is_other = named is not function and named is inspect.unwrap(
            function, stop=lambda inner: inner is named
        )
    if is_other:
        raise UsageError(
            f"A worker would import {module}.{name}, which is not {function!r:.80}. "
            'Pass its dotted path as text, like "myapp.ocr".'
        )
    return f"{module}.{name}"
