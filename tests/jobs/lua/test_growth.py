"""What an ended job keeps in Redis."""

import base64
import json
import random

import pytest
import rq

from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.query.log import fold, unfold
from lowtide.jobs.query.records import NoSuchJob, fetch_with_result, read_log
from lowtide.jobs.upkeep.repair import check_books
from lowtide.jobs.worker.settlement import settle_call, to_settlement
from lowtide.jobs.worker.unsettled import ship_logs
from lowtide.store import keys
from tests.support.executions import running

MIB = 2**20


def noise(size):
    return base64.encodebytes(random.Random(size).randbytes(size))[:size]


def memory(store, job):
    return sum(store.redis.memory_usage(key, samples=0) for key in store.redis.keys(f"*{job}"))


def run(fleet, printed, result=None, state="succeeded", **outcome):
    (claim,) = fleet.claim()
    job = running(claim)
    job.log.write(printed)
    job.log.close()
    ((shipping, _),) = ship_logs([job])
    ended = Outcome(state, result and json.dumps(result.decode()), **outcome)
    for _ in range(2):  # as after a lost reply
        fleet.store.run(*shipping)
        fleet.store.run(*settle_call([to_settlement(claim, ended, job.log)]))
    return job.log.whole()


def test_a_job_without_output_is_small(fleet, store):
    fleet.apply("[providers.p]\ndefault_cost = 0.01")
    job = fleet.add()
    fleet.drain()
    assert memory(store, job) < 2000
    assert rq.job.Job.fetch(job, store.redis).latest_result().type.name == "SUCCESSFUL"


@pytest.mark.parametrize("size", [MIB - 50_000, 3 * MIB])
def test_output_that_is_also_the_result_is_stored_once(fleet, store, size):
    fleet.apply()
    job, stdout = fleet.add(), noise(size)
    earlier = run(fleet, b"first try\n", state="failed", retry_in_ms=0)
    printed = stdout[:5000] + b"a warning \xff\n" + stdout[5000:]
    log = earlier + run(fleet, printed, stdout[: MIB - 50_000])
    assert read_log(store, job) == log and read_log(store, job, 7000) == log[7000:]
    assert fetch_with_result(store, job)[1] == stdout[: MIB - 50_000].decode()
    assert memory(store, job) < 2 * MIB  # the result is in base64, as RQ has it


@pytest.mark.parametrize("seed", range(20))
def test_any_folded_log_unfolds_to_itself(seed):
    chance = random.Random(seed)
    text = "".join(chance.choices(["aaaa", "整理\n", "x" * 100, '"\\', "ok "], k=3000))
    log = bytearray(text.encode())
    for _ in range(seed):
        at = chance.randrange(len(log))
        log[at : at + chance.randrange(40)] = chance.randbytes(chance.randrange(40))
    result = json.dumps(text).encode()
    assert unfold(fold(bytes(log), result).encode(), result) == log


@pytest.mark.new_server
@pytest.mark.parametrize("setting", ['max_ended_bytes = "4MB"', ""], ids=["set", "by default"])
def test_logs_and_then_the_oldest_jobs_go_when_all_take_too_many_bytes(fleet, store, setting):
    def end(count, **outcome):
        for _ in range(count):
            jobs.append(fleet.add())
            run(fleet, noise(700_000), **outcome)
            fleet.clock.advance(seconds=1)

    def sweep_under_a_limit():
        store.redis.config_set("maxmemory", 0 if setting else 8_000_000)
        try:
            fleet.sweeper.catch_up()
        finally:
            store.redis.config_set("maxmemory", 0)
        return [store.redis.strlen(keys.LOG + job) > 1000 for job in jobs]

    fleet.apply(f"{setting}\n[providers.p]")
    jobs = []
    end(1, state="failed", needs_person=True)
    end(6, result=b"small")
    assert all(sweep_under_a_limit())  # nobody may have read them yet
    fleet.clock.advance(minutes=1)
    assert sweep_under_a_limit() == [1, 0, 0, 1, 1, 1, 1]
    assert fetch_with_result(store, jobs[1])[1] == "small"
    assert b"max_ended_bytes" in store.redis.get(keys.LOG + jobs[1])

    end(6, result=noise(600_000)[::-1])
    fleet.clock.advance(minutes=1)
    sweep_under_a_limit()
    assert [bool(store.redis.keys(f"*{job}")) for job in jobs] == [1] + [0] * 8 + [1] * 4
    with pytest.raises(NoSuchJob):
        fleet.job(jobs[1])
    assert check_books(store).miscounts == check_books(store).strays == []

    fleet.clock.advance(days=8)
    fleet.sweeper.catch_up()
    assert not store.redis.exists(keys.SIZES, keys.LARGE_LOGS)


def test_a_cap_that_would_keep_nothing_is_refused(fleet):
    with pytest.raises(ValueError, match="1 MB to 10 TB"):
        fleet.apply("max_ended_bytes = 500")
