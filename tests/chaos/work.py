"""What the jobs do. Each writes to the ledger beside this file, which no fault touches."""

import asyncio
import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lowtide
from lowtide.remote import Done, Pending, Remote

LEDGER = Path(__file__).with_name("ledger")
PRICE = 0.01

_TASKS: set[asyncio.Task[None]] = set()


def _write(event: str, name: str, attempt: str, note: str = "") -> None:
    with LEDGER.open("a") as ledger:
        ledger.write(f"{event} {name} {attempt} {time.time()} {note}\n")


def _attempt() -> str:
    return os.environ.get("LOWTIDE_ATTEMPT") or str(lowtide.current_job().attempt)


def paid_call(name: str, seconds: float, failures: int = 0, calls: str = "") -> str:
    attempt = _attempt()
    _write("start", name, attempt, calls)
    time.sleep(seconds)
    lowtide.report(cost=PRICE)
    if int(attempt) <= failures:
        _write("fail", name, attempt)
        raise RuntimeError("the provider failed")
    _write("done", name, attempt)
    return f"{name} {attempt}"


async def awaited_call(name: str, seconds: float) -> str:
    """After each wait, it must still be its own job. The task that it leaves must end with it."""
    attempt, job_id = _attempt(), lowtide.current_job().id
    _write("start", name, attempt)
    if "LOWTIDE_ATTEMPT" not in os.environ:
        _write("looped", name, attempt)
        _TASKS.add(task := asyncio.create_task(_linger(name, attempt, asyncio.current_task())))
        task.add_done_callback(_TASKS.discard)
    try:
        await asyncio.sleep(seconds)
    finally:
        lowtide.report(cost=PRICE)
    _write("done" if lowtide.current_job().id == job_id else "confused", name, attempt)
    return f"{name} {attempt}"


async def _linger(name: str, attempt: str, owner: Any) -> None:
    await asyncio.wait([owner])
    await asyncio.sleep(1)
    _write("outlived", name, attempt)


def edit(name: str, seconds: float, failures: int) -> str:
    """Each attempt writes a file of its own in the worktree."""
    attempt = _attempt()
    try:
        Path(file := f"{name}-{attempt}.txt").write_text(name)
    except OSError:
        _write("fail", name, attempt)
        raise
    _write("wrote", name, attempt, file)
    return paid_call(name, seconds, failures)


def call_east(name: str, seconds: float) -> str:
    return paid_call(name, seconds, calls="east")


def call_west(name: str, seconds: float) -> str:
    return paid_call(name, seconds, calls="west")


def tick() -> str:
    return paid_call(f"tick{lowtide.current_job().id}", 0)


def chained_call(name: str, seconds: float) -> str:
    _note_inputs(name)
    return paid_call(name, seconds)


def bulky_call(name: str, size: int) -> str:
    """Its result and its log each have that size, and do not compress."""
    if "LOWTIDE_ATTEMPT" in os.environ:  # In a thread, this would fill its worker's log.
        print(secrets.token_urlsafe(size)[:size])
    return f"{paid_call(name, 0)} {secrets.token_urlsafe(size)[:size]}"


def read_document(name: str, pages: int, failures: int, *, anyway: bool) -> Any:
    """An attempt that fails has spawned some of the pages."""
    job = lowtide.current_job()
    _write("start", name, attempt := str(job.attempt))
    lowtide.report(cost=PRICE)
    for number in range(pages):
        page = f"{name}.{number}"
        with _while_leased(name):
            _write("spawned", page, "0", job.spawn("page", args=[page], title=page))
        if job.attempt <= failures and number >= pages // 2:
            _write("fail", name, attempt)
            raise RuntimeError("the provider failed")
    return lowtide.Then("work.merge", args=[name], run_anyway=anyway)


def read_page(name: str) -> str:
    return paid_call(name, 0.02, calls="narrow")


def merge(name: str) -> str:
    _note_inputs(name)
    _write("done", name, attempt := _attempt())
    return f"{name} {attempt}"


def _note_inputs(name: str) -> None:
    with _while_leased(name):
        inputs = lowtide.current_job().inputs
    _write("inputs", name, _attempt(), json.dumps([it and it[:100] for it in inputs]))


@contextmanager
def _while_leased(name: str) -> Iterator[None]:
    """A worker rightly refuses a job that has lost its lease. The judge excuses nothing else."""
    try:
        yield
    except lowtide.LowtideError as error:
        if "is over" in str(error):
            _write("fail", name, _attempt())
        raise


def plain_call(name: str) -> None:
    _write("start", name, "1")


class Provider(Remote[Any]):
    """A mock provider that ignores idempotency keys, and so bills every submit."""

    calls = ""

    def submit(self, key: str, /, name: str, seconds: float) -> Pending[Any]:
        attempt = "1"  # None of these is retried, and in a thread it could not tell.
        _write("start", name, attempt, self.calls)
        time.sleep(0.02)
        return Pending([name, attempt, time.time() + seconds])

    def query(self, handle: Any, /) -> Pending[Any] | Done:
        name, attempt, ready_at = handle
        if time.time() < ready_at:
            return Pending(handle)
        _write("done", name, attempt)
        lowtide.report(cost=PRICE)
        return Done(f"{name} {attempt}")


class East(Provider):
    calls = "east"


class West(Provider):
    calls = "west"
