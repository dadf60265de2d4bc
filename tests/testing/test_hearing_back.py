"""What a job carries and what is heard of it: metadata, spans and logs."""

import json
import logging
import subprocess
import sys
from datetime import datetime

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from lowtide import UsageError, current_job, report
from lowtide.base.logs import JsonFormat
from lowtide.cli.setup.foreground import _print_receipt
from lowtide.jobs.model.request import JobRequest
from tests.files.reading import read_jobs

TRACE_ID, SPAN_ID = "a" * 32, "b" * 16
TRACEPARENT = f"00-{TRACE_ID}-{SPAN_ID}-01"
FAMILY = """
[handlers.parent]
kind = "function"
function = "myapp.parent"
spawns = ["child"]
[handlers.child]
kind = "function"
function = "myapp.child"
"""
MYAPP = """
import logging, os, threading
import lowtide
from opentelemetry import trace

def parent():
    lowtide.current_job().spawn("child")
    return lowtide.Then("myapp.child")

def child():
    return [os.getpid(), os.environ.get("TRACEPARENT"), current_span()]

def current_span():
    return f"{trace.get_current_span().get_span_context().span_id:016x}"

def talk(name):
    logger = logging.getLogger("myapp")
    logger.debug("too fine")
    logger.info("hello %s", name)
    logging.getLogger("httpx").info("a secret URL")
    thread = threading.Thread(target=logger.warning, args=[f"key {os.environ['APP_KEY']}"])
    thread.start()
    thread.join()

def talk_as_configured():
    logging.basicConfig(format="mine: %(message)s", level=logging.DEBUG)
    logging.getLogger("myapp").debug("fine")
"""


def metadata():
    return current_job().metadata


def fail_once():
    report(cost="0.25")
    with trace.get_tracer("myapp").start_as_current_span("own"):
        if current_job().attempt == 1:
            raise OSError("it broke")


def pay_with_a_permit():
    with current_job().permit(cost=1) as permit:
        permit.report(cost="0.5")


@pytest.fixture
def spans(monkeypatch):
    """OpenTelemetry is set up for one test, and this gives the spans of a name."""
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    return lambda name: [span for span in exporter.get_finished_spans() if span.name == name]


def test_metadata_reaches_the_job_and_its_receipt(start):
    fleet = start()
    given = {"order": 17, "名": ["<b>", None, {"deep": 1.5}]}
    jobs = [fleet.client.submit(metadata, metadata=each) for each in (given, None)]
    assert [receipt.metadata for receipt in fleet.run()] == [given, {}]
    assert [job.wait(0) for job in jobs] == [given, {}]


def test_what_is_not_given_is_not_stored(fleet):
    fleet.apply()
    job = fleet.add(metadata={}, traceparent="")
    fleet.drain()
    stored = fleet.store.redis.hkeys(f"rq:job:{job}") + list(
        fleet.store.redis.xrange("lowtide:events")[-1][1]
    )
    words = (b"trace", b"metadata", b"entered", b"given_key", b"ended_in")
    assert [name for name in stored if any(word in name for word in words)] == []


def test_what_cannot_be_carried_is_refused(fleet):
    fleet.apply()
    circle = {}
    circle["self"] = circle
    for options, said in [
        ({"metadata": [1]}, "is no object"),
        ({"metadata": "order=17"}, "must be a JSON object"),
        ({"metadata": {"a": {1: 2}}}, "the key 1 is not text"),
        ({"metadata": {"a": datetime.min}}, "datetime is not JSON"),
        ({"metadata": {"a": float("nan")}}, "must be a JSON object"),
        ({"metadata": {"a": "\udc80"}}, "must be a JSON object"),
        ({"metadata": circle}, "nested over 20"),
        ({"metadata": {"a": "密" * 1400}}, "over the limit of 4 KiB"),
        ({"traceparent": TRACEPARENT.replace("a", "0")}, "is no traceparent"),
        ({"traceparent": TRACEPARENT + "-more"}, "is no traceparent"),
        ({"traceparent": TRACEPARENT + "\n"}, "is no traceparent"),
        ({"tracestate": "a=1\r\nb: 2"}, "is no tracestate"),
    ]:
        with pytest.raises(UsageError, match=said):
            fleet.add(**options)
    assert fleet.claim() == []


def test_a_job_file_may_still_have_such_columns_of_its_own(tmp_path):
    (file := tmp_path / "jobs.csv").write_text("text,metadata,traceparent\nhello,mine,too\n")
    (request,) = read_jobs(file, JobRequest(target="echo", metadata={"a": 1})).values()
    assert request.options == {"metadata": {"a": 1}}


def test_the_api_takes_the_trace_from_its_headers(client_of, store):
    client, found = client_of("acme"), []
    for given in (TRACEPARENT, "garbled"):
        body = {"handler": "echo", "metadata": {"order": 17}}
        headers = {"traceparent": given, "tracestate": "shop=1"}
        job = client.post("/api/v1/jobs", json=body, headers=headers).json()["id"]
        assert client.get(f"/api/v1/jobs/{job}").json()["metadata"] == {"order": 17}
        found.append(store.redis.hmget(f"rq:job:{job}", ["lt_traceparent", "lt_tracestate"]))
    assert found == [[TRACEPARENT.encode(), b"shop=1"], [None, None]]


def test_submit_wait_and_run_are_spans_of_the_callers_trace(start, spans):
    fleet = start()
    with trace.get_tracer("myapp").start_as_current_span("request") as request:
        job = fleet.client.submit(fail_once, tenant="acme", retries=1, backoff="1s")
    for waited in ("1h", "2m"):
        fleet.advance(waited)
        fleet.run()

    (submit,), waits, runs = (spans(f"lowtide.{name}") for name in ("submit", "wait", "run"))
    assert (submit.parent.span_id, submit.attributes["lowtide.job"]) == (
        request.context.span_id,
        job.id,
    )
    assert {span.parent.span_id for span in waits + runs} == {submit.context.span_id}
    assert {span.context.trace_id for span in waits + runs} == {request.context.trace_id}
    assert [(wait.end_time - wait.start_time) / 1e9 for wait in waits] == [3600, 120]
    assert [wait.end_time for wait in waits] == [run.start_time for run in runs]
    assert [own.parent.span_id for own in spans("own")] == [run.context.span_id for run in runs]
    assert [run.status.description for run in runs] == ["OSError: it broke", None]
    assert dict(runs[1].attributes) == {
        "messaging.system": "lowtide",
        "lowtide.job": job.id,
        "lowtide.tenant": "acme",
        "lowtide.provider": "default",
        "lowtide.attempt": 2,
        "lowtide.state": "succeeded",
        "lowtide.cost": 0.5,
    }


def test_a_given_trace_comes_before_the_current_span(start, spans):
    fleet, other = start(), TRACEPARENT.replace("a", "c")
    with trace.get_tracer("myapp").start_as_current_span("request"):
        fleet.client.submit_many([{}, {}], target=metadata, traceparent=TRACEPARENT)
        fleet.client.submit_many(
            [{"traceparent": TRACEPARENT}, {"traceparent": other}], target=metadata
        )
        with pytest.raises(UsageError, match="is no traceparent"):
            fleet.client.submit(metadata, traceparent="garbled")
    fleet.run()
    (submit,) = spans("lowtide.submit")
    assert (f"{submit.parent.span_id:x}", submit.attributes["lowtide.jobs"]) == (SPAN_ID, 2)
    assert [f"{run.context.trace_id:x}"[0] for run in spans("lowtide.run")] == list("aaac")


def test_a_family_is_one_trace_across_processes(start, spans):
    fleet = start(FAMILY, myapp=MYAPP)
    fleet.isolation = "process"
    job = fleet.client.submit("parent")
    fleet.advance("1h")
    fleet.run()
    first, child, second = runs = spans("lowtide.run")
    assert len({run.context.trace_id for run in runs}) == 1
    assert child.parent.span_id == first.context.span_id
    assert [wait.end_time - wait.start_time for wait in spans("lowtide.wait")][1:] == [0, 0]
    _, variable, current = job.wait(0)
    assert variable.split("-")[2] == current == f"{second.context.span_id:016x}"


def test_a_worker_without_spans_hands_the_trace_to_that_job_alone(start):
    fleet = start(FAMILY, myapp=MYAPP)
    fleet.isolation = "process"
    jobs = [fleet.client.submit("child", traceparent=given) for given in (TRACEPARENT, None)]
    fleet.run()
    (pid, *traced), untraced = (job.wait(0) for job in jobs)
    assert (traced, untraced) == ([TRACEPARENT, SPAN_ID], [pid, None, "0" * 16])


def test_a_traced_job_runs_without_opentelemetry(tmp_path):
    program = f"""
import sys
sys.modules["opentelemetry"] = None
from lowtide.testing import Fleet
with Fleet() as fleet:
    job = fleet.client.submit("os.getpid", traceparent="{TRACEPARENT}")
    print(fleet.run()[0].state)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed == "succeeded\n"


def test_json_logs_have_the_job_as_fields(start, caplog, monkeypatch):
    fleet = start("[providers.p]\ndefault_cost = 2")
    caplog.set_level(logging.INFO, "lowtide")
    options = {"provider": "p", "tenant": "acme"}
    paid = fleet.client.submit(pay_with_a_permit, traceparent=TRACEPARENT, **options)
    fleet.client.submit(metadata, **options)
    receipts = fleet.run()
    monkeypatch.setattr("lowtide.cli.setup.foreground.are_logs_json", lambda: True)
    _print_receipt(receipts[0])

    lines = [json.loads(JsonFormat().format(record)) for record in caplog.records]
    began, started, ended, _, estimated, by_up = lines
    assert began.keys() == {"time", "level", "logger", "message"}
    fields = {"job": paid.id, "attempt": 1, "trace_id": TRACE_ID, **options}
    assert {name: started[name] for name in started.keys() - began.keys()} == fields
    fields |= {"state": "succeeded", "cost": 0.5, "cost_basis": "reported"}
    for line in (ended, by_up):
        assert {name: line[name] for name in line.keys() - began.keys()} == fields
    assert (estimated["cost"], estimated["cost_basis"]) == (2, "estimate")


@pytest.mark.parametrize("isolation", ["thread", "process"])
def test_logging_reaches_the_jobs_own_log(start, isolation, monkeypatch, caplog):
    monkeypatch.setenv("APP_KEY", "a-very-secret-key")
    settings = '[handlers.talk]\nkind = "function"\nfunction = "myapp.talk"\nenv = ["APP_KEY"]'
    fleet, level = start(settings, myapp=MYAPP), logging.getLogger().level
    fleet.isolation, fleet.slots = isolation, 2
    jobs = {name: fleet.client.submit("talk", name) for name in ("ada", "bo")}
    fleet.run()
    for name, job in jobs.items():
        hello, warning = job.logs().splitlines()
        assert hello == f"INFO myapp: hello {name}"
        assert warning.startswith("WARNING myapp: key ") and "very-secret" not in warning
    assert "hello" not in caplog.text and logging.getLogger().level == level


def test_a_job_in_a_process_can_still_configure_logging(start):
    fleet = start(myapp=MYAPP)
    fleet.isolation = "process"
    job = fleet.client.submit("myapp.talk_as_configured")
    fleet.run()
    assert job.logs() == "mine: fine\n"
