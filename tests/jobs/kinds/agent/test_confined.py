"""What an agent and its check can reach, with a shell script for the agent."""

import json
import os
import socket
import sys
from pathlib import Path

import pytest

from lowtide.admission.usage import NOTHING_USED
from lowtide.cli.demo import agent as demo_agent
from lowtide.jobs.kinds.agent import sandbox
from lowtide.jobs.kinds.agent.reach import REACH
from lowtide.jobs.policy.handlers import AgentHandler
from tests.jobs.kinds.agent import test_agents
from tests.jobs.kinds.agent.planted import SECRET, plant, write
from tests.jobs.kinds.agent.test_check import confined, read
from tests.support.executions import execution, logged
from tests.support.proxy import Proxy

actor = test_agents.actor


@pytest.fixture
def planted(monkeypatch):
    with plant() as planted:
        monkeypatch.setenv("HOME", str(planted.home))
        monkeypatch.setenv("PATH", f"{planted.home}/.local/bin:{os.environ['PATH']}")
        yield planted


@confined
@pytest.mark.parametrize(("network", "reached"), [(False, []), (True, ["AF_INET"])])
def test_both_get_their_tools_and_no_login(planted, runner, actor, repo, network, reached):
    write(repo.path / "ignored.log", SECRET)
    repo.git("remote", "add", "origin", f"https://{SECRET}@git.test/shop")
    write(planted.home / ".codex/auth.json", SECRET)
    write(planted.home / "data/prices", "was-shown")
    look = f"""{{
        {planted.read} ~/.codex/auth.json {repo}/ignored.log {repo}/.git/config ~/data/prices
        {planted.knock}; greet; git log --format=%s; touch ~/data/made ~/made
    }}"""
    handler = actor(
        "dsh",
        "done",
        first=f"{look} > seen",
        check=["sh", "-c", f"{look} > checked; true"],
        repo=str(repo),
        visible=["~/data"],
        network=network,
    )
    outcome = runner.run(handler, execution("task"))
    for name in ("seen", "checked"):
        assert read(outcome, name) == "was-shownknock\nknock\na-tool-ranBy the user\n"
    assert planted.reached() == reached
    assert not [*planted.home.rglob("made")]


@confined
def test_a_socket_in_a_folder_that_is_shown_is_out_of_reach(runner, actor, tmp_path_factory):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path := str((folder := tmp_path_factory.mktemp("s")) / "s"))
        server.listen()
        code = f"from socket import *; print(socket(AF_UNIX).connect_ex({path!r}) > 0)"
        first = f'{sys.executable} -I -S -c "{code}" > seen'
        handler = actor("dsh", "done", first=first, visible=[str(folder)])
        assert read(runner.run(handler, execution("task")), "seen") == "True\n"


@confined
def test_it_reaches_its_provider_through_the_hosts_proxy_and_no_other(runner, actor, monkeypatch):
    code = """
import os, urllib.request as r
for url in (os.environ['DEEPSEEK_BASE_URL'], 'http://other.test', 'https://other.test'):
    try: print(r.urlopen(url + '/v1', b'{\\"max_tokens\\": 1}').status)
    except OSError as error: print('403' in str(error))
"""
    with demo_agent.serve_model() as url:
        port = int(url.rpartition(":")[2])
        with Proxy({"provider.test": port, "other.test": port}) as proxy:
            monkeypatch.setenv("DEEPSEEK_BASE_URL", "http://provider.test")
            for name in ("http_proxy", "https_proxy"):
                monkeypatch.setenv(name, proxy.url.replace("//", "//me:p%40ss@"))
            first = f'{sys.executable} -I -S -c "{code}" > seen; env > env'
            outcome = runner.run(actor("dsh", "done", first=first), job := execution("task"))
    assert read(outcome, "seen") == "200\nTrue\nTrue\n"
    assert proxy.asked == [("provider.test:80", "Basic bWU6cEBzcw==")]
    assert "me:p" not in read(outcome, "env")
    assert logged(job).count("other.test is out of the agent's reach; `network = true`") == 1


@pytest.mark.parametrize(
    ("agent", "settings"),
    [
        ("claude", json.dumps({"env": {"ANTHROPIC_BASE_URL": "https://own.test"}})),
        ("codex", '[model_providers.own]\nbase_url = "https://own.test"'),
    ],
)
def test_its_provider_is_also_where_its_own_settings_say(tmp_path, agent, settings):
    reach = REACH[agent]
    write(tmp_path / reach.settings, settings)
    environment = {reach.folder_variable: str(tmp_path), "SHOP_BASE_URL": "https://shop.test"}
    urls = reach.provider_urls(environment, ["--config", 'a={base_url="http://arg.test/v1"}'])
    assert [url for url in urls if ".test" in url] == ["http://arg.test/v1", "https://own.test"]


@confined
def test_one_that_is_not_shut_off_reaches_all_but_lowtide(planted, runner, actor, tmp_path):
    write(tmp_path / "project/todo.md", "a-private-list")
    first = f"{{ cat ~/.npmrc {tmp_path}/project/todo.md; {planted.knock}; }} > seen"
    outcome = runner.run(actor("dsh", "done", first=first, shut_off=False), execution("task"))
    assert read(outcome, "seen") == f"{SECRET}knock\nknock\n"
    assert planted.reached() == ["AF_INET", "AF_UNIX"]


def test_where_nothing_confines_it_it_waits_until_its_handler_agrees(runner, actor, monkeypatch):
    monkeypatch.setattr(sandbox, "why_agents_are_exposed", lambda: "there is no bubblewrap")
    handler = actor("dsh", "done", first=f"touch {Path.cwd()}/ran")
    assert "there is no bubblewrap" in (lack := runner.lacks(handler))
    assert "`shut_off = false`" in lack
    assert runner.run(handler, execution("task")).usage == NOTHING_USED
    assert not Path("ran").exists()
    assert runner.run(actor("dsh", "done", shut_off=False), execution("task")).state == "succeeded"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux needs socat")
def test_claude_waits_for_what_its_own_sandbox_needs(runner, tmp_path, monkeypatch):
    write(tmp_path / "bin/claude", "#!/bin/sh").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert "'socat' is not on" in runner.lacks(AgentHandler(agent="claude", shut_off=False))
