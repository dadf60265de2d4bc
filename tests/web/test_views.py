"""What the views say, read without a browser."""

import html
import json
import re
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from lowtide.admission.pause import pause
from lowtide.admission.scope import Scope
from lowtide.dispatcher.schedules.scheduler import Scheduler
from lowtide.dispatcher.schedules.settings import ScheduleSettings
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.query.status import read_status
from lowtide.jobs.submit.enqueue import NewBatch
from lowtide.web.pages import glance
from tests.jobs.lua.test_dependencies import FAMILY, asker, spawn, start
from tests.service.test_review import night  # noqa: F401
from tests.support import wait_until
from tests.support.scenes import BUSY_POLICY, report_worker
from tests.web.night import AGENT, add_batch, ask

PATHS = ["/", "/jobs", "/jobs/x", "/add", "/spending", "/tenants", "/schedules", "/audit"]
PATHS += ["/jobs/x/diff", "/branches", "/batches", "/batches/x", "/batches/x/results.csv"]


@pytest.fixture
def ana(client_of):
    return client_of("ana")


@pytest.fixture
def read(ana):
    """The words of a view's section, or of all of it."""

    def read(path="/", section=None, status=200):
        reply = ana.get(path)
        assert reply.status_code == status, reply.text[-9000:]
        opening, end = (
            (f'<section id="{section}">', "</section>") if section else ("<main>", "</main>")
        )
        part = reply.text.split(opening)[1].split(end)[0]
        text = re.sub(r"<[^>]*>", " ", re.sub(r"</?(bdi|b|span class=\"ink[^>]*)>", "", part))
        return " ".join(html.unescape(text).split())

    return read


def test_every_view_is_for_operators(client_of):
    for name, status in [(None, 401), ("acme", 403)]:
        client = client_of(name)
        for path in PATHS + ["/nope"] * (name is None):
            reply = client.get(path)
            assert (reply.status_code, "<h1>Sign in" in reply.text) == (status, True), path


def test_a_wrong_address_is_explained_on_a_page(read):
    assert "'12h', '24h' or '7d'" in read("/?since=ever", status=400)
    assert "days:" in read("/spending?days=100000", status=400)
    assert "There is no job" in read("/jobs/x", status=404)
    assert "There is no batch" in read("/batches/x", status=404)
    assert "Did you mean" in read("/jobs?state=faild", "found")
    for path in ("/jobs/x/y", "/nope", "/apis"):
        assert "This cannot be shown Not Found" in read(path, status=404)


@pytest.mark.parametrize("path", ["/api", "/api/v1/nope", "/api/v2/jobs"])
def test_a_wrong_address_of_the_api_gets_json_even_in_a_browser(ana, path):
    assert ana.get(path, headers={"Accept": "text/html"}).json() == {"error": "Not Found."}


def test_a_wrong_address_of_the_meter_gets_an_error_that_sdks_read(ana):
    reply = ana.get("/meter/p/openai", headers={"Accept": "text/html"})
    assert (reply.status_code, reply.json()["error"]["type"]) == (404, "not_found_error")


def test_failures_show_behind_later_successes_and_across_midnight(read, fleet, clock):
    for state, jobs in [("failed", 4), ("succeeded", 7)]:
        fleet.add_many(jobs)
        for claim in fleet.claim():
            fleet.settle(claim, state, cost="0.5", error="no luck" * (state == "failed"))
        clock.advance(hours=9)
    assert "7 succeeded 4 failed 0 to decide 5.50 spent" in read(section="night")
    assert "4 jobs failed The latest: no luck" in read(section="needs-you")
    assert "7 succeeded 0 failed" in read("/?since=12h", "night")
    assert "Nothing needs you" in read("/?since=12h", "needs-you")


def test_questions_do_not_hide_failures_or_count_as_such(read, fleet):
    fleet.apply(BUSY_POLICY + AGENT)
    fleet.add(provider="ocr")
    fleet.settle(*fleet.claim(), "failed", error="no luck")
    for _ in range(7):
        ask(fleet, "Which one?")
    assert "1 failed and 7 asked 7 to decide" in read(section="night")
    needs = read(section="needs-you")
    assert needs.startswith("Needs you asks Translate the guide Which one?")
    assert "All 7 jobs to decide failed 1 job failed The latest: no luck" in needs


def test_an_answer_goes_to_the_question_that_was_seen_or_nowhere(ana, fleet):
    fleet.apply(BUSY_POLICY + AGENT)
    job = fleet.job(ask(fleet, "Which one?"))

    def answer(version):
        return ana.post(f"/api/v1/jobs/{job.id}/reply", json={"text": "A", "if_version": version})

    assert [answer(version).status_code for version in ("older", job.version)] == [409, 201]
    fleet.settle(*fleet.claim(), "failed", needs_person=True, details={"question": "Delete it?"})
    assert "has just been answered" in answer(job.version).text


def test_a_change_of_many_leaves_what_came_after_the_list(ana, fleet, store, clock):
    fleet.apply()
    seen = {"where": {"provider": "p"}, "as_of": store.now().isoformat()}
    fleet.add_many(2)
    fleet.settle(*fleet.claim(1), "failed")
    clock.advance(seconds=1)
    assert ana.post("/api/v1/jobs/retry", json=seen).json()["changed"] == 1
    for claim in fleet.claim(2)[1:]:
        fleet.settle(claim, "failed")
    fleet.add()
    assert ana.post("/api/v1/jobs/retry", json=seen).json()["matched"] == 0
    assert ana.post("/api/v1/jobs/cancel", json=seen).json()["states"] == {"running": 1}


def test_retrying_the_failed_leaves_an_agent_that_asks(ana, fleet):
    fleet.apply(BUSY_POLICY + AGENT)
    ask(fleet, "Which one?")
    fleet.add(provider="ocr")
    fleet.settle(*fleet.claim(), "failed", needs_person=True)

    def retry(state):
        return ana.post("/api/v1/jobs/retry", json={"where": {"state": state}}).json()["changed"]

    assert [retry(state) for state in ("failed", "failed", "needs_person")] == [1, 0, 1]


def test_every_list_says_why_a_job_waits(read, fleet, store, clock):
    fleet.apply(BUSY_POLICY + AGENT)
    add_batch(fleet, "reviews", 1, provider="ocr")
    settings = ScheduleSettings(cron="0 13 * * *", handler="writer", text="Digest")
    scheduler = Scheduler(store, fleet.enqueuer, {"digest": settings}, "UTC")
    scheduler.step()
    clock.advance(hours=1)
    scheduler.step()
    pause(store, Scope.of(), reason="freeze", by="bo")
    for path, section in [("/", "open-jobs"), ("/jobs", None), ("/batches", None)]:
        assert "paused by bo: freeze" in read(path, section), path
    assert re.search("waiting digest .* That job waits: .* by bo: freeze", read("/schedules"))


def test_a_search_that_finds_nothing_says_where_it_looked(read):
    assert "Inputs and logs are not searched" in read("/jobs?search=two+words", "found")


def test_an_error_is_told_once(read, fleet):
    fleet.apply()
    job = fleet.add()
    fleet.settle(*fleet.claim(), "failed", output="no luck", error="exit status 1: no luck")
    assert read(f"/jobs/{job}", "receipt") == "Receipt exit status 1: no luck"


def test_a_renamed_file_is_named_plainly(read, night):  # noqa: F811
    job = night.run("mv shop.txt store.txt")
    assert "shop.txt → store.txt" in read(f"/jobs/{job}/diff")


def test_parked_and_silent_jobs_say_so(read, fleet, store, clock):
    fleet.apply(BUSY_POLICY + AGENT)
    job = fleet.add("Paint it", target="writer", provider=None)
    fleet.settle(*fleet.claim(), "put_back", is_parked=True, has_worked=True, error="rate limited")
    assert "parked Paint it rate limited" in read(section="open-jobs")
    assert "go on where it stopped. What stopped it: rate limited" in read(f"/jobs/{job}", "why")
    fleet.claim()
    store.redis.hset(f"rq:job:{job}", "lt_heard", round(store.now().timestamp() - 300) * 1000)
    assert "running Paint it Silent for 5m" in read(section="open-jobs")
    assert "Last sign of life: 5m ago" in read(f"/jobs/{job}", "log")


def test_a_branch_on_another_host_can_only_be_dropped_unseen(read, night, fleet):  # noqa: F811
    job = night.run("seq 30000 > long; exit 1")
    assert "to review" in read(section="needs-you")
    assert read(f"/jobs/{job}/diff").endswith("This is its start. Show the whole")
    assert read(f"/jobs/{job}/diff?whole=1").endswith("+30000")
    night.service.jobs.retry(job)
    assert "to review" not in read(section="needs-you")
    night.work()
    (worktrees := Path(fleet.job(job).workspace).parent).rename(worktrees.with_name("elsewhere"))
    assert "Drop it unseen This host has no worktree" in read(f"/jobs/{job}/diff")


def test_a_slow_count_does_not_hold_up_the_page_and_tells_its_age(read, clock, monkeypatch):
    may_end, make_report = threading.Event(), glance.make_report
    monkeypatch.setattr(
        glance, "make_report", lambda *given: may_end.wait() and make_report(*given)
    )
    monkeypatch.setattr(glance, "_PATIENCE_S", 0)
    monkeypatch.setattr(glance, "_CHEAP_S", 0)
    monkeypatch.setattr(glance, "REST_FACTOR", 10**9)
    assert "being counted" in read()
    assert "Nothing needs you" not in read()
    may_end.set()
    wait_until(lambda: "0 succeeded" in read())
    clock.advance(minutes=2)
    assert "Counted 2m ago" in read(section="night")


@pytest.mark.parametrize(
    ("cost", "words"),
    [
        ("1", "p budget Its daily budget is spent"),
        ("0.95", "p budget Its daily budget has 0.05 left, and a job usually needs 0.10"),
        ("0.9", "p open Jobs may start"),
    ],
)
def test_a_provider_is_open_only_while_its_budget_has_room(read, fleet, store, cost, words):
    fleet.apply("[providers.p]\ndefault_cost = 0.1\nbudget = { daily = 1 }")
    fleet.add()
    fleet.settle(fleet.claim()[0], cost=cost)
    report_worker(store)
    assert words in read(section="providers")


def test_the_budget_that_has_no_room_is_named_though_later_jobs_are_free(read, fleet, store, clock):
    fleet.apply("[providers.p]\ndefault_cost = 1\n[tenants.acme]\nbudget = { daily = 1 }")
    fleet.add_many(2, tenant="acme")
    fleet.enqueuer.enqueue([fleet.request(batch="scans")] * 2, batch=NewBatch.of(1, False))
    assert len(fleet.drain()) == 2
    clock.advance(seconds=1)
    fleet.add_many(10, delay="1h")
    report_worker(store)
    words = read(section="providers")
    assert "The daily budget of tenant acme is 1.00, of which 1.00 is spent" in words
    assert "budget of batch scans is 1.00" in words


def test_times_heed_the_margin_and_the_deadline(read, fleet, store, clock):
    fleet.apply('[providers.p]\npeak = { windows = ["14:00-18:00"], margin = "30m" }')
    report_worker(store)
    assert "Jobs may start, until 13:30" in read(section="providers")
    clock.set(datetime(2027, 1, 4, 15, tzinfo=UTC))
    patient, hasty = fleet.add(), fleet.add(deadline="1h")
    assert "The earliest start is 18:00" in read(f"/jobs/{patient}")
    why = read(f"/jobs/{hasty}", "why")
    assert ("It will expire at 16:00" in why, "earliest start" in why) == (True, False)


def test_a_provider_on_hold_needs_a_person_and_can_be_paused(read, fleet):
    fleet.add()
    fleet.settle(fleet.claim()[0], "put_back", hold=Hold("out_of_credit", scope="provider"))
    assert "out of credit. Mend that, then resume. Resume" in read(section="needs-you")
    assert read(section="providers").endswith("Resume Pause")


def test_a_pause_on_an_unused_provider_is_shown(read, store):
    pause(store, Scope.of("default"), reason="just in case", by="bo")
    pause(store, Scope.of("gone"), reason="left over", by="bo")
    assert "just in case" in read(section="providers")
    assert "Provider gone: left over" in read(section="providers")


def test_a_pause_or_resume_is_refused_if_the_pause_is_not_the_one_seen(ana, store):
    def post(action, version, **more):
        return ana.post(f"/api/v1/{action}", json={"provider": "p", "if_version": version, **more})

    first = post("pause", "none", reason="mine").json()["version"]
    assert post("pause", "none", reason="mine").json()["version"] == first
    assert post("resume", "none").status_code == 409
    second = pause(store, Scope.of("p"), reason="mine", duration=timedelta(hours=1), by="bo")
    assert [post(action, first).status_code for action in ("pause", "resume")] == [409, 409]
    assert read_status(store).pauses[0].by == "bo"
    assert [post("resume", second.version).status_code for _ in range(2)] == [200, 409]


def test_a_job_shows_its_input_and_all_of_a_long_result_and_log(read, fleet, store):
    job = fleet.add(args=["a"], kwargs={"size": 3})
    long = "first\n" + "middle\n" * 10_000 + "last"
    fleet.settle(fleet.claim()[0], result_json=json.dumps(long), cost="0.25", tokens=1200)
    store.redis.set(f"lowtide:log:{job}", long)
    path = f"/jobs/{job}"
    assert '"function": "os.getpid", "args": [ "a" ], "kwargs": { "size": 3 }' in read(
        path, "input"
    )
    assert "Cost 0.25 (reported) Tokens 1,200" in read(path, "details")
    assert read(path, "result").endswith("This is its start. Show the whole")
    assert read(path, "log").startswith("Log middle middle")
    for section in ("result", "log"):
        assert read(f"{path}?whole=1", section).split()[1:] == long.split()
    store.redis.hset(f"rq:job:{job}", "data", b"\x80\x05pickle")
    assert "not opened" in read(path, "input")


def test_spending_is_drawn_by_the_day_against_the_budget(ana, read, fleet, clock):
    fleet.apply("[providers.p]\n[tenants.t0]\nbudget = { daily = 16 }")
    for number in range(7):
        fleet.add(tenant=f"t{number}", cost="1")
        fleet.settle(fleet.claim()[0], cost=8 - number)
        clock.advance(days=number == 3)
    path = "/spending?by=tenant&days=7"
    chart = read(path, "chart")
    for words in ("35.00 spent since 30 Dec", "4 Jan, t0: 8.00", "5 Jan, others: 5.00"):
        assert words in chart
    assert "dearest day cost 8.00; the line is the present budget, 16.00" in read(path, "groups")
    assert 'y="50.00%" height="50.00%"><title>4 Jan, t0' in ana.get(path).text
    assert "9.00 spent since 5 Jan" in read("/spending?days=1")
    assert "35.00 spent since 30 Dec" in read("/spending?since=7d")
    assert "26.00 spent from 2 Jan to 4 Jan" in read("/spending?since=2027-01-02&until=2027-01-04")
    assert "is no day" in read("/spending?since=ever", status=400)
    clock.advance(days=6)  # 4 Jan is the eighth day back, though not yet 7 times 24 hours ago.
    assert "9.00 spent since 5 Jan" in read("/spending?since=7d")
    assert "9.00 spent" in read("/?since=7d")


def test_the_audit_log_pages_from_the_newest(read, store):
    for number in range(55):
        pause(store, Scope.of("p"), reason=f"note-{number}", by="bo")
    pages = [re.findall(r"note-(\d+)", read(f"/audit?page={page}")) for page in (1, 2)]
    assert [int(number) for page in pages for number in page] == list(range(54, -1, -1))
    assert read("/audit").endswith("Older")
    assert read("/audit?page=2").endswith("Newer")


def test_a_job_shows_its_progress_its_family_and_their_board(read, fleet):
    fleet.apply(FAMILY)
    parent = start(fleet, "Read the contract", target="h")
    ask = asker(fleet, parent)
    child, *_ = spawn(ask, *(f"page {number}" for number in range(52)))
    ask("progress", done=3, total=52, note="<b>scanning")
    ask("write_board", name="language", text='"zh"')
    assert "3 of 52 · <b>scanning" in read(section="open-jobs")
    family = read(f"/jobs/{child}", "family")
    assert family.startswith("Family running Read the contract")
    assert (family.count("waiting"), "2 more are not listed" in family) == (50, True)
    assert '"language": "zh"' in read(f"/jobs/{parent.job_id}", "board")
    assert f"Parent {parent.job_id}" in read(f"/jobs/{child}", "details")


def test_a_schedule_that_nobody_serves_is_not_called_on_time(read, fleet, store, clock):
    settings = ScheduleSettings(cron="0 13 * * *", handler="echo", text="Digest")
    Scheduler(store, fleet.enqueuer, {"digest": settings}, "UTC").step()
    assert "on time digest 0 13 * * * in UTC, for echo next 13:00" in read("/schedules")
    clock.advance(hours=2)
    assert "held up digest No dispatcher serves it" in read("/schedules")
    assert "was due 13:00" in read("/schedules")
