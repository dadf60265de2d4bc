"""Three weeks of work and the morning after, for every view of the page to have something."""

import json
import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from lowtide.admission.usage import Usage
from lowtide.dispatcher.schedules.scheduler import Scheduler
from lowtide.dispatcher.schedules.settings import ScheduleSettings
from lowtide.jobs.control.control import retry
from lowtide.jobs.submit.enqueue import NewBatch
from lowtide.jobs.worker.claims import Claimer
from tests.support.scenes import BUSY_POLICY, busy_morning

LOG = (
    "\x1b[1m$ pytest tests/upload\x1b[0m\n"
    "tests/upload/test_parts.py \x1b[32m.......\x1b[31mF\x1b[32m..\x1b[0m\n"
    "\x1b[31mFAILED\x1b[0m test_cleanup - \x1b[2mFileNotFoundError: part-3\x1b[0m\n"
    "\x1b[36mEditing\x1b[0m upload/cleanup.py\n"
    "  10%\r  60%\r\x1b[1;32m10 passed\x1b[0m in 1.84s\n"
)
_MODELS = {"deepseek": ("deepseek-flash", "deepseek-v4-pro"), "claude": ("claude-sonnet",)}


AGENT = """
[handlers.writer]
kind = "agent"
agent = "claude"
provider = "claude"
"""


def add_batch(fleet, name, count, budget=None, **options):
    requests = [fleet.request(batch=name, row={"n": n}, **options) for n in range(count)]
    return [job.id for job in fleet.enqueuer.enqueue(requests, batch=NewBatch.of(budget, False))]


def ask(fleet, question, title="Translate the guide"):
    job = fleet.add(title, target="writer", provider=None, args=[title])
    asks = {"needs_person": True, "error": "blocked", "details": {"question": question}}
    fleet.settle(*fleet.claim(1), "failed", **asks)
    return job


def three_weeks(fleet, folder):
    """Returns the id of a job that failed once, was retried, and succeeded."""
    chance, fleet.claimer = random.Random(7), Claimer("build-1")
    for days_ago in range(21, 0, -1):
        fleet.clock.set(datetime(2027, 1, 3, 14, tzinfo=UTC) - timedelta(days=days_ago))
        fleet.apply(BUSY_POLICY)
        for provider, models in _MODELS.items():
            for model in models:
                fleet.add(provider=provider, tenant=chance.choice(["acme", "globex"]))
                cents = chance.randrange(40, 800)
                usage = Usage(Decimal(cents) / 100, cents * 9000, model=model)
                fleet.settle(fleet.claim()[0], usage=usage)

    fleet.clock.set(datetime(2027, 1, 3, 14, tzinfo=UTC))
    add_batch(fleet, "reviews", 60, title="Classify a review", provider="deepseek")
    for number in range(60):
        (claim,) = fleet.claim(1)
        fleet.clock.advance(seconds=40)
        if number % 8:
            fleet.settle(claim, cost="0.012", output="positive")
        else:
            fleet.settle(claim, "failed", cost="0.004", error=f"row {number} has no text")

    text = "The cleanup test fails now and then.\nFind the cause, and mend it."
    job = fleet.add("Mend the cleanup test", target="agent", provider="deepseek", args=[text])
    (claim,) = fleet.claim()
    fleet.clock.advance(minutes=14)
    fleet.settle(claim, "failed", cost="0.21", error="it was idle for 10m")
    fleet.clock.advance(minutes=5)
    retry(fleet.store, job, by="ana (web)")
    (claim,) = fleet.claim()
    fleet.clock.advance(minutes=12)
    said = "The cleanup raced the last part's upload.\nIt now waits for all parts."
    fleet.settle(claim, cost="0.64", tokens=412_300, output=said, result_json=json.dumps(said))
    fleet.store.redis.set(f"lowtide:log:{job}", LOG)

    fleet.apply(BUSY_POLICY + AGENT)
    ask(fleet, "Should the product's name be translated too?")

    busy_morning(fleet, folder)
    settings = ScheduleSettings(cron="0 7 * * 1-5", handler="agent", text="Summarise the commits")
    Scheduler(fleet.store, fleet.enqueuer, {"digest": settings}, "Asia/Shanghai").step()
    return job
