"""A steady stream of jobs of every kind, from a producer that tries again until it is answered."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from random import Random
from typing import Any

from redis import RedisError
from rq import Queue
from rq.serializers import JSONSerializer

from lowtide.base.errors import LowtideError
from lowtide.jobs.control import control
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.submit.enqueue import Enqueuer
from tests.chaos.fleet import Fleet
from tests.chaos.history import History, Order
from tests.chaos.person import Person
from tests.chaos.processes import insist, wait_for
from tests.chaos.provider import CAPPED_TENANTS
from tests.chaos.servers import Alone

TENANTS = ["acme", "globex", "initech"]
BILLED = ("model", "direct")  # the providers that the mock sends a bill for
UNIMPORTABLE = "no_such_module.work"

_KINDS = {
    "function": 52,
    "idempotent": 25,
    "command": 10,
    "remote": 4,
    "flaky": 3,
    "failing": 2,
    "delayed": 2,
    "perishable": 1,
    "unimportable": 1,
}
_PROVIDERS = {"bulk": 86, "paced": 4, "nightly": 10}
_LENGTHS_S = [(0, 0.02), (0.1, 0.5), (2, 7)]
_CHAINED = "work.chained_call"
_JOBS_A_CAPPED_TENANT = 150
_EVERY_S = 0.25
_MOST_BACKLOG_S = 8  # of jobs at the full rate; a slow machine gets fewer


def draw(random: Random, weights: dict[str, int]) -> str:
    return random.choices(list(weights), list(weights.values()))[0]


def _length_s(random: Random) -> float:
    return round(random.uniform(*random.choices(_LENGTHS_S, [89, 10, 1])[0]), 3)


def mixed_job(random: Random, name: str) -> JobRequest:
    makers = [plain_job, billed_job, moving_job, chained_job, document_job, varied_job]
    return random.choices(makers, [67, 13, 4, 5, 1, 10])[0](random, name)


def varied_job(random: Random, name: str) -> JobRequest:
    """Async functions, model calls, agents and work on a repository."""
    tenant, seconds, calls = random.choice(TENANTS), _length_s(random), random.randint(1, 3)
    habit = random.choice(["asks", "ends"])
    options: dict[str, Any] = random.choices(
        [
            {"target": "work.awaited_call", "args": [name, seconds + 0.1], "provider": "bulk"},
            {"target": "awaited", "args": [name, calls]},
            {"target": "llm", "args": [f"{name} {tenant}"]},
            {"target": "agent", "args": [f"{name} {tenant} {calls + 1} {habit}"]},
            {
                "target": "editor",
                "args": [name, random.uniform(0, 1), int(random.random() < 0.3)],
                "provider": "bulk",
                "retries": 1,
                "backoff": 0.2,
            },
        ],
        [42, 15, 20, 13, 10],
    )[0]
    return JobRequest(**{"provider": "model", "tenant": tenant} | options)


def tangled_job(random: Random, name: str) -> JobRequest:
    """Mostly jobs whose handlers change, or that wait for others."""
    makers = [plain_job, moving_job, chained_job, document_job]
    return random.choices(makers, [25, 40, 28, 7])[0](random, name)


def moving_job(random: Random, name: str) -> JobRequest:
    """The delay keeps some waiting whenever the policy changes."""
    return JobRequest(
        target=random.choice(["moving", "moving", "moving_remote"]),
        args=[name, random.uniform(0, 0.6)],
        tenant=random.choice(TENANTS),
        delay=random.choice([None, random.uniform(0.1, 2)]),
    )


def chained_job(random: Random, name: str) -> JobRequest:
    """The producer picks the jobs that it waits for."""
    return JobRequest(
        target=_CHAINED,
        args=[name, _length_s(random)],
        provider="bulk",
        tenant=random.choice(TENANTS),
        run_anyway=random.random() < 0.5,
    )


def document_job(random: Random, name: str) -> JobRequest:
    is_flaky = random.random() < 0.5
    return JobRequest(
        target="document",
        args=[name, random.randint(2, 6), int(is_flaky)],
        kwargs={"anyway": random.random() < 0.5},
        provider="narrow",
        tenant=random.choice(TENANTS),
        **({"idempotent": True, "retries": 2, "backoff": 0.2} if is_flaky else {}),
    )


def plain_job(random: Random, name: str) -> JobRequest:
    seconds = _length_s(random)
    options: dict[str, dict[str, Any]] = {
        "idempotent": {"idempotent": True},
        "command": {"target": "command", "args": [f"{name} {seconds}"]},
        "remote": {"target": "remote", "args": [name, random.uniform(0, 2)]},
        "flaky": {"idempotent": True, "args": [name, seconds, 1], "retries": 2, "backoff": 0.2},
        "failing": {"args": [name, seconds, 1000]},
        "delayed": {"delay": random.uniform(0.1, 3)},
        "perishable": {"deadline": 1},
        "unimportable": {"target": UNIMPORTABLE},
    }
    usual = {
        "target": "function",
        "args": [name, seconds],
        "provider": draw(random, _PROVIDERS),
        "tenant": random.choice(TENANTS),
        "priority": random.choice([0, 0, 0, 1]),
        "allow_peak": random.random() < 0.1,
    }
    return JobRequest(**usual | options.get(draw(random, _KINDS), {}))


def billed_job(random: Random, name: str) -> JobRequest:
    """The capped tenants take turns, so that budgets run out all through a trial."""
    turn = int(name.removeprefix("job")) // _JOBS_A_CAPPED_TENANT
    capped = CAPPED_TENANTS[turn % len(CAPPED_TENANTS)]
    calls, options = random.choice(
        [
            (random.randint(1, 3), {}),
            (random.randint(1, 3), {"idempotent": True}),
            (random.randint(2, 8), {"max_cost": 0.008}),
            (random.randint(4, 10), {"tenant": capped, "deadline": 5}),
        ]
    )
    options = {"tenant": random.choice(TENANTS)} | options
    if random.random() < 0.3:
        return JobRequest(
            target="calls.permitted", args=[name, calls], provider="direct", **options
        )
    route = random.choice(["chat/completions", "responses", "messages"])
    args = [name, calls, route, random.random() < 0.5]
    return JobRequest(target="calls.metered", args=args, provider="model", **options)


def long_idempotent_job(random: Random, name: str) -> JobRequest:
    """Still in its second run when a worker that was away comes back with its first."""
    return JobRequest(
        target="function", args=[name, random.uniform(3.5, 4.5)], provider="bulk", idempotent=True
    )


def slow_job(random: Random, name: str) -> JobRequest:
    return JobRequest(target="function", args=[name, random.uniform(0.5, 1)], provider="bulk")


# A batch comes once in so many jobs.
_BATCHES: dict[Callable[[Random, str], JobRequest], float] = {mixed_job: 100, varied_job: 22}


class Producer:
    def __init__(
        self,
        fleet: Fleet,
        history: History,
        random: Random,
        make_job: Callable[[Random, str], JobRequest],
    ) -> None:
        self._fleet, self._history, self._random = fleet, history, random
        self._make_job = make_job
        self._enqueuer = Enqueuer(fleet.store, fleet.policy)
        self.person = Person(fleet, history, random)

    def run(self, jobs_per_s: float, stop: threading.Event) -> None:
        began = time.monotonic()
        while not stop.wait(_EVERY_S):
            self.person.look_in()
            due = int((time.monotonic() - began) * jobs_per_s) - len(self._history.orders)
            if due > 0 and self._backlog() < _MOST_BACKLOG_S * jobs_per_s:
                self._submit(min(due, 50))
                batches_due = len(self._history.orders) / _BATCHES.get(self._make_job, inf)
                if len(self._history.batches) < batches_due:
                    self.person.add_batch(self._random.choice(TENANTS))
                if self._random.random() < 0.2:
                    self._write_todo()
                if self._random.random() < 0.2:
                    self._cancel_one()
                # A stock producer waits for no replica.
                if self._random.random() < 0.5 and isinstance(self._fleet.redis, Alone):
                    self._enqueue_through_rq()

    def _backlog(self) -> int:
        redis = self._fleet.store.redis
        return insist(lambda: redis.zcard("lowtide:jobs:waiting"), "Redis")

    def _submit(self, count: int) -> None:
        orders = self._history.orders
        names = [f"job{len(orders) + n}" for n in range(count)]
        requests = [self._make_job(self._random, name) for name in names]
        after = {}
        for name, request in zip(names, requests, strict=True):
            request.options.update(title=name, key=name)
            if request.target == _CHAINED and (others := self._pick_awaited()):
                after[name], request.options["after"] = others, [orders[n].id for n in others]
        sent_at = time.time()
        ids = wait_for(lambda: self._enqueue(requests), "jobs to be accepted")
        for name, request, job_id in zip(names, requests, ids, strict=True):
            orders[name] = Order(request, sent_at, job_id, after.get(name, ()))
            if request.target == "agent":
                self.person.expect_question(name, job_id)

    def _enqueue(self, requests: list[JobRequest]) -> list[str] | None:
        with suppress(LowtideError):  # also if some are stored: their keys make that safe
            return [job.id for job in self._enqueuer.enqueue(requests)]
        return None

    def _pick_awaited(self) -> tuple[str, ...]:
        recent = [
            name
            for name, order in list(self._history.orders.items())[-12:]
            if name.startswith("job")
            and order.request.target != "agent"
            and order.id not in self._history.damaged_ids
        ]
        return tuple(self._random.sample(recent, min(len(recent), self._random.randint(1, 3))))

    def _write_todo(self) -> None:
        name = f"todo{len(self._history.orders)}"
        request = JobRequest(target="command", provider="bulk", title=name)
        self._history.orders[name] = Order(request, time.time(), None)
        with (self._fleet.folder / "todo.md").open("a") as file:
            file.write(f"- [ ] {name}\n")

    def _enqueue_through_rq(self) -> None:
        """Sent only once, since RQ would run it twice. Without a reply it is not accepted."""
        name = f"stock{time.time_ns()}"
        queue = Queue("bulk", self._fleet.store.redis, serializer=JSONSerializer)
        function = "work.paid_call"
        request = JobRequest(target=function, provider="bulk", title=name)
        sent_at, seconds = time.time(), _length_s(self._random)
        with suppress(RedisError):
            job = queue.enqueue(function, name, seconds, description=name, result_ttl=3600)
            self._history.orders[name] = Order(request, sent_at, job.id)

    def _cancel_one(self) -> None:
        order = self._random.choice(list(self._history.orders.values())[-30:])
        if order.id and "batch" not in order.request.options:
            self._history.cancels_asked.add(order.id)
            with suppress(LowtideError):
                control.cancel(self._fleet.store, order.id)
                self._history.canceled_at.setdefault(order.id, time.time())
