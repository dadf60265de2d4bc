"""A large batch of model calls through a provider's Batch API, beside the standard way."""

import os
import time
from collections.abc import Iterator

import psutil

from benchmarks.figures import Figure, Finding, Target
from benchmarks.rig import Rig, cpu_s, wait_until
from benchmarks.rows.llm import HANDLER, add_rows, cost_of_rows, one_by_one
from benchmarks.rows.scripts import slow_log
from tests.support.batch_provider import KEY, PRICE, BatchProvider, Fate, standard_price

_ROWS = int(os.environ.get("BENCH_ROWS", 100_000))
_SETTINGS = """
[providers.model]
api = {api}
price = {price}
tiers = {{ batch = 0.5 }}
default_cost = 0.01
budget = {{ daily = 100_000 }}
"""


def provider_batches(rig: Rig) -> Iterator[Finding]:
    """Rows through provider batches"""
    standard_ms = sum(one_by_one(rig)[:2])
    with BatchProvider() as mock:
        mock.usual = Fate(share=0)  # so that all are out at once
        rig.reset(more=_SETTINGS.format(api=mock.api("openai"), price=PRICE) + HANDLER)
        prompts = add_rows(rig, _ROWS, by="12h")
        began, began_s = time.monotonic(), rig.redis_cpu_s()
        with (
            slow_log(rig) as times_ms,
            rig.workers("--slots", 32, env={"BATCH_KEY": KEY}) as worker,
        ):
            wait_until(lambda: sum(len(b.calls) for b in mock.created) == _ROWS, "the rows", 1800)
            for batch in mock.created:
                batch.fate = Fate()
            wait_until(lambda: rig.successes() == _ROWS, "their answers", 1800)
            batched_ms = (cpu_s(worker) + rig.redis_cpu_s() - began_s) * 1000 / _ROWS
            peak_mb = _peak_mb(worker)
    books = cost_of_rows(rig)

    yield Figure(f"{_ROWS:,} rows, out and back", "s", [time.monotonic() - began])
    share = 100 * mock.bill / sum(map(standard_price, prompts))
    yield Target("the bill's distance from half price", float(abs(share - 50)), "%", at_most=0.1)
    yield Target("the books' distance from it", float(abs(books - mock.bill)), "", at_most=1e-6)
    yield Target("the worker at its largest", peak_mb, "MB", at_most=300)
    name, longest_ms = max(times_ms, key=lambda entry: entry[1])
    yield Figure("scripts over 10 ms", "scripts", [sum(ms > 10 for _, ms in times_ms)])
    yield Target(f"the longest script: {name}", longest_ms, "ms", at_most=10)
    yield Figure("processor time a row: the standard way", "ms", [standard_ms])
    yield Figure("processor time a row: in provider batches", "ms", [batched_ms])
    yield Target("against the standard way", batched_ms / standard_ms, at_most=0.5)


def _peak_mb(worker: psutil.Process) -> float:
    with open(f"/proc/{worker.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1000
