"""A person who adds batches, retries or cancels them, and answers agents."""

import time
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from random import Random

from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.query.records import fetch_many
from lowtide.jobs.submit.enqueue import NewBatch
from lowtide.service import Service
from tests.chaos.fleet import Fleet
from tests.chaos.history import Batch, History, Order
from tests.chaos.processes import until_accepted

_REPLY_STEPS = 2
_BUDGET = Decimal("0.012")  # for about half of a batch's rows


class Person:
    def __init__(self, fleet: Fleet, history: History, random: Random) -> None:
        self._service = Service(fleet.store, fleet.policy)
        self._history, self._random = history, random
        self._plans: list[tuple[float, Callable[[], None]]] = []
        self._unanswered: dict[str, str] = {}  # the names of agents' jobs that may ask, by id

    def add_batch(self, tenant: str) -> None:
        """One of model calls runs into its budget. One of functions has rows that fail once."""
        random, name = self._random, f"batch{len(self._history.batches)}"
        rows = [f"{name}-{number}" for number in range(random.randint(4, 12))]
        is_llm = random.random() < 0.4
        batch = Batch(name, rows, _BUDGET if is_llm else None)
        requests = [
            JobRequest(target="llm", args=[f"{row} {tenant}"], provider="model")
            if is_llm
            else JobRequest(
                target="function",
                args=[row, random.uniform(0, 0.3), int(random.random() < 0.3)],
                provider="bulk",
                delay=random.choice([None, random.uniform(0.1, 1.5)]),
            )
            for row in rows
        ]
        for row, request in zip(rows, requests, strict=True):
            request.options.update(title=row, key=row, batch=name, tenant=tenant)
            request.row = {"name": row}
        sent_at = time.time()
        jobs = until_accepted(
            lambda: self._service.batches.add(requests, NewBatch(batch.budget)), name
        )
        for row, request, job in zip(rows, requests, jobs, strict=True):
            self._history.orders[row] = Order(request, sent_at, job.id)
        self._history.batches[name] = batch
        cancel, retry = partial(self._cancel, batch), partial(self._retry, batch)
        if is_llm:
            self._plans.append((sent_at + 5, cancel))
        else:
            after_s, act = random.choice([(random.uniform(0, 1), cancel), (3, retry)])
            self._plans.append((sent_at + after_s, act))

    def expect_question(self, name: str, job_id: str) -> None:
        self._unanswered[job_id] = name

    def look_in(self) -> bool:
        """Does what is due. Returns whether nothing is left to do."""
        for plan in [plan for plan in self._plans if plan[0] <= time.time()]:
            self._plans.remove(plan)
            plan[1]()
        ids = list(self._unanswered.keys() - self._history.damaged_ids)
        jobs = until_accepted(lambda: fetch_many(self._service.store, ids), "the agents' jobs")
        for job in jobs:
            if job.question:
                self._reply(self._unanswered.pop(job.id), job.id)
            elif job.state in ("succeeded", "canceled"):
                del self._unanswered[job.id]
        return not self._plans and all(job.receipt and not job.question for job in jobs)

    def _reply(self, asker: str, job_id: str) -> None:
        name, sent_at = f"{asker}-reply", time.time()
        _, tenant, steps, _ = self._history.orders[asker].request.args[0].split()
        text = f"{name} {tenant} {int(steps) + _REPLY_STEPS} ends"
        reply = until_accepted(lambda: self._service.jobs.reply(job_id, text, key=name), name)
        request = JobRequest(target="agent", args=[text], provider="model", tenant=tenant)
        self._history.orders[name] = Order(request, sent_at, reply.id, answers=asker)

    def _cancel(self, batch: Batch) -> None:
        ids = [self._history.orders[row].id or "" for row in batch.rows]
        self._history.cancels_asked.update(ids)
        until_accepted(
            lambda: self._service.changes.cancel({"batch": batch.name}).make(), "a cancel"
        )
        self._history.canceled_at.update(dict.fromkeys(ids, time.time()))

    def _retry(self, batch: Batch) -> None:
        def retry() -> None:
            batch.retried_at.append(time.time())
            self._service.changes.retry({"batch": batch.name}).make()

        until_accepted(retry, "a retry")
