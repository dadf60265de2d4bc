"""The tools of an agent in a family of jobs: an MCP server on stdio, over the job's link.

It starts with each run of the agent, so it does without an MCP library, which is slow to load.
"""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lowtide.base.errors import LowtideError
from lowtide.jobs.in_job.current import current_job

SERVER = "lowtide"
_START = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from lowtide.jobs.kinds.agent.tools import serve; serve(sys.argv[2:])"
)
_TEXT, _NUMBER = {"type": "string"}, {"type": "number"}
_NO_SUCH_METHOD, _UNREADABLE = -32601, -32700


def command(handlers: Sequence[str]) -> list[str]:
    """It runs outside the agent's sandbox, so it must import nothing from the workspace."""
    root = Path(str(sys.modules["lowtide"].__file__)).parent.parent
    return [sys.executable, "-I", "-X", "utf8", "-c", _START, str(root), *handlers]


def serve(handlers: Sequence[str]) -> None:
    for line in sys.stdin:
        try:
            request = dict(json.loads(line))
        except (TypeError, ValueError):
            _send(None, {"error": {"code": _UNREADABLE, "message": "That is no JSON object."}})
            continue
        if "id" in request and "method" in request:
            _send(request["id"], answer(request["method"], request.get("params") or {}, handlers))


def answer(method: str, given: dict[str, Any], handlers: Sequence[str]) -> dict[str, Any]:
    match method:
        case "initialize":
            server = {"serverInfo": {"name": SERVER, "version": "1"}, "capabilities": {"tools": {}}}
            return {"result": server | {"protocolVersion": "2025-06-18"}}
        case "ping":
            return {"result": {}}
        case "tools/list":
            return {"result": {"tools": _describe(handlers)}}
        case "tools/call":
            return {"result": _call(given, handlers)}
    return {"error": {"code": _NO_SUCH_METHOD, "message": f"There is no method {method!r:.60}."}}


def _call(given: dict[str, Any], handlers: Sequence[str]) -> dict[str, Any]:
    def spawn(task: str, handler: str = "", title: str | None = None) -> str:
        if not (isinstance(task, str) and task.strip()):
            raise ValueError("Give the sub-agent its `task` as text.")
        child = current_job().spawn(handler or "".join(handlers[:1]), task, title=title)
        return f"Job {child} is queued. End your turn once you have handed out all the parts."

    tools: dict[Any, Callable[..., str]] = {"spawn": spawn, "board": _board, "progress": _progress}
    try:
        if (name := given.get("name")) not in tools:
            raise ValueError(f"There is no tool {name!r:.60}.")
        text, is_error = tools[name](**(given.get("arguments") or {})), False
    except (LowtideError, TypeError, ValueError) as error:
        text, is_error = str(error), True
    return {"content": [{"type": "text", "text": text}], "isError": is_error}


def _board(name: str | None = None, value: Any = None) -> str:
    board = current_job().board
    if name and value is not None:
        board[name] = value
        return "Written."
    return json.dumps(board.get(name) if name else dict(board), ensure_ascii=False)


def _progress(note: str = "", done: float | None = None, total: float | None = None) -> str:
    current_job().progress(done, total, note)
    return "Noted."


def _describe(handlers: Sequence[str]) -> list[dict[str, Any]]:
    def tool(called: str, about: str, *required: str, **properties: Any) -> dict[str, Any]:
        schema = {"type": "object", "properties": properties, "required": list(required)}
        return {"name": called, "description": about, "inputSchema": schema}

    tools = [
        tool(
            "spawn",
            "Hand a part of your task to a sub-agent. It has a context and a folder of its own, so "
            "`task` must say all that it needs. Do not wait or poll: hand out all the parts, and "
            "end your turn. You are then resumed with their results.",
            "task",
            task=_TEXT,
            handler=_TEXT | {"enum": list(handlers)},
            title=_TEXT,
        ),
        tool(
            "board",
            "Notes that you share with your parent and your sub-agents. With `name` and `value` it "
            "writes one, with `name` it reads one, and with neither it reads them all.",
            name=_TEXT,
            value=_TEXT,
        ),
        tool(
            "progress",
            "Tell the people who watch this job how far you have got.",
            note=_TEXT,
            done=_NUMBER,
            total=_NUMBER,
        ),
    ]
    return tools if handlers else tools[1:]


def _send(request_id: Any, reply: dict[str, Any]) -> None:
    print(json.dumps({"jsonrpc": "2.0", "id": request_id, **reply}), flush=True)
