import errno
import json
import os
import sys
import time
import tracemalloc
from decimal import Decimal
from pathlib import Path

import pytest

from lowtide.admission.usage import NOTHING_USED, Usage
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.policy.handlers import CommandHandler
from tests.support.executions import execution, logged


def shell(script, **settings):
    return CommandHandler(argv=["sh", "-c", script], **settings)


def reporting(text, then="true"):
    return CommandHandler(argv=["sh", "-c", f'printf %s "$0" > "$LOWTIDE_REPORT"; {then}', text])


@pytest.mark.parametrize(
    ("args", "kwargs", "stdin"),
    [
        (["$(reboot) 你好\n"], {}, "$(reboot) 你好\n"),
        (["x" * 900_000], {}, "x" * 900_000),
        ([1, "二"], {}, '[1, "二"]'),
        ([], {"a": 1}, '{"a": 1}'),
        (["t"], {"a": 1}, '{"args": ["t"], "kwargs": {"a": 1}}'),
        ([], {}, ""),
    ],
    ids=["text", "long text", "args", "kwargs", "both", "nothing"],
)
def test_the_job_is_stdin_and_stdout_is_the_result(runner, args, kwargs, stdin):
    outcome = runner.run(CommandHandler(argv=["cat"]), execution(*args, **kwargs))
    assert (outcome.state, json.loads(outcome.result_json)) == ("succeeded", stdin)


def test_a_command_need_not_read_its_input(runner):
    assert runner.run(shell("true"), execution("x" * 900_000)).state == "succeeded"


def test_a_failure_gives_the_status_and_the_last_complaint(runner):
    job = execution()
    outcome = runner.run(shell("echo half; echo hm >&2; echo no paper >&2; exit 3"), job)
    assert (outcome.state, outcome.output) == ("failed", "half")
    assert outcome.error == "exit status 3: no paper"
    assert sorted(logged(job).splitlines()) == ["half", "hm", "no paper"]


def test_a_program_is_relative_to_the_workers_directory(runner, tmp_path):
    handler, script = CommandHandler(argv=["./hello.sh"]), tmp_path / "hello.sh"
    assert "does not exist" in runner.lacks(handler)
    assert runner.run(handler, execution()).usage == NOTHING_USED
    script.write_text("#!/bin/sh\r\necho hello\r\n")
    assert "chmod +x" in runner.lacks(handler)
    script.chmod(0o755)
    assert "Unix line endings" in runner.run(handler, execution()).error
    script.write_text("#!/bin/sh\necho hello\n")
    assert runner.lacks(handler) is None
    assert runner.run(handler, execution()).output == "hello"


def test_only_listed_variables_are_passed_on(runner, monkeypatch):
    monkeypatch.setenv("LOWTIDE_REDIS_URL", "redis://private")
    monkeypatch.setenv("OTHER_KEY", "not-for-this-job")
    handler, job = CommandHandler(argv=["env"], env=["REGION"]), execution()
    assert runner.lacks(handler) == "the worker's environment lacks REGION"
    monkeypatch.setenv("REGION", "eu")
    lines = json.loads(runner.run(handler, job).result_json).splitlines()
    seen = dict(line.split("=", 1) for line in lines)
    assert not seen.keys() & {"LOWTIDE_REDIS_URL", "OTHER_KEY"}
    assert (seen["REGION"], seen["LOWTIDE_JOB_ID"], seen["LOWTIDE_ATTEMPT"]) == (
        "eu",
        job.id,
        "1",
    )


def test_a_printed_secret_is_masked_everywhere(runner, monkeypatch):
    monkeypatch.setenv("API_KEY", "sk-1234567890")
    job = execution()
    outcome = runner.run(shell("echo $API_KEY; echo $API_KEY >&2; exit 1", env=["API_KEY"]), job)
    assert (outcome.output, outcome.error) == ("***", "exit status 1: ***")
    assert logged(job) == "***\n***\n"


def test_a_flood_of_bytes_leaves_memory_flat(runner):
    flood = "import os\nfor _ in range(100): os.write(1, b'\\xff\\0' * 2**19)"
    tracemalloc.start()
    try:
        outcome = runner.run(CommandHandler(argv=[sys.executable, "-c", flood]), execution())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 30 * 2**20
    (kept,) = Path("home/workspaces").glob("*.result")
    assert (outcome.state, kept.stat().st_size) == ("succeeded", 100 * 2**20)
    kept.unlink()


def test_a_plain_setting_stays_in_the_result_and_its_summary(runner, monkeypatch):
    monkeypatch.setenv("APP_ENV", "production")
    monkeypatch.setenv("APP_KEY", "hunter22")
    handler = shell("echo Steel $APP_ENV fell $APP_KEY", env=["APP_ENV", "APP_KEY"])
    outcome = runner.run(handler, execution())
    assert json.loads(outcome.result_json).strip() == outcome.output == "Steel production fell ***"


@pytest.mark.parametrize(
    "text",
    [
        '{"cost": 0.3, "tokens": 7}',
        '\ufeff{\r\n  "cost": "0.30",\r\n  "tokens": 7.0\r\n}\r\n',
        '{"cost": 0.1, "tokens": 7}\n{"cost": 0.2, "retry_after": null}\n',
    ],
)
def test_a_command_reports_its_use(runner, text):
    outcome = runner.run(reporting(text), execution())
    assert (outcome.state, outcome.usage) == ("succeeded", Usage(Decimal("0.3"), tokens=7))


def test_a_python_command_can_call_report(runner):
    code = "from lowtide.jobs.in_job.reporting import report; report(cost=1); report(cost=2)"
    outcome = runner.run(CommandHandler(argv=[sys.executable, "-c", code]), execution())
    assert outcome.usage.cost == 3


@pytest.mark.parametrize(
    ("text", "complaint", "usage"),
    [
        ("{cost", "Expecting", Usage()),
        ("[1]", "write a JSON object", Usage()),
        ('{"cost": NaN, "tokens": 5}', "not an amount", Usage(tokens=5)),
        ('{"costs": 1}', "Did you mean 'cost'?", Usage()),
    ],
)
def test_a_malformed_report_loses_nothing_else(runner, text, complaint, usage):
    job = execution()
    outcome = runner.run(reporting(text, "echo done"), job)
    assert (outcome.state, outcome.output, outcome.usage) == ("succeeded", "done", usage)
    assert complaint in logged(job)


@pytest.mark.parametrize("then", ["exit 0", "exit 1"])
@pytest.mark.parametrize(
    ("text", "hold"),
    [
        ('{"retry_after": 30}', Hold("rate_limited", 30)),
        ('{"retry_after": "2m", "hold": "out_of_credit"}', Hold("out_of_credit", 120)),
        ('{"hold": "bad_credentials"}', Hold("bad_credentials")),
    ],
)
def test_a_command_that_was_turned_away_is_put_back(runner, text, hold, then):
    outcome = runner.run(reporting(text, then), execution())
    assert (outcome.state, outcome.hold, outcome.usage) == ("put_back", hold, NOTHING_USED)


def test_a_fresh_workspace_is_kept_for_a_week_unless_empty(runner, tmp_path):
    empty = runner.run(shell("pwd"), execution())
    assert not Path(empty.output).exists()
    assert empty.details == {}

    used = runner.run(shell("ls; mkdir cache; touch cache/a; chmod 500 cache"), execution())
    workspace = Path(used.details["workspace"])
    runner.tidy()
    assert (used.output, (workspace / "cache/a").exists()) == ("", True)
    os.utime(workspace, (time.time() - 8 * 86_400,) * 2)
    runner.tidy()
    assert not workspace.exists()


def test_a_fixed_workspace_serves_one_job_at_a_time(runner, tmp_path, background):
    notes = tmp_path / "notes"
    script = "mkdir busy && sleep 0.1 && rmdir busy"
    assert "not a folder" in runner.lacks(shell(script, workspace=str(notes)))
    notes.mkdir()
    (tmp_path / "alias").symlink_to(notes)
    paths = [str(notes), str(tmp_path / "alias")] * 2
    runs = [background(runner.run, shell(script, workspace=path), execution()) for path in paths]
    assert [run.result().state for run in runs] == ["succeeded"] * 4
    assert [run.result().details["workspace"] for run in runs] == paths


def test_a_workspace_that_holds_a_source_file_is_refused(runner, tmp_path):
    (tmp_path / "project").mkdir()
    outcome = runner.run(shell("touch ran", workspace=str(tmp_path / "project")), execution())
    assert (outcome.state, outcome.usage) == ("failed", NOTHING_USED)
    assert "could hand itself work" in outcome.error
    assert not (tmp_path / "project/ran").exists()


def test_a_full_disk_puts_the_job_back(runner, monkeypatch):
    def full(path, mode):
        raise OSError(errno.ENOSPC, "No space left on device", path)

    monkeypatch.setattr(os, "mkdir", full)
    outcome = runner.run(shell("true"), execution())
    assert (outcome.state, outcome.usage) == ("put_back", NOTHING_USED)
    assert "the disk is full" in outcome.error
