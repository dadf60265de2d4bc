"""Idempotent functions whose calls go into provider batches."""

# ruff: noqa: F811

import json

import pytest

from lowtide.jobs.control.control import cancel
from lowtide.jobs.meter.batching import gathering
from lowtide.jobs.meter.wire.formats import FORMATS
from lowtide.jobs.query.records import fetch_with_result
from tests.jobs.meter.test_provider_batches import night, provider, sdk  # noqa: F401
from tests.support.batch_provider import Fate, answer_to, standard_price

ROUND = (2, 1)  # seconds until a provider batch is sent, and until it is collected


@pytest.fixture
def add(night, monkeypatch):
    monkeypatch.setattr(gathering, "_QUIET_S", 0.01)

    def add(function, *args, **options):
        target = f"tests.jobs.meter.conversations.{function}"
        options = {"idempotent": True, "by": "3h"} | options
        return night.fleet.add(target=target, args=list(args), **options)

    return add


def test_a_function_pays_half_and_is_tracked_between_its_calls(night, add):
    job_id, said = add("in_turn", "Hi"), ["Hi"]
    for _ in range(3):
        night.work()
        assert night.fleet.job(job_id).state == "tracking"
        night.check_books()
        night.run(*ROUND)
        said.append(answer_to(said[-1]))
    job, result = fetch_with_result(night.store, job_id)
    assert (result, job.attempts, job.calls, job.replayed) == (said[-1], 1, 3, 0)
    assert night.provider.bill == sum(map(standard_price, said[:3])) / 2
    night.check_clean()


def test_calls_that_are_made_at_once_go_together(night, add, monkeypatch):
    monkeypatch.setattr(gathering, "_QUIET_S", 0.5)
    job_id = add("at_once", *"abca")
    night.run(*ROUND)
    assert fetch_with_result(night.store, job_id)[1] == list(map(answer_to, "abca"))
    assert [len(batch.calls) for batch in night.provider.created] == [4]
    night.check_clean()


def test_a_loop_too_long_for_its_deadline_finishes_at_the_standard_price(night, add):
    job_id = add("in_turn", "Hi", 5)
    night.run(2, 4000, 2, 4000)
    assert night.fleet.job(job_id).state == "succeeded"
    assert (len(night.provider.created), night.provider.standard_calls) == (2, 3)
    assert set(night.provider.paid.values()) == {1}


def test_a_function_that_is_not_idempotent_is_never_parked(night, add):
    job_id = add("in_turn", "Hi", idempotent=False)
    night.work()
    assert (night.fleet.job(job_id).state, night.provider.standard_calls) == ("succeeded", 3)


def test_a_function_that_asks_differently_each_time_wastes_one_round(night, add):
    job_id = add("with_a_clock")
    night.run(*ROUND)
    assert (night.fleet.job(job_id).state, night.provider.standard_calls) == ("succeeded", 3)


def test_catching_the_error_buys_nothing_and_is_no_result(night, add):
    job_id = add("with_a_plan_b")
    night.run(*ROUND)
    assert fetch_with_result(night.store, job_id)[1] == answer_to("plan A")
    assert night.provider.paid == {"plan A": 1}


def test_a_call_that_the_batch_refuses_is_made_the_standard_way(night, add):
    night.provider.errors["Hi"] = [(400, "The prompt is too long.")]
    job_id = add("in_turn", "Hi", 1)
    night.run(*ROUND)
    assert (night.fleet.job(job_id).state, night.provider.standard_calls) == ("succeeded", 1)


def test_a_waiting_function_can_be_canceled(night, add):
    night.provider.usual = Fate(share=0)
    job_id = add("in_turn", "Hi")
    night.run(2)
    cancel(night.store, job_id)
    night.run(1, 2, 2)
    assert (night.fleet.job(job_id).state, night.provider.bill) == ("canceled", 0)
    night.check_clean()


def streamed(wire, path, reply):
    request = FORMATS[wire].paid[path](b'{"model": "m", "stream": true}')
    assert not request.unstreamed().is_stream
    lines = request.as_stream(json.loads(json.dumps(reply))).splitlines()
    return [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]


def test_anthropics_sdk_reads_the_same_message_from_the_stream():
    from anthropic.lib.streaming._messages import accumulate_event

    content = [
        {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"},
        {"type": "text", "text": "I will look."},
        {"type": "tool_use", "id": "t", "name": "look_up", "input": {"step": 1}},
    ]
    reply = {"id": "r", "type": "message", "role": "assistant", "model": "m", "content": content}
    reply |= {"stop_reason": "tool_use", "usage": {"input_tokens": 1, "output_tokens": 2}}
    message, buffers = None, {}
    for event in streamed("anthropic", "/messages", reply):
        message = accumulate_event(event=event, current_snapshot=message, json_bufs=buffers)
    assert message.model_dump(exclude_none=True) == reply


def test_openais_sdk_reads_the_same_completion_from_the_stream():
    from openai.lib.streaming.chat import ChatCompletionStreamState
    from openai.types.chat import ChatCompletionChunk

    call = {"id": "t", "type": "function", "function": {"name": "look_up", "arguments": "{}"}}
    message = {"role": "assistant", "content": "I will look.", "tool_calls": [call]}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls"}
    state = ChatCompletionStreamState()
    reply = {"id": "r", "created": 1, "model": "m", "choices": [choice]}
    for chunk in streamed("openai", "/chat/completions", reply):
        state.handle_chunk(ChatCompletionChunk(**chunk))
    message["tool_calls"] = [call | {"index": 0}]
    assert state.get_final_completion().choices[0].model_dump(exclude_none=True) == choice
