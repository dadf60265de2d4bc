"""Silence is made by moving the time at which the job was last heard."""

import time
from contextlib import closing

import pytest

from lowtide.jobs.meter.meter import Meter
from lowtide.jobs.meter.permit_call import PermitCall
from lowtide.jobs.policy.handlers import CommandHandler, FunctionHandler
from lowtide.jobs.running.job import RunningJob, Shared
from tests.support import wait_until
from tests.support.executions import execution, logged

HOUR_S = 3600


def idle_for_an_hour(*args):
    job = execution(*args, timeout_s=2 * HOUR_S)
    job.idle_timeout_s = HOUR_S
    return job


@pytest.mark.parametrize(
    ("handler", "args"),
    [
        (CommandHandler(argv=["sleep", "60"]), []),
        (FunctionHandler(function="time.sleep"), [60]),
    ],
    ids=["command", "function"],
)
def test_a_silent_job_is_ended(runner, handler, args):
    job = execution(*args)
    job.idle_timeout_s = 0.05
    outcome = runner.run(handler, job)
    assert outcome.state == "failed"
    assert outcome.error.startswith("stopped after") and "without a sign of life" in outcome.error


@pytest.mark.parametrize("sign", ["echo out", "echo err >&2", 'echo {} > "$LOWTIDE_REPORT"'])
def test_output_and_reports_are_signs_of_life(runner, background, tmp_path, sign):
    script = f"echo ready; until [ -e {tmp_path}/go ]; do sleep 0.01; done; {sign}; sleep 60"
    job = idle_for_an_hour()
    future = background(runner.run, CommandHandler(argv=["sh", "-c", script]), job)
    wait_until(lambda: logged(job), "the job")
    job.heard_at -= HOUR_S / 2
    (tmp_path / "go").touch()
    wait_until(lambda: job.silent_s < HOUR_S / 4, "the sign")
    job.heard_at -= HOUR_S
    assert future.result().error == "stopped after 1h without a sign of life (idle_timeout)"


def test_a_job_whose_call_the_policy_keeps_waiting_is_not_silent(fleet, store):
    fleet.apply("[providers.p]\nrequests_per_minute = 1")
    fleet.add()
    (claim,) = fleet.claim()
    with closing(Meter(store)) as meter:
        job = RunningJob(claim, Shared(store, None, meter))
        job.idle_timeout_s = HOUR_S
        job.allow_spending()
        own = job.open_meter()
        payer = own.bill.payer

        def is_idle_an_hour_later():
            job.heard_at = own._heard_at = time.monotonic() - HOUR_S
            return job.is_idle

        first = PermitCall(own, payer, {})
        first.granted.result(20)
        first.end({}).result(20)
        assert is_idle_an_hour_later()
        second = PermitCall(own, payer, {})
        wait_until(lambda: second.waits_for, "the refusal")
        assert not is_idle_an_hour_later()
        second.end({"is_unused": True})
