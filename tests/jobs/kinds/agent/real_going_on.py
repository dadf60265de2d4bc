"""The real agents park, take replies and have sub-agents. `make test-agents` runs this."""

import json
from pathlib import Path

import pytest

from lowtide import Client
from lowtide.jobs.query.records import fetch
from lowtide.jobs.submit.family import read_family
from tests.jobs.kinds.agent import real_agents
from tests.jobs.kinds.agent.real_agents import PATIENCE_S, PRICED, receipt_of
from tests.support import wait_until
from tests.support.mock_model import Hang, Refuse, Say, Shell, Use

agent, home, model, run = real_agents.agent, real_agents.home, real_agents.model, real_agents.run
pytestmark = pytest.mark.timeout(3 * PATIENCE_S)

ONE, TWO = (
    Shell("echo one >> steps.txt; echo first-result | tr a-z A-Z"),
    Shell("echo two >> steps.txt"),
)


def parked(project, job):
    wait_until(lambda: job.history, "the first run", PATIENCE_S)
    record = fetch(project.store, job.id)
    assert record.is_parked, (record, job.logs())
    return record


@pytest.fixture
def tide(server):
    with Client(server.url) as tide:
        yield tide


def assert_it_went_on(job, model, steps="one\ntwo\n"):
    receipt = receipt_of(job)
    assert (receipt.state, receipt.attempts, receipt.times_parked) == ("succeeded", 1, 1), (
        job.logs()
    )
    assert Path(receipt.details["workspace"], "steps.txt").read_text() == steps
    assert all(said in json.dumps(model.requests[-1]) for said in ("write a note", "FIRST-RESULT"))
    return receipt


def test_after_a_usage_limit_it_goes_on_and_pays_each_step_once(run, model, project, tide):
    limit = Refuse(429, "Slow down", {"Retry-After": "600"})
    job = run(ONE, limit, provider=PRICED, handler='park = ["hold"]')
    assert "rate limited" in parked(project, job).last_error
    assert "hold" in [reason.code for reason in job.why()]

    model.replies[:] = [TWO, Say("DONE")]
    tide.resume("model")
    assert assert_it_went_on(job, model).tokens == 3 * 147


def test_after_a_spent_budget_it_goes_on(run, model, project):
    model.output = 1000  # 0.10 a step, and a call is not let in for less than a quarter of 0.50
    budget = "\nbudget = { daily = 0.50 }\ndefault_cost = 0.01"
    steps = [ONE, *[TWO] * 4, Say("DONE")]
    job = run(*steps, metered=True, provider=PRICED + budget, handler='park = ["budget"]')
    assert "daily budget" in parked(project, job).last_error
    assert "budget" in [reason.code for reason in job.why()]
    assert model.bill <= 0.5

    project.apply((project.folder / "lowtide.toml").read_text().replace("0.50", "5"))
    receipt = assert_it_went_on(job, model, "one\n" + 4 * "two\n")
    assert (receipt.calls, len(model.requests)) == (6, 6)
    assert abs(receipt.cost - model.bill) <= model.bill / 1000


@pytest.mark.parametrize("metered", [True, False], ids=["metered", "direct"])
def test_at_a_pause_it_stops_between_steps(run, model, project, tide, metered):
    def pause(_):
        tide.pause("model", reason="lunch")
        return Shell(f"sleep 2; {ONE.command}")

    job = run(pause, Hang(), metered=metered, provider=PRICED, handler='park = ["paused"]')
    assert "lunch" in parked(project, job).last_error

    model.replies[:] = [TWO, Say("DONE")]
    tide.resume("model")
    assert assert_it_went_on(job, model).tokens == 3 * 147


def test_a_reply_goes_on_in_its_session(run, model):
    question = "Which colour?\n1. Red\n2. Blue"
    job = run(ONE, Say(f"BLOCKED: {question}"), TWO, Say("Painted.\nDONE"), provider=PRICED)
    asked = receipt_of(job)
    assert asked.question == question

    receipt = receipt_of(reply := job.reply("Blue, please"))
    assert (receipt.state, receipt.summary) == ("succeeded", "Painted."), reply.logs()
    assert Path(receipt.details["workspace"], "steps.txt").read_text() == "one\ntwo\n"
    assert all(said in json.dumps(model.requests[-1]) for said in ("Which colour?", "Blue, please"))
    assert (receipt.cost, receipt.tokens) == (asked.cost, 2 * 147)
    assert not job.receipt.needs_person


def test_it_hands_parts_to_sub_agents_and_goes_on_with_their_results(agent, run, model, project):
    def tool(name, /, **arguments):
        if agent == "codex":
            return Use(name, arguments, "mcp__lowtide")
        return Use(f"mcp__lowtide__{name}", arguments)

    job = run(
        tool("spawn", task="Count the apples"),
        tool("spawn", task="Count the pears"),
        tool("progress", note="handed out"),
        Say("I wait for them."),
        tool("board", name="apples", value="red"),
        Say("Seven apples.\nDONE"),
        Say("BLOCKED: No pears anywhere"),
        Say("Seven in all.\nDONE"),
        provider=f"{PRICED}\nconcurrency = 1",
        handler='spawns = ["agent"]',
    )
    receipt = receipt_of(job)
    assert (receipt.state, receipt.summary) == ("succeeded", "Seven in all."), job.logs()
    assert (receipt.attempts, receipt.tokens) == (1, 5 * 147)
    family = read_family(project.store, job.id)
    assert [member.state for _, member in family.members] == ["succeeded", "succeeded", "failed"]
    assert family.board == {"apples": "red"}
    assert "write a note" not in json.dumps(model.requests[4])
    last = json.dumps(model.requests[-1])
    assert all(said in last for said in ("write a note", "Seven apples.", "No pears anywhere"))
