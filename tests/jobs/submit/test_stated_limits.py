"""The limits in docs/guarantees.md: the most works all the way, and one more is refused."""

import pytest

from lowtide import Client, JobFailed
from lowtide.base.errors import UsageError
from lowtide.jobs.model.request import JobRequest

MIB = 2**20


def nested(levels):
    return [nested(levels - 1)] if levels else 0


def test_the_most_of_everything_passes_through_a_worker_and_one_more_does_not(project):
    project.apply()
    project.write("big.py", "def text(size): return 'x' * size")
    project.start_workers(1)
    with Client(project.env["LOWTIDE_REDIS_URL"]) as tide:
        for most, too_much, message in [
            ({"args": ["x" * (MIB - 100)]}, {"args": ["x" * MIB]}, "1 MiB"),
            ({"args": [nested(100)]}, {"args": [nested(101)]}, "nested over 100"),
            ({"tenant": "t" * 64}, {"tenant": "t" * 65}, "64"),
            ({"key": "k" * 1000}, {"key": "k" * 1001}, "1000"),
        ]:
            options = {"args": [0]} | most
            assert tide.submit("copy.copy", **options).wait(60) == options["args"][0]
            with pytest.raises(UsageError, match=message):
                tide.submit("copy.copy", **too_much)

        assert len(tide.submit("big.text", args=[MIB - 2]).wait(60)) == MIB - 2
        with pytest.raises(JobFailed, match="1 MiB"):
            tide.submit("big.text", args=[MIB - 1]).wait(60)


def test_a_model_call_without_a_text_is_refused_when_it_is_added(fleet):
    fleet.apply(
        '[providers.p]\napi = { openai = "http://127.0.0.1:1/v1" }\n'
        '[handlers.ask]\nkind = "llm"\nprovider = "p"\nmodel = "m"'
    )
    with pytest.raises(UsageError, match="needs a text"):
        fleet.enqueuer.enqueue([JobRequest(target="ask", kwargs={"review": "good"})])


def test_a_debt_of_tokens_names_the_command_that_forgives_it(fleet):
    fleet.apply("[providers.p]\ntokens_per_minute = 1000")
    fleet.add()
    fleet.settle(*fleet.claim(), tokens=10**12)
    reason = fleet.why(fleet.add())["tokens"]
    assert "earlier jobs have used more" in reason.detail
    assert reason.fix == "lowtide resume p"
