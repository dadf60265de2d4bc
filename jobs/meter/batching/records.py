"""What Redis keeps of a provider batch, for the worker that has taken it."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from lowtide.base.errors import LowtideError
from lowtide.jobs.meter.call import CallEnd
from lowtide.jobs.meter.script_load import (
    MOST_BYTES,
    MOST_CALLS,
    MOST_READ,
    first_load,
    size_of_end,
)
from lowtide.store import Script, Store, present

_FOR_BATCH = Script("jobs/for_provider_batch")

# What a call that comes back unanswered means for its job: nothing, a growing wait before its next
# provider batch, or none any more.
Miss = Literal["blameless", "counted", "final"]


class TakenOver(LowtideError):
    """Its lease ran out, and another worker has it."""


class End(CallEnd, total=False):
    outcome: str  # for its job, as joining.Answer reads it
    miss: Miss
    is_lost: bool  # nobody knows whether it was billed


@dataclass
class Progress:
    """It is a stored format."""

    uploads: int = 0  # that were begun
    file_id: str | None = None
    size: int = 0  # the calls that were sent
    intent_ms: int | None = None  # from then on its create may have arrived
    doubt_ms: int | None = None  # since when its create has been looked for
    remote_id: str | None = None
    answered: int = 0
    at_work_ms: int = 0  # when a poll last found that it had not ended
    is_late: bool = False  # it is canceled for the sake of its deadline
    leftovers: list[str] = field(default_factory=list)
    polls: int = 0  # since anything last changed
    trouble_ms: int | None = None  # since when every step has failed


class Other(NamedTuple):
    """A provider batch of the same provider, perhaps this one."""

    name: str
    model: str
    by_ms: int
    opened_us: int
    size: int
    tokens: int
    progress: Progress


class Admitted(NamedTuple):
    """What charging a call needs of its admission."""

    bound: int
    ratio: float
    in_peak: bool
    limit: int | None
    guess: float
    tokens: int
    entry: str  # in its job's journal
    is_whole_job: bool | None  # so its job's poll reads the answer, and does not run again for it


class ProviderBatch:
    """Each method raises TakenOver, or another LowtideError if Redis fails."""

    def __init__(self, store: Store, worker: str, taken: dict[str, Any]) -> None:
        self._store, self._taken_at = store, time.monotonic()
        self._holder = {"name": taken["name"], "fence": taken["fence"], "worker": worker}
        self._taken_ms: int = taken["now_ms"]
        self.name: str = taken["name"]
        self.provider: str = taken["provider"]
        self.model: str = taken["model"]
        self.route: dict[str, Any] = json.loads(taken["route"])
        self.limits: str | None = taken.get("limits")  # its provider's settings, once it is sent
        self.by_ms, self.opened_us = int(taken["by_ms"]), int(taken["opened_us"])
        self.size, self.tokens = int(taken["size"]), int(taken["tokens"])
        self._bytes = int(taken["bytes"])
        self.open: int = taken["open"]  # the calls that have not ended
        self.is_wanted = int(taken.get("wanted", 0)) > 0  # by any job
        self.predates_setback: bool = taken["predates_setback"]
        self._setback_ms: int = taken["setback_ms"]
        self.quota: int | None = taken.get("quota")  # the tokens that its model may have queued
        self.progress = _to_progress(taken.get("progress"))

    @property
    def now_ms(self) -> int:
        return self._taken_ms + round((time.monotonic() - self._taken_at) * 1000)

    @property
    def may_have_ended_unseen(self) -> bool:
        """In the time that Redis has lost. Its unanswered calls may then have been made anew."""
        return self.predates_setback and self.progress.at_work_ms < self._setback_ms

    def save(self, **more: Any) -> bool:
        """Returns whether its provider is paused. Its script says what else it takes."""
        progress = json.dumps(asdict(self.progress))
        return bool(self._run("save", progress=progress, limits=self.limits, **more)["is_paused"])

    def close(self) -> None:
        self._run("close")

    def others(self) -> list[Other]:
        found = self._run("survey")["found"]
        return [
            Other(name, model, int(by), int(opened), int(size), int(tokens), _to_progress(progress))
            for name, model, by, opened, size, tokens, progress in found
        ]

    def unsent(self) -> Iterator[tuple[str, str | None, int | None]]:
        """Each open call's id, body and lowered limit. One that may not be sent has no body."""
        most = max(1, min(MOST_READ, MOST_BYTES * self.size // self._bytes))
        for start in range(0, self.size, most):
            for call in self._run("read_unsent", start=start, most=most)["found"]:
                yield call["id"], call.get("body"), call.get("limit")

    def admitted(self, ids: Sequence[str]) -> dict[str, Admitted]:
        """Those of these calls that are its own, and open."""
        found = self._run("read_admitted", ids=ids)["found"]
        return {it["id"]: Admitted(*map(it.get, Admitted._fields)) for it in found}

    def end(self, ends: Sequence[End]) -> None:
        start = 0
        while some := first_load(ends[start : start + MOST_CALLS], _size_of):
            self.open = self._run("finish", ends=some)["open"]
            start += len(some)

    def end_the_rest(self, like: End) -> None:
        while self.open:
            self.open = self._run("finish", like=like, most=MOST_CALLS)["open"]

    def _run(self, action: str, **more: Any) -> Any:
        if not (
            reply := self._store.run(_FOR_BATCH, self._holder | present(more) | {"action": action})
        ):
            raise TakenOver(f"Provider batch {self.name} is no longer this worker's.")
        return reply


def _size_of(end: End) -> int:
    return len(end["outcome"]) + size_of_end(end)


def _to_progress(stored: str | None) -> Progress:
    return Progress(**json.loads(stored or "{}"))
