"""What all the callers in one process share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from lowtide.store import Store

if TYPE_CHECKING:
    from lowtide.jobs.meter.admitter import Admitter
    from lowtide.jobs.policy.fleet import FleetPolicy
    from lowtide.jobs.submit.enqueue import Enqueuer


@dataclass(frozen=True)
class Shared:
    """Each is loaded and made on first use, since a command that only reads needs none."""

    _store: Store
    _policy: "FleetPolicy | Callable[[], FleetPolicy]"

    @cached_property
    def local_policy(self) -> "FleetPolicy":
        return self._policy() if callable(self._policy) else self._policy

    @cached_property
    def enqueuer(self) -> "Enqueuer":
        from lowtide.jobs.submit.enqueue import Enqueuer

        return Enqueuer(self._store, self.local_policy)

    @cached_property
    def admitter(self) -> "Admitter":
        from lowtide.jobs.meter.admitter import Admitter

        return Admitter(self._store)
