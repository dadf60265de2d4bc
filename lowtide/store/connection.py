"""From a URL to a client: of one server, or of whichever primary the sentinels name."""

import os
import re
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import SSLConnection, parse_url
from redis.retry import Retry
from redis.sentinel import Sentinel, SentinelConnectionPool

from lowtide.base.errors import UsageError

REPLICAS_OPTION = "wait_for_replicas"
TIMEOUT_S = 4.0
PATIENCE: dict[str, Any] = {
    "socket_timeout": TIMEOUT_S,
    "socket_connect_timeout": TIMEOUT_S / 2,
    # Only a script is safe to send twice, so redis-py must not resend anything.
    "retry": Retry(NoBackoff(), 0),
}

_SENTINEL_PORT = 26379
_SENTINEL_TIMEOUT_S = 0.5
_ASK_SENTINELS_EVERY_S = 1.0
_TCP_OPTIONS = {
    "TCP_KEEPIDLE": 30,
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": 3,
    # Or else the kernel would deliver a request that we gave up on, such as a resume, whenever
    # a broken network heals.
    "TCP_USER_TIMEOUT": int(TIMEOUT_S * 1000),
}


@dataclass(frozen=True)
class Server:
    client: redis.Redis
    replicas: int  # how many must confirm what starts, stops or accepts a job
    sentinels: str | None  # the primary's name and who is asked for it, without credentials


def open_url(url: str) -> Server:
    """Nothing is sent until the client is used."""
    scheme, _, rest = url.partition("://")
    if scheme.lower() != "unix" and re.search("[/?#].*@", rest):
        # Part of the password would be taken for the host, and so be printed in errors.
        raise UsageError(
            "The Redis URL is not valid. In a password, write / ? # @ as %2F %3F %23 %40."
        )
    try:
        if scheme.lower() in ("redis+sentinel", "rediss+sentinel"):
            return _open_sentinels(scheme.partition("+")[0], rest)
        options, replicas = _read_options(url)
        return Server(_client(_QuickPool(**options)), replicas, None)
    except UsageError:
        raise
    except ValueError:
        # The cause is left out, since it may quote the password.
        raise UsageError(
            "The Redis URL is not valid. Write it like redis://HOST:PORT/0, "
            "rediss://:PASSWORD@HOST:PORT, unix:///PATH or redis+sentinel://HOST,HOST,HOST/NAME."
        ) from None


def pop_replicas(options: dict[str, Any]) -> int:
    replicas = str(options.pop(REPLICAS_OPTION, 0))
    if not replicas.isdecimal():
        raise UsageError("In the Redis URL, write a count, like wait_for_replicas=1.")
    return int(replicas)


def _read_options(url: str) -> tuple[dict[str, Any], int]:
    given = parse_url(url)  # type: ignore[no-untyped-call]
    if "path" not in given and not re.fullmatch(r"/?\d*/?", urlsplit(url).path):
        raise ValueError  # redis-py would quietly take database 0
    replicas = pop_replicas(given)
    options = {
        "protocol": 2,
        **PATIENCE,
        # With Sentinel, redis-py goes on counting the connections that it has dropped.
        "max_connections": 2**31,
    }
    if "path" not in given:
        options["socket_keepalive"] = True
        options["socket_keepalive_options"] = {
            getattr(socket, name): value
            for name, value in _TCP_OPTIONS.items()
            if hasattr(socket, name)
        }
    return options | given, replicas


def _open_sentinels(scheme: str, rest: str) -> Server:
    """`rest` is [USER:PASSWORD@]HOST[:PORT],.../NAME[/DB][?OPTIONS]."""
    place, _, query = rest.partition("?")
    authority, _, path = place.partition("/")
    credentials, _, hosts = authority.rpartition("@")
    name, _, db = path.strip("/").partition("/")
    addresses = [urlsplit(f"//{host.strip()}") for host in hosts.split(",")]
    if not name or not all(address.hostname for address in addresses):
        raise UsageError(
            "A Sentinel URL lists the sentinels, then the name that they know the primary by: "
            "redis+sentinel://:PASSWORD@HOST:26379,HOST:26379,HOST:26379/NAME."
        )
    options, replicas = _read_options(f"{scheme}://{credentials}@/{int(db or 0)}?{query}")
    options["ssl"] = options.pop("connection_class", None) is SSLConnection
    for_sentinels = {
        **{key: value for key, value in options.items() if key.startswith("ssl")},
        "username": options.pop("sentinel_username", None),
        "password": options.pop("sentinel_password", None),
        "protocol": 2,
        "socket_timeout": _SENTINEL_TIMEOUT_S,
        "socket_connect_timeout": _SENTINEL_TIMEOUT_S,
        "retry": Retry(NoBackoff(), 0),
    }
    sentinels = Sentinel(
        [(str(address.hostname), address.port or _SENTINEL_PORT) for address in addresses],
        sentinel_kwargs=for_sentinels,
    )
    pool = _FollowingPool(unquote(name), sentinels, **options)  # type: ignore[no-untyped-call]
    return Server(_client(pool), replicas, f"{name} (sentinels {hosts})")


def _client(pool: redis.ConnectionPool) -> redis.Redis:
    try:
        pool.connection_class(**pool.connection_kwargs)
    except TypeError as error:
        option = str(error).rpartition(" ")[2]
        raise UsageError(
            f"The Redis URL has an unknown option, {option:.40}. Those of lowtide are "
            "wait_for_replicas and, with Sentinel, sentinel_username and sentinel_password."
        ) from None
    return redis.Redis(connection_pool=pool)


class _QuickPool(redis.ConnectionPool):
    """Keeps the latest connection at hand. To redis-py, it stays in use.

    The locks, events and metrics of taking one out and putting it back cost more than sending a
    command does.
    """

    def __init__(self, **options: Any) -> None:
        self._at_hand: list[Any] = []  # Threads can share a list without a lock.
        super().__init__(**options)

    def get_connection(self, *args: Any, **kwargs: Any) -> Any:
        try:
            connection = self._at_hand.pop()
        except IndexError:
            return super().get_connection(*args, **kwargs)
        if _is_ready(connection):
            return connection
        super().release(connection)
        return super().get_connection(*args, **kwargs)

    def release(self, connection: Any) -> None:
        if not self._at_hand:
            self._at_hand.append(connection)
        elif connection not in self._at_hand:
            super().release(connection)


def _is_ready(connection: Any) -> bool:
    """Whether it is open, is not the parent's after a fork, and has nothing left to read."""
    try:
        is_ours = connection.pid == os.getpid()
        return bool(is_ours and connection._sock and not connection.can_read())
    except redis.RedisError:  # The server has closed it.
        return False


class _FollowingPool(SentinelConnectionPool):
    """Leaves a primary that has been replaced but does not know it, and so still answers."""

    _ask_at = 0.0

    def get_connection(self, *args: Any, **kwargs: Any) -> Any:
        if self.master_address and (asked_at := time.monotonic()) >= self._ask_at:
            self._ask_at = asked_at + _ASK_SENTINELS_EVERY_S
            with suppress(redis.RedisError):
                self.get_master_address()  # type: ignore[no-untyped-call]
            # Sentinels that don't answer must not keep us from a primary that does, so asking
            # them takes at most a fifth of our time.
            self._ask_at += 4 * (time.monotonic() - asked_at)
        return super().get_connection(*args, **kwargs)
