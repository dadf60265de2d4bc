"""`init --agent`"""

import io
import re
import subprocess
import tomllib
from pathlib import Path

import pytest

from lowtide.host.settings import load_settings
from lowtide.jobs.kinds.agent import sandbox
from lowtide.jobs.query.selection import list_jobs
from lowtide.service.money_warnings import money_warnings


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_for_dsh_money_is_counted_and_nothing_runs_unasked(command, store, server, monkeypatch):
    monkeypatch.delenv("DEEPSEEK_API_KEY", raising=False)
    monkeypatch.setenv("LOWTIDE_REDIS_URL", server.url)
    assert "Export DEEPSEEK_API_KEY" in command("init", "--agent", "dsh")
    policy = load_settings().policy
    provider = policy.provider(policy.handlers["agent"].provider)
    assert provider.api and provider.budget.daily == 2 and list(money_warnings(policy)) == []
    assert "budget" in policy.handlers["agent"].park

    command("apply")
    assert "no tasks" in command("dispatch", "--once")
    with Path("todo.md").open("a") as todo:
        todo.write("- [ ] Mine\n")
    command("dispatch", "--once")
    assert [(job.title, job.handler) for job in list_jobs(store)] == [("Mine", "agent")]


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_a_login_is_used_until_the_comments_are_taken_out(command, agent):
    Path("todo.md").write_text("- [ ] Pay the rent\n")
    assert "with no budget" in command("init", "--agent", agent)
    settings = load_settings()
    name = settings.policy.handlers["agent"].provider
    assert not settings.policy.provider(name).api and not settings.dispatcher.sources["todo"].run

    settings.path.write_text(re.sub(r"(?m)^# (?=\[|\w+ = )", "", settings.path.read_text()))
    settings = load_settings()
    assert settings.policy.provider(name).api and list(money_warnings(settings.policy)) == []
    assert settings.dispatcher.receipts.digest == "0 7 * * *"


def test_the_repository_is_checked_before_anything_is_written(command, tmp_path):
    (repo := tmp_path / '商店 "{a}"').mkdir()
    init = ["init", "--agent", "dsh", "--repo", repo.name]
    git = ["git", "-C", repo, "-c", "user.name=t", "-c", "user.email=t@example.com"]
    assert "--agent" in command("init", "--repo", repo, status=2)
    assert "no git checkout" in command(*init, status=2)
    subprocess.run([*git, "init", "--quiet"], check=True)
    assert "no commit" in command(*init, status=2)
    assert list(tmp_path.iterdir()) == [repo]

    subprocess.run([*git, "commit", "--quiet", "--allow-empty", "-m", "First"], check=True)
    command(*init)
    written = tomllib.loads(Path("lowtide.toml").read_text(encoding="utf-8"))
    assert written["handlers"]["agent"]["repo"] == str(repo.resolve())


@pytest.mark.parametrize(("typed", "shut_off"), [("y\n", False), ("\n", True), (None, True)])
def test_where_no_agent_can_be_confined_it_explains_and_asks(command, monkeypatch, typed, shut_off):
    monkeypatch.setattr(sandbox, "why_agents_are_exposed", lambda: "there is no bubblewrap")
    monkeypatch.setattr("sys.stdin", keyboard := io.StringIO(typed))
    keyboard.isatty = lambda: typed is not None
    printed = command("init", "--agent", "dsh")
    assert "there is no bubblewrap" in printed and ("will wait" in printed) == shut_off
    assert load_settings().policy.handlers["agent"].shut_off == shut_off
