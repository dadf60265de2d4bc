"""An agent goes on after its worker was lost, if its processes are known to be gone."""

import os
import subprocess
from decimal import Decimal

import pytest

from lowtide.jobs.kinds.agent.sandbox import Sandbox
from lowtide.jobs.model.session import Session
from lowtide.jobs.process import lifeline
from lowtide.jobs.process.lifeline import Lifeline
from lowtide.jobs.process.workspace import Workspace
from lowtide.jobs.worker.settlement import settle_call
from lowtide.jobs.worker.spool import Spool
from tests.jobs.kinds.agent import test_agents
from tests.jobs.kinds.agent.test_check import confined
from tests.support import wait_until
from tests.support.executions import execution, logged

actor = test_agents.actor
SESSION = Session("dsh", "s", "/work", "/own", host="here", stopped_in="its job")


@pytest.fixture
def begin(fleet, tmp_path):
    """Claims the job as a worker of the host that has its session."""
    fleet.apply("""
        [providers.p]
        api = { anthropic = "http://127.0.0.1:1", key_env = "KEY" }
        price = { input = 1, output = 1 }
        default_cost = 0.5
        [handlers.code]
        kind = "agent"
        agent = "dsh"
        provider = "p"
    """)
    fleet.claimer = type(fleet.claimer)("worker", host="here")
    fleet.job_id = fleet.add(target="code", args=["Paint it"])

    def begin(session=SESSION, is_in_sandbox=True):
        (claim,) = fleet.claim()
        line = Lifeline(tmp_path, claim, is_in_sandbox=is_in_sandbox).__enter__()
        if session:
            line.keep(session)
        return line

    return begin


def die(line):
    os.close(line._fd)


def deliver(fleet, home):
    spool = Spool(home)
    for settlement in spool.left_by_others():
        fleet.store.run(*settle_call([settlement]))
        spool.forget(settlement, job_exists=True)
    return fleet.job(fleet.job_id).state


@pytest.mark.parametrize("away_s", [0, 20], ids=["within its lease", "once unknown"])
@pytest.mark.parametrize("session", [SESSION, None], ids=["after work", "before any"])
def test_it_goes_on_in_its_session_and_keeps_its_attempt(fleet, begin, tmp_path, away_s, session):
    line = begin(session)
    fleet.pass_time(away_s)
    assert deliver(fleet, tmp_path) == ("unknown" if away_s else "running")  # Its worker lives.
    die(line)
    assert deliver(fleet, tmp_path) == "waiting"
    (claim,) = fleet.claim()
    assert claim.job.attempt == 1
    assert Session.parse(claim.job.session) == session if session else not claim.job.session
    fleet.settle(claim, cost="0")
    assert fleet.job(fleet.job_id).receipt.cost == Decimal(0)
    assert fleet.leaks() == [*tmp_path.glob("*/*")] == []


def test_without_a_sandbox_only_a_restart_proves_it_gone(fleet, begin, tmp_path, monkeypatch):
    die(begin(is_in_sandbox=False))
    fleet.pass_time(20)
    assert deliver(fleet, tmp_path) == "unknown"
    monkeypatch.setattr(lifeline, "_boot", lambda: "another")
    assert deliver(fleet, tmp_path) == "waiting"


@confined
def test_it_stays_unknown_while_its_sandbox_lives(fleet, begin, tmp_path, tmp_path_factory):
    line, folder = begin(), str(tmp_path_factory.mktemp("workspace"))
    box = Sandbox(Workspace(folder, folder), [tmp_path], lifeline=line)
    argv = box.confine(["/bin/sh", "-c", "echo up; read line"], {})
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as survivor:
        assert survivor.stdout.readline() == b"up\n"
        die(line)
        fleet.pass_time(20)
        assert deliver(fleet, tmp_path) == "unknown"
    wait_until(lambda: deliver(fleet, tmp_path) == "waiting")


def test_a_job_that_keeps_losing_its_workers_is_left_to_a_person(fleet, begin, tmp_path):
    for _ in range(4):
        die(begin())
        assert deliver(fleet, tmp_path) == "waiting"
    die(begin())
    deliver(fleet, tmp_path)
    fleet.pass_time(20)
    assert deliver(fleet, tmp_path) == "unknown"


@confined
@pytest.mark.parametrize("has_session", [True, False])
def test_work_is_noted_only_with_a_session_to_remember_it(runner, actor, background, has_session):
    events = '{"type": "session", "sessionId": "s"}\n' * has_session
    events += '{"type": "text", "text": "at work"}\n'
    job = execution("task")
    future = background(runner.run, actor("dsh", events, then="sleep 60"), job)
    wait_until(lambda: "at work" in logged(job))
    file = runner.home / "running" / job.claim.execution_id
    wait_until(lambda: "stopped_in" in file.read_text() if has_session else not file.exists())
    job.cancellation.request()
    assert (future.result().state, file.exists()) == ("canceled", False)
