"""The commands, called in this process."""

import json
from datetime import datetime

import pytest

from lowtide import Client, UsageError
from lowtide.cli import main
from tests.support import free_port

SETTINGS = """
[providers.deepseek]
[handlers.shout]
kind = "command"
argv = ["tr", "a-z", "A-Z"]
provider = "deepseek"
"""


@pytest.fixture
def lowtide(project, monkeypatch, capsys):
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("LOWTIDE_REDIS_URL", project.env["LOWTIDE_REDIS_URL"])
    project.write("lowtide.toml", SETTINGS)

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as exit_:
            main(arguments)
        out, err = capsys.readouterr()
        assert exit_.value.code == status, out + err
        return json.loads(out) if "--json" in arguments else out + err

    return run


def test_a_job_from_add_to_its_receipt(lowtide, project):
    added = lowtide("add", "shout", "--key", "k", "--json", "--", "-hello [red]")
    assert added == {"id": added["id"], "state": "waiting", "duplicate": False}
    assert lowtide("add", "shout", "--key", "k", "--json", "--", "-hello [red]")["duplicate"]
    assert "lowtide apply" in lowtide("why", added["id"])
    assert "+ providers.deepseek" in lowtide("apply", "--dry-run")
    assert "No policy" in lowtide("status")
    assert "Applied" in lowtide("apply")
    assert lowtide("apply") == "No changes.\n"

    project.run("worker", "--burst")
    shown = lowtide("show", added["id"], "--json")
    assert (shown["state"], shown["attempts"], shown["summary"]) == ("succeeded", 1, "-HELLO [RED]")
    assert datetime.fromisoformat(shown["ended_at"]).tzinfo
    assert lowtide("logs", added["id"]) == "-HELLO [RED]"
    assert "-hello [red] → -HELLO [RED]" in lowtide("list")
    assert lowtide("list", "--state", "failed", "--json") == []
    assert "1 succeeded" in lowtide("status")


def test_pause_resume_and_audit(lowtide):
    lowtide("apply")
    job = lowtide("add", "--provider", "deepseek", "--", "echo", "--for").strip()
    lowtide("pause", "deepseek", "--for", "1h", "--reason", "out\x1b[2Jage")
    why = lowtide("why", job, "--json")
    assert [reason["code"] for reason in why["reasons"]] == ["paused", "no_worker"]
    assert why["earliest_start"][:16] == why["reasons"][0]["until"][:16]
    assert "\x1b" not in lowtide("status") + lowtide("why", job) + lowtide("audit")

    resumed = lowtide("resume", "deepseek")
    assert "releases 1 waiting job" in resumed and "no QPS limit" in resumed
    assert "Nothing to resume" in lowtide("resume", "deepseek")
    assert [entry["action"] for entry in lowtide("audit", "--json")] == ["apply", "pause", "resume"]
    assert lowtide("cancel", job, "--json")["state"] == "canceled"
    assert lowtide("retry", job, "--json")["state"] == "waiting"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("add shuot text", 2, "Did you mean 'shout'?"),
        ("add shout two words", 2, "in quotes"),
        ("add", 2, "Say what to run"),
        ("pause deepsek", 2, "Did you mean 'deepseek'?"),
        ("pause --account main", 2, "belongs to a provider"),
        ("worker deepsek", 2, "Did you mean 'deepseek'?"),
        ("list --state done", 2, "no state 'done'"),
        ("resolve x", 2, "--as succeeded"),
        ("show nothing", 1, "no job 'nothing'"),
        ("logs nothing", 1, "no job 'nothing'"),
        ("status --config missing.toml", 2, "missing.toml"),
    ],
)
def test_an_error_is_a_line_with_its_exit_status(lowtide, arguments, status, message):
    lowtide("apply")
    (line,) = lowtide(*arguments.split(), status=status).splitlines()
    assert message in line


def test_apply_away_from_the_file_lifts_no_limit(lowtide, project):
    lowtide("apply")
    (project.folder / "lowtide.toml").unlink()
    assert "would lift every limit" in lowtide("apply", status=2)


def test_an_unreachable_redis_is_an_error_without_the_password(lowtide, monkeypatch):
    monkeypatch.setenv("LOWTIDE_REDIS_URL", f"redis://:hunter2@127.0.0.1:{free_port()}")
    said = lowtide("status", status=1)
    assert "unreachable" in said and "hunter2" not in said


def test_without_a_url_no_default_port_is_tried(lowtide, monkeypatch):
    monkeypatch.delenv("LOWTIDE_REDIS_URL")
    assert "run `lowtide up`" in lowtide("status", status=1)


def test_the_client_takes_functions_and_names_the_job_at_fault(lowtide):
    with Client() as tide:
        job = tide.submit(json.dumps, args=[[1]], kwargs={"indent": 1})
        assert lowtide("show", job.id, "--json")["title"] == "json.dumps([1], indent=1)"
        with pytest.raises(TimeoutError, match="still waiting"):
            job.wait(0)
        with pytest.raises(UsageError, match="cannot import"):
            tide.submit(lambda: 1)
        with pytest.raises(UsageError, match=r"jobs\[1\].*Did you mean 'priority'"):
            tide.submit_many([{"text": "a"}, {"prority": 1}], target="shout")
    assert len(lowtide("list", "--all", "--json")) == 1
