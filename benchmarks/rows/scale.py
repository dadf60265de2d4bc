"""What a long backlog, a long job file and many paused tenants cost."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.figures import Figure, Finding, Target, in_turn
from benchmarks.rig import BIN, JOB, Rig
from lowtide import Client
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.status import read_status
from lowtide.jobs.query.why import why
from lowtide.jobs.upkeep.sweep import Sweeper
from lowtide.jobs.worker.claims import Claimer
from lowtide.jobs.worker.settlement import GIVEN_BACK, settle_call, to_settlement
from lowtide.service import Service
from lowtide.service.selectors import Selectors
from lowtide.store import Store
from lowtide.web.metrics import Exporter


class _Backlog:
    """Jobs of ten tenants in a database of their own, so that sizes can be measured in turn."""

    def __init__(self, rig: Rig, database: int, jobs: int) -> None:
        self.url = f"{rig.url}/{database}"
        self.store = Store.connect(self.url)
        self._claimer = Claimer("bench")
        rig.prepare(self.store)
        for tenant in range(10):
            self._last_id = rig.fill(jobs // 10, self.url, tenant=f"tenant{tenant}")[-1]
        self._claimer.read(self.store.run(*self._claimer.call(1)))  # brings the policy

    def claim(self) -> float:
        began = time.perf_counter()
        (claim,) = self._claimer.read(self.store.run(*self._claimer.call(1))).claims
        taken_ms = (time.perf_counter() - began) * 1000
        self.store.run(*settle_call([to_settlement(claim, GIVEN_BACK)]))
        return taken_ms

    def status(self) -> float:
        return _timed(partial(read_status, self.store))

    def why(self) -> float:
        return _timed(partial(why, self.store, self._last_id))

    def scrape(self) -> float:
        return _timed(Exporter(self.store).scrape)


def backlog(rig: Rig) -> Iterator[Finding]:
    """With 1,000,000 waiting jobs, or 10,000 paused tenants, against 1,000 jobs of 10 tenants"""
    rig.reset()
    small, long, crowded = _Backlog(rig, 1, 1000), _Backlog(rig, 2, 10**6), _Backlog(rig, 3, 1000)
    pause_tenants(crowded.store, crowded.url, 10_000)
    Sweeper(crowded.store).catch_up()
    cases = [(name, long, "1,000,000 jobs") for name in ("claim", "status", "why", "scrape")]
    for name, large, size in [*cases, ("claim", crowded, "10,000 paused tenants")]:
        trials = {
            f"{name}, 1,000 jobs": getattr(small, name),
            f"{name}, {size}": getattr(large, name),
        }
        before, after = in_turn(100 * rig.rounds, "ms", trials).values()
        yield from (before, after, Target(after.name, after.median / before.median, at_most=1.5))


def selectors(rig: Rig) -> Iterator[Finding]:
    """Redis's time for a page of 50 that lie under 1,000,000 other jobs, against under 1,000"""
    rig.reset()
    rare = {"target": "true", "tenant": "rare", "batch": "early"}
    services = {}
    for database, jobs in enumerate((1000, 10**6), 1):
        url = f"{rig.url}/{database}"
        services[jobs] = Service(Store.connect(url), FleetPolicy())
        rig.prepare(services[jobs].store)
        rig.fill(100, url, **rare)
        rig.fill(jobs, url)

    def redis_ms(service: Service, given: Selectors) -> float:
        service.jobs.page({"state": "tracking"}, 1)  # A sweep that is due falls on this one.
        before = rig.redis_cpu_s()
        assert len(service.jobs.page(given, 50).jobs) == 50
        return (rig.redis_cpu_s() - before) * 1000

    cases: list[Selectors] = [{"tenant": "rare"}, {"handler": "true"}, {"batch": "early"}]
    for given in cases:
        trials = {
            f"by {', '.join(given)}, {jobs:,} jobs": partial(redis_ms, service, given)
            for jobs, service in services.items()
        }
        before, after = in_turn(100 * rig.rounds, "ms", trials).values()
        yield from (before, after, Target(after.name, after.median / before.median, at_most=1.5))


def table(rig: Rig) -> Iterator[Finding]:
    """`add --from` with 1,000,000 rows, each with a key and a column of its own"""
    rig.reset()
    with Path("rows.csv").open("w") as file:
        file.write("key,text,customer\n")
        file.writelines(f"row-{n},Classify review {n} by its mood,c{n}\n" for n in range(10**6))
    command: list[str | Path] = [BIN / "lowtide", "add", "true", "--from", "rows.csv"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as adding:
        used = os.wait4(adding.pid, 0)[2]
    assert rig.count("waiting") == 10**6
    yield Figure("its processor time", "s", [used.ru_utime + used.ru_stime])
    peak_bytes = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    yield Target("its peak memory", peak_bytes / 1e6, "MB", at_most=300)


def overtaking(rig: Rig) -> Iterator[Finding]:
    """From submit to start, behind jobs of other tenants that were paused while they waited"""
    for name, jobs, tenants in [("100,000 jobs", 100_000, 0), ("10,000 tenants", 0, 10_000)]:
        rig.reset()
        tide = Client()
        start = partial(rig.ms_to_start, tide, tenant="other")
        with rig.workers("--isolation", "thread"):
            start()
            tide.pause()
            rig.fill(jobs)
            tide.pause(tenant="acme")
            pause_tenants(rig.store, rig.url, tenants)
            tide.resume()
            yield from in_turn(1, "ms", {f"behind {name}, at the resume": start}).values()
            yield from in_turn(10 * rig.rounds, "ms", {f"behind {name}, later": start}).values()


def pause_tenants(store: Store, url: str, count: int) -> None:
    """Give each a job, then pause it as redis-cli would."""
    tenants = [f"paused{number}" for number in range(count)]
    with Client(url) as tide:
        tide.submit_many([{"tenant": tenant} for tenant in tenants], **JOB)
    with store.redis.pipeline(transaction=False) as pipeline:
        for tenant in tenants:
            pipeline.set(f"lowtide:pause:tenant:{tenant}", "unpaid")
        pipeline.execute()


def _timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return (time.perf_counter() - began) * 1000
