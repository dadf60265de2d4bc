"""`lowtide receipts`: what is undelivered, and whether the destinations work."""

import typer

from lowtide.base.units import format_duration
from lowtide.cli.context import AsJson, open_service
from lowtide.cli.output import complain, print_json, render, say, table
from lowtide.host.settings import load_settings
from lowtide.service.receipts import Receipts, send_tests
from lowtide.service.views import plain

receipts = typer.Typer()


@receipts.callback(invoke_without_command=True)
def overview(context: typer.Context, as_json: AsJson = False) -> None:
    """Show undelivered receipts by destination, and test the notifications."""
    if context.invoked_subcommand:
        return
    destinations = Receipts(open_service()).destinations()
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
    failed = False
    for destination, error in send_tests(load_settings()):
        if error is None:
            say(f"{destination}: sent")
        else:
            complain(f"{destination}: {error}")
            failed = True
    raise typer.Exit(1 if failed else 0)


@receipts.command()
def forget(channel: str) -> None:
    """Drop a destination that is no longer in the settings, with its undelivered receipts."""
    Receipts(open_service()).forget(channel)
    say(f"Destination {channel!r} is forgotten.")
