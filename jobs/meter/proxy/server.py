"""Serves the proxy to a worker's own jobs, on loopback."""

import socket
from collections.abc import Mapping

from lowtide.base.errors import LowtideError
from lowtide.base.serving import Serving
from lowtide.jobs.meter.admitter import Admitter
from lowtide.jobs.meter.bill import Bill
from lowtide.jobs.meter.proxy.app import Proxy
from lowtide.jobs.meter.relay import Sender


class ProxyServer(Serving):
    def __init__(self, admitter: Admitter, bills: Mapping[str, Bill]) -> None:
        self._bills = bills
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        proxy = Proxy(admitter, self._identify)
        super().__init__(proxy, listener, proxy.close)

    def _identify(self, tokens: list[str], provider: str) -> Sender:
        for bill in filter(None, map(self._bills.get, tokens)):
            if bill.payer.provider == provider and bill.api:
                return Sender(bill.payer, bill)
        raise LowtideError(
            "This key belongs to no running job of that provider. A job uses the key and the "
            "address that its environment gives it."
        )
