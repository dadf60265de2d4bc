"""Remote jobs, which are submitted once and polled many times: what their handlers are made of."""

import base64
import inspect
import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, Generic, TypeVar

from lowtide.base.errors import LowtideError
from lowtide.jobs.in_job.call import import_object
from lowtide.jobs.in_job.reporting import parse_wait

Handle = TypeVar("Handle")


@dataclass(frozen=True)
class Pending(Generic[Handle]):
    """The provider is at work. `handle` is any JSON, and is what the next call gets."""

    handle: Handle
    poll_in: str | float | timedelta | None = None  # None: the handler's `poll_every`


@dataclass(frozen=True)
class Done:
    result: Any = None


@dataclass(frozen=True)
class Failed:
    """The provider said that the job failed, or that it will not take it."""

    error: str


class NotSent(LowtideError):
    """Raise it from `submit` if nothing can have reached the provider."""


class Remote(ABC, Generic[Handle]):
    """Any worker may make any of the calls, so keep what the next one needs in the handle."""

    @abstractmethod
    def submit(self, key: str, /, *args: Any, **kwargs: Any) -> Pending[Handle] | Done | Failed:
        """Start the job. `key` is the same on every attempt: send it as the idempotency key.

        An exception leaves the job unknown, unless it is NotSent, RateLimited, OutOfCredit or
        BadCredentials.
        """

    @abstractmethod
    def query(self, handle: Handle, /) -> Pending[Handle] | Done | Failed:
        """Ask how the job is doing. After an exception it is asked again later."""

    def cancel(self, handle: Handle, /) -> None:
        """Stop the job at the provider, if that is possible."""
        raise NotImplementedError


def step(path: str, method: str, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Make one call, as a job's function would be called, and say in JSON what came of it."""
    try:
        remote = _instance(path)
    except Exception as error:
        return {"not_sent": f"cannot load {path}: {type(error).__name__}: {error}", "unloaded": 1}
    try:
        inspect.signature(getattr(remote, method)).bind(*args, **kwargs)
    except TypeError as error:
        return {"not_sent": f"{path}.{method} does not take these arguments: {error}"}
    try:
        if method != "cancel":
            return _describe(getattr(remote, method)(*args, **kwargs))
        if can_cancel := type(remote).cancel is not Remote.cancel:
            remote.cancel(*args)
        return {"is_canceled": can_cancel}
    except NotSent as error:
        return {"not_sent": str(error) or "nothing was sent"}


@cache
def _instance(path: str) -> Remote[Any]:
    kind = import_object(path)
    if not (isinstance(kind, type) and issubclass(kind, Remote)):
        raise TypeError("it is not a subclass of lowtide.remote.Remote")
    return kind()


def _describe(answer: Any) -> dict[str, Any]:
    match answer:
        case Pending(handle, poll_in) if handle is not None:
            # Encoded, or masking the handler's variables could cut a URL out of it.
            sealed = base64.b64encode(json.dumps(handle, allow_nan=False).encode()).decode()
            return {"handle": sealed, "poll_in_s": None if poll_in is None else parse_wait(poll_in)}
        case Done(result):
            return {"result": result}
        case Failed(error):
            return {"error": str(error)}
    raise TypeError(f"expected Pending with a handle, Done or Failed, but got {answer!r:.80}")
