"""What played-back agents are given and charged under a real worker, with the meter and without."""

import json
import re
import time
from decimal import Decimal
from pathlib import Path

import pytest

from lowtide import Client
from lowtide.jobs.policy.handlers import AgentHandler
from lowtide.store import keys
from tests.jobs.kinds.agent.test_agents import AGENTS, RECORDED
from tests.jobs.meter.conftest import spent
from tests.support import wait_until
from tests.support.billing_provider import KEY, PRICE, BillingProvider

DEAR = "price = { input = 1000, cached = 100, output = 10_000 }"
TWO_STEPS = Decimal("0.348")
SESSION = "01a2ad49-c8c5-7552-8af6-696ebf74eb48"


@pytest.fixture
def submit(project, server, tmp_path_factory):
    """Starts a worker whose agent is that shell script, and gives it a job."""
    home = tmp_path_factory.mktemp("user")
    with Client(server.url) as client:

        def submit(agent, script, provider=DEAR, handler="", **options):
            program = home / "agent"
            program.write_text(f'#!/bin/sh\necho "$@" > argv; env > env\n{script}\n')
            program.chmod(0o755)
            variables = {"REAL_KEY": KEY, "CLAUDE_CODE_OAUTH_TOKEN": "the-login"}
            project.apply(f"""
                [providers.p]
                {provider}

                [handlers.agent]
                kind = "agent"
                agent = "{agent}"
                program = "{program}"
                provider = "p"
                env = {json.dumps(list(variables))}
                {handler}
            """)
            project.start_workers(env={**variables, "HOME": str(home)})
            return client.submit("agent", args=["task"], **options)

        yield submit


def two_steps(agent):
    """A script that plays them, and never ends."""
    renew = f"sed -E 's/(resetsAt|resets_at)\": [0-9]+/\\1\": {int(time.time()) + 7200}/g'"
    day = "~/.codex/sessions/2026/12/26"
    return {
        "dsh": f"head -n 9 {RECORDED}/dsh-done.jsonl",
        "claude": f"grep -v total_cost_usd {RECORDED}/claude-done-streamed.jsonl | {renew}",
        "codex": f"head -n 1 {RECORDED}/codex-done.jsonl; mkdir -p {day}; "
        f"{renew} {RECORDED}/sessions/codex.jsonl > {day}/rollout-1-{SESSION}.jsonl",
    }[agent] + "; sleep 600"


def ended(job):
    return wait_until(lambda: job.receipt, "the agent", 60)


def seen(receipt, name):
    return Path(receipt.details["workspace"], name).read_text()


def hold_on(project, scope):
    return json.loads(wait_until(lambda: project.store.redis.hget(keys.HOLDS, scope), "a hold", 60))


@pytest.mark.parametrize("agent", AGENTS)
def test_it_is_stopped_past_max_cost_and_has_no_subagents(submit, agent):
    receipt = ended(submit(agent, f'cat "$4" >> argv; {two_steps(agent)}', max_cost=0.3))
    assert (receipt.state, receipt.needs_person, receipt.cost) == ("failed", True, TWO_STEPS)
    assert "max_cost" in receipt.error
    off = {"dsh": "tool-subagent", "claude": "=Agent,Workflow", "codex": "agents.enabled=false"}
    assert off[agent] in seen(receipt, "argv")


def test_work_that_was_finished_by_the_step_past_max_cost_stands(submit):
    receipt = ended(submit("dsh", f"cat {RECORDED}/dsh-done.jsonl; sleep 600", max_cost=0.3))
    assert (receipt.state, receipt.cost) == ("succeeded", TWO_STEPS)


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_its_steps_and_its_window_count_while_it_runs(submit, project, agent):
    job = submit(agent, two_steps(agent), handler='subscription_share = 0.8\naccount = "me"')
    hold = hold_on(project, "account:p:me")
    assert "80% or more of its five-hour window" in hold["reason"]
    assert hold["until_ms"] / 1000 == pytest.approx(time.time() + 7200, abs=120)
    wait_until(lambda: spent(project.store) == TWO_STEPS, "the charge")
    assert job.state == "running"
    job.cancel()
    assert ended(job).cost == TWO_STEPS


def test_claudes_retries_after_work_go_on_and_hold_the_others(submit, project):
    retry = f"cat {RECORDED}/claude-retrying.jsonl; sleep"
    job = submit("claude", two_steps("claude").replace("sleep", retry), handler="park = []")
    assert hold_on(project, "provider:p")["cause"] == "rate_limited"
    assert job.state == "running"
    job.cancel()


@pytest.mark.parametrize("agent", AGENTS)
def test_it_is_led_to_the_meter_and_has_no_other_way_to_pay(submit, agent):
    with BillingProvider() as provider:
        script = f"cat {RECORDED}/{agent}-done.jsonl"
        receipt = ended(submit(agent, script, f"api = {provider.api}\nprice = {PRICE}", max_cost=1))
    given = seen(receipt, "env") + seen(receipt, "argv")
    meter = r"http://127\.0\.0\.1:\d+/p"
    for wanted in {
        "dsh": ["DEEPSEEK_API_KEY=lowtide-", f"DEEPSEEK_SEARCH_BASE_URL={meter}/anthropic/v1"],
        "claude": ["ANTHROPIC_API_KEY=lowtide-", "PROVIDER_MANAGED_BY_HOST=1"],
        "codex": [f'base_url="{meter}/openai"', 'web_search="disabled"'],
    }[agent]:
        assert re.search(wanted, given)
    assert KEY not in given
    assert agent != "claude" or "the-login" not in given
    assert not re.search("disallowedTools|agents.enabled", given)


def test_an_api_without_the_agents_format_fails_at_no_cost(submit):
    with BillingProvider() as provider:
        receipt = ended(submit("codex", "", f'api = {{ anthropic = "{provider.url}" }}'))
    assert (receipt.state, receipt.needs_person, receipt.cost) == ("failed", True, 0)
    assert "provider p has no `openai` address" in receipt.error


@pytest.mark.parametrize(
    ("agent", "share", "error"), [("dsh", 0.5, "no subscription"), ("claude", 80, "equal to 1")]
)
def test_a_share_that_makes_no_sense_is_refused(agent, share, error):
    with pytest.raises(Exception, match=error):
        AgentHandler(agent=agent, subscription_share=share)
