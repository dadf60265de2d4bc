"""Whole runs, in which a shell script plays back what the real agents printed."""

import json
import shutil
import socket
import sys
import threading
import time
from decimal import Decimal
from pathlib import Path

import pytest

from lowtide.admission.usage import NOTHING_USED
from lowtide.jobs.kinds.agent.sandbox import why_agents_are_exposed
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.policy.handlers import AgentHandler
from tests.support.executions import Runner, execution, logged

RECORDED = Path(__file__).parent / "recorded"
AGENTS = ["dsh", "claude", "codex"]


@pytest.fixture
def actor(tmp_path):
    def handler(agent, scene, *, first="", then="", status=0, answer=None, **settings):
        events = scene if "{" in scene else (RECORDED / f"{agent}-{scene}.jsonl").read_text()
        if answer is not None:
            events = events.replace(json.dumps("Wrote note.txt.\n\nDONE"), json.dumps(answer))
        (tmp_path / "events").write_text(events)
        program = tmp_path / "agent"
        program.write_text(f"#!/bin/sh\n{first}\ncat {tmp_path}/events\n{then}\nexit {status}\n")
        program.chmod(0o755)
        return AgentHandler(agent=agent, program=str(program), **settings)

    return handler


@pytest.mark.parametrize("agent", AGENTS)
def test_a_finished_run_gives_its_answer_and_its_use(runner, actor, agent):
    job = execution("--help me")
    outcome = runner.run(actor(agent, "done", first='cat > prompt; echo "$@" > argv'), job)
    assert (outcome.state, outcome.output) == ("succeeded", "Wrote note.txt.")
    usage = outcome.usage
    assert (usage.input_tokens, usage.cached_tokens, usage.output_tokens) == (200, 80, 14)
    assert usage.cost == (Decimal("0.001096") if agent == "claude" else None)
    assert logged(job).endswith("Wrote note.txt.\n\nDONE\n")

    workspace = Path(outcome.details["workspace"])
    assert (workspace / "prompt").read_text().startswith("--help me\n")
    assert "help me" not in (workspace / "argv").read_text()
    # Only the empty note of its session's id lies beside it, by which `delete` finds that session.
    beside = set(workspace.parent.iterdir()) - {workspace}
    assert [path for path in beside if path.suffix != ".session" or path.stat().st_size] == []


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize(
    ("answer", "error"),
    [("No luck.\nBLOCKED: I need a login", "blocked: I need a login"), ("No luck.", "no verdict")],
)
def test_exit_0_without_done_needs_a_person(runner, actor, agent, answer, error):
    outcome = runner.run(actor(agent, "done", answer=answer), execution("task", idempotent=True))
    assert (outcome.state, outcome.needs_person, outcome.output) == ("failed", True, "No luck.")
    assert error in outcome.error
    assert outcome.usage.total_tokens == 294


def test_dsh_ended_by_someone_elses_sigterm_before_any_work_keeps_the_job(runner, actor):
    outcome = runner.run(actor("dsh", "sigterm"), execution("task"))
    assert (outcome.state, outcome.usage) == ("put_back", NOTHING_USED)
    assert "SIGTERM" in outcome.error


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize(
    ("scene", "kind"),
    [("429", "rate_limited"), ("401", "bad_credentials"), ("no-credit", "out_of_credit")],
)
def test_a_refusal_keeps_the_job(runner, actor, agent, scene, kind):
    outcome = runner.run(actor(agent, scene, status=1), execution("task"))
    assert (outcome.state, outcome.usage) == ("put_back", NOTHING_USED)
    assert outcome.hold == Hold(kind, 60 if (agent, scene) == ("dsh", "429") else None)


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize(("idempotent", "state"), [(False, "failed"), (True, "put_back")])
def test_without_parking_work_is_repeated_only_if_idempotent(
    runner, actor, agent, idempotent, state
):
    first = "touch note.txt" if agent == "codex" else ""  # its events do not show the work
    handler = actor(agent, "429-after-work", status=1, first=first)
    assert runner.run(handler, execution("task")).is_parked
    handler = handler.model_copy(update={"park": ()})
    outcome = runner.run(handler, execution("task", idempotent=idempotent))
    assert (outcome.state, outcome.needs_person) == (state, not idempotent)
    assert outcome.hold.kind == "rate_limited"
    assert outcome.usage.total_tokens == (None if agent == "codex" else 147)


def test_claudes_usage_limit_holds_until_it_resets(runner, actor):
    limit = {"status": "rejected", "resetsAt": int(time.time()) + 7200}
    events = json.dumps({"type": "rate_limit_event", "rate_limit_info": limit})
    events += "\n" + (RECORDED / "claude-429.jsonl").read_text()
    outcome = runner.run(actor("claude", events, status=1), execution("task"))
    assert (outcome.state, outcome.hold.seconds) == ("put_back", pytest.approx(7200, abs=120))


@pytest.mark.parametrize("agent", AGENTS)
def test_an_answer_about_limits_holds_nothing(runner, actor, agent):
    answer = "Fixed the 429 usage limit bug.\nFOLLOW-UP: Test the 401 path\nDONE"
    outcome = runner.run(actor(agent, "done", answer=answer), execution("task"))
    assert (outcome.state, outcome.hold) == ("succeeded", None)
    assert outcome.details["follow_ups"] == ["Test the 401 path"]


def test_dsh_gets_its_key_and_keeps_quiet(runner, actor, monkeypatch):
    monkeypatch.delenv("DEEPSEEK_API_KEY", raising=False)
    assert "DEEPSEEK_API_KEY" in runner.lacks(AgentHandler(agent="dsh"))
    monkeypatch.setenv("DEEPSEEK_API_KEY", "sk-0123456789")
    first = 'echo "$DEEPSEEK_API_KEY $DSH_TELEMETRY_DISABLED"; cat "$4" >&2'
    job = execution("task")
    outcome = runner.run(actor("dsh", "done", first=first, answer="sk-0123456789\nDONE"), job)
    assert outcome.result_json == '"***"'
    assert "*** 1\n" in logged(job)
    assert '{"id": "session-log-deepseek", "disabled": true}' in logged(job)


def test_claude_is_not_left_to_retry_before_any_work(runner, actor):
    outcome = runner.run(actor("claude", "retrying", then="sleep 600"), execution("task"))
    assert (outcome.state, outcome.usage) == ("put_back", NOTHING_USED)
    assert outcome.hold == Hold("rate_limited")


def test_claude_may_retry_briefly(runner, actor):
    retries = (RECORDED / "claude-retrying.jsonl").read_text().splitlines(keepends=True)[:-1]
    first = f"echo '{''.join(retries)}'; sleep 0.2"
    outcome = runner.run(actor("claude", "done", first=first), execution("task"))
    assert (outcome.state, outcome.hold) == ("succeeded", None)


def test_an_error_after_claudes_verdict_does_not_undo_it(runner, actor):
    handler = actor("claude", "done", then=f"cat {RECORDED}/claude-429.jsonl", status=1)
    assert runner.run(handler, execution("task")).state == "succeeded"


def test_claude_does_not_get_a_task_as_a_command(runner, actor):
    outcome = runner.run(actor("claude", "done", first="cat > prompt"), execution("/etc is odd"))
    prompt = Path(outcome.details["workspace"], "prompt").read_text()
    assert prompt.startswith("Your task:\n/etc is odd\n")


def test_an_empty_task_is_not_paid_for(runner, actor):
    outcome = runner.run(actor("dsh", "done"), execution(" \n"))
    assert (outcome.state, outcome.usage) == ("failed", NOTHING_USED)


@pytest.mark.skipif(sys.platform != "linux", reason="needs bubblewrap")
def test_an_agent_sees_neither_lowtides_files_nor_its_processes(actor, tmp_path, monkeypatch):
    assert shutil.which("bwrap"), "install bubblewrap"
    if reason := why_agents_are_exposed():
        pytest.skip(reason)
    home, project = tmp_path / "project/.lowtide", tmp_path / "project"
    home.mkdir(parents=True)
    (project / "todo.md").write_text("private")
    monkeypatch.chdir(home)
    look = f"""
        ls {home} > listing
        cat {project}/todo.md > todo
        echo more >> {project}/todo.md
        cat /proc/[0-9]*/cmdline > processes
    """
    runner = Runner(home=home, private_paths=[project / "todo.md"])
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("redis.sock")
        outcome = runner.run(actor("dsh", "done", first=look), execution("task"))
    runner.close()
    seen = {path.name: path.read_text() for path in Path(outcome.details["workspace"]).iterdir()}
    assert (outcome.state, seen["listing"], seen["todo"]) == (
        "succeeded",
        "running\nworkspaces\n",
        "",
    )
    assert "headless" in seen["processes"]
    assert "supervisor.py" not in seen["processes"]
    assert (project / "todo.md").read_text() == "private"


def test_a_host_without_room_for_the_session_thread_puts_the_job_back(runner, actor, monkeypatch):
    start = threading.Thread.start

    def start_unless_refused(thread):
        if thread.name == "lowtide-session":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_unless_refused)
    outcome = runner.run(actor("claude", "done"), execution("task"))
    assert (outcome.state, outcome.is_host_fault) == ("put_back", True)
