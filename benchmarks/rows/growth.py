"""What must stay flat as a fleet grows: each row sets a large case against a small one."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from benchmarks.figures import Finding, Target, in_turn
from benchmarks.rig import JOB, Rig, running, wait_until
from lowtide import Client
from lowtide.dispatcher.router.inbox import Inbox
from lowtide.dispatcher.router.judge import Judge
from lowtide.dispatcher.router.message import Message
from lowtide.dispatcher.router.router import Router
from lowtide.host.settings import load_settings
from lowtide.jobs.query.status import read_status
from lowtide.jobs.submit.enqueue import Enqueuer

_JOBS = 1500
_WATCHED_S = 4
_CHAT = """
[handlers.answer]
kind = "function"
function = "builtins.len"
provider = "paid"

[router.channels.chat]
kind = "webhook"
secret_env = "BENCH_REDIS_URL"
senders = ["ada"]
handler = "answer"
"""


def accounts(rig: Rig) -> Iterator[Finding]:
    """Redis's time for a job, by the accounts that have work"""

    def redis_ms(count: int) -> float:
        rig.reset()
        with Client() as tide:
            tide.submit_many([{"account": f"a{n % count}"} for n in range(10_000)], **JOB)
        return _redis_ms_a_job(rig)

    trials = {f"{count:,} accounts": partial(redis_ms, count) for count in (50, 5000)}
    return _compare(rig.rounds, "ms a job", trials)


def providers(rig: Rig) -> Iterator[Finding]:
    """Redis's time for a job, by the providers that have none"""

    def redis_ms(count: int) -> float:
        rig.reset(more="".join(f"[providers.idle{n}]\nqps = 10\n" for n in range(count)))
        rig.fill(2 * _JOBS)
        return _redis_ms_a_job(rig)

    trials = {"1 idle provider": partial(redis_ms, 1), "1,000 of them": partial(redis_ms, 1000)}
    return _compare(rig.rounds, "ms a job", trials)


def tracked(rig: Rig) -> Iterator[Finding]:
    """The scripts that are run for 200 tracked jobs, each polled every 2 s"""

    def scripts_a_second(workers: int) -> float:
        rig.reset()
        with rig.workers("--isolation", "thread", count=workers), Client() as tide:
            for _ in range(200):  # One by one, so that their polls do not fall together.
                tide.submit("endless", tenant="acme")
                time.sleep(0.01)
            wait_until(lambda: rig.count("tracking") == 200, "the jobs to be tracked")
            before = rig.scripts_run()
            time.sleep(_WATCHED_S)
            return (rig.scripts_run() - before) / _WATCHED_S

    trials = {"1 worker": partial(scripts_a_second, 1), "8 workers": partial(scripts_a_second, 8)}
    return _compare(1, "a second", trials)


def herd(rig: Rig) -> Iterator[Finding]:
    """The scripts that one new job causes, beyond those that idle workers run anyway"""

    def scripts_a_job(workers: int, jobs: int = 50) -> float:
        rig.reset()
        # To Redis they are like any others, and a hundred of them fit a small machine.
        with running([sys.executable, "-m", "crowd", workers]), Client() as tide:
            wait_until(lambda: len(read_status(rig.store).workers) == workers, "the workers")
            time.sleep(1)  # They have fetched the policy by then.
            before = rig.redis.incrby("bench:scripts", 0)
            for _ in range(jobs):
                tide.submit(**JOB).wait(60)
            return 1 + (rig.redis.incrby("bench:scripts", 0) - before) / jobs  # 1 is its submit

    trials = {
        "1 idle worker": partial(scripts_a_job, 1),
        "100 of them": partial(scripts_a_job, 100),
    }
    return _compare(1, "scripts", trials)


def ended(rig: Rig) -> Iterator[Finding]:
    """What an ended job with no output takes in Redis, with its events and its index entries"""
    rig.reset()
    jobs, before = 5000, rig.redis_bytes()
    rig.fill(jobs)
    with rig.workers("--isolation", "thread", "--slots", 8):
        rig.wait_for_successes(jobs)
    yield Target("an ended job", (rig.redis_bytes() - before) / jobs, "bytes", at_most=3000)


def conversation(rig: Rig) -> Iterator[Finding]:
    """The router's time for each job of one thread, whose messages all wait from the start"""

    def ms_a_job(messages: int, jobs: int = 40) -> float:
        rig.reset(more=_CHAT)
        inbox, settings, store = Inbox(rig.store), load_settings().dispatcher, rig.store
        for number in range(messages):
            message = Message(
                channel="chat", key=str(number), sender="ada", thread="one", text="Go on."
            )
            inbox.receive(replace(message, is_addressed=True), settings.router.keep)
        enqueuer = Enqueuer(store)
        judge = Judge(store, enqueuer, settings.triage, home=None)
        router = Router(store, enqueuer, judge, "chat", settings.router.channels["chat"], "off")
        router.flush()  # Each message is judged once, however long its thread is.
        with rig.workers("--isolation", "thread"):
            before_s = time.process_time()
            while rig.successes() < jobs:
                time.sleep(router.step())
            return (time.process_time() - before_s) * 1000 / jobs

    trials = {f"{count:,} messages": partial(ms_a_job, count) for count in (200, 2000)}
    return _compare(1, "ms a job", trials)


def _compare(
    rounds: int, unit: str, trials: Mapping[str, Callable[[], float]]
) -> Iterator[Finding]:
    small, large = in_turn(rounds, unit, trials).values()
    yield from (small, large)
    yield Target("the larger against the smaller", large.median / small.median, at_most=1.5)


def _redis_ms_a_job(rig: Rig) -> float:
    with rig.workers("--isolation", "thread", "--slots", 1):
        return rig.redis_ms_a_job(_JOBS)
