import os
import signal
import subprocess
import sys

import pytest

from lowtide.jobs.policy.handlers import CommandHandler, FunctionHandler
from tests.support import wait_until
from tests.support.executions import execution, logged

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper")

# Prints the id of a grandchild that ignores TERM and, on Linux, has left the session.
STRAY = """
import os, signal, sys, time
if os.fork() == 0:
    if sys.platform == "linux":
        os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if (pid := os.fork()) == 0:
        time.sleep(100)
    print(pid)
    os._exit(0)
os.wait()
time.sleep(float(sys.argv[1]))
"""

WORKER = """
import pathlib, sys
from lowtide.jobs.policy.handlers import CommandHandler
from tests.support.executions import Runner, execution
job = execution(timeout_s=100)
job.log.write = open(1, "wb", buffering=0, closefd=False).write
print(Runner(home=pathlib.Path(sys.argv[1])).run(CommandHandler(argv=sys.argv[2:]), job).state)
"""


def stray(then_sleep_s):
    return CommandHandler(argv=[sys.executable, "-S", "-c", STRAY, str(then_sleep_s)])


def alive(pid):
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    return True


def first_line(job):
    wait_until(lambda: "\n" in logged(job))
    return logged(job).splitlines()[0]


def test_a_job_ends_with_its_main_process_and_leaves_nothing(runner):
    outcome = runner.run(stray(0), execution())
    assert outcome.state == "succeeded"
    assert not alive(outcome.output)


def test_a_timeout_leaves_nothing(runner):
    handler = CommandHandler(argv=["sh", "-c", "sleep 100 & echo $!; wait"])
    runner.run(CommandHandler(argv=["true"]), execution())
    outcome = runner.run(handler, execution(timeout_s=1))
    assert (outcome.state, outcome.error) == ("failed", "timed out after 1s")
    assert not alive(outcome.output)


def test_a_cancel_leaves_nothing(runner, background):
    job = execution()
    running = background(runner.run, stray(100), job)
    pid = first_line(job)
    assert alive(pid)
    job.cancellation.request()
    assert running.result().state == "canceled"
    assert not alive(pid)


def test_a_job_gets_time_to_clean_up_but_exit_0_is_then_no_success(runner, background):
    script = "trap 'echo saved; exit 0' TERM; echo ready; while :; do sleep 0.1; done"
    job = execution()
    running = background(runner.run, CommandHandler(argv=["sh", "-c", script]), job)
    first_line(job)
    job.cancellation.request()
    assert (running.result().state, running.result().output) == ("canceled", "ready\nsaved")


def test_closing_the_runner_stops_what_still_runs(runner, background):
    job = execution()
    running = background(runner.run, CommandHandler(argv=["sh", "-c", "echo $$; sleep 100"]), job)
    pid = first_line(job)
    runner.close()
    assert running.result().state == "canceled"
    assert not alive(pid)


def test_a_job_canceled_beforehand_never_starts(runner, tmp_path):
    job = execution()
    job.cancellation.request()
    assert runner.run(CommandHandler(argv=["touch", f"{tmp_path}/ran"]), job).state == "canceled"
    assert not (tmp_path / "ran").exists()


@linux_only
def test_a_function_leaves_nothing_although_children_are_reused(runner, tmp_path):
    handler = FunctionHandler(function="tests.jobs.kinds.functions.leave_a_daemon")
    assert runner.run(handler, execution(str(tmp_path / "pid"))).state == "succeeded"
    assert not alive((tmp_path / "pid").read_text())


@linux_only
def test_a_killed_supervisor_takes_its_job_along(runner, background):
    job = execution()
    handler = CommandHandler(argv=["sh", "-c", "sleep 100 & echo $PPID $!; wait"])
    running = background(runner.run, handler, job)
    supervisor, sleeper = first_line(job).split()
    os.kill(int(supervisor), signal.SIGKILL)
    assert running.result().state == "unknown"
    wait_until(lambda: not alive(sleeper))
    assert runner.run(CommandHandler(argv=["true"]), execution()).state == "succeeded"


def test_an_idle_supervisor_that_was_killed_costs_no_job(runner):
    handler = CommandHandler(argv=["sh", "-c", "echo $PPID"])
    supervisor = runner.run(handler, execution()).output
    assert runner.run(handler, execution()).output == supervisor
    os.kill(int(supervisor), signal.SIGKILL)
    wait_until(lambda: not alive(supervisor))
    assert runner.run(handler, execution()).state == "succeeded"


def test_a_killed_worker_leaves_nothing(tmp_path):
    argv = [sys.executable, "-c", WORKER, tmp_path, *stray(100).argv]
    with subprocess.Popen(argv, stdout=subprocess.PIPE) as worker:
        pid = worker.stdout.readline()
        assert alive(pid)
        worker.kill()
    wait_until(lambda: not alive(pid))


def test_ctrl_c_in_the_workers_terminal_does_not_reach_a_job(tmp_path):
    draining = f"import signal; signal.signal(signal.SIGINT, lambda *_: None)\n{WORKER}"
    script = f"echo ready; until [ -e {tmp_path}/go ]; do sleep 0.05; done"
    argv = [sys.executable, "-c", draining, tmp_path, "sh", "-c", script]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, start_new_session=True) as worker:
        worker.stdout.readline()
        os.killpg(worker.pid, signal.SIGINT)
        (tmp_path / "go").touch()
        assert worker.stdout.read() == b"succeeded\n"


def test_many_jobs_leak_no_descriptors(runner):
    handlers = [CommandHandler(argv=["true"]), FunctionHandler(function="os.getpid")]

    def open_files():
        assert {runner.run(handler, execution()).state for handler in handlers * 10} == {
            "succeeded"
        }
        return len(os.listdir("/dev/fd"))

    assert open_files() >= open_files()
