"""The tasks of the morning after, in Chromium."""

import csv
from pathlib import Path

import pytest
from playwright.sync_api import expect

from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.selection import list_jobs
from lowtide.service import Service
from tests.service.test_review import night  # noqa: F401
from tests.support.scenes import BUSY_POLICY
from tests.web.browsing import (
    HOSTILE,
    choose,
    confirm,
    look,
    press,
    refresh,
    tab_to,
    visit,
)
from tests.web.night import AGENT, add_batch, ask

pytestmark = pytest.mark.services


@pytest.fixture
def web(serve):
    return serve()


def test_answering_a_question_by_keyboard(page, web, fleet):
    fleet.apply(BUSY_POLICY + AGENT)
    job = ask(fleet, f"Whose name goes under it?\n{HOSTILE}")
    visit(page, web)
    expect(page.locator(f"#decide-{job}")).to_contain_text(HOSTILE)
    choose(page, "Answer")
    expect(page.locator("#asked")).to_contain_text(HOSTILE)
    look(page, "question")
    tab_to(page, "Your answer")
    page.keyboard.type("Ana's")
    refresh(page)
    choose(page, "Send the answer")
    expect(page.locator("#details")).to_contain_text(f"Replies to{job}")
    expect(page.locator("#input")).to_contain_text("Ana's")
    page.get_by_role("link", name=job).click()
    expect(page.locator("#answered")).to_contain_text(fleet.job(job).reply)
    expect(page.locator("main button")).to_have_count(0)
    page.get_by_role("link", name="Overview").click()
    expect(page.locator("#needs-you")).not_to_contain_text("failed")


def test_a_draft_outlives_its_form(page, web, fleet, store):
    fleet.apply(BUSY_POLICY + AGENT)
    job = ask(fleet, "Which one?")
    visit(page, web, f"/jobs/{job}")
    page.get_by_label("Your answer").fill("The red one")
    Service(store, FleetPolicy()).jobs.retry(job)
    refresh(page)
    expect(page.get_by_role("dialog").get_by_label("What you wrote")).to_have_value("The red one")
    look(page, "draft")
    confirm(page, "Close")
    expect(page.locator("#unsent")).to_be_hidden()


def test_a_job_without_text_takes_a_second_press(page, web, fleet, store):
    fleet.apply(BUSY_POLICY)
    visit(page, web, "/add")
    page.get_by_role("button", name="Add the job").dblclick()
    expect(page.locator("#add .error")).to_contain_text("There is no text")
    assert list_jobs(store) == []
    press(page, "Add the job")
    expect(page.locator("#input")).to_contain_text("It was given nothing.")


def test_keeping_and_dropping_only_the_diff_that_was_read(page, web, night, repo, fleet):  # noqa: F811
    text = f"one\n2\nthree\n{HOSTILE}\nshown\rhidden\N{RIGHT-TO-LEFT OVERRIDE}\n" + "W" * 200
    kept = night.run(f"cat > shop.txt <<'END'\n{text}\nEND\necho new > '<b>.txt'", title="Show tax")
    dropped = night.run("echo no > no.txt", title="Try a redesign")
    visit(page, web)
    page.locator(f"#branch-{kept} a").click()
    expect(page.locator("#diff summary")).to_have_text(["<b>.txt", "shop.txt"])
    expect(page.locator(".removed")).to_have_text("-two")
    expect(page.locator(".added").last).to_contain_text(f"{HOSTILE} +shown<U+000D>hidden<U+202E>")
    look(page, "diff")

    Path(fleet.job(kept).workspace, "late.txt").write_text("unread")
    choose(page, "Keep", "Keep")
    expect(page.get_by_role("status")).to_contain_text("has changed since you saw it")
    expect(page.locator("#diff")).to_contain_text("unread")
    assert "late.txt" not in repo.files("main")
    page.keyboard.press("Enter")
    choose(page, "Keep")
    expect(page.locator("#diff")).to_contain_text("It was kept.")
    assert "late.txt" in repo.files("main")

    page.get_by_role("link", name="Branches to review").click()
    expect(page.locator("#branches a")).to_have_text(["Try a redesign"])
    look(page, "branches")
    page.goto(f"{web.url}/jobs/{dropped}")
    expect(page.locator("#branch")).to_contain_text("1 file changed")
    look(page, "job-with-branch")
    choose(page, "Review the diff")
    press(page, "Drop")
    confirm(page, "Drop")
    expect(page.get_by_role("status")).to_contain_text("git branch NAME")
    assert repo.branches() == ["main"]


def test_finding_jobs_and_retrying_all_that_were_there(page, web, fleet, store, clock):
    def fail(count, error):
        fleet.add_many(count, tenant="acme")
        for claim in fleet.claim(count):
            fleet.settle(claim, "failed", error=error)
        clock.advance(seconds=1)

    fleet.apply()
    fail(55, HOSTILE)
    fail(3, "something else")
    visit(page, web, "/jobs")
    tab_to(page, "Phrase")
    page.keyboard.type(HOSTILE)
    tab_to(page, "State")
    page.keyboard.type("f")
    choose(page, "More filters")
    tab_to(page, "Tenant")
    page.keyboard.type("acme \n")
    expect(page.get_by_role("button", name="Retry all")).to_be_visible()
    expect(page.get_by_label("Phrase")).to_have_value(HOSTILE)
    look(page, "found")
    page.get_by_role("link", name="Older").click()
    expect(page.locator("#found .row")).to_have_count(5)

    choose(page, "Retry all")
    expect(page.get_by_role("dialog")).to_contain_text("Run 55 jobs again?")
    expect(page.get_by_role("dialog")).to_contain_text(
        f"“acme”, state “failed”, search “{HOSTILE}”"
    )
    look(page, "retry-all")
    clock.advance(seconds=1)
    fail(2, HOSTILE)
    refresh(page)
    choose(page, "Retry all")
    expect(page.get_by_role("status")).to_contain_text("Retried 55 jobs.")
    assert len(list_jobs(store, "failed")) == 5

    page.goto(f"{web.url}/jobs?search=else")
    expect(page.locator("#found h2")).to_have_text("3 jobs")
    press(page, "Retry the failed")
    expect(page.get_by_role("dialog")).to_be_visible()
    Service(store, FleetPolicy()).changes.retry({"search": "else"}).make()
    confirm(page, "Retry the failed")
    expect(page.get_by_role("status")).to_contain_text("Nothing was done. 3 jobs had moved on")


def test_following_a_batch_to_its_results(page, web, fleet, clock):
    fleet.apply()
    add_batch(fleet, "reviews", 6, budget="2", cost="1")
    for claim in fleet.claim():
        fleet.settle(claim, cost="1", result_json='"=1+1 好"')
    visit(page, web)
    choose(page, "Batch reviews has no room in its budget")
    expect(page.locator("#progress")).to_contain_text("2 of 6 jobs ended")
    expect(page.locator("#why")).to_contain_text("budget")
    look(page, "batch-held")
    choose(page, "Set the budget")
    page.keyboard.type("3,00\n")
    expect(page.locator("#progress")).to_contain_text("of 3.00")
    fleet.settle(*fleet.claim(), "failed", error="no luck")
    press(page, "Cancel the unfinished")
    expect(page.get_by_role("dialog")).to_contain_text("Cancel 3 jobs?")
    confirm(page, "Cancel the unfinished")
    expect(page.locator("h1")).to_contain_text("ended")

    with page.expect_download() as download:
        choose(page, "Download CSV")
    assert download.value.suggested_filename == "reviews.csv"
    rows = list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))
    assert [row["state"] for row in rows] == ["succeeded"] * 2 + ["failed"] + ["canceled"] * 3
    assert (rows[0]["n"], rows[0]["result"]) == ("0", "'=1+1 好")
