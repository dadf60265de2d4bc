"""The faults. Each is a generator: it strikes, yields for as long as it lasts, and heals.

One that finds nothing to strike returns without yielding, and is not counted.
"""

import os
import resource
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from random import Random
from typing import Any, cast

from lowtide.admission.pause import pause
from lowtide.admission.peaks import PeakRules
from lowtide.admission.scope import Scope
from lowtide.jobs.control.resume import resume
from lowtide.jobs.policy.fleet import apply
from tests.chaos.changes import Handlers, changed, make_pool, move, rename
from tests.chaos.fleet import Fleet, Member, Site
from tests.chaos.history import Closure, History
from tests.chaos.network import free_port
from tests.chaos.processes import Daemon, descendants, insist, wait_for
from tests.chaos.servers import Server, UnderSentinel
from tests.chaos.workload import TENANTS

INSTANT, BRIEF, SHORT, OVER_A_LEASE = (0.0, 0.0), (0.05, 0.5), (0.3, 1.5), (6.5, 8.0)
LONGER = (1.0, 2.5)


@dataclass(frozen=True)
class Target:
    fleet: Fleet
    history: History
    site: Site
    random: Random

    @property
    def worker(self) -> Member:
        return self.fleet.workers[self.fleet.sites.index(self.site)]

    @property
    def dispatcher(self) -> Member:
        return self.fleet.dispatchers[self.fleet.sites.index(self.site)]

    @property
    def sentinel(self) -> UnderSentinel:
        return cast(UnderSentinel, self.fleet.redis)


@dataclass(frozen=True)
class Fault:
    strike: Callable[[Target], Iterator[None]]
    takes: str  # two faults never take the same thing at once
    lasts_s: tuple[float, float]
    weight: int  # in a mixed round
    is_at_host: bool = False
    needs_namespaces: bool = False


def _killed(daemon: Daemon) -> Iterator[None]:
    daemon.kill()
    yield
    daemon.start()
    if isinstance(daemon, Server):
        daemon.wait_until_up()


def _frozen(daemon: Daemon) -> Iterator[None]:
    daemon.signal(signal.SIGSTOP)
    yield
    daemon.signal(signal.SIGCONT)


def kill_worker(target: Target) -> Iterator[None]:
    target.history.killed_at[target.worker.life] = time.time()
    return _killed(target.worker)


@contextmanager
def _a_child(target: Target) -> Iterator[int | None]:
    """A descriptor for a job's process, its supervisor or the supervisors' parent."""
    child = None
    with suppress(IndexError, ProcessLookupError):
        child = os.pidfd_open(target.random.choice(descendants(target.worker.process.pid)))
    with suppress(ProcessLookupError):
        yield child
    if child:
        os.close(child)


def kill_child(target: Target) -> Iterator[None]:
    with _a_child(target) as child:
        if child:
            signal.pidfd_send_signal(child, signal.SIGKILL)
            yield


def freeze_child(target: Target) -> Iterator[None]:
    with _a_child(target) as child:
        if child:
            signal.pidfd_send_signal(child, signal.SIGSTOP)
            yield
            signal.pidfd_send_signal(child, signal.SIGCONT)


def cut_off(target: Target) -> Iterator[None]:
    with target.site.host.unplugged():
        yield


def lose_replies(target: Target) -> Iterator[None]:
    """Requests arrive and run. A reply that is longer than "+OK" breaks the connection."""
    ports = ", ".join(str(node.port) for node in target.fleet.redis.servers[:2])
    rule = f"tcp sport {{ {ports} }} ip length > 90 reject with tcp reset"
    with target.site.host.filtering(rule):
        yield


def fill_disk(target: Target) -> Iterator[None]:
    filler = target.site.home / "filler"
    with suppress(OSError), filler.open("wb") as file:
        for _ in range(1000):
            file.write(bytes(65536))
    yield
    filler.unlink()


def lock_home(target: Target) -> Iterator[None]:
    with target.fleet.network.read_only(target.site.home):
        yield


def limit_descriptors(target: Target) -> Iterator[None]:
    """The worker is left room for fewer files than one more job takes, or hardly more."""
    if target.worker.has_threads:  # Its jobs would fail to open the ledger.
        return
    if not target.worker.was_heard:  # No program can start with a handful of descriptors.
        return
    pid, usual = target.worker.process.pid, resource.getrlimit(resource.RLIMIT_NOFILE)
    most = len(os.listdir(f"/proc/{pid}/fd")) + target.random.randint(-4, 4)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (max(most, 8), usual[1]))
    yield
    for process in [pid, *descendants(pid)]:
        with suppress(ProcessLookupError):
            resource.prlimit(process, resource.RLIMIT_NOFILE, usual)


def fill_redis(target: Target) -> Iterator[None]:
    client = target.fleet.redis.primary.client
    insist(lambda: client.config_set("maxmemory", 1), "a full Redis")
    yield
    insist(lambda: client.config_set("maxmemory", 0), "room in Redis")


def make_read_only(target: Target) -> Iterator[None]:
    client = target.fleet.redis.primary.client
    insist(lambda: client.execute_command("REPLICAOF", "127.0.0.1", free_port()), "REPLICAOF")
    yield
    insist(lambda: client.execute_command("REPLICAOF", "NO", "ONE"), "REPLICAOF NO ONE")


def flush_scripts(target: Target) -> Iterator[None]:
    insist(target.fleet.store.redis.script_flush, "SCRIPT FLUSH")
    insist(target.fleet.store.redis.function_flush, "FUNCTION FLUSH")
    yield


def drop_connections(target: Target) -> Iterator[None]:
    insist(lambda: target.fleet.store.redis.client_kill_filter(_type="normal"), "CLIENT KILL")
    yield


_DAMAGE = """#!lua flags=allow-oom
if not redis.call("ZSCORE", KEYS[2], ARGV[1]) then return false end
return {redis.pcall(ARGV[2], KEYS[1], unpack(ARGV, 3))}
"""
_DAMAGES = [
    ["DEL"],
    ["SET", "no hash"],
    ["HSET", "data", "\x00garbage"],
    ["HSET", "lt_state", "garbage"],
    ["HSET", "lt_attempts", "nan"],
    ["HDEL", "origin"],
]


def damage_job(target: Target) -> Iterator[None]:
    redis: Any = target.fleet.store.redis
    index = f"lowtide:jobs:{target.random.choice(['waiting', 'running', 'tracking'])}"
    found = insist(lambda: redis.zrandmember(index), "a job to damage")
    job_id = (found or b"").decode()
    # A to-do's job is known by its title alone.
    if any(order.id == job_id for order in list(target.history.orders.values())):
        target.history.damaged_ids.add(job_id)
        arguments = [f"rq:job:{job_id}", index, job_id, *target.random.choice(_DAMAGES)]
        if insist(lambda: redis.eval(_DAMAGE, 2, *arguments), "the damage"):
            yield


def _closed(target: Target, closure: Closure, reopen: Callable[[], object]) -> Iterator[None]:
    target.history.closures.append(closure)
    yield
    closure.ended = time.time()
    insist(reopen, f"the end of the {closure.why}")


def pause_scope(target: Target) -> Iterator[None]:
    scopes = [(None, None), ("bulk", None), (None, target.random.choice(TENANTS))]
    return _paused(target, *target.random.choice(scopes))


def _paused(target: Target, provider: str | None, tenant: str | None = None) -> Iterator[None]:
    store = target.fleet.store
    scope = Scope.of(provider, None, tenant)
    insist(lambda: pause(store, scope), "a pause")
    return _closed(target, Closure("pause", provider, tenant), lambda: resume(store, scope))


def begin_peak(target: Target) -> Iterator[None]:
    store, policy = target.fleet.store, target.fleet.policy
    in_peak = policy.model_copy(deep=True)
    hour = time.gmtime().tm_hour
    now = {"peak": PeakRules.model_validate({"windows": [f"{hour:02}:00-{(hour + 2) % 24:02}:00"]})}
    in_peak.providers["nightly"] = policy.provider("nightly").model_copy(update=now)
    insist(lambda: apply(store, in_peak), "a peak")
    return _closed(target, Closure("peak", "nightly"), lambda: apply(store, policy))


def change_handlers(change: Callable[[Handlers], Handlers]) -> Callable[[Target], Iterator[None]]:
    def strike(target: Target) -> Iterator[None]:
        store, policy = target.fleet.store, target.fleet.policy
        insist(lambda: apply(store, changed(policy, change)), "a change of the policy")
        yield
        insist(lambda: apply(store, policy), "the former policy")

    return strike


def damage_policy(target: Target) -> Iterator[None]:
    store = target.fleet.store
    command = target.random.choice([["DEL"], ["HDEL", "provider:bulk"], ["HSET", "version", "?"]])
    redis: Any = store.redis
    insist(lambda: redis.execute_command(command[0], "lowtide:policy", *command[1:]), "Redis")
    return _closed(target, Closure("damaged policy"), lambda: apply(store, target.fleet.policy))


def _until_failover(target: Target, fault: Callable[[Server], Iterator[None]]) -> Iterator[None]:
    old = target.sentinel.primary
    for _ in fault(old):
        yield
        wait_for(lambda: target.sentinel.primary is not old, "a failover")


def split_brain(target: Target) -> Iterator[None]:
    """The workers still reach the old primary, but its replica and the sentinels do not."""
    others = f"{{ {target.fleet.network.hub.address}, {target.sentinel.replica.host.address} }}"

    def isolate(primary: Server) -> Iterator[None]:
        with primary.host.filtering(f"ip saddr {others} drop", f"ip daddr {others} drop"):
            yield

    return _until_failover(target, isolate)


def force_failover(target: Target) -> Iterator[None]:
    def ask(_: Server) -> Iterator[None]:
        insist(lambda: target.sentinel.sentinels[0].client.sentinel_failover("lowtide"), "Sentinel")
        yield

    return _until_failover(target, ask)


CHANGES = {
    "move handler": Fault(change_handlers(move), "policy", LONGER, 2),
    "rename handler": Fault(change_handlers(rename), "policy", SHORT, 1),
    "make a pool": Fault(change_handlers(make_pool), "policy", LONGER, 2),
    "pause east": Fault(lambda t: _paused(t, "east"), "east", SHORT, 2),
    "pause west": Fault(lambda t: _paused(t, "west"), "west", SHORT, 2),
}
UNFIT = {
    "read-only home": Fault(lock_home, "disk", SHORT, 3, True, True),
    "few descriptors": Fault(limit_descriptors, "worker", SHORT, 3, True),
}
ANYWHERE = {
    **CHANGES,
    **UNFIT,
    "kill worker": Fault(kill_worker, "worker", BRIEF, 2, True),
    "freeze worker": Fault(lambda t: _frozen(t.worker), "worker", SHORT, 6, True),
    "freeze worker long": Fault(lambda t: _frozen(t.worker), "worker", OVER_A_LEASE, 1, True),
    "kill child": Fault(kill_child, "killing", INSTANT, 16, True),
    "freeze child": Fault(freeze_child, "child", SHORT, 14, True),
    "kill dispatcher": Fault(lambda t: _killed(t.dispatcher), "dispatcher", BRIEF, 2, True),
    "freeze dispatcher": Fault(lambda t: _frozen(t.dispatcher), "dispatcher", SHORT, 6, True),
    "kill guest": Fault(lambda t: _killed(t.fleet.guest), "guest", BRIEF, 1),
    "freeze guest long": Fault(lambda t: _frozen(t.fleet.guest), "guest", OVER_A_LEASE, 1),
    "cut off": Fault(cut_off, "cable", SHORT, 5, True, True),
    "cut off long": Fault(cut_off, "cable", OVER_A_LEASE, 1, True, True),
    "lose replies": Fault(lose_replies, "filter", BRIEF, 14, True, True),
    "fill disk": Fault(fill_disk, "disk", SHORT, 3, True, True),
    "flush scripts": Fault(flush_scripts, "scripts", INSTANT, 6),
    "drop connections": Fault(drop_connections, "connections", INSTANT, 4),
    "damage job": Fault(damage_job, "job", INSTANT, 12),
    "pause": Fault(pause_scope, "pause", SHORT, 4),
    "peak": Fault(begin_peak, "policy", SHORT, 2),
}
ALONE = {
    "restart Redis": Fault(lambda t: _killed(t.fleet.redis.primary), "redis", BRIEF, 1),
    "restart Redis long": Fault(lambda t: _killed(t.fleet.redis.primary), "redis", OVER_A_LEASE, 0),
    "freeze Redis": Fault(lambda t: _frozen(t.fleet.redis.primary), "redis", SHORT, 2),
    "freeze Redis long": Fault(lambda t: _frozen(t.fleet.redis.primary), "redis", OVER_A_LEASE, 0),
    "fill Redis": Fault(fill_redis, "redis", SHORT, 2),
    "read-only Redis": Fault(make_read_only, "redis", SHORT, 2),
    "damage policy": Fault(damage_policy, "policy", BRIEF, 2),
}
UNDER_SENTINEL = {
    "kill primary": Fault(lambda t: _until_failover(t, _killed), "redis", SHORT, 0),
    "split brain": Fault(split_brain, "redis", (5, 6), 0, needs_namespaces=True),
    "freeze primary": Fault(lambda t: _until_failover(t, _frozen), "redis", SHORT, 0),
    "force failover": Fault(force_failover, "redis", INSTANT, 0),
    "kill replica": Fault(lambda t: _killed(t.sentinel.replica), "redis", OVER_A_LEASE, 0),
    "kill sentinel": Fault(lambda t: _killed(t.sentinel.sentinels[0]), "redis", SHORT, 0),
}
FAULTS = ANYWHERE | ALONE | UNDER_SENTINEL
