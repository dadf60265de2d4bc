import csv
import io
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest

from lowtide.admission.usage import Usage
from lowtide.base.errors import UsageError
from lowtide.cli.fleet import spend, status
from lowtide.cli.fleet.report import report_lines
from lowtide.cli.jobs import show as inspect
from lowtide.jobs.policy.applied import read_applied
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.status import read_status
from lowtide.service import Service
from lowtide.service.caller import Caller, Forbidden
from lowtide.service.report import make_report
from lowtide.service.spend import GROUPINGS
from lowtide.store import Script, keys

POLICY = """
timezone = "Asia/Shanghai"
[providers.p]
[providers.q]
[handlers.echo]
kind = "command"
argv = ["cat"]
"""
PEAK = '[providers.p]\npeak = { windows = ["09:00-18:00"] }\nprice = { peak_ratio = 3 }'


@pytest.fixture
def service(fleet, monkeypatch):
    """It is 20:00 on 2027-01-04 in Shanghai, and the commands use this service."""
    fleet.clock.set(datetime(2027, 1, 4, 12, tzinfo=UTC))
    fleet.apply(POLICY)
    service = Service(fleet.store, FleetPolicy())
    for module in (inspect, spend, status):
        monkeypatch.setattr(module, "open_service", lambda: service)
    return service


@pytest.fixture
def printed(capsys):
    def printed(command, *arguments, **options):
        command(*arguments, **options)
        return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]

    return printed


def pay(fleet, amount, model=None, tokens=None, **options):
    job = fleet.add(**options)
    fleet.settle(*fleet.claim(), usage=Usage(amount and Decimal(amount), tokens, model=model))
    return job


def costs(service, by, since=None, until=None, tenant=None):
    rows = service.spend.read(since, until, by, tenant).rows
    return [(row[by], float(row["cost"])) for row in rows]


def test_every_grouping_has_the_whole_cost(fleet, service):
    fleet.clock.advance(days=-2)
    pay(fleet, "4", tenant="initech")
    fleet.clock.advance(days=2)
    pay(fleet, "1", "big one", tenant="acme", target="echo")
    pay(fleet, "2", "small", tenant="globex", provider="q")
    pay(fleet, "4", tenant="acme")

    assert {by: costs(service, by) for by in GROUPINGS} == {
        "tier": [("standard", 11)],
        "provider": [("p", 9), ("q", 2)],
        "tenant": [("acme", 5), ("initech", 4), ("globex", 2)],
        "model": [(None, 8), ("small", 2), ("big one", 1)],
        "handler": [(None, 10), ("echo", 1)],
        "day": [("2027-01-02", 4), ("2027-01-04", 7)],
    }
    assert costs(service, "provider", tenant="acme") == [("p", 5)]
    assert costs(service, "day", tenant="initech") == [("2027-01-02", 4)]


def test_a_tenant_sees_only_its_own_even_where_a_model_bears_its_name(fleet, service):
    pay(fleet, "1", "m", 10, tenant="acme")
    pay(fleet, "2", "not acme at all", 20, tenant="globex")
    acme = service.acting_for(Caller("token", "acme"))
    for by in GROUPINGS:
        (row,) = acme.spend.read(None, None, by, None).rows
        assert (row["cost"], row["tokens"]) == (1, 10)
    with pytest.raises(Forbidden):
        costs(acme, "model", tenant="globex")
    with pytest.raises(UsageError, match="no valid tenant"):
        costs(service, "model", tenant="*")


def test_a_day_ends_at_midnight_in_the_policys_zone(fleet, service):
    pay(fleet, "1")
    fleet.clock.advance(hours=4)
    pay(fleet, "2")
    assert costs(service, "day") == [("2027-01-04", 1), ("2027-01-05", 2)]
    assert costs(service, "provider", "today") == [("p", 2)]
    assert costs(service, "provider", until="2027-01-04") == [("p", 1)]


@pytest.mark.parametrize(
    ("since", "until", "first", "last"),
    [
        (None, None, "2027-01-01", "2027-01-04"),
        ("7d", "yesterday", "2026-12-29", "2027-01-03"),
        ("24h", None, "2027-01-03", "2027-01-04"),
        ("2026-02", "2026-02", "2026-02-01", "2026-02-28"),
        (None, "2026-12", "2026-12-01", "2026-12-31"),
        ("22:00", "18:00", "2027-01-03", "2027-01-04"),
        ("20270102", "2030-01-01", "2027-01-02", "2027-01-04"),
        ("2027-01-01T20:00Z", None, "2027-01-02", "2027-01-04"),
        (date(2027, 1, 2), datetime(2027, 1, 2, 20, tzinfo=UTC), "2027-01-02", "2027-01-03"),
        (timedelta(days=1), None, "2027-01-03", "2027-01-04"),
    ],
)
def test_a_period_is_whole_days(service, since, until, first, last):
    found = service.spend.read(since, until, "day", None)
    assert (str(found.first), str(found.last), found.is_cut) == (first, last, False)


@pytest.mark.parametrize(
    ("since", "until", "cause"),
    [
        ("lately", None, "no day, month or duration"),
        ("7", None, "no day, month or duration"),
        ("", None, "no day, month or duration"),
        ("2027-13", None, "no day, month or duration"),
        ("2027-01-05", None, "still to come"),
        ("2027-01-03", "2027-01-02", "before it begins"),
        (None, "2025-11-30", "kept for 400 days"),
    ],
)
def test_a_wrong_period_is_refused(service, since, until, cause):
    with pytest.raises(UsageError, match=cause):
        costs(service, "day", since, until)


def test_a_period_beyond_what_is_kept_is_said_to_be_cut(service, capsys):
    spend.spend(since="2020-01-01")
    assert "this begins on 2025-12-01" in capsys.readouterr().err


def test_twenty_thousand_tenants_are_read_in_pages(service, store):
    tenants = [f"t{n}" for n in range(20_000)]
    for measure, amount in [("cost", 7), ("calls", 2)]:
        fields = {f"{measure} p default {tenant}  standard ": amount for tenant in tenants}
        store.redis.hset(keys.CHARGES + "2027-01-04", mapping=fields)
    rows = service.spend.read(None, None, "tenant", None).rows
    assert [(row["cost"], row["calls"]) for row in rows] == [(Decimal("0.000007"), 2)] * 20_000
    assert store.redis.info("commandstats")["cmdstat_hscan"]["calls"] > 30


def test_only_a_measured_cost_that_waited_out_a_peak_saves(fleet, service, printed):
    fleet.apply(PEAK)
    waited, _ = fleet.add(), fleet.add(cost="0.25")
    fleet.clock.advance(hours=7)
    fleet.sweeper.catch_up()
    measured, estimated = fleet.claim()
    fleet.settle(measured, cost="10", tokens=1200)
    fleet.settle(estimated)
    pay(fleet, "0.5", tenant="late")

    assert printed(spend.spend, by="tenant") == [
        "Spent from 2027-01-01 to 2027-01-04 (UTC):",
        "TENANT COST ESTIMATED SAVED TOKENS CALLS",
        "default 10.25 0.25 20.00 1,200 0",
        "late 0.50 0.00 0.00 0 0",
        "Total 10.75 0.25 20.00 1,200 0",
    ]
    headline = next(report_lines(make_report(service, None, UTC)))
    assert headline.endswith("cost 10.75 (0.25 by estimate); waiting saved 20.00.")
    assert "saved 20.00 by waiting" in printed(inspect.show, waited)
    used = fleet.provider().used
    assert (used.cost, used.estimated, used.saved, used.tokens) == (10.75, 0.25, 20, 1200)


@pytest.mark.parametrize(
    ("model", "cell"),
    [
        ('gpt-6, "new"', 'gpt-6, "new"'),
        ("=1+1", "'=1+1"),
        ("@SUM(A1)", "'@SUM(A1)"),
        ("-2", "'-2"),
        ("007", "'007"),
        ("TRUE", "'TRUE"),
        ("a;=1+1", "a =1+1"),
    ],
)
def test_a_spreadsheet_takes_a_name_as_text(fleet, service, capsys, model, cell):
    pay(fleet, "0.000001", model, 1234)
    spend.spend(by="model", as_csv=True)
    assert [row[:6] for row in csv.reader(io.StringIO(capsys.readouterr().out))] == [
        ["model", "cost", "estimated", "saved", "tokens", "calls"],
        [cell, "0.000001", "0.00", "0.00", "1234", "0"],
    ]


@pytest.mark.parametrize(
    ("budgeted", "spenders", "has_more"),
    [
        ([], ["default"], False),
        ([], ["acme"], True),
        (["acme"], ["acme", "default"], False),
        (["*"], range(100), False),
        (["*"], range(101), True),
        (["*"], range(3000), True),
        (range(100), [], False),
        (range(101), [], True),
    ],
)
def test_status_says_when_it_leaves_tenants_out(
    fleet, service, printed, budgeted, spenders, has_more
):
    fleet.apply("".join(f'[tenants."{name}"]\nbudget = {{ daily = 1 }}\n' for name in budgeted))
    charged = {"provider:p": 1} | {f"tenant:{name}": 5 for name in spenders}
    fleet.store.redis.hset(keys.SPENT + "2027-01", mapping=charged)
    assert read_status(fleet.store).has_more_tenants is has_more
    assert any("lowtide spend --by tenant" in line for line in printed(status.status)) is has_more


def test_an_estimate_is_seen_as_one_in_list_and_show(fleet, service, printed):
    reported = pay(fleet, "0.5", tokens=1200, title="told")
    fleet.clock.advance(seconds=1)
    estimated = pay(fleet, None, cost="0.25", title="guessed")
    assert printed(inspect.list_) == [
        "ID STATE PROVIDER AGE COST TOKENS JOB",
        f"{estimated} succeeded p 0s ~0.25 guessed",
        f"{reported} succeeded p 1s 0.50 1,200 told",
    ]
    assert {"cost 0.50 (reported)", "tokens 1,200"} <= set(printed(inspect.show, reported))
    assert "cost 0.25 (estimate)" in printed(inspect.show, estimated)


def test_a_running_job_shows_what_it_has_spent_and_what_its_call_waits_for(fleet, service, printed):
    fleet.apply("[providers.p]\nrequests_per_minute = 1")
    job = fleet.add("looping", cost="1")
    (claim,) = fleet.claim()
    call = {"provider": "p", "account": "default", "tenant": "default", "tokens": 0, "job": job}
    call |= {"execution": claim.execution_id, "terms": {"fixed": 300_000}, "line": "a"}
    policy = {"revision": read_applied(fleet.store).revision}
    fleet.store.run(Script("jobs/admit_calls"), policy | {"calls": [call | {"id": "one"}]})
    used = {"id": "one", "cost": 250_000, "basis": "metered", "tokens": 40, "calls": 1}
    fleet.store.run(Script("jobs/settle_calls"), {"ended": [used], "renewed": [], "reports": []})

    shown = set(printed(inspect.show, job))
    assert {"cost 0.25 so far (metered)", "tokens 40", "calls 1"} <= shown
    assert printed(inspect.why, job) == [f"Job {job} is not waiting: its state is running."]
    fleet.store.run(Script("jobs/admit_calls"), policy | {"calls": [call | {"id": "two"}]})
    headline, reason, *_ = printed(inspect.why, job)
    assert headline == f"Job {job} is running, but one of its calls waits: looping"
    assert reason.startswith("rate ")

    fleet.settle(claim)
    assert "cost 1.00 (0.75 by estimate)" in printed(inspect.show, job)
    assert make_report(service, None, UTC).total.estimated == Decimal("0.75")
