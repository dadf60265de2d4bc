"""Making sure that no worker or dispatcher is alive."""

import json
from collections.abc import Callable
from contextlib import suppress

from lowtide.base.errors import LowtideError
from lowtide.base.units import to_ms
from lowtide.migrate.fenced import FencedStore
from lowtide.store import keys

# A dispatcher has no record of its own, but like a worker it sweeps at least twice a second.
_UNSWEPT_MS = 3000
_LOOK_EVERY_S = 0.25


def signs_of_life(store: FencedStore) -> dict[str, int]:
    """Whoever may be alive, with the time until which that counts."""
    until_ms = {}
    for name, stored in store.fields(keys.WORKERS):
        with suppress(ValueError, LookupError, TypeError):
            until_ms[f"worker {name}"] = int(json.loads(stored)["until_ms"])
    with suppress(ValueError):
        until_ms["a dispatcher or worker"] = int(store.text(keys.SWEEP, "pulse_ms")) + _UNSWEPT_MS
    now_ms = to_ms(store.now())
    return {who: at_ms for who, at_ms in until_ms.items() if at_ms > now_ms}


def await_quiet(store: FencedStore, sleep: Callable[[float], None]) -> None:
    """One that has just ended still counts as alive, so this waits to see whether it goes on."""
    first = signs = signs_of_life(store)
    while signs:
        if any(at_ms != first.get(who) for who, at_ms in signs.items()):
            raise LowtideError(
                f"The fleet is at work ({', '.join(list(signs)[:3])}), so nothing was migrated. "
                "Stop every worker and dispatcher, then run `lowtide migrate` again."
            )
        sleep(_LOOK_EVERY_S)
        signs = signs_of_life(store)
