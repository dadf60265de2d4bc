"""Among many tenants, `status` and the metrics show those nearest their budgets."""

from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.status import read_status
from lowtide.service import Service
from lowtide.store import keys
from tests.web.test_metrics import scrape

POLICY = '[providers.p]\n[tenants."*"]\nbudget.monthly = 20'
NEAR = {f"near{n}" for n in range(10)}


def have_spent(store, micros, names):
    store.redis.hset(keys.SPENT + "2027-01", mapping={f"tenant:{n}": micros for n in names})


def listed(store):
    return {row.scope.name for row in read_status(store).tenant_spending}


def test_a_charge_brings_a_tenant_into_view(fleet, store):
    fleet.apply(POLICY)
    have_spent(store, 10_000, range(600))
    fleet.sweeper.catch_up()
    for name in NEAR:
        fleet.add(tenant=name, cost=1)
    for claim in fleet.claim():
        fleet.settle(claim, cost="19")
    assert listed(store) >= NEAR and len(listed(store)) == 100
    metrics = scrape(store)
    assert {metrics[f"spent {name} monthly tenant"] for name in NEAR} == {19}


def test_so_does_a_new_budget(fleet, store):
    fleet.apply()
    have_spent(store, 10_000, range(600))
    have_spent(store, 19_000_000, NEAR)
    fleet.sweeper.catch_up()
    fleet.apply(POLICY)
    fleet.sweeper.catch_up()
    assert listed(store) >= NEAR

    tenants, lowered = Service(store, FleetPolicy()).tenants, {str(n) for n in range(590, 600)}
    for name in lowered:
        tenants.set(name, {"budget": {"monthly": 0.01}})
    assert listed(store) >= NEAR | lowered


def test_small_budgets_do_not_crowd_out_a_large_one_that_is_nearly_spent(fleet, store):
    small = "".join(f"[tenants.t{n}]\nbudget = {{ daily = 1, monthly = 2 }}\n" for n in range(99))
    fleet.apply(f"{small}[tenants.large]\nbudget.monthly = 1000")
    have_spent(store, 950_000_000, ["large"])
    assert scrape(store)["spent large monthly tenant"] == 950
