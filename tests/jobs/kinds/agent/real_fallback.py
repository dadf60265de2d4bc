"""One real agent finishes what another has begun. `make test-agents` runs this."""

import json
import time

import pytest

from lowtide import Client
from tests.jobs.kinds.agent import real_agents
from tests.jobs.kinds.agent.real_agents import AGENTS, PATIENCE_S, PRICED, _direct, receipt_of
from tests.support.mock_model import MockModel, Refuse, Say, Shell

home, model = real_agents.home, real_agents.model
# Claude Code knows of a five-hour limit only under a login.
LOGIN = {"CLAUDE_CODE_OAUTH_TOKEN": "the-login", "ANTHROPIC_API_KEY": ""}
pytestmark = pytest.mark.timeout(3 * PATIENCE_S)


def member(agent, model, repo):
    variables, args = _direct(agent, model)
    variables |= LOGIN if agent == "claude" else {}
    return f"""
        [providers.{agent}]
        {PRICED}

        [handlers.{agent}]
        kind = "agent"
        agent = "{agent}"
        provider = "{agent}"
        repo = "{repo}"
        env = {json.dumps(list(variables))}
        args = {json.dumps(args)}
    """


@pytest.mark.skipif(not {"claude", "codex"} <= set(AGENTS), reason="AGENTS must name both")
def test_codex_finishes_on_its_branch_what_claude_left_at_its_limit(
    project, server, home, model, repo
):
    resets_at = int(time.time()) + 5 * 3600
    limit = {
        "anthropic-ratelimit-unified-status": "rejected",
        "anthropic-ratelimit-unified-representative-claim": "five_hour",
        "anthropic-ratelimit-unified-reset": str(resets_at),
    }
    model.replies[:] = [Shell("echo tax > prices.txt"), Refuse(429, "Limit reached", limit)]
    finishing = Shell("echo 19 >> prices.txt"), Say("Added the rate.\nDONE")
    with MockModel(*finishing) as backup, Client(server.url) as tide:
        pool = '[handlers.code]\nkind = "pool"\nmembers = ["claude", "codex"]\nstrategy = "ordered"'
        project.apply(member("claude", model, repo) + member("codex", backup, repo) + pool)
        variables = _direct("claude", model)[0] | _direct("codex", backup)[0]
        project.start_workers(env=variables | LOGIN | {"HOME": str(home)})

        job = tide.submit("code", args=["Write down the tax"])
        receipt = receipt_of(job)
        assert (receipt.state, receipt.summary) == ("succeeded", "Added the rate."), job.logs()
        assert (receipt.provider, receipt.attempts, receipt.times_parked) == ("codex", 1, 1)
        told = json.dumps(backup.requests[0])
        for said in ("Write down the tax", "Another agent began", "echo tax > prices.txt"):
            assert said in told

        (hold,) = [it for it in tide.submit("claude", args=["More"]).why() if it.code == "hold"]
        assert abs(hold.until.timestamp() - resets_at) < 2 * PATIENCE_S
        job.keep()
        assert (repo.path / "prices.txt").read_text() == "tax\n19\n"
