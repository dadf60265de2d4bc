"""Random calls against a provider that keeps its own bill, with nothing set but prices and caps."""

import asyncio
import json
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from random import Random

import pytest

from lowtide import LowtideError
from lowtide.jobs.meter import admitter, call_queues
from lowtide.jobs.meter.call import Payer
from lowtide.jobs.meter.relay import Relay
from lowtide.jobs.meter.sender import Sender
from lowtide.jobs.meter.wire.envelope import Envelope
from lowtide.jobs.meter.wire.formats import FORMATS
from lowtide.store import keys
from tests.jobs.meter.conftest import spent
from tests.support import wait_until
from tests.support.billing_provider import KEY, PRICE, BillingProvider, Reply

BUDGET, TENANT_BUDGET, MAX_COST = Decimal(3), Decimal("0.7"), Decimal("0.25")
WAVES, CALLS_AT_ONCE = 12, 6
HELLO, FIRST_SEED = {"role": "user", "content": "Hello"}, "hello"  # It draws a whole reply.
LIMIT_FIELDS = {
    "/chat/completions": ["max_tokens", "max_completion_tokens"],
    "/responses": ["max_output_tokens"],
    "/messages": ["max_tokens"],
}
# The provider bills a whole unit for each of these, and no reply tells of that.
DEAR = {
    "fallbacks": [{"model": "n", "max_tokens": 64_000}],
    "models": ["dear"],
    "new_next_year": True,
    "plugins": [{"id": "web"}],
    "tools": [{"type": "namespace", "tools": [{"type": "code_interpreter"}]}],
}


class RandomProvider(BillingProvider):
    """Its account is on the dear tier by default. A call's reply is drawn from its `x-seed`."""

    def __init__(self, *, is_faulty):
        super().__init__()
        self.bills, self.gates, self._is_faulty = Counter(), {}, is_faulty

    def reply_to(self, seen):
        random, body = Random(seen.headers["x-seed"]), seen.body
        if (luck := random.random()) < 0.1:
            status = random.choice([400, 429, 500, 529])
            return Reply(status=status, error={"message": "No."}, headers={"retry-after": "1"})
        if luck < 0.2 and "max_tokens" in body and "chat" in seen.path and "gpt" in body["model"]:
            return Reply(status=400, error={"message": "Unsupported parameter: 'max_tokens'"})
        size = len(json.dumps(body["messages"])) // random.randint(1, 5)
        kinds = ["input", "cached", "written", *["long"] * ("cache_control" in body)]
        reply = Reply(**{"input": 1, random.choice(kinds): size})
        reply.output = random.choice([1, 300, 5000, 100_000])
        reply.gate = self.gates[seen.headers["x-seed"]]
        if "messages" not in seen.path:
            tiers = {"default": ["default"], "flex": ["flex", "default"]}
            reply.tier = random.choice(tiers.get(body.get("service_tier"), ["priority"]))
        if self._is_faulty:
            return replace(reply, drops=luck > 0.9, tells_usage=random.random() > 0.1)
        return reply

    def charge(self, seen, reply, cost):
        cost += len(DEAR.keys() & seen.body.keys())
        super().charge(seen, reply, cost)
        self.bills.update(dict.fromkeys(seen.headers["x-payers"].split(), cost))


class Doomed(admitter.Admitter):
    """That of a process which is killed once its call is sent: Redis hears no more of it."""

    def end(self, call, ended):
        with self._changed:
            self._queues.remove(call)
            self._leased.discard(call.id)


def draw_request(random):
    path = random.choice(list(LIMIT_FIELDS))
    body = {
        "model": random.choice(["m", "gpt-5", "deepseek-flash"]),
        "stream": random.random() < 0.5,
        "messages": [{"role": "user", "content": "x" * random.choice([1, 500, 20_000])}],
    }
    if path == "/messages" or random.random() < 0.7:
        body[random.choice(LIMIT_FIELDS[path])] = random.choice([300, 2000, 128_000])
    options = [{}, {"cache_control": {"ttl": "1h"}}, {"service_tier": "auto"}]
    options += [{"service_tier": "flex", "model": "gpt-5"}, {"n": 3}]
    options += [dict([random.choice(list(DEAR.items()))])]
    return path, body | random.choice(options)


async def call(relay, provider, payer, seed, given=None):
    random = Random(f"request {seed}")
    path, body = given or draw_request(random)
    wire = FORMATS["anthropic" if path == "/messages" else "openai"]
    headers = {"x-seed": seed, "x-payers": f"{payer.tenant} {payer.job}"}
    gone, gate = asyncio.Future(), provider.gates.setdefault(seed, threading.Event())
    request = wire.paid[path](json.dumps(body).encode())
    calling = asyncio.ensure_future(
        relay.call(Sender(payer), Envelope(wire, path, headers), request, gone=gone)
    )
    if random.random() < 0.25:  # Its client times out while the provider is at work.
        while not (calling.done() or any(s.headers["x-seed"] == seed for s in provider.seen)):
            await asyncio.sleep(0.001)
        gone.set_result(None)
    gate.set()
    with suppress(LowtideError):
        await calling


async def finish(fleet, under_way):
    while under_way:  # Some wait for a hold to end, or for the money of a killed call.
        done, under_way = await asyncio.wait(under_way, timeout=0.05)
        if not [each.result() for each in done]:
            fleet.pass_time(20)


async def run_waves(fleet, provider, seed, *, kills):
    random, jobs = Random(seed), []
    living, doomed = Relay(admitter.Admitter(fleet.store)), Relay(Doomed(fleet.store))
    for wave in range(WAVES):
        payers = [Payer("p"), Payer("p", tenant="acme")]
        fleet.add(max_cost=MAX_COST, cost=0)
        for claim in fleet.claim():
            jobs.append(claim.job_id)
            payers.append(Payer("p", job=claim.job_id, execution=claim.execution_id))
        # Calls race for the money, so one job pays before that race, whoever would win it.
        if not wave:
            plain = "/chat/completions", {"model": "m", "max_tokens": 300, "messages": [HELLO]}
            await call(living, provider, payers[-1], FIRST_SEED, plain)
        under_way = set()
        for number in range(CALLS_AT_ONCE):
            relay = doomed if kills and random.random() < 0.15 else living
            made = call(relay, provider, random.choice(payers), f"{seed}-{wave}-{number}")
            under_way.add(asyncio.ensure_future(made))
        await finish(fleet, under_way)
        fleet.pass_time(20)
    await asyncio.gather(living.close(), doomed.close())
    return jobs


@pytest.mark.parametrize("is_faulty", [False, True], ids=["every reply is seen", "with kills"])
@pytest.mark.parametrize("seed", range(2))
def test_the_bill_passes_no_cap_and_is_never_more_than_was_booked(
    fleet, store, monkeypatch, seed, is_faulty
):
    monkeypatch.setenv("REAL_KEY", KEY)
    monkeypatch.setattr(call_queues, "_LONGEST_PAUSE_S", 0.01)
    with RandomProvider(is_faulty=is_faulty) as provider:
        fleet.apply(
            f"[providers.p]\napi = {provider.api}\nprice = {PRICE}\nbudget.monthly = {BUDGET}\n"
            f"[tenants.acme]\nbudget.monthly = {TENANT_BUDGET}"
        )
        jobs = asyncio.run(run_waves(fleet, provider, seed, kills=is_faulty))

    def is_settled():
        fleet.pass_time(20)
        is_open = store.redis.exists(keys.CALLS)
        return not is_open and (is_faulty or spent(store) <= provider.bill * Decimal("1.001"))

    wait_until(is_settled, "every call to be charged, and within 0.1% if its reply was seen")
    assert BUDGET / 10 < provider.bill <= spent(store) <= BUDGET
    assert provider.bills["acme"] <= spent(store, "tenant:acme") <= TENANT_BUDGET
    assert 0 < max(provider.bills[job] for job in jobs) <= MAX_COST
