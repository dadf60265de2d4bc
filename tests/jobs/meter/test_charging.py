"""Bounds and charges, from requests and replies alone. Nothing here is sent."""

import json
from decimal import Decimal

import pytest

from lowtide import UsageError
from lowtide.admission.policy import Provider
from lowtide.jobs.meter.call import Grant
from lowtide.jobs.meter.charging import Charge
from lowtide.jobs.meter.notes import LAPSES_AFTER_S, ModelNotes
from lowtide.jobs.meter.pricing import CONTEXT_WINDOW, quote, unknown_in
from lowtide.jobs.meter.wire.formats import FORMATS
from tests.support.recorded_replies import USAGES, used

PATHS = {path: kind for wire in FORMATS.values() for path, kind in wire.paid.items()}
CHAT = "/chat/completions"
PRICE = {"input": 1, "cached": "0.1", "output": 10, "web_search": "0.01"}


class Model:
    """One model at one provider, as a process's meter knows it."""

    def __init__(self, **settings):
        dear = {"dear": {"price": {"input": 2, "output": 20}}}
        self.limits = Provider(**{"price": PRICE, "models": dear} | settings)
        self.now = 0
        self.notes = ModelNotes(lambda: self.now)

    def request(self, path=CHAT, **fields):
        return PATHS[path](json.dumps({"model": "m", "max_tokens": 100} | fields).encode())

    def terms(self, path=CHAT, **fields):
        return quote(self.request(path, **fields), self.notes, self.limits).terms

    def bound(self, path=CHAT, **fields):
        """None if it cannot pass under a cap."""
        terms = self.terms(path, **fields)
        return terms["guess"] / 1e6 if "fixed" in terms else None

    def call(self, *events, path=CHAT, **fields):
        request = self.request(path, **{"stream": len(events) > 1} | fields)
        reader, quoted = request.new_reader(), quote(request, self.notes, self.limits)
        for event in map(json.dumps, events):
            reader.feed((f"data: {event}\n\n" if request.is_stream else event).encode())
        reader.feed(b"")
        charge = Charge(request, quoted, Grant(self.limits, 0, 1, False, None, None), reader)
        charge.teach(self.notes, request.limit)
        ended = charge.as_end("id")
        return Decimal(round(ended.get("cost", 0))) / 10**6, ended.get("is_estimate", False)


@pytest.mark.parametrize("billed", USAGES.values(), ids=USAGES)
def test_a_call_is_charged_what_its_reply_says(billed):
    charged = Model(**billed.settings).call(*billed.events, path=billed.path, **billed.request)
    assert charged == (Decimal(billed.cost), billed.is_estimate)


@pytest.mark.parametrize(
    "events",
    [
        [{"choices": [{"finish_reason": "stop"}]}],
        [{"usage": used(0, 0)}],
        [{"choices": [{"delta": {"content": "Hi"}}]}, {"error": {"message": "Overloaded"}}],
    ],
    ids=["no usage", "zeros", "an error midway"],
)
def test_a_reply_that_does_not_tell_its_use_costs_its_bound_even_without_a_cap(events):
    cost, is_estimate = Model().call(*events, max_tokens=30_000)
    assert (round(cost, 2), is_estimate) == (Decimal("0.30"), True)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/messages", {"thread": {"type": "continue", "previous_message_id": "msg_1"}}),
        (CHAT, {"messages": [{"content": [{"type": "video_url", "video_url": {"url": "u"}}]}]}),
        ("/responses", {"input": [{"type": "reasoning", "id": "rs_1", "summary": []}]}),
    ],
)
def test_input_by_reference_takes_the_whole_window_and_teaches_nothing(path, fields):
    model = Model()
    before = model.bound()
    assert model.bound(path, **fields) > 1.05
    model.call({"usage": used(900_000, 10)}, path=path, **fields)
    assert model.bound() == before < 0.002


@pytest.mark.parametrize(
    "reply",
    [
        {"usage": used(50_000, 100)},
        {"usage": used(10, 5000)},
        {"usage": used(10, 100, cost=0.03)},
        {"usage": used(10, 100), "model": "dear"},
        {"usage": used(10, 100), "service_tier": "priority"},
    ],
    ids=["a prompt of its own", "past the limit", "a fee", "another model", "a dear tier"],
)
def test_a_surprise_raises_the_next_bounds_for_a_while(reply):
    model = Model()
    before = model.bound()
    cost, _ = model.call(reply)
    model.call({"usage": used(1, 1)})
    assert before < cost <= model.bound()
    model.now += LAPSES_AFTER_S
    assert model.bound() == before


def test_what_a_reply_shows_without_a_price_is_kept_from_under_a_cap_for_a_while():
    model, reply = Model(), {"usage": used(1, 1), "service_tier": "platinum"}
    bound = model.bound()
    cost, is_estimate = model.call(reply)
    assert (cost >= bound, is_estimate) == (True, True)
    assert model.bound() is None
    assert "platinum" in unknown_in(model.request(), model.notes, model.limits)
    model.now += LAPSES_AFTER_S
    assert model.bound() == bound

    priced = Model(dialect={"tier_prices": {"platinum": 3}})
    assert (priced.call(reply), bool(priced.bound())) == ((Decimal("0.000033"), False), True)


def test_reasoning_that_the_limit_does_not_cover_is_in_the_bound():
    assert (
        Model(dialect="xai").bound(max_tokens=4096) > 1.32 > 0.042 > Model().bound(max_tokens=4096)
    )


def test_an_allowed_tier_is_in_the_bound():
    with pytest.raises(UsageError, match="add 'service_tier' to the provider's `allow_fields`"):
        Model().bound(service_tier="priority")
    model = Model(allow_fields=["service_tier"])
    assert model.bound(service_tier="priority") > 2.5 * model.bound()


def test_a_search_among_the_input_needs_its_price_too():
    tools = {"input": [{"type": "additional_tools", "tools": [{"type": "web_search"}]}]}
    assert Model().bound("/responses", **tools) > 0.1
    with pytest.raises(UsageError, match="no `web_search`"):
        Model(price={"input": 1, "output": 10}).bound("/responses", **tools)


def respond(model, name, given, written, after=None, **more):
    reply = {"id": name, "usage": {"input_tokens": given, "output_tokens": written}} | more
    events = [{"type": "response.created"}, {"type": "response.completed", "response": reply}]
    model.call(*events, path="/responses", previous_response_id=after, input="x" * given)


def most_input(model, after, **fields):
    """The bound takes each token for one that is written to the cache."""
    return model.terms("/responses", previous_response_id=after, **fields)["fixed"] / 1.25


def test_a_call_that_follows_a_known_reply_is_bounded_by_that_replys_size():
    model = Model()
    respond(model, "a", 5000, 3000)
    assert 8000 < most_input(model, "a") < 8200
    # The first reply's reasoning is left out of this one's input, and may come back in the next.
    respond(model, "b", 5100, 1000, after="a")
    assert 9100 < most_input(model, "b") < 9300
    assert most_input(model, "a", conversation="c") == CONTEXT_WINDOW


def test_a_reply_whose_whole_past_is_not_known_gives_no_bound():
    model = Model()
    respond(model, "after another's", 5000, 100, after="another's")
    respond(model, "uncounted", 0, 0)
    respond(model, "cut down", 5000, 100, truncation="auto")
    for name in ("another's", "after another's", "uncounted", "cut down"):
        assert most_input(model, name) == CONTEXT_WINDOW


def test_only_the_latest_replies_are_remembered(monkeypatch):
    monkeypatch.setattr("lowtide.jobs.meter.notes.MOST_THREADS", 2)
    model = Model()
    for name in "abc":
        respond(model, name, 10, 10)
    assert [most_input(model, name) == CONTEXT_WINDOW for name in "abc"] == [True, False, False]
