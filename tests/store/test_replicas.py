"""Sentinel, and waiting for a replica."""

import signal
import threading
from contextlib import suppress

import pytest

from lowtide.admission.pause import pause
from lowtide.admission.scope import Scope
from lowtide.base.errors import RedisUnavailable, UsageError
from lowtide.host.settings import load_settings
from lowtide.host.worker import make_engine
from lowtide.jobs.control.control import cancel
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.selection import list_jobs
from lowtide.service import Service
from lowtide.store import Store
from lowtide.store import transport as store_module
from lowtide.store.failures import Unconfirmed
from tests.chaos.network import Network
from tests.chaos.servers import WithoutWaiting
from tests.support import free_port, wait_until
from tests.support.fleet import Fleet


@pytest.fixture
def pair(start_redis):
    port = str(free_port())
    primary = start_redis("--port", port, "--bind", "127.0.0.1", "--repl-diskless-sync-delay", "0")
    replica = start_redis("--replicaof", "127.0.0.1", port)
    wait_until(lambda: primary.client.set("x", 1) and primary.client.wait(1, 100), "the replica")
    return primary, replica


@pytest.fixture
def fleet(pair, clock):
    store = Store.connect(f"{pair[0].url}?wait_for_replicas=1", clock)
    fleet = Fleet(store, clock)
    fleet.apply()
    yield fleet
    store.close()


def lose(replica, monkeypatch):
    replica.process.send_signal(signal.SIGSTOP)
    monkeypatch.setattr(store_module, "_REPLICA_PATIENCE_MS", 50)


def test_without_a_replica_nothing_is_stored_or_started_but_a_pause_holds(fleet, pair, monkeypatch):
    job = fleet.add()
    assert pair[1].client.exists(f"rq:job:{job}")
    lose(pair[1], monkeypatch)

    for refused in (fleet.add, fleet.claim):
        with pytest.raises(RedisUnavailable, match="no replica") as caught:
            refused()
        assert not isinstance(caught.value, Unconfirmed)
    assert [(found.id, found.state) for found in list_jobs(fleet.store)] == [(job, "waiting")]
    with pytest.raises(Unconfirmed, match="a failover could undo"):
        pause(fleet.store, Scope.of())
    assert pair[0].client.exists("lowtide:pause")


def test_an_outcome_is_unconfirmed_even_when_it_is_sent_again_and_writes_nothing(
    fleet, pair, monkeypatch
):
    job = fleet.add()
    (claim,) = fleet.claim()
    lose(pair[1], monkeypatch)
    for _ in range(2):
        fleet.store.close()
        with pytest.raises(Unconfirmed):
            fleet.settle(claim)
    assert fleet.job(job).state == "succeeded"


@pytest.mark.parametrize("action", ["cancel", "delete"])
def test_a_change_of_many_is_unconfirmed_even_when_it_finds_nothing_left(
    fleet, pair, monkeypatch, action
):
    job = fleet.add(tenant="acme")
    changes = Service(fleet.store, FleetPolicy()).changes
    if action == "delete":
        cancel(fleet.store, job)
    monkeypatch.setattr(store_module, "_SHORT_REPLICA_PATIENCE_MS", 50)
    lose(pair[1], monkeypatch)
    for _ in range(2):
        with pytest.raises(Unconfirmed):
            getattr(changes, action)({"tenant": "acme"}).make()


def test_a_worker_gives_back_a_claim_that_no_replica_confirmed(fleet, pair, monkeypatch, tmp_path):
    job = fleet.add(target="os.mkdir", args=[str(tmp_path / "ran")])
    store = Store.connect(f"{pair[0].url}?wait_for_replicas=1")
    is_replicated = store._is_replicated
    monkeypatch.chdir(tmp_path)

    def lose_the_replica_under_a_claim(*arguments):
        if fleet.job(job).state == "running":
            pair[1].kill()
        return is_replicated(*arguments)

    monkeypatch.setattr(store, "_is_replicated", lose_the_replica_under_a_claim)
    engine = make_engine(load_settings(), store, slots=1)
    worker = threading.Thread(target=engine.run)
    worker.start()
    try:
        wait_until(lambda: pair[1].process.poll() is not None, "the claim")
        wait_until(lambda: fleet.job(job).state == "waiting", "the job to be given back")
        assert not (tmp_path / "ran").exists()
        monkeypatch.setattr(store, "_is_replicated", is_replicated)
        pair[1].start()
        wait_until(lambda: fleet.job(job).state == "succeeded", "the job to run after all")
    finally:
        engine.stop()
        worker.join()


def test_a_producer_is_told_when_its_job_may_have_been_stored(server, clock):
    fleet = Fleet(Store.connect(f"{server.url}?socket_timeout=1", clock), clock)
    wait_until(lambda: _works(fleet.apply) and _works(fleet.add), "a first job")
    server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(Unconfirmed, match=r"may have stored this.*lowtide list"):
        fleet.add("in doubt")
    server.process.send_signal(signal.SIGCONT)
    store = Store.connect(server.url)
    wait_until(lambda: "in doubt" in [job.title for job in list_jobs(store)], "the job")


def _works(action):
    with suppress(RedisUnavailable):
        return [action()]


def test_the_example_fails_over_and_the_store_leaves_a_primary_that_still_answers(tmp_path, clock):
    redis = WithoutWaiting(Network(), tmp_path)
    try:
        fleet = Fleet(Store.connect(redis.url, clock), clock)
        fleet.apply()
        job = fleet.add()
        old, new = redis.primary, redis.replica
        wait_until(lambda: new.client.exists(f"rq:job:{job}"), "the replica")
        old.client.execute_command("ACL", "SETUSER", "default", "-replicaof", "-slaveof")
        redis.sentinels[0].client.sentinel_failover("lowtide")

        def port():
            return fleet.store.redis.info("server")["tcp_port"]

        wait_until(lambda: _works(fleet.store.now) and port() == new.port, "the new primary")
        assert old.client.info("replication")["role"] == "master"
        assert [claim.job_id for claim in fleet.claim()] == [job]
        assert "CHANGE-ME" not in fleet.store.address

        stranger = Store.connect(redis.url.replace("/lowtide", "/other"))
        with pytest.raises(RedisUnavailable, match="no sentinel names a living primary"):
            stranger.now()
    finally:
        for server in redis.servers:
            server.kill()


def test_a_sentinel_url_is_read_whole():
    url = "rediss+sentinel://ann:p%40ss@one,[::1]:7/main/2?sentinel_password=s&wait_for_replicas=2"
    store = Store.connect(url)
    pool = store.redis.connection_pool
    options = pool.connection_kwargs
    assert (options["username"], options["password"], options["db"]) == ("ann", "p@ss", 2)
    assert (pool.service_name, store.replicas) == ("main", 2)
    pools = [sentinel.connection_pool for sentinel in pool.sentinel_manager.sentinels]
    assert [[p.connection_kwargs[k] for k in ("host", "port", "password")] for p in pools] == [
        ["one", 26379, "s"],
        ["::1", 7, "s"],
    ]
    assert all("SSL" in p.connection_class.__name__ for p in [pool, *pools])


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("redis+sentinel://:secret@one,two", "then the name"),
        ("redis+sentinel://:secret@one,,two/main", "lists the sentinels"),
        ("redis+sentinel://:secret@one:port/main", "not valid"),
        ("redis+sentinel://:secret@one/main/first", "not valid"),
        ("unix+sentinel://:secret@one/main", "not valid"),
        ("redis://:secret@one/abc", "not valid"),
        ("redis://ann:123/secret@one", "%2F"),
        ("redis+sentinel://:1?secret@one/main", "%3F"),
        ("redis://:secret@one?wait_for_replicas=yes", "write a count"),
        ("redis://:secret@one?wait_for_replica=1", "unknown option, 'wait_for_replica'"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url, message):
    with pytest.raises(UsageError, match=message) as caught:
        Store.connect(url)
    assert "secret" not in str(caught.value)
