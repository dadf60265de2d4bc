import pytest
import redis

from lowtide.admission.pause import pause
from lowtide.admission.scope import Scope
from lowtide.base.errors import RedisUnavailable
from lowtide.jobs.control import control
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.status import read_status
from lowtide.jobs.worker.claims import Claimer
from tests.support import free_port

POLICY = '[providers.p]\nqps = 5\n[providers.p.peak]\nwindows = ["01:00-02:00"]\n[tenants.t]'


@pytest.mark.parametrize(
    "damage",
    [
        ["DEL", "lowtide:policy"],
        ["SET", "lowtide:policy", "garbage"],
        ["HSET", "lowtide:policy", "version", "2"],
        ["HSET", "lowtide:policy", "fleet", "{}"],
        ["HSET", "lowtide:policy", "provider:p", "{}"],
        ["HDEL", "lowtide:policy", "tenant:t"],
        ["DEL", "lowtide:policy:peak:p"],
        ["SET", "lowtide:policy:peak:p", "garbage"],
    ],
)
def test_a_damaged_policy_starts_nothing_until_it_is_applied_again(fleet, store, damage):
    fleet.apply(POLICY)
    job = fleet.add("job")
    store.redis.execute_command(*damage)
    fleet.sweeper.catch_up()

    assert fleet.claim() == []
    assert "lowtide apply" in fleet.why(job)["no_policy"].detail
    assert read_status(store).policy_problem
    fleet.apply(POLICY)
    assert fleet.drain() == ["job"]


def test_a_worker_does_not_obey_half_of_a_newer_policy(fleet, store):
    fleet.apply()
    fleet.add()
    store.redis.hset("lowtide:policy", "document", '{"limit_from_the_future": 1}')
    assert fleet.claim() == []


def test_jobs_of_a_removed_provider_or_handler_wait_and_hide_no_other(fleet):
    full = '[providers.p]\n[providers.q]\n[handlers.h]\nkind = "command"\nargv = ["true"]'
    fleet.apply(full)
    orphans = [fleet.add("provider", provider="q"), fleet.add("handler", target="h")]
    fleet.add("behind it")
    fleet.apply()
    assert fleet.drain() == ["behind it"]
    assert [list(fleet.why(job)) for job in orphans] == [["no_policy"], ["no_policy"]]

    fleet.apply(full)
    fleet.sweeper.catch_up()
    assert fleet.drain() == ["provider", "handler"]


def test_failing_open_is_a_choice_and_pauses_hold_even_then(fleet, store):
    fleet.add("job")
    assert fleet.claim() == []
    fleet.claimer = Claimer("open", fallback=FleetPolicy())
    store.redis.set("lowtide:pause", "")
    assert fleet.claim() == []
    store.redis.delete("lowtide:pause")
    assert fleet.drain() == ["job"]


def test_a_full_redis_starts_nothing_but_settles_cancels_and_pauses(fleet, store):
    fleet.apply()
    _, waiting = fleet.add_many(2)
    (running,) = fleet.claim(1)
    store.redis.config_set("maxmemory", 1)

    for refused in (fleet.claim, fleet.add):
        with pytest.raises(RedisUnavailable, match="is full"):
            refused()
    assert fleet.settle(running) == "succeeded"
    assert control.cancel(store, waiting).state == "canceled"
    assert pause(store, Scope.of(), reason="full").reason == "full"
    assert read_status(store).jobs["succeeded"] == 1


def test_a_read_only_redis_starts_nothing(fleet, store):
    fleet.apply()
    fleet.add()
    store.redis.replicaof("127.0.0.1", free_port())
    with pytest.raises(RedisUnavailable, match="read-only"):
        fleet.claim()


def test_a_newer_storage_format_is_refused(fleet, store):
    fleet.apply()
    store.redis.set("lowtide:format", 99)
    for refused in (fleet.claim, fleet.add, fleet.apply):
        with pytest.raises(RedisUnavailable, match=r"format 99.*Upgrade"):
            refused()


def test_scripts_survive_a_flushed_cache_and_a_dropped_connection(fleet, server):
    fleet.apply()
    fleet.add("job")
    server.client.function_flush()
    server.client.client_kill_filter(_type="normal", skipme=True)
    assert fleet.drain() == ["job"]


def test_reading_works_for_a_user_who_may_not_write(fleet, server):
    fleet.apply()
    job = fleet.add()
    server.client.execute_command("ACL", "SETUSER", "default", "-@write")
    with pytest.raises(redis.exceptions.NoPermissionError):
        server.client.set("probe", 1)
    assert fleet.why(job) == {}
    assert fleet.provider().waiting == 1
