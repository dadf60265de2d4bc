"""A model provider that is slow, fails and hangs up now and then, and keeps an itemised bill."""

import json
import time
from collections import Counter
from decimal import Decimal
from pathlib import Path
from random import Random
from typing import NamedTuple

from tests.support.billing_provider import KEY, PRICE, BillingProvider, Reply

CAPPED_TENANTS = [f"capped{number}" for number in range(150)]
DEFAULT_COST = Decimal("0.002")
TENANT_BUDGET = Decimal("0.03")

_SETTINGS = """
[providers.model]
api = {api}
price = {price}
default_cost = {cost}
budget = {{ daily = 100000 }}
requests_per_minute = 1_000_000
tokens_per_minute = 1_000_000_000

[providers.direct]
price = {price}
default_cost = {cost}
budget = {{ daily = 100000 }}
requests_per_minute = 1_000_000
"""


class Item(NamedTuple):
    name: str  # of the job
    provider: str
    tenant: str
    call: str
    cost: Decimal
    is_dropped: bool


class _Delay:
    def __init__(self, seconds: float) -> None:
        self._until = time.monotonic() + seconds

    def is_set(self) -> bool:
        return time.monotonic() >= self._until


class ItemisingProvider(BillingProvider):
    """A run's first billed call is its start in the ledger: until then it may be put back.

    A job of the kind `llm` has no code of its own, so its end is written down here too.
    """

    def __init__(self, host: str, folder: Path) -> None:
        super().__init__(host=host)
        self.items: list[Item] = []
        self._ledger, self._runs = folder / "ledger", set[str]()
        self._prompts = Counter[str]()
        (folder / "provider.json").write_text(json.dumps({"url": f"{self.url}/v1", "key": KEY}))
        with (folder / "lowtide.toml").open("a") as settings:
            settings.write(_SETTINGS.format(api=self.api, price=PRICE, cost=DEFAULT_COST))
            for tenant in CAPPED_TENANTS:
                settings.write(f"[tenants.{tenant}]\nbudget = {{ monthly = {TENANT_BUDGET} }}\n")

    def reply_to(self, seen):
        if "x-call" in seen.headers:
            return self._draw_reply(seen)
        name, tenant = seen.body["messages"][-1]["content"].split()
        self._prompts[name] += 1
        number = self._prompts[name]
        seen.headers["x-call"] = f"{name} model {tenant} {number} {name}-{number}.{number}"
        reply = self._draw_reply(seen)
        reply.text = f"{name} {number}"
        if reply.status == 200:  # A job that is turned away goes back, with its attempt.
            self._write("fail" if reply.drops else "done", name, number)
        return reply

    def _draw_reply(self, seen):
        name, *_, call = seen.headers["x-call"].split()
        random = Random(f"{name} {call.partition('.')[2]}")
        if (luck := random.random()) < 0.03:
            return Reply(status=500)
        if luck < 0.035:
            error = {"type": "rate_limit_error"}
            return Reply(status=429, error=error, headers={"retry-after": "1"})
        delay = _Delay(random.uniform(0, 0.6))
        return Reply(output=random.randint(1, 250), gate=delay, drops=luck > 0.97)

    def charge(self, seen, reply, cost):
        super().charge(seen, reply, cost)
        name, provider, tenant, attempt, call = seen.headers["x-call"].split()
        self.items.append(Item(name, provider, tenant, call, cost, reply.drops))
        if (run := call.partition(".")[0]) not in self._runs:
            self._runs.add(run)
            self._write("start", name, attempt)

    def _write(self, event, name, attempt):
        with self._ledger.open("a") as ledger:
            ledger.write(f"{event} {name} {attempt} {time.time()}\n")
