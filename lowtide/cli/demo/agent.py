"""The demo's make-believe agent, which speaks as dsh does, and the model that it calls.

Run as a program it is the agent, so it imports nothing of lowtide's and starts at once.
"""

import json
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

STEP_TOKENS = 1000


class _Model(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        usage = {"input_tokens": 0, "output_tokens": min(STEP_TOKENS, asked["max_tokens"])}
        stop = "end_turn" if asked["max_tokens"] >= STEP_TOKENS else "max_tokens"
        body = json.dumps({"type": "message", "content": [], "stop_reason": stop, "usage": usage})
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_: Any, **__: Any) -> None:
        pass


@contextmanager
def serve_model() -> Iterator[str]:
    """Gives its address, on loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Model) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def act(prompt: str) -> None:
    """It takes a step for each page that its task names, and then asks. With none, it loops."""
    (sessions := Path(os.environ["DSH_HOME"], "sessions")).mkdir(exist_ok=True)
    memory, said = sessions / "demo", prompt.partition("\n")[0]
    state: Any = json.loads(memory.read_text()) if memory.exists() else {"task": said, "steps": 0}
    pages = re.search(r"(\d+) pages", state["task"])
    _print(type="session", sessionId="demo")
    if state.get("has_asked"):
        _end(f"Translated {state['steps']} pages, each once, and signed them: {said}\nDONE")
        return
    while not pages or state["steps"] < int(pages[1]):
        if refusal := _call_model():
            _print(type="status", phase="turn_end", reason={"kind": "error", "error": refusal})
            return
        state["steps"] += 1
        memory.write_text(json.dumps(state))
        _print(type="text", text=f"step {state['steps']}")
    memory.write_text(json.dumps(state | {"has_asked": True}))
    _end("BLOCKED: Whose name goes under the translation?")


def _call_model() -> dict[str, str] | None:
    url, key = urlsplit(os.environ["DEEPSEEK_BASE_URL"]), os.environ["DEEPSEEK_API_KEY"]
    body = json.dumps({"model": "demo", "max_tokens": STEP_TOKENS, "messages": []})
    connection = HTTPConnection(url.netloc)
    connection.request("POST", f"{url.path}/v1/messages", body, {"x-api-key": key})
    reply = json.load(connection.getresponse())
    connection.close()
    return {"code": "QUOTA", "message": reply["error"]["message"]} if "error" in reply else None


def _end(answer: str) -> None:
    _print(type="text", text=answer)
    _print(type="status", phase="turn_end", reason={"kind": "completed"})


def _print(**event: Any) -> None:
    print(json.dumps(event), flush=True)


if __name__ == "__main__":
    act(sys.stdin.read())
