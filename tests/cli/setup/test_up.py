"""`init`, `up` and `demo`, as real processes on a private server."""

import json
import os
import re
import signal
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import urljoin

import httpx
import pytest

from lowtide.base.errors import LowtideError
from lowtide.cli.setup.init import init
from lowtide.host.fleets import known_fleets
from lowtide.host.private_redis import PrivateServer
from lowtide.host.settings import load_settings
from lowtide.jobs.policy.applied import read_applied
from lowtide.jobs.query.selection import list_jobs
from lowtide.service.money_warnings import money_warnings
from tests.support import Project, wait_until

# The job runs until the test lets it end.
GATED = """\
[handlers.gated]
kind = "command"
argv = ["sh", "-c", 'while [ ! -e "$0" ]; do sleep 0.05; done; echo through', "{gate}"]

[sources.todo]
kind = "file"
path = "todo.md"
handler = "gated"
run = true
"""


@pytest.fixture
def laptop(tmp_path):
    """A project without a Redis URL, at a path too long for a socket."""
    (folder := tmp_path / ("deep" * 25)).mkdir()
    server = PrivateServer(folder / ".lowtide")
    project = Project(folder, server.url)
    del project.env["LOWTIDE_REDIS_URL"]
    project.server = server
    yield project
    project.close()
    with suppress(LowtideError), server.running():
        pass  # which stops a server that a failed test left


def start_up(project, *options):
    process = project.start("up", "--listen", "127.0.0.1:0", *options)
    wait_until(lambda: "lowtide is up" in process.output() or process.poll() is not None)
    assert process.poll() is None, process.output()
    return process


def stop(process, number=signal.SIGTERM):
    process.send_signal(number)
    assert process.wait(30) == 0, process.output()
    assert "Traceback" not in process.output()


def test_the_starter_runs_once_whatever_is_killed(laptop):
    laptop.run("init")
    assert "run `lowtide up`" in laptop.run("status", status=1).stderr
    first = start_up(laptop)
    wait_until(lambda: "- [x] Say hello" in laptop.read("todo.md"))
    wait_until(lambda: "succeeded: Say hello" in first.output())
    page = re.search(r"Status page: (\S+)", first.output())[1]
    assert "lowtide_redis_up 1" in httpx.get(urljoin(page, "/metrics"), trust_env=False).text
    assert ":8433" not in page
    assert "already running" in laptop.run("up", status=1).stderr

    first.kill()
    first.wait()
    orphan = laptop.store.redis.info()["process_id"]
    second = start_up(laptop)
    assert laptop.store.redis.info()["process_id"] == orphan

    os.kill(orphan, signal.SIGKILL)
    wait_until(lambda: "Starting it again" in second.output() and laptop.server.is_listening())
    assert laptop.run("add", "echo", "still here", "--wait").stdout == "still here\n"
    assert [job["title"] for job in laptop.json("list")] == ["still here", "Say hello"]

    assert [fleet.settings for fleet in known_fleets()] == [laptop.folder / "lowtide.toml"]
    stop(second, signal.SIGINT)
    assert not laptop.server.socket_path.exists()


def test_a_job_that_ends_during_the_drain_is_ticked_and_printed(laptop, tmp_path):
    laptop.write("lowtide.toml", GATED.format(gate=tmp_path / "gate"))
    laptop.write("todo.md", "- [ ] Slow one\n")
    up = start_up(laptop)
    wait_until(lambda: list_jobs(laptop.store, "running"))
    up.terminate()
    wait_until(lambda: "Stopping after" in up.output())
    (tmp_path / "gate").touch()
    assert up.wait(30) == 0
    assert up.output().count("succeeded") == 1 and "succeeded: Slow one" in up.output()
    assert laptop.read("todo.md").startswith("- [x] Slow one")
    assert not laptop.server.is_listening()


def test_with_json_logs_every_line_is_json(laptop):
    process = start_up(laptop, "--json-logs")
    laptop.run("add", "--wait", "--", "echo", "你好")
    stop(process)
    messages = "\n".join(json.loads(line)["message"] for line in process.output().splitlines())
    assert "Status page: " in messages and "succeeded: echo" in messages


@pytest.mark.parametrize(
    ("setting", "zone"),
    [("CST-8", "Etc/GMT-8"), ("UTC0", "Etc/GMT+0"), ("EST5EDT", "EST5EDT"), ("Asia/Tokyo",) * 2],
)
def test_the_hosts_zone_may_be_a_rule(project, setting, zone):
    project.write("lowtide.toml", GATED)
    project.write("todo.md", "- [ ] Later due:2099-01-01\n")
    assert "1 task (1 not due yet)" in project.run("dispatch", "--once", env={"TZ": setting}).stdout
    project.run("apply", env={"TZ": setting})
    assert read_applied(project.store).policy.timezone == zone


def test_on_a_shared_server_up_only_reports_the_difference(project):
    project.apply("providers.api.qps = 1")
    project.write("lowtide.toml", "providers.api.qps = 9")
    stop(up := start_up(project))
    assert "providers.api.qps = 9" in up.output()
    assert read_applied(project.store).policy.providers["api"].qps == 1


def test_init_neither_overwrites_nor_runs_what_is_there(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("todo.md").write_text("- [ ] Pay the rent\n")
    init()
    assert Path("todo.md").read_text() == "- [ ] Pay the rent\n"
    assert load_settings().dispatcher.sources["todo"].run is False

    Path("lowtide.toml").write_text("# mine\n")
    init()
    assert Path("lowtide.toml").read_text() == "# mine\n"


def test_the_starters_commented_example_is_valid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    init()
    starter = Path("lowtide.toml")
    starter.write_text(re.sub(r"(?m)^# (?=\[|\w+ = )", "", starter.read_text()))
    policy = load_settings().policy
    assert policy.handlers["agent"].provider == "deepseek"
    assert policy.providers["deepseek"].api and list(money_warnings(policy)) == []


def test_the_demo_runs_apart_from_the_users_server_and_leaves_nothing(project):
    with tempfile.TemporaryDirectory() as scratch:
        shown = project.run("demo", env={"TMPDIR": scratch}).stdout
        assert [path for path in Path(scratch).rglob("*") if not path.is_dir()] == []
    for words in ["4 waiting", "- [x] Tag the photos", "peak hours", "twice a day", "lowtide init"]:
        assert words in shown
    for words in ["max_cost is 0.50", "It is parked", "8 pages, each once, and signed them: Ada"]:
        assert words in shown
    assert (shown.count("step 5"), shown.count("step 8")) == (2, 1)
    assert project.store.redis.dbsize() == 0 and known_fleets() == []
