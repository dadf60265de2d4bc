"""How long a script keeps Redis from everyone else, by Redis's own slow log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import quantiles
from typing import Any

import lowtide
from benchmarks.figures import Figure, Finding, Target
from benchmarks.rig import Rig, wait_until
from benchmarks.rows.scale import pause_tenants
from lowtide.jobs.upkeep.sweep import Sweeper
from lowtide.store import Script

_JOBS = 100_000
_RELATIVES = 10_000
_LOGGED_FROM_US = 500
_FAMILY = """
[handlers.parent]
kind = "function"
function = "family.spawn"
provider = "paid"
spawns = ["child"]
[handlers.child]
kind = "function"
function = "builtins.abs"
provider = "paid"
"""


def scripts(rig: Rig) -> Iterator[Finding]:
    """The longest script"""
    return _longest(
        rig, _expire_together, _fall_due_together, _run_on_many_slots, _pause_many_tenants
    )


def relatives(rig: Rig) -> Iterator[Finding]:
    """The longest script around a job with 10,000 relatives"""
    return _longest(rig, _spawn_many, _wait_for_many, _be_awaited_by_many)


def _longest(rig: Rig, *scenes: Callable[[Rig], None]) -> Iterator[Finding]:
    longest, logged = [], []
    for scene in scenes:
        rig.reset()
        with slow_log(rig) as times_ms:
            scene(rig)
        name, worst_ms = max(times_ms, key=lambda entry: entry[1])
        longest.append(worst_ms)
        logged += [time_ms for _, time_ms in times_ms]
        yield Figure(f"{scene.__doc__}: {name}", "ms", [worst_ms])
    name = f"of {len(logged):,} scripts over 0.5 ms"
    yield Figure(f"{name}: 99th percentile", "ms", [quantiles(logged, n=100)[-1]])
    yield Figure(f"{name}: over 10 ms", "scripts", [sum(time_ms > 10 for time_ms in logged)])
    yield Target("longest of all", max(longest), "ms", at_most=10)


def _expire_together(rig: Rig) -> None:
    """100,000 jobs expire"""
    rig.fill(_JOBS, deadline=datetime.now(UTC) + timedelta(seconds=1))
    with rig.workers():
        wait_until(lambda: not rig.count("waiting"), "the jobs to expire")


def _fall_due_together(rig: Rig) -> None:
    """100,000 jobs fall due"""
    due_at = datetime.now(UTC) + timedelta(seconds=12)
    rig.fill(_JOBS, at=due_at)
    time.sleep(max(0, (due_at - datetime.now(UTC)).total_seconds()))
    with rig.workers("--isolation", "thread"):
        wait_until(lambda: not rig.redis.exists("lowtide:delayed"), "the jobs to fall due")


def _run_on_many_slots(rig: Rig) -> None:
    """200 slots at full speed"""
    rig.fill(10_000)
    with rig.workers("--isolation", "thread", "--slots", 200):
        wait_until(lambda: rig.count("succeeded") == 10_000, "the jobs to run")


def _pause_many_tenants(rig: Rig) -> None:
    """10,000 tenants pause and resume"""
    pause_tenants(rig.store, rig.url, 10_000)
    with rig.workers("--isolation", "thread"):
        Sweeper(rig.store).catch_up()
        for key in rig.redis.scan_iter("lowtide:pause:tenant:*", count=100):
            rig.redis.delete(key)
        wait_until(lambda: rig.count("succeeded") == 10_000, "the jobs to run")


def _spawn_many(rig: Rig) -> None:
    """10,000 children"""
    rig.reset(more=_FAMILY)
    with lowtide.Client(rig.url) as tide, rig.workers("--isolation", "thread"):
        job = tide.submit("parent", args=[_RELATIVES], tenant="acme")
        assert job.wait(600) == sum(range(_RELATIVES))


def _wait_for_many(rig: Rig) -> None:
    """10,000 parents"""
    rig.fill(1, after=rig.fill(_RELATIVES))
    with rig.workers("--isolation", "thread"):
        wait_until(lambda: rig.count("succeeded") == _RELATIVES + 1, "the jobs to run")


def _be_awaited_by_many(rig: Rig) -> None:
    """10,000 jobs after one"""
    rig.fill(_RELATIVES, after=rig.fill(1))
    with rig.workers("--isolation", "thread"):
        wait_until(lambda: rig.count("succeeded") == _RELATIVES + 1, "the jobs to run")


@contextmanager
def slow_log(rig: Rig) -> Iterator[list[tuple[str, float]]]:
    """Fills the list afterwards, with the name and the milliseconds of each script that ran."""
    times_ms: list[tuple[str, float]] = []
    with rig.configured({"slowlog-log-slower-than": _LOGGED_FROM_US, "slowlog-max-len": 10**6}):
        rig.redis.slowlog_reset()
        yield times_ms
        entries: Any = rig.redis.slowlog_get(-1)

    files = Path(lowtide.__file__).parent.glob("*/lua/*.lua")
    names = {Script(f"{file.parts[-3]}/{file.stem}").sha: file.name for file in files}
    for entry in entries:
        words = entry["command"].decode(errors="replace").split()
        if words[0] in ("FCALL", "EVALSHA"):
            sha = words[1].rpartition("_")[2]
            times_ms.append((names.get(sha, words[1]), entry["duration"] / 1000))
