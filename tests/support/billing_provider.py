"""A model provider on loopback that keeps its own bill, by its own arithmetic."""

import asyncio
import json
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal

from aiohttp import web

KEY = "sk-the-real-key-0123456789"
PRICE = "{ input = 3, cached = 0.3, cache_write = 3.75, long_cache_write = 6, output = 15 }"
_MICROS = {"input": "3", "cached": "0.3", "written": "3.75", "long": "6", "output": "15"}
_TIER_PRICES = {"flex": Decimal("0.5"), "priority": Decimal("2.5")}


@dataclass
class Reply:
    """What the next call gets. Its input is a token for every four bytes, unless it is given."""

    output: int = 100  # cut at the request's limit
    input: int | None = None
    cached: int = 0
    written: int = 0
    long: int = 0
    model: str | None = None
    status: int = 200
    error: dict = field(default_factory=dict)
    headers: dict = field(default_factory=dict)
    gate: threading.Event | None = None  # a stream stops after its first word until this is set
    text: str = "Hello"  # of a reply that is not streamed
    tier: str | None = None  # that serves it
    tells_usage: bool = True
    drops: bool = False  # the connection, after the first word


@dataclass
class Seen:
    path: str
    headers: dict
    raw: bytes
    at: float

    @property
    def body(self):
        return json.loads(self.raw)


class BillingProvider:
    """Gives the scripted replies in turn, then `usual`. Its minute is a strict sliding one."""

    def __init__(
        self, *, requests_per_minute=None, tokens_per_minute=None, clock=time.time, host="127.0.0.1"
    ):
        self.script, self.usual, self.seen = [], Reply(), []
        self.bill, self.tokens, self.refusals = Decimal(0), 0, 0
        self._limits, self._clock = (requests_per_minute, tokens_per_minute), clock
        self._billed = []
        self._listener = socket.create_server((host, 0), backlog=2048)
        self.url = f"http://{host}:{self._listener.getsockname()[1]}"
        self.api = f'{{ openai = "{self.url}/v1", anthropic = "{self.url}", key_env = "REAL_KEY" }}'

    def __enter__(self):
        app = web.Application(client_max_size=2**27)
        app.router.add_route("*", "/{path:.*}", self._serve)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._run(self._runner.setup())
        self._run(web.SockSite(self._runner, self._listener, backlog=2048).start())
        return self

    def __exit__(self, *_):
        self._run(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def reply_to(self, seen):
        return self.script.pop(0) if self.script else self.usual

    def charge(self, seen, reply, cost):
        self.bill += cost

    async def _stop(self):
        await self._runner.cleanup()
        for task in (left := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*left, return_exceptions=True)

    def _run(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _serve(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        self.seen.append(
            seen := Seen(request.path_qs, headers, await request.read(), self._clock())
        )
        given = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
        if given != KEY:
            return web.json_response({"error": {"message": f"Bad key {given}"}}, status=401)
        if request.method == "GET" or request.path.endswith("count_tokens"):
            return web.json_response({"data": [], "input_tokens": 7})
        reply, body = self.reply_to(seen), seen.body
        if reply.status != 200:
            return web.json_response(
                {"error": reply.error}, status=reply.status, headers=reply.headers
            )

        route = request.path.rpartition("/")[2]
        used, is_cut = _use(reply, body, len(seen.raw), route)
        if self._is_over_limit(sum(used.values())):
            self.refusals += 1
            error = {"type": "rate_limit_error", "message": "Slow down."}
            return web.json_response({"error": error}, status=429, headers={"retry-after": "1"})
        self._billed.append((self._clock(), sum(used.values())))
        self.tokens += sum(used.values())
        micros = sum(count * Decimal(_MICROS[kind]) for kind, count in used.items())
        self.charge(seen, reply, micros * _TIER_PRICES.get(reply.tier, 1) / 10**6)

        whole, events = _FORMATS[route](body, reply.model or body["model"], used, is_cut)
        for part in _reply_shaped([whole, *events]):
            part |= {"service_tier": reply.tier} if reply.tier else {}
            part |= {} if reply.tells_usage else {"usage": None}
        if not body.get("stream"):
            await _pass(reply.gate)
            if reply.drops and request.transport:
                request.transport.abort()
            said = json.dumps(whole).replace('"Hello"', json.dumps(reply.text))
            return web.json_response(text=said)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        with suppress(ConnectionError):
            await response.prepare(request)
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event and event != "[DONE]" else ""
            data = event if isinstance(event, str) else json.dumps(event)
            try:
                await response.write(f"{name}data: {data}\n\n".encode())
            except ConnectionError:
                break
            if '"Hel"' in data:
                await _pass(reply.gate)
                if reply.drops and request.transport:
                    request.transport.abort()
        return response

    def _is_over_limit(self, tokens):
        most_requests, most_tokens = self._limits
        if not (most_requests or most_tokens):
            return False
        recent = [count for at, count in self._billed if at > self._clock() - 60]
        return len(recent) >= (most_requests or 1e99) or sum(recent) + tokens > (
            most_tokens or 1e99
        )


def _reply_shaped(events):
    objects = [event for event in events if isinstance(event, dict)]
    return [event.get("response") or event.get("message") or event for event in objects]


async def _pass(gate):
    while gate and not gate.is_set():
        await asyncio.sleep(0.01)


def _use(reply, body, size, route):
    # As DeepSeek does, its models ignore the newer name.
    names = ["max_tokens", "max_output_tokens"]
    names += [] if body["model"].startswith("deepseek") else ["max_completion_tokens"]
    limit = min((body[name] for name in names if body.get(name)), default=10**9)
    used = {"input": size // 4 if reply.input is None else reply.input}
    if route == "embeddings":
        return used, False
    used |= {"cached": reply.cached, "written": reply.written, "long": reply.long}
    used["output"] = min(reply.output, limit) * body.get("n", 1)
    return used, reply.output > limit


def _openai_usage(used, input_name, output_name):
    written = used["written"] + used["long"]
    details = {"cached_tokens": used["cached"], "cache_write_tokens": written}
    details["cache_write_tokens_details"] = {"ttl_12h_tokens": used["long"]}
    return {
        input_name: used["input"] + used["cached"] + written,
        f"{input_name}_details": details,
        output_name: used["output"],
        "total_tokens": sum(used.values()),
    }


def _chat(body, model, used, is_cut):
    usage = _openai_usage(used, "prompt_tokens", "completion_tokens")
    head, reason = {"id": "c", "created": 1, "model": model}, "length" if is_cut else "stop"
    message = {"role": "assistant", "content": "Hello"}
    choice = {"index": 0, "message": message, "finish_reason": reason}
    events = [
        head | {"choices": [{"index": 0, "delta": delta, "finish_reason": ends}], "usage": None}
        for delta, ends in [({"content": "Hel"}, None), ({"content": "lo"}, None), ({}, reason)]
    ]
    if model.startswith("deepseek"):  # on the last chunk, which has a choice
        events[-1]["usage"] = usage
    elif (body.get("stream_options") or {}).get("include_usage"):
        events.append(head | {"choices": [], "usage": usage})
    return head | {"choices": [choice], "usage": usage}, [*events, "[DONE]"]


def _responses(_, model, used, is_cut):
    content = [{"type": "output_text", "text": "Hello", "annotations": []}]
    head = {"id": "r", "object": "response", "model": model, "output": [], "usage": None}
    whole = head | {
        "status": "incomplete" if is_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "output": [{"type": "message", "id": "m", "role": "assistant", "content": content}],
        "usage": _openai_usage(used, "input_tokens", "output_tokens"),
    }
    return whole, [
        {"type": "response.created", "response": head},
        *({"type": "response.output_text.delta", "delta": text} for text in ("Hel", "lo")),
        {"type": f"response.{whole['status']}", "response": whole},
    ]


def _messages(_, model, used, is_cut):
    usage = {
        "input_tokens": used["input"],
        "cache_read_input_tokens": used["cached"],
        "cache_creation_input_tokens": used["written"] + used["long"],
        "cache_creation": {"ephemeral_1h_input_tokens": used["long"]},
        "output_tokens": used["output"],
    }
    head = {"id": "m", "type": "message", "role": "assistant", "model": model, "content": []}
    stop = {"stop_reason": "max_tokens" if is_cut else "end_turn"}
    deltas = [{"type": "text_delta", "text": text} for text in ("Hel", "lo")]
    last = {"input_tokens": None, "output_tokens": used["output"]}
    return head | stop | {"content": [{"type": "text", "text": "Hello"}], "usage": usage}, [
        {"type": "message_start", "message": head | {"usage": usage | {"output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": stop, "usage": last},
        {"type": "message_stop"},
    ]


def _embeddings(_, model, used, __):
    usage = {"prompt_tokens": used["input"], "total_tokens": used["input"]}
    return {"model": model, "data": [{"index": 0, "embedding": [0.5]}], "usage": usage}, []


_FORMATS = {
    "completions": _chat,
    "responses": _responses,
    "messages": _messages,
    "embeddings": _embeddings,
}
