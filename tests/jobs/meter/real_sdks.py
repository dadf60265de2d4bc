"""The journal under real workers, SDKs and pydantic-ai's tool loop. `make test-sdks` runs them."""

import json
import shutil
import threading
from decimal import Decimal
from pathlib import Path

import pytest

from lowtide import Client
from lowtide.jobs.meter.wire.streaming import messages_stream
from lowtide.store import keys
from tests.jobs.meter.conftest import held, spent
from tests.support import wait_until
from tests.support.batch_provider import KEY, PRICE, BatchProvider, Fate, standard_price

KITS = ["openai", "anthropic", "openai+pydantic-ai", "anthropic+pydantic-ai"]
each_kit = pytest.mark.parametrize("kit", KITS)


class ToolProvider(BatchProvider):
    """Offered a tool, its model calls that until it has made as many replies as the prompt says."""

    def __init__(self):
        super().__init__()
        self.stops_at, self.gate = None, threading.Event()
        self.list_price = Decimal(0)

    def answer(self, method, path, headers, raw):
        status, reply = super().answer(method, path, headers, raw)
        if self.standard_calls == self.stops_at:
            self.gate.wait(60)
        is_stream = path.startswith("/v1/messages?") and json.loads(raw).get("stream")
        return status, messages_stream(reply) if is_stream else reply

    def content_type(self, reply):
        return "text/event-stream" if reply.startswith(b"event:") else "application/json"

    def _serve(self, sdk, body, share):
        first = body["messages"][0]["content"]
        prompt = first if isinstance(first, str) else first[0]["text"]
        step = sum(turn["role"] == "assistant" for turn in body["messages"])
        self.list_price += standard_price(said := f"{prompt} {step}")
        reply = super()._serve(sdk, body | {"messages": [{"content": said}]}, share)
        reply["created"] = 1
        if not body.get("tools") or step + 1 >= int(prompt.split()[-1]):
            return reply
        call_id, arguments = f"call-{reply['id']}", {"step": step}
        if sdk == "anthropic":
            use = {"type": "tool_use", "id": call_id, "name": "look_up", "input": arguments}
            return reply | {"content": [use], "stop_reason": "tool_use"}
        function = {"name": "look_up", "arguments": json.dumps(arguments)}
        calls = [{"id": call_id, "type": "function", "function": function}]
        message = {"role": "assistant", "content": None, "tool_calls": calls}
        return reply | {
            "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}]
        }


@pytest.fixture
def provider():
    with ToolProvider() as provider:
        yield provider
        provider.gate.set()


@pytest.fixture
def client(project, server, provider):
    shutil.copy(Path(__file__).with_name("conversations.py"), project.folder)
    api = f'{{ openai = "{provider.url}/v1", anthropic = "{provider.url}", key_env = "KEY" }}'
    project.apply(
        f'lease = "5s"\n[providers.p]\napi = {api}\nprice = {PRICE}\ntiers = {{ batch = 0.5 }}'
    )
    with Client(server.url) as client:
        yield client
    assert project.store.redis.keys(keys.JOURNAL + "*") == held(project.store) == []


def start_worker(project, slots=1):
    return project.start_workers(1, "--slots", slots, env={"KEY": KEY})[0]


def submit(client, function, *args, **options):
    return client.submit(f"conversations.{function}", args=list(args), provider="p", **options)


@each_kit
def test_ten_calls_and_a_kill_cost_eleven_with_one_in_flight(client, project, provider, kit):
    provider.stops_at, worker = 9, start_worker(project)
    job = submit(client, "talk", kit, "a", 10, idempotent=True)
    wait_until(lambda: provider.standard_calls == 9, "the ninth call", 60)
    worker.kill()
    start_worker(project)
    assert len(set(job.wait(90))) == 10
    assert (provider.paid.total(), job.receipt.replayed) == (11, 8)


@each_kit
def test_ten_calls_and_two_failures_cost_twelve(client, project, provider, kit):
    start_worker(project)
    job = submit(client, "talk", kit, "a", 10, 2, retries=2, backoff="1s")
    assert len(set(job.wait(90))) == 10
    assert (provider.paid.total(), job.receipt.cost) == (12, provider.bill)


@each_kit
def test_equal_prompts_and_equal_jobs_get_their_own_answers(client, project, kit):
    start_worker(project)
    jobs = [submit(client, "twice", kit) for _ in range(2)]
    assert len({reply for job in jobs for reply in job.wait(90)}) == 4


@pytest.mark.parametrize("sdk", KITS[:2])
def test_an_sdks_own_retry_gets_the_answer_that_is_paid_for(client, project, provider, sdk):
    provider.stops_at, _ = 1, start_worker(project)
    job = submit(client, "impatiently", sdk)
    wait_until(lambda: provider.standard_calls, "the call", 60)
    threading.Timer(2, provider.gate.set).start()
    job.wait(60)
    assert (provider.paid.total(), job.receipt.replayed) == (1, 1)


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("kits", "count"), [(KITS[:2], 200), (KITS[2:], 2)], ids=["sdks", "agents"]
)
def test_functions_cost_half_and_hold_no_slot_while_they_wait(
    client, project, provider, kits, count
):
    provider.usual = fate = Fate(after_s=3600)
    start_worker(project, slots=max(1, count // 50))
    jobs = [
        submit(client, "talk", kits[number % 2], number, 3, idempotent=True, by="12h")
        for number in range(count)
    ]
    redis = project.store.redis
    wait_until(lambda: redis.zcard(keys.JOBS + "tracking") == count, "all to be tracked", 120)
    assert not redis.exists(keys.LEASES)
    fate.after_s = 0
    assert [len(set(job.wait(180))) for job in jobs] == [3] * count
    assert (provider.paid.total(), provider.standard_calls) == (3 * count, 0)
    assert provider.bill == provider.list_price / 2
    assert abs(spent(project.store) - provider.bill) <= Decimal("0.000001")
