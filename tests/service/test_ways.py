"""What people see of the cheaper ways: before they add, and after they have paid."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from lowtide.cli.fleet import spend
from lowtide.cli.fleet.report import report_lines
from lowtide.cli.jobs import add, batch
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.status import read_status
from lowtide.jobs.submit.enqueue import NewBatch
from lowtide.service import Service
from lowtide.service.preview import preview
from lowtide.service.report import make_report
from lowtide.web.metrics import Exporter
from tests.support.calls import admit, end

NOON = datetime(2027, 1, 4, 12, tzinfo=UTC)
POLICY = """
timezone = "UTC"
[handlers.ask]
kind = "llm"
provider = "p"
model = "gpt-5"
cost = 2
[providers.p]
api = "openai"
qps = 1
"""
TIERS = "tiers = { batch = 0.5, flex = 0.6 }"


@pytest.fixture
def service(fleet, monkeypatch):
    fleet.clock.set(NOON)
    fleet.apply(POLICY + TIERS)
    service = Service(fleet.store, FleetPolicy())
    for module in (batch, spend):
        monkeypatch.setattr(module, "open_service", lambda: service)
    return service


def rows(**options):
    return [JobRequest(target="ask", args=[str(n)], **options) for n in range(5)]


def ways(service, **options):
    return {way.name: way for way in preview(service, rows(**options), NewBatch()).ways}


def lines(capsys):
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(
    ("by", "taken"), [("12h", "batch"), ("45m", "flex"), ("10m", "standard"), (None, "standard")]
)
def test_a_dry_run_quotes_each_way_and_marks_the_one_that_is_taken(service, by, taken):
    found = ways(service, by=by)

    assert {name: way.cost for name, way in found.items()} == {
        "batch": 5,
        "flex": 6,
        "standard": 10,
    }
    assert [name for name, way in found.items() if way.is_taken] == [taken]
    assert found["standard"].finishes_at < NOON + timedelta(seconds=5)


@pytest.mark.parametrize(("budget", "is_short"), [(6, False), (4, True)])
def test_a_dry_run_goes_by_the_cost_and_the_end_of_the_way_taken(service, capsys, budget, is_short):
    add._show_preview(service, rows(by="12h"), NewBatch(budget=Decimal(budget)), None, False)
    said = " ".join(lines(capsys))

    assert "Estimated cost: 5.00, against 10.00 at the standard price." in said
    assert ("would hold some back" in said) == is_short
    assert "Estimated end: 23:30 (in 11h 30m), limited by the wait for a provider batch" in said


@pytest.mark.parametrize(
    ("by", "budget", "most", "has_waves"),
    [("12h", 10, "10.24", True), ("12h", 11, "10.24", False), (None, 10, "20.48", False)],
)
def test_a_dry_run_tells_what_long_answers_would_cost(
    service, fleet, capsys, by, budget, most, has_waves
):
    fleet.apply(POLICY.replace("cost = 2", "") + TIERS + "\nprice = { input = 0, output = 1000 }")
    add._show_preview(service, rows(by=by), NewBatch(budget=Decimal(budget)), None, False)
    said = " ".join(lines(capsys))

    assert f"If each took its `max_tokens`, it would be {most}." in said
    assert ("in waves" in said) == has_waves
    assert preview(service, rows(by=by, cost="1"), NewBatch()).cost_at_max_tokens is None


def test_a_dry_run_rounds_its_total_as_it_rounds_the_way_taken(service):
    found = preview(service, rows(by="12h", cost="0.000001"), NewBatch())
    assert [way.cost for way in found.ways if way.is_taken] == [found.likely_cost]


@pytest.mark.parametrize(("is_terminal", "ids"), [(True, 0), (False, 5)])
def test_the_ids_of_a_files_jobs_go_only_to_a_script(
    service, capsys, monkeypatch, is_terminal, ids
):
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    add._add_rows(service, rows(batch="b"), NewBatch(), wait=False, as_json=False)
    said = capsys.readouterr()

    assert len(said.out.split()) == ids
    assert "Added 5 jobs." in said.err


@pytest.mark.parametrize(("by", "cost"), [("12h", 5), ("45m", 6), ("10m", 10), (None, 10)])
def test_a_new_batch_is_projected_at_the_price_of_its_way(service, by, cost):
    service.batches.add(rows(by=by, batch="b"), NewBatch())
    assert service.batches.read("b").projected_cost == cost


@pytest.mark.parametrize(("by", "left"), [("12:01", 1), ("2h", 120)])
def test_all_rows_count_their_by_from_one_moment(service, fleet, store, by, left):
    class SlowRows:
        def __iter__(self):
            for row in rows(by=by):
                yield row
                fleet.clock.advance(seconds=60)

    added = service.batches.add(SlowRows(), NewBatch())
    stored = {int(store.redis.hget(f"rq:job:{job.id}", "lt_by")) for job in added}
    assert stored == {(NOON + timedelta(minutes=left)).timestamp() * 1000}


def test_a_provider_without_tiers_is_quoted_with_what_to_set(service, fleet, capsys):
    fleet.apply(POLICY)
    found = ways(service, by="12h")["batch"]
    assert (found.cost, found.is_taken) == (5, False)
    assert found.finishes_at == NOON + timedelta(hours=11, minutes=30)
    assert found.needs == "tiers = { batch = 0.5 } for provider p"

    add._show_preview(service, rows(), NewBatch(), None, as_json=False)
    assert any(line.startswith("ask batch 5.00 (50%) by") for line in lines(capsys))


def test_a_peak_is_quoted_beside_waiting_it_out(service, fleet):
    fleet.apply(POLICY + 'peak = { windows = ["09:00-18:00"] }\nprice = { peak_ratio = 3 }')
    found = ways(service)

    assert (found["off peak"].cost, found["off peak"].finishes_at.hour) == (10, 18)
    assert (found["standard"].cost, found["standard"].finishes_at.hour) == (30, 12)
    assert found["off peak"].is_taken


def test_tiers_savings_and_kinds_of_tokens_show_everywhere(service, fleet, store, capsys):
    service.batches.add([fleet.request(batch="b")], NewBatch())
    (claim,) = fleet.claim()
    kinds = {"input_tokens": 70, "output_tokens": 30}
    for name, cost, more in [("a", 1, {"tier": "flex", "saved": 1e6}), ("b", 2, {})]:
        admit(store, name, cost, claim, model="m")
        end(store, name, cost, tokens=100, kinds=kinds, **more)
    fleet.settle(claim, cost="0")

    assert service.batches.read("b").tiers == {"standard": Decimal(2), "flex": Decimal(1)}
    batch.batch("b")
    assert {"tiers 2.00 standard, 1.00 flex", "saved 1.00"} <= {*lines(capsys)}
    spend.spend(by=["model", "tier"])
    assert lines(capsys)[1:] == [
        "MODEL TIER COST ESTIMATED SAVED TOKENS CALLS INPUT OUTPUT",
        "m standard 2.00 0.00 0.00 100 1 70 30",
        "m flex 1.00 0.00 1.00 100 1 70 30",
        "Total 3.00 0.00 1.00 200 2 140 60",
    ]
    headline = next(report_lines(make_report(service, "1h", UTC)))
    assert headline.endswith("by tier 2.00 standard, 1.00 flex; waiting saved 1.00.")
    metrics = Exporter(store).scrape().decode()
    assert 'lowtide_tier_cost_total{provider="p",tier="flex"} 1.0' in metrics
    assert 'lowtide_tier_cost_total{provider="p",tier="standard"} 2.0' in metrics


def test_a_job_is_at_risk_from_shortly_before_its_by_until_it_ends(service, fleet, store):
    def at_risk_after(**passed):
        fleet.clock.advance(**passed)
        return read_status(store).at_risk

    fleet.apply()
    for by in ("8m", "2h", None):
        fleet.add(by=by)

    assert [at_risk_after(minutes=n) for n in (5, 2, 97, 2)] == [0, 1, 1, 2]
    assert "lowtide_at_risk_jobs 2.0" in Exporter(store).scrape().decode()
    fleet.drain()
    assert (at_risk_after(minutes=0), fleet.leaks()) == (0, [])

    store.redis.delete(f"rq:job:{fleet.add(by='8m')}")
    fleet.drain()
    assert at_risk_after(minutes=10) == 0
