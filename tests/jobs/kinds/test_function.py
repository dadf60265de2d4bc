import json
import os
import sys
from contextlib import closing
from decimal import Decimal

import pytest

from lowtide.admission.usage import NOTHING_USED, Usage
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.policy.handlers import FunctionHandler
from tests.support import wait_until
from tests.support.executions import Runner, execution, logged


def function(name, **settings):
    return FunctionHandler(function=f"tests.jobs.kinds.functions.{name}", **settings)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    runner = Runner(home=tmp_path_factory.mktemp("home"))
    yield runner
    runner.close()


@pytest.fixture(params=["process", "thread"])
def run(request, shared, tmp_path, monkeypatch):
    """Runs a job under each isolation."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run_in_thread(handler, job):
        runner = Runner(home=tmp_path, isolation="thread")  # not earlier: pytest swaps sys.stdout
        try:
            return runner.run(handler, job)
        finally:
            runner.close()

    return shared.run if request.param == "process" else run_in_thread


def test_a_function_gets_its_arguments_and_returns_json(run):
    outcome = run(function("add"), execution("你", b="好"))
    assert (outcome.state, outcome.result_json, outcome.output) == ("succeeded", '"你好"', "你好")


def test_an_async_function_is_awaited(run):
    outcome = run(function("add_later"), execution(1, 2))
    assert (outcome.result_json, outcome.usage) == ("3", Usage(tokens=3))


def test_what_it_prints_is_its_log_and_its_summary(run):
    job = execution("read 3 pages")
    assert run(function("chatter"), job).output == "read 3 pages"
    assert sorted(logged(job).splitlines()) == ["on stderr", "read 3 pages"]


@pytest.mark.parametrize("name", ["add", "add_later", "add_decorated"])
def test_arguments_that_this_version_cannot_take_leave_the_job_to_other_workers(run, name):
    outcome = run(function(name), execution(1, 2, newer=3))
    assert (outcome.is_uncallable, outcome.usage) == (True, NOTHING_USED)
    assert "unexpected keyword argument 'newer'" in outcome.error


def test_a_type_error_from_within_the_function_is_its_own_failure(run):
    for outcome in (
        run(function("add"), execution(1, "2")),
        run(function("call_itself_wrongly"), execution(1)),
    ):
        assert (outcome.state, outcome.is_uncallable) == ("failed", False)


def test_an_exception_fails_the_job(run):
    job = execution("no such\npage")
    outcome = run(function("fail"), job)
    assert (outcome.state, outcome.error) == ("failed", "ValueError: no such page")
    assert "raise ValueError(text)" in outcome.traceback
    assert logged(job) == outcome.traceback


@pytest.mark.parametrize(("kind", "error"), [("set", "JSON"), ("nan", "JSON"), ("huge", "1 MiB")])
def test_a_result_that_cannot_be_stored_is_not_paid_for_again(run, kind, error):
    outcome = run(function("unserializable"), execution(kind))
    assert (outcome.state, outcome.needs_person) == ("failed", True)
    assert error in outcome.error


def test_a_missing_function_costs_nothing(run):
    outcome = run(function("absent"), execution())
    assert (outcome.state, outcome.usage) == ("failed", NOTHING_USED)
    assert "cannot import tests.jobs.kinds.functions.absent" in outcome.error


@pytest.mark.parametrize(
    ("name", "options", "hold"),
    [
        ("RateLimited", {"retry_after": "30"}, Hold("rate_limited", 30)),
        ("RateLimited", {"retry_after": "Wed, 21 Oct 2015 07:28:00 GMT"}, Hold("rate_limited", 0)),
        ("RateLimited", {"retry_after": "soon"}, Hold("rate_limited")),
        ("OutOfCredit", {}, Hold("out_of_credit")),
        ("BadCredentials", {}, Hold("bad_credentials")),
    ],
)
def test_a_function_that_was_turned_away_is_put_back(run, name, options, hold):
    outcome = run(function("refuse"), execution(name, **options))
    assert (outcome.state, outcome.hold, outcome.usage) == ("put_back", hold, NOTHING_USED)


@pytest.mark.parametrize(("idempotent", "state"), [(False, "failed"), (True, "put_back")])
def test_after_spending_only_an_idempotent_job_is_put_back(run, idempotent, state):
    outcome = run(function("refuse"), execution("RateLimited", cost=1, idempotent=idempotent))
    assert (outcome.state, outcome.hold, outcome.usage.cost) == (state, Hold("rate_limited"), 1)
    assert outcome.needs_person != idempotent


def test_secrets_are_masked(run, monkeypatch):
    monkeypatch.setenv("API_KEY", 'sk-"12345"')
    job = execution("API_KEY")
    outcome = run(function("leak", env=["API_KEY"]), job)
    assert (json.loads(outcome.result_json), logged(job)) == ({"key": ["***"]}, "***\n")
    failure = run(function("leak_by_failing", env=["API_KEY"]), job)
    assert failure.error == "RuntimeError: 401 for ***"
    assert "12345" not in failure.traceback + logged(job)


def test_an_async_function_can_time_out(run):
    outcome = run(function("wait_for_ever"), execution(timeout_s=0.2))
    assert (outcome.state, outcome.error) == ("failed", "timed out after 0.2s")


def test_an_async_function_can_be_canceled(run, background):
    job = execution()
    running = background(run, function("wait_for_ever"), job)
    wait_until(lambda: logged(job))
    job.cancellation.request()
    assert (running.result().state, running.result().output) == ("canceled", "waiting")


@pytest.mark.parametrize(("state", "timeout_s"), [("canceled", 60), ("failed", 0.01)])
def test_a_function_that_is_stopped_while_python_starts_costs_nothing(
    state, timeout_s, tmp_path, monkeypatch, background
):
    never_ready = "import signal; print('starting', flush=True); signal.pause()"
    monkeypatch.setattr("lowtide.jobs.process.children._START", never_ready)
    job = execution(1, 2, timeout_s=timeout_s)
    with closing(Runner(home=tmp_path)) as runner:
        running = background(runner.run, function("add"), job)
        if state == "canceled":
            wait_until(lambda: logged(job))
            job.cancellation.request()
        assert (running.result().state, running.result().usage) == (state, NOTHING_USED)


def test_reports_add_up_across_the_jobs_threads(shared):
    outcome = shared.run(function("spend"), execution())
    assert outcome.usage == Usage(Decimal("0.3"), input_tokens=10)
    assert outcome.details == {"follow_ups": ["Call Ann"]}


def test_a_killed_function_keeps_what_it_printed_and_reported(shared, background):
    job = execution()
    running = background(shared.run, function("spend_and_hang"), job)
    wait_until(lambda: logged(job))
    job.cancellation.request()
    outcome = running.result()
    assert (outcome.state, outcome.output, outcome.usage.cost) == ("canceled", "so far so good", 2)


def test_a_function_that_exits_politely_when_stopped_has_not_succeeded(shared, background):
    job = execution()
    running = background(shared.run, function("exit_politely"), job)
    wait_until(lambda: logged(job))
    job.cancellation.request()
    assert running.result().state == "canceled"


def test_a_child_is_reused_but_only_with_the_same_variables(shared, monkeypatch):
    monkeypatch.setenv("REGION", "eu")
    first, listed, second = (
        json.loads(shared.run(function("whereabouts", env=env), execution()).result_json)
        for env in ([], ["REGION"], [])
    )
    assert first["pid"] == second["pid"] != listed["pid"]
    assert first["cwd"] != second["cwd"]
    assert first["env"]["LOWTIDE_JOB_ID"] != second["env"]["LOWTIDE_JOB_ID"]
    assert (listed["env"]["REGION"], second["env"].get("REGION")) == ("eu", None)


def test_a_child_that_dies_fails_one_job_only(shared):
    assert "killed by SIGKILL" in shared.run(function("crash"), execution()).error
    assert shared.run(function("add"), execution(1)).state == "succeeded"


def test_functions_are_imported_from_the_workers_directory(runner, tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").touch()
    (tmp_path / "shop/broken.py").write_text("import absent_library")
    (tmp_path / "jobs.py").write_text("def hello(): return 'hi'")
    assert runner.run(FunctionHandler(function="jobs.hello"), execution()).output == "hi"
    broken = runner.run(FunctionHandler(function="shop.broken.run"), execution())
    assert "No module named 'absent_library'" in broken.error
    runner.close()
    assert not os.listdir(tmp_path / "home/workspaces")


def test_a_fixed_workspace_stays_though_it_looks_like_a_fresh_one(runner, tmp_path):
    (fixed := tmp_path / "fixed").mkdir(0o700)
    outcome = runner.run(FunctionHandler(function="os.getcwd", workspace=str(fixed)), execution())
    assert os.path.samefile(outcome.output, fixed)


def test_a_function_finds_nothing_that_an_earlier_one_left_or_changed(runner):
    def call(name, *args):
        return runner.run(FunctionHandler(function=name), execution(*args))

    first = call("os.getcwd")
    assert "workspace" not in first.details and not os.path.exists(first.output)
    kept = call("os.mkdir", "notes").details["workspace"]
    assert call("os.listdir").result_json == "[]"
    call("os.chmod", ".", 0o777)
    assert json.loads(call("os.stat", ".").result_json)[0] & 0o777 == 0o700
    assert os.listdir(kept) == ["notes"]
