"""The flex tier, for the calls of a job that has a `by`."""

import asyncio
import json
from contextlib import closing
from datetime import timedelta
from decimal import Decimal

import pytest

from lowtide.admission.spending import read_spending
from lowtide.admission.tiers import Tiers
from lowtide.jobs.meter.flex import Leeway, Withholder
from lowtide.jobs.meter.wire.formats import FORMATS
from lowtide.jobs.meter.wire.reply import Reply as Head
from lowtide.jobs.query.status import read_status
from lowtide.jobs.query.why import why
from lowtide.jobs.worker.settlement import settle_call
from tests.jobs.meter.conftest import held, spent
from tests.support.billing_provider import PRICE, Reply
from tests.support.executions import Bench

NO_CAPACITY = {"type": "resource_unavailable", "code": "flex_unavailable", "message": "Later."}


def ask_twice(text):
    from openai import OpenAI

    messages = [{"role": "user", "content": text}]
    create = OpenAI(max_retries=0).chat.completions.create
    first = create(model="m", messages=messages, stream=True)
    said = "".join(chunk.choices[0].delta.content or "" for chunk in first)
    create(model="m", messages=messages, service_tier="default")
    return said


@pytest.fixture
def work(fleet, store, provider, tmp_path):
    fleet.apply(f"""
        [providers.p]
        api = {{ openai = "{provider.url}/v1", key_env = "REAL_KEY" }}
        price = {PRICE}
        tiers = {{ flex = 0.5 }}
        [handlers.h]
        kind = "llm"
        provider = "p"
        model = "m"
        [handlers.f]
        kind = "function"
        provider = "p"
        function = "{__name__}.ask_twice"
    """)
    provider.reply_to = lambda seen: (
        provider.script.pop(0) if provider.script else Reply(tier=seen.body.get("service_tier"))
    )

    def work():
        for claim in fleet.claim():
            store.run(*settle_call([bench.perform(claim)]))
        return [seen.body.get("service_tier") for seen in provider.seen]

    with closing(Bench(store, tmp_path)) as bench:
        yield work


def refusal(wait_s):
    return Reply(status=429, error=NO_CAPACITY, headers={"retry-after": str(wait_s)})


@pytest.mark.parametrize(("by", "tier"), [("2h", "flex"), ("29m", None), (None, None)])
def test_only_a_job_with_time_to_spare_takes_it(fleet, store, provider, work, by, tier):
    job = fleet.add(target="h", args=["x"], by=by)

    assert work() == [tier]
    assert spent(store) == pytest.approx(provider.bill, abs=Decimal("1e-6"))
    assert fleet.job(job).saved == pytest.approx(provider.bill if tier else 0, abs=Decimal("1e-6"))
    used = read_spending(store, [store.now().date()], "tier")[tier or "standard"]
    assert (used.output_tokens, used.input_tokens) == (100, provider.tokens - 100)


def test_without_capacity_it_waits_in_line_until_the_margin(fleet, store, provider, work):
    provider.script = [refusal(300), refusal(300)]
    job = fleet.add(target="h", args=["x"], by="37m")

    assert work() == work() == ["flex"]
    assert (fleet.job(job).state, read_status(store).holds, held(store)) == ("waiting", [], [])
    assert "the flex tier has no capacity" in why(store, job).reasons[0].detail
    fleet.clock.advance(seconds=300)
    assert work() == ["flex", "flex"]
    fleet.clock.advance(seconds=120)
    assert work() == ["flex", "flex", None]
    assert (fleet.job(job).state, fleet.job(job).attempts) == ("succeeded", 1)
    assert spent(store) == provider.bill


def test_a_functions_call_waits_in_the_meter_and_its_own_tier_stays(fleet, provider, work):
    provider.script = [refusal(0.1)]
    job = fleet.add(target="f", args=["x"], by="2h")

    assert work() == ["flex", "flex", "default"]
    assert fleet.job(job).receipt.summary == "Hello"


def test_a_model_without_the_tier_is_asked_for_it_once(fleet, provider, work):
    provider.script = [Reply(status=400, error={"message": "Invalid service_tier argument"})]
    jobs = [fleet.add(target="h", args=["x"], by="2h") for _ in range(2)]

    assert work() == ["flex", None, None]
    assert {fleet.job(job).state for job in jobs} == {"succeeded"}


def test_a_call_never_waits_until_its_client_or_its_job_gives_up():
    tiers, day = Tiers(flex="0.5"), timedelta(days=1)
    for timeout_s, longest_s in [(3600, 240), (60, 30)]:
        leeway = Leeway.of(day, timeout_s, is_one_call=False)
        asked_at = leeway.by - day.total_seconds()
        assert leeway.pause_s(tiers, asked_at, 900) == pytest.approx(longest_s, abs=5)
        assert leeway.takes_flex(tiers, asked_at)
        assert not leeway.takes_flex(tiers, asked_at - 240)


def test_a_stream_is_withheld_until_the_model_is_at_work():
    heard = []

    class Listener:
        async def begin(self, data):
            heard.append(data)

        write = begin

    async def listen():
        request = FORMATS["openai"].paid["/chat/completions"](b'{"model": "m", "stream": true}')
        withholder = Withholder(Listener(), reader := request.new_reader())
        await withholder.begin(Head(200, b""))
        for delta, count in [({"role": "assistant"}, 0), ({"content": "Hi"}, 2)]:
            event = json.dumps({"choices": [{"delta": delta}]})
            await withholder.write(reader.feed(f"data: {event}\n".encode()))
            assert len(heard) == count

    asyncio.run(listen())
    assert b"assistant" in heard[1]
