"""Tenants and their tokens at run time."""

import asyncio
import json
from decimal import Decimal

import pytest

from lowtide import AsyncClient, LowtideError, UsageError
from lowtide.host.backup import Backup
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.selection import list_jobs
from lowtide.service import Service
from lowtide.service.tenants import NoSuchTenant
from lowtide.service.tokens import digest_of, find_grant
from lowtide.store import keys
from tests.jobs.lua.test_round_trips import commands
from tests.service.test_doors import Commands, Refused

POLICY = '[providers.p]\n[handlers.echo]\nkind = "command"\nargv = ["cat"]\nprovider = "p"\n'
FOR_OTHERS = '[tenants."*"]\nbudget.daily = 1\n'


@pytest.fixture
def tenants(fleet):
    fleet.apply(POLICY)
    return Service(fleet.store, FleetPolicy()).tenants


def works(store, made):
    return find_grant(store, digest_of(made.token), None) is not None


def test_limits_hold_at_the_next_claim_and_outlast_apply(fleet, tenants):
    tenants.set("bolt", {"budget": {"monthly": 2}})
    *_, last = fleet.add_many(3, tenant="bolt", cost=1)
    claims = fleet.claim()
    assert [claim.has_tenant_budget for claim in claims] == [True, True]
    for claim in claims:
        fleet.settle(claim, cost="1")
    fleet.apply(POLICY + "[tenants.other]")
    assert (fleet.claim(), list(fleet.why(last))) == ([], ["budget"])

    assert tenants.set("bolt", {"budget": {"monthly": 3}}).spent["monthly"] == 2
    assert [claim.job.id for claim in fleet.claim()] == [last]


def test_a_new_job_is_checked_against_the_tenants_own_budget(fleet, tenants):
    fleet.apply(POLICY + FOR_OTHERS)
    tenants.set("bolt", {"budget": {"daily": 5}})
    fleet.add(tenant="bolt", cost=4)
    for tenant, cost, words in [("bolt", 6, "never"), ("bolt", None, "needs"), ("x", 4, "never")]:
        with pytest.raises(UsageError, match=words):
            fleet.enqueuer.enqueue([fleet.request(tenant=tenant, cost=cost)])


def test_a_tenant_is_in_the_file_or_set_at_run_time_but_never_both(fleet, tenants):
    fleet.apply(POLICY + "[tenants.acme]\nconcurrency = 1")
    tenants.set("bolt", {})
    with pytest.raises(UsageError, match=r"tenants\.bolt: .* run time"):
        fleet.apply(POLICY + "[tenants.bolt]")
    for name in ("acme", "default", "*"):
        with pytest.raises(LowtideError, match="settings file"):
            tenants.set(name, {})
    assert [(t.name, t.is_in_file) for t in tenants.page()] == [("acme", True), ("bolt", False)]
    assert [t.name for t in tenants.page(1) + tenants.page(1, "acme")] == ["acme", "bolt"]


def test_removing_a_tenant_never_leaves_its_jobs_without_a_budget(fleet, tenants):
    tenants.set("bolt", {"budget": {"daily": 5}})
    job = fleet.add(tenant="bolt", cost=2)
    with pytest.raises(LowtideError, match="without a budget"):
        tenants.remove("bolt")
    fleet.apply(POLICY + FOR_OTHERS)
    tenants.remove("bolt")
    assert (fleet.claim(), list(fleet.why(job))) == ([], ["budget"])
    with pytest.raises(NoSuchTenant):
        tenants.remove("never")


@pytest.mark.parametrize(
    "damage",
    [("HSET", keys.TENANTS, "bolt", "{}"), ("DEL", keys.TENANTS), ("SET", keys.TENANTS, "x")],
)
def test_a_damaged_tenant_waits_until_it_is_set_again(fleet, tenants, damage):
    tenants.set("bolt", {"concurrency": 1})
    job = fleet.add(tenant="bolt")
    fleet.store.redis.execute_command(*damage)
    fleet.add("plain")
    assert fleet.drain() == ["plain"]
    assert "lowtide tenant set bolt" in fleet.why(job)["no_policy"].detail
    assert tenants.read("bolt").is_damaged
    tenants.set("bolt", {"concurrency": 1})
    assert len(fleet.claim()) == 1


@pytest.mark.parametrize("lost", ['"tenant":"bolt",', "{"])
def test_a_damaged_token_does_not_work_and_can_be_revoked(store, tenants, lost):
    tenants.set("bolt", {})
    made = tenants.create_token("bolt", ["echo"])
    damaged = store.redis.hget(keys.TOKENS, made.id).decode().replace(lost, "")
    store.redis.hset(keys.TOKENS, made.id, damaged)
    assert not works(store, made)
    tenants.revoke_token("bolt", tenants.tokens("bolt")[0].id)
    assert tenants.tokens("bolt") == []


@pytest.mark.parametrize("is_applied", [False, True])
def test_a_restore_brings_them_to_a_new_redis(fleet, store, tenants, is_applied):
    tenants.set("bolt", {"concurrency": 2})
    made, backup = tenants.create_token("bolt", ["echo"]), Backup.take(store)
    store.redis.flushall()
    if is_applied:
        fleet.apply(POLICY)
        store.redis.set(keys.FILE_TOKENS, "[]")
    backup.restore(store)
    assert (tenants.read("bolt").concurrency, works(store, made)) == (2, True)
    assert [token.id for token in tenants.tokens("bolt")] == [made.id]


def test_a_restore_takes_back_no_later_change(store, tenants):
    for name in ("bolt", "gone"):
        tenants.set(name, {"concurrency": 2})
    made = [tenants.create_token(name, ["echo"]) for name in ("bolt", "bolt", "gone")]
    backup = Backup.take(store)
    tenants.revoke_token("bolt", made[1].id)
    tenants.remove("gone")
    for name in ("bolt", "new"):
        tenants.set(name, {"concurrency": 1})
    backup.restore(store)
    assert [(t.name, t.concurrency) for t in tenants.page()] == [("bolt", 1), ("new", 1)]
    assert [works(store, each) for each in made] == [True, False, False]


def test_neither_a_claim_nor_apply_reads_other_tenants(fleet, store, tenants):
    def count():
        fleet.apply(POLICY)
        fleet.add(tenant="bolt")
        return commands(fleet, fleet.drain), commands(fleet, lambda: fleet.apply(POLICY))

    tenants.set("bolt", {"concurrency": 1})
    count()
    few, names = count(), [f"t{n}" for n in range(20_000)]
    store.redis.hset(
        keys.TENANTS, mapping=dict.fromkeys(names, store.redis.hget(keys.TENANTS, "bolt"))
    )
    store.redis.zadd(keys.TENANT_NAMES, dict.fromkeys(names, 0))
    assert count() == few


def test_over_http(fleet, store, client_of):
    fleet.apply(POLICY)
    ana, url = client_of("ana"), "/api/v1/tenants/bolt"
    assert [ana.get(url).status_code, ana.put(url, json={"budgte": 1}).status_code] == [404, 400]
    put = ana.put(url, json={"budget": {"monthly": 20}}).json()
    assert put == ana.get(url).json() and put["budget"] == {"monthly": 20}
    ana.put(url, json={})
    for rights in ({}, {"handlers": ["ecoh"]}):
        assert ana.post(f"{url}/tokens", json=rights).status_code == 400
    made = [ana.post(f"{url}/tokens", json={"handlers": ["echo"]}).json() for _ in range(2)]

    def submit(token):
        headers = {"Authorization": f"Bearer {token['token']}"}
        return ana.post("/api/v1/jobs", json={"handler": "echo"}, headers=headers)

    assert fleet.job(submit(made[0]).json()["id"]).tenant == "bolt"
    assert made[0]["token"] not in str(
        [store.redis.hgetall(keys.TOKENS), ana.get(f"{url}/tokens").text]
    )
    assert ana.delete(f"/api/v1/tenants/acme/tokens/{made[0]['id']}").status_code == 404
    ana.delete(f"{url}/tokens/{made[0]['id']}")
    assert [submit(token).status_code for token in made] == [401, 201]
    ana.delete(url)
    assert submit(made[1]).status_code == 401
    audited = [e for e in ana.get("/api/v1/audit").json() if e["scope"] == "tenant:bolt"]
    assert {entry["by"] for entry in audited} == {"ana (web)"}
    assert [entry["action"] for entry in audited] == [
        *["set_tenant"] * 2,
        *["create_token"] * 2,
        *["revoke_token", "remove_tenant"],
    ]


def test_from_the_command_line_and_python(tenants, server, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOWTIDE_REDIS_URL", server.url)
    run = Commands(capsys).run
    run("tenant", "set", "bolt", monthly="20", daily="2")
    found = run("tenant", "set", "bolt", concurrency=3, daily="none")
    assert (found["budget"], found["concurrency"]) == ({"monthly": 20}, 3)
    assert "of 20" in run("tenant", "list", as_json=False)
    with pytest.raises(Refused, match="concurrency"):
        run("tenant", "set", "bolt", concurrency="many")
    made = run("token", "create", "bolt", handler="echo")
    assert made["token"] not in json.dumps(run("token", "list", "bolt"))
    run("token", "revoke", "bolt", made["id"], as_json=False)

    async def in_python():
        async with AsyncClient() as tide:
            assert (await tide.tenant("bolt")).budget == {"monthly": Decimal(20)}
            assert await tide.tokens("bolt") == []
            await tide.set_tenant("cog", budget={"daily": "0.5"})
            await tide.revoke_token("cog", (await tide.create_token("cog", providers=["p"])).id)
            await tide.remove_tenant("bolt")
            return [tenant.name for tenant in await tide.tenants()]

    assert asyncio.run(in_python()) == ["cog"]


@pytest.mark.parametrize("budget", [{}, {"daily": 5}, {"monthly": 5}, {"daily": 9, "monthly": 5}])
def test_a_producer_remembers_a_budget_and_yet_follows_each_change(
    fleet, tenants, round_trips, budget
):
    def add():
        return fleet.add(tenant="acme", cost=2)

    tenants.set("acme", {"budget": budget})
    add()
    assert round_trips(add) == 1
    tenants.set("acme", {"budget": budget | {"monthly": 1}})
    for _ in range(2):
        with pytest.raises(UsageError, match="can never fit the budget of tenant acme"):
            add()
    tenants.set("acme", {"budget": budget})
    add()
    assert len(list_jobs(fleet.store)) == 3
