import hashlib
import hmac
import itertools
import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from lowtide.base.errors import LowtideError
from lowtide.cli.dispatcher.chat import chat_commands
from lowtide.dispatcher.router.inbox import Inbox
from lowtide.host.dispatcher import make_dispatcher
from lowtide.host.settings import load_settings
from lowtide.jobs.model import payload
from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.policy.fleet import apply
from lowtide.jobs.query.selection import list_jobs
from lowtide.jobs.worker.claims import Claimer
from lowtide.jobs.worker.settlement import settle_call, to_settlement
from lowtide.web.hooks import hook_routes
from lowtide.web.responses import answer_error

SECRET = "s3cret"
HANDLERS = """
[handlers.fix]
kind = "command"
argv = ["cat"]

[handlers.other]
kind = "command"
argv = ["cat"]
"""
CHAT = """
[router.channels.chat]
kind = "webhook"
secret_env = "HOOK_SECRET"
senders = ["ada", "bob"]
handler = "fix"
"""


def hmac_of(data, secret=SECRET):
    return hmac.new(secret.encode(), data, hashlib.sha256).hexdigest()


def signed(body, seconds, secret=SECRET):
    signature = hmac_of(f"{int(seconds)}.".encode() + body, secret)
    return {"X-Lowtide-Timestamp": str(int(seconds)), "X-Lowtide-Signature": f"sha256={signature}"}


class Office:
    """The hooks, a fresh dispatcher for every pass, and a worker that only claims and settles."""

    def __init__(self, store, clock, folder):
        self.store, self.clock, self.folder = store, clock, folder
        self.inbox = Inbox(store)
        self._claimer = Claimer("test-worker")
        self._ids = itertools.count()

    def configure(self, text, applied=True):
        (path := self.folder / "lowtide.toml").write_text(text + HANDLERS, encoding="utf-8")
        self.settings = load_settings(path)
        if applied:
            apply(self.store, self.settings.policy)
        app = FastAPI()
        app.add_exception_handler(LowtideError, answer_error)
        app.include_router(hook_routes(self.settings, self.store))
        self.web = TestClient(app)

    def post(self, channel, body, headers):
        return self.web.post(f"/hooks/{channel}", content=body, headers=headers)

    def say(self, text, sender="ada", **fields):
        """Deliver to the channel "chat", and return the message's id."""
        message = {"id": next(self._ids), "sender": sender, "text": text, **fields}
        body = json.dumps(message).encode()
        response = self.post("chat", body, signed(body, self.clock.now.timestamp()))
        assert response.status_code == 200, response.text
        self.clock.advance(milliseconds=1)
        return response.json()["id"]

    def dispatcher(self):
        obey = chat_commands(self.settings, self.store)
        return make_dispatcher(self.settings, self.store, obey=obey)

    def dispatch(self, expects_errors=False):
        self.clock.advance(seconds=10)
        with closing(self.dispatcher()) as dispatcher:
            errors = dispatcher.run_once()
        assert bool(errors) == expects_errors, errors
        return errors

    def state(self, message_id):
        return self.inbox.get(message_id).state

    def judge(self, text, **fields):
        message_id = self.say(text, **fields)
        self.dispatch()
        return self.state(message_id)

    def entries(self):
        return list(self.inbox.newest_first())[::-1]

    def jobs(self):
        return list_jobs(self.store)

    def claim(self):
        while True:
            answer = self._claimer.read(self.store.run(*self._claimer.call(10)))
            if answer.claims or answer.wait_s != 0:
                return answer.claims

    def work(self, result="done", error=""):
        """End all that can start now, and return the texts."""
        outcome = Outcome("succeeded", json.dumps(result), output=str(result))
        claims = self.claim()
        for claim in claims:
            ended = Outcome("failed", error=error) if error else outcome
            self.store.run(*settle_call([to_settlement(claim, ended)]))
        return [payload.decode(claim.payload).args[0] for claim in claims]


@pytest.fixture
def office(store, clock, tmp_path, monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    monkeypatch.setenv("BOT_TOKEN", "t0ken")
    return Office(store, clock, tmp_path)


class Service(ThreadingHTTPServer):
    """Keeps what is posted to it. It gives the `answers` in turn, and the last one from then on."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.answers = [(200, {})]

    @property
    def bodies(self):
        return [json.loads(body) for _, _, body in self.requests]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append((self.path, self.headers, body))
        answers = self.server.answers
        status, answer = answers.pop(0) if len(answers) > 1 else answers[0]
        self.send_response(status)
        self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Service() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
