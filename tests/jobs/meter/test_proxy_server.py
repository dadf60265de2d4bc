"""A worker's own server for the proxy. test_proxy.py has what it shares with that of `serve`."""

import json
import socket
import threading
from contextlib import closing
from urllib.parse import urlsplit

import httpx
import pytest

from lowtide.jobs.policy.handlers import BaseHandler
from lowtide.jobs.running.job import RunningJob
from tests.jobs.meter.conftest import held, spent
from tests.support import wait_until
from tests.support.billing_provider import PRICE, Reply
from tests.support.executions import Bench

CHAT = "chat/completions"
ASK = {"model": "m", "max_tokens": 500, "messages": []}


@pytest.fixture
def meter(fleet, store, provider, tmp_path):
    fleet.apply(f"[providers.p]\napi = {provider.api}\nprice = {PRICE}\nrequests_per_minute = 1")
    fleet.add(provider="p")
    with closing(Bench(store, tmp_path)) as bench:
        job = RunningJob(fleet.claim()[0], bench.shared)
        job.begin(BaseHandler(), [], {})
        job.allow_spending()
        yield job.meter


@pytest.fixture
def http(meter):
    headers = {"Authorization": f"Bearer {meter.token}"}
    url = meter.addresses["openai"]
    with httpx.Client(base_url=url, headers=headers, verify=False, timeout=30) as client:
        yield client


def begin(meter, *headers):
    """A connection that has sent the head of a call."""
    url = urlsplit(meter.addresses["openai"])
    lines = [f"POST {url.path}/{CHAT} HTTP/1.1", f"Host: {url.netloc}", *headers]
    lines += [f"Authorization: Bearer {meter.token}", f"Content-Length: {len(json.dumps(ASK))}"]
    connection = socket.create_connection((url.hostname, url.port), 30)
    connection.sendall("\r\n".join([*lines, "", ""]).encode())
    return connection


def test_a_call_passes_with_its_query_though_it_offers_http_2(http, provider):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AA"}
    reply = http.post(f"{CHAT}?a=b%20c", json=ASK, headers=offer)
    assert (reply.status_code, provider.seen[0].body) == (200, ASK)
    assert provider.seen[0].path.endswith("?a=b%20c")
    assert http.get("models/%2e%2e/files").status_code == 404


def test_a_client_that_asks_first_is_told_to_go_on(meter):
    with begin(meter, "Expect: 100-continue") as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 100")
        connection.sendall(json.dumps(ASK).encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize("headers", [["X: " + "x" * 100_000], [f"X{n}: x" for n in range(9000)]])
def test_oversized_headers_are_refused_quietly(meter, caplog, headers):
    with begin(meter, *headers) as connection:
        assert b" 400 " in connection.recv(4096)
    assert not caplog.text


def test_a_stream_that_breaks_off_has_no_clean_end(http, provider):
    provider.usual = Reply(output=2, drops=True, gate=threading.Event())
    with http.stream("POST", CHAT, json=ASK | {"stream": True}) as reply:
        lines = reply.iter_lines()
        next(line for line in lines if '"Hel"' in line)
        provider.usual.gate.set()
        with pytest.raises(httpx.TransportError):
            list(lines)


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_client_that_leaves_pays_for_what_was_sent_and_no_more(
    meter, http, provider, store, caplog, is_stream
):
    provider.usual = Reply(gate=threading.Event())
    with pytest.raises(httpx.ReadTimeout):
        http.post(CHAT, json=ASK | {"stream": is_stream}, timeout=0.2)
    wait_until(lambda: provider.seen)
    with begin(meter, "X-Second: waits") as connection:
        connection.sendall(json.dumps(ASK).replace("500", "400").encode())
        wait_until(lambda: len(meter.bill.open_calls) == 2)
    wait_until(lambda: len(meter.bill.open_calls) == 1, "the waiting call to be dropped")
    provider.usual.gate.set()
    wait_until(lambda: not held(store))
    assert (spent(store), len(provider.seen), caplog.text) == (provider.bill, 1, "")
