"""What a worker keeps for its jobs' calls: their tokens, the link, and the proxy."""

import threading
from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING

from lowtide.admission.policy import Provider
from lowtide.jobs.meter import real_keys
from lowtide.jobs.meter.admitter import Admitter
from lowtide.jobs.meter.bill import Bill
from lowtide.jobs.meter.call import Payer
from lowtide.jobs.meter.job_meter import Entrance, Job, JobMeter
from lowtide.jobs.meter.link_server import LinkServer
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.store import Store

if TYPE_CHECKING:
    from lowtide.jobs.meter.proxy.server import ProxyServer


class Meter:
    def __init__(self, store: Store, fallback: FleetPolicy | None = None) -> None:
        self._admitter = Admitter(store, fallback)
        self._tokens: dict[str, JobMeter] = {}
        self._starting = threading.Lock()
        self._link: LinkServer | None = None
        self.proxy: ProxyServer | None = None

    def listen(self, *, with_proxy: bool) -> LinkServer:
        """Raises OSError if this host has no port to spare."""
        if self._link and (self.proxy or not with_proxy):
            return self._link
        with self._starting:
            self._link = self._link or LinkServer()
            if with_proxy and not self.proxy:
                from lowtide.jobs.meter.proxy.server import ProxyServer  # It is slow to import.

                self.proxy = ProxyServer(self._admitter, self._tokens)
            return self._link

    def open(
        self,
        job: Job,
        payers: Sequence[Payer],
        policy: FleetPolicy,
        *,
        in_peak: bool,
        allowance: Decimal | None,
        cap: str,
    ) -> JobMeter:
        """There is a payer for each provider that the job may call, and its own comes first."""
        apis = {p.provider: api for p in payers if (api := policy.provider(p.provider).api)}
        own = policy.provider(payers[0].provider)
        bill = Bill(self._admitter, payers, own, in_peak=in_peak, allowance=allowance)
        self.listen(with_proxy=bool(apis))
        entrance = Entrance(self._tokens, self.proxy.url if self.proxy else None)
        return JobMeter(job, bill, apis, entrance, cap=cap)

    def close(self) -> None:
        if self._link:
            self._link.close()
        if self.proxy:
            self.proxy.close()


def lacks(limits: Provider) -> str | None:
    """Why this host could not meter the provider's jobs."""
    if (name := limits.api and limits.api.key_env) and not (real_keys.read(name) or "").strip():
        return f"the environment lacks {name}, the key of the provider's `api`"
    return None
