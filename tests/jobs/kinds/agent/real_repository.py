"""The real agents on a repository, against a mock model. `make test-agents` runs this."""

import json

import pytest

from tests.jobs.kinds.agent import real_agents
from tests.jobs.kinds.agent.real_agents import PATIENCE_S, receipt_of
from tests.support.mock_model import Say, Shell

agent, home, model, run = real_agents.agent, real_agents.home, real_agents.model, real_agents.run

pytestmark = pytest.mark.timeout(3 * PATIENCE_S)


def test_its_work_is_checked_mended_committed_and_kept(run, repo, project):
    before = repo.state()
    job = run(
        Shell("echo tax > prices.txt; git add -A; git commit -m mine"),
        Say("Added prices.\nDONE"),
        Shell("git status --short > status.log; echo 19 >> prices.txt"),
        Say("Added the rate.\nDONE"),
        handler=f"""repo = "{repo}"
        check = ["sh", "-c", "grep -q 19 prices.txt || {{ echo rate-$((6*7))-missing; exit 1; }}"]
        """,
    )
    receipt = receipt_of(job)
    assert (receipt.state, receipt.summary) == ("succeeded", "Added the rate."), job.logs()
    assert receipt.details["check"] == "passed after 2 turns"
    assert receipt.details["diffstat"] == "1 file changed, 2 insertions(+)"
    assert receipt.tokens == 4 * 147
    second_turn = json.dumps(run.model.requests[2])
    assert "rate-42-missing" in second_turn
    assert "Added prices." in second_turn
    with open(f"{receipt.details['workspace']}/status.log") as status:
        assert "?? prices.txt" in status.read()
    assert repo.state() == before

    assert "+19" in job.diff()
    job.keep()
    assert repo.files("main") == [".gitignore", "prices.txt", "shop.txt"]
    assert (repo.path / "prices.txt").read_text() == "tax\n19\n"
