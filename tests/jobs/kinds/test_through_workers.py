"""Handlers under real workers and a real server."""

import os
import signal
import sys

import pytest

from lowtide import Client
from lowtide.jobs.query.selection import list_jobs
from tests.jobs.kinds.agent.test_agents import RECORDED
from tests.jobs.process.test_supervision import STRAY, alive
from tests.support import wait_until

FUNCTIONS = """
import os, subprocess, sys, lowtide

def spawn():
    print(os.getpid())
    subprocess.run([sys.executable, "-S", "-c", sys.modules[__name__].STRAY, "100"])

def spend():
    lowtide.report(cost=0.25)
    return os.environ.get("LOWTIDE_REDIS_URL")
"""


@pytest.fixture
def tide(project, server):
    with Client(server.url) as client:
        yield client


def test_a_killed_worker_leaves_no_descendant(project, tide):
    project.write("stray.py", STRAY)
    project.write("jobs.py", f"{FUNCTIONS}\nSTRAY = {STRAY!r}")
    project.apply(f"""
        [handlers.stray]
        kind = "command"
        argv = ["{sys.executable}", "{project.folder}/stray.py", "100"]
    """)
    (worker,) = project.start_workers(1, "--slots", 2)
    assert tide.submit("jobs.spend").wait(30) is None  # the Redis URL is not passed on
    assert list_jobs(project.store)[0].receipt.cost == 0.25

    jobs = [tide.submit("stray"), tide.submit("jobs.spawn")]

    def pids():
        return [pid for job in jobs for pid in job.logs().split()]

    wait_until(lambda: len(pids()) == 3)
    assert all(map(alive, pids()))
    os.kill(worker.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(alive, pids())))


def test_logs_are_followed_from_elsewhere_and_a_cancel_keeps_them(project, tide, tmp_path_factory):
    project.apply("""
        [handlers.slow]
        kind = "command"
        argv = ["sh", "-c", "trap 'echo bye; exit' TERM; echo 第一页 $API_KEY; sleep 100 & wait"]
        env = ["API_KEY"]
    """)
    project.start_workers(env={"API_KEY": "sk-0123456789"})
    job = tide.submit("slow")
    elsewhere = {"LOWTIDE_HOME": str(tmp_path_factory.mktemp("other-host"))}
    follower = project.start("logs", job.id, "-f", env=elsewhere)
    wait_until(lambda: "第一页 ***" in follower.output())
    job.cancel()
    follower.wait(30)
    assert follower.output().startswith("第一页 ***\nbye\n")
    assert (job.state, job.receipt.summary) == ("canceled", "第一页 *** bye")


def test_an_agents_refusal_keeps_200_jobs_waiting(project, tide):
    program = project.write("dsh", f"#!/bin/sh\ncat {RECORDED}/dsh-no-credit.jsonl\nexit 1\n")
    program.chmod(0o755)
    project.apply("""
        [handlers.agent]
        kind = "agent"
        agent = "dsh"
        program = "./dsh"
    """)
    jobs = tide.submit_many({"target": "agent", "args": [f"task {n}"]} for n in range(200))
    project.run("worker", "--burst", "--slots", 4)
    records = list_jobs(project.store)
    assert [(job.state, job.attempts) for job in records] == [("waiting", 0)] * 200
    assert 1 <= sum("Insufficient Balance" in job.last_error for job in records) <= 4
    assert "hold" in [reason.code for reason in jobs[-1].why()]


def test_a_fixed_workspace_has_one_job_at_a_time_in_the_fleet(project, tide):
    (notes := project.folder / "notes").mkdir()
    project.apply("""
        [handlers.note]
        kind = "command"
        argv = ["sh", "-c", "cat >> notes.txt; until [ -e go ]; do sleep 0.05; done"]
        workspace = "notes"
    """)
    project.start_workers(2, "--slots", 2)
    jobs = [tide.submit("note", args=[letter]) for letter in "abc"]
    wait_until(lambda: project.read("notes/notes.txt"))
    assert tide.submit("os.getpid").wait(30)  # the workers have had their chance to claim
    assert [job.state for job in jobs] == ["running", "waiting", "waiting"]
    (notes / "go").touch()
    jobs[-1].wait(30)
    assert project.read("notes/notes.txt") == "abc"
    assert jobs[0].receipt.details["workspace"] == str(notes)
