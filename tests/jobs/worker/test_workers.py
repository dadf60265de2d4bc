"""Real worker processes on a real server, under the real clock."""

import json
import signal
import subprocess
import sys

import pytest
from rq import Queue
from rq.job import Job
from rq.serializers import JSONSerializer

from lowtide import Client, JobFailed
from lowtide.jobs.query.events import Started, read_events
from lowtide.jobs.query.status import read_status
from tests.support import Project, wait_until

WORK = """
import os, pathlib, time
import lowtide

HERE = pathlib.Path(__file__).parent

def mark(name):
    with open(HERE / "marks", "a") as marks:
        marks.write(f"{name}\\n")
    return {"name": name}

def until_released(name):
    mark(name)
    print("so far so good", flush=True)
    while not (HERE / "release").exists():
        time.sleep(0.02)
    return name

def fail_twice():
    mark("try")
    if (HERE / "marks").read_text().count("try") < 3:
        raise ValueError("not yet")

def turned_away_once():
    mark("try")
    if (HERE / "marks").read_text().count("try") == 1:
        raise lowtide.RateLimited(retry_after=0.3)
    lowtide.report(cost=0.25)
"""


def prepare(project):
    project.write("work.py", WORK)
    return Client(project.env["LOWTIDE_REDIS_URL"])


@pytest.fixture
def tide(project):
    with prepare(project) as client:
        yield client


def marks(project):
    return project.read("marks").split()


def launches(project):
    return [event for event in read_events(project.store, count=9999) if isinstance(event, Started)]


def let_every_worker_ask(project):
    """Wait until each worker has made two more claims."""

    def numbers():
        names = [worker.name for worker in read_status(project.store).workers]
        memories = [project.store.redis.get(f"lowtide:claimed:{name}") for name in names]
        return [json.loads(memory)["number"] if memory else 0 for memory in memories]

    before = wait_until(lambda: (found := numbers()) and all(found) and found)
    wait_until(lambda: all(now >= then + 2 for now, then in zip(numbers(), before, strict=False)))


def rq(project, *arguments):
    command = [sys.executable, "-m", "rq.cli", *arguments, "-u", project.env["LOWTIDE_REDIS_URL"]]
    return subprocess.run(command, cwd=project.folder, capture_output=True, text=True, timeout=60)


def test_a_pause_holds_idle_workers_and_then_each_job_runs_once(project, tide):
    project.apply("[providers.p]\n[providers.q]")
    project.start_workers(3)
    project.store.redis.set("lowtide:pause", "x")
    jobs = [tide.submit("work.mark", args=[n], provider="p") for n in range(10)]
    other = tide.submit("work.mark", args=["other"], provider="q")
    let_every_worker_ask(project)
    assert launches(project) == []

    project.store.redis.set("lowtide:pause:provider:p", "x")
    project.store.redis.delete("lowtide:pause")
    other.wait(30)
    assert marks(project) == ["other"]

    project.store.redis.delete("lowtide:pause:provider:p")
    lifted_at = project.store.now()
    assert [job.wait(30) for job in jobs] == [{"name": n} for n in range(10)]
    assert sorted(marks(project)) == [*"0123456789", "other"]
    assert (launches(project)[1].at - lifted_at).total_seconds() < 1


@pytest.mark.parametrize("workers", [1, 9])
def test_admissions_never_exceed_the_burst_and_the_rate(project, tide, workers):
    project.apply("[providers.p]\nqps = 20\nburst = 3")
    project.start_workers(workers, "--isolation", "thread")
    tide.pause("p")
    jobs = tide.submit_many([{"args": [n]} for n in range(40)], target="work.mark", provider="p")
    assert tide.resume("p") == 40
    for job in jobs:
        job.wait(60)

    times = [event.at.timestamp() for event in launches(project)]
    for first, start in enumerate(times):
        for count, end in enumerate(times[first:], 1):
            assert count <= 3 + 20 * (end - start + 0.001)  # events have whole milliseconds


def test_after_flushall_nothing_starts_until_apply_and_resume(project, tide):
    project.apply("[providers.p]")
    (worker,) = project.start_workers()
    tide.submit("work.mark", args=["before"], provider="p").wait(30)
    project.store.redis.flushall()
    wait_until(lambda: project.store.redis.exists("lowtide:pause"), "the worker to notice")
    job = tide.submit("work.mark", args=["after"], provider="p")
    let_every_worker_ask(project)

    assert marks(project) == ["before"]
    fixes = [reason["fix"] for reason in project.json("why", job.id)["reasons"]]
    assert fixes == ["lowtide resume", "lowtide apply"]
    assert "Run `lowtide apply`" in worker.output()
    project.run("apply")
    project.run("resume")
    job.wait(30)


def test_kill_9_makes_the_job_unknown_and_only_a_person_runs_it_again(project, tide):
    project.apply('lease = "2s"')
    (victim,) = project.start_workers()
    job = tide.submit("work.until_released", args=["once"])
    wait_until(lambda: marks(project))
    project.start_workers()
    victim.kill()
    killed_at = project.store.now()
    with pytest.raises(JobFailed, match="unknown"):
        job.wait(30)
    assert (job.receipt.ended_at - killed_at).total_seconds() <= 2 + 2

    rq(project, "requeue", "--all", "--queue", "default.default.default.0", "-S", "json")
    let_every_worker_ask(project)
    assert (job.state, marks(project)) == ("unknown", ["once"])
    project.write("release", "")
    project.run("retry", job.id)
    assert job.wait(30) == "once"


def test_sigterm_drains(project, tide):
    project.apply()
    (worker,) = project.start_workers(1, "--slots", "1")
    running, waiting = (tide.submit("work.until_released", args=[name]) for name in "ab")
    wait_until(lambda: marks(project))
    worker.terminate()
    wait_until(lambda: "Stopping after 1" in worker.output())
    project.write("release", "")
    assert worker.wait(30) == 0
    assert (running.state, waiting.state) == ("succeeded", "waiting")
    assert read_status(project.store).workers == []


def test_cancel_and_timeout_end_running_jobs_and_keep_what_they_printed(project, tide):
    project.apply()
    project.start_workers()
    canceled = tide.submit("work.until_released", args=["a"])
    wait_until(lambda: "so far" in canceled.logs())
    canceled.cancel()
    slow = project.json("add", "--timeout", "0.3s", "--wait", "--", "sleep", "60", status=1)
    project.wait_for(canceled.id, "canceled")
    assert canceled.receipt.summary == "so far so good"
    assert slow["state"] == "failed"
    assert "timed out" in slow["error"]


def test_a_burst_sees_retries_and_holds_through_and_leaves_what_is_far_off(project, tide):
    project.apply()
    flaky = tide.submit("work.fail_twice", retries=2, backoff="50ms")
    later = tide.submit("work.mark", args=["later"], delay="1h")
    missing = tide.submit("nowhere.to_be_found")
    project.run("worker", "--burst")
    assert (flaky.state, flaky.receipt.attempts, later.state) == ("succeeded", 3, "waiting")
    assert (missing.state, missing.receipt.attempts) == ("failed", 1)

    project.write("marks", "")
    held = tide.submit("work.turned_away_once")
    project.run("worker", "--burst")
    assert (held.state, held.receipt.attempts, float(held.receipt.cost)) == ("succeeded", 1, 0.25)


def test_a_worker_that_lacks_a_program_burns_no_jobs(project, tide):
    project.apply(
        '[providers.p]\n[handlers.h]\nkind = "command"\nargv = ["./h.sh"]\nprovider = "p"'
    )
    project.start_workers()
    own, borrowed = tide.submit("h", "text"), tide.submit("h", "text", provider="default")
    for job in (own, borrowed):
        wait_until(lambda job=job: any("h.sh" in reason.detail for reason in job.why()))
    project.write("h.sh", "#!/bin/sh\ncat").chmod(0o755)
    assert own.wait(30) == borrowed.wait(30) == "text"


def test_a_full_redis_takes_an_outcome_though_it_refuses_the_next_claim(project, tide):
    project.apply()
    running = tide.submit("work.until_released", args=["first"])
    waiting = tide.submit("work.mark", args=["second"])
    project.start("worker", "--slots", "1")
    wait_until(lambda: marks(project))
    project.store.redis.config_set("maxmemory", 1)
    project.write("release", "")
    assert (running.wait(30), marks(project)) == ("first", ["first"])
    project.store.redis.config_set("maxmemory", 0)
    assert waiting.wait(30) == {"name": "second"}


def test_outcomes_outlive_redis_and_the_worker(start_redis, tmp_path):
    server = start_redis("--appendonly", "yes", "--appendfsync", "always")
    project = Project(tmp_path, server.url)
    try:
        project.apply()
        job = prepare(project).submit("work.until_released", args=["kept"])
        (worker,) = project.start_workers()
        wait_until(lambda: marks(project))
        server.kill()
        project.write("release", "")
        wait_until(lambda: list(tmp_path.glob(".lowtide/outcomes/*.json")))
        worker.send_signal(signal.SIGKILL)

        successor = project.start("worker")
        wait_until(lambda: "unreachable" in successor.output())
        assert "unreachable" in project.run("status", status=1).stderr
        server.start()
        assert (job.wait(30), marks(project)) == ("kept", ["kept"])
        wait_until(lambda: not list(tmp_path.glob(".lowtide/outcomes/*")))
    finally:
        project.close()


def test_rq_reads_our_jobs_and_disturbs_none(project, tide):
    project.apply("[providers.p]")
    (worker,) = project.start_workers(1, "--slots", "1")
    redis, lane = project.store.redis, Queue("p.default.default.0", connection=project.store.redis)
    done = tide.submit("work.mark", args=[7], provider="p")
    failed = tide.submit("work.mark", provider="p")
    running, waiting = (tide.submit("work.until_released", args=[n], provider="p") for n in "ab")
    project.wait_for(running.id, "running")

    info = rq(project, "info").stdout
    assert "1, 1 executing, 1 finished, 1 failed" in info
    assert "1 workers" in info and str(worker.pid) in info
    read = {
        job: Job.fetch(job.id, redis, JSONSerializer) for job in (done, failed, running, waiting)
    }
    assert [job.get_status().value for job in read.values()] == [
        "finished",
        "failed",
        "started",
        "queued",
    ]
    assert (read[done].func_name, read[done].args) == ("work.mark", [7])
    assert read[done].return_value() == {"name": 7}
    assert read[done].enqueued_at <= read[done].started_at <= read[done].ended_at
    assert "TypeError" in read[failed].latest_result().exc_string
    assert len(read[running].get_executions()) == 1
    assert lane.job_ids == [waiting.id]

    project.write("release", "")
    assert [running.wait(30), waiting.wait(30)] == marks(project)[1:] == ["a", "b"]
    read[failed].requeue()
    wait_until(lambda: (receipt := failed.receipt) and receipt.attempts == 2)


@pytest.mark.parametrize("serializer", ["pickle", "json"])
def test_a_stock_worker_on_our_lane_runs_nothing_and_loses_nothing(project, tide, serializer):
    project.apply()
    tide.pause()
    jobs = [tide.submit("work.mark", args=[n]) for n in range(3)]
    lane, url = "default.default.default.0", project.env["LOWTIDE_REDIS_URL"]
    stock = project.start("worker", "-u", url, "-S", serializer, lane, module="rq.cli")
    wait_until(lambda: project.store.redis.zcard(f"rq:failed:{lane}") == 3)
    stock.kill()
    assert (marks(project), [job.state for job in jobs]) == ([], ["waiting"] * 3)
    tide.resume()
    project.run("worker", "--burst", "--slots", "1")
    assert [job.wait(0) for job in jobs] == [{"name": n} for n in range(3)]
    assert marks(project) == ["0", "1", "2"]
    assert project.store.redis.keys("rq:failed:*") == []
