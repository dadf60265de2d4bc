from datetime import timedelta

import pytest
import rq

from lowtide.doctor import examine, host
from lowtide.doctor.redis_server import check_server
from lowtide.host.settings import load_settings
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.store import Store
from tests.support.fake_ticktick import INBOX, TOKEN, FakeTickTick
from tests.support.scenes import report_worker

SETTINGS = """
[providers.deepseek]
qps = 2
[handlers.echo]
kind = "command"
argv = ["cat"]
"""


@pytest.fixture
def server(start_redis):
    return start_redis("--appendonly", "yes", "--appendfsync", "always")


@pytest.fixture
def ailments(project, monkeypatch):
    """What the doctor finds wrong with a project that starts out healthy."""
    monkeypatch.setenv("LOWTIDE_REDIS_URL", project.env["LOWTIDE_REDIS_URL"])
    monkeypatch.chdir(project.folder)
    project.apply(f'lease = "1h"{SETTINGS}')
    report_worker(project.store)

    def ailments():
        findings = [f for f in examine(load_settings()) if f.level != "ok"]
        return [f"{f.level} {f.check}: {f.detail} {f.fix}" for f in findings]

    return ailments


def test_the_command_fails_only_for_a_problem(project, ailments, server):
    assert ailments() == []
    assert project.run("doctor").stdout.endswith("0 problems, 0 warnings.\n")
    server.kill()
    found = {finding["check"]: finding["level"] for finding in project.json("doctor", status=1)}
    assert found == {"redis": "problem", "handler echo": "ok"}


def test_a_server_of_its_own_is_not_missed_before_the_first_up(tmp_path, monkeypatch):
    monkeypatch.delenv("LOWTIDE_REDIS_URL", raising=False)
    monkeypatch.setenv("LOWTIDE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lowtide.toml").write_text(SETTINGS)
    assert next(examine(load_settings())).level == "ok"
    (tmp_path / "home/redis").mkdir(parents=True)
    assert next(examine(load_settings())).level == "problem"


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("maxmemory 1gb maxmemory-policy allkeys-lru", "problem eviction"),
        ("maxmemory-policy volatile-ttl", "warning eviction"),
        ("appendonly no", "problem persistence"),
        ("appendfsync everysec", "warning persistence"),
    ],
)
def test_a_server_that_may_lose_jobs(ailments, server, setting, expected):
    server.client.config_set(*setting.split())
    (found,) = ailments()
    assert found.startswith(expected)


def test_a_server_that_is_old_or_has_another_time(server, clock, monkeypatch):
    store = Store.connect(server.url, clock)
    clock.set(Store.connect(server.url).now() + timedelta(minutes=5, seconds=30))
    info = store.redis.info() | {"redis_version": "6.2.14"}
    monkeypatch.setattr(store.redis, "info", lambda: info)
    found = {finding.check: finding for finding in check_server(store)}
    assert found["redis"].detail == "Redis 6.2.14 is too old."
    assert "is 5m" in found["clock"].detail and "ahead of" in found["clock"].detail


def test_a_policy_that_differs_or_is_missing(project, ailments):
    project.write("lowtide.toml", f'lease = "1h"{SETTINGS}'.replace("qps = 2", "qps = 5"))
    (found,) = ailments()
    assert "providers.deepseek.qps = 5.0 (was 2.0)" in found
    project.store.redis.delete("lowtide:policy")
    (found,) = ailments()
    assert found.startswith("problem policy") and "lowtide apply" in found


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("lowtide:pause:deepseek", "lowtide:pause:provider:deepseek"),
        ("lowtide:pause:provider:deepsek", "lowtide:pause:provider:deepseek"),
        ("lowtide:pause:providers:deepseek", "lowtide:pause:provider:deepseek"),
        ("lowtide:pause:global", "lowtide:pause"),
        ("lowtide:paused", "lowtide:pause"),
        ("Lowtide_pause", "lowtide:pause"),
    ],
)
def test_a_pause_key_that_matches_nothing(ailments, server, key, meant):
    server.client.set(key, "outage")
    (found,) = ailments()
    assert found.startswith("problem pause keys") and f"Did you mean {meant!r}?" in found


def test_a_paused_tenant_is_doubted_until_it_has_a_job(project, ailments, server):
    for key in ("", ":provider:deepseek", ":tenant:acme"):
        server.client.set(f"lowtide:pause{key}", "outage")
    (found,) = ailments()
    assert found.startswith("warning pause keys: The key 'lowtide:pause:tenant:acme'")
    Enqueuer(project.store).enqueue([JobRequest(target="echo", tenant="acme")])
    assert ailments() == []


def test_a_provider_without_a_worker(project, ailments, server):
    server.client.delete("lowtide:workers")
    assert ailments() == ["warning workers: None is alive. Run `lowtide worker`."]
    Enqueuer(project.store).enqueue([JobRequest(target="echo", provider="deepseek")])
    (found,) = ailments()
    assert found.startswith("problem workers") and "lowtide worker deepseek" in found


def test_a_stock_worker_on_a_gated_queue(project, ailments):
    project.start_workers()
    for name, queue in [("harmless", "mail"), ("ungated", "deepseek")]:
        rq.Worker([queue], name=name, connection=project.store.redis).register_birth()
    (found,) = ailments()
    assert found.startswith("problem stock workers: RQ worker ungated")


def test_a_missing_agent_and_sandbox(project, ailments, monkeypatch):
    agent = '[handlers.bot]\nkind = "agent"\nagent = "claude"\nprogram = "./absent"'
    project.apply(f"{SETTINGS}{agent}")
    monkeypatch.setattr(host, "why_agents_are_exposed", lambda: "bubblewrap is not installed")
    program, sandbox = ailments()
    assert program.startswith("problem handler bot") and "absent" in program
    assert sandbox.startswith("warning sandbox") and "bubblewrap" in sandbox


def test_the_credentials_of_a_source(project, ailments, monkeypatch):
    with FakeTickTick() as service:
        project.apply(
            f"""{SETTINGS}
            [sources.dida]
            kind = "ticktick"
            base_url = "{service.url}"
            token_env = "DIDA_TOKEN"
            inbox = {{ id = "{INBOX["id"]}", name = "{INBOX["name"]}" }}
            handler = "echo"
            """
        )
        for token in ("", "expired-token"):
            monkeypatch.setenv("DIDA_TOKEN", token)
            (found,) = ailments()
            assert found.startswith("problem source dida") and "DIDA_TOKEN" in found
            assert "expired-token" not in found
        monkeypatch.setenv("DIDA_TOKEN", TOKEN)
        assert ailments() == []


def test_the_variables_of_channels_receipts_and_tokens(project, ailments):
    project.apply(
        f"""{SETTINGS}
        [router.channels]
        hook = {{ kind = "webhook", secret_env = "NO_SECRET", senders = "*", handler = "echo" }}
        [receipts]
        notify = ["${{NO_URL}}"]
        [web.tokens]
        oncall = {{ token_env = "NO_TOKEN", role = "operator" }}
        """
    )
    for variable, found in zip(["NO_SECRET", "NO_URL", "NO_TOKEN"], ailments(), strict=True):
        assert found.startswith("problem") and variable in found


def test_the_command_repairs_a_counter(project, ailments, server):
    server.client.hset("lowtide:active", "provider:deepseek", 3)
    (found,) = ailments()
    assert "provider:deepseek at 3 for 0" in found and "doctor --repair" in found
    assert "Mended" in project.run("doctor", "--repair").stdout
    assert ailments() == []


def test_a_hosted_server_is_not_told_to_do_what_it_cannot(start_redis):
    store = Store.connect(start_redis("--rename-command", "CONFIG", "").url)
    (found,) = (f for f in check_server(store, accept_data_loss=True) if f.level != "ok")
    assert (found.check, found.level) == ("persistence", "warning")
    assert "replica" in found.fix and "CONFIG" not in found.fix
