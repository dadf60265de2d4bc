"""The connection to Redis: its clock, its scripts, and waiting for replicas."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, cast

import hiredis
import redis

from lowtide.base.errors import LowtideError, RedisUnavailable
from lowtide.base.units import from_ms
from lowtide.store import keys
from lowtide.store.connection import open_url
from lowtide.store.failures import Unconfirmed, explain
from lowtide.store.formats import FORMAT, NeedsMigration, refusal
from lowtide.store.loading import Command, Loader, is_missing
from lowtide.store.script import Script

# RQ reads the same variable. Importing RQ for it would double the start-up time of a command.
RQ_PREFIX = os.environ.get("RQ_KEY_PREFIX", "rq")

# A request's values under this name are not JSON: they follow the script's other arguments.
RAW = "raw"

_AWAIT_REPLICAS = Script("store/await_replicas")

_REPLICA_PATIENCE_MS = 2000
# A worker has leases to renew meanwhile, and asks again soon.
_SHORT_REPLICA_PATIENCE_MS = 400
_PIECE_BYTES = 64 * 1024

# For each URL of a throwaway fleet, the clock of every client that this process makes for it.
CLOCKS: dict[str, Callable[[], int]] = {}

Call = tuple[Script, Mapping[str, Any]]
StreamEntries = list[tuple[bytes, dict[bytes, bytes]]]

_encode = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, allow_nan=False).encode


class Store:
    """Runs scripts, which take one JSON request and give one JSON reply.

    `clock` replaces Redis's clock, in microseconds since the epoch. Only tests pass it.
    """

    def __init__(self, client: redis.Redis, clock: Callable[[], int] | None = None) -> None:
        self.redis = client
        self.replicas = 0
        self._sentinels: str | None = None
        self._clock = clock
        self._loader = Loader()
        self._has_our_format = False  # as last seen

    @classmethod
    def connect(cls, url: str, clock: Callable[[], int] | None = None) -> "Store":
        server = open_url(url)
        store = cls(server.client, clock or CLOCKS.get(url))
        store.replicas, store._sentinels = server.replicas, server.sentinels
        return store

    @property
    def address(self) -> str:
        """Where the server is, without credentials."""
        options = self.redis.connection_pool.connection_kwargs
        place = self._sentinels or options.get("path")
        return str(place or f"{options.get('host')}:{options.get('port', 6379)}")

    @property
    def socket_path(self) -> Path | None:
        path = self.redis.connection_pool.connection_kwargs.get("path")
        return Path(path) if path else None

    def close(self) -> None:
        self.redis.connection_pool.disconnect()

    def now(self) -> datetime:
        if self._clock:
            return from_ms(self._clock() / 1000)
        with self._explained():
            seconds, micros = self.redis.time()
        return from_ms(seconds * 1000 + micros / 1000)

    def run(self, script: Script, request: Mapping[str, Any] | None = None) -> Any:
        """Run one script. If the connection breaks, send it once more."""
        calls, unanswered = [(script, request or {})], 0
        for _ in range(2):
            try:
                connection = self.redis.connection_pool.get_connection()
                unanswered += 1
                (reply,) = self._send_and_release(connection, calls, _REPLICA_PATIENCE_MS)
                unanswered -= 1
                break
            except redis.RedisError as error:
                reply = explain(error, self.address)
                if not isinstance(error, redis.ConnectionError):
                    break
        if unanswered and script.replica and type(reply) is RedisUnavailable:
            raise Unconfirmed(f"{reply} It may have stored this first.")
        if isinstance(reply, LowtideError):
            raise reply
        return reply

    def run_together(self, calls: Sequence[Call]) -> list[Any]:
        """Run scripts in one round trip. One that fails has its error in place of its reply."""
        try:
            connection = self.redis.connection_pool.get_connection()
            return self._send_and_release(connection, calls, _SHORT_REPLICA_PATIENCE_MS)
        except redis.RedisError as error:
            raise explain(error, self.address) from error

    def await_replicas(self) -> None:
        """For a change that may run no script, since an unconfirmed try has left nothing to do."""
        if self.replicas:
            self.run(_AWAIT_REPLICAS)

    def check_format(self) -> None:
        """Raises unless Redis is empty or holds our format. Each script checks that itself."""
        with self._explained():
            stored, migration = cast(list[Any], self.redis.mget(keys.FORMAT, keys.MIGRATION))
        found = int(stored) if stored and stored.isdigit() else FORMAT
        self._has_our_format = found == FORMAT and migration is None
        if not self._has_our_format:
            raise refusal(self.address, found)

    def refuse_old_format(self) -> None:
        """For a daemon that starts. It waits out other trouble, but this takes a person."""
        try:
            self.check_format()
        except RedisUnavailable as error:
            if isinstance(error, NeedsMigration):
                raise

    @contextmanager
    def errors(self) -> Iterator[None]:
        """For commands outside scripts: keeps them off another format, and explains errors."""
        if not self._has_our_format:
            self.check_format()
        with self._explained():
            yield

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            raise explain(error, self.address) from error

    def _send_and_release(
        self, connection: Any, calls: Sequence[Call], patience_ms: int
    ) -> list[Any]:
        try:
            if self.replicas:
                return self._send_replicated(connection, calls, patience_ms)
            return self._send(connection, calls)
        except BaseException:
            self._loader.forget()
            connection.disconnect()  # a reply may still be on its way
            raise
        finally:
            self.redis.connection_pool.release(connection)

    def _send_replicated(
        self, connection: Any, calls: Sequence[Call], patience_ms: int
    ) -> list[Any]:
        needs = [script.replica for script, _ in calls]
        if not any(needs):
            return self._send(connection, calls)
        may_send = "required" not in needs or self._is_replicated(connection, patience_ms)
        sent = [i for i, need in enumerate(needs) if may_send or need != "required"]
        replies = self._send(connection, [calls[i] for i in sent]) if sent else []
        is_confirmed = may_send and self._is_replicated(connection, patience_ms)

        lack = f"Redis at {self.address} has no replica that keeps up"
        if self.replicas > 1:
            lack = f"Redis at {self.address} has fewer than {self.replicas} replicas that keep up"
        answers: list[Any] = [RedisUnavailable(f"{lack}. Bring one back.")] * len(calls)
        for i, reply in zip(sent, replies, strict=True):
            answers[i] = reply
            if needs[i] and not is_confirmed and not isinstance(reply, LowtideError):
                message = f"{lack}, so a failover could undo what it just stored. Bring one back."
                answers[i] = Unconfirmed(message, reply)
        return answers

    def _is_replicated(self, connection: Any, patience_ms: int) -> bool:
        """Whether the replicas have all that the primary has done so far."""
        # WAIT looks only as far as this connection's last write, and a script that is sent
        # again writes nothing. A message is replicated like a write, and takes no memory.
        marker, wait = ("PUBLISH", keys.REPLICATED, ""), ("WAIT", self.replicas, patience_ms)
        replies = _exchange(connection, [marker, wait])
        for reply in replies:
            if isinstance(reply, redis.RedisError):
                raise reply
        return bool(replies[1] >= self.replicas)

    def _send(self, connection: Any, calls: Sequence[Call]) -> list[Any]:
        def ask(command: Command) -> Any:
            return _exchange(connection, [command])[0]

        loader, now_us = self._loader, self._clock() if self._clock else ""
        starts, commands = [], []
        for script, request in calls:
            starts.append(loader.ensure(script, ask) if len(calls) > 1 else loader.guess(script))
            fields = present(request)
            raw = fields.pop(RAW, ())
            encoded = _encode(fields).encode(errors="replace")
            commands.append((*starts[-1], 0, encoded, now_us, RQ_PREFIX, *raw))
        replies, has_failed = _exchange(connection, commands), False
        for index, (script, _) in enumerate(calls):
            reply, start = replies[index], starts[index]
            while is_missing(reply) and start[0] != "EVAL":
                start = loader.replace(script, ask)
                reply = ask(start + commands[index][len(start) :])
            loader.note_ran(script, start)
            if isinstance(reply, redis.RedisError):
                replies[index], has_failed = explain(reply, self.address, script), True
            else:
                replies[index] = _decode_reply(reply)
        # A script that ran has checked the format, and one that failed may have met another.
        self._has_our_format = not has_failed
        return replies


def _exchange(connection: Any, commands: Sequence[Command]) -> list[Any]:
    # redis-py packs with hiredis too, after checks that take longer than the packing.
    pieces: list[Any] = [packed := b"".join(map(hiredis.pack_command, commands))]
    if len(packed) > _PIECE_BYTES:
        # The timeout applies to each piece, so a slow link is not taken for a dead one.
        starts = range(0, len(packed), _PIECE_BYTES)
        pieces = [memoryview(packed)[start : start + _PIECE_BYTES] for start in starts]
    connection.send_packed_command(pieces)
    return [_read(connection) for _ in commands]


def _read(connection: Any) -> Any:
    try:
        return connection.read_response()
    except redis.ResponseError as error:
        return error


def _decode_reply(reply: Any) -> Any:
    """A reply is JSON, or a list of JSON followed by raw values that JSON cannot carry."""
    if isinstance(reply, bytes):
        return json.loads(reply.decode(errors="replace"))
    if isinstance(reply, list) and reply:
        return [_decode_reply(reply[0]), *reply[1:]]
    return reply


def present(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that have a value. Lua would take JSON's null for true."""
    return {name: value for name, value in fields.items() if value is not None}


def decode_fields(fields: Mapping[bytes, bytes]) -> dict[str, str]:
    return {name.decode(): value.decode(errors="replace") for name, value in fields.items()}
