"""What a row costs the processor when its handler is one model call."""

from collections.abc import Iterator
from decimal import Decimal

from benchmarks.figures import Figure, Finding
from benchmarks.gateways import COST_OF_A_CALL, METERED, provider
from benchmarks.rig import Rig, cpu_s
from lowtide import Client

HANDLER = """
[handlers.ask]
kind = "llm"
provider = "model"
model = "m"
"""
_ROWS, _SLOTS = 1500, 32
_ANSWER_S = 0.3  # Rows then end singly, as they do at a real provider.


def llm(rig: Rig) -> Iterator[Finding]:
    """Rows that each ask a model"""
    worker_ms, redis_ms, scripts = zip(*(one_by_one(rig) for _ in range(rig.rounds)), strict=True)
    both_ms = list(map(sum, zip(worker_ms, redis_ms, strict=True)))
    yield Figure("processor time a row: the worker and Redis", "ms", both_ms)
    yield Figure("of that, Redis", "ms", redis_ms)
    yield Figure("scripts a row", "scripts", scripts)


def one_by_one(rig: Rig) -> tuple[float, float, float]:
    """For a row: the milliseconds of the worker and of Redis, and the scripts."""
    with provider(_ANSWER_S) as mock:
        rig.reset(more=METERED.format(url=mock.url) + HANDLER)
        add_rows(rig, _ROWS)
        with rig.workers("--slots", _SLOTS, env={"BENCH_KEY": mock.key}) as worker:

            def totals() -> tuple[float, float, float]:
                return 1000 * cpu_s(worker), 1000 * rig.redis_cpu_s(), rig.scripts_run()

            first, before = rig.wait_for_successes(_ROWS // 5), totals()
            rows = rig.wait_for_successes(_ROWS) - first
            after = totals()
        bill = mock.calls_answered() * COST_OF_A_CALL
    if (books := cost_of_rows(rig)) != bill:
        raise RuntimeError(f"The books say {books}, and the provider's bill {bill}.")
    worker_ms, redis_ms, scripts = ((a - b) / rows for a, b in zip(after, before, strict=True))
    return worker_ms, redis_ms, scripts


def add_rows(rig: Rig, count: int, by: str | None = None) -> list[str]:
    """Returns their prompts."""
    prompts = [f"Review {number}: " + "word " * 50 for number in range(count)]
    with Client(rig.url) as tide:
        tide.submit_many([{"text": text} for text in prompts], target="ask", batch="rows", by=by)
    return prompts


def cost_of_rows(rig: Rig) -> Decimal:
    with Client(rig.url) as tide:
        return Decimal(tide.batch("rows").status().cost)
