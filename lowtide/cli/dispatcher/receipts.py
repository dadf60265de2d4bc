"""`lowtide receipts`: what is undelivered, and whether the destinations work."""

import typer

from lowtide.base.errors import UsageError
from lowtide.base.units import format_duration
from lowtide.cli.context import AsJson, connect
from lowtide.cli.output import complain, print_json, render, say, table
from lowtide.dispatcher.health import read_health
from lowtide.dispatcher.receipts.delivery import DeliveryError, forget_destination
from lowtide.dispatcher.receipts.notify import NotifyDestination, notify_destinations
from lowtide.dispatcher.receipts.webhook import Endpoint
from lowtide.host.settings import load_settings
from lowtide.service.views import plain

receipts = typer.Typer()


@receipts.callback(invoke_without_command=True)
def overview(context: typer.Context, as_json: AsJson = False) -> None:
    """Show undelivered receipts by destination, and test the notifications."""
    if context.invoked_subcommand:
        return
    destinations = read_health(connect()).channels
    if as_json:
        print_json(plain(destinations))
    elif not destinations:
        say("No dispatcher has served a destination yet.")
    else:
        rows = [
            (d.name, d.undelivered, format_duration(d.oldest_age) if d.oldest_age else "", d.error)
            for d in destinations
        ]
        render(table(["destination", "undelivered", "oldest", "last error"], rows))


@receipts.command()
def test() -> None:
    """Send a test message to each notification URL and webhook."""
    settings = load_settings().dispatcher.receipts
    destinations: list[NotifyDestination | Endpoint] = [*notify_destinations(settings)]
    destinations += map(Endpoint, settings.webhook)
    if not destinations:
        raise UsageError('There is nobody to notify. Set notify = ["URL"] under [receipts].')
    failed = False
    for destination in destinations:
        try:
            destination.send_test()
            say(f"{destination.name}: sent")
        except DeliveryError as error:
            complain(f"{destination.name}: {error}")
            failed = True
    raise typer.Exit(1 if failed else 0)


@receipts.command()
def forget(channel: str) -> None:
    """Drop a destination that is no longer in the settings, with its undelivered receipts."""
    forget_destination(connect(), channel)
    say(f"Destination {channel!r} is forgotten.")
