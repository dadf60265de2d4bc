"""The meter and the agents read providers' recorded replies alike."""

import json

import pytest

from lowtide.jobs.kinds.agent.refusals import recognize_refusal
from lowtide.jobs.kinds.llm import judge
from lowtide.jobs.meter.wire.formats import FORMATS
from lowtide.jobs.meter.wire.interface import Question
from lowtide.jobs.meter.wire.openai import ChatRequest
from lowtide.jobs.meter.wire.refusals import behind_200, hold_for
from lowtide.jobs.meter.wire.reply import Reply
from tests.support.recorded_replies import ANSWERS, REFUSALS, chat, error


def reply_of(body, status=200, headers=None):
    return Reply(status, json.dumps(body).encode(), headers or {})


def verdict_on(body, schema=None):
    return judge(Question("m", "", "Hi", 100, schema, {}), FORMATS["openai"], reply_of(body))


@pytest.mark.parametrize("said", REFUSALS.values(), ids=REFUSALS)
def test_a_refusal_means_the_same_to_the_meter_and_to_an_agent(said):
    hold = hold_for(reply_of(said.body, said.status, said.headers))
    assert (hold and (hold.kind, hold.seconds)) == (said.kind and (said.kind, said.seconds))
    assert getattr(recognize_refusal(said.retold), "kind", None) == said.kind


@pytest.mark.parametrize("status", [400, 403])
def test_a_quoted_prompt_holds_nothing(status):
    quoting = error("Flagged: invalid API key", metadata={"flagged_input": "credit balance"})
    assert hold_for(reply_of(quoting, status)) is None


@pytest.mark.parametrize("body", ANSWERS.values(), ids=ANSWERS)
def test_a_whole_answer_is_its_text_alone(body):
    assert verdict_on(body).result_json == '"good"'


def test_json_may_follow_thinking():
    body = chat('<think>\n{"mood": "bad"}?\n</think>\n\n{"mood": "good"}')
    assert verdict_on(body, {"type": "object"}).result_json == '{"mood": "good"}'


@pytest.mark.parametrize(
    "body", [chat("go", "content_filter"), chat("go", "error"), chat("<think>hmm</think>")]
)
def test_a_bad_ending_or_only_thinking_is_no_answer(body):
    assert "no whole answer" in verdict_on(body).error


@pytest.mark.parametrize("is_stream", [False, True])
def test_an_error_behind_a_200_is_a_refusal(is_stream):
    body = b'{"error": {"code": 429, "message": "Provider returned error"}}'
    reader = ChatRequest(b'{"model": "m", "stream": %d}' % is_stream).new_reader()
    reader.feed(b"data: " * is_stream + body + b"\n\n")
    reader.feed(b"")
    assert hold_for(behind_200(reader.refusal, {})).kind == "rate_limited"
