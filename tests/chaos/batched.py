"""Whether provider batches cost half, once, and end in time, whatever is killed at which step."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from itertools import product
from pathlib import Path
from random import Random
from typing import Any

from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.query.records import fetch_with_result
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.store import keys
from tests.chaos.fleet import Fleet
from tests.chaos.history import History
from tests.chaos.judge import Violation
from tests.chaos.leftovers import ask_doctor
from tests.chaos.network import Network
from tests.chaos.processes import Stuck, insist, wait_for
from tests.chaos.servers import Alone
from tests.chaos.storm import Storm
from tests.chaos.trial import UNENDED, Findings, beside, running_fleet
from tests.support.batch_provider import PRICE, BatchProvider, Fate, answer_to, standard_price
from tests.support.billing_provider import KEY

_SDKS = ("openai", "anthropic")
_SETTINGS = """
[providers.{sdk}]
api = {api}
price = {price}
default_cost = 0.002
budget = {{ daily = 1000 }}
tiers = {{ batch = 0.5, margin = "30s" }}
[handlers.{sdk}]
kind = "llm"
provider = "{sdk}"
model = "m"
"""
_STEPS = {
    "upload": "POST /v1/files",
    "create": "POST .*/batches",
    "poll": r"GET .*/batches/\w+",
    "download": "GET .*/(content|results)",
    "delete": "DELETE .*",
}
_FAULTS = ["kill worker", "freeze worker", "lose replies", "drop connections", "restart Redis"]
_STALLED_BY_S = 65


class _Ambush(BatchProvider):
    """Kills every worker, or Redis, when it has done a step and before it replies."""

    fleet: Fleet

    def __init__(self, host: str) -> None:
        super().__init__(host=host)
        self.key = KEY
        self.traps: list[tuple[str, str]] = []
        self.sprung = Counter[str]()

    def answer(self, method, path, headers, raw):
        with self._lock:  # so that two strikes never overlap
            reply = super().answer(method, path, headers, raw)
            for trap in [it for it in self.traps if re.fullmatch(it[0], f"{method} {path}")][:1]:
                self.traps.remove(trap)
                self.sprung[trap[1]] += 1
                is_redis = trap[1] == "Redis"
                for daemon in self.fleet.redis.servers if is_redis else self.fleet.workers:
                    daemon.kill()
                    daemon.start()
        return reply


def run_batched(network: Network, folder: Path, seed: int, rounds: int) -> Findings:
    with _Ambush(network.hub.address) as mock:
        with (folder / "lowtide.toml").open("a") as settings:
            for sdk in _SDKS:
                api = mock.api(sdk).replace("BATCH_KEY", "REAL_KEY")
                settings.write(_SETTINGS.format(sdk=sdk, api=api, price=PRICE))
        with running_fleet(network, folder, Alone) as mock.fleet:
            trial, history = _Trial(mock.fleet, mock, Random(seed)), History()
            storm = Storm(mock.fleet, history, Random(f"faults {seed}"))
            mock.fleet.stop(mock.fleet.dispatchers)
            mock.fleet.members = mock.fleet.workers
            try:
                trial.strike_each_step()
                with beside(trial.keep_adding):
                    for _ in range(rounds):
                        storm.mixed(_FAULTS)
                trial.wait()
                trial.stall()
            except Stuck as error:
                trial.violations.append(Violation("stuck", str(error)))
            violations = [*trial.violations, *trial.judge(), *ask_doctor(mock.fleet, history)]
    figures = {"rows": len(trial.prompts), "provider batches": len(mock.created)}
    return Findings(
        figures | {"killed at a step": dict(mock.sprung), "other faults": len(history.strikes)},
        violations,
    )


class _Trial:
    def __init__(self, fleet: Fleet, mock: _Ambush, random: Random) -> None:
        self._store, self._mock, self._random = fleet.store, mock, random
        self._enqueuer = Enqueuer(fleet.store, fleet.policy)
        self.prompts: dict[str, str] = {}  # by job
        self._owed = Decimal(0)
        self.violations: list[Violation] = []

    def _add(self, sdk: str, count: int, by: int = 3600) -> list[str]:
        ids = [f"row{len(self.prompts) + number}" for number in range(count)]
        prompts = {name: name + " word" * self._random.randrange(20) for name in ids}
        self.prompts |= prompts
        requests = [JobRequest(target=sdk, args=[prompts[name]], id=name, by=by) for name in ids]
        insist(lambda: self._enqueuer.enqueue(requests), "rows to be accepted")
        self._owed += sum(map(standard_price, prompts.values())) / 2
        return ids

    def wait(self) -> None:
        open_keys = (*UNENDED, keys.PROVIDER_BATCHES)
        wait_for(lambda: not self._store.redis.exists(*open_keys), "every row to end", 240)

    def strike_each_step(self) -> None:
        for victim in ("workers", "Redis"):
            for sdk in _SDKS:
                steps = [
                    step for name, step in _STEPS.items() if (name, sdk) != ("upload", "anthropic")
                ]
                self._mock.traps = list(product(steps, [victim]))
                self._add(sdk, 100)
                self.wait()
                self.violations += (Violation("step not met", str(it)) for it in self._mock.traps)

    def keep_adding(self, stop: Any) -> None:
        while not stop.wait(0.3):
            self._add(self._random.choice(_SDKS), 30)

    def stall(self) -> None:
        """A worker that is killed in a standard call loses it, so only the cancels are struck."""
        mock, before, by = self._mock, len(self._mock.created), time.time() + _STALLED_BY_S
        mock.usual = Fate(share=0.5, cancel_polls=1)
        mock.traps = [("POST .*/cancel", "workers"), ("POST .*/cancel", "Redis")]
        for sdk in _SDKS:
            self._add(sdk, 50, _STALLED_BY_S)
        wait_for(lambda: not self._store.redis.exists(*UNENDED), "the stalled rows", 120)
        if (late_s := time.time() - by) > 0:
            self.violations.append(Violation("deadline missed", f"by {late_s:.0f} s"))
        self.wait()
        for batch in mock.created[before:]:
            left = [body for name, body in batch.calls if name not in batch.results]
            self._owed += sum(standard_price(it["messages"][-1]["content"]) for it in left) / 2

    def judge(self) -> Iterator[Violation]:
        mock, redis = self._mock, self._store.redis
        for job_id, prompt in self.prompts.items():
            job, result = fetch_with_result(self._store, job_id)
            if result != answer_to(prompt):
                yield Violation("row without its answer", f"{job_id} is {job.state}: {job.receipt}")
            if mock.paid[prompt] > 1:
                yield Violation("paid twice", job_id)
        amounts: Any = [
            redis.hget(key, f"provider:{sdk}")
            for key, sdk in product(redis.scan_iter(keys.SPENT + "????-??"), _SDKS)
        ]
        books = Decimal(sum(map(int, filter(None, amounts)))) / 10**6
        if mock.bill != self._owed:
            yield Violation("not the lowest price", f"{mock.bill} for {self._owed}")
        if abs(books - mock.bill) > Decimal("0.000002"):
            yield Violation("charged against the bill", f"{books} for {mock.bill}")
        if mock.kept:
            yield Violation("left at the provider", str(mock.kept))
        for key in (keys.RESERVED, keys.IN_FLIGHT, keys.CALLS, keys.ACTIVE, keys.GATHERING):
            if redis.exists(key):
                yield Violation("money still held", key)
