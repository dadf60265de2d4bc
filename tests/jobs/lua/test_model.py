"""Random operations against the real scripts and a small model of the rules."""

import random
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from fractions import Fraction

import pytest

from lowtide.admission.pause import pause
from lowtide.admission.scope import Scope
from lowtide.admission.usage import NOTHING_USED
from lowtide.jobs.control import control
from lowtide.jobs.control.resume import resume
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.query.events import Ended, read_events
from lowtide.jobs.query.status import read_status
from lowtide.jobs.upkeep.repair import Checked, check_books
from lowtide.jobs.worker.settlement import settle_call
from lowtide.store import keys
from tests.support.lines import read_lines

POLICY = """
lease = "300d"
[providers.p]
qps = 2
burst = 3
concurrency = 5
budget.daily = 40
accounts."*".concurrency = 3
peak = {windows = ["13:00-19:00"], margin = "10m"}
[providers.q]
tokens_per_minute = 600
[tenants."*"]
concurrency = 3
[tenants.c]
concurrency = 1
budget.daily = 10
"""
# One handler moves between providers, comes and goes, and is beyond some workers. One has a lock.
MOVING = '[handlers.moving]\nkind = "command"\nargv = ["x"]\naccount = "m"\nprovider = "{}"\n'
LOCKING = """
[handlers.locking]
kind = "command"
argv = ["x"]
provider = "q"
account = "l"
workspace = "/srv/one"
"""
# A pool of two remote handlers, of which one comes and goes.
POOL = '[handlers.pool]\nkind = "pool"\nstrategy = "least_active"\nmembers = {}\n'
MEMBER = '[handlers.at_{0}]\nkind = "remote"\nremote = "a.B"\nprovider = "{0}"\naccount = "r"\n'
TINY_LIMITS = 'retention = "3s"\nmax_ended_jobs = 1\nmax_ended_bytes = "1MB"\n'
SCOPES = ["global", "provider:p", "provider:q", "account:p:x", "tenant:a", "tenant:c"]


@dataclass
class Job:
    id: str
    provider: str
    account: str
    tenant: str
    priority: int
    allow_peak: bool
    cost: int
    tokens: int
    due: object
    deadline: object
    handler: str | None = None
    place: int | None = None
    after: frozenset = frozenset()
    run_anyway: bool = False
    poll_at: object = None  # while it is tracked

    @property
    def lane(self):
        return self.provider, self.account, self.tenant, self.priority, self.allow_peak

    @property
    def scopes(self):
        account = f"account:{self.provider}:{self.account}"
        return [f"provider:{self.provider}", account, f"tenant:{self.tenant}"]


class Model:
    def __init__(self, clock):
        self.clock = clock
        self.waiting, self.running, self.ended = {}, {}, {}
        self.paused, self.holds, self.spent = set(), {}, Counter()
        self.launches, self.tokens = Fraction(3), Fraction(600)
        self.places = iter(range(10**9))
        self.home, self.unable = "p", False  # of the moving handler; None while it is gone
        self.members = ["at_p", "at_q"]

    def follow(self):
        for job in self.waiting.values():
            if job.handler == "moving":
                job.provider = self.home or job.provider
            elif job.handler == "at_q" and "at_q" not in self.members:
                job.handler, job.provider = "at_p", "p"

    def open_jobs(self):
        return [*self.waiting.values(), *(job for job, _ in self.running.values())]

    def best_members(self):
        def is_shut(member):
            scopes = {f"provider:{member[-1]}", f"account:{member[-1]}:r"}
            held = {scope for scope, until in self.holds.items() if until > self.clock.now}
            return scopes & (self.paused | held)

        loads = Counter(job.handler for job in self.open_jobs())
        members = [member for member in self.members if not is_shut(member)] or self.members
        return [member for member in members if loads[member] == min(loads[m] for m in members)]

    def awaited(self, job):
        enough = ("succeeded", "failed", "expired") if job.run_anyway else ("succeeded",)
        return {other for other in job.after if self.ended.get(other) not in enough}

    def end(self, job_id, state):
        self.waiting.pop(job_id, None)
        self.ended[job_id] = state
        for job in list(self.waiting.values()):
            if state == "canceled" and job_id in job.after and job.id in self.waiting:
                self.end(job.id, "canceled")

    def due_polls(self):
        tracked = (job for job, claim in self.running.values() if not claim)
        return {j.id for j in tracked if j.poll_at <= self.clock.now and j.handler in self.members}

    def advance(self, seconds):
        self.clock.advance(seconds=seconds)
        self.launches = min(3, self.launches + Fraction(seconds) * 2)
        self.tokens = min(600, self.tokens + Fraction(seconds) * 10)
        for job in sorted(self.waiting.values(), key=lambda job: job.due):
            if job.deadline and job.deadline <= self.clock.now:
                self.end(job.id, "expired")
            elif job.place is None and job.due <= self.clock.now:
                job.place = next(self.places)

    def heads(self):
        due = [job for job in self.waiting.values() if job.place is not None]
        due = [job for job in due if not self.awaited(job)]
        return {job.lane: job for job in sorted(due, key=lambda job: -job.place)}.values()

    def blockers(self, job):
        now, codes = self.clock.now, set()
        caps = {"provider:p": 5, "account:p:x": 3, "account:p:y": 3, "tenant:c": 1}
        caps |= {"account:p:m": 3, "account:p:r": 3, "tenant:a": 3, "tenant:b": 3}
        for scope in ["global", *job.scopes]:
            active = [other for other, _ in self.running.values() if scope in other.scopes]
            left = {"provider:p": 40, "tenant:c": 10}.get(scope, 10**9) - self.spent[
                scope, now.date()
            ]
            reserved = sum(other.cost for other in active)
            checks = {
                "paused": scope in self.paused,
                "hold": self.holds.get(scope, now) > now,
                "concurrency": len(active) >= caps.get(scope, 10**9),
                "budget": job.cost > left,
                f"reserved {scope.split(':')[0]}": left - reserved < job.cost <= left,
            }
            codes |= {code for code, applies in checks.items() if applies}
        if job.handler == "moving" and not self.home:
            codes.add("no_policy")
        if job.handler == "locking" and any(
            o.handler == "locking" for o, _ in self.running.values()
        ):
            codes.add("lock")
        if job.provider == "p":
            if self.launches < 1:
                codes.add("rate")
            if not job.allow_peak and 12 * 60 + 50 <= now.hour * 60 + now.minute < 19 * 60:
                codes.add("peak")
        elif self.tokens < min(job.tokens, 600):
            codes.add("tokens")
        return codes

    def is_left(self, job):
        return self.unable and job.handler == "moving"

    def keeps_turn(self, job, other):
        """Whether `job` waits only for tokens or reserved money that `other` would take."""
        codes = self.blockers(job)
        if job.tenant == other.tenant and "reserved tenant" in codes:
            return not codes & {"paused", "hold", "peak", "budget"}
        is_short = codes and codes <= {"tokens", "reserved provider"}
        return job.provider == other.provider and is_short and not self.is_left(job)

    def may_start(self, job):
        """Behind a job that keeps its turn, with at least its priority, it may have to wait."""
        return not (self.blockers(job) or self.is_left(job)) and not any(
            other.priority >= job.priority and self.keeps_turn(other, job) for other in self.heads()
        )

    def start(self, claim):
        job = self.waiting[claim.job_id]
        assert job in self.heads()
        assert self.blockers(job) == set()
        assert claim.job.lane.provider == job.provider
        assert not self.is_left(job)
        for head in self.heads():
            is_alike = all(
                getattr(head, a) == getattr(job, a) for a in ("provider", "tenant", "priority")
            )
            is_older = is_alike and head.place < job.place
            assert not (self.may_start(head) and (head.priority > job.priority or is_older))
            # A tenant's own limits may let a job pass that the provider's would not.
            if head.priority > job.priority and head.tenant != "c":
                assert not self.keeps_turn(head, job)
        self.running[job.id] = (self.waiting.pop(job.id), claim)
        if job.provider == "p":
            self.launches -= 1
        else:
            self.tokens -= job.tokens

    def release(self, job, cost, tokens):
        del self.running[job.id]
        for scope in job.scopes:
            self.spent[scope, self.clock.now.date()] += cost
        if job.provider == "q":
            self.tokens = min(600, self.tokens + job.tokens - tokens)


class Run:
    def __init__(self, fleet, seed, limits):
        self.limits = limits
        self.fleet, self.store, self.model = fleet, fleet.store, Model(fleet.clock)
        self.random = random.Random(seed)
        self.seen = Counter()
        self.put_off_until = fleet.clock.now

    def submit(self):
        pick, now = self.random.choice, self.fleet.clock.now
        options = {
            "provider": pick("ppq"), "account": pick("xy"), "tenant": pick("abc"),
            "priority": pick([0, 0, 1]), "allow_peak": pick([False, False, True]),
            "cost": pick([0, 1, 2, 7]), "tokens": pick([0, 100, 400, 900]),
        }  # fmt: skip
        # Odd milliseconds keep two delayed jobs from falling due together.
        delay = timedelta(milliseconds=pick([0, 0, 0, self.random.randrange(1, 10**5)]))
        deadline = pick([None, None, now + timedelta(seconds=pick([5, 500]))])
        handler = pick([None, None, None, "locking", "pool", self.model.home and "moving"])
        given = dict(options)
        if handler == "pool":
            given = {"target": "pool"} | options | {"provider": None, "account": None}
            deadline = None  # The model knows no deadline for a tracked job.
        elif handler:
            # Jobs that are set aside get lanes to themselves, so that the heads stay plain.
            home = {"moving": self.model.home, "locking": "q"}[handler]
            options |= {"provider": home, "account": handler[0], "cost": 0, "tokens": 0}
            given = options | {"target": handler}
        others = [job for job, _ in self.model.running.values()] + [*self.model.waiting.values()][
            -1:
        ]
        if others and self.random.random() < 0.2:
            after = frozenset(pick(others).id for _ in range(2))
            chain = {"after": after, "run_anyway": pick([False, True])}
            options, given, delay = options | chain, given | chain, timedelta()
            given["after"] = sorted(after)
        job_id = self.fleet.add(delay=delay, deadline=deadline, **given)
        if handler == "pool":
            handler = self.fleet.job(job_id).handler
            assert handler in self.model.best_members()
            options |= {"provider": handler[-1], "account": "r"}
        job = Job(job_id, **options, due=now + delay, deadline=deadline, handler=handler)
        self.model.waiting[job_id] = job
        self.model.advance(0)

    def claim(self, carrying=()):
        slots = self.random.choice([1, 2, 10])
        self.model.unable = self.random.random() < 0.3
        unable = ["p:moving", "q:moving"] * self.model.unable
        claims = self.fleet.claim(slots, unable=unable, carrying=carrying)
        if "at_q" not in self.model.members:
            self.put_off_until = self.fleet.clock.now + timedelta(seconds=6)
        for claim in claims:
            if claim.is_poll:
                assert claim.job_id in self.model.due_polls()
                job = self.model.running[claim.job_id][0]
                assert claim.job.lane.provider == job.provider
                self.model.running[job.id] = (job, claim)
                self.seen["polled"] += 1
            else:
                self.seen["released"] += bool(self.model.waiting[claim.job_id].after)
                self.model.start(claim)
                self.seen["started"] += 1
        if len(claims) < slots:
            # A poll that found its handler gone is offered again after 6 s.
            late = {self.model.running[job_id][0].handler for job_id in self.model.due_polls()}
            assert late <= ({"at_q"} if self.fleet.clock.now < self.put_off_until else set())
            assert not any(map(self.model.may_start, self.model.heads()))
            left = self.model.is_left
            assert all(self.fleet.why(job.id) or left(job) for job in self.model.heads())

    def change_policy(self, home=None):
        self.model.home = home = home or self.random.choice(["p", "p", "q", "q", None])
        self.model.members = members = self.random.choice([["at_p"], *[["at_p", "at_q"]] * 2])
        pool = POOL.format(members) + "".join(MEMBER.format(member[-1]) for member in members)
        moving = MOVING.format(home) if home else ""
        self.fleet.apply(self.limits + POLICY + LOCKING + pool + moving)
        self.model.follow()

    def settle(self):
        held = [pair for pair in self.model.running.values() if pair[1]]
        ending = self.random.sample(held, min(len(held), self.random.choice([1, 1, 3])))
        settlements = [self.end(job, claim) for job, claim in ending]
        self.model.advance(0)  # A job that is put back may be past its deadline.
        if self.random.random() < 0.5:
            self.claim(carrying=settlements)
        elif settlements:
            assert all(self.store.run(*settle_call(settlements)))
        self.fleet.sweeper.catch_up()

    def end(self, job, claim):
        if job.account == "r" and self.random.random() < 0.6:
            # It keeps all that it holds, and stays with its provider whatever the policy becomes.
            wait_ms = self.random.choice([0, 1000])
            job.poll_at = self.fleet.clock.now + timedelta(milliseconds=wait_ms)
            self.model.running[job.id] = (job, None)
            return self.fleet.settlement(claim, "tracking", remote="{}", poll_in_ms=wait_ms)
        if not claim.is_poll and self.random.random() < 0.15 and self.seen[job.id] < 10:
            self.seen[job.id] += 1
            self.model.release(job, 0, 0)
            self.model.waiting[job.id] = job
            self.model.holds[job.scopes[1]] = self.fleet.clock.now + timedelta(seconds=4)
            self.model.follow()
            hold = Hold("rate_limited", 4)
            return self.fleet.settlement(claim, "put_back", hold=hold, usage=NOTHING_USED)
        cost, tokens = self.random.randint(0, job.cost + 1), self.random.choice([0, 300])
        state = self.random.choice(["succeeded", "failed"])
        self.model.release(job, cost, tokens)
        self.model.end(job.id, state)
        return self.fleet.settlement(claim, state, cost=cost, tokens=tokens)

    def cancel(self, job_id=None):
        if self.model.waiting:
            job_id = job_id or self.random.choice(list(self.model.waiting))
            control.cancel(self.store, job_id)
            self.model.end(job_id, "canceled")

    def toggle_pause(self):
        paused = self.model.paused
        lifts = paused and self.random.random() < 0.6
        scope = self.random.choice(sorted(paused) if lifts else SCOPES)
        key = "lowtide:pause" + (f":{scope}" if scope != "global" else "")
        from_outside = self.random.random() < 0.5
        if not lifts:
            paused.add(scope)
            self.store.redis.set(key, "") if from_outside else pause(self.store, Scope.parse(scope))
        elif from_outside:
            paused.remove(scope)
            self.store.redis.delete(key)
            self.fleet.sweeper.catch_up()
        else:
            paused.remove(scope)
            self.model.holds.pop(scope, None)
            if scope == "provider:q" and self.model.tokens < 0:
                self.model.tokens = Fraction(600)
            resume(self.store, Scope.parse(scope))

    def advance(self, seconds=None):
        self.model.advance(
            self.random.choice([0.25, 0.5, 2, 30, 9000]) if seconds is None else seconds
        )
        self.fleet.sweeper.catch_up()

    def compare(self):
        self.fleet.sweeper.catch_up()
        assert check_books(self.fleet.store) == Checked([], [], [])
        for job in self.model.heads():
            said, expected = set(self.fleet.why(job.id)), self.model.blockers(job)
            codes = {
                "reserved tenant": "budget",
                "reserved provider": "budget",
                "lock": "concurrency",
            }
            own = {codes.get(code, code) for code in expected}
            # What it does not lack itself, a job that keeps its turn may.
            assert own <= said <= own | {"tokens", "budget"}
            self.seen.update(expected)
        for job in self.model.waiting.values():
            if job.after:
                assert ("dependency" in self.fleet.why(job.id)) == bool(self.model.awaited(job))
        jobs = read_status(self.store).jobs
        tracked = sum(bool(job.poll_at) for job, _ in self.model.running.values())
        assert jobs["waiting"] == len(self.model.waiting)
        assert (jobs["running"], jobs["tracking"]) == (len(self.model.running) - tracked, tracked)


@pytest.mark.parametrize(("seed", "limits"), [(0, ""), (1, ""), (2, TINY_LIMITS)])
def test_the_scripts_agree_with_the_model(fleet, seed, limits):
    run = Run(fleet, seed, limits)
    fleet.store.redis.hset(keys.CURSORS, "the test", "0-0")  # so that every event is kept
    run.change_policy("p")
    steps = [
        run.submit,
        run.claim,
        run.settle,
        run.advance,
        run.cancel,
        run.toggle_pause,
        run.compare,
        run.change_policy,
    ]
    for step in run.random.choices(steps, [6, 5, 4, 3, 1, 1, 1, 0.5], k=900):
        step()
        read_lines(fleet.store)  # Each lane with jobs stands in exactly one line.

    while run.model.waiting:
        run.cancel()
    while run.model.running:
        run.change_policy()
        run.advance()
        run.claim()
        run.settle()
        run.cancel()
    ends = (e.receipt for e in read_events(fleet.store, count=9999) if isinstance(e, Ended))
    assert {receipt.job_id: receipt.state for receipt in ends} == run.model.ended
    assert (
        fleet.provider().spending[0].spent == run.model.spent["provider:p", fleet.clock.now.date()]
    )
    assert fleet.leaks() == []
    assert run.seen["started"] > 50
    assert {"paused", "concurrency", "budget", "peak", "tokens", "lock"} <= run.seen.keys()
    assert min(run.seen["polled"], run.seen["released"]) > 2
