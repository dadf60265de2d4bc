"""Every operation, once, on behalf of a caller. The doors only parse, call these, and present."""

from collections.abc import Callable
from datetime import tzinfo
from functools import cached_property
from typing import TYPE_CHECKING

from lowtide.jobs.policy.applied import read_applied
from lowtide.service.caller import Caller
from lowtide.service.shared import Shared
from lowtide.store import Store

if TYPE_CHECKING:
    from lowtide.jobs.policy.fleet import FleetPolicy
    from lowtide.service.batches import Batches
    from lowtide.service.calls import Calls
    from lowtide.service.changes import Changes
    from lowtide.service.fleet import Fleet
    from lowtide.service.jobs import Jobs
    from lowtide.service.review import Review
    from lowtide.service.spend import Spend
    from lowtide.service.tenants import Tenants


class Service:
    """`local_policy` is this host's file, or what loads it. It fills in what is not applied yet.

    Without a caller, it acts for this host's user, who can reach Redis and so may do everything.
    Each part is loaded on first use, so that no command waits for another's libraries.
    """

    def __init__(
        self,
        store: Store,
        local_policy: "FleetPolicy | Callable[[], FleetPolicy]",
        caller: Caller | None = None,
        shared: Shared | None = None,
    ) -> None:
        self.store = store
        self.caller = caller or Caller()
        self.shared = shared or Shared(store, local_policy)

    @cached_property
    def jobs(self) -> "Jobs":
        from lowtide.service.jobs import Jobs

        return Jobs(self.store, self.caller, self.shared)

    @cached_property
    def batches(self) -> "Batches":
        from lowtide.service.batches import Batches

        return Batches(self.store, self.caller, self.shared)

    @cached_property
    def changes(self) -> "Changes":
        from lowtide.service.changes import Changes

        return Changes(self.store, self.caller)

    @cached_property
    def review(self) -> "Review":
        from lowtide.service.review import Review

        return Review(self.store, self.caller)

    @cached_property
    def fleet(self) -> "Fleet":
        from lowtide.service.fleet import Fleet

        return Fleet(self.store, self.caller, self.shared)

    @cached_property
    def spend(self) -> "Spend":
        from lowtide.service.spend import Spend

        return Spend(self.store, self.caller, self.shared)

    @cached_property
    def tenants(self) -> "Tenants":
        from lowtide.service.tenants import Tenants

        return Tenants(self.store, self.caller)

    @cached_property
    def calls(self) -> "Calls":
        from lowtide.service.calls import Calls

        return Calls(self.shared.admitter, self.caller)

    def zone(self) -> tzinfo:
        """That of the applied policy, which this host's file may lack or have otherwise."""
        return (read_applied(self.store).policy or self.shared.local_policy).zone

    def acting_for(self, caller: Caller) -> "Service":
        return Service(self.store, self.shared.local_policy, caller, self.shared)
