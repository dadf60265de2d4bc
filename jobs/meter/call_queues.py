"""The calls of one process that wait to be admitted, and which of them should ask next."""

import math
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import islice

from lowtide.admission.reasons import Blocker
from lowtide.jobs.meter.call import PaidCall

_FIRST_PAUSE_S, _LONGEST_GUESS_S = 0.01, 0.25  # where the rules cannot say how long
_LONGEST_PAUSE_S = 1.0  # a limit may be raised or a pause lifted at any time


@dataclass(slots=True)
class _Queue:
    """Calls that the rules treat alike. Only the first need ask while it has to wait."""

    calls: deque[PaidCall] = field(default_factory=deque)
    due_at: float = 0.0
    pause_s: float = 0.0  # 0 while its first call has not had to wait
    awaits_ends: bool = False  # the end of another call may let it go


class CallQueues:
    """They are kept in the order in which they were last served, so each gets its turn."""

    def __init__(self) -> None:
        self._queues: dict[object, _Queue] = {}

    def add(self, call: PaidCall) -> None:
        self._queues.setdefault(queue_of(call), _Queue()).calls.append(call)

    def remove(self, call: PaidCall) -> bool:
        """Returns whether it was still waiting."""
        queue = self._queues.get(name := queue_of(call))
        if not queue or call not in queue.calls:
            return False
        was_first = queue.calls[0] is call
        queue.calls.remove(call)
        if was_first:
            del self._queues[name]
            if queue.calls:
                self._queues[name] = _Queue(queue.calls)
        return True

    def put_off(self, call: PaidCall, blockers: list[Blocker]) -> None:
        """Its queue asks again when these may have gone."""
        if queue := self._queues.get(queue_of(call)):
            queue.pause_s = min(max(2 * queue.pause_s, _FIRST_PAUSE_S), _LONGEST_GUESS_S)
            queue.awaits_ends = all(b["code"] in ("budget", "tokens") for b in blockers)
            known_s = max(blocker.get("wait_us", 0) for blocker in blockers) / 1e6
            wait_s = queue.pause_s if queue.awaits_ends or not known_s else known_s
            queue.due_at = time.monotonic() + min(wait_s, _LONGEST_PAUSE_S)

    @property
    def due_at(self) -> float:
        return min([queue.due_at for queue in self._queues.values()], default=math.inf)

    @property
    def any_awaits_ends(self) -> bool:
        return any(queue.awaits_ends for queue in self._queues.values())

    def awaits_ends(self, call: PaidCall) -> bool:
        queue = self._queues.get(queue_of(call))
        return bool(queue and queue.awaits_ends)

    def next_to_ask(self, now: float, most: int, *, after_ends: bool) -> list[PaidCall]:
        due: list[PaidCall] = []
        early: list[PaidCall] = []
        for queue in self._queues.values():
            if queue.due_at <= now:
                due += islice(queue.calls, 1 if queue.pause_s else most)
            elif after_ends and queue.awaits_ends:
                early.append(queue.calls[0])
        return (early[: most // 4] + due)[:most]


def queue_of(call: PaidCall) -> object:
    return call.payer, call.model
