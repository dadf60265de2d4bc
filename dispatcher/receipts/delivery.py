"""Carrying events to a destination: at least once, with backoff, and for up to seven days.

Each has its own place in the event stream and its own queue of messages in Redis. So a dead one
delays no other, nor does a failing message for long, and any dispatcher carries on after a restart.
"""

import json
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Protocol, cast, runtime_checkable

from lowtide.base.errors import LowtideError, RedisUnavailable, UsageError, did_you_mean
from lowtide.base.text import count_of, one_line
from lowtide.base.units import to_ms
from lowtide.dispatcher.keys import destination_keys
from lowtide.jobs.query.events import Event, job_of, read_events
from lowtide.store import Script, Store
from lowtide.store.keys import CURSORS, DESTINATIONS

GIVE_UP_AFTER = timedelta(days=7)
FIRST_BACKOFF = timedelta(seconds=2)
LONGEST_BACKOFF = timedelta(minutes=10)
LEASE = timedelta(seconds=15)
TIMEOUT_S = 30
ABOUT_JOB = "about_job"  # added to a message while it waits, so that it goes with a deleted job
_EVENTS_AT_ONCE = 200
_IDLE_S = 0.5
_LONGEST_REST_S = 10
_FAILURES_THAT_END_A_FLUSH = 3

_COLLECT = Script("dispatcher/collect")
_TAKE = Script("dispatcher/take_message")
_FINISH = Script("dispatcher/finish_message")

logger = logging.getLogger(__name__)

Message = dict[str, Any]  # JSON; it waits in Redis, so it holds no secret


class DeliveryError(LowtideError):
    """A message did not get through, and will be tried again. `status` shows the text."""


class Destination(Protocol):
    name: str  # "kind:which". Dispatchers that use one name share the work.

    def ready(self) -> bool:
        """Whether this process is one that may serve the destination."""

    def compose(self, event: Event) -> Message | None:
        """What to send for the event, if anything. Has no other effect."""

    def send(self, message: Message) -> None:
        """Raises a LowtideError to be tried again. After a crash it may get a message twice."""


@runtime_checkable
class TakesMany(Protocol):
    """A destination that is sent the messages that are due together. They fail together too."""

    @property
    def at_once(self) -> int: ...

    def send_all(self, messages: Sequence[Message]) -> None: ...


class Delivery:
    """Serves one destination. A new one starts with the events of the last `looks_back`."""

    def __init__(
        self, store: Store, destination: Destination, looks_back: timedelta = timedelta(hours=1)
    ) -> None:
        self.name = destination.name
        self._store = store
        self._destination = destination
        self._at_once = destination.at_once if isinstance(destination, TakesMany) else 1
        self._looks_back = looks_back
        self._keys = destination_keys(destination.name)
        self._failures_in_a_row = 0
        self.queue, self.is_idle = self._keys["due"], False

    def step(self) -> float:
        """Collect new events and try what is next. Returns the seconds until the next step."""
        self.is_idle = False
        if not self._destination.ready():
            return _LONGEST_REST_S / 2
        is_behind = self._collect()
        if (is_behind and self._at_once > 1) or not self._try_next():
            self.is_idle = not is_behind
            return 0 if is_behind else _IDLE_S
        return min(self._failures_in_a_row * _IDLE_S, _LONGEST_REST_S)

    def flush(self) -> None:
        """Try all that is due, unless the destination seems dead."""
        self._failures_in_a_row = 0
        if self._destination.ready():
            while self._collect():
                pass
            while self._failures_in_a_row < _FAILURES_THAT_END_A_FLUSH and self._try_next():
                pass

    def _collect(self) -> bool:
        """True if there may be more events."""
        stored = self._position()
        position = stored or position_before(self._store, self._looks_back)
        events = read_events(self._store, position, _EVENTS_AT_ONCE)
        if events or not stored:
            through = events[-1].id if events else position
            messages = [
                {
                    "id": event.id,
                    "body": json.dumps(message | {ABOUT_JOB: job_of(event)}),
                    "at_ms": to_ms(event.at),
                    "is_event": True,
                }
                for event in events
                if (message := self._compose(event))
            ]
            self._queue(messages, through)
            with self._store.errors():  # Events past the cursor are kept for their seven days.
                self._store.redis.hset(CURSORS, self.name, through)
        return len(events) == _EVENTS_AT_ONCE

    def _position(self) -> str | None:
        with self._store.errors():
            stored = cast(bytes | None, self._store.redis.hget(self._keys["state"], "collected"))
        return stored.decode() if stored else None

    def _queue(self, messages: Sequence[object], through: str) -> None:
        request = {"keys": self._keys, "destinations": DESTINATIONS, "name": self.name}
        self._store.run(_COLLECT, request | {"messages": messages, "through": through})

    def _compose(self, event: Event) -> Message | None:
        try:
            return self._destination.compose(event)
        except RedisUnavailable:
            raise
        except Exception:  # one odd event must not block all that follow it
            logger.exception("%s: event %s could not be put in words", self.name, event.id)
            return None

    def _try_next(self) -> bool:
        """False if nothing is due."""
        request = {"keys": self._keys, "lease_ms": to_ms(LEASE), "most": self._at_once}
        request["give_up_ms"] = to_ms(GIVE_UP_AFTER)
        while dropped := (reply := self._store.run(_TAKE, request)).get("dropped"):
            gone = count_of(dropped, "receipt")
            logger.error("%s: gave up on %s after seven days", self.name, gone)
        if not (taken := reply["taken"]):
            return False
        ids, tries = [one["id"] for one in taken], min(one["tries"] for one in taken)
        try:
            with self._leased(ids):
                messages = [json.loads(one["body"]) for one in taken]
                for message in messages:
                    message.pop(ABOUT_JOB, None)
                if isinstance(self._destination, TakesMany):
                    self._destination.send_all(messages)
                else:
                    self._destination.send(*messages)
        except Exception as error:
            is_expected = isinstance(error, LowtideError)
            reason = one_line(str(error), 300) if is_expected else type(error).__name__
            if self._failures_in_a_row == 0:
                logger.warning(
                    "%s: %s Will try again.", self.name, reason, exc_info=not is_expected
                )
            self._failures_in_a_row += 1
            wait = min(FIRST_BACKOFF * 2 ** min(tries, 20), LONGEST_BACKOFF)
            self._finish(ids, wait_ms=to_ms(wait), tries=tries + 1, error=reason)
        else:
            self._failures_in_a_row = 0
            self._finish(ids)
        return True

    def _finish(self, ids: list[str], **to_keep: int | str) -> None:
        self._store.run(_FINISH, {"keys": self._keys, "ids": ids, **to_keep})

    @contextmanager
    def _leased(self, ids: list[str]) -> Iterator[None]:
        """Renew the lease, so that it ends soon after a crash and yet outlasts a slow send."""
        done = threading.Event()

        def renew() -> None:
            while not done.wait(LEASE.total_seconds() / 3):
                with suppress(RedisUnavailable):
                    self._finish(ids, wait_ms=to_ms(LEASE))

        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            done.set()
            renewer.join()


def call_back(service: str, url: str, token: str = "", **request: Any) -> Any:
    """POST, and return the answer's JSON, if it is any. No error quotes the address or token."""
    import httpx

    logging.getLogger("httpx").setLevel(logging.WARNING)  # It logs each URL, which may be secret.
    if token:
        request["headers"] = {"Authorization": f"Bearer {token}"}
    try:
        response = httpx.post(url, timeout=TIMEOUT_S, **request)
    except httpx.HTTPError as error:
        raise DeliveryError(f"{service} was not reached ({type(error).__name__}).") from None
    if not response.is_success:
        raise DeliveryError(
            f"{service} answered HTTP {response.status_code}. Check the bot's token and rights."
        )
    try:
        return response.json()
    except ValueError:
        return None


def position_before(store: Store, ago: timedelta) -> str:
    """The place in the event stream that was its end so long ago."""
    with store.errors():
        seconds, micros = store.redis.time()  # Stream ids follow this, even under a test's clock.
    return f"{seconds * 1000 + micros // 1000 - to_ms(ago) - 1}-0"


def withdraw(store: Store, destination: str, ids: Sequence[str]) -> None:
    """Drop messages that have yet to get through."""
    store.run(_FINISH, {"keys": destination_keys(destination), "ids": ids})


def forget_destination(store: Store, name: str) -> None:
    """Drop a destination that no dispatcher serves any more, with all that it still owes."""
    with store.errors():
        known = [n.decode() for n in cast(list[bytes], store.redis.zrange(DESTINATIONS, 0, -1))]
        if name not in known:
            raise UsageError(f"there is no destination {name!r}. {did_you_mean(name, known)}")
        store.redis.hdel(CURSORS, name)
        store.redis.delete(*destination_keys(name).values())
        store.redis.zrem(DESTINATIONS, name)
