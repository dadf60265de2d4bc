"""Under `--isolation thread`, a thread that serves many jobs is heard by no other job."""

import sys
from contextlib import closing

import pytest

from lowtide.jobs.policy.fleet import FleetPolicy
from tests.support import wait_until
from tests.support.executions import Runner, execution, logged

MODULE = """
import queue, threading, lowtide

work, began, may_end = queue.Queue(), threading.Event(), threading.Event()

def serve():
    while text := work.get():
        print(text)
        lowtide.report(cost=1)
        work.task_done()

def start():
    threading.Thread(target=serve, daemon=True).start()

def stay():
    began.set()
    may_end.wait(30)

def hand_over(text):
    work.put(text)
    work.join()
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(runner, name, *args):
        handlers = {"h": {"kind": "function", "function": f"serving.{name}"}}
        job = execution(*args)
        outcome = runner.run(FleetPolicy(handlers=handlers).handlers["h"], job)
        assert outcome.state == "succeeded", outcome.error
        return logged(job), outcome.usage.cost

    yield run
    sys.modules.pop("serving").work.put(None)


def test_a_thread_that_a_job_leaves_is_heard_by_no_later_one(run, tmp_path):
    (tmp_path / "serving.py").write_text(MODULE)
    with closing(Runner(home=tmp_path, isolation="thread")) as runner:
        assert run(runner, "start") == run(runner, "hand_over", "private") == ("", None)


def test_a_modules_thread_is_not_that_of_the_job_that_imported_it(run, tmp_path, background):
    (tmp_path / "serving.py").write_text(f"{MODULE}start()")
    with closing(Runner(home=tmp_path, isolation="thread")) as runner:
        first = background(run, runner, "stay")
        wait_until(lambda: hasattr(sys.modules.get("serving"), "hand_over"))
        sys.modules["serving"].began.wait(30)
        run(runner, "hand_over", "private")
        sys.modules["serving"].may_end.set()
        assert first.result() == ("", None)
