"""Real servers and processes for the tests, and the one way to wait."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import redis

from lowtide.host.private_redis import find_program
from lowtide.store import Store

ROOT = Path(__file__).parent.parent.parent
PATIENCE_S = 30


def wait_until(condition, what="the condition", timeout=PATIENCE_S):
    """Poll until `condition()` gives something true, and return that."""
    give_up_at = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"waited {timeout} s in vain for {what}"
        time.sleep(0.02)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Clock:
    """Stands in for Redis's clock. It starts at noon UTC on Monday, 4 January 2027."""

    def __init__(self):
        self.set(datetime(2027, 1, 4, 12, tzinfo=UTC))

    def __call__(self):
        return self.us

    @property
    def now(self):
        return datetime.fromtimestamp(self.us / 1e6, UTC)

    def set(self, moment):
        self.us = round(moment.timestamp() * 1e6)

    def advance(self, **duration):
        self.us += timedelta(**duration) // timedelta(microseconds=1)


class RedisServer:
    """A server on a Unix socket in `folder`, whose path must be short."""

    def __init__(self, folder, *options):
        self.folder = Path(folder)
        self.options = options
        self.use_socket(self.folder / "redis.sock")
        self.start()

    def use_socket(self, path):
        self.socket, self.url = path, f"unix://{path}"
        self.client = redis.Redis(unix_socket_path=str(path), retry=None)

    def start(self):
        command = [find_program(), "--port", "0", "--unixsocket", self.socket, "--save", ""]
        self.process = subprocess.Popen(
            [*command, "--dir", self.folder, *self.options], stdout=subprocess.DEVNULL
        )
        wait_until(self._answers, "redis-server to start")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, "redis-server exited"
        with suppress(redis.RedisError):
            return self.client.ping()


class Project:
    """A user's folder, in which `lowtide` runs as real processes."""

    def __init__(self, folder, url):
        self.folder = Path(folder)
        self.store = Store.connect(url)
        self.env = {name: value for name, value in os.environ.items() if "LOWTIDE" not in name}
        self.env |= {"LOWTIDE_REDIS_URL": url, "TZ": "UTC"}
        self._processes = []

    def write(self, name, text):
        (path := self.folder / name).write_text(text, encoding="utf-8")
        return path

    def read(self, name):
        path = self.folder / name
        return path.read_text(encoding="utf-8") if path.exists() else ""

    def apply(self, settings=""):
        """Write lowtide.toml and publish it."""
        from lowtide.host.settings import load_settings
        from lowtide.jobs.policy.fleet import apply

        apply(self.store, load_settings(self.write("lowtide.toml", settings)).policy)

    def run(self, *arguments, status=0, env=None, stdin=None):
        done = subprocess.run(
            [sys.executable, "-m", "lowtide", *map(str, arguments)],
            cwd=self.folder,
            env=self.env | (env or {}),
            input=stdin or "",
            capture_output=True,
            text=True,
            timeout=2 * PATIENCE_S,
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def json(self, command, *arguments, **options):
        return json.loads(self.run(command, "--json", *arguments, **options).stdout)

    def start(self, *arguments, env=None, module="lowtide"):
        """Start a daemon. Its `.output()` is all that it has printed."""
        log = self.folder / f"process-{len(self._processes)}.log"
        with log.open("wb") as file:
            process = subprocess.Popen(
                [sys.executable, "-m", module, *map(str, arguments)],
                cwd=self.folder,
                env=self.env | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        process.output = lambda: log.read_text(errors="replace")
        self._processes.append(process)
        return process

    def start_workers(self, count=1, *arguments, env=None):
        """Start workers, and wait until they have reported."""
        from lowtide.jobs.query.status import read_status

        def names():
            return {worker.name for worker in read_status(self.store).workers}

        before = names()
        workers = [self.start("worker", *arguments, env=env) for _ in range(count)]
        wait_until(lambda: len(names() - before) == count, "the workers", 2 * PATIENCE_S)
        return workers

    def state(self, job_id):
        from lowtide.jobs.query.records import fetch

        return fetch(self.store, job_id).state

    def wait_for(self, job_id, state):
        wait_until(lambda: self.state(job_id) == state, f"job {job_id} to be {state}")

    def close(self):
        for process in self._processes:
            process.send_signal(signal.SIGCONT)
            process.kill()
            process.wait()
        self.store.close()
