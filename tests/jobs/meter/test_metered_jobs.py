"""Real workers and SDKs, judged by the provider's own bill."""

import shutil
import subprocess
import sys
import threading
from decimal import Decimal
from pathlib import Path

import pytest

from lowtide import Client, JobFailed
from tests.jobs.meter.conftest import held, spent
from tests.support import wait_until
from tests.support.billing_provider import KEY, PRICE, Reply


@pytest.fixture
def start(project, server, provider):
    """Applies settings for provider p, starts workers, and gives a client."""
    shutil.copy(Path(__file__).with_name("work.py"), project.folder)
    with Client(server.url) as client:

        def start(more="", *arguments, workers=1, api=True, top=""):
            metered = f"api = {provider.api}" if api else ""
            project.apply(f"{top}\n[providers.p]\n{metered}\nprice = {PRICE}\n{more}")
            client.workers = project.start_workers(workers, *arguments, env={"REAL_KEY": KEY})
            return client

        yield start


def ended(job):
    return wait_until(lambda: job.receipt, f"job {job.id} to end", 60)


def test_unchanged_sdk_code_is_charged_what_the_provider_bills(start, provider, project):
    provider.usual = Reply(input=10, cached=30, written=8, long=4)
    job = start("budget = { daily = 5 }\ndefault_cost = 1").submit("work.every_route", provider="p")

    assert job.wait(60) == ["Hello"] * 6
    receipt = job.receipt
    assert (receipt.calls, receipt.cost_basis) == (7, "metered")
    assert receipt.cost == spent(project.store) == provider.bill
    assert held(project.store) == []


def test_fifty_loops_on_three_workers_use_a_budget_and_never_pass_it(start, provider, project):
    client = start("budget = { daily = 1 }\ndefault_cost = 0.01", "--slots", 17, workers=3)
    jobs = client.submit_many([{"target": "work.loop", "provider": "p"}] * 50)

    def waits_for_tomorrow(job):
        # One that is still running gives the same reason, between its refused call and its end.
        return "budget" in [r.code for r in job.why() if r.until] and job.state == "waiting"

    def is_over():
        return all(job.receipt or waits_for_tomorrow(job) for job in jobs)

    wait_until(lambda: is_over() and not held(project.store), "the budget to run out", 100)
    assert Decimal("0.9") <= provider.bill <= 1
    assert spent(project.store) == provider.bill
    receipts = [receipt for job in jobs if (receipt := job.receipt)]
    assert sum(receipt.cost for receipt in receipts) == provider.bill
    assert all("the daily budget of provider p" in receipt.error for receipt in receipts)


def test_max_cost_stops_an_sdk_at_once_and_only_a_person_renews_it(start, provider):
    job = start().submit("work.chat", args=[1000], provider="p", max_cost=0.1, retries=3)

    receipt = ended(job)
    assert (receipt.state, receipt.needs_person, receipt.attempts) == ("failed", True, 1)
    assert "the job's max_cost is 0.10" in receipt.error
    assert Decimal("0.09") <= receipt.cost == provider.bill <= Decimal("0.1")
    job.retry()
    assert Decimal("0.18") <= ended(job).cost == provider.bill <= Decimal("0.2")


def test_a_job_whose_reply_was_cut_to_fit_is_no_success(start, provider):
    provider.usual = Reply(output=5000)
    job = start().submit("work.post", args=[5000], provider="p", max_cost=0.03)

    receipt = ended(job)
    assert (receipt.state, receipt.needs_person) == ("failed", True)
    assert receipt.error.startswith("a reply was cut short at a cap: its output was limited to 1,9")
    assert provider.bill <= Decimal("0.03")
    assert "completion_tokens" in job.logs()


def test_a_job_whose_first_call_finds_no_room_waits_with_its_attempt(start, provider, project):
    client = start("budget = { daily = 0.01 }\ndefault_cost = 0.0001")
    with client.permit("p", cost=0.008):
        pass
    job = client.submit("work.post", provider="p")

    wait_until(lambda: job.state == "waiting" and [r for r in job.why() if r.code == "budget"])
    assert provider.seen == []
    project.apply(project.read("lowtide.toml").replace("0.01", "1"))
    job.wait(30)
    assert job.receipt.attempts == 1


def test_the_real_key_reaches_neither_the_job_nor_redis(start, provider, project):
    client = start(
        '[handlers.h]\nkind = "function"\nprovider = "p"\n'
        'function = "work.show_environment"\nenv = ["REAL_KEY"]'
    )
    variables = client.submit("h").wait(30)
    assert "REAL_KEY" not in variables
    assert variables["OPENAI_API_KEY"] == variables["ANTHROPIC_API_KEY"] != KEY
    assert variables["OPENAI_BASE_URL"].startswith("http://127.0.0.1:")

    provider.script = [Reply(status=429, error={"message": f"{KEY} is too fast"})]
    client.submit("work.chat", provider="p")
    wait_until(lambda: project.store.redis.exists("lowtide:holds"))
    redis = project.store.redis
    redis.config_set("rdbcompression", "no")
    assert not [key for key in redis.scan_iter() if KEY.encode() in (redis.dump(key) or b"")]


@pytest.mark.parametrize("isolation", ["process", "thread"])
def test_a_module_level_client_charges_each_job_and_tenant(start, provider, project, isolation):
    client = start("", "--slots", 1, "--isolation", isolation)
    first, second, other = (
        client.submit("work.chat", args=[times], provider="p", tenant=tenant)
        for times, tenant in [(1, "a"), (2, "a"), (3, "b")]
    )

    assert first.wait(60)[0] == second.wait(60)[0] != client.workers[0].pid
    assert other.wait(60)[0] not in (first.wait(60)[0], client.workers[0].pid)
    assert [job.receipt.calls for job in (first, second, other)] == [1, 2, 3]
    assert spent(project.store, "tenant:a") * 2 == provider.bill
    assert spent(project.store, "tenant:b") == other.receipt.cost


def test_a_handler_that_passes_the_api_itself_is_metered_in_a_thread(start, provider):
    client = start(
        '[handlers.h]\nkind = "function"\nprovider = "p"\n'
        'function = "work.with_own_client"\npasses_api = true\n'
        '[handlers.forgets]\nkind = "function"\nprovider = "p"\n'
        'function = "work.describe"\npasses_api = true\ncost = 0.25',
        *("--isolation", "thread"),
    )
    job = client.submit("h")
    assert job.wait(60) == client.workers[0].pid
    assert job.receipt.cost == provider.bill > 0

    without_call = ended(client.submit("forgets"))
    assert (without_call.cost, without_call.cost_basis) == (0, "metered")


def test_a_call_is_not_counted_again_by_a_report_or_an_estimate(start, provider):
    client = start("default_cost = 0.05")
    reporting = client.submit("work.post_and_report", provider="p")
    assert ended(reporting).cost == provider.bill

    provider.usual = Reply(status=400, error={"message": "No."})
    refused = client.submit("work.post", provider="p")
    assert (ended(refused).state, refused.receipt.cost) == ("failed", 0)


def test_a_429_holds_the_fleet_and_the_sdk_gets_through_after_it(start, provider):
    provider.script = [Reply(status=429, headers={"retry-after": "3600"})]
    client = start()
    job = client.submit("work.chat", provider="p")

    wait_until(lambda: job.state == "waiting" and [r for r in job.why() if r.code == "hold"])
    assert len(provider.seen) == 1
    provider.script = [Reply(status=429, headers={"retry-after-ms": "10"})]
    client.resume("p")
    assert job.wait(60)[1] == "Hello"
    assert (job.receipt.attempts, job.receipt.calls, job.receipt.cost) == (1, 1, provider.bill)


def test_a_killed_worker_leaks_nothing_and_its_call_is_a_marked_estimate(start, provider, project):
    provider.script = [Reply(), Reply(gate=threading.Event())]
    client = start("budget = { daily = 5 }\ndefault_cost = 1", top='lease = "2s"')
    job = client.submit("work.loop", provider="p")
    wait_until(lambda: len(provider.seen) == 2)
    client.workers[0].kill()

    with pytest.raises(JobFailed):
        job.wait(30)
    receipt = job.receipt
    assert (receipt.state, receipt.cost_basis, receipt.calls) == ("unknown", "estimate", 2)
    assert provider.bill <= receipt.cost == spent(project.store) < Decimal("0.01")
    assert held(project.store) == []


GIVES_UP_AND_EXITS = """
import atexit, contextlib, sys, threading, time
from lowtide import Client
from lowtide.jobs.meter.admitter import Admitter

reading, exiting = threading.Event(), threading.Event()

def read_slowly(_):
    reading.set()
    exiting.wait()
    time.sleep(0.2)
    print("read", flush=True)

Admitter._refresh = read_slowly
with contextlib.suppress(TimeoutError), Client(sys.argv[1]).permit("p", cost=1, timeout=0.5):
    pass
reading.wait()
atexit.register(exiting.set)
"""


def test_a_program_does_not_exit_in_the_middle_of_reading_the_policy(project, server):
    """Inside pydantic, that would abort it."""
    project.apply("[providers.p]")
    argv = [sys.executable, "-c", GIVES_UP_AND_EXITS, server.url]
    assert b"read" in subprocess.check_output(argv, timeout=60)


def test_a_worker_without_the_key_leaves_the_jobs_waiting_and_says_why(project, server, provider):
    project.apply(f"[providers.p]\napi = {provider.api}")
    project.env.pop("REAL_KEY", None)
    project.start_workers()
    with Client(server.url) as client:
        job = client.submit("os.getpid", provider="p")
        wait_until(lambda: [reason for reason in job.why() if "lacks REAL_KEY" in reason.detail])


@pytest.mark.parametrize("isolation", ["process", "thread"])
def test_permits_in_a_job_are_priced_each_on_its_own(start, project, isolation):
    client = start(
        "budget = { daily = 1 }\ndefault_cost = 0.05", "--isolation", isolation, api=False
    )
    plain = client.submit("work.with_permits", args=[0.0015, 0.02], provider="p")
    together = client.submit("work.with_async_permits", args=[20], provider="p")
    capped = client.submit("work.with_permits", args=[0.1] * 5, provider="p", max_cost=0.25)

    assert (ended(plain).cost, plain.receipt.cost_basis) == (Decimal("0.0245"), "reported")
    assert (ended(together).cost, together.receipt.calls) == (Decimal("0.2"), 20)
    assert (ended(capped).cost, capped.receipt.needs_person) == (Decimal("0.2"), True)
    assert "max_cost is 0.25" in capped.receipt.error
    assert held(project.store) == []


def test_a_report_counts_at_once_so_no_job_starts_on_money_that_is_gone(start, project):
    client = start("budget = { daily = 1 }\ndefault_cost = 0.1", api=False)
    running = client.submit("work.report_and_stay", kwargs={"cost": 0.95}, provider="p")
    wait_until(lambda: spent(project.store) == Decimal("0.95"))

    assert "budget" in [reason.code for reason in client.submit("os.getpid", provider="p").why()]
    assert project.json("show", running.id)["cost"] == 0.95
    running.cancel()
    assert ended(running).cost == spent(project.store) == Decimal("0.95")


@pytest.mark.parametrize("isolation", ["process", "thread"])
def test_without_the_meter_a_job_stops_at_the_first_step_past_max_cost(start, project, isolation):
    steps = project.folder / "steps"
    client = start("", "--isolation", isolation, api=False)
    job = client.submit("work.report_steps", args=[str(steps)], provider="p", max_cost=0.45)

    receipt = ended(job)
    assert (receipt.state, receipt.needs_person, receipt.cost) == ("failed", True, Decimal("0.5"))
    assert "max_cost" in receipt.error
    assert steps.read_text() == "xxxxx"


def test_a_commands_report_file_is_read_while_it_runs(start, project):
    client = start(api=False)
    script = """echo '{"cost": 0.3} {"cost": 0.3}' > "$LOWTIDE_REPORT"; sleep 600"""
    added = project.json("add", "--provider", "p", "--max-cost", "0.5", "--", "sh", "-c", script)
    receipt = ended(client.job(added["id"]))
    assert (receipt.state, receipt.cost) == ("failed", Decimal("0.6"))


def test_reports_that_used_to_go_wrong(start):
    client = start(
        "[providers.p.models.big]\nprice = { input = 30, output = 30 }",
        "--isolation",
        "thread",
        api=False,
    )
    nan = client.submit("work.report_nan", provider="p", retries=2)
    assert (nan.wait(30), nan.receipt.cost) == ("kept", Decimal("0.003"))
    assert "ignored in the job's report: 'cost'" in nan.logs()

    for _ in range(2):  # the second finds the pool's thread that the first has started
        threads = client.submit("work.report_from_threads", provider="p", tenant="acme")
        assert threads.wait(30) == [threads.id, "acme", 1]
        assert threads.receipt.cost == Decimal("0.03")

    entries = [{"input_tokens": 1000}, {"input_tokens": 1000, "model": "big-2026-01-01"}]
    assert ended(client.submit("work.report_each", args=entries, provider="p")).cost == Decimal(
        "0.033"
    )


def test_spend_tells_the_providers_bill_however_it_is_grouped(start, provider):
    client = start()
    client.submit("work.chat", args=[3], provider="p", tenant="acme").wait(60)

    for by in ("provider", "tenant", "model"):
        (row,) = client.spend(since="1d", by=by)
        assert row[by] and (row["cost"], row["estimated"], row["calls"]) == (provider.bill, 0, 3)
