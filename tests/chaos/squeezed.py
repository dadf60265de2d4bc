"""Whether what is live keeps what it needs, under faults and with tiny limits on ended jobs.

Hardly a record is left at the end, so this is judged by the ledger and the events alone.
"""

import json
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any

from lowtide.base.errors import LowtideError, UsageError
from lowtide.jobs.control import control
from lowtide.jobs.control.control import Edit
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.query.batches import read_results
from lowtide.jobs.query.events import BEGINNING, Ended, read_events
from lowtide.jobs.query.records import fetch_many
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.service import Service
from lowtide.store import keys
from tests.chaos.fleet import Fleet
from tests.chaos.history import History
from tests.chaos.judge import Violation
from tests.chaos.ledger import read_ledger
from tests.chaos.network import Network
from tests.chaos.processes import Stuck, wait_for
from tests.chaos.servers import Alone
from tests.chaos.storm import Storm
from tests.chaos.trial import UNENDED, Findings, beside, running_fleet

_LIMITS = 'retention = "3s"\nmax_ended_jobs = 2\nmax_ended_bytes = "1MB"\n'
_FAULTS = [
    *("kill worker", "freeze worker", "freeze worker long", "freeze child", "kill dispatcher"),
    *("cut off", "lose replies", "drop connections", "pause", "restart Redis", "freeze Redis"),
]
_PAGES, _MOST_STARTS = 6, 4  # Each start costs 0.01.
_MAX_COST = _MOST_STARTS / 100


def run_squeezed(network: Network, folder: Path, seed: int, rounds: int) -> Findings:
    settings = folder / "lowtide.toml"
    settings.write_text(_LIMITS + settings.read_text())
    with running_fleet(network, folder, Alone) as fleet:
        redis, history = fleet.store.redis, History()
        redis.hset(keys.CURSORS, "the judge", "0-0")  # so that every event is kept
        storm = Storm(fleet, history, Random(f"faults {seed}"))
        user = _User(fleet, Random(f"jobs {seed}"))
        try:
            with beside(user.work):
                for _ in range(rounds):
                    storm.mixed(_FAULTS)
            storm.lift_pauses()
            fleet.stop(fleet.dispatchers)
            wait_for(lambda: user.decide() and not redis.exists(*UNENDED), "every job to end")
            wait_for(lambda: user.decide() and not redis.keys("rq:job:*"), "every job to go")
        except Stuck as error:
            user.violations.append(Violation("stuck", str(error)))
        figures = {"faults": len(history.strikes), "jobs": len(user.ids), "done": user.counts}
        return Findings(figures, [*user.violations, *user.judge()])


class _User:
    def __init__(self, fleet: Fleet, random: Random) -> None:
        self._fleet, self._store, self._random = fleet, fleet.store, random
        self._service = Service(fleet.store, fleet.policy)
        self._enqueuer = Enqueuer(fleet.store, fleet.policy)
        self.ids: dict[str, str] = {}  # by name, as are the next two
        self._awaited: dict[str, list[str]] = {}
        self._most_starts: dict[str, int] = {}  # of a document with its pages
        self._batches: list[str] = []
        self.violations: list[Violation] = []
        self.counts = Counter[str]()

    def work(self, stop: threading.Event) -> None:
        actions = [self._add_document, self._add_chained, self._add_batch, self._change_batch]
        while not stop.wait(0.25):
            with suppress(LowtideError):
                self._random.choices(actions, [2, 4, 1, 2])[0]()

    def _add(self, target: str, *args: Any, **options: Any) -> str:
        name = f"job{len(self.ids)}"
        request = JobRequest(target=target, args=[name, *args], title=name, key=name, **options)

        def enqueue() -> str | None:
            try:
                return self._enqueuer.enqueue([request])[0].id
            except UsageError:  # What it was to wait for has been dropped.
                request.options.pop("after", None)
            except LowtideError:
                pass
            return None

        self.ids[name] = wait_for(enqueue, "a job to be accepted")
        return name

    def _add_document(self) -> None:
        cap = self._random.choice([None, "at once", "later"])
        options = {"max_cost": _MAX_COST} if cap == "at once" else {"retries": 1, "backoff": 2}
        fails = int(not cap and self._random.random() < 0.5)
        name = self._add("document", _PAGES, fails, kwargs={"anyway": not cap}, **options)
        self._awaited[name] = [f"{name}.{number}" for number in range(_PAGES)]
        if cap == "at once":
            self._most_starts[name] = _MOST_STARTS
        elif cap:
            threading.Event().wait(0.1)
            control.edit(self._store, self.ids[name], Edit(max_cost=_MAX_COST))
            # One more page may have been admitted, and not have started yet.
            self._most_starts[name] = max(_MOST_STARTS, self._starts(name) + 1)
            self.counts["edits"] += 1

    def _add_chained(self, batch: str | None = None) -> None:
        awaited = list(self.ids)[-2:]
        after = [self.ids[name] for name in awaited]
        options = {"after": after, "run_anyway": bool(after) and self._random.random() < 0.5}
        name = self._add("work.chained_call", 0.05, provider="bulk", batch=batch, **options)
        self._awaited[name] = awaited

    def _add_batch(self) -> None:
        self._batches.append(name := f"batch{len(self._batches)}")
        for _ in range(5):
            self._add_chained(name)

    def _change_batch(self) -> None:
        for name in self._batches[-1:]:
            if any(row.state == "gone" for row in read_results(self._store, name)):
                self.violations.append(Violation("row lost", name))
            canceled = self._service.changes.cancel({"batch": name, "state": "waiting"}).make()
            self.counts["canceled"] += canceled.changed
            retried = self._service.changes.retry({"batch": name, "state": "canceled"}).make()
            self.counts["retried"] += retried.changed

    def decide(self) -> bool:
        """Gives up on the jobs that need a person, and looks at no other. True if there is none."""
        redis: Any = self._store.redis
        ids = [job_id.decode() for job_id in redis.zrange(keys.NEEDS_PERSON, 0, -1)]
        for job in fetch_many(self._store, ids):
            self.counts["decisions"] += 1
            with suppress(LowtideError):
                control.resolve(self._store, job.id, "failed")
            with suppress(LowtideError):
                control.cancel(self._store, job.id)
        return not ids

    def _starts(self, document: str) -> int:
        ledger = read_ledger(self._fleet.folder)
        lines = (line for name in (document, *self._awaited[document]) for line in ledger[name])
        return sum(line.event == "start" for line in lines)

    def judge(self) -> Iterator[Violation]:
        ledger, ends, after = read_ledger(self._fleet.folder), defaultdict(set), BEGINNING
        while events := read_events(self._store, after, 2000):
            after = events[-1].id
            for event in events:
                if isinstance(event, Ended):
                    ends[event.receipt.title].add(event.receipt.state)
        for name in self.ids.keys() - ends.keys():
            yield Violation("lost", name)
        for name, lines in ledger.items():
            if sum(line.event == "done" for line in lines) > 1:
                yield Violation("paid twice", f"{name}: {lines}")
            for inputs in (json.loads(line.note) for line in lines if line.event == "inputs"):
                self.counts["inputs"] += len(inputs)
                for other, given in zip(self._awaited[name] if inputs else (), inputs, strict=True):
                    if not (given.split()[0] == other if given else "failed" in ends[other]):
                        yield Violation("wrong inputs", f"{name} got {given!r} for {other}")
        for name, most in self._most_starts.items():
            if self._starts(name) > most:
                yield Violation("over its max_cost", f"{name} started {self._starts(name)} times")
