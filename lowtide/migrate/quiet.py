"""Making sure that no worker or dispatcher is alive."""

import json
from collections.abc import Callable
from contextlib import suppress

from lowtide.base.errors import LowtideError
from lowtide.base.text import first_few
from lowtide.base.units import to_ms
from lowtide.dispatcher.keys import source_keys
from lowtide.migrate.fenced import FencedStore
from lowtide.store import keys

# A dispatcher has no record of its own, but like a worker it sweeps at least twice a second.
_UNSWEPT_MS = 3000
_LOOK_EVERY_S = 0.25
_SWEEPER = "a dispatcher or worker"


def signs_of_life(store: FencedStore) -> dict[str, int]:
    """Whoever may be alive, with the time until which that counts."""
    until_ms = {}
    for name, stored in store.fields(keys.WORKERS):
        with suppress(ValueError, LookupError, TypeError):
            worker = json.loads(stored)
            where = f" on {worker['host']}" if "host" in worker else ""
            until_ms[f"worker {name}{where}"] = int(worker["until_ms"])
    with suppress(ValueError):
        until_ms[_SWEEPER] = int(store.text(keys.SWEEP, "pulse_ms")) + _UNSWEPT_MS
    now_ms = to_ms(store.now())
    return {who: at_ms for who, at_ms in until_ms.items() if at_ms > now_ms}


def name_the_living(store: FencedStore) -> str:
    """Redis knows a dispatcher only by the lists that it reads. A file's place names its host."""
    now_ms, names = to_ms(store.now()), []
    for source, place in store.fields(keys.SOURCES):
        health = source_keys(source)["health"]
        with suppress(ValueError):
            polled_ms, every_ms = (int(store.text(health, f)) for f in ("poll_ms", "interval_ms"))
            if now_ms < polled_ms + every_ms + _UNSWEPT_MS:
                names.append(f"the dispatcher that reads {place}")
    workers = [who for who in signs_of_life(store) if who != _SWEEPER]
    return first_few(workers + names or ["a dispatcher or worker that left no name"], 10)


def count_abandoned(store: FencedStore) -> int:
    """With no worker alive: the jobs that were running, and that may not simply run again."""
    count = 0
    for job_id, _ in store.redis.zscan_iter(keys.LEASES):
        with suppress(ValueError):
            held = json.loads(store.text(keys.RESERVATIONS, job_id.decode()))
            count += not (held.get("idempotent") or held.get("is_tracked"))
    return count


def await_quiet(store: FencedStore, sleep: Callable[[float], None]) -> None:
    """One that has just ended still counts as alive, so this waits to see whether it goes on."""
    first = signs = signs_of_life(store)
    while signs:
        if any(at_ms != first.get(who) for who, at_ms in signs.items()):
            raise LowtideError(
                f"The fleet is at work ({name_the_living(store)}), so nothing was changed. "
                "Stop every worker and dispatcher, then run this again."
            )
        sleep(_LOOK_EVERY_S)
        signs = signs_of_life(store)
