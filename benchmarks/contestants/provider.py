"""A model provider whose streams never end. Usage: provider.py PORT SECONDS_AN_ANSWER"""

import asyncio
import json
import random
import sys
from contextlib import suppress

from aiohttp import web

_HEAD = {"id": "c", "created": 1, "model": "m"}
_WORD = {"role": "assistant", "content": "Hello"}
_USAGE = {"prompt_tokens": 250, "completion_tokens": 50, "total_tokens": 300}
_WHOLE = json.dumps(
    _HEAD | {"choices": [{"index": 0, "message": _WORD, "finish_reason": "stop"}], "usage": _USAGE}
)
_EVENT = f"data: {json.dumps(_HEAD | {'choices': [{'index': 0, 'delta': _WORD}]})}\n\n".encode()
_answered = 0


async def chat(request: web.Request) -> web.StreamResponse:
    global _answered
    if not (await request.json()).get("stream"):
        if answer_s := float(sys.argv[2]):
            await asyncio.sleep(answer_s * random.uniform(0.5, 1.5))
        _answered += 1
        return web.json_response(text=_WHOLE)
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    with suppress(ConnectionError):
        while True:
            await response.write(_EVENT)
            await asyncio.sleep(1)
    return response


async def answered(_: web.Request) -> web.Response:
    return web.Response(text=str(_answered))


if __name__ == "__main__":
    app = web.Application()
    app.router.add_post("/v1/chat/completions", chat)
    app.router.add_get("/v1/answered", answered)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), backlog=2048, access_log=None)
