"""What operators can do with the destinations of receipts."""

from collections.abc import Iterator
from typing import NamedTuple

from lowtide.base.errors import UsageError
from lowtide.dispatcher.health import DestinationHealth, read_health
from lowtide.dispatcher.receipts.delivery import DeliveryError, forget_destination
from lowtide.dispatcher.receipts.notify import NotifyDestination, notify_destinations
from lowtide.dispatcher.receipts.webhook import Endpoint
from lowtide.host.settings import Settings
from lowtide.service import Service


class Receipts:
    def __init__(self, service: Service) -> None:
        service.caller.must_be_operator()
        self._store = service.store

    def destinations(self) -> list[DestinationHealth]:
        return read_health(self._store).channels

    def forget(self, destination: str) -> None:
        forget_destination(self._store, destination)


class Tested(NamedTuple):
    destination: str
    error: str | None


def send_tests(settings: Settings) -> Iterator[Tested]:
    """Send a message to each notification URL and webhook in turn. It needs no Redis."""
    given = settings.dispatcher.receipts
    destinations: list[NotifyDestination | Endpoint] = [*notify_destinations(given)]
    destinations += map(Endpoint, given.webhook)
    if not destinations:
        raise UsageError('There is nobody to notify. Set notify = ["URL"] under [receipts].')
    for destination in destinations:
        try:
            destination.send_test()
        except DeliveryError as error:
            yield Tested(destination.name, str(error))
        else:
            yield Tested(destination.name, None)
