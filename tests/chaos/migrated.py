"""The last release works until it is killed, and `lowtide migrate` is struck again and again.

Today's fleet then finishes its jobs in a usual trial, whose ledger and bill cover both releases.
"""

import json
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from random import Random
from typing import Any

from lowtide.admission.scope import Scope
from lowtide.jobs.control.resume import resume
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.query.records import STATES
from lowtide.store import keys
from tests.chaos.command import Command
from tests.chaos.faults import ALONE, ANYWHERE, FAULTS, Target
from tests.chaos.fleet import HERE, Fleet
from tests.chaos.history import Batch, Closure, History, Order
from tests.chaos.judge import Violation
from tests.chaos.ledger import read_ledger
from tests.chaos.processes import Stuck, insist, wait_for
from tests.chaos.run import Run
from tests.chaos.storm import Storm
from tests.chaos.trial import Findings, run_trial
from tests.chaos.workload import Producer, billed_job, slow_job, tangled_job

RELEASE = "c6d383c"  # It stores format 2.

_RELEASED = "released"  # the folder with its code
_GIT = ["git", "-C", str(HERE.parents[1])]
_NEWER_SETTING = "\nshut_off ="
_PAUSED = "nightly"
_KILL = "kill migrate"
_BLOWS = (_KILL, "restart Redis")
_OTHER_BLOWS = ("flush scripts", "drop connections", "fill Redis", "read-only Redis")
_MOST_RUNS = 100
_MUST_HAPPEN = (
    *(f"{state} jobs migrated" for state in ("waiting", "running", "succeeded")),
    *(f"{blow} in mid-migration" for blow in _BLOWS),
    "outcomes left on a host",
)


def has_release() -> bool:
    argv = [*_GIT, "cat-file", "-e", RELEASE]
    return bool(shutil.which("git")) and not subprocess.run(argv, capture_output=True).returncode


def run_migrated(run: Run, faults: int, *, stride: int) -> Findings:
    """`stride` is how many requests a migration may get further before its next blow."""
    happened, violations, random = Counter[str](), list[Violation](), Random(f"past {run.seed}")
    pause = Closure("pause", _PAUSED)

    def start(fleet: Fleet, history: History) -> None:
        with _release_at_work(fleet, history, random):
            if not Command(fleet, fleet.sites[0], "pause", _PAUSED, build=_RELEASED).succeeds():
                raise Stuck("the release could not pause")
            pause.began = time.time()
            history.closures.append(pause)
        left = [path for site in fleet.sites for path in site.home.glob("outcomes/*.json")]
        happened["outcomes left on a host"] = len(left)
        before = _read_what_must_stay(fleet)
        happened.update(f"{state} jobs migrated" for state in before["states"].values())
        happened.update(f"{blow} in mid-migration" for blow in _migrate(fleet, random, stride))
        for part, after in _read_what_must_stay(fleet).items():
            if changed := before[part].items() ^ after.items():
                violations.append(Violation(f"{part} changed by the migration", f"{changed}"[:300]))
        for member in fleet.members:
            member.env = fleet.environment(member.site)
            member.start()
        fleet.wait_until_heard()

    def rounds(storm: Storm, history: History) -> None:
        while len(history.strikes) < faults:
            storm.mixed([*ANYWHERE, *ALONE])
            pause.ended = min(pause.ended, time.time())
            insist(lambda: resume(storm.fleet.store, Scope.of(_PAUSED)), "a resume")

    findings = run_trial(run.network, run.folder, run.seed, rounds, jobs_per_s=8, start=start)
    findings.violations += violations
    findings.count(happened, _MUST_HAPPEN)
    return findings


@contextmanager
def _release_at_work(fleet: Fleet, history: History, random: Random) -> Iterator[None]:
    (build := fleet.folder / _RELEASED).mkdir()
    packages = ["lowtide", "admission", "dispatcher", "jobs"]
    archive = subprocess.check_output([*_GIT, "archive", RELEASE, *packages])
    subprocess.run(["tar", "-x", "-C", str(build)], input=archive, check=True)
    settings = {path: path.read_text() for path in fleet.folder.glob("*.toml")}
    for path, text in settings.items():
        path.write_text(text.replace(_NEWER_SETTING, "\n#"))
    if not Command(fleet, fleet.sites[0], "apply", build=_RELEASED).succeeds():
        raise Stuck("the release could not apply the policy")
    fleet.start_daemons(_RELEASED)
    producer = _ReleasedProducer(fleet, history, random)
    redis = fleet.store.redis
    wait_for(lambda: redis.hlen(keys.WORKERS) == len(fleet.workers), "the release's workers")
    producer.add_a_night()
    yield
    producer.add_the_last()
    _end_in_mid_work(fleet, history)
    for path, text in settings.items():
        path.write_text(text)


def _end_in_mid_work(fleet: Fleet, history: History) -> None:
    """Redis goes first, so that the workers leave some outcomes on their hosts."""
    fleet.redis.primary.kill()
    time.sleep(0.5)
    for member in fleet.members:
        member.kill()
    history.killed_at |= {worker.life: time.time() for worker in fleet.workers}
    fleet.redis.primary.start()
    fleet.redis.primary.wait_until_up()


def _migrate(fleet: Fleet, random: Random, stride: int) -> Iterator[str]:
    """Runs it until it succeeds, and yields each blow. A step begins anew, so they come later."""
    blows = chain(_BLOWS, iter(lambda: random.choice((*_BLOWS * 2, *_OTHER_BLOWS)), None))
    for number in range(_MOST_RUNS):
        site, most = random.choice(fleet.sites), stride + number if number >= len(_BLOWS) else 5
        command = Command(fleet, site, "migrate", trip=('"migration"', random.randint(1, most)))
        while command.trips():
            yield (blow := next(blows))
            if blow == _KILL:
                command.kill()
                break
            for _ in FAULTS[blow].strike(Target(fleet, History(), site, random)):
                command.signal(signal.SIGCONT)
                time.sleep(random.uniform(0, 0.2))
        if command.succeeds():
            return
    raise Stuck(f"`lowtide migrate` did not end in {_MOST_RUNS} runs")


def _read_what_must_stay(fleet: Fleet) -> dict[str, dict[Any, Any]]:
    """From the keys that both formats have."""
    redis: Any = fleet.store.redis
    sums = [*redis.keys(keys.SPENT + "*"), keys.RESERVED, keys.IN_FLIGHT]
    states = {i: state for state in STATES for i in redis.zrange(keys.JOBS + state, 0, -1)}
    return {
        "states": states,
        "costs": {i: redis.hget(b"rq:job:" + i, "lt_spent") for i in states},
        "sums": {(k, s): n for k in sums for s, n in redis.hgetall(k).items() if s != b"opened"},
    }


def _released_job(random: Random, name: str) -> JobRequest:
    """Without streams, for which the release's estimate could be too low."""
    while True:
        request = random.choice([tangled_job, tangled_job, billed_job])(random, name)
        if request.target != "calls.metered" or not request.args[-1]:
            return request


class _ReleasedProducer(Producer):
    def __init__(self, fleet: Fleet, history: History, random: Random) -> None:
        super().__init__(fleet, history, random, _released_job)
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(HERE / "released_producer.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=fleet.environment(fleet.sites[0], _RELEASED),
            cwd=fleet.folder,
            text=True,
        )

    def add_a_night(self) -> None:
        for _ in range(6):
            self._submit(10)
            self._write_todo()
            self._enqueue_through_rq()
            time.sleep(0.3)

    def add_the_last(self) -> None:
        """Returns when a batch is under way, with some of its rows still in line."""
        self._submit(20)
        name, sent_at = f"batch{len(self._history.batches)}", time.time()
        rows = {row: slow_job(self._random, row) for row in (f"{name}-{n}" for n in range(60))}
        for row, request in rows.items():
            request.options.update(title=row, key=row, batch=name)
            request.row = {"name": row}
        for (row, request), job_id in zip(
            rows.items(), self._enqueue([*rows.values()]), strict=True
        ):
            self._history.orders[row] = Order(request, sent_at, job_id)
        self._history.batches[name] = Batch(name, list(rows), None)
        wait_for(lambda: len(rows.keys() & read_ledger(self._fleet.folder)) > 20, "the batch")
        self._process.terminate()

    def _enqueue(self, requests: list[JobRequest]) -> list[str]:
        assert self._process.stdin and self._process.stdout
        jobs = [
            {"target": r.target, "args": r.args, "kwargs": r.kwargs, **r.options}
            | ({"row": r.row} if r.row else {})
            for r in requests
        ]
        print(json.dumps(jobs), file=self._process.stdin, flush=True)
        return list(json.loads(self._process.stdout.readline()))
