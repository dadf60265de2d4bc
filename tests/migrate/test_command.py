"""Who is kept out before and during a migration, and the command itself."""

import tempfile
from pathlib import Path

import pytest
from rq import Queue

from lowtide import Client, LowtideError
from lowtide.cli.setup.migrate import migrate as migrate_command
from lowtide.dispatcher.receipts.delivery import forget_destination
from lowtide.dispatcher.todos.binding import adopt, forget_source
from lowtide.host.private_redis import PrivateServer
from lowtide.host.settings import load_settings
from lowtide.jobs.query.records import fetch
from lowtide.migrate.fenced import FencedStore
from lowtide.migrate.run import Migration
from lowtide.store import Store, keys
from tests.cli.conftest import command  # noqa: F401
from tests.compatibility.restoring import restore
from tests.migrate.conftest import SNAPSHOTS, contents
from tests.support import Project, wait_until
from tests.support.fleet import Fleet


@pytest.fixture
def lowtide(command, server, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOWTIDE_REDIS_URL", server.url)
    return command


class Stop(Exception):
    pass


def stop_at(step):
    def on_progress(name, *_):
        if name == step:
            raise Stop

    return on_progress


@pytest.mark.parametrize("is_cut_off", [False, True])
def test_nothing_else_touches_an_old_format(is_cut_off, load, migrate, lowtide, store, server):
    load("full-2")
    if is_cut_off:
        with pytest.raises(Stop):
            migrate(on_progress=stop_at("jobs"))
        assert store.redis.get(keys.FORMAT) == b"3"
    before = contents(store.redis)
    commands = "status", "list", "apply", "add task x", "pause", "cancel urgent", "spend", "doctor"
    commands += "sources", "sources forget todo", "receipts", "triage list", "batch", "audit"
    for words in (*commands, "worker", "dispatch", "up --listen 127.0.0.1:0"):
        assert "`lowtide migrate`" in " ".join(lowtide(*words.split(), status=1).split()), words
    with Client(server.url) as client:
        for refused in (
            lambda: client.submit("echo", "x"),
            lambda: adopt(store, "todo", "elsewhere"),
            lambda: forget_source(store, "todo"),
            lambda: forget_destination(store, "source:todo"),
        ):
            with pytest.raises(LowtideError, match="`lowtide migrate`"):
                refused()
    assert contents(store.redis) == before


@pytest.mark.parametrize("who", ["worker worker on attic", "the dispatcher that reads shed:/todo"])
def test_it_refuses_while_anyone_is_alive(who, load, migrate, store, clock):
    load("full-1")
    clock.advance(minutes=1)

    def live_on(_=None):
        clock.advance(seconds=0.5)
        if "dispatcher" in who:
            store.redis.hset(keys.SOURCES, "mine", "shed:/todo")
            polled = {"poll_ms": clock.us // 1000, "interval_ms": 2000}
            store.redis.hset(f"{keys.SOURCE}mine:health", mapping=polled)
            store.redis.hset(keys.SWEEP, "pulse_ms", clock.us // 1000)
        else:
            record = f'{{"host":"attic","until_ms":{clock.us // 1000 + 15_000}}}'
            store.redis.hset(keys.WORKERS, "worker", record)

    live_on()
    assert who in migrate(dry_run=True)
    with pytest.raises(LowtideError, match=f"at work \\({who}"):
        migrate(sleep=live_on)
    assert store.redis.mget(keys.FORMAT, keys.MIGRATION) == [b"1", None]
    said = migrate()  # It has fallen silent.
    assert "Migrated 49 jobs" in said

    store.redis.hdel(keys.WORKERS, "worker")
    unknown = store.redis.zcard(keys.JOBS + "unknown")
    Fleet(store, clock).pass_time(20)
    abandoned = store.redis.zcard(keys.JOBS + "unknown") - unknown
    assert abandoned and f"Dead workers left {abandoned} job" in said


def test_a_second_migration_takes_over_and_the_first_writes_no_more(load, migrate, store):
    load("full-2")
    whole = {}

    def overtake(step, *_):
        if step == "old keys" and not whole:
            migrate()
            whole.update(contents(store.redis))

    with pytest.raises(LowtideError, match="taken over"):
        migrate(on_progress=overtake)
    assert contents(store.redis) == whole


def test_a_script_that_is_sent_twice_counts_nothing_twice(load, migrate, fleet, monkeypatch):
    head, run = load("mixed"), FencedStore.run

    def run_twice(store, script, request=None):
        if script.name != "migrate/finish":
            run(store, script, request)
        return run(store, script, request)

    monkeypatch.setattr(FencedStore, "run", run_twice)
    migrate()
    waiting = [job for job, (state, _) in head["said"]["jobs"].items() if state == "waiting"]
    assert sum(fleet.provider(name).waiting for name in ("p", "q", "r", "todo")) == len(waiting)


def test_the_command_says_what_it_does_and_is_safe_to_repeat(load, lowtide, store):
    assert "nothing to migrate" in lowtide("migrate")
    assert contents(store.redis) == {}
    load("full-1")
    store.redis.delete(keys.WORKERS, keys.SWEEP)  # Their times are those of a test's clock.
    before = contents(store.redis)
    said = lowtide("migrate", "--dry-run")
    assert "Would migrate 49 jobs" in said and "The list todo has to be migrated" in said
    assert contents(store.redis) == before

    said = lowtide("migrate")
    for words in ("Step 6 of", "Migrated 49 jobs to storage format 3", "sources approve todo"):
        assert words in said
    after = contents(store.redis)
    assert "nothing to migrate" in lowtide("migrate")
    assert contents(store.redis) == after
    assert "storage format 3" in lowtide("audit")

    store.redis.set(keys.FORMAT, 4)
    assert "Upgrade lowtide" in lowtide("migrate", status=1)


def test_it_stops_if_redis_restarts_under_it(start_redis, clock, tmp_path):
    server = start_redis("--appendonly", "yes", "--appendfsync", "always")
    store = Store.connect(server.url, clock)
    restore(SNAPSHOTS / "format-1.jsonl", store.redis, clock)
    clock.advance(minutes=1)

    def restart(step, done, _):
        if step == "jobs" and done:
            server.kill()
            server.start()

    (tmp_path / "lowtide.toml").touch()
    settings, said = load_settings(tmp_path / "lowtide.toml"), []
    with pytest.raises(LowtideError, match="restarted"):
        Migration(store, settings, said.append, restart).run()
    Migration(store, settings, said.append).run()
    assert said[0] == "Migrated 10 jobs to storage format 3."


def test_stock_jobs_and_lists_at_a_service_go_on(load, migrate, fleet, store):
    load("format-1")
    job = Queue("p", connection=store.redis).enqueue("os.getpid")
    record = store.redis.hgetall(job.key)
    store.redis.sadd("lowtide:aftercare", "a note")
    store.redis.hset(keys.SOURCES, "todo", "dida365:inbox of $TOKEN")
    assert "The list" not in migrate()
    assert store.redis.hgetall(job.key) == record
    assert store.redis.smembers(keys.RQ_MAINTENANCE) == {b"a note"}
    assert job.id in [claim.job_id for claim in fleet.claim()]


def test_what_a_release_stored_without_a_number_is_migrated_too(load, migrate, fleet, store):
    load("format-1")
    store.redis.delete(keys.FORMAT)
    assert "Migrated 10 jobs" in migrate()
    assert fleet.provider().running == 1


@pytest.mark.parametrize("by", ["up", "migrate"])
def test_the_private_redis_is_copied_and_then_migrated(by, clock, monkeypatch, start_redis):
    with tempfile.TemporaryDirectory(prefix="lowtide-") as folder:
        server = PrivateServer(home := Path(folder, ".lowtide"))
        project = Project(folder, server.url)
        del project.env["LOWTIDE_REDIS_URL"]
        with server.running():
            restore(SNAPSHOTS / "format-2.jsonl", project.store.redis, clock)
            project.store.redis.delete(keys.SWEEP)
            project.store.redis.set(keys.PAUSE, "so that nothing runs")
        try:
            if by == "up":
                up = project.start("up", "--listen", "127.0.0.1:0")
                wait_until(lambda: "lowtide is up" in up.output() or up.poll() is not None)
                up.terminate()
                assert up.wait(30) == 0, up.output()
            else:
                monkeypatch.chdir(folder)
                migrate_command()
            assert not server.is_listening()
        finally:
            project.close()
            with server.running():  # This also stops one that a failure has left.
                assert fetch(Store.connect(server.url), "succeeded").state == "succeeded"

        (copy,) = home.glob("redis-format-2-*")
        old = start_redis("--dir", copy, "--appendonly", "yes").client
        assert (old.get(keys.FORMAT), old.hlen("lowtide:holdings")) == (b"2", 2)
