"""A large batch of model calls through a provider's Batch API, beside the standard way."""

import os
import time
from collections.abc import Iterator
from decimal import Decimal

import psutil

from benchmarks.figures import Figure, Finding, Target
from benchmarks.gateways import provider
from benchmarks.rig import Rig, cpu_s, wait_until
from benchmarks.rows.scripts import slow_log
from lowtide import Client
from tests.support.batch_provider import KEY, PRICE, BatchProvider, Fate, standard_price

_ROWS = int(os.environ.get("BENCH_ROWS", 100_000))
_STANDARD_ROWS = 3000
_SETTINGS = """
[providers.model]
api = {api}
price = {price}
tiers = {{ batch = 0.5 }}
default_cost = 0.01
budget = {{ daily = 100_000 }}
[handlers.ask]
kind = "llm"
provider = "model"
model = "m"
"""


def provider_batches(rig: Rig) -> Iterator[Finding]:
    """Rows through provider batches"""
    with provider() as alone:
        _fill(rig, f'{{ openai = "{alone.url}" }}', _STANDARD_ROWS, by=None)
        with rig.workers("--slots", 32) as worker:
            first = rig.wait_for_successes(_STANDARD_ROWS // 5)
            began_s = _cpu_s(rig, worker)
            rows = rig.wait_for_successes(_STANDARD_ROWS) - first
            standard_ms = (_cpu_s(rig, worker) - began_s) * 1000 / rows

    with BatchProvider() as mock:
        mock.usual = Fate(share=0)  # so that all are out at once
        prompts = _fill(rig, mock.api("openai"), _ROWS, by="12h")
        began, began_s = time.monotonic(), rig.redis_cpu_s()
        with (
            slow_log(rig) as times_ms,
            rig.workers("--slots", 32, env={"BATCH_KEY": KEY}) as worker,
        ):
            wait_until(lambda: sum(len(b.calls) for b in mock.created) == _ROWS, "the rows", 1800)
            for batch in mock.created:
                batch.fate = Fate()
            wait_until(lambda: rig.successes() == _ROWS, "their answers", 1800)
            batched_ms = (_cpu_s(rig, worker) - began_s) * 1000 / _ROWS
            peak_mb = _peak_mb(worker)
    with Client(rig.url) as tide:
        books = Decimal(tide.batch("rows").status().cost)

    yield Figure(f"{_ROWS:,} rows, out and back", "s", [time.monotonic() - began])
    share = 100 * mock.bill / sum(map(standard_price, prompts))
    yield Target("the bill's distance from half price", float(abs(share - 50)), "%", at_most=0.1)
    yield Target("the books' distance from it", float(abs(books - mock.bill)), "", at_most=1e-6)
    yield Target("the worker at its largest", peak_mb, "MB", at_most=300)
    name, longest_ms = max(times_ms, key=lambda entry: entry[1])
    yield Figure("scripts over 20 ms", "scripts", [sum(ms > 20 for _, ms in times_ms)])
    yield Target(f"the longest script: {name}", longest_ms, "ms", at_most=20)
    yield Figure("processor time a row: the standard way", "ms", [standard_ms])
    yield Figure("processor time a row: in provider batches", "ms", [batched_ms])
    yield Target("against the standard way", batched_ms / standard_ms, at_most=0.5)


def _fill(rig: Rig, api: str, count: int, by: str | None) -> list[str]:
    rig.reset(more=_SETTINGS.format(api=api, price=PRICE))
    prompts = [f"Review {number}: " + "word " * 50 for number in range(count)]
    with Client(rig.url) as tide:
        tide.submit_many([{"text": text} for text in prompts], target="ask", batch="rows", by=by)
    return prompts


def _cpu_s(rig: Rig, worker: psutil.Process) -> float:
    return cpu_s(worker) + rig.redis_cpu_s()


def _peak_mb(worker: psutil.Process) -> float:
    with open(f"/proc/{worker.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1000
