"""A throwaway fleet for tests. As a pytest plugin, this module gives the fixture `fleet`.

The fleet is the real worker on a real Redis, under a clock that moves only when it is told to.
"""

import os
import threading
import tomllib
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache
from typing import Any, Literal, Self, cast
from urllib.parse import urlsplit

import pytest

from lowtide.base.errors import UsageError
from lowtide.base.units import parse_duration, parse_moment
from lowtide.client import Client
from lowtide.host.settings import load_settings
from lowtide.host.throwaway import ThrowawayServer
from lowtide.host.worker import make_engine
from lowtide.jobs.model import payload
from lowtide.jobs.model.receipt import Receipt
from lowtide.jobs.policy.fleet import apply
from lowtide.jobs.query.events import Ended, read_events
from lowtide.jobs.query.records import JobRecord, read_log
from lowtide.jobs.query.selection import list_jobs
from lowtide.jobs.upkeep.sweep import Sweeper
from lowtide.store import keys
from lowtide.store.transport import RQ_PREFIX

__all__ = ["Fleet", "Submitted", "fleet"]

_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_STOP_WITHIN_S = 5
_ALL = 2**31

_server = cache(ThrowawayServer)


@dataclass(frozen=True)
class Submitted:
    """A job as it was asked for."""

    id: str
    target: str | None  # a handler's name or a function's dotted path; None for a command
    args: list[Any]  # a job's text is its only argument, and a command's words are its arguments
    kwargs: dict[str, Any]
    provider: str
    tenant: str
    priority: int
    key: str | None
    metadata: dict[str, Any]


class Fleet:
    """Within its `with` block, `Client()` finds this fleet.

    It has the project's settings, with the TOML of `settings` laid over them.
    """

    def __init__(
        self,
        settings: str = "",
        *,
        isolation: Literal["process", "thread"] = "thread",
        slots: int = 1,
    ) -> None:
        self.isolation, self.slots = isolation, slots
        self._first_settings = settings
        self._server = _server()
        self.url = self._server.url

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._store = stack.enter_context(self._server.running())
            self._environment = stack.enter_context(pytest.MonkeyPatch.context())
            self._environment.setenv("LOWTIDE_REDIS_URL", self.url)
            self._environment.setenv("LOWTIDE_HOME", str(self._server.home))
            self._submitted: dict[str, Submitted] = {}
            self._is_working = False
            self.apply(self._first_settings)
            self.client = stack.enter_context(Client(self.url))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def apply(self, settings: str) -> None:
        """Lay this TOML over the project's settings, in the place of any earlier."""
        try:
            self._settings = load_settings(overrides=tomllib.loads(settings))
        except tomllib.TOMLDecodeError as error:
            raise UsageError(f"The fleet's settings are not valid TOML: {error}.") from None
        apply(self._store, self._settings.policy, by="a test")
        # A developer's shell has the real keys, and a test must not spend with them unasked.
        for api in filter(None, (p.api for p in self._settings.policy.providers.values())):
            hosts = [urlsplit(address).hostname for address in api.addresses.values()]
            if api.key_env and any(host not in _LOOPBACK for host in hosts):
                self._environment.delenv(api.key_env, raising=False)

    @property
    def now(self) -> datetime:
        return self._store.now()

    def advance(self, duration: str | float | timedelta) -> None:
        """Move the clock on. Jobs expire and pauses end, but none runs."""
        self.move_to(self.now + parse_duration(duration))

    def move_to(self, moment: str | datetime) -> None:
        """Set the clock. A time without a zone is in the policy's."""
        moment = parse_moment(moment, self._settings.policy.zone, self.now)
        has_jobs, is_back = bool(self.submitted), moment < self.now
        if is_back and has_jobs:
            raise UsageError("The clock can go back only before the first job is submitted.")
        self._server.move_clock(self._store, round(moment.timestamp() * 1e6))
        if is_back:  # The table of peaks begins when the policy is applied.
            self._store.redis.delete(keys.POLICY, keys.SWEEP)
            apply(self._store, self._settings.policy, by="a test")
        Sweeper(self._store).catch_up()

    def run(self, timeout: float | None = 60) -> list[Receipt]:
        """Run what is due, and what that frees, until nothing is. Returns the new receipts.

        `timeout` is in real seconds.
        """
        before = len(self.receipts)
        with self._worker(burst=True, patience_s=0) as done:
            if not wait([done], timeout).done:
                raise TimeoutError(f"The fleet is still busy after {timeout:g} s.{self._running()}")
        return self.receipts[before:]

    @contextmanager
    def working(self) -> Iterator[None]:
        """Run jobs as they fall due, for code in the block that waits for one."""
        with self._worker():
            yield

    @property
    def submitted(self) -> list[Submitted]:
        """Every job so far, oldest first."""
        self._note_submitted()
        return list(self._submitted.values())

    @property
    def receipts(self) -> list[Receipt]:
        """How each job ended and what it reported, in the order of their ends."""
        events = read_events(self._store, count=_ALL)
        return [event.receipt for event in events if isinstance(event, Ended)]

    @contextmanager
    def _worker(self, **options: Any) -> Iterator[Future[int]]:
        if self._is_working:
            raise UsageError("The fleet is working already. Wait for the job instead.")
        self._note_submitted()
        engine = make_engine(
            self._settings, self._store, slots=self.slots, isolation=self.isolation
        )
        done: Future[int] = Future()

        def work() -> None:
            try:
                done.set_result(engine.run(**options))
            except BaseException as error:
                done.set_exception(error)

        # A daemon, since a function that hangs in a thread cannot be ended.
        threading.Thread(target=work, name="lowtide-worker", daemon=True).start()
        self._is_working = True
        try:
            yield done
            engine.stop()
            wait([done], _STOP_WITHIN_S)
        finally:
            engine.stop(now=True)
            wait([done], _STOP_WITHIN_S)
            self._is_working = False
        if not done.done():
            raise TimeoutError(f"The fleet could not be stopped.{self._running()}")
        done.result()

    def _running(self) -> str:
        """A call that waits for a rate waits for the clock, and the job's log says so."""
        return "".join(
            f"\nJob {job.id} ({job.title}) is running. Its log ends:\n"
            + read_log(self._store, job.id)[-1000:].decode(errors="replace")
            for job in list_jobs(self._store, "running")
        )

    def _note_submitted(self) -> None:
        """Before a retry can send a job to the back of the line, or its record can expire."""
        found = []
        for job in list_jobs(self._store):
            if job.id not in self._submitted and not job.is_stock:
                fields = self._store.redis.hmget(f"{RQ_PREFIX}:job:{job.id}", ["lt_seq", "data"])
                place, data = cast(list[bytes], fields)
                found.append((float(place), _describe(job, payload.decode(data))))
        self._submitted |= {job.id: job for _, job in sorted(found, key=lambda pair: pair[0])}


def _describe(job: JobRecord, call: payload.Call) -> Submitted:
    return Submitted(
        id=job.id,
        target=None if call.function == payload.COMMAND else job.handler or call.function,
        args=call.args,
        kwargs=call.kwargs,
        provider=job.provider,
        tenant=job.tenant,
        priority=job.priority,
        key=job.key,
        metadata=job.metadata,
    )


@pytest.fixture
def fleet() -> Iterator[Fleet]:
    """An empty lowtide fleet with the project's settings."""
    with Fleet() as started:
        yield started


def pytest_configure() -> None:
    """A `Client()` that a module makes as it is imported must not find the real fleet either."""
    os.environ["LOWTIDE_REDIS_URL"] = _server().url


# With `-p lowtide.testing`, this comes even before conftest.py is imported.
pytest_load_initial_conftests = pytest_configure
