"""What the page says is so, in Chromium."""

import json
from datetime import timedelta

import pytest
from playwright.sync_api import expect

from lowtide.admission.pause import pause
from lowtide.admission.scope import Scope
from lowtide.dispatcher.schedules.scheduler import Scheduler
from lowtide.dispatcher.schedules.settings import ScheduleSettings
from lowtide.dispatcher.schedules.state import remove_other_schedules
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.service import Service
from tests.support.scenes import BUSY_POLICY, lose_job, report_worker
from tests.web.browsing import PHONE, confirm, look, press, refresh, visit

pytestmark = pytest.mark.services

ACME = "[providers.p]\ndefault_cost = 0.01\n[tenants.acme]\nbudget = { daily = 0.012 }"


@pytest.fixture
def web(serve):
    return serve()


def spend_acmes_budget(fleet, waiting):
    fleet.apply(ACME)
    fleet.add_many(1 + waiting, tenant="acme")
    fleet.settle(*fleet.claim(), cost="0.01004")
    assert fleet.claim() == []


def test_a_pause_key_that_pauses_nothing_says_so(page, web, fleet, store):
    fleet.apply("[providers.alpha]")
    store.redis.mset({"lowtide:pause:alpha": "x", "lowtide:pause:provider:alhpa": "x"})
    visit(page, web)
    needs = page.locator("#needs-you")
    expect(needs.get_by_text("A pause key pauses nothing")).to_have_count(2)
    expect(needs).to_contain_text("Did you mean 'lowtide:pause:provider:alpha'?")
    expect(needs).to_contain_text("There is no provider 'alhpa'. Did you mean 'alpha'?")
    expect(needs).not_to_contain_text("is paused")


def test_a_resume_counts_only_the_jobs_that_may_start(page, web, fleet, store):
    spend_acmes_budget(fleet, waiting=4)
    fleet.add_many(2, account="held")
    fleet.settle(*fleet.claim(1), "put_back", cost=0, hold=Hold("out_of_credit"))
    pause(store, Scope.of("p"))
    fleet.add()
    visit(page, web)
    press(page.locator("#provider-p"), "Resume")
    confirm(page, "Resume")
    said = "releases 1 waiting job. Something else still holds 6 jobs."
    expect(page.get_by_role("status")).to_contain_text(said)
    assert len(fleet.claim()) == 1

    pause(store, Scope.of())
    pause(store, Scope.of("p"))
    refresh(page)
    press(page.locator("#stopped-global"), "Resume")
    confirm(page, "Resume")
    expect(page.get_by_role("status")).to_contain_text("Still paused: provider p.")


def test_a_tenants_spent_budget_needs_you_and_leaves_the_provider_open(page, web, fleet, store):
    spend_acmes_budget(fleet, waiting=1)
    report_worker(store)
    visit(page, web)
    said = "It renews in 12h; to go on sooner, raise `budget` under [tenants.acme]"
    expect(page.locator("#needs-you")).to_contain_text(said)
    expect(page.locator("#provider-p .badge")).to_have_text("open")
    expect(page.locator("#provider-p")).to_contain_text("Other jobs may start")
    look(page, "budget-spent")
    page.get_by_role("link", name="Spending").click()
    expect(page.locator("#budgets")).to_contain_text("0.01004 of 0.012")


def test_a_job_says_whom_it_waits_for(page, web, fleet):
    fleet.apply()
    first = fleet.add("Fetch the pages")
    visit(page, web, f"/jobs/{fleet.add(after=[first])}")
    expect(page.locator("#why")).to_contain_text("cannot start before those jobs have ended")
    look(page, "job-after")
    page.get_by_role("link", name="Fetch the pages").click()
    expect(page.locator("#why")).to_contain_text("cannot start before a worker serves it")
    press(page, "Cancel")
    expect(page.get_by_role("dialog")).to_contain_text("Jobs that wait for it are canceled too")
    confirm(page, "Cancel the job")
    press(page, "Retry")
    expect(page.get_by_role("dialog")).to_contain_text("it may start at once")


def test_a_schedule_shows_its_failure_and_goes_when_it_is_removed(page, web, fleet, store, clock):
    fleet.apply(BUSY_POLICY)
    settings = ScheduleSettings(cron="0 13 * * *", handler="agent", text="Digest")
    scheduler = Scheduler(store, fleet.enqueuer, {"digest": settings}, "UTC")
    scheduler.step()
    clock.advance(hours=1)
    scheduler.step()
    fleet.settle(*fleet.claim(), "failed")
    visit(page, web, "/schedules")
    expect(page.locator("#schedule-digest .badge")).to_have_text("failed")
    remove_other_schedules(store, [])
    refresh(page)
    expect(page.locator("#schedule-digest")).to_have_count(0)


def test_the_audit_has_an_overwritten_pause_and_a_timed_ones_end(page, web, fleet, store):
    fleet.apply()
    pause(store, Scope.of("p", "main"), reason="first", by="bo")
    pause(store, Scope.of("p"), duration=timedelta(seconds=30), by="ana")
    store.redis.set("lowtide:pause:account:p:main", "second")
    store.redis.delete("lowtide:pause:provider:p")  # Redis's own clock would take 30 seconds.
    fleet.clock.advance(seconds=30)
    fleet.pass_time(2)
    visit(page, web, "/audit")
    audit = page.locator("#audit")
    expect(audit).to_contain_text("Account main of p from outside, in Redis second")
    expect(audit).to_contain_text("Provider p set by ana its time ran out")
    expect(audit).not_to_contain_text("resume")


def test_a_job_that_was_resolved_as_succeeded_is_in_no_doubt(page, web, fleet):
    fleet.apply()
    visit(page, web, f"/jobs/{lose_job(fleet)}")
    expect(page.locator("#receipt")).to_contain_text("may or may not")
    press(page, "It succeeded")
    confirm(page, "It succeeded")
    expect(page.locator("#receipt")).to_contain_text("resolved as succeeded")
    expect(page.locator("#receipt")).not_to_contain_text("may or may not")


def test_a_result_is_whole_and_its_follow_ups_are_listed(page, web, fleet):
    fleet.apply()
    job, details = fleet.add(), {"follow_ups": ["Call <b>Ann"]}
    fleet.settle(*fleet.claim(), result_json=json.dumps("total: 5\rok"), details=details)
    visit(page, web, f"/jobs/{job}")
    expect(page.locator("#result pre")).to_have_text("total: 5\nok")
    expect(page.locator("#proposed li")).to_have_text("Call <b>Ann")


def test_a_refused_key_names_its_variable(page, web, fleet):
    api = 'api = { openai = "http://127.0.0.1/v1", key_env = "P_KEY" }'
    fleet.apply(f"[providers.p]\n{api}")
    fleet.add()
    fleet.settle(*fleet.claim(), "put_back", hold=Hold("bad_credentials", scope="provider"))
    visit(page, web)
    expect(page.locator("#needs-you")).to_contain_text("key in P_KEY and restart the workers")


def test_a_long_list_has_a_count_and_only_the_buttons_that_fit(page, web, fleet):
    fleet.apply()
    fleet.add_many(53)
    page.set_viewport_size(PHONE)
    visit(page, web, "/jobs?provider=p")
    expect(page.locator("#found h2")).to_have_text("53 jobs")
    expect(page.locator("#found button")).to_have_text(["Cancel the unfinished"])
    for name in ("Branches", "Audit"):
        expect(page.get_by_label("Views").get_by_role("link", name=name)).to_be_in_viewport(ratio=1)


def test_spending_is_shown_for_the_days_that_were_chosen(page, web, fleet, clock):
    fleet.apply()
    for cost in ("1", "2", "4"):
        fleet.add()
        fleet.settle(*fleet.claim(), cost=cost)
        clock.advance(days=1)
    visit(page, web, "/spending?by=tier")
    page.get_by_label("First day").fill("2027-01-05")
    page.get_by_label("Last day").fill("2027-01-06")
    refresh(page)
    press(page, "Show")
    expect(page.locator("#chart")).to_contain_text("6.00 spent from 5 Jan to 6 Jan")
    expect(page.locator("#groups .title")).to_have_text(["standard"])
    look(page, "spending-by-tier")


def test_tenants_are_listed_with_their_budgets_and_can_be_paused(page, web, fleet, store):
    spend_acmes_budget(fleet, waiting=0)
    tenants = Service(store, FleetPolicy()).tenants
    tenants.set("globex", {"budget": {"daily": 2, "monthly": 20}})
    for number in range(50):
        tenants.set(f"t{number:02}", {})
    fleet.add_many(2, tenant="globex", cost="2")
    fleet.settle(*fleet.claim(), cost="2")
    assert fleet.claim() == []
    visit(page, web)
    expect(page.locator("#needs-you")).to_contain_text("lowtide tenant set globex")

    page.get_by_role("link", name="Tenants").click()
    expect(page.locator("#budgets dt")).to_have_text(["globex", "acme", "globex"])
    row = page.locator("#tenant-globex")
    expect(row).to_contain_text("Set at run time 2.00 of 2.00 today 2.00 of 20.00 this month")
    press(row, "Pause")
    confirm(page, "Pause")
    expect(row.locator(".badge")).to_have_text("paused")
    look(page, "tenants")
    page.get_by_role("link", name="Next").click()
    expect(page.locator("#tenants .title")).to_have_text(["t48", "t49"])
    page.get_by_role("link", name="What every tenant has spent").click()
    expect(page.locator("#groups")).to_contain_text("the present budget, 2.00")
