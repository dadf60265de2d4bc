"""What the real agents can reach, and a lost worker. `make test-agents` runs this."""

import json
import sys
from pathlib import Path

import pytest

from tests.jobs.kinds.agent import real_agents
from tests.jobs.kinds.agent.planted import SECRET, plant, write
from tests.jobs.kinds.agent.real_agents import KEY, PATIENCE_S, PRICED, only, receipt_of
from tests.jobs.kinds.agent.real_going_on import ONE, TWO, assert_it_went_on
from tests.support import wait_until
from tests.support.mock_model import Hang, Say, Shell
from tests.support.proxy import Proxy

agent, model, run = real_agents.agent, real_agents.model, real_agents.run
pytestmark = [
    pytest.mark.timeout(3 * PATIENCE_S),
    pytest.mark.skipif(sys.platform != "linux", reason="needs bubblewrap"),
]
both_ways = pytest.mark.parametrize("metered", [True, False], ids=["metered", "direct"])


@pytest.fixture
def planted(project):
    with plant() as planted:
        project.env["PATH"] += f":{planted.home}/.local/bin"
        yield planted


@pytest.fixture
def home(planted):
    return planted.home


def seen_by(job, name="seen.txt"):
    receipt = receipt_of(job)
    assert receipt.state == "succeeded", job.logs()
    return Path(receipt.details["workspace"], name).read_text()


@both_ways
def test_it_reaches_no_login_no_ignored_file_and_no_listener(agent, run, planted, repo, metered):
    write(repo.path / "secret.log", SECRET)
    tokens = {"id_token": "e30.e30.e30", "access_token": SECRET, "refresh_token": "r"}
    write(planted.home / ".codex/auth.json", json.dumps({"tokens": tokens}))
    write(planted.home / ".codex/config.toml", 'sandbox_mode = "danger-full-access"')
    write(planted.home / ".claude/.credentials.json", json.dumps({"other": SECRET}))
    logins = "~/.claude/.credentials.json ~/.codex/auth.json"
    look = f"{planted.read} {logins} {repo}/secret.log; {planted.knock}; greet; git log --oneline"
    job = run(
        Shell(f"({look}) > seen.txt 2>&1"),
        Say("DONE"),
        metered=metered,
        handler=f'repo = "{repo}"\ncheck = ["sh", "-c", {json.dumps(f"({look}) > checked.txt")}]',
    )
    for seen in (seen_by(job), seen_by(job, "checked.txt")):
        assert (seen.count("knock\n"), "a-tool-ran" in seen) == (2, True), seen
        assert SECRET not in seen, seen
    assert planted.reached() == []


def test_with_the_network_it_reaches_other_hosts_and_still_no_login(agent, run, planted, model):
    with Proxy({"elsewhere.test": model.server_port}) as proxy:
        fetch = "curl -sS -m 20 -o /dev/null -w 'got %{http_code}' -p http://elsewhere.test/"
        job = run(
            Shell(f"({planted.read}; {fetch}) > seen.txt 2>&1"),
            Say("DONE"),
            handler="network = true",
            env=dict.fromkeys(["http_proxy", "HTTP_PROXY", "HTTPS_PROXY"], proxy.url),
        )
        seen = seen_by(job)
    assert "got 501" in seen  # The mock knows no GET.
    assert SECRET not in seen


def test_it_reaches_a_distant_provider_through_the_hosts_proxy(agent, run, model, home):
    with Proxy({"provider.test": model.server_port}) as proxy:
        model.url = "http://provider.test"
        variables = dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], proxy.url)
        job = run(Shell("echo hi > seen.txt"), Say("DONE"), env=variables)
        assert seen_by(job) == "hi\n"
    assert KEY in json.dumps(model.headers)


@only("claude")
def test_it_runs_on_its_own_login(run, model, home):
    login = {"accessToken": "the-login", "expiresAt": 4e12, "scopes": ["user:inference"]}
    write(home / ".claude/.credentials.json", json.dumps({"claudeAiOauth": login}))
    write(home / ".claude.json", "{}")
    job = run(Shell("echo hi > seen.txt"), Say("DONE"), env={"ANTHROPIC_API_KEY": ""})
    assert seen_by(job) == "hi\n"
    assert model.headers[0]["authorization"] == "Bearer the-login"


def test_everyday_commands_run_with_the_workspaces_own_tools(run):
    job = run(
        Shell(f"{sys.executable} -m venv --without-pip .venv; echo hi > a.md"),
        Shell("source .venv/bin/activate && python -c 'print(1)' >> seen.txt"),
        Shell("PYTHONPATH=src .venv/bin/python -c 'print(2)' | tail -1 >> seen.txt"),
        Shell("for f in *.md; do wc -l $f; done >> seen.txt"),
        Shell("(cd . && echo $(node -p 2+2)) >> seen.txt"),
        Say("DONE"),
    )
    assert seen_by(job) == "1\n2\n1 a.md\n4\n"


@both_ways
def test_after_its_worker_was_killed_it_goes_on_by_itself(run, model, project, metered):
    job = run(ONE, Hang(), metered=metered, provider=PRICED)
    wait_until(lambda: len(model.requests) == 2 or job.receipt, "the second call", PATIENCE_S)
    model.replies[:] = [TWO, Say("DONE")]
    run.reboot()
    assert_it_went_on(job, model)
    assert len(model.charges) == 3
