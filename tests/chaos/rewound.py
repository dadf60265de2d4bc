"""Redis goes back in time in every round of faults, and a person follows the runbook.

Its events go back with it, so rewound_judge.py has the ledger and the person's diary instead.
"""

import shutil
import threading
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle
from random import Random
from typing import Any

from lowtide.admission.scope import Scope
from lowtide.base.errors import LowtideError
from lowtide.dispatcher.health import read_health
from lowtide.jobs.control import control
from lowtide.jobs.control.resume import resume
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.policy.fleet import apply
from lowtide.jobs.query.selection import list_jobs
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.store import keys
from tests.chaos.command import Command
from tests.chaos.fleet import Fleet
from tests.chaos.history import History
from tests.chaos.judge import Violation
from tests.chaos.ledger import read_ledger
from tests.chaos.leftovers import ask_doctor
from tests.chaos.processes import Stuck, insist, until_accepted, wait_for
from tests.chaos.rewound_judge import Added, Diary, Loss, RewoundJudge, name_of
from tests.chaos.run import Run
from tests.chaos.servers import Alone
from tests.chaos.storm import UNDER_ANY_LOAD, Storm
from tests.chaos.trial import UNENDED, Findings, beside, running_fleet

_SNAPSHOT, _EMPTY, _BACKUP = _WAYS = ("back to a snapshot", "emptied", "restored from a backup")
# The end of a pause of everything would lift the one that the loss has caused.
_FAULTS = [kind for kind in UNDER_ANY_LOAD if kind != "pause"]
_BY_LUCK = ("jobs that had run and waited again", "runs that outlived a loss", "jobs resolved")
_MUST_HAPPEN = (
    *(*_WAYS, "jobs lost with Redis's data", "jobs added while paused", *_BY_LUCK),
    *("jobs retried", "to-dos run", "occurrences run"),
)
_NOTICED_WITHIN_S = 20
_LONGEST_JOB_S = 4


def run_rewound(run: Run, faults: int) -> Findings:
    with running_fleet(run.network, run.folder, Alone) as fleet:
        history, diary, findings = History(), Diary(), Findings()
        storm = Storm(fleet, history, Random(f"faults {run.seed}"))
        person = _Operator(fleet, storm, diary, Random(f"jobs {run.seed}"))
        judge = RewoundJudge(fleet, history, diary)
        try:
            with beside(person.add_jobs):
                time.sleep(2)
                for number, way in enumerate(cycle(_WAYS)):
                    cycles = 1 if all(diary.happened[what] for what in _BY_LUCK) else 2
                    if number >= cycles * len(_WAYS) and len(history.strikes) >= faults:
                        break
                    person.go_through_a_loss(way)
                    findings.violations += judge.check_a_loss(diary.losses[-1])
            storm.lift_pauses()
            wait_for(person.has_read_the_list, "the last to-do to be read")
            fleet.stop(fleet.dispatchers)
            wait_for(person.is_done, "every job to end")
        except Stuck as error:
            findings.violations.append(Violation("stuck", str(error)))
        finally:
            (run.folder / "faults.log").write_text(
                "".join(f"{it}\n" for it in [*history.strikes, *diary.losses])
            )
        fleet.stop(fleet.members)
        findings.violations += [*judge.check_the_end(), *ask_doctor(fleet, history)]
        kinds = Counter(strike.kind for strike in history.strikes)
        findings.figures = {"faults": kinds.total(), "kinds": dict(kinds), "jobs": len(diary.jobs)}
        findings.count(diary.happened, _MUST_HAPPEN)
    return findings


class _Operator:
    def __init__(self, fleet: Fleet, storm: Storm, diary: Diary, random: Random) -> None:
        self._fleet, self._storm, self._diary, self._random = fleet, storm, diary, random
        self._store, self._enqueuer = fleet.store, Enqueuer(fleet.store, fleet.policy)
        self._server = fleet.redis.primary
        # No job is added while Redis is copied or goes back, so the diary knows what Redis lost.
        self._adding = threading.Lock()

    def add_jobs(self, stop: threading.Event) -> None:
        while not stop.wait(0.12):
            if self._random.random() < 0.1:
                self._diary.todos.append(name := f"todo{len(self._diary.todos)}")
                with (self._fleet.folder / "todo.md").open("a") as file:
                    file.write(f"- [ ] {name} {self._random.uniform(0, 1):.1f}\n")
                self._diary.written_at = time.time()
            else:
                self._add()

    def _add(self, **options: Any) -> None:
        """Each job is a tenant, so that the books say what it cost even when it is gone."""
        random = self._random
        with self._adding:
            name = f"job{len(self._diary.jobs)}"
            seconds = random.choice([0, random.uniform(0, 1), random.uniform(1, _LONGEST_JOB_S)])
            shapes: list[dict[str, Any]] = [
                *({}, {}, {"idempotent": True}, {"delay": random.uniform(0.5, 5)}),
                {"target": "command", "args": [f"{name} {seconds:.1f}"]},
                {"target": "remote"},
                {"target": "llm", "args": [f"{name} {name}"]},
            ]
            usual = {"target": "function", "args": [name, seconds], "title": name, "key": name}
            request = JobRequest(**usual | (options or random.choice(shapes)), tenant=name)
            sent_at = time.time()
            (job,) = until_accepted(lambda: self._enqueuer.enqueue([request]), "a job's id")
            self._diary.jobs[name] = Added(request, job.id, sent_at)

    def go_through_a_loss(self, way: str) -> None:
        """It begins and ends in a calm. A restore needs a stopped fleet, so no fault is at it."""
        for delay in (0.5, 1, 1.5, 2):  # so that some wait in the copy, and run before the loss
            self._add(delay=delay)
        loss = Loss(way)
        with self._adding:
            loss.copied_at = 0 if way == _EMPTY else self._copy(way)
        time.sleep(1.5)  # Every witness then knows more than the copy.
        if way == _BACKUP:
            self._restore(loss)

        def live_through(_: threading.Event) -> None:
            if way != _BACKUP:
                time.sleep(self._random.uniform(0, 3))
                self._go_back(loss)
            self._follow_the_runbook(loss)

        with beside(live_through):
            self._storm.mixed(_FAULTS)
        self._decide()

    def _copy(self, way: str) -> float:
        began = time.time()
        if way == _SNAPSHOT:
            self._server.client.save()
        elif not Command(self._fleet, self._fleet.sites[0], "backup", "backup").succeeds():
            raise Stuck("`lowtide backup` failed")
        return began

    def _go_back(self, loss: Loss) -> None:
        """The snapshot takes the place of the append-only file, which may begin with one."""
        folder = self._fleet.folder / "redis"
        with self._storm.lock_of("redis"), self._adding:
            running = insist(lambda: list_jobs(self._store, "running"), "the running jobs")
            loss.running = {name_of(job): job.worker or "" for job in running}
            self._server.kill()
            self._diary.note(loss)
            shutil.rmtree(files := folder / "appendonlydir")
            if loss.way == _SNAPSHOT:
                files.mkdir()
                (folder / "dump.rdb").rename(files / "base.rdb")
                (files / "appendonly.aof.manifest").write_text("file base.rdb seq 1 type b\n")
            self._server.start()
            self._server.wait_until_up()

    def _restore(self, loss: Loss) -> None:
        """On hosts that have lost what they had seen, since a restore needs no witness."""
        fleet = self._fleet
        fleet.stop(fleet.members)
        for site in fleet.sites:
            shutil.rmtree(site.home / "seen")
        with self._adding:
            self._diary.note(loss)
            if not Command(fleet, fleet.sites[0], "restore", "backup").succeeds():
                raise Stuck("`lowtide restore` failed")
        for member in fleet.members:
            member.start()

    def _follow_the_runbook(self, loss: Loss) -> None:
        """As "Lost data" in docs/runbook.md."""
        store = self._store
        with suppress(Stuck):
            wait_for(lambda: store.redis.exists(keys.PAUSE), "the pause", _NOTICED_WITHIN_S)
            loss.was_noticed = True
        with self._storm.lock_of("policy"):
            insist(lambda: apply(store, self._fleet.policy), "the policy")
        wait_for(lambda: self._has_polled_since(loss.at), "a dispatcher")
        time.sleep(1)
        self._decide()
        loss.resumed_at = time.time()
        insist(lambda: resume(store, Scope.of()), "a resume")

    def _has_polled_since(self, moment: float) -> bool:
        polls = (it.last_success for it in read_health(self._store).sources if it.name == "todo")
        return any(at and at.timestamp() > moment for at in polls)

    def has_read_the_list(self) -> bool:
        return self._has_polled_since(self._diary.written_at + 2)

    def is_done(self) -> bool:
        return not self._decide() and not self._store.redis.exists(*UNENDED)

    def _decide(self) -> int:
        """By the ledger, as by a provider's bill. Returns how many jobs needed that."""
        jobs = insist(lambda: list_jobs(self._store, "unknown"), "the unknown jobs")
        ledger = read_ledger(self._fleet.folder)
        for job in jobs:
            lines = ledger[name := name_of(job)]
            with suppress(LowtideError):
                if not lines:
                    self._diary.retries[name] += 1
                    control.retry(self._store, job.id)
                    self._diary.happened["jobs retried"] += 1
                elif time.time() > lines[0].at + _LONGEST_JOB_S:
                    is_done = any(line.event == "done" for line in lines)
                    control.resolve(self._store, job.id, "succeeded" if is_done else "failed")
                    self._diary.happened["jobs resolved"] += 1
        return len(jobs)
