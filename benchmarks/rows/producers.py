"""What it takes to hand a job over, and to have it started."""

import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial

import rq

from benchmarks.figures import Finding, Target, in_turn
from benchmarks.rig import BIN, JOB, Rig
from lowtide import Client

_IDLE_GAP_S = 0.05


def submit(rig: Rig) -> Iterator[Finding]:
    """Submitting jobs"""
    rig.reset()
    tide, queue = Client(), rq.Queue(connection=rig.redis)

    def pace(count: int, store: Callable[[range], object]) -> float:
        rig.reset()
        store(range(2))
        began = time.perf_counter()
        store(range(count))
        return count / (time.perf_counter() - began)

    def rq_many(numbers: range) -> object:
        return queue.enqueue_many([queue.prepare_data("work.noop", [n]) for n in numbers])

    trials = {
        "lowtide submit": lambda: pace(2000, lambda ns: [tide.submit(args=[n], **JOB) for n in ns]),
        "RQ enqueue": lambda: pace(1000, lambda ns: [queue.enqueue("work.noop", n) for n in ns]),
        "lowtide submit_many": lambda: pace(
            5000, lambda ns: tide.submit_many([{"args": [n]} for n in ns], **JOB)
        ),
        "RQ enqueue_many": lambda: pace(5000, rq_many),
    }
    one, rq_one, many, rq_batch = figures = in_turn(rig.rounds, "jobs/s", trials).values()
    yield from figures
    yield Target("submit against enqueue", one.median / rq_one.median, at_least=1.5)
    yield Target("submit_many against enqueue_many", many.median / rq_batch.median, at_least=1)


def latency(rig: Rig) -> Iterator[Finding]:
    """From submit to start on an idle worker, each after 50 ms of silence"""
    rig.reset()
    tide = Client()

    def ping() -> float:
        time.sleep(_IDLE_GAP_S)
        began = time.monotonic()
        rig.redis.ping()
        return (time.monotonic() - began) * 1000

    def start() -> float:
        time.sleep(_IDLE_GAP_S)
        return rig.ms_to_start(tide)

    for isolation in ("thread", "process"):
        with rig.workers("--isolation", isolation):
            start()
            trials = {f"submit to start, in a {isolation}": start, "PING": ping}
            ours, pings = in_turn(20 * rig.rounds, "ms", trials).values()
        yield from (ours, pings)
        yield Target(f"in a {isolation}", ours.median / pings.median, "PINGs", at_most=10)


def startup(rig: Rig) -> Iterator[Finding]:
    """Commands as whole processes"""
    rig.reset()
    rig.fill(1000)

    def run(command: str) -> float:
        program, *words = command.split()
        began = time.perf_counter()
        subprocess.run([BIN / program, *words], capture_output=True, check=True)
        return (time.perf_counter() - began) * 1000

    trials = {
        line: partial(run, line) for line in ("rq info", "lowtide status", "lowtide add true")
    }
    in_turn(1, "ms", trials)  # writes any bytecode that is missing
    rq_info, *ours = figures = in_turn(4 * rig.rounds, "ms", trials).values()
    yield from figures
    for figure in ours:
        yield Target(f"{figure.name} against rq info", figure.median / rq_info.median, at_most=2)
