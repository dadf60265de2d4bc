"""Run with `pytest -p lowtide.testing`. Only the model is made up."""

import json
import threading
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from app import app
from fastapi.testclient import TestClient


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        usage = {"prompt_tokens": 20, "completion_tokens": 100}
        reply = {"choices": [{"message": {"content": "Short."}}], "usage": usage}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


@pytest.fixture(autouse=True)
def model(fleet):
    with HTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        fleet.apply(f'providers.openai.api = {{ openai = "{url}" }}')
        yield
        server.shutdown()


def ask(wait, customer="acme"):
    article = {"url": "a", "text": "A long text."}
    headers = {"customer": customer}
    return TestClient(app).post(f"/summaries?wait={wait}", json=article, headers=headers)


def test_a_summary_is_paid_for_once(fleet):
    with fleet.working():
        assert ask(20).json() == ask(20).json() == {"url": "a", "text": "Short."}
    (row,) = fleet.client.spend(by="tenant")
    assert (row["tenant"], row["cost"]) == ("acme", Decimal("0.00156"))


def test_a_customer_signs_up_is_billed_and_is_forgotten(fleet):
    web = TestClient(app)
    web.put("/customers/bolt")
    assert fleet.client.tenant("bolt").budget == {"monthly": 20}
    with fleet.working():
        ask(20, "bolt")
    assert web.delete("/customers/bolt").status_code == 200
    assert fleet.client.jobs(tenant="bolt") == fleet.client.tenants() == []
    assert web.get("/customers/bolt/bill").json() == {"gpt-5-mini": "0.00156"}


def test_a_paused_customer_is_told_why(fleet):
    fleet.client.pause(tenant="acme")
    assert (ask(0).status_code, fleet.run()) == (202, [])
    assert "paused" in ask(0).json()
