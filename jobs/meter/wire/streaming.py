"""A whole reply told as a stream, for a client that asked for one and was answered in a batch."""

import json
from collections.abc import Iterator
from typing import Any

from lowtide.jobs.meter.wire.reply import object_at, objects_in

Event = dict[str, Any]

# Of a block of Anthropic's: the fields that come as deltas, with the type of each.
_TEXTS = {"text": "text_delta", "thinking": "thinking_delta", "signature": "signature_delta"}


def chat_stream(reply: Event, *, with_usage: bool) -> bytes:
    head = reply | {"object": "chat.completion.chunk", "usage": None}
    chunks: list[Event] = []
    for choice in objects_in(reply.get("choices")):
        delta = object_at(choice, "message")
        if calls := objects_in(delta.get("tool_calls")):
            delta |= {"tool_calls": [call | {"index": at} for at, call in enumerate(calls)]}
        rest = {name: value for name, value in choice.items() if name != "message"}
        chunks += [
            head | {"choices": [rest | {"delta": delta, "finish_reason": None}]},
            head | {"choices": [rest | {"delta": {}, "logprobs": None}]},
        ]
    if with_usage:
        chunks.append(head | {"choices": [], "usage": reply.get("usage")})
    return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"]).encode()


def messages_stream(reply: Event) -> bytes:
    ending = {name: value for name, value in reply.items() if name.startswith("stop_")}
    events: list[Event] = [
        {"type": "message_start", "message": reply | dict.fromkeys(ending) | {"content": []}}
    ]
    for index, block in enumerate(objects_in(reply.get("content"))):
        events += (event | {"index": index} for event in _block_events(block))
    events.append({"type": "message_delta", "delta": ending, "usage": reply.get("usage")})
    events.append({"type": "message_stop"})
    return "".join(f"event: {it['type']}\ndata: {json.dumps(it)}\n\n" for it in events).encode()


def _block_events(block: Event) -> Iterator[Event]:
    texts = [name for name in _TEXTS if name in block]
    empty: Event = dict.fromkeys(texts, "")
    deltas = [{"type": _TEXTS[name], name: block[name]} for name in texts]
    if "input" in block:
        empty["input"] = {}
        deltas.append({"type": "input_json_delta", "partial_json": json.dumps(block["input"])})
    yield {"type": "content_block_start", "content_block": block | empty}
    yield from ({"type": "content_block_delta", "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop"}
