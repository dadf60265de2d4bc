"""Asking Redis for work."""

import secrets
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from lowtide.base.text import digest
from lowtide.jobs.policy.fleet import FleetPolicy, parse_document
from lowtide.jobs.query.records import Fields, money
from lowtide.jobs.running.claim import Claim, ClaimedJob
from lowtide.store import Call, Script

TOO_LATE = "its worker could not launch it within a second of asking, and gave it back"

_CLAIM = Script("jobs/claim")
# Redis serves nobody else during a script.
_MOST_A_CLAIM = 16
# A job's log goes on through its attempts, and starts afresh when it has grown this long.
_LONGEST_LOG_BYTES = 2 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class Answer:
    claims: list[Claim]
    wait_s: float | None  # until asking again may give more; None if only a wake-up can change that
    problem: str | None  # with the policy
    is_covered: bool = False  # another worker will ask after `wait_s`


class Claimer:
    """Numbers its requests, so that asking again after a lost reply returns the same claims."""

    def __init__(self, worker: str, *, fallback: FleetPolicy | None = None, host: str = "") -> None:
        """With a `fallback`, the worker goes on under it while there is no policy."""
        self._worker, self._host = worker, host
        self._fallback = fallback
        # From the time, so that a worker that comes back under the same name counts on.
        self._number = time.time_ns() // 1_000_000
        self._prefix = secrets.token_hex(4)
        self._revision: str | None = None
        self._first_asked_at: float | None = None
        self._asked_at = 0.0
        self.policy = fallback or FleetPolicy()

    @property
    def is_unanswered(self) -> bool:
        return self._first_asked_at is not None

    def call(
        self, slots: int, providers: Sequence[str] | None = None, skip: Collection[str] = ()
    ) -> Call:
        self._asked_at = time.monotonic()
        self._first_asked_at = self._first_asked_at or self._asked_at
        return _CLAIM, {
            "worker": self._worker,
            "host": self._host,
            "number": self._number,
            "execution": f"{self._prefix}{self._number:x}",
            "slots": min(slots, _MOST_A_CLAIM),
            "revision": self._revision,
            "providers": providers,
            "skip": dict.fromkeys(skip, True),
            "kind": _kind(tuple(providers or ()), tuple(skip), self._fallback is not None),
            "in_order": providers is not None,  # among stock jobs, as RQ orders its queues
            "fail_open": self._fallback is not None,
        }

    def read(self, reply: Any) -> Answer:
        answer, *payloads = reply if isinstance(reply, list) else [reply]
        is_repeat = answer.get("is_repeat")
        asked_at = (is_repeat and self._first_asked_at) or self._asked_at
        self._number, self._first_asked_at = self._number + 1, None

        if "revision" in answer:
            if not (policy := parse_document(answer.get("document"))):
                return Answer([], None, "unreadable")
            self.policy, self._revision = policy, answer["revision"]
            return Answer([], 0, None)

        claims = [
            _to_claim(found, data, self.policy, asked_at)
            for found, data in zip(answer["claims"], payloads, strict=True)
        ]
        if is_repeat or len(claims) == _MOST_A_CLAIM:
            return Answer(claims, 0, None)
        wait_s = answer["wait_us"] / 1e6 if "wait_us" in answer else None
        return Answer(claims, wait_s, answer.get("problem"), "is_covered" in answer)


@lru_cache(maxsize=16)
def _kind(providers: tuple[str, ...], skip: tuple[str, ...], fails_open: bool) -> str:
    """Is the same for workers that can run the same jobs."""
    return digest(sorted(providers), sorted(skip), fails_open)


def _to_claim(found: Fields, data: Any, policy: FleetPolicy, asked_at: float) -> Claim:
    fields = found["job"]
    claim = Claim(found["execution"], ClaimedJob(fields), data, policy, asked_at)
    claim.is_poll = fields.get("state") == "tracking"
    claim.has_tenant_budget = "has_tenant_budget" in found
    claim.waited_s, claim.by_in_ms = found.get("waited_s"), found.get("by_in_ms")
    if (log_size := found.get("log_size", 0)) < _LONGEST_LOG_BYTES:
        claim.log_offset = log_size
    if "allowance" in found:
        claim.allowance = money(found, "allowance")
        kind, _, name = found.get("cap", "").partition(":")
        if kind == "batch":
            claim.cap = f"the budget of batch {name}"
    return claim
