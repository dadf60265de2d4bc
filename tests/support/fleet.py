"""Drives the real scripts by hand, in the place of workers."""

import itertools
import re
import tomllib
from decimal import Decimal

from lowtide.admission.usage import Usage
from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.policy.fleet import FleetPolicy, apply
from lowtide.jobs.query.records import fetch
from lowtide.jobs.query.status import read_status
from lowtide.jobs.query.why import why
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.jobs.upkeep.sweep import Sweeper
from lowtide.jobs.worker.claims import Claimer
from lowtide.jobs.worker.settlement import settle_call, to_settlement

# What may be in Redis while no job is waiting or under way.
LASTING = re.compile(
    "lowtide:(audit|breakers|buckets|claimed:|events|format|holds|idle|key:|lanes|log:|needs_person"
    "|jobs:(succeeded|failed|canceled|expired|unknown)|pause|policy|providers|rounds|seq|spent:"
    "|stats:|sweep|turns|review|sizes|troubles|board:|children:|inputs:|shared:|waiters:|"
    "index:(succeeded|failed|canceled|expired|unknown) |indexes|batch|rows:|borrowed:|"
    "journal:|likenesses:|drop_order:|spared|keepers:|large_logs|deleted|"
    "provider_quota:|credit|lost_call:|charges:|window:)|rq:(canceled:|failed:|finished:|group|job:|queues|results:)"
)


class Fleet:
    def __init__(self, store, clock):
        self.store, self.clock = store, clock
        self.enqueuer = Enqueuer(store)
        self.claimer = Claimer("worker")
        self.sweeper = Sweeper(store)
        self.wait_s = None
        self._titles = itertools.count()

    def apply(self, settings="[providers.p]"):
        policy = FleetPolicy.model_validate({"timezone": "UTC"} | tomllib.loads(settings))
        return apply(self.store, policy, by="tester")

    def request(self, title=None, **options):
        options = {"target": "os.getpid", "provider": "p"} | options
        return JobRequest(title=title or f"job {next(self._titles)}", **options)

    def add(self, title=None, **options):
        return self.enqueuer.enqueue([self.request(title, **options)])[0].id

    def add_many(self, count, **options):
        return [job.id for job in self.enqueuer.enqueue([self.request(**options)] * count)]

    def claim(self, slots=20, providers=None, unable=(), carrying=()):
        """Ask as a worker does: again at once, for as long as the answer says so.

        `carrying` are settlements that go in the same script.
        """
        claims, carried = [], settle_call(carrying)[1] if carrying else {}
        while True:
            script, request = self.claimer.call(slots - len(claims), providers, unable)
            answer, carried = self.claimer.read(self.store.run(script, request | carried)), {}
            claims += answer.claims
            self.wait_s = answer.wait_s
            if answer.wait_s != 0 or len(claims) == slots:
                return claims

    def settlement(self, claim, state="succeeded", cost=None, tokens=None, extra=None, **outcome):
        outcome.setdefault("usage", Usage(None if cost is None else Decimal(cost), tokens))
        return to_settlement(claim, Outcome(state, **outcome)) | (extra or {})

    def settle(self, *arguments, **outcome):
        return self.store.run(*settle_call([self.settlement(*arguments, **outcome)]))[0]

    def drain(self, providers=None):
        """Run jobs one at a time until none may start, and return their titles."""
        done = []
        while claims := self.claim(1, providers):
            done += titles(claims)
            self.settle(claims[0])
        return done

    def pass_time(self, seconds):
        """Sweep all the while, so that it does not look like an outage."""
        for _ in range(round(seconds * 2)):
            self.sweeper.sweep()
            self.clock.advance(seconds=0.5)
        self.sweeper.catch_up()

    def job(self, job_id):
        return fetch(self.store, job_id)

    def why(self, job_id):
        """The reasons by their codes. No worker ever reports here, so that one is left out."""
        reasons = why(self.store, job_id).reasons
        return {reason.code: reason for reason in reasons if reason.code != "no_worker"}

    def provider(self, name="p"):
        return next(p for p in read_status(self.store).providers if p.name == name)

    def leaks(self):
        self.sweeper.catch_up()
        keys = (key.decode() for key in self.store.redis.scan_iter())
        return sorted(key for key in keys if not LASTING.match(key))


def titles(claims):
    return [claim.job.title for claim in claims]
