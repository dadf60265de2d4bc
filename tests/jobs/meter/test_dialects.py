"""What the meter changes in a request, and takes back where a provider refuses that."""

import pytest

from tests.jobs.meter.test_proxy import MESSAGES, RESPONSES, start  # noqa: F401
from tests.support.billing_provider import Reply

BUDGET = "budget = { daily = 5 }\n"


@pytest.fixture
def guest(start):  # noqa: F811
    return start(BUDGET)


def refuse(provider, field, status, message):
    """Makes it refuse every request that has this field."""
    refusal = Reply(status=status, error={"message": message})
    provider.reply_to = lambda seen: refusal if field in seen.body else provider.usual


def test_an_unlisted_field_passes_only_without_a_cap_or_if_it_is_allowed(start, provider):  # noqa: F811
    assert start().post(top_k=5).status_code == 200
    refused = start(BUDGET).post(top_k=5)
    assert (refused.status_code, len(provider.seen)) == (400, 1)
    assert "add 'top_k' to the provider's `allow_fields`" in refused.text
    assert start(BUDGET + 'allow_fields = ["top_k"]').post(top_k=5).status_code == 200


@pytest.mark.parametrize("field", ["stream_options", "service_tier"])
def test_a_field_of_the_meters_own_breaks_no_call(guest, provider, field):
    refuse(provider, field, 422, f"extra_forbidden: {field}")
    provider.usual = Reply(model="deepseek-like")  # which tells its usage unasked
    assert [guest.post(stream=True, max_tokens=500).status_code for _ in range(2)] == [200, 200]
    assert [field in seen.body for seen in provider.seen] == [True, False, False]
    assert (guest.books(), guest.usage("estimated")) == (provider.bill, 0)


@pytest.mark.parametrize(
    "limits", [{}, {"max_tokens": 500}, {"max_tokens": 500, "max_completion_tokens": 500}]
)
def test_the_limit_moves_to_the_field_that_the_provider_wants(guest, provider, limits):
    said = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    refuse(provider, "max_tokens", 400, said)
    assert [guest.post(**limits).status_code for _ in range(2)] == [200, 200]
    sent = [seen.body.get("max_completion_tokens") for seen in provider.seen[1:]]
    assert sent == [limits.get("max_tokens", 32_768)] * 2


def test_a_limit_that_was_lowered_for_one_prompt_bounds_no_other_call(guest, provider):
    said = "maximum context length is 131072 tokens. However, you requested 155710 tokens"
    provider.script = [Reply(status=400, error={"message": said})] * 3
    provider.usual = Reply(output=10**6)
    assert [guest.post().status_code for _ in range(2)] == [200, 200]
    sent = [seen.body["max_tokens"] for seen in provider.seen]
    assert sent == [32_768, 16_384, 8192, 4096, 32_768]


def test_under_a_cap_searches_get_the_limit_that_their_bound_assumes(start, provider):  # noqa: F811
    guest = start(BUDGET, price="{ input = 1, output = 10, web_search = 0.01 }")
    guest.post(RESPONSES, tools=[{"type": "web_search"}])
    guest.post(MESSAGES, tools=[{"type": "web_search_20250305"}], max_tokens=500)
    first, second = (seen.body for seen in provider.seen)
    assert first["max_tool_calls"] == second["tools"][0]["max_uses"] == 10
