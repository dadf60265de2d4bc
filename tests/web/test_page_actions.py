"""An action does what it says, and loses no words, in Chromium."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from lowtide.jobs.query.selection import list_jobs
from tests.service.test_review import night  # noqa: F401
from tests.support.scenes import BUSY_POLICY
from tests.web.browsing import confirm, look, press, refresh, visit
from tests.web.night import AGENT, ask

pytestmark = pytest.mark.services


@pytest.fixture
def web(serve):
    return serve()


def test_a_double_click_in_a_dialog_leaves_the_row_beneath_it(page, web, fleet):
    fleet.apply()
    fleet.add_many(12)
    visit(page, web, "/jobs?state=waiting")
    press(page, "Cancel all")
    expect(page.get_by_role("dialog")).to_contain_text("jobs that wait for them, are canceled too")
    page.locator("#yes").dblclick()
    expect(page.get_by_role("status")).to_have_text("Canceled 12 jobs.")
    assert page.url.endswith("/jobs?state=waiting")


def test_what_would_discard_a_question_says_so(page, web, fleet):
    fleet.apply(BUSY_POLICY + AGENT)
    visit(page, web, f"/jobs/{ask(fleet, 'Which one?')}")
    for button in ("Retry", "It succeeded", "All succeeded"):
        if button.startswith("All"):
            page.goto(f"{web.url}/jobs?state=needs_person")
        press(page, button)
        expect(page.get_by_role("dialog")).to_contain_text("stays unanswered")
        confirm(page, "Never mind")


def test_an_answer_outlives_a_look_elsewhere_until_it_is_sent(page, web, fleet):
    fleet.apply(BUSY_POLICY + AGENT)
    visit(page, web, f"/jobs/{ask(fleet, 'Which one?')}")
    page.get_by_label("Your answer").fill("The red one")
    page.get_by_role("link", name="Branches").click()
    expect(page.locator("#branches")).to_be_visible()
    page.go_back()
    expect(page.get_by_label("Your answer")).to_have_value("The red one")
    press(page, "Send the answer")
    expect(page.locator("#input")).to_contain_text("The red one")
    assert page.evaluate("sessionStorage.length") == 0


def test_a_pause_that_redis_missed_keeps_its_reason(page, web, fleet, server):
    fleet.apply()
    visit(page, web)
    press(page, "Pause everything")
    page.get_by_label("Reason").fill("the audit")
    server.kill()
    confirm(page, "Pause")
    expect(page.get_by_role("status")).to_contain_text("is unreachable")
    server.start()
    expect(page.get_by_role("status")).to_contain_text("is back")
    press(page, "Pause everything")
    expect(page.get_by_label("Reason")).to_have_value("the audit")


def test_a_corrected_form_names_the_job_whose_answer_was_lost(page, web, fleet, store):
    fleet.apply(BUSY_POLICY)
    visit(page, web, "/add")
    page.route("**/api/v1/jobs", lambda route: (route.fetch(), route.abort()), times=1)
    page.get_by_label("Text").fill("tidy teh docs")
    press(page, "Add the job")
    expect(page.locator("#add .error")).to_contain_text("may or may not")
    page.get_by_label("Text").fill("tidy the docs")
    press(page, "Add the job")
    expect(page.locator("#add .error a")).to_have_text(f"job {list_jobs(store)[0].id}")
    press(page, "Add the job")
    expect(page.locator("#input")).to_contain_text("tidy the docs")
    assert len(list_jobs(store)) == 2


def test_a_diff_hides_no_file_and_no_line_end_and_no_later_change(page, web, night, repo, fleet):  # noqa: F811
    job = night.run(r"seq 30000 > a-long; sed -i '2s/$/\r/' shop.txt; echo last > z-short")
    visit(page, web, f"/jobs/{job}/diff")
    expect(page.locator("#diff summary")).to_have_text(["a-long cut short", "shop.txt", "z-short"])
    expect(page.locator(".added")).to_contain_text(["+two<CR>", "+last"])

    Path(fleet.job(job).workspace, "late.txt").write_text("unread")
    refresh(page)
    expect(page.get_by_role("alert")).to_contain_text("The diff has changed")
    press(page, "Keep")
    confirm(page, "Keep")
    expect(page.get_by_role("status")).to_contain_text("has changed since you saw it")
    assert "late.txt" not in repo.files("main")


def test_keeping_all_that_succeeded(page, web, night, repo):  # noqa: F811
    night.run("echo 1 > one.txt", title="Show tax")
    night.run("echo 2 > two.txt", title="Show totals")
    night.run("echo 3 > three.txt; exit 1", title="Try a redesign")
    visit(page, web, "/branches")
    look(page, "keep-all")
    press(page, "Keep all that succeeded")
    expect(page.get_by_role("dialog")).to_contain_text("Keep 2 branches?")
    confirm(page, "Keep them")
    expect(page.get_by_role("status")).to_have_text("Kept 2 jobs.")
    expect(page.locator("#branches a")).to_have_text(["Try a redesign"])
    assert {"one.txt", "two.txt", "three.txt"} & {*repo.files("main")} == {"one.txt", "two.txt"}
