"""Will this Redis keep our jobs?"""

import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any, cast

import redis

from lowtide.base.units import format_duration
from lowtide.doctor.finding import Finding
from lowtide.host.private_redis import OLDEST_VERSION
from lowtide.store import Store
from lowtide.store.durability import KEEP_DATA, STOP_EVICTING, eviction, is_volatile

_NEARLY_FULL = 0.9
_MOST_SKEW_S = 2.0

Info = dict[str, Any]


def check_server(store: Store, *, accept_data_loss: bool = False) -> Iterator[Finding]:
    with store.errors():
        info = store.redis.info()
        yield _kind(info, store.address)
        yield _memory(info)
        config: Info = {}
        with suppress(redis.ResponseError):  # An ACL or a hosted service has taken CONFIG away.
            config = cast(Info, store.redis.config_get("appendfsync"))
        if info.get("aof_enabled"):
            yield _persistence(info, config.get("appendfsync"))
            yield from _replay_rights(store)
        else:
            yield _without_file(info, store.replicas, accept_data_loss=accept_data_loss)
    yield _clock(store)


def _kind(info: Info, address: str) -> Finding:
    version = str(info["redis_version"])
    name = f"Valkey {info['valkey_version']}" if "valkey_version" in info else f"Redis {version}"
    if int(version.partition(".")[0]) < OLDEST_VERSION:
        fix = f"Upgrade to Redis {OLDEST_VERSION} or later, or to Valkey."
        return Finding("redis", "problem", f"{name} is too old.", fix)
    if info.get("cluster_enabled") or info.get("redis_mode") == "cluster":
        fix = "Use a single primary, with or without replicas. Serverless offerings are clusters."
        return Finding("redis", "problem", "lowtide's scripts cannot run on a cluster.", fix)
    if info.get("role") == "slave":
        return Finding("redis", "problem", f"{address} is a replica.", "Name the primary instead.")
    return Finding("redis", "ok", f"{name} at {address}.")


def _memory(info: Info) -> Finding:
    if (rule := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        return Finding(
            "eviction",
            "problem" if eviction(info) else "warning",
            f"With {rule}, a full Redis drops jobs and pauses without a word.",
            STOP_EVICTING,
        )
    if (most := info.get("maxmemory")) and info["used_memory"] > _NEARLY_FULL * most:
        return Finding(
            "eviction",
            "warning",
            f"Redis is {info['used_memory'] / most:.0%} full, and a full one starts nothing.",
            "Raise `maxmemory`, shorten `retention`, or set a lower `max_ended_bytes`.",
        )
    return Finding("eviction", "ok", "Redis drops no keys.")


def _persistence(info: Info, fsync: str | None) -> Finding:
    if info.get("aof_last_write_status", "ok") != "ok":
        fix = "Make room on its disk."
        return Finding("persistence", "problem", "Redis cannot write its append-only file.", fix)
    if fsync not in (None, "always"):
        return Finding(
            "persistence",
            "warning",
            f"With `appendfsync {fsync}`, a power cut can undo a claim, and a job may run twice.",
            "Set `appendfsync always` where a second run costs more than slower writes.",
        )
    unseen = "" if fsync else " This user may not read `appendfsync`."
    return Finding("persistence", "ok", f"The append-only file is on.{unseen}")


def _without_file(info: Info, awaited_replicas: int, *, accept_data_loss: bool) -> Finding:
    if is_volatile(info):
        detail = "Without an append-only file or a replica, a crash loses jobs and repeats others."
        return Finding(
            "persistence", "warning" if accept_data_loss else "problem", detail, KEEP_DATA
        )
    detail = "Redis has no append-only file, so a replica is what keeps its jobs."
    if awaited_replicas:
        return Finding("persistence", "ok", detail)
    fix = "Have `wait_for_replicas=1` in the URL, or a failover can lose the latest writes."
    return Finding("persistence", "warning", detail, fix)


def _replay_rights(store: Store) -> Iterator[Finding]:
    try:
        user = cast(Info, store.redis.acl_getuser("default"))
    except redis.ResponseError:
        return  # only an admin may ask
    if "+@all" not in user["categories"] or "~*" not in user["keys"]:
        yield Finding(
            "persistence",
            "problem",
            "Redis may replay its file as the user `default`, whose lack of rights drops jobs.",
            "Switch that user off but leave its rights: `user default off ~* &* +@all`.",
        )


def _clock(store: Store) -> Finding:
    before, theirs, after = time.time(), store.now().timestamp(), time.time()
    skew_s = max(before - theirs, theirs - after, 0)
    if skew_s <= _MOST_SKEW_S:
        return Finding("clock", "ok", "This host agrees with Redis.")
    return Finding(
        "clock",
        "warning",
        f"Redis's clock is {format_duration(timedelta(seconds=skew_s))} "
        f"{'ahead of' if theirs > after else 'behind'} this host's. Peaks and budgets follow it.",
        "Turn on time synchronisation (NTP) on both.",
    )
