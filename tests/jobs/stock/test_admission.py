"""What changes for a stock job: it passes admission, and it is never paid for twice."""

import os
from datetime import timedelta

import pytest
from rq import Queue, Retry
from rq.serializers import JSONSerializer

from lowtide import Client
from lowtide.jobs.query.events import Started, read_events
from lowtide.jobs.query.selection import list_jobs
from lowtide.jobs.query.status import read_status
from lowtide.jobs.query.why import why
from tests.jobs.stock import tasks
from tests.support import wait_until


def codes(project, job):
    return [reason.code for reason in why(project.store, job.id).reasons]


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def test_stock_jobs_obey_the_policy_and_are_explained(ours, project):
    project.apply("[providers.high]\nqps = 5\n[providers.low]")
    ours.redis.set("lowtide:pause:provider:high", "")
    jobs = [ours.high.enqueue(tasks.note, n) for n in "abcd"]
    later = ours.high.enqueue_in(timedelta(hours=1), tasks.note, "later")
    ours.low.enqueue(tasks.note, "low")
    ours.work()

    assert ours.notes == ["low"]
    assert codes(project, jobs[1]) == ["paused", "no_worker", "behind"]
    assert "delayed" in codes(project, later)
    assert read_status(project.store).providers[1].backlog == {"paused": 4, "delayed": 1}
    assert {job.id for job in list_jobs(project.store, "waiting")} == {j.id for j in [*jobs, later]}

    assert "releases 4" in project.run("resume", "high").stdout
    ours.work()
    times = [event.at for event in read_events(project.store) if isinstance(event, Started)][1:]
    assert times[3] - times[0] >= timedelta(milliseconds=599)
    assert project.json("show", jobs[0].id)["summary"] == "{'a'}"


def test_a_queue_that_is_no_provider_fails_closed(ours, project):
    project.apply("[providers.low]")
    job = ours.high.enqueue(tasks.note, "never")
    assert "no provider high" in ours.work().output()
    assert (job.is_queued, codes(project, job)[0]) == (True, "no_policy")


def test_lowtide_worker_opens_pickles_only_when_told_to(ours, project):
    pickled = ours.high.enqueue(tasks.note, "pickled")
    dependent = ours.high.enqueue(tasks.use_meta, meta={"given": 1}, depends_on=pickled)
    as_json = Queue("low", connection=ours.redis, serializer=JSONSerializer)
    scheduled = as_json.enqueue_in(timedelta(), tasks.add, 1, 2)
    not_ours = Queue("default", connection=ours.redis).enqueue(tasks.note, "not ours")
    project.run("worker", "--burst")
    assert (ours.notes, scheduled.return_value()) == ([], 3)
    assert "allow_pickle" in pickled.latest_result().exc_string

    project.run("retry", pickled.id)
    project.run("worker", "--burst", env={"LOWTIDE_ALLOW_PICKLE": "true"})
    assert (pickled.return_value(refresh=True), dependent.return_value()) == (
        {"pickled"},
        ("yes", True),
    )
    assert not_ours.is_queued


def test_the_rq_worker_class_runs_lowtides_own_jobs_too(ours):
    with Client(ours.url) as tide:
        job = tide.submit(tasks.add, args=[1, 2], provider="low")
        dependent = ours.high.enqueue(tasks.note, "after", depends_on=job.id)
        ours.work()
        assert (job.wait(0), dependent.is_finished) == (3, True)


@pytest.mark.parametrize("command", ["rq", "lowtide"])
def test_a_lost_job_is_unknown_despite_its_retry_and_leaves_no_process(ours, project, command):
    project.apply('lease = "2s"\nallow_pickle = true\n[providers.high]\n[providers.low]')
    job = ours.high.enqueue(tasks.sleep_with_grandchild, retry=Retry(3))
    dependent = ours.high.enqueue(tasks.add, 1, depends_on=job)
    victim = ours.start() if command == "rq" else project.start("worker")
    (grandchild,) = wait_until(lambda: ours.notes)
    victim.kill()
    wait_until(lambda: not is_alive(int(grandchild)))

    project.start("worker")
    project.wait_for(job.id, "unknown")
    assert ours.high.failed_job_registry.count == 0
    project.run("resolve", job.id, "--as", "succeeded")
    wait_until(lambda: dependent.is_finished)
    assert len(ours.notes) == 1
