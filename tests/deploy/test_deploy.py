"""deploy/: Redis runs with what is shipped. Compose's and systemd's files are only validated."""

import os
import shutil
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import pytest
import redis
import yaml

from lowtide import Client, RedisUnavailable
from lowtide.admission.pause import pause
from lowtide.admission.scope import Scope
from lowtide.doctor.redis_server import check_server
from lowtide.jobs.query.status import read_status
from lowtide.store import Store
from lowtide.web.metrics import Exporter
from tests.support import ROOT, Project, RedisServer, free_port, wait_until
from tests.support.fleet import Fleet
from tests.support.programs import DEPLOY, find, run
from tests.support.scenes import busy_morning

PASSWORDS = {user: f"s3cret-{user}" for user in ("admin", "worker", "metrics", "pause")}
SETTINGS = (DEPLOY / "project/lowtide.toml").read_text()


class GuardedServer(RedisServer):
    def __init__(self, folder):
        variables = {f"REDIS_{user.upper()}_PASSWORD": word for user, word in PASSWORDS.items()}
        users = run(DEPLOY / "redis/users.sh", env=os.environ | variables).stdout
        assert "s3cret" not in users
        (file := Path(folder, "users.acl")).write_text(users)
        super().__init__(folder, "--include", DEPLOY / "redis/redis.conf", "--aclfile", file)

    def url_of(self, user):
        return f"unix://{user}:{PASSWORDS[user]}@{self.socket}"

    def client_of(self, user):
        return Store.connect(self.url_of(user)).redis

    def _answers(self):
        assert self.process.poll() is None, "redis-server exited"
        with suppress(redis.RedisError):
            return self.client_of("admin").ping()


@pytest.fixture
def guarded():
    with tempfile.TemporaryDirectory(prefix="lowtide-") as folder:
        server = GuardedServer(folder)
        yield server
        server.kill()


def test_the_worker_user_does_a_job_that_outlives_a_crash_of_redis(guarded, tmp_path):
    url = guarded.url_of("worker")
    with closing(Project(tmp_path, url)) as project, Client(url) as tide:
        project.apply(SETTINGS)
        assert {finding.level for finding in check_server(project.store)} == {"ok"}
        project.start_workers()
        done, waiting = tide.submit("echo", "hello"), tide.submit("echo", delay="1h")
        assert done.wait(30) == "hello"
        tide.pause()
        tide.resume()
        refused = {entry["object"] for entry in guarded.client_of("admin").acl_log()}
        assert refused == {"config|get", "acl|getuser"}  # the doctor does without
        with pytest.raises(redis.exceptions.NoPermissionError):
            project.store.redis.flushall()

        guarded.kill()
        guarded.start()
        assert (done.state, waiting.state) == ("succeeded", "waiting")
    with pytest.raises(redis.AuthenticationError):
        guarded.client.ping()


def test_the_doctor_finds_a_default_user_without_rights(guarded):
    admin = Store.connect(guarded.url_of("admin"))
    assert {finding.level for finding in check_server(admin)} == {"ok"}
    admin.redis.execute_command("ACL", "SETUSER", "default", "reset")
    assert [f.check for f in check_server(admin) if f.level == "problem"] == ["persistence"]


def test_the_metrics_user_scrapes_everything_and_writes_nothing(guarded, clock, tmp_path):
    worker, reader = (Store.connect(guarded.url_of(user), clock) for user in ("worker", "metrics"))
    busy_morning(Fleet(worker, clock), tmp_path)
    scraped = Exporter(reader).scrape()
    assert b"lowtide_redis_up 1.0" in scraped and scraped == Exporter(worker).scrape()
    assert reader.redis.ping() and reader.redis.time()
    with pytest.raises(RedisUnavailable):
        pause(reader, Scope.of())
    assert [str(found.scope) for found in read_status(worker).pauses] == ["provider:ocr"]


def test_the_pause_user_pauses_and_nothing_else(guarded, clock):
    fleet = Fleet(Store.connect(guarded.url_of("worker"), clock), clock)
    fleet.apply()
    job, on_call = fleet.add(), guarded.client_of("pause")
    for key in ("lowtide:pause", "lowtide:pause:provider:p"):
        on_call.set(key, "outage", ex=600)
        assert fleet.claim() == []
        on_call.delete(key)
    for command in (
        "DEL lowtide:policy",
        "DEL lowtide:pauses",
        f"HGETALL rq:job:{job}",
        "RPUSH rq:queue:p x",
        "EVAL return 0",
    ):
        with pytest.raises(redis.exceptions.NoPermissionError):
            on_call.execute_command(*command.split())
    assert len(fleet.claim()) == 1


def test_a_wrong_password_is_reported_and_never_printed(guarded, tmp_path):
    url = guarded.url_of("worker").replace("s3cret", "s3cret-wrong")
    with closing(Project(tmp_path, url)) as project:
        worker = project.start("worker")
        said = [project.run(command, status=1) for command in ("status", "doctor")]
        wait_until(lambda: "refused us" in worker.output(), "the worker to complain")
    for text in (*(done.stdout + done.stderr for done in said), worker.output()):
        assert "Check the user and password" in text and "s3cret" not in text


@pytest.mark.services
def test_tls_with_a_password(start_redis, tmp_path):
    key, certificate, port = tmp_path / "server.key", tmp_path / "server.crt", free_port()
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    run(find("openssl"), *request.split(), "-keyout", key, "-out", certificate)
    server = start_redis(
        *f"--bind 127.0.0.1 --tls-port {port} --tls-auth-clients no".split(),
        *("--tls-cert-file", certificate, "--tls-key-file", key),
    )
    server.client.config_set("requirepass", "s3cret/@word")
    unchecked = f"rediss://:s3cret%2F%40word@127.0.0.1:{port}"
    with closing(Project(tmp_path, f"{unchecked}?ssl_ca_certs={certificate}")) as project:
        project.apply(SETTINGS)
        (worker,) = project.start_workers()
        added = project.run("add", "echo", "over TLS", "--wait")
        assert "over TLS" in added.stdout
        untrusted = project.run("status", status=1, env={"LOWTIDE_REDIS_URL": unchecked})
        assert "certificate" in untrusted.stderr
        doctor = project.run("doctor", status=1)
    assert "s3cret" not in added.stderr + untrusted.stderr + doctor.stdout + worker.output()


@pytest.mark.services
def test_compose_accepts_the_file_and_publishes_only_on_loopback(tmp_path):
    for name in ("deploy", "grafana"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.env"))
    folder = tmp_path / "deploy"
    run(folder / "make-env")
    compose = [shutil.which("docker-compose")] if shutil.which("docker-compose") else []
    resolved = run(
        *compose or [find("docker"), "compose"], "-f", "compose.yml", "config", cwd=folder
    )
    services = yaml.safe_load(resolved.stdout)["services"]
    secrets = dict(line.split("=") for line in (folder / ".env").read_text().split())
    assert (
        secrets["REDIS_WORKER_PASSWORD"] in services["worker"]["environment"]["LOWTIDE_REDIS_URL"]
    )
    assert secrets["REDIS_ADMIN_PASSWORD"] not in str(services["worker"])

    for service in yaml.safe_load((folder / "compose.yml").read_text())["services"].values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
        mounted = [volume.split(":")[0] for volume in service["volumes"] if volume[0] == "."]
        assert all((folder / path).is_dir() for path in mounted)


@pytest.mark.services
def test_systemd_accepts_the_units(tmp_path):
    for unit in (DEPLOY / "systemd").iterdir():
        text = unit.read_text().replace("/opt/lowtide/bin", os.path.dirname(sys.executable))
        (tmp_path / unit.name).write_text(text)
    # A misspelt setting is only warned of, so the output must be empty too.
    done = run(find("systemd-analyze"), "verify", *tmp_path.iterdir())
    assert "lowtide" not in done.stdout + done.stderr
