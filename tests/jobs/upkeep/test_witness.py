"""A Redis that goes back in time, is emptied, can evict, or keeps nothing."""

from contextlib import closing
from datetime import timedelta
from decimal import Decimal

import pytest
import rq

from lowtide.admission.scope import Scope
from lowtide.base.errors import LowtideError
from lowtide.host.edits import mark_applied
from lowtide.host.settings import load_settings
from lowtide.host.worker import make_engine
from lowtide.jobs.control.control import retry
from lowtide.jobs.control.resume import resume
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.status import read_status
from lowtide.jobs.upkeep.witness import Witness
from lowtide.service import Service
from lowtide.service.applying import apply_policy
from lowtide.store import Store, keys
from tests.support import Project
from tests.support.fleet import Fleet, titles
from tests.support.snapshot import take_snapshot


@pytest.fixture
def look(store, tmp_path):
    """A new process on one host looks at Redis. Gives the pauses that it then has."""

    def look(home=tmp_path):
        home.mkdir(exist_ok=True)
        Witness(store, "a witness", home).look()
        return [pause.reason.partition(",")[0] for pause in read_status(store).pauses]

    return look


@pytest.fixture
def work(tmp_path, monkeypatch):
    """A new worker on that host runs all that it may, and says how many jobs that was."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return lambda store: make_engine(load_settings(), store, slots=2, isolation="thread").run(
        burst=True, patience_s=0
    )


def test_jobs_that_may_have_run_since_need_a_person(fleet, store, look):
    fleet.apply()
    paid = fleet.add_many(120)
    fleet.add("harmless", idempotent=True)
    later = fleet.add(delay=timedelta(hours=1))
    stock = rq.Queue("p", connection=store.redis).enqueue("os.getpid").id
    go_back = take_snapshot(store)
    fleet.settle(fleet.claim(1)[0])
    assert look() == []

    go_back()
    assert look() == ["Redis went back in time or was emptied"]
    fleet.add("new")
    resume(store, Scope("global"))  # at once, with most jobs yet to be reviewed
    assert fleet.drain() == ["harmless", "new"]
    assert {fleet.job(job_id).state for job_id in [*paid, stock]} == {"unknown"}
    assert fleet.job(later).state == "waiting"

    retry(store, paid[0])
    assert look() == []
    assert [claim.job.id for claim in fleet.claim()] == [paid[0]]
    fleet.clock.advance(days=2)
    look()
    assert not store.redis.exists(keys.DOUBTS)


@pytest.mark.parametrize("option", ["delay", "deadline"])
def test_no_sweep_moves_a_job_before_it_is_put_in_doubt(fleet, store, look, option):
    fleet.apply()
    fleet.add_many(60, priority=-1)  # more than one script looks at
    paid = fleet.add(**{option: timedelta(seconds=2)})
    go_back = take_snapshot(store)
    fleet.clock.advance(seconds=2 if option == "delay" else 1)
    assert fleet.claim(1)[0].job.id == paid
    look()

    go_back()
    fleet.clock.advance(seconds=2)
    assert look() == ["Redis went back in time or was emptied"]
    fleet.sweeper.catch_up()
    resume(store, Scope("global"))
    assert fleet.drain() == []
    assert fleet.job(paid).state == "unknown"


def test_a_restarted_worker_runs_nothing_twice(fleet, store, work):
    fleet.apply()
    job_id = fleet.add()
    go_back = take_snapshot(store)
    assert work(store) == 1
    go_back()
    assert work(store) == 0
    assert fleet.job(job_id).state == "unknown"


def test_a_claim_notices_before_it_takes_anything(fleet, store):
    fleet.apply()
    fleet.claim()
    job_id = fleet.add()
    go_back = take_snapshot(store)
    fleet.claimer.read(reply := store.run(*fleet.claimer.call(1)))
    go_back()
    script, request = fleet.claimer.call(1)
    reply = store.run(script, request | {"mark": {"event": reply[0]["event"]}})
    assert fleet.claimer.read(reply).claims == []
    assert fleet.job(job_id).state == "unknown"


@pytest.mark.parametrize("lost", ["job", "pause", "everything"])
def test_each_loss_pauses_once_however_many_can_tell(fleet, store, look, tmp_path, lost):
    fleet.apply()
    go_back = store.redis.flushall if lost == "everything" else take_snapshot(store)
    if lost == "pause":
        Service(store, FleetPolicy()).fleet.pause(Scope("provider", "p"), "", None)
    else:
        fleet.add()
    look(), look(tmp_path / "away")
    go_back()
    assert look()
    resume(store, Scope("global"))
    assert look(tmp_path / "away") == []


@pytest.mark.parametrize(
    ("is_emptied", "idempotent"), [(False, False), (False, True), (True, False)]
)
def test_a_run_whose_worker_lived_on_is_booked_once(fleet, store, look, is_emptied, idempotent):
    fleet.apply()
    job_id = fleet.add_many(60, idempotent=idempotent)[-1]
    go_back = store.redis.flushall if is_emptied else take_snapshot(store)
    claim = fleet.claim(60)[-1]
    look()
    go_back()
    look()
    paid = {"p": {"cost": 250_000, "calls": 1}, "q": {"cost": 100_000, "calls": 1}}
    for _ in range(2):
        fleet.settle(claim, cost="0.5", extra={"paid": paid})
    fleet.apply("[providers.p]\n[providers.q]")
    assert fleet.provider("q").used.cost == Decimal("0.1")
    assert fleet.provider().used.cost == Decimal("0.75")
    assert is_emptied or idempotent or fleet.job(job_id).state == "succeeded"


@pytest.mark.parametrize("is_in_the_copy", [True, False])
def test_a_second_loss_books_a_forgotten_run_only_if_it_took_the_booking(
    fleet, store, look, is_in_the_copy
):
    """Its outcome stays on its host for a month, and each new worker there delivers it."""
    fleet.apply()
    go_back = take_snapshot(store)
    fleet.add()
    (claim,) = fleet.claim()
    for _ in range(2):
        look()
        go_back()
        assert look()
        go_back = take_snapshot(store)
        fleet.settle(claim, cost="0.5")
        go_back = take_snapshot(store) if is_in_the_copy else go_back
        fleet.add()
    assert fleet.provider().used.cost == Decimal("0.5")


def test_a_restart_lost_upkeep_and_dropped_events_are_no_setback(fleet, store, server, look):
    fleet.apply()
    fleet.add_many(3)
    fleet.settle(fleet.claim(1)[0])
    go_back = take_snapshot(store)
    fleet.pass_time(2)
    look()
    go_back()
    assert look() == []

    server.kill(), server.start()
    assert look() == []

    fleet.settle(fleet.claim(1)[0])
    store.redis.xtrim(keys.EVENTS, maxlen=1, approximate=False)
    assert look() == []
    store.redis.xtrim(keys.EVENTS, maxlen=0, approximate=False)
    assert look() == []


def test_nothing_starts_on_a_redis_that_can_evict(fleet, store, work):
    fleet.apply()
    fleet.add()
    store.redis.config_set("maxmemory", "1gb", "maxmemory-policy", "volatile-lru")
    with pytest.raises(LowtideError, match="noeviction"):
        work(store)
    with pytest.raises(LowtideError, match="noeviction"):
        apply_policy(Service(store, FleetPolicy(accept_data_loss=True)))
    store.redis.config_set("maxmemory-policy", "noeviction")
    assert work(store) == 1


def test_apply_refuses_a_hosted_server_that_keeps_nothing_unless_told(start_redis, clock):
    store = Store.connect(start_redis("--rename-command", "CONFIG", "").url, clock)
    with pytest.raises(LowtideError, match="accept_data_loss = true"):
        apply_policy(Service(store, FleetPolicy()))
    assert store.redis.dbsize() == 0

    apply_policy(Service(store, FleetPolicy(accept_data_loss=True)))
    (fleet := Fleet(store, clock)).add("runs", provider="default")
    assert titles(fleet.claim()) == ["runs"]


@pytest.mark.parametrize("key", [keys.HANDLER_PLACES, keys.APPLIED_FILE, keys.PROVIDERS])
def test_apply_overwrites_its_own_keys(fleet, store, tmp_path, key):
    def apply(provider):
        text = f'[providers.{provider}]\n[handlers.h]\nkind = "command"\nargv = ["x"]\n'
        (file := tmp_path / "lowtide.toml").write_text(f'{text}provider = "{provider}"')
        apply_policy(Service(store, load_settings(file).policy))
        mark_applied(store, file)

    apply("p")
    fleet.add(target="h", provider=None)
    store.redis.delete(key)
    store.redis.rpush(key, "junk")
    apply("q")
    assert store.redis.type(key) != b"list"
    assert "q" in Service(store, FleetPolicy()).fleet.policy().providers


def test_a_worker_that_outlives_a_restart_from_a_snapshot_pauses_the_fleet(start_redis, tmp_path):
    server = start_redis()
    with closing(Project(tmp_path, server.url)) as project:
        (fleet := Fleet(project.store, None)).apply()
        job_id = fleet.add()
        server.client.save()
        project.start_workers(1, "--isolation", "thread")
        project.wait_for(job_id, "succeeded")
        server.kill(), server.start()
        project.wait_for(job_id, "unknown")
        assert "went back in time" in read_status(project.store).pauses[0].reason
        assert fleet.provider().launched == 0
