"""One agent takes over from another, under a real worker, with stand-ins for both."""

from pathlib import Path

from lowtide.testing import Fleet
from tests.jobs.kinds.agent.test_agents import RECORDED


def test_the_next_agent_gets_the_folder_the_task_and_the_end_of_the_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scripts = {
        "claude": f"cat > first; cat {RECORDED}/claude-429-after-work.jsonl; exit 1",
        "codex": f'cat > second; echo "$@" > arguments; cat {RECORDED}/codex-done.jsonl',
    }
    settings = '[handlers.code]\nkind = "pool"\nmembers = ["claude", "codex"]\nstrategy = "ordered"'
    for agent, script in scripts.items():
        (program := tmp_path / agent).write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        settings += f"""
            [providers.{agent}]
            [handlers.{agent}]
            kind = "agent"
            agent = "{agent}"
            program = "{program}"
            provider = "{agent}"
            shut_off = false
        """
    with Fleet(isolation="process") as fleet:
        fleet.apply(settings)
        job = fleet.client.submit("code", "Paint it")
        (receipt,) = fleet.run()
        assert (receipt.state, receipt.provider, receipt.attempts) == ("succeeded", "codex", 1)
        folder = Path(receipt.details["workspace"])
        assert (folder / "first").read_text().startswith("Paint it")
        told = (folder / "second").read_text()
        assert told.startswith("Paint it\n\nAnother agent began") and "echo hi > note.txt" in told
        assert "resume" not in (folder / "arguments").read_text()
        assert "takes over from handler claude" in job.logs()
