"""Calls that are made in this process, with no HTTP exchange on the sender's side."""

import asyncio
import json

import pytest

from lowtide.jobs.meter.admitter import Admitter
from lowtide.jobs.meter.call import Payer, Refused
from lowtide.jobs.meter.relay import Relay
from lowtide.jobs.meter.sender import NoReply, Sender
from lowtide.jobs.meter.wire.envelope import Envelope
from lowtide.jobs.meter.wire.formats import FORMATS
from lowtide.jobs.meter.wire.interface import Question
from tests.jobs.meter.conftest import held, spent
from tests.support import wait_until
from tests.support.billing_provider import KEY, PRICE, Reply

QUESTION = Question("m", "Be brief.", "Say hello.", 500, None, {})


@pytest.fixture(params=FORMATS)
def wire(request):
    return FORMATS[request.param]


@pytest.fixture
def call(fleet, provider, wire):
    async def relayed(parameters):
        built = wire.build(QUESTION._replace(parameters=parameters))
        request = wire.paid[built.path](json.dumps(built.body).encode())
        envelope = Envelope(wire, built.path, built.headers)
        relay = Relay(Admitter(fleet.store))
        try:
            return await relay.call(Sender(Payer("p")), envelope, request, gone=asyncio.Future())
        finally:
            await relay.close()
            wait_until(lambda: not held(fleet.store), "the call to be charged")

    def call(daily=5, **parameters):
        limits = f"api = {provider.api}\nprice = {PRICE}\nbudget = {{ daily = {daily} }}"
        fleet.apply(f"[providers.p]\n{limits}")
        return asyncio.run(relayed(parameters))

    return call


def test_a_call_is_admitted_sent_and_charged(call, wire, provider, store):
    answer = wire.read_answer(json.loads(call().body))
    assert (answer.text, answer.is_whole) == ("Hello", True)
    assert spent(store) == provider.bill > 0


def test_without_a_listener_a_stream_is_returned_whole(call, provider, store):
    body = call(stream=True).body
    assert body.index(b'"Hel"') < body.index(b'"lo"')
    assert spent(store) == provider.bill > 0


def test_a_call_that_does_not_fit_is_never_sent(call, provider):
    with pytest.raises(Refused):
        call(daily=0.001)
    assert provider.seen == []


def test_a_reply_that_breaks_off_is_an_error_and_still_charged(call, provider, store):
    provider.usual = Reply(drops=True)
    with pytest.raises(NoReply):
        call()
    assert spent(store) >= provider.bill > 0


@pytest.mark.parametrize("status", [200, 500])
def test_the_key_is_masked_before_any_sender_has_the_reply(call, provider, status):
    provider.usual = Reply(status=status, text=KEY, error={"message": KEY}, headers={"x-key": KEY})
    reply = call()
    assert (reply.status, b"***" in reply.body, KEY in repr(reply)) == (status, True, False)
