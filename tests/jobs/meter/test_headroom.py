"""Rate limits that are learnt from the headers of replies."""

import asyncio
import json
import random

import pytest

from lowtide.jobs.meter.admitter import Admitter
from lowtide.jobs.meter.call import Payer
from lowtide.jobs.meter.relay import Relay
from lowtide.jobs.meter.sender import Sender
from lowtide.jobs.meter.wire.envelope import Envelope
from lowtide.jobs.meter.wire.formats import FORMATS
from lowtide.jobs.meter.wire.headroom import stated_in
from tests.jobs.meter.conftest import held
from tests.support import wait_until
from tests.support.billing_provider import Reply
from tests.support.calls import admit, end

DRAWS = {"requests": 1, "tokens": 100}


def headers(kind, limit, remaining, reset, naming="x-ratelimit-{part}-{kind}"):
    parts = {"limit": limit, "remaining": remaining, "reset": reset}
    return {naming.format(part=part, kind=kind): str(value) for part, value in parts.items()}


def ask(store, name, model="m"):
    return admit(store, str(name), 0, model=model, terms={"draws": DRAWS})


def test_the_headers_of_each_provider_and_their_lookalikes():
    tokens = {"tokens": {"limit": 6000, "remaining": 5000, "reset_ms": 7660}}
    groq = headers("requests", 14400, 14370, "2m59.56s") | headers("tokens", 6000, 5000, "7.66s")
    azure = headers("requests", -1, -1, 0) | headers("tokens", 6000, 5000, 7.66)
    assert stated_in(groq) == stated_in(azure) == tokens
    assert stated_in(headers("tokens", "1e9", "²", "soon")) == stated_in({}) == {}

    anthropic = {"date": "Mon, 04 Jan 2027 12:00:00 GMT"}
    for kind in ("tokens", "input-tokens"):
        naming = "anthropic-ratelimit-{kind}-{part}"
        anthropic |= headers(kind, 6000, 5000, "2027-01-04T12:00:07.66Z", naming)
    assert stated_in(anthropic) == {"input-tokens": tokens["tokens"]}


@pytest.mark.parametrize("kind", DRAWS)
@pytest.mark.parametrize("refills", ["evenly", "as calls age"])
def test_calls_that_overtake_each_other_meet_no_refusal(fleet, store, kind, refills):
    """The provider allows 20 calls a minute, and 12 at a time are wanted."""
    fleet.apply()
    chance, counted, level = random.Random(1), [], 20.0
    sent, answered, done = [], {}, 0
    for second in range(170):
        level, counted = min(20, level + 1 / 3), [at for at in counted if at > second - 60]
        while len(sent) + len(answered) < 12 and "grant" in ask(store, name := chance.random()):
            sent.append(name)
        chance.shuffle(sent)
        while sent and chance.random() < 0.9:
            level, counted = level - 1, [*counted, second]
            left, reset_s = (
                (level, 3 * (20 - level)) if refills == "evenly" else (20 - len(counted), 60)
            )
            assert left >= 0
            said = headers(kind, 20 * DRAWS[kind], int(left) * DRAWS[kind], f"{reset_s:.3f}s")
            answered[sent.pop()] = stated_in(said)
        for name in [name for name in answered if chance.random() < 0.7]:
            end(store, str(name), 0, stated=answered.pop(name))
            done += 1
        fleet.clock.advance(seconds=1)
    assert done >= 50


def test_a_provider_that_states_nothing_is_held_back_only_until_it_answers(fleet, store):
    fleet.apply()
    assert ["grant" in ask(store, n) for n in range(5)] == [True] * 4 + [False]
    fleet.clock.advance(seconds=1)
    assert ["grant" in ask(store, n) for n in range(4, 9)] == [True] * 4 + [False]
    end(store, "0", 0, stated={})
    assert all("grant" in ask(store, n) for n in range(8, 40))


def test_a_configured_limit_still_binds(fleet, store):
    fleet.apply("[providers.p]\nrequests_per_minute = 2")
    ask(store, 0)
    end(store, "0", 0, stated=stated_in(headers("requests", 500, 499, "1s")))
    assert ["grant" in ask(store, n) for n in (1, 2)] == [True, False]


def test_what_one_worker_hears_binds_the_others_for_that_model(fleet, store, provider):
    async def call():
        wire, relay = FORMATS["openai"], Relay(Admitter(store))
        request = wire.paid["/responses"](json.dumps({"model": "m"}).encode())
        envelope = Envelope(wire, "/responses", {})
        await relay.call(Sender(Payer("p")), envelope, request, gone=asyncio.Future())
        await relay.close()

    fleet.apply(f"[providers.p]\napi = {provider.api}")
    provider.usual = Reply(status=400, headers=headers("requests", 60, 0, "20s"))
    asyncio.run(call())
    wait_until(lambda: not held(store), "the call to end")

    (blocker,) = ask(store, 0)["blockers"]
    assert (blocker["cause"], blocker["wait_us"]) == ("stated", 20_000_000)
    assert "grant" in ask(store, 1, model="other")
