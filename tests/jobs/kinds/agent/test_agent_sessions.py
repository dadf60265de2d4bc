"""Going on in an agent's session, from what the real agents printed."""

import json
import shutil
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import pytest

from lowtide.jobs.kinds.agent import run
from lowtide.jobs.model.session import Totals
from tests.jobs.kinds.agent.test_agents import AGENTS, RECORDED, actor  # noqa: F401
from tests.support.executions import execution

NOTE = 'cat >> prompts; echo "$@" > argv'


def doubled(agent):
    """The recorded run as it reads the second time in a session, where totals run on."""
    events = [json.loads(line) for line in (RECORDED / f"{agent}-done.jsonl").open()]
    for event in events:
        if event["type"] == "result":
            event["total_cost_usd"] *= 2
        is_codex = event["type"] == "turn.completed"
        for counts in [event["usage"]] if is_codex else event.get("modelUsage", {}).values():
            counts |= {name: 2 * n for name, n in counts.items() if isinstance(n, int)}
    return "".join(json.dumps(event) + "\n" for event in events)


@pytest.mark.parametrize(
    ("agent", "flag"), [("dsh", "--session-id "), ("claude", "--resume="), ("codex", "resume ")]
)
def test_it_goes_on_in_its_workspace_and_is_charged_what_it_adds(runner, actor, agent, flag):  # noqa: F811
    first = runner.run(actor(agent, "done", first=NOTE), execution("Paint it"))
    again = execution("Blue", session=first.session)
    second = runner.run(actor(agent, doubled(agent), first=NOTE), again)

    assert (second.state, second.details) == ("succeeded", first.details)
    workspace = Path(second.details["workspace"])
    assert flag + first.details["session"] in (workspace / "argv").read_text()
    assert "Paint it" in (prompts := (workspace / "prompts").read_text())
    assert "Blue" in prompts
    assert second.usage.total_tokens == 294
    assert second.usage.cost == (Decimal("0.001096") if agent == "claude" else None)


@pytest.mark.parametrize("agent", AGENTS)
def test_the_turns_of_one_execution_add_up(runner, actor, agent, monkeypatch):  # noqa: F811
    def twice(turns, *_):
        turns.take(b"Paint it")
        actor(agent, doubled(agent))
        return turns.take(b"Again")

    monkeypatch.setattr(run, "until_checked", twice)
    handler = actor(agent, "done", check=["true"])
    assert runner.run(handler, execution("-")).usage.total_tokens == 2 * 294


def test_after_a_run_that_gave_no_account_claude_is_charged_its_steps(runner, actor):  # noqa: F811
    session = runner.run(actor("claude", "done"), execution("Paint it")).session
    unaccounted = replace(session, totals=Totals(cost=None))
    usage = runner.run(
        actor("claude", doubled("claude")), execution("On", session=unaccounted)
    ).usage
    assert (usage.total_tokens, usage.cost) == (294, None)


def test_dsh_finds_its_home_and_an_empty_workspace_again(runner, actor):  # noqa: F811
    keep = 'mkdir "$DSH_HOME/sessions"; pwd > "$DSH_HOME/sessions/cwd"'
    first = runner.run(actor("dsh", "done", first=keep), execution("Think"))
    check = '[ "$(cat "$DSH_HOME/sessions/cwd")" = "$(pwd)" ] || exit 1'
    second = runner.run(actor("dsh", "done", first=check), execution("On", session=first.session))
    assert (second.state, "workspace" in second.details) == ("succeeded", False)


def test_it_does_not_go_on_where_its_work_is_gone(runner, actor):  # noqa: F811
    handler = actor("codex", "done", first=NOTE)
    first = runner.run(handler, execution("Paint it"))
    shutil.rmtree(first.details["workspace"])
    second = runner.run(handler, execution("Blue", session=first.session))
    assert (second.state, second.needs_person) == ("failed", True)
    assert f"{first.details['workspace']} is gone" in second.error
