"""The documented remote handler, against a service on loopback that misbehaves."""

import json
import shutil
import threading
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lowtide import Client, JobFailed
from lowtide.jobs.query.records import fetch
from lowtide.jobs.query.status import read_status
from tests.support import ROOT, free_port, wait_until

SETTINGS = """
lease = "3s"
[providers.ocr]
concurrency = 3
default_cost = 1
[handlers.ocr]
kind = "remote"
remote = "ocr.Ocr"
provider = "ocr"
env = ["OCR_URL", "OCR_KEY"]
poll_every = "20ms"
max_poll_errors = 3
"""


class Service(ThreadingHTTPServer):
    """A document's id changes with every poll. `plans` has its next answers; then it is pending."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Endpoint)
        self.plans = defaultdict(list)
        self.billed, self.polls = Counter(), Counter()
        self.keys, self.canceled = defaultdict(list), []


class Endpoint(BaseHTTPRequestHandler):
    def do_POST(self):
        name = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["url"]
        self.server.keys[name].append(self.headers["Idempotency-Key"])
        plan = self.server.plans[name]
        self.server.billed[name] += plan[:1] not in ([429], [400])
        self.answer(name)

    def do_GET(self):
        name, _, seen = self.path.removeprefix("/tasks/").partition("@")
        self.server.polls[name] = int(seen) + 1
        self.answer(name)

    def do_DELETE(self):
        self.server.canceled.append(self.path.removeprefix("/tasks/").partition("@")[0])
        self.reply(200, "")

    def answer(self, name):
        plan = self.server.plans[name]
        step = plan.pop(0) if plan else "pending"
        task = {"id": f"{name}@{self.server.polls[name]}", "status": step, "cost": 0.25}
        if step == "garbled":
            self.reply(200, "<html>")
        elif isinstance(step, int):
            self.reply(step, "no")
        elif step != "drop":
            self.reply(200, json.dumps(task | {"text": f"text of {name}", "error": "blurred"}))

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def service(project):
    service = Service()
    threading.Thread(target=service.serve_forever, args=[0.02], daemon=True).start()
    shutil.copy(ROOT / "docs/examples/ocr.py", project.folder)
    project.env |= {"OCR_URL": f"http://127.0.0.1:{service.server_port}", "OCR_KEY": "secret-key"}
    project.apply(SETTINGS)
    yield service
    service.shutdown()
    service.server_close()


@pytest.fixture
def tide(project, service):
    with Client(project.env["LOWTIDE_REDIS_URL"]) as client:
        yield client


def test_each_way_that_a_remote_job_can_go(project, service, tide):
    plans = {
        "slow": (["pending", "pending", "done"], "succeeded", 1),
        "instant": (["done"], "succeeded", 1),
        "limited": ([429, "pending", 429, "done"], "succeeded", 1),
        "shaky": (["pending", 500, "drop", "pending", 500, "garbled", "done"], "succeeded", 1),
        "dead": (["pending", 500, 500, 500, "done"], "failed", 1),
        "blurred": (["pending", "failed"], "failed", 1),
        "refused": ([400], "failed", 0),
        "dropped": (["drop"], "unknown", 1),
        "garbled": (["garbled"], "unknown", 1),
    }
    service.plans.update({name: plan for name, (plan, *_) in plans.items()})
    retries = {"dead": 2, "dropped": 2, "garbled": 2}
    jobs = {name: tide.submit("ocr", name, retries=retries.get(name)) for name in plans}
    project.run("worker", "--burst", "--slots", "1")

    found = {name: (job.state, service.billed[name]) for name, job in jobs.items()}
    assert found == {name: (state, billed) for name, (_, state, billed) in plans.items()}
    assert (jobs["slow"].wait(0), float(jobs["slow"].receipt.cost)) == ("text of slow", 0.25)
    assert service.polls["slow"] == 2
    assert (service.keys["limited"], jobs["limited"].receipt.attempts) == (
        [jobs["limited"].id] * 2,
        1,
    )
    assert jobs["dead"].receipt.needs_person

    service.plans["dropped"] = ["done"]
    assert (
        project.json("resolve", jobs["dropped"].id, "--remote-id", "dropped@0")["state"]
        == "tracking"
    )
    project.run("worker", "--burst")
    assert (jobs["dropped"].wait(0), service.billed["dropped"]) == ("text of dropped", 1)
    assert float(jobs["dropped"].receipt.cost) == 0.25
    assert project.store.redis.keys("lowtide:active") == []


def test_tracking_counts_against_caps_and_goes_on_through_a_pause_and_a_restart(
    project, service, tide
):
    jobs = {name: tide.submit("ocr", name) for name in "abcd"}
    (first,) = project.start_workers(1, "--slots", "1")
    wait_until(lambda: read_status(project.store).jobs["tracking"] == 3)
    assert "concurrency" in [reason.code for reason in jobs["d"].why()]

    tide.pause()
    first.kill()
    first.wait()
    service.plans["a"] = ["done"]
    project.start_workers()
    assert jobs["a"].wait(30) == "text of a"
    jobs["b"].cancel()
    project.wait_for(jobs["b"].id, "canceled")
    assert (service.canceled, jobs["d"].state) == (["b"], "waiting")
    assert service.billed == dict.fromkeys("abc", 1)
    assert fetch(project.store, jobs["c"].id).remote.startswith("c@")


def test_a_deadline_ends_the_tracking_and_cancels_remotely(project, service, tide):
    project.start_workers()
    with pytest.raises(JobFailed, match="expired"):
        tide.submit("ocr", "late", deadline="2s").wait(30)
    assert service.canceled == ["late"]


def test_a_submit_that_sent_nothing_is_retried_for_free(project, service, tide):
    job = tide.submit("ocr", "a", retries=1, backoff="10ms")
    misfit = tide.submit("ocr", args=["a", "b"])
    project.run("worker", "--burst", env={"OCR_URL": f"http://127.0.0.1:{free_port()}"})
    assert (job.state, job.receipt.attempts, job.receipt.cost) == ("failed", 2, 0)
    assert "cannot connect" in job.receipt.error
    assert (misfit.state, misfit.receipt.cost) == ("failed", 0)


def test_polls_have_a_rate_of_their_own(fleet, clock):
    fleet.apply(SETTINGS.replace("default_cost = 1", "poll_qps = 2"))
    fleet.add_many(3, target="ocr", provider=None)
    for claim in fleet.claim():
        fleet.settle(claim, "tracking", extra={"remote": '{"handle": 1}', "poll_in_ms": 0})
    assert [claim.is_poll for claim in fleet.claim()] == [True]
    assert fleet.wait_s == 0.5
    clock.advance(seconds=0.5)
    assert len(fleet.claim()) == 1


def test_a_submit_that_answers_after_its_lease_is_tracked_after_all(fleet):
    fleet.apply(SETTINGS)
    job = fleet.add(target="ocr", provider=None)
    (late,) = fleet.claim()
    fleet.pass_time(4)
    assert fleet.job(job).state == "unknown"
    fleet.settle(late, "tracking", extra={"remote": '{"handle": 1}', "poll_in_ms": 0})
    fleet.settle(fleet.claim()[0], cost="0.5")
    assert (fleet.job(job).state, float(fleet.job(job).receipt.cost)) == ("succeeded", 0.5)
    assert fleet.leaks() == []
