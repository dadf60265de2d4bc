"""Whether a server keeps what it is given. Only INFO is asked, since hosted ones forbid CONFIG."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import redis

from lowtide.store.transport import Store

Info = Mapping[str, Any]

STOP_EVICTING = "Set `maxmemory-policy noeviction` in its configuration or its service's settings."
KEEP_DATA = (
    "Turn `appendonly` on while it runs, and in its configuration or its service's settings; or "
    "add a replica. If its jobs may be lost, put `accept_data_loss = true` in lowtide.toml."
)


def eviction(info: Info) -> str | None:
    """Why it may drop keys, as a clause. A service that hides its limit has one all the same."""
    rule = info.get("maxmemory_policy", "noeviction")
    if rule == "noeviction" or info.get("maxmemory") == 0:
        return None
    return f"with {rule}, a full Redis drops jobs, pauses and spending without a word"


def is_volatile(info: Info) -> bool:
    """Whether a crash would lose what was stored."""
    return not (info.get("aof_enabled") or info.get("connected_slaves"))


def why_it_forgets(store: Store, *, accept_data_loss: bool) -> str | None:
    """With the remedy. None also if this user may not ask."""
    with store.errors(), suppress(redis.exceptions.NoPermissionError):
        info = store.redis.info()
        if cause := eviction(info):
            return f"Redis at {store.address} can evict: {cause}. {STOP_EVICTING}"
        if is_volatile(info) and not accept_data_loss:
            return (
                f"Redis at {store.address} has neither an append-only file nor a replica, so a "
                f"crash would lose jobs and repeat others. {KEEP_DATA}"
            )
    return None
