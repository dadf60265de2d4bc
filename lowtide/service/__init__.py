"""Every operation, once, on behalf of a caller. The doors only parse, call these, and present."""

from datetime import tzinfo

from lowtide.jobs.meter.admitter import Admitter
from lowtide.jobs.policy.fleet import FleetPolicy, read_applied
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.service.batches import Batches
from lowtide.service.caller import Caller
from lowtide.service.calls import Calls
from lowtide.service.changes import Changes
from lowtide.service.fleet import Fleet
from lowtide.service.jobs import Jobs
from lowtide.service.spend import Spend
from lowtide.service.tenants import Tenants
from lowtide.store import Store


class Service:
    """`local_policy` is this host's file, which fills in what is not applied yet.

    Without a caller, it acts for this host's user, who can reach Redis and so may do everything.
    """

    def __init__(
        self,
        store: Store,
        local_policy: FleetPolicy,
        caller: Caller | None = None,
        enqueuer: Enqueuer | None = None,
        admitter: Admitter | None = None,
    ) -> None:
        self.store = store
        self.caller = caller or Caller()
        self._local_policy = local_policy
        self._enqueuer = enqueuer or Enqueuer(store, local_policy)
        self.jobs = Jobs(store, self.caller, self._enqueuer)
        self.batches = Batches(store, self.caller, self._enqueuer)
        self.changes = Changes(store, self.caller)
        self.review = self.jobs.review
        self.fleet = Fleet(store, self.caller, local_policy)
        self.spend = Spend(store, self.caller, local_policy)
        self.tenants = Tenants(store, self.caller)
        self.calls = Calls(admitter or Admitter(store), self.caller)

    def zone(self) -> tzinfo:
        """That of the applied policy, which this host's file may lack or have otherwise."""
        return (read_applied(self.store).policy or self._local_policy).zone

    def acting_for(self, caller: Caller) -> "Service":
        return Service(self.store, self._local_policy, caller, self._enqueuer, self.calls.admitter)
