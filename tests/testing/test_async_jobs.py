"""Async functions on the worker's event loop, and what a job in the worker knows of itself."""

import asyncio
import contextvars
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from types import SimpleNamespace

import pytest

from lowtide import LowtideError, RateLimited, current_job, report
from lowtide.cli.jobs.control import cancel
from lowtide.jobs.query.records import fetch
from lowtide.jobs.running.requests import Requests
from lowtide.jobs.threads import event_loop
from lowtide.store import Store
from tests.support import wait_until

shared = SimpleNamespace()
POOL = ThreadPoolExecutor(2)


@pytest.fixture(autouse=True)
def _fresh():
    vars(shared).clear()
    shared.seen, shared.go, shared.gate = [], threading.Event(), asyncio.Event()
    yield
    shared.go.set()


async def meet():
    async with current_job().permit(cost=0.01):
        shared.seen.append(asyncio.get_running_loop())
        await shared.gate.wait()


def test_async_jobs_share_a_loop_that_outlasts_the_worker_and_take_no_thread(start):
    fleet, loops = start(), set()
    fleet.slots = 100
    for _ in range(2):
        before = threading.active_count()
        shared.seen.clear()
        jobs = fleet.client.submit_many([{}] * 100, target=meet)
        with fleet.working():
            wait_until(lambda: len(shared.seen) == 100)
            wait_until(lambda before=before: threading.active_count() < before + 30)
            loops |= set(shared.seen)
            shared.seen[0].call_soon_threadsafe(shared.gate.set)
        assert {job.receipt.cost for job in jobs} == {Decimal("0.01")}
        shared.gate.clear()
    assert len(loops) == 1


async def who(count):
    async def in_task():
        return current_job().id

    def in_thread():
        report(tokens=count)
        print(f"job {count}")
        return current_job().id

    shared.seen.append(count)
    while len(shared.seen) < 10:
        await asyncio.sleep(0.001)
    print(f"job {count}")
    found = [await asyncio.create_task(in_task()), await asyncio.to_thread(in_thread)]
    found.append(await asyncio.get_running_loop().run_in_executor(POOL, in_thread))
    thread = threading.Thread(target=lambda: found.append(in_thread()))
    thread.start()
    await asyncio.to_thread(thread.join)
    return found, current_job().tenant, current_job().attempt


def test_each_task_and_thread_sees_its_own_job(start):
    fleet = start()
    fleet.slots = 10
    jobs = [fleet.client.submit(who, args=[n], tenant=f"t{n}") for n in range(1, 11)]
    fleet.run()
    for n, job in enumerate(jobs, 1):
        assert job.wait(0) == [[job.id] * 4, f"t{n}", 1]
        assert (job.logs(), job.receipt.tokens) == (f"job {n}\n" * 4, 3 * n)


def leave_a_thread():
    def afterwards():
        shared.go.wait()
        try:
            current_job().board["late"] = True
        except LowtideError as error:
            print(current_job().id, error)

    shared.thread = threading.Thread(target=afterwards)
    shared.thread.start()


def test_a_thread_that_outlives_its_job_is_refused_and_prints_to_the_worker(start, capsys):
    fleet = start()
    job = fleet.client.submit(leave_a_thread)
    with fleet.working():
        wait_until(lambda: fleet.receipts)
        shared.go.set()
        shared.thread.join()
    assert f"{job.id} The job is over" in capsys.readouterr().out


async def fan_out(*kinds):
    async def fail(kind):
        raise RateLimited(retry_after=60) if kind == "limit" else ValueError("no such page")

    async with asyncio.TaskGroup() as group:
        for kind in kinds:
            group.create_task(fail(kind))


def test_a_task_group_hides_neither_the_cause_nor_a_refusal(start):
    fleet = start()
    fleet.client.submit(fan_out, args=["bug", "limit"])
    turned_away = fleet.client.submit(fan_out, args=["limit", "limit"])
    assert [receipt.error for receipt in fleet.run()] == ["ValueError: no such page (and 1 more)"]
    assert "hold" in [reason.code for reason in turned_away.why()]


async def save_what_is_done():
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        return ["page 1"]


def test_what_a_job_returns_at_its_timeout_is_in_its_log(start):
    fleet = start()
    job = fleet.client.submit(save_what_is_done, timeout=1)
    assert [receipt.error for receipt in fleet.run()] == ["timed out after 1s"]
    assert job.logs() == '[lowtide: it returned]\n["page 1"]\n'


async def hang(name):
    try:
        shared.seen.append(name)
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0)
        shared.seen.append(f"{name} ended")


async def hang_with_a_task():
    shared.task = asyncio.create_task(hang("task"))
    await hang("job")


@pytest.mark.parametrize("state", ["failed", "canceled"])
def test_a_timeout_or_a_cancel_ends_a_job_and_its_tasks(start, state):
    fleet = start()
    job = fleet.client.submit(hang_with_a_task, timeout=1 if state == "failed" else 60)
    with fleet.working():
        wait_until(lambda: len(shared.seen) >= 2)
        if state == "canceled":
            job.cancel()
        wait_until(lambda: job.receipt)
    assert (job.state, sorted(shared.seen)) == (state, ["job", "job ended", "task", "task ended"])


async def leave_tasks():
    shared.own = asyncio.create_task(hang("own"))
    shared.free = asyncio.create_task(hang("free"), context=contextvars.Context())
    shared.job = current_job()
    await asyncio.sleep(0)


def test_only_a_task_without_the_jobs_context_outlives_it(start):
    fleet = start()
    fleet.client.submit(leave_tasks)
    fleet.run()
    assert (shared.own.cancelled(), shared.free.done()) == (True, False)
    shared.free.get_loop().call_soon_threadsafe(shared.free.cancel)
    wait_until(shared.free.done)
    with pytest.raises(LowtideError, match="is over"), shared.job.permit(cost=1):
        pass


async def misbehave(how):
    async def leave():
        sys.exit(3)

    if how == "stop":
        asyncio.get_running_loop().stop()
        await asyncio.sleep(0)
    elif how == "cancel":
        raise asyncio.CancelledError
    elif how == "exit":
        await leave()
    elif how == "exit in a task":
        await asyncio.create_task(leave())


def test_no_job_takes_the_loop_with_it(start):
    fleet = start()
    for how in ("stop", "cancel", "exit", "exit in a task", "well"):
        fleet.client.submit(misbehave, how)
    errors = [receipt.error for receipt in fleet.run()]
    assert errors == ["", "CancelledError", "SystemExit: 3", "SystemExit: 3", ""]


async def ignore_cancels():
    while not shared.go.is_set():
        try:
            await asyncio.to_thread(shared.go.wait)
        except asyncio.CancelledError:
            continue


def test_a_job_that_ignores_its_timeout_gives_up_its_slot(start, monkeypatch):
    monkeypatch.setattr(event_loop, "CLEAN_UP_S", 0.01)
    fleet = start()
    job = fleet.client.submit(ignore_cancels, timeout=1)
    assert [receipt.error for receipt in fleet.run()] == ["timed out after 1s"]
    assert "ignored its cancellation" in job.logs()


async def block_the_loop():
    shared.go.wait()


def test_the_worker_names_what_blocks_the_loop(start, monkeypatch, caplog):
    monkeypatch.setattr(event_loop, "BLOCKED_AFTER_S", 0.05)
    monkeypatch.setattr(event_loop.logger, "handlers", [caplog.handler])
    fleet = start()
    fleet.client.submit(block_the_loop)
    with fleet.working():
        wait_until(lambda: "in block_the_loop" in caplog.text)
        shared.go.set()


async def count_up():
    for done in range(1, 101):
        current_job().progress(done, 100)
    shared.seen.append(current_job().is_canceled)


def test_progress_does_not_wait_for_redis_and_the_latest_counts(start, monkeypatch):
    send, sent = Requests._ask_progress, []

    def slowly(self, **progress):
        shared.go.wait()
        sent.append(send(self, **progress))

    monkeypatch.setattr(Requests, "_ask_progress", slowly)
    monkeypatch.setattr("lowtide.jobs.threads.threads._LAST_PROGRESS_S", 60)
    fleet = start()
    job = fleet.client.submit(count_up)
    with fleet.working():
        wait_until(lambda: shared.seen == [False])
        shared.go.set()
    assert fetch(Store.connect(fleet.url), job.id).progress["done"] == 100
    assert len(sent) <= 2


def test_a_job_that_is_canceled_during_its_import_is_not_called(start):
    slow = f"""
from {__name__} import shared, wait_until
from lowtide import current_job
shared.go.set()
wait_until(lambda: current_job().is_canceled)
def pay(): shared.seen.append("paid")
"""
    fleet = start(slow=slow)
    job = fleet.client.submit("slow.pay", cost=1)
    with fleet.working():
        wait_until(shared.go.is_set)
        job.cancel()
    assert (job.state, job.receipt.cost, job.logs(), shared.seen) == ("canceled", 0, "", [])


def look_for_a_cancel():
    shared.go.set()
    while not current_job().is_canceled:
        time.sleep(0.005)
    return "half done"


def raise_at_a_cancel():
    raise RuntimeError(look_for_a_cancel())


def test_a_function_in_a_thread_that_raises_at_a_cancel_is_canceled(start):
    fleet = start()
    job = fleet.client.submit(raise_at_a_cancel, retries=2)
    with fleet.working():
        wait_until(shared.go.is_set)
        job.cancel()
    assert (job.state, job.receipt.attempts) == ("canceled", 1)


@pytest.mark.parametrize("function", [look_for_a_cancel, raise_at_a_cancel])
def test_a_function_in_a_thread_that_sees_its_timeout_has_timed_out(start, function):
    fleet = start()
    job = fleet.client.submit(function, timeout="1s")
    with fleet.working():
        wait_until(lambda: job.receipt)
    assert job.state == "failed" and "timed out" in job.receipt.error
    assert "half done" in job.logs()


def test_cancel_does_not_promise_to_stop_a_function_in_a_thread(start, capsys):
    fleet = start('[handlers.nap]\nkind = "command"\nargv = ["sleep", "60"]')
    fleet.slots = 2
    function, command = fleet.client.submit(look_for_a_cancel), fleet.client.submit("nap")
    with fleet.working():
        wait_until(lambda: function.state == command.state == "running")
        wait_until(shared.go.is_set)
        cancel(function.id)
        cancel(command.id)
        assert function.wait(30) == "half done"
    said = " ".join(capsys.readouterr().out.split())
    assert f"{function.id} was asked to stop" in said and f"{command.id} is being stopped" in said
    assert "runs on until it returns" in function.logs()
