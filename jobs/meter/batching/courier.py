"""A worker's part in the fleet's provider batches. It takes no slot."""

import logging
import math
import secrets
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from lowtide.base.errors import LowtideError
from lowtide.jobs.meter.batching.records import ProviderBatch
from lowtide.jobs.policy.applied import read_applied
from lowtide.store import Call, Script, Store

_TAKE = Script("jobs/take_provider_batches")
_MOST_AT_ONCE = 4

logger = logging.getLogger(__name__)


class Courier:
    """Takes those that are due, and gives each an errand in a thread.

    Its worker must send its `call` more often than a lease, which that renews.
    """

    def __init__(self, store: Store, worker: str) -> None:
        self._store, self._worker = store, worker
        self._errands: dict[str, tuple[str, threading.Thread]] = {}  # by name, with its fence
        self._due_at = 0.0

    @property
    def is_busy(self) -> bool:
        return any(thread.is_alive() for _, thread in self._errands.values())

    def has_work_within(self, seconds: float) -> bool:
        return self.is_busy or self._due_at < time.monotonic() + seconds

    def call(
        self,
        providers: Sequence[str] | None = None,
        unable: Collection[str] = (),
        *,
        may_take: bool = True,
    ) -> Call:
        self._errands = {name: it for name, it in self._errands.items() if it[1].is_alive()}
        return _TAKE, {
            "worker": self._worker,
            "fence": secrets.token_hex(8),
            "held": {name: fence for name, (fence, _) in self._errands.items()},
            "room": _MOST_AT_ONCE - len(self._errands) if may_take else 0,
            "providers": providers and dict.fromkeys(providers, True),
            "skip": dict.fromkeys(unable, True),
        }

    def read(self, reply: Any) -> None:
        wait_ms = 0 if reply["taken"] or self._errands else reply.get("wait_ms", math.inf)
        self._due_at = time.monotonic() + wait_ms / 1000
        for taken in reply["taken"]:
            thread = threading.Thread(
                target=self._serve, args=[taken], name="lowtide-courier", daemon=True
            )
            with suppress(RuntimeError):  # With no room for a thread, its lease runs out.
                thread.start()
                self._errands[taken["name"]] = (taken["fence"], thread)

    def wait(self) -> None:
        for _, thread in self._errands.values():
            thread.join()

    def _serve(self, taken: dict[str, Any]) -> None:
        """After any failure its lease runs out, and the next errand goes on from what is saved."""
        try:
            batch = ProviderBatch(self._store, self._worker, taken)
            from lowtide.jobs.meter.batching.steps import run_errand  # It is slow to import.

            if policy := read_applied(self._store).policy:
                run_errand(batch, policy)
        except LowtideError as error:
            logger.warning("Left provider batch %s for later: %s", taken["name"], error)
        except Exception:
            logger.exception("Could not serve provider batch %s", taken["name"])
