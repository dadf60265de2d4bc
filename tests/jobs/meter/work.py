"""Jobs as users write them. Only the last few know anything of lowtide."""

import asyncio
import json
import os
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import lowtide

ASK = [{"role": "user", "content": "Say hello."}]
_pool = ThreadPoolExecutor(1)


@cache
def module_level_client():
    import openai

    return openai.OpenAI()


def chat(times=1):
    for _ in range(times):
        reply = module_level_client().chat.completions.create(model="m", messages=ASK)
    return [os.getpid(), reply.choices[0].message.content]


def every_route():
    import anthropic

    gpt, claude = module_level_client(), anthropic.Anthropic()
    chunks = gpt.chat.completions.create(model="m", messages=ASK, stream=True)
    events = gpt.responses.create(model="m", input="Hi", stream=True)
    with claude.messages.stream(model="m", max_tokens=500, messages=ASK) as stream:
        streamed = stream.get_final_text()
    claude.messages.count_tokens(model="m", messages=ASK)
    gpt.models.list()
    gpt.embeddings.create(model="m", input="Hi", encoding_format="float")
    return [
        chat()[1],
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks),
        gpt.responses.create(model="m", input="Hi").output_text,
        "".join(event.delta for event in events if event.type.endswith("delta")),
        claude.messages.create(model="m", max_tokens=500, messages=ASK).content[0].text,
        streamed,
    ]


def post(limit=300):
    """Lighter than an SDK, for when there are many processes."""
    request = urllib.request.Request(
        f"{os.environ['OPENAI_BASE_URL']}/chat/completions",
        json.dumps({"model": "m", "messages": ASK, "max_tokens": limit}).encode(),
        {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"},
    )
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)["usage"]


def loop():
    while True:
        post()


def show_environment():
    print(os.environ)
    return dict(os.environ)


def post_and_report():
    usage = post()
    lowtide.report(input_tokens=usage["prompt_tokens"], output_tokens=usage["completion_tokens"])


def with_own_client():
    import openai

    client = openai.OpenAI(**lowtide.current_job().api.openai)
    client.chat.completions.create(model="m", messages=ASK)
    return os.getpid()


def describe():
    job = lowtide.current_job()
    return [job.id, job.tenant, job.attempt]


def with_permits(*costs):
    job = lowtide.current_job()
    for cost in costs:
        with job.permit(cost=0.1) as permit:
            permit.report(cost=cost)
    with job.permit(cost=0.1):
        lowtide.report(input_tokens=1000)


async def with_async_permits(count):
    async def call():
        async with lowtide.current_job().permit(cost=0.1) as permit:
            permit.report(cost=0.01)

    await asyncio.gather(*(call() for _ in range(count)))


def report_steps(path):
    while True:
        with open(path, "a") as file:
            file.write("x")
        lowtide.report(cost=0.1)


def report_and_stay(**used):
    lowtide.report(**used)
    time.sleep(600)


def report_each(*entries):
    for entry in entries:
        lowtide.report(**entry)


def report_nan():
    lowtide.report(cost=float("nan"), input_tokens=1000)
    return "kept"


def report_from_threads():
    thread = threading.Thread(target=lambda: lowtide.report(cost=0.01))
    thread.start()
    thread.join()
    _pool.submit(lowtide.report, cost=0.02).result()
    return _pool.submit(describe).result()


def embed_and_answer(times=1):
    import anthropic
    import openai

    gpt, claude = openai.OpenAI(max_retries=0), anthropic.Anthropic()
    for _ in range(times):
        gpt.embeddings.create(model="m", input="Hi", encoding_format="float")
        reply = claude.messages.create(model="m", max_tokens=500, messages=ASK)
    return reply.content[0].text


def call_by_name(provider):
    import openai

    job = lowtide.current_job()
    with job.permit(provider=provider, cost=0.25):
        pass
    client = openai.OpenAI(**job.apis[provider].openai)
    return client.chat.completions.create(model="m", messages=ASK).choices[0].message.content
