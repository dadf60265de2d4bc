from datetime import UTC, datetime

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lowtide.admission.pause import pause
from lowtide.admission.scope import Scope
from lowtide.jobs.model.outcome import Hold
from lowtide.store import Store
from lowtide.web.metrics import MOST_SCOPES, Exporter
from tests.support.scenes import busy_morning, report_worker


def scrape(store):
    """Samples by their name without the prefix, followed by their labels' values in label order."""
    families = text_string_to_metric_families(Exporter(store).scrape().decode())
    samples = [sample for family in families for sample in family.samples]
    found = {
        " ".join([s.name.removeprefix("lowtide_"), *map(s.labels.get, sorted(s.labels))]): s.value
        for s in samples
    }
    assert len(found) == len(samples), "Prometheus refuses a scrape that repeats a series"
    return found


def test_the_metrics_describe_the_fleet(fleet, store, clock, tmp_path):
    busy_morning(fleet, tmp_path)
    expected = {
        "redis_up": 1,
        "policy_ok": 1,
        "backlog_jobs deepseek peak": 125,
        "backlog_jobs deepseek behind": 0,
        "backlog_jobs claude concurrency": 1,
        "backlog_jobs ocr paused": 38,
        "running_jobs claude": 2,
        "tracking_jobs claude": 0,
        "unknown_jobs": 1,
        "needs_person_jobs": 1,
        "launches_total claude": 5,
        "outcomes_total succeeded claude": 2,
        "outcomes_total unknown claude": 1,
        "run_duration_seconds_bucket 900 deepseek": 0,
        "run_duration_seconds_bucket 1800 deepseek": 2,
        "run_duration_seconds_sum deepseek": 2 * 23 * 60,
        "wait_duration_seconds_count deepseek": 2,
        "paused  global": 0,
        "paused claude provider": 0,
        "paused ocr provider": 1,
        "pause_age_seconds ocr provider": 12 * 60,
        "breaker_open ocr": 0,
        "peak deepseek": 1,
        "peak_change_timestamp_seconds deepseek": datetime(2027, 1, 4, 4, tzinfo=UTC).timestamp(),
        "spent claude daily provider": 5.75,
        "reserved claude daily provider": 1,
        "budget claude daily provider": 10,
        "cost_total claude": 5.75,
        "estimated_cost_total claude": 0.5,
        "saved_total claude": 0,
        "workers": 1,
        "slots busy": 2,
        "slots idle": 6,
        "provider_slots claude idle": 6,
        "run_duration_seconds_bucket 2.5 deepseek": 0,
        "source_last_success_timestamp_seconds todo": clock.now.timestamp(),
        "source_interval_seconds todo": 2,
        "triage_received_total chat": 4,
        "triage_waiting_messages chat": 1,
        "triage_verdicts_total chat dropped": 2,
        "triage_verdicts_total chat accepted": 0,
        "undelivered_receipts source:todo": 0,
    }
    found = scrape(store)
    assert {name: found.get(name) for name in expected} == expected


def test_waiting_for_the_cheap_hours_never_counts_as_age(fleet, store, clock):
    fleet.apply('[providers.p]\npeak = { windows = ["09:00-18:00"] }')
    fleet.add()
    clock.advance(hours=6, seconds=-1)
    fleet.sweeper.sweep()
    assert scrape(store)["runnable_age_seconds p"] == 0
    clock.advance(seconds=60)
    report_worker(store)
    found = scrape(store)
    assert (found["backlog_jobs p behind"], found["runnable_age_seconds p"]) == (1, 60)


def test_holds_breakers_and_a_lost_policy_show(fleet, store):
    fleet.apply("[providers.p]\nbreaker = { min_jobs = 1 }\n[providers.q]")
    fleet.add()
    fleet.settle(fleet.claim()[0], "failed")
    fleet.add(provider="q")
    fleet.settle(fleet.claim()[0], "put_back", hold=Hold("rate_limited"))
    found = scrape(store)
    assert (found["breaker_open p"], found["held p provider"], found["held q provider"]) == (
        1,
        0,
        1,
    )
    store.redis.delete("lowtide:policy")
    found = scrape(store)
    assert (found["policy_ok"], found["backlog_jobs q no_policy"]) == (0, 1)


def test_a_second_or_restarted_exporter_gives_the_same_numbers(fleet, server, clock, tmp_path):
    busy_morning(fleet, tmp_path)
    running = Exporter(fleet.store)
    assert (
        running.scrape() == running.scrape() == Exporter(Store.connect(server.url, clock)).scrape()
    )


def test_without_redis_the_backlog_is_absent_not_zero(fleet, store, server):
    fleet.apply()
    server.kill()
    assert scrape(store) == {"redis_up": 0}
    server.start()
    assert scrape(store)["redis_up"] == 1


def test_a_scrape_costs_the_same_whatever_the_backlog(fleet, store):
    def commands_in_a_scrape():
        scrape(store)  # loads the script
        store.redis.config_resetstat()
        series = len(scrape(store))
        return series, {
            name: used["calls"] for name, used in store.redis.info("commandstats").items()
        }

    fleet.apply()
    fleet.add_many(5, tenant="first")
    few = commands_in_a_scrape()
    fleet.enqueuer.enqueue([fleet.request(tenant=f"t{n % 200}") for n in range(2000)])
    assert commands_in_a_scrape() == few


@pytest.mark.parametrize("key", [b"deepseek", b"global:x", b"tenant:\xff", b'tenant:a"b', b""])
def test_a_key_that_is_no_pause_makes_no_series(fleet, store, key):
    fleet.apply()
    before = scrape(store)
    store.redis.set(b"lowtide:pause:" + key, "x")
    assert scrape(store) == before


def test_paused_tenants_are_listed_up_to_a_bound(fleet, store):
    fleet.apply()
    for number in range(3 * MOST_SCOPES):
        pause(store, Scope.of(tenant=f"t{number}"))
    pause(store, Scope.of("p"))
    found = scrape(store)
    assert sum(name.startswith("paused t") for name in found) == MOST_SCOPES
    assert found["paused p provider"] == 1


def test_a_late_report_refunds_the_estimate_that_it_replaces(fleet, store):
    fleet.apply('lease = "2s"\n[providers.p]')
    fleet.add(cost="1")
    (claim,) = fleet.claim()
    fleet.pass_time(4)
    fleet.settle(claim, cost="0.75")

    found = scrape(store)
    assert found["cost_total p"] - found["refunded_total p"] == 0.75
    assert found["estimated_cost_total p"] == found["estimated_refunded_total p"] == 1
