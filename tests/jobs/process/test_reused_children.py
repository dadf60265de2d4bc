"""A job meets its process as if it were fresh."""

import json
import sys

import pytest
from rq import Queue

from lowtide.jobs.policy.handlers import FunctionHandler
from tests.support.executions import Runner, execution

WORK = """
import asyncio, contextvars, decimal, logging, os, signal, socket, sys, threading, time, warnings
from concurrent.futures import ThreadPoolExecutor

os.environ["FROM_IMPORT"] = "kept"
tenant = contextvars.ContextVar("tenant", default=None)
kept, loops, pool = [], [], ThreadPoolExecutor()
threading.Thread(target=time.sleep, args=[600], daemon=True).start()

def look():
    os.umask(mask := os.umask(0))
    return repr([
        os.getpid(), {k: v for k, v in os.environ.items() if "LOWTIDE" not in k}, mask, time.tzname,
        tenant.get(), decimal.getcontext().prec, logging.root.handlers, logging.root.level,
        signal.getsignal(signal.SIGTERM), signal.getitimer(signal.ITIMER_REAL), sys.path,
        socket.getdefaulttimeout(), sys.stdout is sys.__stdout__, warnings.filters,
    ])

def meddle():
    os.environ |= {"TENANT_KEY": "secret", "TZ": "JST-9"}
    del os.environ["FROM_IMPORT"]
    time.tzset()
    os.umask(0o777)
    tenant.set("acme")
    decimal.getcontext().prec = 2
    logging.basicConfig(level="DEBUG")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.alarm(600)
    sys.path.append("/nowhere")
    socket.setdefaulttimeout(1)
    sys.stdout = sys.stderr
    warnings.simplefilter("error")

def do(code="pass"):
    exec(code)
    return os.getpid()

async def use_client():
    loops.append(asyncio.get_running_loop())
    assert not loops[0].is_closed()
    return os.getpid()

async def leave_task():
    async def stubborn():
        try:
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(60)
    kept.append(asyncio.create_task(stubborn()))
    await asyncio.sleep(0)
    return os.getpid()

def use_client_in_own_loop():
    return asyncio.run(use_client())

def set_key(key):
    before, os.environ["TENANT_KEY"] = os.environ.get("TENANT_KEY"), key
    return os.getpid(), before
"""


@pytest.fixture
def call(runner, tmp_path):
    (tmp_path / "work.py").write_text(WORK)

    def call(name, *args, runner=runner, **settings):
        outcome = runner.run(FunctionHandler(function=f"work.{name}", **settings), execution(*args))
        return json.loads(outcome.result_json) if outcome.result_json else outcome.error

    return call


def test_what_a_job_changes_is_undone_and_what_the_import_did_is_kept(call):
    before = call("look")
    assert call("meddle") is None
    assert "FROM_IMPORT" in before
    assert call("look") == before


@pytest.mark.parametrize(
    ("code", "is_reused"),
    [("import late", True), ("import importlib; importlib.import_module('late')", False)],
)
def test_what_an_import_inside_a_job_sets_up_is_there_for_the_next(call, tmp_path, code, is_reused):
    (tmp_path / "late.py").write_text("import os; os.environ['LATE'] = '1'")
    first, second = (call("do", f"{code}; os.environ['LATE']") for _ in range(2))
    assert (type(second), first == second) == (int, is_reused)


@pytest.mark.parametrize(
    "code",
    [
        "raise ConnectionError",
        "sys.stdout.close()",
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))",
        "kept.extend(open(os.devnull) for _ in range(101))",
        "kept.append(b'x' * 300 * 2**20)",
        "threading.Thread(target=time.sleep, args=[60]).start()",
        "pool.submit(time.sleep, 60)",
    ],
)
def test_a_child_that_may_be_broken_or_leaks_is_replaced(call, code):
    first = call("do")
    assert call("do") == first
    call("do", code)
    assert isinstance(after := call("do"), int) and after != first


def test_idle_pools_and_the_threads_of_imports_do_not_cost_a_child(call):
    assert call("do", "pool.submit(int).result()") == call("do")


def test_a_task_that_ignores_its_cancel_never_meets_the_next_job(call):
    assert call("leave_task") != call("use_client")


def test_a_context_that_a_late_import_pushes_stays(call, tmp_path):
    (tmp_path / "app.py").write_text(
        "import contextvars\nv = contextvars.ContextVar('v')\nv.set(1)"
    )
    first, second = (call("do", "import app; app.v.get()") for _ in range(2))
    assert (type(first), first) == (int, second)


def test_a_module_may_rewrap_its_output(runner, tmp_path):
    (tmp_path / "wraps.py").write_text(
        "import io, sys\nsys.stdout = io.TextIOWrapper(sys.stdout.detach())\ndef say(): print('hi')"
    )
    outcomes = [runner.run(FunctionHandler(function="wraps.say"), execution()) for _ in range(2)]
    assert [outcome.output for outcome in outcomes] == ["hi", "hi"]


def test_what_a_first_job_keeps_is_no_leak(call):
    assert call("do", "kept.extend(open(os.devnull) for _ in range(101))") == call("do")


def test_a_handler_can_limit_the_jobs_of_a_process_even_among_threads(call, tmp_path, monkeypatch):
    shared = call("do")
    one, two, three = (call("do", jobs_per_process=2) for _ in range(3))
    assert shared != one == two != three
    monkeypatch.setattr("sys.path", list(sys.path))
    threads = Runner(home=tmp_path / "home", isolation="thread")
    try:
        assert len({call("do", runner=threads, jobs_per_process=1) for _ in range(2)}) == 2
    finally:
        threads.close()


def test_a_client_of_a_module_never_meets_a_closed_loop(call):
    assert [type(call("use_client_in_own_loop")) for _ in range(2)] == [int, int]
    assert call("use_client") == call("use_client")


def test_stock_jobs_share_a_loop_but_no_variables_and_no_failure(project):
    project.write("dotenv_like.py", "import os; os.environ['LOADED'] = '1'")
    project.write("work.py", f"import dotenv_like\n{WORK}")
    project.apply("[providers.p]")
    queue = Queue("p", connection=project.store.redis, serializer="json")
    shared = [queue.enqueue("work.use_client") for _ in range(2)]
    keyed = [queue.enqueue("work.set_key", key) for key in "ab"]
    queue.enqueue("work.do", "raise ConnectionError")
    after = queue.enqueue("work.do")
    project.run("worker", "--burst", "--slots", "1")

    pid = shared[0].return_value()
    assert [job.return_value() for job in shared + keyed] == [pid, pid, [pid, None], [pid, None]]
    assert after.return_value() not in (pid, None)
