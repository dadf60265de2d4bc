"""A fault of the host is not the job's: the job goes back, and the worker backs off."""

import os
import resource
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from lowtide import Client
from lowtide.host.settings import load_settings
from lowtide.host.worker import make_engine
from lowtide.jobs.policy.handlers import CommandHandler, FunctionHandler
from lowtide.jobs.running import claim
from lowtide.jobs.worker import backoff, claims, late
from tests.support import wait_until
from tests.support.executions import execution


@pytest.fixture
def tide(project):
    project.apply("[providers.p]")
    with Client(project.env["LOWTIDE_REDIS_URL"]) as client:
        yield client


@pytest.fixture
def ticks(monkeypatch):
    """Moves the clock by which claims age."""
    clock = SimpleNamespace(ahead_s=0, monotonic=lambda: time.monotonic() + clock.ahead_s)
    clock.time_ns = time.time_ns
    for module in (claims, claim, late):
        monkeypatch.setattr(module, "time", clock)
    return clock


def work(project, slots=4, **options):
    settings = load_settings(project.folder / "lowtide.toml")
    engine = make_engine(settings, project.store, slots=slots, isolation="thread")
    return engine.run(burst=True, **options)


def host_reason(job):
    return next((reason.detail for reason in job.why() if reason.code == "host"), "")


def test_jobs_wait_for_a_home_that_can_be_written(project, tide):
    blocker = project.write("home", "a file, which even root cannot make a folder in")
    jobs = tide.submit_many([{}] * 8, target="os.getpid", provider="p")
    (worker,) = project.start_workers(1, "--slots", "2", env={"LOWTIDE_HOME": str(blocker)})
    wait_until(lambda: "LOWTIDE_HOME" in host_reason(jobs[0]))
    assert not any(job.receipt for job in jobs)

    blocker.unlink()
    assert all(job.wait(30) and job.receipt.attempts == 1 for job in jobs)
    assert worker.output().count("Backing off") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_worker_that_is_short_of_files_runs_fewer_jobs_at_once(project, tide):
    (worker,) = project.start_workers(1, "--slots", "30")
    resource.prlimit(worker.pid, resource.RLIMIT_NOFILE, (100, 100))
    script = f"until [ -e {project.folder}/release ]; do sleep 0.2; done"
    project.apply(f'[handlers.h]\nkind = "command"\nargv = ["sh", "-c", "{script}"]')
    with Client(project.env["LOWTIDE_REDIS_URL"]) as knowing:
        jobs = knowing.submit_many([{}] * 40, target="h")
        wait_until(lambda: "ulimit -n" in host_reason(jobs[-1]))
        project.write("release", "")
        assert all(job.wait(30) == "" and job.receipt.attempts == 1 for job in jobs)


def test_a_python_that_does_not_start_burns_no_job(runner, monkeypatch):
    assert runner.run(CommandHandler(argv=["true"]), execution()).state == "succeeded"
    for program in ("/bin/false", "/no/python"):
        monkeypatch.setattr(sys, "executable", program)
        outcome = runner.run(FunctionHandler(function="os.getpid"), execution())
        assert (outcome.state, outcome.is_host_fault) == ("put_back", True)


@pytest.mark.parametrize("name", ["lowtide-slot", "lowtide-tidy"])
def test_a_thread_that_cannot_start_costs_neither_the_worker_nor_an_attempt(
    project, tide, monkeypatch, name
):
    start, refusals = threading.Thread.start, [RuntimeError("can't start new thread")]

    def start_unless_refused(thread):
        if thread.name == name and refusals:
            raise refusals.pop()
        start(thread)

    monkeypatch.setattr("lowtide.jobs.threads.inheritance._START", start_unless_refused)
    monkeypatch.setattr(threading.Thread, "start", start)  # so that it is restored afterwards
    job = tide.submit(os.getpid, provider="p")
    assert work(project, slots=1, max_jobs=1) == 1
    assert (refusals, job.state, job.receipt.attempts) == ([], "succeeded", 1)


def test_the_wait_doubles_with_each_try_and_the_slots_come_back():
    state = backoff.Backoff(8)
    for running in (5, 3):
        state.note_fault("no room", running=running, asked_at=0)
    assert (state.slots, state.wait_s) == (3, 0.5)
    state.note_fault("no room", running=3, asked_at=time.monotonic() + 1)
    assert state.wait_s == 1
    steps = [(state.step(), state.slots, state.cause)[1:] for _ in range(4)]
    assert steps == [(4, "no room"), (6, "no room"), (8, "no room"), (8, None)]


def slow_down(project, monkeypatch, ticks, *, latency_s=0, meanwhile=lambda: None):
    """Each reply that carries jobs takes two seconds longer."""
    send = project.store.run_together

    def run_together(calls):
        replies = send(calls)
        ticks.ahead_s += latency_s
        if "slots" in calls[-1][1] and isinstance(replies[-1], list) and replies[-1][1:]:
            ticks.ahead_s += 2
            meanwhile()
        return replies

    monkeypatch.setattr(project.store, "run_together", run_together)


@pytest.mark.parametrize("latency_s", [0, 3])
def test_jobs_run_on_a_link_on_which_every_claim_is_late(
    project, tide, monkeypatch, ticks, latency_s
):
    jobs = [tide.submit(len, args=["x" * n], provider="p") for n in range(6)]
    slow_down(project, monkeypatch, ticks, latency_s=latency_s)
    assert work(project) == 6
    assert [(job.wait(0), job.receipt.attempts) for job in jobs] == [(n, 1) for n in range(6)]


@pytest.mark.parametrize("late_claims", [1, 2])
def test_a_pause_that_overtakes_a_late_claim_holds(project, tide, monkeypatch, ticks, late_claims):
    job, seen = tide.submit(os.getpid, provider="p"), []

    def pause_at_the_last():
        seen.append(job.state)
        if len(seen) == late_claims:
            tide.pause("p")

    slow_down(project, monkeypatch, ticks, meanwhile=pause_at_the_last)
    assert work(project) == 0
    assert (seen, job.state) == (["running"] * late_claims, "waiting")


def test_a_reply_carries_few_large_jobs(fleet):
    fleet.apply()
    fleet.add_many(3, args=["x" * 300_000])
    fleet.claim(0)
    answer = fleet.claimer.read(fleet.store.run(*fleet.claimer.call(16)))
    assert (len(answer.claims), answer.wait_s) == (1, 0)
