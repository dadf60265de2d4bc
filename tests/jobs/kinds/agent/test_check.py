"""A handler's check, after a shell script has played back an agent's DONE."""

import errno
import os
import tempfile
from itertools import count
from pathlib import Path

import pytest

from lowtide.admission.usage import NOTHING_USED
from lowtide.jobs.kinds.agent import sandbox
from lowtide.jobs.kinds.agent.dsh import Dsh
from lowtide.jobs.policy.handlers import AgentHandler
from tests.support import wait_until
from tests.support.executions import execution, logged

RECORDED = Path(__file__).parent / "recorded"

confined = pytest.mark.skipif(bool(sandbox.why_agents_are_exposed()), reason="needs bubblewrap")


@pytest.fixture
def checked(tmp_path):
    """The agent adds a line to `turns` each time, and saves its prompt and arguments."""

    def handler(check, *, first="", scenes=("done",), **settings):
        (tmp_path / "scenes").write_text("".join(f"{scene}\n" for scene in scenes))
        program = tmp_path / "agent"
        program.write_text(f"""#!/bin/sh
            cat > prompt; echo "$@" > argv; echo turn >> turns; {first}
            scene=$(head -n $(wc -l < turns) {tmp_path}/scenes | tail -n 1)
            cat {RECORDED}/dsh-$scene.jsonl
        """)
        program.chmod(0o755)
        settings.setdefault("check_unconfined", bool(sandbox.why_agents_are_exposed()))
        argv = ["sh", "-c", check] if isinstance(check, str) else check
        return AgentHandler(agent="dsh", program=str(program), check=argv, **settings)

    return handler


def read(outcome, name):
    return Path(outcome.details["workspace"], name).read_text()


def test_the_agent_gets_the_output_and_goes_on_in_its_session_until_it_passes(runner, checked):
    check = 'test "$(wc -l < turns)" -eq 2 || { echo 3 of 9 tests fail >&2; exit 1; }'
    outcome = runner.run(checked(check), execution("task"))
    assert (outcome.state, outcome.details["check"]) == ("succeeded", "passed after 2 turns")
    assert "3 of 9 tests fail" in read(outcome, "prompt")
    assert f"--session-id {outcome.details['session']}" in read(outcome, "argv")
    assert outcome.usage.total_tokens == 2 * 294


@pytest.mark.parametrize("turns", [0, 2])
def test_the_further_turns_are_bounded(runner, checked, turns):
    handler = checked("echo still red; exit 2", check_turns=turns)
    outcome = runner.run(handler, execution("task", idempotent=True))
    assert (outcome.state, outcome.needs_person) == ("failed", True)
    assert outcome.error.endswith("failed (exit status 2): still red")
    assert outcome.output == "Wrote note.txt."
    assert read(outcome, "turns").count("turn") == turns + 1


def test_only_a_done_is_checked(runner, checked):
    job = execution("task")
    assert runner.run(checked("true", scenes=["sigterm"]), job).state == "put_back"
    assert "checking" not in logged(job)


def test_a_refusal_in_a_further_turn_keeps_the_charge_for_the_first(runner, checked):
    outcome = runner.run(checked("false", scenes=["done", "429"], park=[]), execution("task"))
    assert (outcome.state, outcome.hold.kind) == ("failed", "rate_limited")
    assert outcome.usage.total_tokens == 294


def test_a_check_that_hangs_is_for_the_agent_to_mend(runner, checked, background):
    job = execution("task")
    job.idle_timeout_s = 3600
    check = 'test "$(wc -l < turns)" -eq 2 || { echo hanging; sleep 60; }'
    future = background(runner.run, checked(check), job)
    wait_until(lambda: "\nhanging" in logged(job), "the check")
    job.heard_at -= 3600
    assert future.result().state == "succeeded"
    assert "it hung" in read(future.result(), "prompt")


def test_a_cancel_stops_the_check_and_keeps_the_charge(runner, checked, background):
    job = execution("task")
    future = background(runner.run, checked("echo slow; sleep 60"), job)
    wait_until(lambda: "\nslow" in logged(job), "the check")
    job.cancellation.request()
    assert (future.result().state, future.result().usage.total_tokens) == ("canceled", 294)


def test_a_missing_check_is_found_before_anything_is_paid(runner, checked):
    handler = checked(["no-such-checker"])
    assert "no-such-checker" in runner.lacks(handler)
    assert runner.run(handler, execution("task")).usage == NOTHING_USED


def test_a_host_without_a_sandbox_needs_to_be_told(runner, checked, monkeypatch):
    monkeypatch.setattr(sandbox, "why_agents_are_exposed", lambda: "there is no bubblewrap")
    handler = checked("true", check_unconfined=False, shut_off=False)
    assert "check_unconfined = true" in runner.lacks(handler)
    assert runner.run(handler, execution("task")).usage == NOTHING_USED
    assert runner.run(checked("true", shut_off=False), execution("task")).state == "succeeded"


@pytest.fixture(params=[Path(__file__).parent, None], ids=["ordinary", "in a temporary folder"])
def users_home(request, monkeypatch):
    with tempfile.TemporaryDirectory(dir=request.param, prefix=".home-") as home:
        monkeypatch.setenv("HOME", home)
        Path(home, ".codex").mkdir()
        Path(home, ".codex/auth.json").write_text("a-stored-login")
        yield home


@confined
def test_it_gets_no_keys_and_writes_only_to_its_own_folders(
    runner, checked, repo, users_home, tmp_path, monkeypatch
):
    monkeypatch.setenv("MODEL_KEY", "a-secret-key-0123")
    (tmp_path / "project").mkdir()
    (tmp_path / "project/todo.md").write_text("a-private-list")
    check = f"""
        env > seen; cat /proc/*/environ ~/.codex/auth.json {tmp_path}/project/todo.md >> seen
        for folder in ~ {repo} {repo}/.git/hooks .. ; do touch $folder/escaped; done
        git status --short && touch "$TMPDIR/scratch" made
    """
    handler = checked(check, env=["MODEL_KEY"], repo=str(repo), first=f"touch {repo}/escaped")
    outcome = runner.run(handler, execution("task"))
    assert outcome.state == "succeeded", outcome.error
    seen = read(outcome, "seen")
    assert "LOWTIDE_JOB_ID" in seen
    for secret in ("a-secret-key", "a-stored-login", "a-private-list", "LOWTIDE_LINK"):
        assert secret not in seen
    assert not [*tmp_path.rglob("escaped")]
    assert os.listdir(users_home) == [".codex"]
    assert "made" in repo.files(outcome.details["branch"])


@pytest.mark.parametrize(
    ("turn", "state", "tokens"), [(1, "put_back", 0), (2, "failed", 294)], ids=["first", "later"]
)
def test_a_read_only_home_puts_back_only_an_agent_that_has_not_worked(
    runner, checked, monkeypatch, turn, state, tokens
):
    arguments, turns = Dsh.arguments, count(1)

    def refuse(agent, setup):
        if next(turns) == turn:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return arguments(agent, setup)

    monkeypatch.setattr(Dsh, "arguments", refuse)
    outcome = runner.run(checked("false"), execution("task"))
    assert (outcome.state, outcome.usage.total_tokens) == (state, tokens)
    assert "Read-only file system" in outcome.error
