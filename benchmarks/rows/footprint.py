"""What lowtide takes while it waits: processor time, requests and memory."""

import time
from collections.abc import Iterator

import psutil

from benchmarks.figures import Figure, Finding, Target
from benchmarks.rig import BIN, JOB, Rig, cpu_s, family, running, wait_until
from benchmarks.rows.scale import pause_tenants
from lowtide import Client
from lowtide.dispatcher.schedules.state import SEEN_EVERY
from lowtide.jobs.upkeep.sweep import Sweeper
from lowtide.store import keys

_WATCHED_S = 10


def idle(rig: Rig) -> Iterator[Finding]:
    """An idle or paused worker"""
    rig.reset()
    yield from _watch(rig, "idle, 4 slots", slots=4)

    rig.fill(20_000)
    pause_tenants(rig.store, rig.url, 10_000)
    Client().pause()
    Sweeper(rig.store).catch_up()
    yield from _watch(rig, "paused, 1,000 slots, 10,000 tenants", slots=1000)


def schedules(rig: Rig, count: int = 500) -> Iterator[Finding]:
    """A dispatcher with 500 idle schedules"""
    table = '[schedules.s{0}]\ncron = "{1} {2} 29 2 *"\nhandler = "true"\n'
    rig.reset(more="".join(table.format(n, n % 60, n // 60) for n in range(count)))
    watched_s = SEEN_EVERY.total_seconds() + 1  # in which each is marked as served once
    with running([BIN / "lowtide", "dispatch"]) as dispatcher:
        wait_until(lambda: rig.redis.hlen(keys.SCHEDULES) == count, "the schedules")
        time.sleep(1)
        own_s, redis_s, _ = _a_second(rig, dispatcher, watched_s)
        yield Figure("Redis", "% of core", [100 * redis_s])
        yield Target("the dispatcher", 100 * own_s, "% of core", at_most=2)
        yield Target("its threads", dispatcher.num_threads(), "threads", at_most=10)


def memory(rig: Rig) -> Iterator[Finding]:
    """Memory"""
    url = "https://example.com/documents/2027/0001.pdf"
    yield Target("a waiting no-op job", _bytes_a_job(rig), "bytes", at_most=1000)
    yield Figure("one that is in no batch", "bytes", [_bytes_a_single_job(rig)])
    yield Figure("one that is given a URL", "bytes", [_bytes_a_job(rig, url)])
    with rig.configured({"hash-max-listpack-value": 1024}):
        each = _bytes_a_job(rig, url)
    yield Target("the same, with Redis set as by `lowtide up`", each, "bytes", at_most=1000)

    rig.reset()
    rig.fill(1000, target="endless")
    with rig.workers() as worker:
        wait_until(lambda: rig.count("tracking") == 1000, "the jobs to be tracked")
        time.sleep(3)  # through a round of polls
        yield Target("a worker with 1,000 tracked jobs", pss_mb(worker), "MB", at_most=200)

    rig.reset()
    rig.fill(200, target="sleep")
    with rig.workers("--slots", 200) as worker:
        wait_until(lambda: sum(map(_is_command, family(worker))) == 200, "the commands")
        yield Target("a worker with 200 running commands", pss_mb(worker), "MB", at_most=200)


def _bytes_a_job(rig: Rig, *args: str, jobs: int = 30_000) -> float:
    rig.reset()
    before = rig.redis_bytes()
    rig.fill(jobs, args=args)
    return (rig.redis_bytes() - before) / jobs


def _bytes_a_single_job(rig: Rig, jobs: int = 15_000) -> float:
    rig.reset()
    with Client() as tide:
        tide.submit(**JOB)  # Redis keeps the script.
        before = rig.redis_bytes()
        for _ in range(jobs):
            tide.submit(**JOB)
    return (rig.redis_bytes() - before) / jobs


def _watch(rig: Rig, name: str, slots: int) -> Iterator[Finding]:
    with rig.workers("--slots", slots) as worker:
        time.sleep(1)
        own_s, redis_s, requests = _a_second(rig, worker, _WATCHED_S)
    yield Figure(f"{name}: Redis", "% of core", [100 * redis_s])
    yield Target(f"{name}: the worker", 100 * own_s, "% of core", at_most=1)
    yield Target(f"{name}: requests", requests, "a second", at_most=10)


def _a_second(rig: Rig, process: psutil.Process, watched_s: float) -> list[float]:
    """The processor time of the process and of Redis, and the scripts that it has sent."""
    before = cpu_s(process), rig.redis_cpu_s(), rig.scripts_run()
    time.sleep(watched_s)
    after = cpu_s(process), rig.redis_cpu_s(), rig.scripts_run()
    return [(b - a) / watched_s for a, b in zip(before, after, strict=True)]


def _is_command(process: psutil.Process) -> bool:
    return bool(process.name() == "sleep")


def pss_mb(worker: psutil.Process) -> float:
    """Where the system knows no PSS, as macOS, the pages that no other process shares."""
    sizes = [process.memory_full_info() for process in family(worker) if not _is_command(process)]
    return float(sum(getattr(size, "pss", size.uss) for size in sizes)) / 1e6
