"""A private Redis, a project folder with the whole policy switched on, and the processes in it."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import psutil
import redis

from lowtide import Client
from lowtide.host.private_redis import find_program
from lowtide.host.settings import load_settings
from lowtide.jobs.policy.fleet import apply
from lowtide.jobs.query.status import read_status
from lowtide.jobs.upkeep import witness
from lowtide.store import Store

BIN = Path(sys.executable).parent
CONTESTANTS = Path(__file__).parent / "contestants"
JOB: dict[str, Any] = {"target": "work.noop", "provider": "paid", "tenant": "acme", "tokens": 100}

# Every rule is checked and kept up to date for each job, but none holds a job back.
_SETTINGS = """
timezone = "UTC"

[providers.paid]
qps = {qps}
burst = {burst}
concurrency = 5000
tokens_per_minute = 1_000_000_000
budget = {{ daily = 100_000, monthly = 1_000_000 }}
default_cost = 0.01
breaker = {{}}
accounts."*" = {{ concurrency = 5000 }}
peak = {{ windows = ["{peak:%H}:00-{peak:%H}:30"], margin = "30m" }}

[tenants."*"]
concurrency = 5000
budget = {{ daily = 100_000 }}

[handlers.true]
kind = "command"
argv = ["true"]
provider = "paid"

[handlers.sleep]
kind = "command"
argv = ["sleep", "120"]
provider = "paid"

[handlers.endless]
kind = "remote"
remote = "endless.Endless"
provider = "paid"
poll_every = "2s"
"""

T = TypeVar("T")


def wait_until(condition: Callable[[], T], what: str, patience_s: float = 180) -> T:
    """Polls seldom, so as to take little from what is being measured."""
    give_up_at = time.monotonic() + patience_s
    while not (value := condition()):
        if time.monotonic() > give_up_at:
            raise TimeoutError(f"Waited {patience_s:g} s in vain for {what}.")
        time.sleep(0.1)
    return value


class Rig:
    def __init__(self, folder: Path, port: int, rounds: int) -> None:
        self.folder, self.rounds = folder, rounds
        self.url = f"redis://127.0.0.1:{port}"
        self.redis = redis.Redis.from_url(self.url)
        self.store = Store.connect(self.url)

    def reset(self, *, qps: int = 1_000_000, burst: int = 1000, more: str = "") -> None:
        """An empty Redis, but for the policy."""
        self.redis.flushall(asynchronous=True)  # A million jobs would outlast the timeout.
        wait_until(lambda: not self._memory()["lazyfree_pending_objects"], "Redis to be emptied")
        # Or the next worker would pause the fleet, whose data is gone.
        shutil.rmtree(load_settings().home / witness.FOLDER, ignore_errors=True)
        peak = datetime.now(UTC) + timedelta(hours=6)
        Path("lowtide.toml").write_text(_SETTINGS.format(qps=qps, burst=burst, peak=peak) + more)
        self.prepare(self.store)

    def prepare(self, store: Store) -> None:
        apply(store, load_settings().policy)
        store.redis.set("lowtide:pause:tenant:unpaid", "holds none of the jobs")

    def fill(self, count: int, url: str | None = None, **options: Any) -> list[str]:
        """Submit so many jobs, and return their ids."""
        ids: list[str] = []
        with Client(url or self.url) as tide:
            while left := min(count - len(ids), 10_000):
                ids += [job.id for job in tide.submit_many([{}] * left, **JOB | options)]
        return ids

    def ms_to_start(self, tide: Client, tenant: str = "acme") -> float:
        """From the call of `submit` to the job's first instruction."""
        began = time.monotonic()
        job = tide.submit("time.monotonic", provider="paid", tenant=tenant, tokens=100)
        time.sleep(0.01)  # asking for the result at once would get in the job's way
        return float(job.wait(60) - began) * 1000

    def redis_cpu_s(self) -> float:
        info: Any = self.redis.info("cpu")
        return float(info["used_cpu_user"] + info["used_cpu_sys"])

    def redis_bytes(self) -> int:
        return int(self._memory()["used_memory"])

    def _memory(self) -> Any:
        return self.redis.info("memory")

    def scripts_run(self) -> int:
        info: Any = self.redis.info("commandstats")
        return sum(info.get(f"cmdstat_{name}", {}).get("calls", 0) for name in ("evalsha", "fcall"))

    def successes(self) -> int:
        """Cheaper than `count`."""
        return self.redis.zcard("lowtide:jobs:succeeded")

    def wait_for_successes(self, count: int) -> int:
        wait_until(lambda: self.successes() >= count, "the jobs to run")
        return self.successes()

    def redis_ms_a_job(self, jobs: int) -> float:
        """Redis's processor time for a job of a backlog, once a fifth of `jobs` have run."""
        first, began_s = self.wait_for_successes(jobs // 5), self.redis_cpu_s()
        done = self.wait_for_successes(jobs) - first
        return (self.redis_cpu_s() - began_s) * 1000 / done

    def count(self, state: str) -> int:
        return read_status(self.store).jobs[state]

    @contextmanager
    def configured(self, options: Mapping[str, Any]) -> Iterator[None]:
        before: Any = self.redis.config_get(*options)
        self.redis.config_set(*chain(*options.items()))
        yield
        self.redis.config_set(*chain(*before.items()))

    @contextmanager
    def workers(
        self, *options: object, count: int = 1, env: Mapping[str, str] = {}
    ) -> Iterator[psutil.Process]:
        """Run `lowtide worker`, once or several times over, and give the first process."""
        command = [BIN / "lowtide", "worker", "--quiet", *options]
        names = {worker.name for worker in read_status(self.store).workers}
        with ExitStack() as stack:
            processes = [stack.enter_context(running(command, env)) for _ in range(count)]
            wait_until(
                lambda: len({w.name for w in read_status(self.store).workers} - names) == count,
                "the workers",
            )
            yield processes[0]


def cpu_s(process: psutil.Process) -> float:
    """The processor time of a process, with that of all that it has started."""
    return sum(sum(member.cpu_times()[:4]) for member in family(process))


def family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


@contextmanager
def running(command: list[Any], env: Mapping[str, str] = {}) -> Iterator[psutil.Process]:
    """A process that is killed afterwards, with all that it has started."""
    words = [str(word) for word in command]
    process = psutil.Popen(words, env=os.environ | dict(env), stdout=subprocess.DEVNULL)
    try:
        yield process
    finally:
        for member in family(process):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


@contextmanager
def open_rig(rounds: int) -> Iterator[Rig]:
    """Takes over this process's directory and environment, which the contestants inherit."""
    port = free_port()
    server = [find_program(), "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with TemporaryDirectory(prefix="lowtide-bench-") as folder:
        rig = Rig(Path(folder), port, rounds)
        os.chdir(folder)
        for name in list(os.environ):
            # Without bytecode on disk, every start would take twice as long.
            if name.startswith(("LOWTIDE_", "RQ_")) or name == "PYTHONDONTWRITEBYTECODE":
                del os.environ[name]
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"127.0.0.1,{os.getenv('no_proxy', '')}"
        os.environ["PYTHONPATH"] = str(CONTESTANTS)
        for name in ("LOWTIDE_REDIS_URL", "RQ_REDIS_URL", "BENCH_REDIS_URL"):
            os.environ[name] = rig.url
        with running(server):
            wait_until(lambda: answers(port), "Redis", patience_s=10)
            yield rig


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def answers(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
