"""Three hosts with a worker each and two dispatchers, running a copy of lowtide."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import lowtide
from lowtide.dispatcher.health import read_health
from lowtide.host.settings import load_settings
from lowtide.jobs.policy.fleet import apply
from lowtide.store import Store
from tests.chaos.network import Host, Network
from tests.chaos.processes import PATIENCE_S, Daemon, Stuck, wait_for
from tests.chaos.provider import ItemisingProvider
from tests.chaos.servers import Alone, UnderSentinel
from tests.support.billing_provider import KEY
from tests.support.repositories import Repo

HERE = Path(__file__).parent
SLOTS = 8
CLOCK_OFFSETS_S = {"a": 0, "b": -300, "c": 300}
WITH_THREADS = "a"  # Its clock is right, and jobs in threads read their worker's.
BUILD = "build"  # the folder with the code

_OWN_SOURCE = """
[sources.{name}]
kind = "file"
path = "{name}.md"
handler = "command"
interval = "500ms"
"""


@dataclass(frozen=True)
class Site:
    name: str
    host: Host
    home: Path


def _environment(site: Site, build: Path, url: str) -> dict[str, str]:
    # With a web proxy, the meter's calls would leave this machine.
    unwanted = re.compile("LOWTIDE|_PROXY$", re.IGNORECASE)
    env = {name: value for name, value in os.environ.items() if not unwanted.search(name)}
    env |= {"LOWTIDE_REDIS_URL": url, "LOWTIDE_HOME": str(site.home), "REAL_KEY": KEY}
    return env | {"PYTHONPATH": str(build)}


class Member(Daemon):
    """A worker or a dispatcher. Each life of a worker has a host name of its own, like "a-2"."""

    def __init__(self, role: str, site: Site, folder: Path, env: dict[str, str]) -> None:
        self.role, self.site, self.lives = role, site, 0
        self._folder = folder
        argv = [*site.host.prefix, sys.executable, "-P", str(HERE / "launch.py")]
        super().__init__(argv, site.home / f"{role}.log", env)

    @property
    def life(self) -> str:
        return f"{self.site.name}-{self.lives}"

    @property
    def has_threads(self) -> bool:
        return self.role == "worker" and self.site.name == WITH_THREADS

    def start(self, *arguments: str, cwd: Path | None = None) -> None:
        self.lives += 1
        self.was_heard = False
        if self.role == "worker":
            host_name, arguments = self.life, ("worker", "--slots", str(SLOTS))
            arguments += ("--isolation", "thread" if self.has_threads else "process")
        else:  # a to-do file is bound to the name of its host
            host_name, arguments = "desk", ("dispatch", "--config", f"{self.site.name}.toml")
        offset_s = CLOCK_OFFSETS_S[self.site.name]
        super().start(host_name, str(offset_s), *arguments, cwd=self._folder)

    def restart(self) -> None:
        self.signal(signal.SIGTERM)
        wait_for(lambda: self.process.poll() is not None, f"the {self.role} {self.life} to stop")
        self.start()


class Fleet:
    def __init__(
        self,
        network: Network,
        folder: Path,
        redis: Alone | UnderSentinel,
        provider: ItemisingProvider,
    ) -> None:
        self.network, self.folder, self.redis, self.provider = network, folder, redis, provider
        self.store = Store.connect(redis.url)
        self.repo = Repo(folder / "repo")
        self.sites = [Site(n, network.add_host(), folder / f"host-{n}") for n in CLOCK_OFFSETS_S]
        for site in self.sites:
            network.add_disk(site.home)
        self._read_settings()

    def start(self) -> None:
        apply(self.store, self.policy)
        self.start_daemons()
        self.wait_until_heard()

    def start_daemons(self, build: str = BUILD) -> None:
        places = [(site, self.folder, self.environment(site, build)) for site in self.sites]
        self.workers = [Member("worker", *place) for place in places]
        self.dispatchers = [Member("dispatcher", *place) for place in places[:2]]
        self.members = self.workers + self.dispatchers

    def environment(self, site: Site, build: str = BUILD) -> dict[str, str]:
        return _environment(site, self.folder / build, self.redis.url)

    def _read_settings(self) -> None:
        path = self.folder / "lowtide.toml"
        self.policy = load_settings(path).policy
        # By default this follows maxmemory, which a fault sets to one byte.
        most_bytes = self.policy.max_ended_bytes or 500_000_000
        self.policy = self.policy.model_copy(update={"max_ended_bytes": most_bytes})
        for site in self.sites:
            # A list that only one dispatcher reads shows whether that one is at work.
            settings = path.read_text() + _OWN_SOURCE.format(name=site.name)
            (self.folder / f"{site.name}.toml").write_text(settings)

    @contextmanager
    def with_guest(self) -> Iterator[None]:
        """A web app on the last host, which takes permits outside any job."""
        site = self.sites[-1]
        argv = [*site.host.prefix, sys.executable, str(self.folder / "calls.py")]
        self.guest = Daemon(argv, self.folder / "guest.log", self.environment(site))
        yield
        (self.folder / "closed").touch()
        wait_for(lambda: self.guest.process.poll() is not None, "the guest to stop")
        if status := self.guest.process.returncode:
            raise Stuck(f"the guest exited with status {status}")

    def wait_until_heard(self) -> dict[Member, float]:
        """The seconds from now until each daemon had written to Redis again.

        They count to the last look that found it silent, since a slow look sees a later write.
        """
        since, delays_s = time.time(), dict.fromkeys(self.members, 0.0)
        heard: set[Member] = set()

        def all_are_heard() -> bool:
            looked_at, heard_at = time.time(), self._last_heard()
            for member in self.members:
                if (status := member.process.poll()) is not None:
                    raise Stuck(f"the {member.role} {member.life} exited with status {status}")
                name = member.life if member.role == "worker" else member.site.name
                if heard_at.get(name, 0) > since:
                    heard.add(member)
                    member.was_heard = True
                elif member not in heard:
                    delays_s[member] = looked_at - since
            return len(heard) == len(self.members)

        wait_for(all_are_heard, "every daemon to be back")
        return delays_s

    def _last_heard(self) -> dict[str, float]:
        heard_at = {
            source.name: source.last_poll.timestamp() for source in read_health(self.store).sources
        }
        redis: Any = self.store.redis
        for key in redis.smembers("rq:workers"):
            host, heartbeat = redis.hmget(key, "hostname", "last_heartbeat")
            if heartbeat:
                heard_at[host.decode()] = datetime.fromisoformat(heartbeat.decode()).timestamp()
        return heard_at

    def stop(self, members: list[Member]) -> None:
        """As an operator would."""
        for member in members:
            member.signal(signal.SIGTERM)
        for member in members:
            with suppress(subprocess.TimeoutExpired):  # the judge will find it
                member.process.wait(PATIENCE_S)

    def save_logs(self) -> None:
        """The hosts' disks end with the harness."""
        for site in self.sites:
            for log in site.home.glob("*.log"):
                shutil.copy(log, self.folder / f"{log.stem}-{site.name}.log")


def lay_out(folder: Path) -> None:
    """The project's folder, with a copy of lowtide that a control run may tamper with."""
    shutil.copytree(Path(lowtide.__file__).parent, folder / BUILD / "lowtide")
    programs = ("agent.py", "calls.py", "mock_calls.py", "work.py", "work.sh")
    for name in (*programs, "lowtide.toml"):
        shutil.copy(HERE / name, folder)
    (folder / "sessions").mkdir()
    (folder / "agent").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$0.py" "$@"\n')
    (folder / "agent").chmod(0o755)
    for name in ("ledger", "calls.log", "todo.md", "a.md", "b.md"):
        (folder / name).touch()
