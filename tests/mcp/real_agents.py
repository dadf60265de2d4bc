"""The real agents add a job, as a mock model tells them to. `make test-agents` runs this."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lowtide.jobs.kinds.agent.dsh import _TALKATIVE_PLUGINS as TALKATIVE
from lowtide.jobs.query.selection import list_jobs
from tests.support import ROOT
from tests.support.mock_model import MockModel, Say, Use

KEY = "mock-key-0123456789"
WISH = {"handler": "night", "text": "Tidy the notes 便签"}

pytestmark = pytest.mark.timeout(300)


def only_with(agent):
    is_chosen = agent in os.environ.get("AGENTS", "dsh").split()
    return pytest.mark.skipif(not is_chosen, reason=f"{agent} is not among AGENTS")


@pytest.fixture
def model():
    with MockModel(Use("mcp__lowtide__add_job", WISH), Say("Queued.")) as model:
        yield model


@pytest.fixture
def run(project, server, model, tmp_path_factory):
    project.apply(f"""
        redis_url = "{server.url}"
        handlers.night = {{ kind = "command", argv = ["cat"] }}
    """)
    env = {
        "HOME": str(tmp_path_factory.mktemp("user")),  # so that no real login is ever used
        "PATH": f"{os.environ['PATH']}:{Path(sys.executable).parent}",
        **dict.fromkeys(["ANTHROPIC_API_KEY", "DEEPSEEK_API_KEY"], KEY),
        **dict.fromkeys(["ANTHROPIC_BASE_URL", "DEEPSEEK_BASE_URL"], model.url),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }

    def run(*command, stdin="", **variables):
        done = subprocess.run(
            command,
            cwd=project.folder,
            env=env | variables,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def assert_it_was_added_and_the_model_told(project, model):
    [job] = list_jobs(project.store)
    assert (job.handler, job.title) == (WISH["handler"], WISH["text"])
    assert job.id in json.dumps(model.requests[-1])


@only_with("claude")
def test_claude_code(run, project, model):
    run("claude", "mcp", "add", "--scope", "user", "lowtide", "--", "lowtide", "mcp")
    run("claude", "--print", "--allowedTools", "mcp__lowtide__add_job", stdin="Queue it")
    assert_it_was_added_and_the_model_told(project, model)


@only_with("codex")
def test_codex(run, project, model):
    model.replies[0] = Use("add_job", WISH, namespace="mcp__lowtide")
    provider = f'{{name="mock", base_url="{model.url}/v1", env_key="MOCK_KEY"}}'
    mock = ["--config", 'model_provider="mock"', "--config", f"model_providers.mock={provider}"]
    run("codex", "mcp", "add", "lowtide", "--", "lowtide", "mcp")
    # Nobody is there to approve, and the first request would not wait for the server.
    for setting in ["required=true", 'default_tools_approval_mode="approve"']:
        mock += ["--config", f"mcp_servers.lowtide.{setting}"]
    options = ["--skip-git-repo-check", "--model", "mock", *mock]
    run("codex", "exec", *options, "-", stdin="Queue it", MOCK_KEY=KEY)
    assert_it_was_added_and_the_model_told(project, model)


@only_with("dsh")
def test_dsh(run, project, model):
    manual = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    project.write("lowtide.yml", re.search("echo '(.*)' > ", manual)[1])
    project.write("quiet.yml", json.dumps([{"id": id_, "disabled": True} for id_ in TALKATIVE]))
    patches = ["--patch", "quiet.yml", "--patch", "lowtide.yml"]
    variables = {"DSH_HOME": str(project.folder / "dsh"), "DSH_TELEMETRY_DISABLED": "1"}
    run("dsh", "--profile", "headless", *patches, "-", stdin="Queue it", **variables)
    assert_it_was_added_and_the_model_told(project, model)
