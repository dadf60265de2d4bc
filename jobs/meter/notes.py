"""What replies have lately shown of one model at one provider.

All of a process's jobs share these notes. So a note may raise a call's bound but never lowers one,
and it lapses: a call that it keeps from being sent could never correct it. The size of
a thread is no such note, but the provider's own count of the very input that a call names.
"""

import time
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

LAPSES_AFTER_S = 600
MOST_THREADS = 10_000

T = TypeVar("T")


class Note(Generic[T]):
    def __init__(self, usual: T, clock: Callable[[], float]) -> None:
        self._usual, self._clock = usual, clock
        self._kept = (usual, 0.0)  # one value, since the admitter's thread reads it

    @property
    def value(self) -> T:
        value, until = self._kept
        return value if self._clock() < until else self._usual

    def keep(self, value: T) -> None:
        self._kept = (value, self._clock() + LAPSES_AFTER_S)

    def raise_to(self: "Note[float]", value: float) -> None:
        if value > 0 and value >= self.value:
            self.keep(value)


class Thread(NamedTuple):
    """A reply and all that went before it, in tokens."""

    last_input: int = 0
    # Of every turn, since reasoning that one turn's input has left out may be in the next one's.
    all_output: int = 0


class ModelNotes:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.longest_output: int | None = None  # only for pacing, so it need not lapse
        self.served_as = Note[str | None](None, clock)  # another model, which may be dearer
        self.options = Note[dict[str, str]]({}, clock)  # that the account turns on by itself
        self.unpriced = Note[dict[str, str]]({}, clock)  # in words, by the name that allows each
        self.extra_input = Note[float](0, clock)  # a prompt of the provider's own, in tokens
        self.extra_output = Note[float](0, clock)  # beyond the limit that was sent
        self.fee = Note[float](0, clock)  # beyond the price of the tokens, in millionths
        # What the provider has refused, unbilled, of the meter's own changes to a request.
        self.limit_field = Note[str | None](None, clock)
        self.refused = Note[frozenset[str]](frozenset(), clock)
        self._threads: dict[str, Thread] = {}  # by the id of the last reply, the oldest first

    def thread_before(self, follows: str | None) -> Thread | None:
        """What the provider puts before a call that follows that reply. None if it is unknown."""
        return self._threads.get(follows) if follows else Thread()

    def keep_thread(self, reply_id: str, thread: Thread) -> None:
        self._threads[reply_id] = thread
        if len(self._threads) > MOST_THREADS:
            del self._threads[next(iter(self._threads))]
