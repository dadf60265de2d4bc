"""AsyncClient against Client, and the waiting that both share."""

import asyncio
import inspect
import threading

import pytest

import lowtide.async_client
from lowtide import (
    AsyncClient,
    Batch,
    Client,
    Job,
    JobFailed,
    LowtideError,
    RedisUnavailable,
    UsageError,
)
from lowtide.service import waits
from lowtide.store import Store
from tests.support import wait_until

HANDLES = [Client, Job, Batch]
WITHOUT_REDIS = {"permit", "as_completed", "results"}


@pytest.fixture
def only_woken(monkeypatch):
    monkeypatch.setattr(waits, "LOOK_ANYWAY_EVERY_S", 3600)


def finish(fleet, **outcome):
    for claim in fleet.claim(2000):
        fleet.settle(claim, **{"result_json": f'"{claim.job_id}"'} | outcome)


def listeners(server):
    return [client for client in server.client.client_list() if client["cmd"] == "xread"]


def parameters(method):
    return [(p.name, p.kind, p.default) for p in inspect.signature(method).parameters.values()][1:]


@pytest.mark.parametrize("plain", HANDLES, ids=lambda kind: kind.__name__)
def test_the_async_client_has_all_that_the_plain_one_has(plain):
    mirror = getattr(lowtide.async_client, f"Async{plain.__name__}")
    names = {n for n in [*dir(plain), *inspect.get_annotations(plain)] if not n.startswith("_")}
    assert names == {name for name in dir(mirror) if not name.startswith("_")}
    for name in names:
        if inspect.isfunction(method := getattr(plain, name, None)):
            assert parameters(getattr(mirror, name)) == parameters(method), name
            assert inspect.iscoroutinefunction(getattr(mirror, name)) or name in WITHOUT_REDIS
        else:
            assert isinstance(getattr(mirror, name), property), name


def test_it_operates_the_fleet_from_any_loop(start):
    fleet, tide = start(), AsyncClient()

    async def submit():
        await tide.pause("default", reason="lunch")
        first = await tide.submit("builtins.str", "a", key="k")
        again = await tide.submit("builtins.str", "a", key="k")
        second = await tide.submit("builtins.int", "b", after=[first])
        assert (again, again.duplicate, await first.state) == (first, True, "waiting")
        assert "paused" in [reason.code for reason in await first.why()]
        with pytest.raises(TimeoutError, match="still waiting after 0 s"):
            await first.wait(0)
        with pytest.raises(UsageError, match="no option"):
            await tide.submit("builtins.str", tennant="acme")
        with pytest.raises(UsageError, match="number of seconds"):
            await first.wait("1m")
        await tide.resume("default")
        return first, second

    async def read(first, second):
        async with tide:
            assert await first.wait(0) == await (await tide.job(first.id)).wait() == "a"
            with pytest.raises(JobFailed, match="ValueError"):
                await second.wait()
            assert await tide.jobs(state="failed") == [second]
            async with tide.permit("default", cost=2):
                pass
            assert [row["cost"] for row in await tide.spend()] == [2]

    jobs = asyncio.run(submit())
    fleet.run()
    asyncio.run(read(*jobs))


def test_it_follows_a_batch(start):
    fleet, tide = start(), AsyncClient()

    async def submit():
        rows = [{"text": str(n), "row": {"n": n}} for n in range(3)]
        await tide.submit_many(rows, target="builtins.int", batch="b")
        first = await tide.jobs(batch="b", limit=2)
        (last,) = await tide.jobs(batch="b", cursor=first.cursor)
        assert await last.batch == "b"
        assert (await tide.cancel(batch="b", dry_run=True)).matched == 3
        with pytest.raises(TimeoutError, match="has not ended"):
            await (await tide.batch("b")).wait(0)

    async def read():
        async with tide:
            batch = await tide.batch("b")
            assert (await batch.wait()).ended == 3
            assert [(row["n"], row["result"]) async for row in batch.results()] == [
                (0, 0),
                (1, 1),
                (2, 2),
            ]

    asyncio.run(submit())
    fleet.run()
    asyncio.run(read())


def test_the_loop_runs_on_while_redis_is_slow(start, monkeypatch):
    start()
    answer, run = threading.Event(), Store.run
    monkeypatch.setattr(Store, "run", lambda *call: answer.wait(30) and run(*call))

    async def main():
        submitting = asyncio.create_task(AsyncClient().submit("os.getpid"))
        await asyncio.sleep(0.01)
        assert not submitting.done()
        answer.set()
        await submitting

    asyncio.run(main())


def test_a_thousand_waits_are_woken_over_one_connection(fleet, server, only_woken):
    fleet.apply()

    async def main():
        tide = AsyncClient(server.url)
        jobs = await tide.submit_many([{}] * 1000, target="os.getpid", provider="p")
        connections, threads = len(server.client.client_list()), threading.active_count()
        waiting = asyncio.gather(*(job.wait(60) for job in jobs))
        await asyncio.sleep(0)
        wait_until(lambda: listeners(server))
        assert len(server.client.client_list()) <= connections + 2
        assert threading.active_count() <= threads + 2
        finish(fleet)
        assert await waiting == [job.id for job in jobs]

    asyncio.run(main())


def test_jobs_are_taken_as_they_complete(fleet, server, only_woken):
    fleet.apply()
    ids = [fleet.add() for _ in range(3)]
    claims = fleet.claim()
    tide = Client(server.url)
    plain = tide.as_completed(map(tide.job, ids), timeout=60)

    async def main():
        tide = AsyncClient(server.url)
        jobs = [await tide.job(job_id) for job_id in ids]
        taken = tide.as_completed(jobs * 2, timeout=60)
        for index, state in [(2, "succeeded"), (0, "failed")]:
            fleet.settle(claims[index], state)
            assert (await anext(taken)).id == next(plain).id == ids[index]
        seen = set()
        with pytest.raises(TimeoutError, match="1 job had not ended after 0 s"):
            async for job in tide.as_completed(jobs, timeout=0):
                seen.add(job.id)
        assert seen == {ids[0], ids[2]}
        fleet.settle(claims[1])
        assert [job.id async for job in taken] == [job.id for job in plain] == [ids[1]]

    with pytest.raises(TimeoutError, match="3 jobs had not ended"):
        list(tide.as_completed(map(tide.job, ids), timeout=0))
    asyncio.run(main())


def test_a_canceled_wait_leaves_the_job_and_nothing_else(fleet, server):
    fleet.apply()

    async def main():
        job = await AsyncClient(server.url).job(fleet.add())
        gone, stays = asyncio.create_task(job.wait()), asyncio.create_task(job.wait())
        await asyncio.sleep(0)
        gone.cancel()
        await asyncio.wait([gone])
        finish(fleet)
        assert await stays == job.id

    asyncio.run(main())
    wait_until(lambda: all(thread.name != "lowtide-waits" for thread in threading.enumerate()))


def test_a_wait_notices_a_job_that_was_deleted(fleet, server, monkeypatch):
    monkeypatch.setattr(waits, "LOOK_ANYWAY_EVERY_S", 0)
    fleet.apply()
    end = (watcher := waits.Waits(fleet.store)).watch(job_id := fleet.add())
    wait_until(lambda: listeners(server) and not watcher._unread)
    server.client.delete(f"rq:job:{job_id}")
    with pytest.raises(LowtideError, match=job_id):
        end.result(30)


def test_a_wait_outlasts_a_restart_of_redis_but_does_not_begin_without_it(
    fleet, server, only_woken
):
    fleet.apply()
    watcher, job_id = waits.Waits(Store.connect(server.url)), fleet.add()
    end = watcher.watch(job_id, exists=True)
    wait_until(lambda: listeners(server))
    server.client.save()
    server.kill()
    with pytest.raises(RedisUnavailable):
        watcher.watch(job_id).result(30)
    server.start()
    finish(fleet)
    assert end.result(30)[1] == job_id
