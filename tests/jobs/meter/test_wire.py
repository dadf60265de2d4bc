"""What every format in the table must do. Nothing here is sent."""

import json

import pytest

from lowtide.admission.policy import Api
from lowtide.jobs.kinds.llm import judge
from lowtide.jobs.meter.wire.formats import FORMATS
from lowtide.jobs.meter.wire.interface import Question
from lowtide.jobs.meter.wire.request import Sending

QUESTION = Question("m", "Be brief.", "Say hello.", 500, None, {"temperature": 0})
each_format = pytest.mark.parametrize("wire", FORMATS.values(), ids=FORMATS)
each_path = pytest.mark.parametrize(
    "read_request", [kind for wire in FORMATS.values() for kind in wire.paid.values()]
)


def test_an_api_can_have_an_address_for_each_format_and_no_other():
    assert Api.model_fields.keys() - {"key_env"} == FORMATS.keys()
    assert Api(**dict.fromkeys(FORMATS, "http://127.0.0.1")).addresses.keys() == FORMATS.keys()


@each_format
def test_the_meter_can_bound_and_lower_what_a_format_builds(wire):
    built = wire.build(QUESTION)
    read_request, data = wire.paid[built.path], json.dumps(built.body).encode()
    request = read_request(data)
    assert (request.model, request.limit, request.contents.unlisted) == ("m", 500, [])
    assert request.to_send(Sending()) == data
    assert read_request(request.to_send(Sending(300))).limit == 300


@each_format
def test_a_key_is_read_as_it_is_shown(wire):
    assert wire.read_key(wire.show_key("sk-1")) == "sk-1"


@each_format
def test_the_meters_own_refusals_are_read_as_a_providers_are(wire):
    for refuse in (wire.cannot_pay, wire.will_not_pass, wire.bad_key, wire.unreachable):
        reply = refuse("No.")
        assert judge(QUESTION, wire, reply).error == f"HTTP {reply.status}: lowtide: No."


@each_path
@pytest.mark.parametrize("dear", [{"speed": "fast"}, {"service_tier": "priority"}])
def test_one_formats_dear_field_is_seen_in_every_request(read_request, dear):
    assert read_request(json.dumps({"model": "m"} | dear).encode()).contents.unlisted
