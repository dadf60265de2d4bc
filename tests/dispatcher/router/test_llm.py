import json
import re
import time
from contextlib import suppress
from decimal import Decimal

import httpx
import pytest

from lowtide import UsageError
from lowtide.dispatcher.receipts.notify import NotifyDestination
from lowtide.dispatcher.router.triage.llm import parse_score, questions
from lowtide.jobs.control.control import retry
from lowtide.jobs.query.events import read_events
from lowtide.jobs.query.records import fetch
from tests.dispatcher.router.conftest import CHAT, SECRET, signed
from tests.support import ROOT, free_port, wait_until

LLM = """proactive = "auto"

[triage]
scorer = "llm"
llm = { handler = "scorer" }

[providers.llm]
api = { openai = "http://127.0.0.1:9/v1", key_env = "OPENAI_API_KEY" }
budget = { daily = 0.02 }
price = { input = 1, output = 2 }

[handlers.scorer]
kind = "llm"
provider = "llm"
model = "small"
max_tokens = 100
cost = 0.01
"""


def completion(content):
    usage = {"prompt_tokens": 100, "completion_tokens": 10}
    return 200, {"choices": [{"message": {"content": content}}], "usage": usage}


def test_only_a_number_from_0_to_1_is_a_score():
    for answer in (
        '{"score": 0.5}',
        '{"score": "0.5"}',
        '<think>{"score": 1}</think>\n```json\n{"score": 0.5}\n```',
        'It is a {real} bug, so:\n{"reason": "a } and {\\"score\\": 1}", "score": 0.5} Good luck!',
    ):
        assert parse_score(answer).value == 0.5
    for score in ("7", "-1", "NaN", "true", '"high"', "null", '"nan"', '"7"', "9" * 400):
        assert parse_score(f'{{"score": {score}}}') is None
    for answer in ("", "yes", "0.9", 'It says {"score": 1}, but {"score": 0}', '{"' * 5000, None):
        assert parse_score(answer) is None


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (
            LLM.replace('"scorer" }', '"scorer", model = "small" }').replace(
                'kind = "llm"', 'kind = "function"\nfunction = "lowtide.llm_score"'
            ),
            'handlers.scorer: .*`llm_score`.*kind = "llm".*move `model` here',
        ),
        (LLM.replace('"scorer" }', '"fix" }'), 'name a handler of kind = "llm"'),
        (
            LLM.replace('"scorer" }', '"any" }')
            + '[handlers.any]\nkind = "pool"\nmembers = ["scorer", "fix"]',
            'name a handler of kind = "llm"',
        ),
    ],
    ids=["llm_score", "command", "pool"],
)
def test_any_other_scorer_is_refused_with_what_to_write(office, settings, cause):
    with pytest.raises(UsageError, match=cause):
        office.configure(CHAT + settings)


def test_a_question_is_asked_again_only_of_another_model(office):
    def job_id(settings):
        office.configure(CHAT + settings)
        return questions(office.store, office.settings.dispatcher.triage.llm, ["odd"])[0].id

    assert job_id(LLM) == job_id(LLM + "retries = 2") != job_id(LLM.replace("small", "large"))


def test_a_message_waits_through_failure_and_the_answer_chooses_nothing(office):
    office.configure(CHAT + LLM)
    message_id = office.say("the logo looks odd")
    office.say("thanks")
    office.dispatch()
    assert office.work(error="no score") == ["the logo looks odd"]
    office.dispatch()
    state = office.state(message_id)
    assert (state.verdict, len(office.jobs())) == ("scoring", 1)
    assert f"`lowtide retry {state.scoring_job_id}`" in state.waits_for

    retry(office.store, state.scoring_job_id)
    office.work({"score": 0.9, "handler": "other", "tenant": "vip"})
    office.dispatch()
    job = fetch(office.store, office.state(message_id).job_id)
    assert (job.handler, job.tenant) == ("fix", "default")
    notices = map(
        NotifyDestination("json://127.0.0.1:9", ["start", "end"]).compose, read_events(office.store)
    )
    assert [notice["tone"] for notice in notices if notice] == ["failure"]


def test_the_budget_holds_scoring_back(office):
    office.configure(CHAT + LLM)
    ids = [office.say(f"report {number}") for number in range(3)]
    office.dispatch()
    office.work({"score": 0.1})
    assert office.work() == []
    office.dispatch()
    assert [office.state(id_).verdict for id_ in ids] == ["rejected", "rejected", "scoring"]


def test_a_message_goes_all_the_way_through_real_processes(project, service):
    service.answers = [(429, {}), completion('{"score": 0.9, "reason": "a defect"}')]
    llm = LLM.replace("http://127.0.0.1:9", service.url)
    project.apply(f"""{CHAT}reply = true\nreply_with = "result"\nreply_url = "{service.url}/reply"
        {llm}\n[handlers.fix]\nkind = "command"\nargv = ["tr", "a-z", "A-Z"]""")
    address = f"127.0.0.1:{free_port()}"
    project.env |= {"HOOK_SECRET": SECRET, "OPENAI_API_KEY": "sk-1x"}
    for command in (["serve", "--listen", address], ["dispatch"], ["worker"]):
        project.start(*command)
    body = json.dumps({"id": 1, "sender": "ada", "text": "the logo looks odd"}).encode()

    def deliver():
        with suppress(httpx.ConnectError):
            headers = signed(body, time.time())
            return httpx.post(
                f"http://{address}/hooks/chat", content=body, headers=headers, timeout=30
            )

    assert wait_until(deliver, "the web server").status_code == 200
    wait_until(lambda: len(service.requests) == 3, "the reply", 60)
    assert service.requests[1][1]["Authorization"] == "Bearer sk-1x"
    assert service.bodies[2]["text"].endswith("succeeded\nTHE LOGO LOOKS ODD")
    (listed,) = json.loads(project.run("triage", "list", "--json").stdout)
    assert listed["reason"] == "llm: 0.9, threshold 0.5; a defect"
    assert fetch(project.store, listed["scoring_job_id"]).receipt.cost == Decimal("0.00012")
    assert "a defect" in project.run("triage", "try", "the logo looks odd").stdout
    assert len(service.requests) == 3  # the same question is paid for once


def test_with_the_schema_of_the_manual_an_answer_without_a_score_is_asked_again(project, service):
    (schema,) = re.findall("(?m)^schema = .*", (ROOT / "docs/router.md").read_text("utf-8"))
    service.answers = [completion("Sure!"), completion('{"score": 0.9}')]
    llm = LLM.replace("http://127.0.0.1:9", service.url).removeprefix('proactive = "auto"')
    project.apply(f'{llm}{schema}\nretries = 1\nbackoff = "10ms"')
    project.env["OPENAI_API_KEY"] = "sk-1x"
    project.start("worker")
    assert "accepted by the llm: 0.9," in project.run("triage", "try", "the logo looks odd").stdout
    assert len(service.requests) == 2
