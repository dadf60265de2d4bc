"""Paid calls that belong to no job."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from lowtide.base.errors import did_you_mean
from lowtide.base.names import DEFAULT, check_name
from lowtide.jobs.in_job.permit import PermitRequest, Wanted
from lowtide.jobs.meter.admitter import Admitter
from lowtide.jobs.meter.call import Payer
from lowtide.jobs.meter.permit_call import PermitCall
from lowtide.service.caller import Caller, Forbidden


@dataclass(frozen=True)
class Calls:
    admitter: Admitter
    _caller: Caller

    def permits(
        self, provider: str, account: str | None, tenant: str | None, *, allow_peak: bool
    ) -> Callable[[Wanted], PermitRequest]:
        """A function that asks for one permit, to be charged to that account and tenant."""
        self._caller.must_be_operator()
        payer = Payer(
            check_name(provider, "provider"),
            check_name(account or DEFAULT, "account"),
            check_name(tenant or DEFAULT, "tenant"),
            allow_peak,
        )
        return partial(PermitCall, self.admitter, payer)

    def payer_at_meter(self, provider: str) -> Payer:
        """Even an operator's token must list the provider, since this spends its key."""
        caller = self._caller
        if provider not in caller.providers:
            hint = did_you_mean(provider, caller.providers)
            raise Forbidden(f"This token's `providers` do not list {provider!r:.80}. {hint}")
        return Payer(provider, tenant=caller.tenant or DEFAULT, allow_peak=caller.allow_peak)
