"""The messages in Redis, each with its verdict."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime, timedelta
from typing import Any, Literal, cast, get_args

from lowtide.base.errors import LowtideError
from lowtide.base.text import digest
from lowtide.base.units import from_ms, to_ms
from lowtide.dispatcher.keys import destination_keys
from lowtide.dispatcher.router.message import Example, Message
from lowtide.store import Script, Store, decode_fields
from lowtide.store.keys import DESTINATIONS, ROUTER

Verdict = Literal[
    "new", "scoring", "dropped", "ignored", "rejected", "observed", "accepted", "answered"
]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
EARLIER_IN_THREAD = "which is earlier in its thread"
MOST_EARLIER_TURNS = 5

_RECEIVE = Script("dispatcher/receive_message")
_JUDGE = Script("dispatcher/judge_message")
_REPLACE = Script("dispatcher/replace_message")
_LONGEST_SLEEP = timedelta(minutes=5)  # in case the message ahead is deleted
_PAGE = 100
_REASONS_SAMPLED = 20
_NO_DISPATCHER = "a dispatcher"

_SHARED_KEYS = {
    "sequence": f"{ROUTER}sequence",  # string: counts up, to put messages in order
    "log": f"{ROUTER}log",  # sorted set: every message's id, by when it came
    "funnel": f"{ROUTER}funnel",  # hash: "channel:verdict" -> how many ever got it
    "labels": f"{ROUTER}labels",  # hash: an overruled message's id -> its training row
}


def _message_key(message_id: str) -> str:
    return f"{ROUTER}message:{message_id}"  # hash: message, state, revision, received_ms, keep_ms


def due_key(channel: str) -> str:
    return f"{ROUTER}due:{channel}"  # sorted set: the ids that the router is not done with


def _keys(message: Message) -> dict[str, str]:
    return _SHARED_KEYS | {
        "message": _message_key(message.id),
        "due": due_key(message.channel),
        # sorted set: the ids that have a job or may get one, in order
        "thread": f"{ROUTER}thread:{digest(message.channel, message.thread)}",
    }


@dataclass(frozen=True, slots=True)
class State:
    verdict: Verdict = "new"
    reason: str = ""
    score: float | None = None
    waits_for: str = ""
    job_id: str | None = None
    scoring_job_id: str | None = None
    overruled_by: str | None = None

    @property
    def is_open(self) -> bool:
        """Whether the router has more to do for the message."""
        return self.verdict in ("new", "scoring") or (
            self.verdict == "accepted" and not self.job_id
        )


@dataclass(frozen=True, slots=True)
class Entry:
    message: Message
    state: State
    received_at: datetime
    revision: int


@dataclass(frozen=True, slots=True)
class WaitingMessages:
    """Those of a channel that have neither a final verdict nor a job yet."""

    channel: str
    count: int
    reason: str  # the most common among a few of them; empty if none waits

    @property
    def is_routine(self) -> bool:
        """Whether they only wait their turn. A chat's `report` command is such a message itself."""
        return self.reason == _NO_DISPATCHER or self.reason.endswith(EARLIER_IN_THREAD)


class Inbox:
    def __init__(self, store: Store) -> None:
        self._store = store

    def receive(self, message: Message, keep: timedelta) -> bool:
        """Store it for the router. False if it is known already."""
        request = {
            "keys": _keys(message),
            "id": message.id,
            "message": _encode(message),
            "state": _encode(State()),
            "keep_ms": to_ms(keep),
            "counter": f"{message.channel}:received",
        }
        return bool(self._store.run(_RECEIVE, request))

    def save(
        self,
        entry: Entry,
        state: State,
        *,
        wait: timedelta = timedelta(0),
        behind: Entry | None = None,
        label: bool | None = None,
        answer: str | None = None,
    ) -> bool:
        """False if someone else has changed the entry since it was read.

        If the state is open, the router sees the message again after `wait`, or once the message
        that it is `behind` has moved on. A `label` keeps its text as a training row. An `answer`
        is queued with the channel's replies in the same step.
        """
        message = entry.message
        is_counted = state.verdict not in (entry.state.verdict, "new", "scoring")
        has_moved_on = (state.verdict, state.job_id) != (entry.state.verdict, entry.state.job_id)
        request = {
            "keys": _keys(message),
            "id": message.id,
            "revision": entry.revision,
            "state": _encode(state),
            "wait_ms": to_ms(wait) if state.is_open else None,
            "behind": behind and _sleep_behind(behind),
            "rouses": MOST_EARLIER_TURNS if has_moved_on else None,
            "is_in_thread": state.is_open or bool(state.job_id),
            "counter": f"{message.channel}:{state.verdict}" if is_counted else None,
            "row": None if label is None else _encode(Example(message.text, label)),
            "answer": answer and _answer(message, answer),
        }
        return bool(self._store.run(_JUDGE, request))

    def erase_text(self, message_id: str) -> None:
        """The rest stays, so that the message is known if its service delivers it again."""
        for entry in self._read([message_id.encode()]):
            blank = replace(entry.message, text="", own_words=None, context="")
            self._store.run(_REPLACE, {"key": _message_key(message_id), "message": _encode(blank)})
        with self._store.errors():
            self._store.redis.hdel(_SHARED_KEYS["labels"], message_id)

    def get(self, message_id: str) -> Entry:
        for entry in self._read([message_id.encode(errors="replace")]):
            return entry
        raise LowtideError(
            f"There is no message {message_id!r:.80}; one is kept for a while only. "
            "`lowtide triage list` shows them."
        )

    def due(self, channel: str) -> list[Entry]:
        """Some of the open entries whose time has come, new ones first and in order."""
        now_ms = to_ms(self._store.now())
        with self._store.errors():
            ids = self._store.redis.zrangebyscore(due_key(channel), "-inf", now_ms, 0, _PAGE)
        return self._read(cast(list[bytes], ids))

    def before(self, message: Message, most: int = MOST_EARLIER_TURNS) -> list[Entry]:
        """The latest of the thread's earlier messages that have a job or may get one."""
        thread, redis = _keys(message)["thread"], self._store.redis
        with self._store.errors():
            if (place := redis.zscore(thread, message.id)) is None:
                return []
            ids = redis.zrevrangebyscore(thread, f"({place!s}", "-inf", 0, most)
        return self._read(cast(list[bytes], ids)[::-1])

    def first_to_say(self, message: Message, words: str, within: timedelta) -> str:
        """The id of the message in which its sender first said this there; perhaps its own."""
        key = f"{ROUTER}said:{digest(message.channel, message.place, message.sender, words)}"
        with self._store.errors():
            first = self._store.redis.set(key, message.id, nx=True, get=True, px=to_ms(within))
        return first.decode() if isinstance(first, bytes) else message.id

    def newest_first(self) -> Iterator[Entry]:
        with self._store.errors():
            ids = cast(list[bytes], self._store.redis.zrevrange(_SHARED_KEYS["log"], 0, -1))
        for at in range(0, len(ids), _PAGE):
            yield from self._read(ids[at : at + _PAGE])

    def training_rows(self) -> list[Example]:
        with self._store.errors():
            rows = cast(list[bytes], self._store.redis.hvals(_SHARED_KEYS["labels"]))
        return [Example(**json.loads(row)) for row in sorted(rows)]

    def _read(self, ids: Sequence[bytes]) -> list[Entry]:
        with self._store.errors(), self._store.redis.pipeline(transaction=False) as pipeline:
            for message_id in ids:
                pipeline.hgetall(_message_key(message_id.decode()))
            found = pipeline.execute()
        return [
            Entry(
                Message(**json.loads(fields["message"])),
                State(**json.loads(fields["state"])),
                from_ms(int(fields["received_ms"])),
                int(fields["revision"]),
            )
            for fields in map(decode_fields, found)
            if fields
        ]


def read_funnel(store: Store) -> dict[str, dict[str, int]]:
    """By channel: how many messages were ever "received", and how many got each final verdict."""
    with store.errors():
        counts = cast(dict[bytes, bytes], store.redis.hgetall(_SHARED_KEYS["funnel"]))
    funnel = defaultdict[str, dict[str, int]](dict)
    for name, count in sorted(decode_fields(counts).items()):
        channel, _, verdict = name.partition(":")
        funnel[channel][verdict] = int(count)
    return dict(funnel)


def read_waiting(store: Store) -> list[WaitingMessages]:
    """For every channel that has ever had a message."""
    channels = list(read_funnel(store))
    with store.errors(), store.redis.pipeline(transaction=False) as pipeline:
        for key in map(due_key, channels):
            pipeline.zcard(key)
            pipeline.zrange(key, 0, _REASONS_SAMPLED - 1)
        replies = pipeline.execute()
        waiting = []
        for channel, count, ids in zip(channels, replies[::2], replies[1::2], strict=True):
            for message_id in ids:
                pipeline.hget(_message_key(message_id.decode()), "state")
            states = [State(**json.loads(state)) for state in pipeline.execute() if state]
            reasons = Counter(state.waits_for or _NO_DISPATCHER for state in states)
            waiting.append(
                WaitingMessages(channel, count, max(reasons, key=reasons.__getitem__, default=""))
            )
    return waiting


def _sleep_behind(ahead: Entry) -> dict[str, Any]:
    key = _message_key(ahead.message.id)
    return {"key": key, "revision": ahead.revision, "wait_ms": to_ms(_LONGEST_SLEEP)}


def _answer(message: Message, text: str) -> dict[str, Any]:
    name = f"reply:{message.channel}"
    text = text.encode(errors="replace").decode()
    body = json.dumps({"to": message.reply_to, "text": text, "id": message.id})
    return {
        "keys": destination_keys(name),
        "destinations": DESTINATIONS,
        "name": name,
        "body": body,
    }


def _encode(value: Any) -> str:
    return json.dumps(asdict(value), ensure_ascii=False)
