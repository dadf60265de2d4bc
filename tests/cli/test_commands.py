"""The commands, called in this process."""

import json
import signal
from datetime import datetime

import pytest

from lowtide import Client, JobFailed, UsageError
from lowtide.cli import main
from lowtide.jobs.model.enqueued import Enqueued
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.service.jobs import Jobs
from tests.support import free_port, wait_until

SETTINGS = """
[providers.deepseek]
[handlers.shout]
kind = "command"
argv = ["tr", "a-z", "A-Z"]
provider = "deepseek"
"""


def interrupt(*_):
    signal.default_int_handler(signal.SIGINT, None)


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
        ("add --provider deepseek echo hi", 2, "put `--` before it: `lowtide add -- echo ...`"),
        ("add ls -l", 2, "Put `--` before a command"),
        ("stauts", 2, "'stauts'"),
        ("worker --slots 0", 2, "See `lowtide worker --help`."),
        ("sources show", 2, "See `lowtide sources show --help`."),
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


def test_help_is_shown_without_a_complaint(lowtide):
    assert "Get started" in lowtide("--help")
    bare = lowtide(status=2)
    assert "Get started" in bare and "See `" not in bare


def test_a_deadline_that_cannot_be_met_is_pointed_out(lowtide):
    lowtide("apply")
    job, warning = lowtide("add", "shout", "--delay", "1h", "--deadline", "10m").splitlines()
    assert "cannot start before its deadline" in warning
    assert "so it will expire first" in lowtide("why", job)

    (job,) = lowtide("add", "shout", "--delay", "10m", "--deadline", "1h").splitlines()
    answer = lowtide("why", job)
    assert "Deadline: " in answer and "expire" not in answer


def test_resume_names_a_narrower_pause_that_remains(lowtide):
    lowtide("pause")
    lowtide("pause", "--tenant", "acme")
    assert "Paused apart from this: tenant acme." in lowtide("resume")
    assert "apart" not in lowtide("resume", "--tenant", "acme")


def test_a_deadline_passes_though_no_daemon_runs(lowtide):
    job = lowtide("add", "shout", "--deadline", "100ms", "--json")["id"]
    wait_until(lambda: lowtide("show", job, "--json")["state"] == "expired")


@pytest.mark.parametrize("reader", ["show", "logs", "wait"])
def test_the_job_of_the_last_worker_to_die_becomes_unknown(lowtide, project, reader):
    project.apply('lease = "1s"')
    (worker,) = project.start_workers()
    with Client() as tide:
        job = tide.job(lowtide("add", "--json", "--", "sleep", "60")["id"])
        project.wait_for(job.id, "running")
        worker.kill()
        if reader == "show":
            wait_until(lambda: lowtide("show", job.id, "--json")["state"] != "running")
        elif reader == "logs":
            lowtide("logs", job.id, "-f")
        else:
            with pytest.raises(JobFailed):
                job.wait(30)
        assert job.state == "unknown"


def test_ctrl_c_in_a_wait_says_that_the_job_goes_on(lowtide, monkeypatch):
    monkeypatch.setattr(Jobs, "wait", interrupt)
    said = lowtide("add", "shout", "--wait", status=130)
    (job,) = lowtide("list", "--json")
    assert job["state"] == "waiting" and f"`lowtide cancel {job['id']}`" in said


def test_a_wait_says_each_new_reason_once_and_outlasts_redis(lowtide, project, server):
    project.apply(SETTINGS)
    project.write("jobs.csv", "text\na\nb\n")
    waiting = project.start("add", "shout", "--from", "jobs.csv", "--wait", "--json")
    wait_until(lambda: "waits: no worker serves" in waiting.output())
    lowtide("pause", "--reason", "freeze")
    wait_until(lambda: "freeze" in waiting.output())
    server.kill()
    wait_until(lambda: "unreachable" in waiting.output())
    assert waiting.poll() is None and len(waiting.output().splitlines()) == 3


@pytest.mark.parametrize("encoding", ["utf-8", "gb18030"])
def test_text_in_another_encoding_than_the_locales_is_kept(lowtide, encoding):
    text = "总结这一周的笔记".encode(encoding).decode("ascii", "surrogateescape")
    job = lowtide("add", "shout", text, "--json")["id"]
    assert lowtide("show", job, "--json")["title"] == "总结这一周的笔记"


def test_a_working_directory_that_is_gone_is_no_traceback(lowtide, project, monkeypatch):
    (gone := project.folder / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert "Check this folder" in lowtide("status", status=1)


def test_ctrl_c_in_a_file_says_what_was_added(lowtide, project, monkeypatch):
    def add_two(self, requests, batch, on_stored):
        on_stored([Enqueued("a", "waiting", False, "b")] * 2, 3)
        interrupt()

    monkeypatch.setattr(Enqueuer, "enqueue", add_two)
    project.write("jobs.csv", "text\na\nb\nc\n")
    assert "2 of 3 rows" in lowtide("add", "shout", "--from", "jobs.csv", status=130)


def test_ctrl_c_while_a_command_loads_is_no_traceback(lowtide, monkeypatch):
    monkeypatch.setattr("lowtide.cli.app.import_module", interrupt)
    assert lowtide("status", status=130) == ""


@pytest.mark.parametrize(("options", "mark"), [([], "Workers"), (["--json"], '"workers": [')])
def test_a_watch_into_a_file_goes_on_through_an_outage(project, server, options, mark):
    watch = project.start("status", "--watch", *options)
    wait_until(lambda: watch.output().count(mark) >= 2)
    server.kill()
    wait_until(lambda: watch.output().count("unreachable") >= 2)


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
        with pytest.raises(UsageError, match=r"^after: There is no job"):
            tide.submit_many([{"text": "a"}], target="shout", after=["absent"])
    assert len(lowtide("list", "--all", "--json")) == 1


def test_a_cancel_says_that_it_takes_the_waiting_along(lowtide):
    first = lowtide("add", "shout", "one", "--json")["id"]
    second = lowtide("add", "shout", "two", "--after", first, "--json")["id"]
    assert "waits for it is canceled too" in lowtide("cancel", first)
    assert lowtide("show", second, "--json")["state"] == "canceled"


def test_the_status_does_not_call_a_stray_key_a_pause(lowtide, server):
    lowtide("apply")
    server.client.set("lowtide:pause:deepseek", "x")
    said = lowtide("status")
    assert ("pauses nothing" in said, "Paused" in said) == (True, False)
