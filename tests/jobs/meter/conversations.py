"""Jobs that call a model several times. None knows anything of lowtide."""

import json
import os
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache


def ask(prompt):
    body = {"model": "m", "max_tokens": 300, "messages": [{"role": "user", "content": prompt}]}
    request = urllib.request.Request(
        f"{os.environ['OPENAI_BASE_URL']}/chat/completions",
        json.dumps(body).encode(),
        {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"},
    )
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


def in_turn(prompt, calls=3):
    for _ in range(calls):
        prompt = ask(prompt)
    return prompt


def at_once(*prompts):
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(ask, prompts))


def with_a_clock():
    return in_turn(str(time.time_ns()))


def with_a_plan_b():
    for prompt in ("plan A", "plan B"):
        with suppress(OSError):
            return ask(prompt)
    return "gave up"


@cache
def _client(sdk):
    return getattr(__import__(sdk), {"openai": "OpenAI", "anthropic": "Anthropic"}[sdk])()


def _by_hand(sdk, prompts, **options):
    client = _client(sdk).with_options(**options)
    for prompt in prompts:
        asked = {"model": "m", "max_tokens": 300, "messages": [{"role": "user", "content": prompt}]}
        if sdk == "openai":
            yield client.chat.completions.create(**asked).id
        else:
            yield client.messages.create(**asked).id


def _by_agent(sdk, prompt):
    from pydantic_ai import Agent

    agent = Agent("openai-chat:m" if sdk == "openai" else "anthropic:m")

    @agent.tool_plain
    def look_up(step: int) -> str:
        return f"page {step}"

    messages = agent.run_sync(prompt).all_messages()
    return [message.provider_response_id for message in messages if message.kind == "response"]


def talk(kit, name, calls, failures=0):
    """The ids of its replies. Its agent is told to call a tool until it has had so many."""
    sdk, _, framework = kit.partition("+")
    if framework:
        replies = _by_agent(sdk, f"{name} {calls}")
    else:
        replies = list(_by_hand(sdk, [f"{name} {step}" for step in range(calls)]))
    if int(os.environ["LOWTIDE_ATTEMPT"]) <= failures:
        raise RuntimeError("It failed after its calls.")
    return replies


def twice(kit):
    return talk(kit, "same", 1) + talk(kit, "same", 1)


def impatiently(sdk):
    return list(_by_hand(sdk, ["slow"], timeout=0.5, max_retries=5))
