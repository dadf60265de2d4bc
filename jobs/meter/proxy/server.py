"""Serves the proxy to a worker's own jobs, on loopback."""

import socket
from collections.abc import Mapping

from lowtide.base.errors import LowtideError
from lowtide.base.serving import Serving
from lowtide.jobs.meter.admitter import Admitter
from lowtide.jobs.meter.job_meter import JobMeter
from lowtide.jobs.meter.proxy.app import Proxy
from lowtide.jobs.meter.sender import Sender


class ProxyServer(Serving):
    def __init__(self, admitter: Admitter, tokens: Mapping[str, JobMeter]) -> None:
        self._tokens = tokens
        listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        proxy = Proxy(admitter, self._identify)
        self.relay = proxy.relay
        super().__init__(proxy, listener, proxy.close)

    async def _identify(self, tokens: list[str], provider: str) -> Sender:
        for meter in filter(None, map(self._tokens.get, tokens)):
            if provider in meter.apis:
                return Sender(meter.bill.payer_at(provider), meter)
        raise LowtideError(
            "This key belongs to no running job of that provider. A job uses the key and the "
            "address that its environment gives it."
        )
