"""Fleets in mid-work. Each snapshot has what its release said of it, and did with it next."""

import json
import os
import re
from collections import Counter
from contextlib import closing
from dataclasses import asdict
from datetime import timedelta
from decimal import Decimal

import pytest

from lowtide.admission.scope import Scope
from lowtide.admission.spending import read_spending
from lowtide.dispatcher.daemon import Dispatcher
from lowtide.dispatcher.health import read_health
from lowtide.dispatcher.receipts.delivery import Delivery
from lowtide.dispatcher.router.inbox import Inbox
from lowtide.doctor.books import check_counters
from lowtide.host.settings import load_settings
from lowtide.jobs.control import control
from lowtide.jobs.control.resume import resume
from lowtide.jobs.model.session import Session, name_host
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.batches import Tally, list_batches, read_results
from lowtide.jobs.query.events import Ended, read_events
from lowtide.jobs.query.records import ENDED, fetch_many
from lowtide.jobs.query.selection import list_jobs
from lowtide.jobs.query.status import read_status
from lowtide.jobs.worker.claims import Claimer
from lowtide.jobs.worker.settlement import settle_call
from lowtide.jobs.worker.spool import Spool
from lowtide.migrate.fenced import FencedStore
from lowtide.service import Service
from lowtide.store import Script, keys
from tests.migrate.conftest import FULL, contents

PROVIDERS = ("p", "q", "r", "m", "agents", "todo")


@pytest.fixture
def migrated(load, migrate, fleet, clock, tmp_path):
    def migrated(name):
        head = load(name)
        clock.advance(minutes=1)
        migrate()
        fleet.claimer = Claimer("a newer worker", host=name_host(tmp_path / "home"))
        return head

    return migrated


def measures_of(used):
    """Those that a release kept: it did not split tokens by their kind."""
    return {name: amount for name, amount in asdict(used).items() if "_tokens" not in name}


def assert_says_the_same(said, store, clock):
    """As `said` in make_snapshot.py. The money is compared as text, and so to the millionth."""
    days = [clock.now.date() - timedelta(days=n) for n in range(4)]
    found = {
        "jobs": {
            job.id: [job.state, job.receipt and job.receipt.cost]
            for job in fetch_many(store, list(said["jobs"]))
        },
        "budgets": {
            f"{s.scope} {s.period}": [s.spent, s.reserved]
            for provider in read_status(store).providers
            for s in provider.spending
        },
        "spending": {
            by: {
                str(name): measures_of(used)
                for name, used in read_spending(store, days, by).items()
            }
            for by in ("provider", "tenant", "handler", "model", "day")
        },
        "batches": {b.name: [b.rows, b.states, b.cost] for b in list_batches(store, 9)},
    }
    found = json.loads(json.dumps(found, default=str))
    for part in said.keys() - {"spending"}:
        assert found[part] == said[part]
    for by, groups in said.get("spending", {}).items():
        assert found["spending"][by] == groups
    # The first release had no `spend`, but its budgets say what that must show.
    spent = {scope: Decimal(amounts[0]) for scope, amounts in said["budgets"].items()}
    for by, groups in found["spending"].items():
        total = sum(Decimal(used["cost"]) for used in groups.values())
        assert total == sum(cost for name, cost in spent.items() if name.endswith("monthly")), by
    assert [f.detail for f in check_counters(store, repair=False) if f.level != "ok"] == []


def play_on(fleet, home):
    """As make_snapshot.py did with the release. Returns the order of the jobs."""
    store, order = fleet.store, {}
    store.run(*settle_call(Spool(home).left_by_others()))
    for step in ("at once", "after a resume", "on the next day"):
        if step == "after a resume":
            resume(store, Scope.of(tenant="acme"))
        fleet.clock.advance(days=step == "on the next day")
        fleet.pass_time(40)
        for provider in PROVIDERS:
            while claims := fleet.claim(1, [provider]):
                order.setdefault(f"{provider} {step}", []).append(claims[0].job_id)
                fleet.settle(claims[0], cost="0.01")
    return order


@pytest.mark.parametrize("name", FULL)
def test_it_reads_and_goes_on_as_under_its_release(name, migrated, fleet, store, clock, tmp_path):
    head = migrated(name)
    assert_says_the_same(head["said"], store, clock)
    assert {job.id for job in list_jobs(store)} == head["said"]["jobs"].keys()
    old_keys = "lowtide:(holdings|aftercare|channel|group|ready|parked|aside:|usage|migr|unind)"
    assert [key for key in contents(store.redis) if re.match(old_keys, key)] == []
    before = read_events(store, "0", 1000)

    assert play_on(fleet, tmp_path / "home") == head["order"]
    if name == "mixed":  # Its release charged the jobs that format 1 had started to no handler.
        del head["said_at_the_end"]["spending"]["handler"]
    assert_says_the_same(head["said_at_the_end"], store, clock)

    for job in list_jobs(store, "waiting"):  # They lack a handler, a review or a budget.
        control.cancel(store, job.id)
    since = read_events(store, before[-1].id, 1000)
    open_before = [job for job, (state, _) in head["said"]["jobs"].items() if state not in ENDED]
    ends = Counter(event.receipt.job_id for event in since if isinstance(event, Ended))
    assert ends == Counter([*open_before, "lost-and-spooled"])  # Its late outcome corrects it.
    # One for each of: the jobs that were added together, the poll, and the batch if there is one.
    assert sum(isinstance(event, Tally) for event in since) == 2 + len(list_batches(store, 9))
    kept = re.compile("rq:worker|lowtide:(source|destination|router|schedules|branches|unrev)")
    assert [key for key in fleet.leaks() if not kept.match(key)] == []


class Killed(BaseException):
    pass


@pytest.mark.parametrize("name", [*FULL, "format-1", "format-2"])
def test_killed_after_any_script_it_ends_the_same(name, load, migrate, store, clock, monkeypatch):
    def result():
        # A job whose text is changed gets a random token, and a ledger has random ids.
        found = {k: re.sub(rb"lt_token=\w+", b"", v) for k, v in contents(store.redis).items()}
        found.pop("lowtide:source:todo:version")
        ledger = re.sub(rb"\b[0-9a-f]{16}\b", b"", found["lowtide:source:todo:ledger"])
        return found | {"lowtide:source:todo:ledger": sorted(ledger.split(b"|"))}

    def run_and_count(self, *arguments):
        nonlocal scripts_left
        reply = run(self, *arguments)
        if (scripts_left := scripts_left - 1) == 0:
            raise Killed
        return reply

    load(name)
    clock.advance(minutes=1)
    saved = [(key, store.redis.pttl(key), store.redis.dump(key)) for key in store.redis.keys("*")]
    run, scripts_left = FencedStore.run, 0
    monkeypatch.setattr(FencedStore, "run", run_and_count)
    migrate()
    whole, scripts = result(), -scripts_left
    assert scripts > 20
    for killed_after in range(1, scripts + 1):
        with store.redis.pipeline(transaction=False) as pipeline:
            pipeline.flushall()
            for key, left_ms, value in saved:
                pipeline.restore(key, max(left_ms, 0), value)
            pipeline.execute()
        scripts_left = killed_after
        with pytest.raises(Killed):
            migrate()
        migrate()
        assert result() == whole, f"killed after script {killed_after}"


@pytest.mark.parametrize("name", FULL)
def test_the_dispatcher_finds_its_receipts_messages_and_list(name, migrated, store, tmp_path):
    migrated(name)
    health = read_health(store)
    (notify,) = (destination for destination in health.channels if destination.undelivered)
    sent = []

    class Listener:
        name, send = notify.name, sent.append
        ready, compose = (lambda _: True), (lambda _, event: None)

    Delivery(store, Listener()).flush()
    assert len(sent) == notify.undelivered > 5
    assert [schedule.name for schedule in health.schedules] == ["minutely"] * (name == "full-2")
    assert [entry.message.text for entry in Inbox(store).due("chat")] == ["new 消息"]
    assert len(Inbox(store).training_rows()) == 1

    jobs = {job.id for job in list_jobs(store)}
    settings = load_settings(tmp_path / "lowtide.toml").dispatcher
    with closing(Dispatcher(store, settings, timezone="UTC")) as dispatcher:
        assert dispatcher.run_once() == []
    assert {job.id for job in list_jobs(store)} == jobs
    (source,) = read_health(store).sources
    new = {"waiting": 3} if name == "full-2" else {"waiting": 2, "held": 1}
    assert source.counts == {"closed": 1, "failed": 1, "running": 1, "later": 1} | new


@pytest.mark.parametrize("name", FULL)
def test_an_old_charge_can_be_corrected_where_it_fell(name, migrated, store, clock):
    migrated(name)
    yesterday = [clock.now.date() - timedelta(days=1)]
    control.correct(store, "yesterday", cost=Decimal("0.02"), by="ann")
    for by in ("provider", "tenant", "handler", "model"):
        assert [u.cost for u in read_spending(store, yesterday, by).values()] == [Decimal("0.02")]
    assert [f.level for f in check_counters(store, repair=False)] == ["ok"]


def test_branches_sessions_rows_and_calls_go_on(migrated, fleet, store, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    migrated("full-2")
    review = Service(store, FleetPolicy()).review
    assert b"+mended" in review.diff("branched")
    review.keep("branched")
    assert (tmp_path / "shop/shop.txt").read_text() == "mended\n"
    assert "unreviewed" in [claim.job_id for claim in fleet.claim(1, ["p"]) + fleet.claim(1, ["p"])]

    (parked,) = fleet.claim(1, ["agents"])
    session = Session.parse(parked.job.session)
    assert (session.id, session.handler, session.totals.cost) == ("parked", "code", 0.5)
    assert (tmp_path / "home/workspaces/parked/notes.txt").parent.samefile(session.workspace)
    assert next((r.row, r.result) for r in read_results(store, "nightly")) == ({"sku": 0}, "first")

    ends = [{"id": "lost", "cost": 7, "calls": 1}, {"id": "in-flight", "cost": 11, "calls": 1}]
    store.run(Script("jobs/settle_calls"), {"ended": ends, "renewed": [], "reports": []})
    spent = int(store.redis.hget(f"{keys.SPENT}{fleet.clock.now.date()}", "provider:m"))
    assert spent == 133_334 + 7 + 11
    assert fleet.job("called").receipt.cost == Decimal("0.033340")
    assert [f.level for f in check_counters(store, repair=False)] == ["ok"]
