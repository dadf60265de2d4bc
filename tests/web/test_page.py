"""Whole tasks on the page, in Chromium."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from playwright.sync_api import expect

from lowtide.admission.pause import pause
from lowtide.admission.scope import Scope
from lowtide.jobs.control.control import retry
from lowtide.jobs.query.selection import list_jobs
from lowtide.jobs.query.status import read_status
from tests.support.scenes import BUSY_POLICY, lose_job
from tests.web.browsing import HOSTILE, PHONE, confirm, fits, picture, press, refresh, tab_to, visit

pytestmark = pytest.mark.services


@pytest.fixture
def web(serve):
    return serve()


def test_pausing_and_resuming(page, web, fleet, store):
    fleet.apply()
    fleet.add_many(2)
    visit(page, web)
    row = page.locator("#provider-p")
    press(row, "Pause")
    page.get_by_label("Reason").fill("outage")
    page.keyboard.press("Enter")
    expect(row).to_contain_text("paused by operator (web): outage")
    assert fleet.claim() == []

    press(row, "Resume")
    expect(page.get_by_role("dialog")).to_contain_text("paused by operator (web): outage")
    confirm(page, "Resume")
    expect(page.get_by_role("status")).to_contain_text(
        "releases 2 waiting jobs. Provider p has no QPS"
    )
    press(page, "Pause everything")
    confirm(page, "Never mind")
    assert len(fleet.claim()) == 2


def test_double_clicks_lift_one_pause(page, web, fleet, store):
    fleet.apply()
    for account in "abc":
        store.redis.set(f"lowtide:pause:account:p:{account}", "set with redis-cli")
    visit(page, web)
    page.locator("#providers").get_by_role("button", name="Resume").first.dblclick()
    assert len(read_status(store).pauses) == 3
    page.get_by_role("dialog").get_by_role("button", name="Resume").dblclick()
    expect(page.locator("#providers .tinted")).to_have_count(2)
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert [pause.scope.name for pause in read_status(store).pauses] == ["p:b", "p:c"]


def test_an_open_question_is_about_what_was_shown_when_it_was_asked(page, web, fleet, store):
    fleet.apply()
    job = lose_job(fleet)
    visit(page, web)
    press(page.locator("#provider-p"), "Pause")
    pause(store, Scope.of("p"), reason="audit", by="bo")
    refresh(page)
    confirm(page, "Pause")
    expect(page.get_by_role("status")).to_contain_text("since you looked")
    assert [(p.by, p.reason) for p in read_status(store).pauses] == [("bo", "audit")]

    press(page.locator(f"#decide-{job}"), "Retry")
    expect(page.get_by_role("dialog")).to_contain_text("pay twice")
    store.redis.delete("lowtide:pause:provider:p")
    retry(store, job)
    fleet.settle(fleet.claim()[0], "failed", needs_person=True)
    refresh(page)
    confirm(page, "Retry")
    expect(page.get_by_role("status")).to_contain_text("has changed since you saw it")
    assert fleet.job(job).state == "failed"


def test_adding_following_and_canceling_a_job_by_keyboard_alone(page, web, fleet, store):
    fleet.apply(BUSY_POLICY)
    visit(page, web)
    tab_to(page, "Add a job")
    page.keyboard.press("Enter")
    expect(page.locator("#add")).to_be_visible()
    tab_to(page, "Text")
    page.keyboard.type("Tidy the docs")
    tab_to(page, "More options")
    page.keyboard.press("Enter")
    tab_to(page, "Stop at a cost of")
    page.keyboard.type("plenty\n")
    expect(page.locator("#add .error")).to_contain_text("plenty")
    refresh(page)
    expect(page.locator("#add .error")).to_contain_text("plenty")
    page.keyboard.press("Control+a")
    page.keyboard.type("2\n")
    expect(page.locator("#input")).to_contain_text("Tidy the docs")

    (claim,) = fleet.claim()
    lines = "".join(f"line {number}\n" for number in range(200))
    store.redis.set(f"lowtide:log:{claim.job_id}", lines)
    expect(page.locator("#log")).to_contain_text("line 199")
    store.redis.append(f"lowtide:log:{claim.job_id}", lines + "\x1b[31mthe end")
    refresh(page)
    page.locator("#log .follows").evaluate("box => box.scrollIntoView()")
    expect(page.locator("#log .ink-red")).to_be_in_viewport()

    page.locator(".brand").focus()
    tab_to(page, "Cancel")
    page.keyboard.press("Enter")
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("It is being stopped")
    expect(page.locator("h1")).to_contain_text("stopping")


def test_a_form_whose_answer_was_lost_adds_one_job(page, web, fleet, store):
    fleet.apply(BUSY_POLICY)
    visit(page, web, "/add")
    page.route("**/api/v1/jobs", lambda route: (route.fetch(), route.abort()), times=1)
    page.get_by_label("Text").fill("once")
    press(page, "Add the job")
    expect(page.locator("#add .error")).to_contain_text("may or may not")
    press(page, "Add the job")
    expect(page.locator("#input")).to_contain_text("once")
    assert len(list_jobs(store)) == 1


def test_a_refresh_keeps_the_selection_and_the_focus(page, web, fleet):
    fleet.apply()
    first = lose_job(fleet, "first")
    visit(page, web)
    page.locator("#provider-p h3").dblclick(position={"x": 3, "y": 8})
    lose_job(fleet, "second")
    expect(page.locator("#needs-you")).to_contain_text("second")
    assert page.evaluate("getSelection().toString().trim()") == "p"

    button = page.locator(f"#decide-{first}").get_by_role("button", name="It failed")
    button.focus()
    lose_job(fleet, "third")
    refresh(page)
    expect(page.locator("#needs-you .row a")).to_have_text(["third", "second", "first"])
    expect(button).to_be_focused()
    page.keyboard.press("Enter")
    confirm(page, "It failed")
    expect(button).to_be_hidden()
    assert fleet.job(first).state == "failed"


def test_stale_figures_say_so_in_view(page, web, fleet, server):
    fleet.apply()
    fleet.add_many(8)
    page.set_viewport_size(PHONE)
    visit(page, web)
    page.locator("footer").dblclick()
    alert = page.get_by_role("alert")
    server.kill()
    expect(alert).to_contain_text("is unreachable")
    expect(alert).to_be_in_viewport()
    picture(page, "stale")
    server.start()
    server.client.flushall()
    expect(page.locator("#needs-you")).to_contain_text("No policy has been applied")
    expect(alert).to_be_hidden()
    web.__exit__()
    expect(alert).to_contain_text("does not answer")


def test_a_request_that_hangs_makes_the_figures_stale(page, web):
    page.clock.install()
    visit(page, web)
    page.route("**/*", lambda route: None)
    page.clock.fast_forward(8000)
    expect(page.get_by_role("alert")).to_contain_text("Waiting for lowtide")


def test_hostile_text_stays_text(page, web, fleet, store):
    fleet.apply()
    job = fleet.add(HOSTILE, args=[HOSTILE])
    fleet.settle(fleet.claim()[0], "failed", error=HOSTILE, output="W" * 200, needs_person=True)
    store.redis.set(f"lowtide:log:{job}", f"\x1b[31m{HOSTILE}" + "W" * 500)
    pause(store, Scope.of(), reason=HOSTILE, by=HOSTILE)
    fleet.add("W" * 120)
    page.set_viewport_size(PHONE)
    visit(page, web)
    press(page.locator(f"#decide-{job}"), "Retry")
    expect(page.get_by_role("dialog")).to_contain_text(HOSTILE)
    for path, places in {
        "/": ["#needs-you", "#providers", "#receipts"],
        f"/jobs/{job}": ["h1", "#receipt", "#log", "#history"],
        "/jobs": ["#found"],
        "/audit": ["#audit"],
    }.items():
        page.goto(web.url + path)
        for place in places:
            expect(page.locator(place)).to_contain_text(HOSTILE)
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
        assert fits(page)


def test_the_link_signs_in_once_and_a_refusal_is_explained(page, web, fleet, tmp_path):
    fleet.apply()
    link, refusal = web.link, page.locator("#sign-in .error")
    page.goto(link)
    expect(page.locator("#needs-you")).to_contain_text("Nothing needs you")
    assert page.url == f"{web.url}/"
    press(page, "Sign out")
    expect(page.get_by_label("Token")).to_be_visible()
    page.goto(link)
    expect(refusal).to_contain_text("used already")
    picture(page, "sign-in")

    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(refusal).to_contain_text("mistyped, or has been replaced")
    page.get_by_label("Token").fill((tmp_path / ".lowtide/web-token").read_text().strip())
    page.keyboard.press("Enter")
    expect(page.locator("#needs-you")).to_be_visible()


def test_an_address_with_a_lasting_token_still_signs_in(page, web, tmp_path):
    token = (tmp_path / ".lowtide/web-token").read_text().strip()
    page.goto(f"{web.url}/audit?page=1&token={token}")
    assert page.url == f"{web.url}/audit?page=1"
    page.reload()
    expect(page.locator("#audit")).to_be_visible()


class _Blank(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(f"<p>cookies: {self.headers.get('Cookie')}</p>".encode())


def test_a_page_on_another_port_cannot_use_the_sign_in(page, web, fleet, store):
    fleet.apply()
    visit(page, web)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Blank) as other:
        Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        expect(page.locator("p")).to_have_text("cookies: None")
        assert page.evaluate("localStorage.length") == 0
        with page.expect_response(f"{web.url}/api/v1/pause") as answered:
            post = "url => fetch(url, {method: 'POST', mode: 'no-cors', credentials: 'include'})"
            page.evaluate(post, f"{web.url}/api/v1/pause")
        page.goto("about:blank")
        other.shutdown()
    assert (answered.value.status, read_status(store).pauses) == (401, [])


COPY_JOB = """
for number = ARGV[2], ARGV[3] do
  redis.call("COPY", "rq:job:" .. ARGV[1], "rq:job:copy" .. number)
  redis.call("ZADD", KEYS[1], redis.call("ZSCORE", KEYS[1], ARGV[1]) - number, "copy" .. number)
end
"""


def test_the_page_works_while_100_000_ended_jobs_are_counted(page, web, fleet, store):
    fleet.apply()
    job = fleet.add()
    fleet.settle(fleet.claim()[0], "failed", cost="0.01")
    for first in range(1, 100_000, 1000):
        store.redis.eval(COPY_JOB, 1, "lowtide:jobs:failed", job, first, min(first + 999, 99_999))
    visit(page, web)
    press(page.locator("#provider-p"), "Pause")
    confirm(page, "Pause")
    expect(page.locator("#provider-p")).to_contain_text("paused by")
    expect(page.locator("#night")).to_contain_text("100,000 failed", timeout=120_000)
    expect(page.locator("#night")).to_contain_text("1,000.00 spent")
    page.locator("#failures a").click()
    page.get_by_role("link", name="Older").click()
    expect(page.locator("#job-copy50")).to_be_visible()
