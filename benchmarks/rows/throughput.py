"""How many no-op jobs one worker process gets through."""

import shutil
import subprocess
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks import field
from benchmarks.field import Contestant
from benchmarks.figures import Figure, Finding, Target, in_turn
from benchmarks.rig import JOB, Rig
from lowtide import Client
from lowtide.jobs.query.records import fetch_many

Entry = tuple[Contestant, int, int]  # with its number of jobs, and its concurrency


def threads(rig: Rig) -> Iterator[Finding]:
    """No-op Python jobs in one worker process, on threads or coroutines"""
    peers = [field.DRAMATIQ, field.HUEY, field.BULLMQ, field.SAQ, field.TASKIQ]
    ours = [(field.LOWTIDE_THREADS, 5000, concurrency) for concurrency in (8, 32)]
    theirs = [(peer, 2500, concurrency) for peer in peers for concurrency in (8, 32)]
    theirs += [(peer, 2500, 1) for peer in (field.HUEY, field.BULLMQ)]  # The rest idle then.
    rust = [(field.ARDIQ, 5000, concurrency) for concurrency in (8, 32) if field.ARDIQ.python]
    figures = _race(rig, [*ours, *theirs, *rust])
    yield from figures.values()
    for entry in ours:
        yield _against(figures, entry, theirs, at_least=1)
    if not rust:
        print("  ArdiQ is left out, since it needs python3.12 or later on PATH.")


def processes(rig: Rig) -> Iterator[Finding]:
    """No-op Python jobs in the child processes of one worker"""
    ours, rq = (field.LOWTIDE, 4000, 8), (field.RQ, 60, 1)
    celery = [(field.CELERY, 1500, concurrency) for concurrency in (2, 8)]
    figures = _race(rig, [ours, *celery, rq])
    yield from figures.values()
    yield _against(figures, ours, celery, at_least=1.4)
    yield _against(figures, ours, [rq], at_least=15)


def commands(rig: Rig) -> Iterator[Finding]:
    """No-op commands"""
    trials = {
        "lowtide, 4 at once": lambda: _supervised(rig),
        "subprocess.run loop": lambda: _bare(),
    }
    ours, bare = in_turn(rig.rounds, "jobs/s", trials).values()
    yield from (ours, bare)
    yield Target("against the bare loop", ours.median / bare.median, at_least=0.5)


def capacity(rig: Rig) -> Iterator[Finding]:
    """What a job costs Redis from submit to settle, and what waiting for the disk costs a worker"""
    trials = {f"Redis's time, {slots} at once": partial(_redis_ms, rig, slots) for slots in (1, 8)}
    yield from in_turn(rig.rounds, "ms a job", trials).values()
    with rig.configured({"appendonly": "yes", "appendfsync": "always"}):
        entries = [(field.LOWTIDE_THREADS, 500, 1), (field.LOWTIDE_THREADS, 2000, 8)]
        for figure in _race(rig, entries).values():
            yield replace(figure, name=f"{figure.name}, appendfsync always")


def _redis_ms(rig: Rig, slots: int, jobs: int = 1500) -> float:
    rig.reset()
    before_s, tide = rig.redis_cpu_s(), Client()
    for _ in range(jobs):
        tide.submit(**JOB)
    with rig.workers("--isolation", "thread", "--slots", slots):
        rig.wait_for_successes(jobs)
    return (rig.redis_cpu_s() - before_s) * 1000 / jobs


def _against(
    figures: dict[Entry, Figure], ours: Entry, theirs: list[Entry], at_least: float
) -> Target:
    """Against the fastest of those that have the same concurrency, or less."""
    rivals = [figures[entry] for entry in theirs if entry[2] <= ours[2]]
    fastest = max(rivals, key=lambda figure: figure.median)
    ratio = figures[ours].median / fastest.median
    return Target(f"{figures[ours].name} against {fastest.name}", ratio, at_least=at_least)


def _race(rig: Rig, entries: list[Entry]) -> dict[Entry, Figure]:
    trials = {
        f"{who.name}, {concurrency} at once": partial(who.jobs_a_second, rig, jobs, concurrency)
        for who, jobs, concurrency in entries
    }
    return dict(zip(entries, in_turn(rig.rounds, "jobs/s", trials).values(), strict=True))


def _supervised(rig: Rig, jobs: int = 1500) -> float:
    rig.reset()
    ids = rig.fill(jobs, target="true")
    with rig.workers("--slots", 4):
        rig.wait_for_successes(jobs)
    starts = sorted(job.started_at for job in fetch_many(rig.store, ids) if job.started_at)
    warm = starts[jobs // 5 :]
    return (len(warm) - 1) / (warm[-1] - warm[0]).total_seconds()


def _bare(runs: int = 1000) -> float:
    argv, began = [shutil.which("true") or "true"], time.perf_counter()
    for _ in range(runs):
        subprocess.run(argv, check=True)
    return runs / (time.perf_counter() - began)
