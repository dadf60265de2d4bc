"""Upgrades a running fleet from the release: workers, dispatchers, the producer, then `apply`."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from random import Random

from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.policy.fleet import apply, read_applied
from lowtide.store.formats import LATEST_FORMAT
from tests.chaos.fleet import HERE, RELEASED, Fleet
from tests.chaos.history import History
from tests.chaos.processes import Stuck
from tests.chaos.storm import Storm
from tests.chaos.workload import Producer, mixed_job, plain_job

RELEASE = "ca33bbc"

_GIT = ["git", "-C", str(HERE.parents[1])]
_PACKAGES = ["lowtide", "admission", "dispatcher", "jobs"]
_STAGE_S = 2


def has_release() -> bool:
    argv = [*_GIT, "cat-file", "-e", RELEASE]
    return bool(shutil.which("git")) and not subprocess.run(argv, capture_output=True).returncode


def unpack_release(folder: Path) -> None:
    (folder / RELEASED).mkdir()
    archive = subprocess.check_output([*_GIT, "archive", RELEASE, *_PACKAGES])
    subprocess.run(["tar", "-x", "-C", str(folder / RELEASED)], input=archive, check=True)


class Upgrade:
    """Stands in for the producer's two choices: which jobs to add, and by which code."""

    def __init__(self, fleet: Fleet, producer: Producer) -> None:
        self._fleet, self._producer = fleet, producer
        self._present = producer.enqueue
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(HERE / "released_producer.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=fleet.environment(fleet.sites[0], RELEASED),
            cwd=fleet.folder,
            text=True,
        )
        producer.enqueue, producer.make_job = self._enqueue_as_released, plain_job

    def run(self, storm: Storm, history: History, random: Random) -> None:
        fleet = self._fleet
        for member in fleet.members:
            member.upgrade()
            fleet.wait_until_heard()
            if member.role == "worker":
                storm.alone(random.choice(["kill worker", "freeze worker", "restart Redis"]))
                time.sleep(_STAGE_S)
            if member is fleet.workers[0]:
                apply(fleet.store, fleet.policy)
                self._expect_format(1, "while older workers are alive")
        self._producer.enqueue = self._present
        time.sleep(_STAGE_S)
        self._expect_format(1, "before the last apply")
        self._process.communicate()

        fleet.add_newer_settings()
        apply(fleet.store, fleet.policy)
        self._expect_format(LATEST_FORMAT, "after the last apply")
        for dispatcher in fleet.dispatchers:
            dispatcher.restart()
        fleet.wait_until_heard()
        history.scheduled[0] = time.time()
        self._producer.make_job = mixed_job

    def _expect_format(self, expected: int, when: str) -> None:
        if (found := read_applied(self._fleet.store).format) != expected:
            raise Stuck(f"the storage format is {found} {when}")

    def _enqueue_as_released(self, requests: list[JobRequest]) -> list[str] | None:
        assert self._process.stdin and self._process.stdout
        jobs = [{"target": r.target, "args": r.args, **r.options} for r in requests]
        print(json.dumps(jobs), file=self._process.stdin, flush=True)
        ids: list[str] | None = json.loads(self._process.stdout.readline())
        return ids
