"""Batches: their counts, cost, budget, results and keeping."""

import csv
import json
import math
from datetime import UTC, timedelta
from decimal import Decimal

import pytest
from rq import Queue
from rq.group import Group

from lowtide import LowtideError, UsageError
from lowtide.cli.fleet.status import status as show_status
from lowtide.dispatcher.receipts.notify import NotifyDestination
from lowtide.files.results import save
from lowtide.jobs.control.control import retry
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.batches import NoSuchBatch, Tally
from lowtide.jobs.query.events import read_events
from lowtide.jobs.submit.enqueue import NewBatch
from lowtide.jobs.upkeep.repair import check_books
from lowtide.service import Service
from lowtide.service.preview import preview
from lowtide.service.report import make_report
from tests.support.dump import count_writes

BATCH_KEYS = ("lowtide:batch*", "lowtide:rows:*", "lowtide:borrowed:*", "lowtide:shared:*")


@pytest.fixture
def service(fleet):
    fleet.apply()
    return Service(fleet.store, FleetPolicy())


@pytest.fixture
def add(service, fleet):
    def add(numbers, settings=None, keyed=False, **options):
        requests = [
            fleet.request(str(n), row={"n": n}, key=str(n) if keyed else None, **options)
            for n in numbers
        ]
        return service.batches.add(requests, settings or NewBatch())[0].batch

    return add


def column(service, name, heading):
    return [row[heading] for row in service.batches.results(name).rows]


def tallies(store):
    return [event.counts for event in read_events(store, count=999) if isinstance(event, Tally)]


def traces(store):
    patterns = (*BATCH_KEYS, "rq:group*", "lowtide:index:* batch *", "rq:job:*")
    return [key for pattern in patterns for key in store.redis.keys(pattern)]


@pytest.mark.parametrize("retry_in_ms", [None, 1000])
def test_the_projection_takes_a_retry_for_one_more_attempt(service, fleet, store, add, retry_in_ms):
    name = add(range(12), cost="0.1")
    claims = fleet.claim()
    for claim in claims[:6]:
        fleet.settle(claim, cost="0.1")
    for claim in claims[6:]:
        if fleet.settle(claim, "failed", cost="0.1", retry_in_ms=retry_in_ms) == "failed":
            retry(store, claim.job_id)
    assert service.batches.read(name).projected_cost == Decimal("1.8")


def test_counts_cost_and_results_follow_the_jobs(service, fleet, store, add):
    name = add(range(40), cost="0.5")
    assert service.batches.read(name).projected_cost == 20
    claims = fleet.claim(10)
    for claim in reversed(claims[1:]):
        fleet.settle(claim, cost="1", result_json=claim.job.title)
    fleet.settle(claims[0], "failed", cost="1", error="no")
    status = service.batches.read(name)
    assert (status.total, status.ended, status.cost, status.projected_cost) == (40, 10, 10, 40)
    assert list(service.batches.results(name).rows)[:2] == [
        {"n": 0, "state": "failed", "result": None, "error": "no", "cost": 1},
        {"n": 1, "state": "succeeded", "result": 1, "error": None, "cost": 1},
    ]
    assert fleet.job(claims[0].job_id).receipt.batch == name
    assert len(Group.fetch(name, store.redis).get_jobs()) == 40
    fleet.drain()
    assert tallies(store) == [{"succeeded": 39, "failed": 1}]

    assert service.changes.retry({"batch": name}).make().changed == 1
    assert not service.batches.read(name).has_ended
    fleet.drain()
    service.jobs.correct(claims[1].job_id, "0.25", None)
    status = service.batches.read(name)
    assert (status.has_ended, status.states["succeeded"]) == (True, 40)
    assert status.cost == sum(column(service, name, "cost")) == Decimal("24.75")
    assert fleet.leaks() == check_books(store).miscounts == []


def test_the_time_left_follows_the_pace_of_the_latest_ends(service, fleet, add):
    name = add(range(15))
    assert service.batches.read(name).time_left is None
    fleet.clock.advance(hours=8)  # as for the cheap hours
    for _ in range(5):
        fleet.clock.advance(seconds=6)
        fleet.settle(fleet.claim(1)[0])
    assert service.batches.read(name).time_left == timedelta(minutes=1)


def test_a_budget_holds_its_batch_alone_until_it_is_raised(service, fleet, add):
    add(range(30), NewBatch(Decimal(2)), batch="b", cost="1")
    fleet.add("other")
    assert fleet.drain() == ["0", "1", "other"]
    reason = fleet.why(service.batches.read("b").first_waiting)["budget"]
    assert "the budget of batch b is 2.00, of which 2.00 is spent" in reason.detail
    assert reason.fix == "lowtide batch b --budget AMOUNT"
    assert reason.fix in [need.next for need in make_report(service, "1h", UTC).needs_you]
    service.batches.set_budget("b", 25)
    assert fleet.drain() == [str(n) for n in range(2, 25)]
    service.jobs.correct(
        service.jobs.page({"state": "succeeded", "batch": "b"}, 1).jobs[0].id, 0, None
    )
    assert fleet.drain() == ["25"]
    add([30], NewBatch(Decimal(27)), batch="b", cost="1")
    assert fleet.drain() == ["26", "27"]
    assert check_books(fleet.store).miscounts == []
    with pytest.raises(UsageError, match="needs an estimate, since its batch has a budget"):
        add([1], NewBatch(Decimal(2)))
    with pytest.raises(LowtideError, match="without a name or a budget"):
        service.batches.set_budget(add([1]), 5)


def test_status_names_a_batch_that_has_used_its_budget(service, fleet, add, monkeypatch, capsys):
    monkeypatch.setattr("lowtide.cli.fleet.status.open_service", lambda: service)
    add(range(5), NewBatch(Decimal(2)), batch="b", cost="1")
    show_status()
    assert "Needs you" not in capsys.readouterr().out
    fleet.drain()
    show_status()
    said = " ".join(capsys.readouterr().out.split())
    assert "batch b has used its budget, with 3 jobs waiting: `lowtide batch b --budget" in said


def test_a_batch_that_waits_for_reserved_money_asks_for_no_more(service, fleet, add):
    add(range(3), NewBatch(Decimal(2)), batch="b", cost="1")
    fleet.claim(3)
    reason = service.batches.held_by(service.batches.read("b"))
    assert reason.detail.endswith("the next job needs 1.00, so it waits for those under way")
    assert reason.fix is None


def test_an_estimate_of_nothing_counts_as_an_estimate(fleet, add):
    add(range(3), NewBatch(Decimal(2)), batch="b", cost="0")
    assert fleet.drain() == ["0", "1", "2"]


def test_a_job_that_would_fit_says_that_it_waits_behind_one_that_does_not(service, fleet, add):
    for cost in ("2", "2", "0.5"):
        add([cost], NewBatch(Decimal(2)), batch="b", cost=cost)
        fleet.clock.advance(seconds=1)
    (claim,) = fleet.claim()
    fleet.settle(claim, cost="1")
    assert fleet.drain() == []
    cheap = service.jobs.page({"state": "waiting"}, 1).jobs[0]
    assert (cheap.title, fleet.why(cheap.id)["budget"].fix) == (
        "0.5",
        "lowtide batch b --budget AMOUNT",
    )


def test_the_time_left_leaves_out_a_wait_for_the_budget(service, fleet, add):
    add(range(15), NewBatch(Decimal(3)), batch="b", cost="1")
    fleet.drain()
    fleet.clock.advance(hours=8)
    assert service.batches.set_budget("b", 15).time_left is None
    for _ in range(2):
        fleet.clock.advance(seconds=6)
        fleet.settle(fleet.claim(1)[0])
    assert service.batches.read("b").time_left == timedelta(minutes=1)


def test_a_change_refuses_a_mistyped_batch(service, add):
    add([0], batch="reviews")
    assert service.changes.retry({"batch": "reviews"}).count == 0
    with pytest.raises(NoSuchBatch):
        service.changes.cancel({"batch": "revews"})


def test_a_child_joins_its_parents_batch_but_is_no_row(service, fleet, add):
    add([0], NewBatch(Decimal(2)), batch="b", cost="1")
    (claim,) = fleet.claim()
    asker = {"job": claim.job_id, "execution": claim.execution_id}
    for title in "xy":
        fleet.enqueuer.enqueue([fleet.request(title, cost="1")], parent=asker)
    fleet.settle(claim)
    assert fleet.drain() == ["x"]
    status = service.batches.read("b")
    assert (status.rows, status.total, status.cost) == (1, 3, 2)


def test_one_notification_for_each_time_that_it_ends(service, fleet, store, add):
    add(range(5), NewBatch(notify_once=True), batch="b")
    fleet.settle(fleet.claim(1)[0], "failed")
    fleet.drain()
    service.changes.retry({"batch": "b"}).make()
    fleet.drain()
    destination = NotifyDestination("json://127.0.0.1:9", ["start", "end"])
    messages = filter(None, map(destination.compose, read_events(store)))
    assert [it["body"] for it in messages] == [
        "4 succeeded, 1 failed\nbatch b",
        "5 succeeded\nbatch b",
    ]


def test_one_notification_for_each_budget_that_runs_out(service, fleet, store, add):
    add(range(5), NewBatch(Decimal(1), notify_once=True), batch="b", cost="1")
    for budget in (1, 1, 3):
        service.batches.set_budget("b", budget)
        fleet.drain()
    destination = NotifyDestination("json://127.0.0.1:9", ["end"])
    first, second = filter(None, map(destination.compose, read_events(store)))
    assert first["title"] == "on hold (needs you): batch b"
    assert "is 3.00, of which 3.00 is spent" in second["body"]
    assert second["body"].endswith("To raise it, run: lowtide batch b --budget AMOUNT")


def test_rows_with_known_keys_are_answered_by_their_jobs_and_added_once(service, fleet, add):
    add([1], keyed=True)
    fleet.drain()
    for _ in range(2):
        add([0, 1, 2, 0], keyed=True, batch="b")
    add([2, 3], keyed=True, batch="b")
    assert column(service, "b", "n") == [0, 1, 2, 0, 3]
    assert column(service, "b", "state")[:2] == ["waiting", "succeeded"]
    status = service.batches.read("b")
    assert (status.total, status.ended) == (4, 1)


def test_a_piece_that_is_sent_twice_adds_its_rows_once(service, store, add, monkeypatch):
    run = store.run
    monkeypatch.setattr(store, "run", lambda *call: [run(*call), run(*call)][1])
    assert column(service, add(range(40)), "n") == list(range(40))


def test_a_batch_outlives_max_ended_jobs(service, fleet, store, add):
    fleet.apply("max_ended_jobs = 5\n[providers.p]")
    add(range(50), batch="kept", keyed=True)
    for numbers in ([1, 2], range(8)):
        name = add(numbers)
    while claims := fleet.claim(1):
        fleet.clock.advance(seconds=1)
        fleet.settle(claims[0], result_json="7")
    fleet.sweeper.catch_up()
    assert column(service, "kept", "result") == [7] * 50
    assert len(service.jobs.page({"batch": "kept"}, None).jobs) == 50
    assert column(service, name, "state") == ["succeeded"] * 8
    assert sorted(it.total for it in service.batches.latest(9)) == [2, 8, 50]
    assert check_books(store).strays == []
    fleet.clock.advance(days=8)
    fleet.sweeper.catch_up()
    assert traces(store) == []
    assert all(store.redis.ttl(key) > 0 for key in store.redis.keys("lowtide:key:*"))


def test_a_batch_is_kept_and_not_deleted_while_a_job_is_open(service, fleet, store, add):
    add(range(45), batch="b")
    fleet.settle(fleet.claim(1)[0])
    fleet.clock.advance(days=8)
    fleet.sweeper.catch_up()
    with pytest.raises(LowtideError, match="have not ended"):
        service.batches.delete("b")
    assert column(service, "b", "state")[0] == "succeeded"
    service.changes.cancel({"batch": "b"}).make()
    service.batches.delete("b")
    assert traces(store) == service.jobs.page({}, None).jobs == []
    with pytest.raises(NoSuchBatch):
        service.batches.read("b")


def test_deleting_a_batch_spares_a_job_whose_work_waits_for_a_person(service, fleet, add):
    add(range(2), batch="b")
    kept, other = fleet.claim()
    fleet.settle(kept, "failed", needs_person=True, details={"workspace": "/somewhere"})
    fleet.settle(other)
    service.batches.delete("b")
    assert [(job.id, job.batch) for job in service.jobs.page({}, None).jobs] == [
        (kept.job_id, None)
    ]


def test_a_job_whose_record_was_lost_does_not_keep_its_batch_open(service, fleet, store, add):
    name = add(range(2))
    store.redis.delete(f"rq:job:{service.batches.read(name).first_waiting}")
    fleet.drain()
    fleet.sweeper.catch_up()
    assert service.batches.read(name).has_ended


def test_what_cannot_be_a_batch_stores_nothing(service, fleet, store, add):
    queue = Queue("default", connection=store.redis)
    Group.create(store.redis, "theirs").enqueue_many(queue, [Queue.prepare_data("os.getpid")])
    with pytest.raises(UsageError, match="stock RQ group"):
        add([1], batch="theirs")
    with pytest.raises(UsageError, match="one name"):
        service.batches.add([fleet.request(batch=name) for name in "ab"], NewBatch())
    assert [key for pattern in BATCH_KEYS for key in store.redis.keys(pattern)] == []


def test_a_dry_run_tells_the_cost_and_the_end_and_writes_nothing(service, fleet, store, add):
    fleet.apply("[providers.p]\nqps = 2\nburst = 1\ndefault_cost = 0.25")
    add([0], keyed=True)
    before = count_writes(store)
    requests = [fleet.request(key=str(n)) for n in range(121)]
    found = preview(service, requests, NewBatch())
    assert (found.jobs, found.duplicates, found.cost, found.limited_by) == (120, 1, 30, "qps")
    assert found.finishes_at == fleet.clock.now + timedelta(minutes=1)
    assert count_writes(store) == before


def test_our_columns_give_way_and_a_spreadsheet_runs_no_formula(service, fleet, tmp_path):
    row = {"State": "Ohio", "=x": "-Infinity", "cost": "@home", "n": "-5"}
    service.batches.add([fleet.request(row=row | {"=x": -math.inf}, batch="b")], NewBatch())
    fleet.settle(fleet.claim()[0], cost="0.5", result_json='"=1+1\\n好"')
    for name in ("out.csv", "out.jsonl"):
        found = service.batches.results("b")
        save(tmp_path / name, found.columns, found.rows)
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        assert file.read(1) == "\ufeff"
        assert list(csv.reader(file)) == [
            ["State", "'=x", "cost", "n", "lowtide_state", "result", "error", "lowtide_cost"],
            ["Ohio", "'-Infinity", "'@home", "-5", "succeeded", "'=1+1\n好", "", "0.50"],
        ]
    ours = {"lowtide_state": "succeeded", "result": "=1+1\n好", "error": None, "lowtide_cost": 0.5}
    assert json.loads((tmp_path / "out.jsonl").read_bytes()) == row | ours


def test_the_api_pages_results_for_operators_only(client_of, add):
    add(range(3), batch="b", provider="p")
    ana, path = client_of("ana"), "/api/v1/batches/b"
    assert ana.post(f"{path}/budget", json={"budget": 2}).json()["budget"] == 2
    assert ana.get(path).json()["states"]["waiting"] == 3
    for offset, numbers, is_complete in [(0, [0, 1], False), (1, [1, 2], True)]:
        page = ana.get(f"{path}/results?limit=2&offset={offset}").json()
        assert ([row["n"] for row in page["rows"]], page["is_complete"]) == (numbers, is_complete)
    assert ana.get(f"{path}x").status_code == 404
    assert client_of("acme").get("/api/v1/jobs?batch=b").json()["jobs"] == []


def test_a_result_with_a_schema_is_also_spread_into_columns(service, fleet):
    fleet.apply("""
        [providers.p]
        api = "openai"
        [handlers.ask]
        kind = "llm"
        provider = "p"
        model = "m"
        schema = { type = "object", properties = { mood = {}, Stars = {} } }
    """)
    requests = [JobRequest(target="ask", args=["x"], row={"stars": n}) for n in (1, 2)]
    name = service.batches.add(requests, NewBatch())[0].batch
    fleet.settle(fleet.claim()[0], result_json='{"mood": "good", "Stars": 5}')

    found = service.batches.results(name)
    assert found.columns[-3:] == ["cost", "mood", "lowtide_Stars"]
    cells = [(row["stars"], row["mood"], row["lowtide_Stars"]) for row in found.rows]
    assert cells == [(1, "good", 5), (2, None, None)]


def test_failed_rows_run_again_in_their_places_with_a_mended_template(service, fleet):
    fleet.apply('[providers.p]\n[handlers.h]\nkind = "command"\nprovider = "p"\nargv = ["cat"]')
    requests = [
        JobRequest(target="h", args=[f"old {n}"], row={"My N": n}, title=title)
        for n, title in enumerate([None, None, "given"], 1)
    ]
    jobs = service.batches.add(requests, NewBatch())
    where = {"batch": jobs[0].batch}
    for claim, state in zip(fleet.claim(), ["failed", "succeeded", "failed"], strict=True):
        fleet.settle(claim, state)

    with pytest.raises(UsageError, match="row 1: the template names `m`, which is no column"):
        service.changes.retry(where, template="new {m}")
    with pytest.raises(UsageError, match="name the batch"):
        service.changes.retry({"state": "failed"}, template="new {my n}")
    assert service.changes.retry(where, template="new {my n}").make().changed == 2

    assert [service.jobs.call(job.id).args for job in jobs] == [["new 1"], ["old 2"], ["new 3"]]
    assert [fleet.job(job.id).title for job in jobs] == ["new 1", "old 2", "given"]
    assert column(service, where["batch"], "state") == ["waiting", "succeeded", "waiting"]
