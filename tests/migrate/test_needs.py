"""Jobs that a release left to expire are kept by need, and dropped by the sweep."""

from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.selection import list_jobs
from lowtide.service import Service
from lowtide.store import keys


def test_old_jobs_stay_while_they_are_needed_and_the_others_go(load, migrate, fleet, store):
    load("full-2")
    migrate()
    ours = [job for job in list_jobs(store) if not job.is_stock]
    assert {store.redis.ttl(f"rq:job:{job.id}") for job in ours} == {-1}
    families = {job.parent for job in ours if job.parent and not job.receipt}
    assert families
    assert all(store.redis.exists(f"{keys.SHARED}family:{parent}") for parent in families)

    fleet.clock.advance(days=60)
    fleet.sweeper.catch_up()
    left = {job.id for job in list_jobs(store)}
    assert {job.id for job in ours if job.parent in families or job.needs_person} <= left
    plain = {job.id for job in ours if job.state == "succeeded" and not (job.parent or job.batch)}
    assert plain - left


def test_a_batch_counts_and_keeps_the_job_that_it_had_borrowed(load, migrate, fleet, store):
    load("full-2")
    redis, service = store.redis, Service(store, FleetPolicy())
    ended = (job_id.decode() for job_id in redis.zrange(f"{keys.JOBS}succeeded", 0, -1))
    fields = "lt_key", "lt_group", "group_id", "lt_parent"
    lent = next(
        job_id
        for job_id in ended
        for key, *relatives in [redis.hmget(f"rq:job:{job_id}", fields)]
        if key and not any(relatives)
    )
    # As the release noted a row whose key had a job already.
    redis.hset(f"{keys.BORROWED}nightly", f"{lent} 0", 1)
    rows = redis.rpush(f"{keys.ROWS}nightly", lent)
    migrate()

    assert lent in {job.id for job in service.jobs.page({"batch": "nightly"}, None).jobs}
    assert service.batches.read("nightly").total == rows
    fleet.clock.advance(days=60)
    fleet.sweeper.catch_up()
    assert list(service.batches.results("nightly").rows)[-1]["state"] == "succeeded"
