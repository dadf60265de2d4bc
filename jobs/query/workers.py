"""The workers, as they describe themselves."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from lowtide.admission.reasons import Reason
from lowtide.store import Store, keys


@dataclass(frozen=True)
class WorkerInfo:
    name: str
    host: str
    slots: int
    busy: int
    providers: list[str] | None  # None: all
    unable: dict[str, str]  # providers, and handlers by `handler_key`, that it cannot run, and why
    is_draining: bool
    host_fault: str | None = None  # why it starts no jobs, or fewer than it has slots for

    @classmethod
    def from_reply(cls, found: Mapping[str, Any]) -> "WorkerInfo":
        return cls(
            name=found["name"],
            host=found["host"],
            slots=found["slots"],
            busy=found["busy"],
            providers=list(found["providers"]) if "providers" in found else None,
            unable=dict(found["unable"]),
            is_draining=found["is_draining"],
            host_fault=found.get("host_fault"),
        )

    def is_assigned(self, provider: str) -> bool:
        return not self.is_draining and (self.providers is None or provider in self.providers)

    def lack(self, provider: str, handler: str | None = None) -> str | None:
        return self.unable.get(provider) or self.unable.get(handler_key(provider, handler or ""))

    def serves(self, provider: str, handler: str | None = None) -> bool:
        return self.is_assigned(provider) and not self.lack(provider, handler)


def handler_key(provider: str, handler: str) -> str:
    """Names one handler's jobs among what a worker cannot run. See waiting/fitness.lua."""
    return f"{provider}:{handler}"


def explain_no_worker(
    workers: Iterable[WorkerInfo], provider: str, handler: str | None = None
) -> Reason | None:
    assigned = [worker for worker in workers if worker.is_assigned(provider)]
    if any(worker.serves(provider, handler) and not worker.host_fault for worker in assigned):
        return None
    for worker in assigned:
        if worker.host_fault:
            detail = f"on {worker.host}, {worker.host_fault}"
            return Reason("host", detail, scope=f"provider:{provider}")
    detail = f"no worker serves provider {provider}"
    if serving := [worker for worker in assigned if worker.serves(provider)]:
        assigned, detail = serving, f"no worker can run handler {handler}"
    if assigned:
        detail += f"; on {assigned[0].host}, {assigned[0].lack(provider, handler)}"
    return Reason(
        "no_worker", detail, fix=f"lowtide worker {provider}", scope=f"provider:{provider}"
    )


def explain_unserved_handlers(workers: Sequence[WorkerInfo], provider: str) -> list[Reason]:
    """For a provider that is served, a reason for each of its handlers that nobody can run."""
    prefix = handler_key(provider, "")
    keys = {
        key for w in workers if w.serves(provider) for key in w.unable if key.startswith(prefix)
    }
    found = (explain_no_worker(workers, provider, key.removeprefix(prefix)) for key in sorted(keys))
    return [reason for reason in found if reason]


def are_slots_taken(
    workers: Iterable[WorkerInfo], provider: str, handler: str | None = None
) -> bool:
    serving = [worker for worker in workers if worker.serves(provider, handler)]
    return bool(serving) and all(worker.busy >= worker.slots for worker in serving)


def has_threads(store: Store, worker: str) -> bool:
    """Whether it runs functions with `--isolation thread`."""
    with store.errors():
        found = cast(bytes | None, store.redis.hget(keys.WORKERS, worker))
    return bool(found and json.loads(found).get("has_threads"))
