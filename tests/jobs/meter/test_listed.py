"""The list of what passes under a cap, against the SDKs' own types of requests."""

import json
from typing import Literal, get_args, get_origin

import pytest
from anthropic.types.beta import message_create_params as beta_messages
from openai.types import embedding_create_params as embeddings
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as responses
from typing_extensions import get_type_hints, is_typeddict

from lowtide.jobs.meter.wire.anthropic import MessagesRequest
from lowtide.jobs.meter.wire.openai import ChatRequest, EmbeddingsRequest, ResponsesRequest

# Each is dear, or of a price that nobody has checked. What an SDK adds must be put here or listed.
REFUSED = {
    (ChatRequest, chat.CompletionCreateParamsStreaming): """
        audio input_audio modalities moderation prediction service_tier web_search_options
    """,
    (ResponsesRequest, responses.ResponseCreateParamsStreaming): """
        access_programs background background_options clock clock_call clock_call_output
        code_interpreter code_interpreter_call compact_threshold container_auto
        container_reference experimental file_search file_search_call image image_generation
        image_generation_call input_audio input_video_reference mcp mcp_approval_request
        mcp_approval_response mcp_call mcp_list_tools mode moderation program program_output
        programmatic_tool_calling reasoning_deadline service_tier video_metadata_call
        video_metadata_call_output video_read video_read_call video_read_call_output
        add remove replace
    """,
    (EmbeddingsRequest, embeddings.EmbeddingCreateParams): "",
    (MessagesRequest, beta_messages.MessageCreateParamsStreaming): """
        advisor_20260301 advisor_redacted_result advisor_result bash_code_execution_result betas
        billing_policy code_execution_20250522 code_execution_20250825 code_execution_20260120
        code_execution_20260521 code_execution_result compact_20260112
        encrypted_code_execution_result fallback fallback_credit_token fallbacks inference_geo
        mcp_servers mcp_tool_listing mcp_tool_reference mcp_tool_use mcp_toolset
        mcp_toolset_reference resumption speed text_editor_code_execution_create_result
        text_editor_code_execution_str_replace_result text_editor_code_execution_view_result
        user_profile_id wait_20261101 web_fetch_20250910 web_fetch_20260209 web_fetch_20260309
        web_fetch_20260318 web_fetch_result workspace_id
    """,
}


def examples(hint, depth=5):
    """Values of this type that together have each of its fields and each of its literals."""
    if get_origin(hint) is Literal:
        yield from get_args(hint)
    elif not is_typeddict(hint):
        inner = [value for part in get_args(hint) for value in examples(part, depth)]
        is_list = getattr(get_origin(hint), "__name__", "") in ("list", "Iterable")
        yield from ([value] for value in inner) if is_list else inner or [1]
    elif depth:
        fields = get_type_hints(hint)
        kinds = [{"type": kind} for kind in examples(fields.pop("type", None)) if kind != 1]
        yield from kinds
        for name, inner in fields.items():
            yield from (dict(*kinds[:1], **{name: it}) for it in examples(inner, depth - 1))


def unlisted(read_request, **fields):
    request = read_request(json.dumps(fields | {"model": "m"}).encode())
    return {each.name for each in request.contents.unlisted}


@pytest.mark.parametrize(("read_request", "params"), REFUSED)
def test_all_that_an_sdk_can_send_is_listed_or_known_to_be_refused(read_request, params):
    found = set().union(*(unlisted(read_request, **body) for body in examples(params)))
    assert found == set(REFUSED[read_request, params].split())


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"fallbacks": [{"model": "n", "max_tokens": 64_000}]}, "fallbacks"),
        ({"models": ["dear"]}, "models"),
        ({"plugins": [{"id": "file-parser"}]}, "id"),
        ({"reasoning": {"effort": "low", "mode": "pro"}}, "mode"),
        ({"tools": [{"type": "function", "function": {"name": "f", "new": 1}}]}, "new"),
        ({"tools": [{"type": "namespace", "tools": [{"type": "mcp"}]}]}, "mcp"),
        (
            {"messages": [{"content": [{"type": "tool_result", "content": [{"type": "new"}]}]}]},
            "new",
        ),
    ],
)
def test_what_is_not_listed_is_found_at_any_depth(fields, name):
    assert unlisted(ChatRequest, **fields) == {name}


def test_the_users_own_data_may_look_like_anything():
    data = {"type": "input_audio", "models": ["dear"]}
    part = {"type": "tool_use", "id": "1", "name": "f", "input": data}
    fields = {"messages": [{"content": [part]}], "tools": [{"name": "f", "input_schema": data}]}
    assert not unlisted(MessagesRequest, **fields, metadata=data, unset=None)
