"""Running jobs made by hand, and the parts of a worker that run them without its engine."""

import itertools
from types import SimpleNamespace

from lowtide.jobs.kinds import table
from lowtide.jobs.kinds.host import Host
from lowtide.jobs.meter.meter import Meter
from lowtide.jobs.model.request import store_options
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.policy.handlers import BaseHandler
from lowtide.jobs.running.claim import Claim, ClaimedJob
from lowtide.jobs.running.job import RunningJob, Shared
from lowtide.jobs.running.steps import block_on
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.jobs.worker.fitness import Fitness
from lowtide.jobs.worker.perform import perform
from lowtide.store import present

_numbers = itertools.count()
# It takes note of whatever it is told, and has nothing to say.
_WITHOUT_REDIS = Shared(SimpleNamespace(run=lambda *_: {"is_noted": True, "jobs": []}), None, None)


def running(claim):
    """For its log and its place."""
    return RunningJob(claim, _WITHOUT_REDIS)


def execution(*args, timeout_s=60, idempotent=False, session=None, title="", repo=None, **kwargs):
    """A job that has no bill."""
    number = next(_numbers)
    options = present(store_options(present({"idempotent": idempotent, "repo": repo})))
    fields = {name: str(value) for name, value in options.items()}
    claimed = ClaimedJob({"id": f"job-{number}", "description": title, **fields})
    job = running(Claim(f"run-{number}", claimed, b"", FleetPolicy(), asked_at=0))
    job.begin(BaseHandler(), list(args), kwargs)
    job.timeout_s, job.session = timeout_s, session
    return job


def logged(job):
    return job.log.unsent()[1].decode(errors="replace")


class Runner(Host):
    """Takes a job that was made by hand through its kind to its outcome."""

    def run(self, handler, job):
        job.handler = handler
        return job.end(block_on(table.run(handler, self, job)))

    def lacks(self, handler):
        return table.lacks(handler, self)


class Bench:
    """Takes real claims to their settlements, one at a time."""

    def __init__(self, store, home, **options):
        self.host = Host(home=home, **options)
        self.fitness = Fitness(self.host)
        self.shared = Shared(store, Enqueuer(store), Meter(store))
        self.jobs = {}  # the latest of each id

    def perform(self, claim):
        claim.asked_at = float("inf")  # A slow machine must not make it stale.
        job = self.jobs[claim.job_id] = RunningJob(claim, self.shared)
        return block_on(perform(self.host, None, self.fitness, job))

    def close(self):
        self.host.close()
        self.shared.meter.close()
