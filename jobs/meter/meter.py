"""What a worker keeps for its jobs' calls: their bills, the link, and the proxy."""

import os
import threading
from collections.abc import Callable
from decimal import Decimal
from typing import TYPE_CHECKING

from lowtide.admission import published
from lowtide.admission.policy import Provider
from lowtide.base.errors import missing_extra
from lowtide.jobs.meter.admitter import Admitter
from lowtide.jobs.meter.bill import Bill
from lowtide.jobs.meter.call import Payer
from lowtide.jobs.meter.link_server import LinkServer
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.log import Log
from lowtide.store import Store

if TYPE_CHECKING:
    from lowtide.jobs.meter.proxy.server import ProxyServer


class Meter:
    def __init__(self, store: Store, fallback: FleetPolicy | None = None) -> None:
        self._admitter = Admitter(store, fallback)
        self._bills: dict[str, Bill] = {}
        self._starting = threading.Lock()
        self._link: LinkServer | None = None
        self._proxy: ProxyServer | None = None

    def listen(self, limits: Provider) -> int:
        """Start what that provider's jobs need, and return the port of the link.

        Raises OSError if this host has no loopback port to spare.
        """
        with self._starting:
            self._link = self._link or LinkServer(self._bills)
            if limits.api and not self._proxy:
                from lowtide.jobs.meter.proxy.server import ProxyServer  # It is slow to import.

                self._proxy = ProxyServer(self._admitter, self._bills)
            return self._link.port

    def open_bill(
        self,
        payer: Payer,
        limits: Provider,
        *,
        attempt: int,
        in_peak: bool,
        allowance: Decimal | None,
        cap: str = "its max_cost",
        log: Log,
        stop: Callable[[], None],
    ) -> Bill:
        link_port = self.listen(limits)
        return Bill(
            self._admitter,
            self._bills,
            payer,
            limits,
            attempt=attempt,
            in_peak=in_peak,
            allowance=allowance,
            cap=cap,
            log=log,
            stop=stop,
            link_port=link_port,
            meter_url=self._proxy.url if limits.api and self._proxy else None,
        )

    def close(self) -> None:
        if self._link:
            self._link.close()
        if self._proxy:
            self._proxy.close()


def lacks(limits: Provider) -> str | None:
    """Why this host could not meter or price the provider's jobs."""
    if (name := limits.api and limits.api.key_env) and not os.environ.get(name, "").strip():
        return f"the environment lacks {name}, the key of the provider's `api`"
    prices = [limits.price, *(model.price for model in limits.models.values())]
    if any(price and price.published for price in prices) and not published.is_installed():
        return str(missing_extra('price = "published"', "prices"))
    return None
