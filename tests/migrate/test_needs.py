"""Jobs that a release left to expire are kept by need, and dropped by the sweep."""

from lowtide.jobs.query.selection import list_jobs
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
