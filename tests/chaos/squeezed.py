"""Whether what is live keeps what it needs, under faults and with tiny limits on ended jobs.

At first only their bytes are limited, and then their age and number too. Hardly a record is left
at the end, so this is judged by the ledger and the events alone.
"""

import json
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from math import inf
from random import Random
from typing import Any

from lowtide.base.errors import LowtideError, UsageError
from lowtide.jobs.control import control
from lowtide.jobs.control.control import Edit
from lowtide.jobs.model.receipt import Receipt
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.policy.fleet import apply
from lowtide.jobs.query.batches import read_results
from lowtide.jobs.query.events import BEGINNING, Ended, read_events
from lowtide.jobs.query.records import fetch_many
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.service import Service
from lowtide.store import keys
from tests.chaos.fleet import SLOTS, Fleet
from tests.chaos.history import History
from tests.chaos.judge import Violation
from tests.chaos.ledger import read_ledger
from tests.chaos.processes import Stuck, insist, wait_for
from tests.chaos.run import Run
from tests.chaos.servers import Alone
from tests.chaos.storm import UNDER_ANY_LOAD, Storm
from tests.chaos.trial import UNENDED, Findings, beside, running_fleet

_MOST_BYTES = 1_000_000
_ALLOCATORS_SHARE = 1.25
_RETENTION = timedelta(seconds=3)
_BY_AGE_AND_NUMBER = {"retention": _RETENTION, "max_ended_jobs": 2}
_BULK_BYTES = 100_000
_AWAITED_S, _DROPPED_WITHIN_S = 6, 12
_PAGES, _MOST_STARTS = 6, 4  # Each start costs 0.01.
_MAX_COST = _MOST_STARTS / 100
_MUST_HAPPEN = (
    *("jobs dropped for their bytes", "jobs dropped for their age or number", "inputs"),
    *("bulky results awaited past the cap", "unknown jobs kept past the limits"),
    "looks at an open batch",
)


def run_squeezed(run: Run, faults: int) -> Findings:
    # Nothing goes for its bytes in its first minute, which is longer than a short trial.
    run.tamper("jobs/lua/lib/records/byte_cap.lua", "YOUNGEST_MS = 60000", "YOUNGEST_MS = 1000")
    network, settings = run.network, run.folder / "lowtide.toml"
    settings.write_text(f"max_ended_bytes = {_MOST_BYTES}\n{settings.read_text()}")
    with running_fleet(network, run.folder, Alone) as fleet:
        redis, history = fleet.store.redis, History()
        redis.hset(keys.CURSORS, "the judge", "0-0")  # so that every event is kept
        storm = Storm(fleet, history, Random(f"faults {run.seed}"))
        user = _User(fleet, Random(f"jobs {run.seed}"))

        def strike_until(count: int) -> None:
            with beside(user.work):
                storm.mixed(UNDER_ANY_LOAD)
                while len(history.strikes) < count:
                    storm.mixed(UNDER_ANY_LOAD)

        try:
            user.lose_a_worker()
            user.add_batch()
            for _ in range(2 * _MOST_BYTES // _BULK_BYTES):
                user.add_bulky()
            strike_until(faults // 2)
            user.weigh()
            fleet.policy = fleet.policy.model_copy(update=_BY_AGE_AND_NUMBER)
            insist(lambda: apply(fleet.store, fleet.policy), "tighter limits")
            strike_until(faults)
            storm.lift_pauses()
            fleet.stop(fleet.dispatchers)
            user.look_for_the_unknown()
            wait_for(lambda: user.decide() and not redis.exists(*UNENDED), "every job to end")
            wait_for(lambda: user.decide() and not redis.keys("rq:job:*"), "every job to go")
            rest = len(user.ids) - user.counts["jobs dropped for their bytes"]
            user.counts["jobs dropped for their age or number"] = rest
        except Stuck as error:
            user.violations.append(Violation("stuck", str(error)))
        figures = {"faults": len(history.strikes), "jobs": len(user.ids), **user.figures}
        findings = Findings(figures, [*user.violations, *user.judge()])
        findings.count(user.counts, _MUST_HAPPEN)
        return findings


class _User:
    def __init__(self, fleet: Fleet, random: Random) -> None:
        self._fleet, self._store, self._random = fleet, fleet.store, random
        self._service = Service(fleet.store, fleet.policy)
        self._enqueuer = Enqueuer(fleet.store, fleet.policy)
        self.ids: dict[str, str] = {}  # by name, as are the next two
        self._awaited: dict[str, list[str]] = {}
        self._most_starts: dict[str, int] = {}  # of a document with its pages
        self._batches: list[str] = []
        self._retries = Counter[str]()
        self._bulky: list[str] = []
        self.figures: dict[str, object] = {}
        self.violations: list[Violation] = []
        self.counts = Counter[str]()

    def work(self, stop: threading.Event) -> None:
        actions = [self._add_document, self._add_chained, self.add_batch, self._change_batch]
        while not stop.wait(0.25):
            self._read_batches()
            with suppress(LowtideError):
                self._random.choices([*actions, self.add_bulky], [2, 4, 1, 2, 8])[0]()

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
        self._retries[name] = options.get("retries", 0)
        return name

    def lose_a_worker(self) -> None:
        """Under more jobs than the others can take, so that some surely need a person."""
        names = [self._add("function", 3, provider="bulk") for _ in range(2 * SLOTS + 1)]
        wait_for(lambda: read_ledger(self._fleet.folder).keys() >= {*names}, "the first jobs")
        (worker := self._fleet.workers[0]).kill()
        worker.start()

    def add_bulky(self) -> None:
        """Another job may want its result long after the cap would have dropped it."""
        self._bulky.append(name := self._add("work.bulky_call", _BULK_BYTES, provider="bulk"))
        if self._random.random() < 0.3:
            options = {"after": [self.ids[name]], "delay": _AWAITED_S, "provider": "bulk"}
            self._awaited[self._add("work.chained_call", 0, **options)] = [name]

    def weigh(self) -> None:
        """By Redis's own scales. Jobs that have not ended, and what they wait for, do not count."""
        redis: Any = self._store.redis

        def bulky_bytes() -> int:
            jobs = {job.title: job for job in fetch_many(self._store, list(self.ids.values()))}
            self.counts["jobs dropped for their bytes"] = len(self.ids.keys() - jobs.keys())
            spare = {name for name, job in jobs.items() if job.state == "succeeded"}
            spare -= {it for name in jobs.keys() - spare for it in self._awaited.get(name, ())}
            ids = [self.ids[name] for name in spare.intersection(self._bulky)]
            own = [prefix + i for i in ids for prefix in ("rq:job:", "rq:results:", keys.LOG)]
            return sum(redis.memory_usage(key) or 0 for key in own)

        most = _MOST_BYTES * _ALLOCATORS_SHARE
        with suppress(Stuck):
            wait_for(lambda: bulky_bytes() <= most, "room", _DROPPED_WITHIN_S)
        if (kept := bulky_bytes()) > most:
            self.violations.append(Violation("over the byte cap", f"{kept} bytes are kept"))
        written = len(self._bulky) * _BULK_BYTES
        self.figures["bulky results"] = f"{written / 1e6} MB written, {kept / 1e6:.2f} MB kept"

    def look_for_the_unknown(self) -> None:
        """Nobody has decided about any yet."""
        unknown = self._unknown()
        kept = {job.id for job in fetch_many(self._store, list(unknown))}
        # Once more, since a late outcome may have settled one meanwhile.
        for job_id in (unknown.keys() - kept) & self._unknown().keys():
            self.violations.append(Violation("dropped while needed", unknown[job_id].title))
        since = datetime.now(UTC) - 2 * _RETENTION
        old = sum(unknown[job_id].ended_at < since for job_id in kept)
        self.counts["unknown jobs kept past the limits"] = old

    def _unknown(self) -> dict[str, Receipt]:
        latest = {receipt.job_id: receipt for receipt in self._receipts()}
        return {job_id: it for job_id, it in latest.items() if it.state == "unknown"}

    def _receipts(self) -> Iterator[Receipt]:
        after = BEGINNING
        while events := read_events(self._store, after, 2000):
            after = events[-1].id
            yield from (event.receipt for event in events if isinstance(event, Ended))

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

    def add_batch(self) -> None:
        self._batches.append(name := f"batch{len(self._batches)}")
        for _ in range(5):
            self._add_chained(name)
        self._add("function", 0, provider="bulk", batch=name, delay=2 * _AWAITED_S)

    def _read_batches(self) -> None:
        for name in self._batches[-4:]:
            with suppress(LowtideError):  # Once all of it has ended, it goes whole.
                states = [row.state for row in read_results(self._store, name)]
                self.counts["looks at an open batch"] += "waiting" in states
                if "gone" in states:
                    self.violations.append(Violation("row lost", name))

    def _change_batch(self) -> None:
        for name in self._batches[-1:]:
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
        ledger, ends = read_ledger(self._fleet.folder), defaultdict(set)
        for receipt in self._receipts():
            ends[receipt.title].add(receipt.state)
        for name in self.ids.keys() - ends.keys():
            yield Violation("lost", name)
        for name, lines in list(ledger.items()):  # Looking up a job that never ran adds it.
            if sum(line.event == "done" for line in lines) > 1 + self._retries[name]:
                yield Violation("paid twice", f"{name}: {lines}")
            for inputs in (json.loads(line.note) for line in lines if line.event == "inputs"):
                self.counts["inputs"] += len(inputs)
                for other, given in zip(self._awaited[name] if inputs else (), inputs, strict=True):
                    waited_s = lines[0].at - max((line.at for line in ledger[other]), default=inf)
                    is_past_the_cap = other in self._bulky and waited_s > _AWAITED_S / 2
                    self.counts["bulky results awaited past the cap"] += is_past_the_cap
                    if not (given.split()[0] == other if given else "failed" in ends[other]):
                        yield Violation("wrong inputs", f"{name} got {given!r} for {other}")
        for name, most in self._most_starts.items():
            if self._starts(name) > most:
                yield Violation("over its max_cost", f"{name} started {self._starts(name)} times")
