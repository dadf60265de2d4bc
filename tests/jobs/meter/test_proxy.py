"""The proxy on the wire, as `serve` offers it, under the test's clock."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from decimal import Decimal

import httpx
import pytest

from lowtide.admission.pause import pause
from lowtide.admission.policy import Provider
from lowtide.admission.scope import Scope
from lowtide.jobs.meter import admitter, call_queues
from lowtide.jobs.meter.notes import ModelNotes
from lowtide.jobs.meter.pricing import quote
from lowtide.jobs.meter.wire.openai import ResponsesRequest
from lowtide.store import keys
from lowtide.web.exchange import AsgiExchange
from tests.jobs.meter.conftest import held, spent
from tests.support import free_port, wait_until
from tests.support.billing_provider import KEY, PRICE, BillingProvider, Reply
from tests.support.scenes import TOKENS

CHAT, RESPONSES, MESSAGES = "openai/chat/completions", "openai/responses", "anthropic/v1/messages"
ASK = [{"role": "user", "content": "Say hello."}]


class Guest:
    def __init__(self, url, store):
        self.store = store
        headers = {"Authorization": f"Bearer {TOKENS['acme']}"}
        self.http = httpx.Client(
            base_url=f"{url}/meter/p", headers=headers, verify=False, timeout=30
        )

    def post(self, path=CHAT, **fields):
        return self.http.post(path, json={"model": "m", "messages": ASK, **fields})

    def stream(self, path=CHAT, **fields):
        body = {"model": "m", "messages": ASK, "stream": True, **fields}
        return self.http.stream("POST", path, json=body)

    def books(self):
        """What is spent, once no call is in flight."""
        wait_until(lambda: not held(self.store), "the calls to be charged")
        return spent(self.store)

    def usage(self, measure):
        rows = [self.store.redis.hgetall(key) for key in self.store.redis.keys(keys.CHARGES + "*")]
        return sum(
            int(n) for row in rows for name, n in row.items() if name.startswith(measure.encode())
        )


@pytest.fixture
def start(serve, provider, store, monkeypatch):
    monkeypatch.setattr(call_queues, "_LONGEST_PAUSE_S", 0.02)
    guests = []

    def start(more="", price=PRICE, api=provider.api, token=""):
        web = serve(
            'timezone = "UTC"\n[web.tokens.acme]\ntoken_env = "ACME_TOKEN"\nrole = "tenant"\n'
            f'providers = ["p"]\n{token}\n[providers.p]\napi = {api}\n'
            + (f"price = {price}\n" if price else "")
            + more
        )
        guests.append(Guest(web.url, store))
        return guests[-1]

    yield start
    for guest in guests:
        guest.http.close()


def test_the_bytes_pass_as_they_are_under_the_real_key(start, provider, store):
    guest = start("budget = { daily = 50 }")
    raw = b'{ "model":"m",  "max_tokens": 100, "messages": [], "system": "\\u00e9" }'
    headers = {"anthropic-beta": "b", "x-api-key": TOKENS["acme"], "cookie": "c"}
    reply = guest.http.post(f"{MESSAGES}?beta=true", content=raw, headers=headers)

    (seen,) = provider.seen
    assert (seen.raw, seen.path, reply.status_code) == (raw, "/v1/messages?beta=true", 200)
    assert (seen.headers["anthropic-beta"], seen.headers["x-api-key"]) == ("b", KEY)
    assert TOKENS["acme"] not in str(seen.headers)
    assert "cookie" not in seen.headers
    assert guest.books() == provider.bill == spent(store, "tenant:acme")


def test_only_a_token_that_lists_the_provider_may_call(start, provider):
    guest = start("[providers.q]\napi = " + provider.api)
    assert guest.http.post(CHAT, headers={"Authorization": "Bearer no"}).status_code == 401
    other = guest.http.post(str(guest.http.base_url).replace("/p/", "/q/") + CHAT)
    assert (other.status_code, provider.seen) == (401, [])


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_stream_is_passed_on_before_it_has_ended(start, provider, path):
    provider.usual = Reply(input=20, cached=7, gate=threading.Event())
    guest = start()
    with guest.stream(path, max_tokens=500) as reply:
        lines = reply.iter_lines()
        assert next(line for line in lines if '"Hel"' in line)
        provider.usual.gate.set()
        assert [line for line in lines if '"lo"' in line]
    assert guest.books() * 10**6 == (provider.bill * 10**6).to_integral_value("ROUND_CEILING")
    assert guest.usage("estimated") == 0


def test_the_usage_chunk_is_shown_only_to_whoever_asked_for_it(start, provider):
    guest = start()
    assert '"choices": []' not in guest.post(stream=True).text
    assert '"choices": []' in guest.post(stream=True, stream_options={"include_usage": True}).text
    assert '"usage": {' in guest.post(stream=True, model="deepseek-flash").text  # it has a choice
    assert (guest.books(), guest.usage("estimated")) == (provider.bill, 0)


def test_calls_at_once_cannot_all_pass_one_check(start, provider):
    provider.usual = Reply(output=1000)
    guest = start("budget = { daily = 0.2 }")
    with ThreadPoolExecutor(30) as pool:
        replies = list(pool.map(lambda _: guest.post(max_tokens=1000), range(30)))

    assert Decimal("0.18") <= guest.books() == provider.bill <= Decimal("0.2")
    refused = next(reply for reply in replies if reply.status_code != 200)
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "insufficient_quota")
    assert refused.headers["x-should-retry"] == "false"
    assert "0.2" not in refused.text.replace("2027", ""), "a tenant is not told the budget"
    assert guest.post(MESSAGES, max_tokens=1000).status_code == 402


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (MESSAGES, {"max_tokens": 128_000}, "max_tokens"),
        (RESPONSES, {}, "max_output_tokens"),
        (CHAT, {"model": "gpt-5"}, "max_completion_tokens"),
        (CHAT, {"model": "deepseek-flash", "max_completion_tokens": 9000}, "max_tokens"),
        (CHAT, {"max_tokens": 3000, "n": 4}, "max_tokens"),
    ],
)
def test_a_worst_case_that_does_not_fit_is_lowered_and_locks_nobody_out(
    start, provider, path, fields, name
):
    provider.usual = Reply(output=10**6)
    guest = start("budget = { daily = 0.1 }")
    assert guest.post(path, **fields).status_code == 200
    assert provider.seen[0].body[name] * fields.get("n", 1) in range(6000, 6667)
    assert guest.books() == provider.bill <= Decimal("0.1")


def test_a_limit_is_not_lowered_under_the_thinking_budget(start, provider):
    guest = start("budget = { daily = 0.1 }")
    thinking = {"type": "enabled", "budget_tokens": 8000}
    assert guest.post(MESSAGES, max_tokens=16_000, thinking=thinking).status_code == 402
    assert provider.seen == []


@pytest.mark.parametrize(
    ("settings", "added"),
    [
        ("", {}),
        ("budget = { daily = 100 }", {"service_tier": "default", "max_tokens": 65_536}),
        ("budget = { daily = 100 }\nmodels.m.max_output = 100_000", {"service_tier": "default"}),
    ],
)
def test_a_bound_rests_on_a_limit_that_is_sent_or_set(start, provider, settings, added):
    start(settings).post()
    assert provider.seen[0].body == {"model": "m", "messages": ASK, **added}


def test_a_document_of_plain_text_is_bounded_by_its_size(start):
    guest = start("budget = { daily = 1 }")

    def status(kind, **more):
        document = {"type": "document", "source": {"type": kind, "data": "Terms."}, **more}
        turn = {"role": "user", "content": [document]}
        return guest.post(MESSAGES, max_tokens=500, messages=[turn]).status_code

    assert status("text") == 200
    assert status("base64") == status("text", citations={"enabled": True}) == 402


def test_input_that_is_out_of_view_is_bounded_by_the_context_window(start, provider):
    guest = start("budget = { daily = 1 }\n[providers.p.models.small]\ncontext_window = 100_000")
    assert "context_window" in guest.post(RESPONSES, previous_response_id="r").text
    file = [{"role": "user", "content": [{"type": "file", "file": {"file_id": "f"}}]}]
    assert guest.post(messages=file).status_code == 429
    assert provider.seen == []
    assert guest.post(RESPONSES, model="small", previous_response_id="r").status_code == 200

    picture = {"type": "image", "source": {"type": "base64", "data": "A" * 2_000_000}}
    provider.script = [Reply(input=1600)]
    shown = guest.post(MESSAGES, max_tokens=300, messages=[{"role": "user", "content": [picture]}])
    assert shown.status_code == 200


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("openai/images/generations", {}),
        ("openai/batches", {}),
        ("anthropic/v1/messages/batches", {}),
        (RESPONSES, {"tools": [{"type": "code_interpreter"}]}),
        (RESPONSES, {"tools": [{"type": "web_search"}]}),
        (RESPONSES, {"background": True}),
        (CHAT, {"service_tier": "priority"}),
        (CHAT, {"modalities": ["text", "audio"]}),
        (MESSAGES, {"speed": "fast"}),
        (CHAT, {"max_tokens": -1}),
        (CHAT, {"n": "2"}),
        (CHAT, {"tools": "none"}),
    ],
)
def test_what_cannot_be_priced_is_refused(start, provider, path, fields):
    reply = start().post(path, **fields)
    assert reply.status_code == (402 if "anthropic" in path else 400)
    assert "meter cannot" in reply.json()["error"]["message"]
    assert provider.seen == []


def test_what_is_no_call_is_refused(start, provider):
    guest = start()
    assert guest.http.post(CHAT, content=b"[" * 100_000).status_code == 400
    assert (
        guest.http.post(CHAT, content=b"x", headers={"content-encoding": "br"}).status_code == 400
    )
    assert guest.http.get("openai/models/%2e%2e/files").status_code == 404
    assert guest.http.delete("openai/models/m").status_code == 404
    upgrade = {"connection": "upgrade", "upgrade": "websocket"}
    assert guest.http.get(RESPONSES, headers=upgrade).status_code == 426
    assert provider.seen == []


def test_a_model_without_a_price_is_refused_under_a_budget(start, provider):
    guest = start("budget = { daily = 5 }\n[providers.p.models.m]\nprice = " + PRICE, price=None)
    assert "Model other has no price" in guest.post(model="other").text
    assert guest.post(model="m-2026-01-01", max_tokens=300).status_code == 200
    assert guest.books() == provider.bill


def test_the_model_that_answers_sets_the_price(start, provider):
    provider.usual = Reply(model="pro")
    guest = start(
        "[providers.p.models.pro]\nprice = " + PRICE, price="{ input = 0.1, output = 0.1 }"
    )
    guest.post(MESSAGES, model="claude-opus", max_tokens=300)
    assert guest.books() == provider.bill


def test_a_call_is_charged_the_peaks_ratio_of_its_own_moment(start, provider, clock):
    guest = start('peak = { preset = "deepseek" }')
    clock.set(datetime(2027, 1, 5, 2, tzinfo=UTC))
    assert "cheap hours, until 2027-01-05 04:00 UTC" in guest.post().text
    start('peak = { preset = "deepseek" }', token="allow_peak = true").post()
    assert guest.books() == 2 * provider.bill


def test_published_prices_follow_our_peak_table_and_reserve_a_long_context(start, provider, clock):
    provider.usual = Reply(input=10**6, output=10**6)
    guest = start('peak = { preset = "deepseek" }', price='"published"')
    guest.post(model="deepseek-flash")
    assert guest.books() == Decimal("0.75")

    def per_token(size):
        body = json.dumps({"model": "gpt-5.4", "input": "x" * size}).encode()
        limits = Provider(price="published")
        return quote(ResponsesRequest(body), ModelNotes(), limits).terms["per_token"]

    assert per_token(300_000) == 1.5 * per_token(1000)


def test_small_calls_are_not_each_rounded_up(start, provider):
    provider.usual = Reply(input=1, output=1)
    guest = start(price="{ input = 0.1, output = 0.1 }")
    for _ in range(50):
        guest.post()
    assert guest.books() == Decimal("0.000010")


def test_a_call_that_was_not_billed_costs_nothing(start, provider, clock, store):
    provider.script = [Reply(status=status, error={"message": KEY}) for status in (400, 500, 529)]
    guest = start("budget = { daily = 5 }")
    replies = [guest.post(max_tokens=100) for _ in range(3)]
    assert [reply.status_code for reply in replies] == [400, 500, 529]
    assert replies[0].json() == {"error": {"message": "***"}}

    wait_until(lambda: store.redis.exists(keys.HOLDS), "the 529 to place its hold")
    clock.advance(seconds=2)
    nowhere = start(api=f'{{ openai = "http://127.0.0.1:{free_port()}" }}')
    assert nowhere.post().status_code == 502
    assert (guest.books(), guest.usage("calls")) == (0, 0)


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_stream_that_breaks_off_is_a_marked_estimate_and_no_clean_end(start, provider, path):
    provider.usual = Reply(output=2, drops=True, gate=threading.Event())
    guest = start("budget = { daily = 5 }")
    with guest.stream(path, max_tokens=500) as reply:
        lines = reply.iter_lines()
        next(line for line in lines if '"Hel"' in line)
        provider.usual.gate.set()
        with pytest.raises(httpx.TransportError):
            list(lines)
    assert provider.bill <= guest.books() == Decimal(guest.usage("estimated")) / 10**6


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_call_that_its_client_leaves_is_read_to_its_end(start, provider, monkeypatch, is_stream):
    watched, watch = [], AsgiExchange.watch_client
    monkeypatch.setattr(
        AsgiExchange, "watch_client", lambda it: watched.append(watch(it)) or watched[0]
    )
    provider.usual = Reply(output=30_000, gate=threading.Event())
    guest = start("budget = { daily = 5 }")
    body = {"model": "m", "max_tokens": 30_000, "stream": is_stream}
    with pytest.raises(httpx.ReadTimeout):
        guest.http.post(CHAT, json=body, timeout=0.3)
    wait_until(lambda: provider.seen and watched[0].done(), "the meter to notice")
    provider.usual.gate.set()
    assert (guest.books(), guest.usage("estimated")) == (provider.bill, 0)


@pytest.mark.parametrize(
    ("status", "error", "headers", "cause", "seconds"),
    [
        (429, {}, {"retry-after": "30"}, "rate_limited", 30),
        (
            429,
            {},
            {"x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": "1m2s"},
            "rate_limited",
            62,
        ),
        (429, {"type": "insufficient_quota"}, {}, "out_of_credit", 3600),
        (
            429,
            {"details": {"error_code": "enforced_spend_limit_reached"}},
            {},
            "out_of_credit",
            3600,
        ),
        (400, {"message": "Your credit balance is too low"}, {}, "out_of_credit", 3600),
        (402, {}, {}, "out_of_credit", 3600),
        (401, {"message": "Incorrect key: sk-the***6789"}, {}, "bad_credentials", 3600),
        (
            400,
            {"message": "Unknown field 'credit balance'", "param": "credit balance"},
            {},
            None,
            0,
        ),
        (429, {"message": "Request too large for m"}, {}, None, 0),
    ],
)
def test_a_providers_refusal_holds_the_fleet(
    start, provider, store, clock, status, error, headers, cause, seconds
):
    provider.script = [Reply(status=status, error=error, headers=headers)]
    guest = start()
    reply = guest.post()
    assert (reply.status_code, guest.books()) == (status, 0)
    assert "6789" not in reply.text
    hold = json.loads(store.redis.hget(keys.HOLDS, "provider:p") or "{}")
    assert hold.get("cause") == cause
    if cause:
        assert hold["until_ms"] - clock.us / 1000 == seconds * 1000
    if cause == "rate_limited":
        assert reply.headers["retry-after"] == "1"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("requests_per_minute = 30", {"requests_per_minute": 30}),
        ("[tenants.acme]\nrequests_per_minute = 30", {"requests_per_minute": 30}),
        ("[providers.p.models.m]\nrequests_per_minute = 30", {"requests_per_minute": 30}),
        ("tokens_per_minute = 4000", {"tokens_per_minute": 4000}),
        ('[tenants."*"]\ntokens_per_minute = 4000', {"tokens_per_minute": 4000}),
    ],
)
def test_calls_wait_so_that_a_strict_sliding_minute_refuses_none(
    start, clock, ours, theirs, monkeypatch
):
    waiting, whole = set(), admitter.Admitter._wait_or_refuse
    monkeypatch.setattr(
        admitter.Admitter,
        "_wait_or_refuse",
        lambda self, call, *rest: (waiting.add(call), whole(self, call, *rest)),
    )
    with BillingProvider(**theirs, clock=lambda: clock.us / 1e6) as strict:
        guest = start(ours, api=strict.api)
        began = clock.us

        def loop(_):
            return [guest.post(max_tokens=100).status_code for _ in range(20)]

        with ThreadPoolExecutor(4) as pool:
            loops = [pool.submit(loop, n) for n in range(4)]
            while not all(each.done() for each in loops):
                # Time passes only while calls wait and none is under way.
                if waiting and not guest.store.redis.exists(keys.CALLS):
                    waiting.clear()
                    clock.advance(seconds=7)
                time.sleep(0.005)
        assert {status for each in loops for status in each.result()} == {200}
        assert (strict.refusals, len(strict.seen)) == (0, 80)
        assert clock.us - began > 120e6


def test_a_waiting_call_is_dropped_when_its_client_goes(start, provider, clock, monkeypatch):
    ended, whole = [], admitter.Admitter.end
    monkeypatch.setattr(admitter.Admitter, "end", lambda *given: ended.append(whole(*given)))
    guest = start("requests_per_minute = 1")
    guest.post()
    with pytest.raises(httpx.ReadTimeout):
        guest.http.post(CHAT, json={"model": "m", "lost": True}, timeout=0.2)
    wait_until(lambda: len(ended) == 2, "the meter to notice")
    clock.advance(seconds=63)
    assert guest.post().status_code == 200
    assert ["lost" in seen.body for seen in provider.seen] == [False, False]


def test_a_pause_stops_calls_that_belong_to_no_job(start, provider, store):
    guest = start()
    pause(store, Scope.of(tenant="acme"), reason="unpaid", by="ann")
    reply = guest.post()
    assert "an operator has paused" in reply.text
    assert ("unpaid" in reply.text, provider.seen) == (False, [])


def test_without_redis_calls_wait_and_charges_are_kept(start, provider, server, store):
    provider.script = [Reply(gate=(gate := threading.Event()))]
    guest = start("budget = { daily = 5 }")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(guest.post, max_tokens=300)
        wait_until(lambda: provider.seen)
        server.client.save()
        server.kill()
        second = pool.submit(guest.post, max_tokens=300)
        gate.set()
        assert first.result().status_code == 200
        assert len(provider.seen) == 1
        server.start()
        assert second.result().status_code == 200
    assert guest.books() == provider.bill


def test_a_call_that_names_no_limit_gets_a_generous_one_that_its_model_accepts(start, provider):
    guest = start("budget = { daily = 5 }")
    too_large = {"message": "max_tokens is too large: 32768. This model supports at most 16384."}
    provider.script = [Reply(status=400, error=too_large)]
    assert [guest.post().status_code for _ in range(2)] == [200, 200]
    assert [seen.body.get("max_tokens") for seen in provider.seen] == [32_768, 16_384, 32_768]

    provider.script = [Reply(status=400, error=too_large)]
    assert guest.post(max_tokens=32_768).status_code == 400, "that limit was the client's own"


def test_a_price_that_leaves_out_the_output_serves_only_embeddings(start, provider):
    guest = start(price="{ input = 3 }")
    assert "has no `output`" in guest.post().text
    assert guest.post("openai/embeddings").status_code == 200
    assert start(price="{ input = 3, output = 0 }").post().status_code == 200


def test_short_replies_do_not_wait_for_the_tokens_of_long_ones(start, provider):
    guest = start("tokens_per_minute = 3000")
    assert [guest.post().status_code for _ in range(10)] == [200] * 10
