"""What can go wrong with Redis, in words that say what to do."""

import re
from typing import Any

import redis
from redis.sentinel import MasterNotFoundError

from lowtide.base.errors import LowtideError, RedisUnavailable
from lowtide.store.formats import refusal
from lowtide.store.script import Script

_LINE = re.compile(r"user_(?:script|function):(\d+)")
_PLACES = re.compile(r"script: (?:\w+, )?on @\S+|user_(?:script|function):\d+: ?")
# A script that meets one of these is not at fault.
_SERVER_REFUSED = re.compile(r"MISCONF|NOREPLICAS|ACL failure|user executing the script")


class ScriptError(LowtideError):
    """A script of ours failed, though Redis is well."""


class Unconfirmed(RedisUnavailable):
    """The script may have run. If it did and gave `reply`, a failover could still undo it."""

    def __init__(self, message: str, reply: Any = None) -> None:
        super().__init__(message)
        self.reply = reply


def explain(error: redis.RedisError, address: str, script: Script | None = None) -> LowtideError:
    where, text = f"Redis at {address}", str(error)
    if text.startswith("LOWTIDE_FORMAT"):
        return refusal(address, int(text.split()[1]))
    if isinstance(error, redis.AuthenticationError | redis.exceptions.NoPermissionError):
        return RedisUnavailable(f"{where} refused us: {text} Check the user and password.")
    if isinstance(error, redis.OutOfMemoryError):
        return RedisUnavailable(f"{where} is full. Raise maxmemory, or cancel waiting jobs.")
    if isinstance(error, redis.ReadOnlyError):
        return RedisUnavailable(f"{where} is read-only. Point lowtide at the primary.")
    if isinstance(error, MasterNotFoundError):
        return RedisUnavailable(
            f"{where} is unreachable: no sentinel names a living primary. If no failover is "
            "under way, check the name, the sentinels and sentinel_password."
        )
    if isinstance(error, redis.ConnectionError | redis.TimeoutError):
        return RedisUnavailable(
            f"{where} is unreachable ({text.rstrip('.')}). Check that it is running."
        )
    if script and (line := _LINE.search(text)) and not _SERVER_REFUSED.search(text):
        cause = _PLACES.sub("", text).removeprefix("ERR ").strip()
        return ScriptError(
            f"A script failed at {script.locate(int(line[1]))}: {cause}. "
            "Either a key of lowtide's was overwritten, or this is a bug in lowtide."
        )
    return RedisUnavailable(f"{where} answered with an error: {text}")
