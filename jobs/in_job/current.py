"""A job's view of itself. It asks its worker, never Redis, and so has only its own rights."""

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any

from lowtide.base.errors import LowtideError, RedisUnavailable, UsageError
from lowtide.base.names import dotted_path
from lowtide.jobs.in_job import reporting
from lowtide.jobs.in_job.link import Link, LoopbackLink
from lowtide.jobs.in_job.naming import path_of
from lowtide.jobs.in_job.permit import Permit
from lowtide.jobs.in_job.typed import signature_if_typed

LINK_VARIABLE = "LOWTIDE_LINK"
_RETRY_S = 0.5


@dataclass(frozen=True)
class MeterAccess:
    """For each SDK, the arguments that send its calls through the meter: `OpenAI(**api.openai)`."""

    _by_sdk: dict[str, dict[str, Any]] = field(repr=False)
    _whose: str = "The job's provider"

    @property
    def openai(self) -> dict[str, Any]:
        return self._arguments("openai")

    @property
    def anthropic(self) -> dict[str, Any]:
        return self._arguments("anthropic")

    def _arguments(self, sdk: str) -> dict[str, Any]:
        if sdk not in self._by_sdk:
            raise UsageError(f"{self._whose} has no `api` for the {sdk} SDK. Give it one.")
        return dict(self._by_sdk[sdk])


class Board(MutableMapping[str, Any]):
    """JSON values that a whole family can read and write. The last write to a name wins."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def __getitem__(self, name: str) -> Any:
        return self._read()[name]

    def __setitem__(self, name: str, value: Any) -> None:
        try:
            text = json.dumps(value, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise UsageError(f"A value on the board must be JSON: {error}") from None
        _ask_through_outage(self._link, "write_board", name=name, text=text)

    def __delitem__(self, name: str) -> None:
        if not _ask_through_outage(self._link, "write_board", name=name, text=None):
            raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._read())

    def __len__(self) -> int:
        return len(self._read())

    def __repr__(self) -> str:
        return repr(self._read())

    def _read(self) -> dict[str, Any]:
        return dict(_ask_through_outage(self._link, "read_board"))


@dataclass(frozen=True)
class CurrentJob:
    id: str
    tenant: str
    attempt: int
    api: MeterAccess = field(repr=False)  # for each SDK, the first provider that speaks to it
    apis: Mapping[str, MeterAccess] = field(repr=False)  # by provider
    _link: Link = field(repr=False)

    @property
    def is_canceled(self) -> bool:
        """Whether it was canceled or has timed out. A plain function in a thread must look here."""
        return bool(self._link.ask("is_canceled"))

    @property
    def metadata(self) -> dict[str, Any]:
        """What it was submitted with."""
        return dict(self._link.ask("metadata"))

    @property
    def inputs(self) -> list[Any]:
        """The results of its children, or of the jobs of `after`, in order. A failure's is None."""
        results: list[Any] = []
        while page := _ask_through_outage(self._link, "inputs", skipped=len(results)):
            results += page
        return results

    @property
    def board(self) -> Board:
        return Board(self._link)

    def progress(
        self, done: float | None = None, total: float | None = None, note: str = ""
    ) -> None:
        """Say how far it has got, for `show`, the API and the page. It never raises."""
        with suppress(LowtideError, TypeError, ValueError, OverflowError):
            done, total = (None if number is None else float(number) for number in (done, total))
            self._link.ask("progress", done=done, total=total, note=str(note)[:1000])

    def spawn(
        self,
        handler: str,
        text: str | None = None,
        *,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        title: str | None = None,
    ) -> str:
        """Add a child, and return its id. A job that runs again finds the same children."""
        if isinstance(args, str) or (text is not None and args):
            raise UsageError("Give a child one text, or else a list of arguments as `args`.")
        given = list(args) if text is None else [text]
        return str(
            _ask_through_outage(
                self._link,
                "spawn",
                handler=handler,
                args=given,
                kwargs=dict(kwargs or {}),
                title=title,
            )
        )

    def permit(
        self,
        *,
        provider: str | None = None,
        cost: str | float | Decimal | None = None,
        tokens: int | None = None,
        model: str | None = None,
        timeout: str | float | timedelta | None = None,
    ) -> Permit:
        """Admission for one call, which is charged to the job. By default, to its own provider."""
        if provider is not None and provider not in self.apis:
            raise UsageError(
                f"The job may not call {provider!r:.80}. Add it to its handler's `other_providers`."
            )
        return Permit(self._link.ask_permit, cost, tokens, model, timeout, provider)


@dataclass(frozen=True)
class Then:
    """Return it from a job, which then gives up its slot until its children have ended.

    It goes on in `function`, whose result is the job's. Without one, its handler runs again.
    """

    function: str | Callable[..., Any] | None = None
    _: KW_ONLY
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] | None = None
    run_anyway: bool = False  # go on even if some children fail

    def _tell_worker(self) -> None:
        path = None
        if self.function is not None:
            name = path_of(self.function) if callable(self.function) else self.function
            if not (path := dotted_path(name)):
                raise UsageError(
                    f'A worker cannot import {name!r:.80}. Name one like "myapp.merge".'
                )
        args, kwargs = self.args, dict(self.kwargs or {})
        if signature := signature_if_typed(self.function):
            args, kwargs = signature.dump_arguments(args, kwargs)
        arguments = {"args": args, "kwargs": kwargs}
        current_job()._link.ask("then", function=path, run_anyway=self.run_anyway, **arguments)


def current_job() -> CurrentJob:
    """The job that this code runs in. Raises UsageError outside one."""
    if in_thread := reporting.thread_job.get():
        if link := in_thread.link():
            return _describe(link)
    elif address := os.environ.get(LINK_VARIABLE):
        return _job_at(address)
    raise UsageError("current_job() works only inside a job's function, command or agent.")


@lru_cache(maxsize=1)
def _job_at(address: str) -> CurrentJob:
    return _describe(LoopbackLink(address))


def _describe(link: Link) -> CurrentJob:
    found = link.ask("job")
    apis = {name: MeterAccess(api, f"Provider {name}") for name, api in found["apis"].items()}
    return CurrentJob(
        found["id"], found["tenant"], found["attempt"], MeterAccess(found["api"]), apis, link
    )


def _ask_through_outage(link: Link, what: str, /, **arguments: Any) -> Any:
    """A running job outlives an outage of Redis, so what it asks for waits for the end of one."""
    while True:
        try:
            return link.ask(what, **arguments)
        except RedisUnavailable:
            time.sleep(_RETRY_S)
