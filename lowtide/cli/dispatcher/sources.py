"""`lowtide sources`: what each to-do list holds, and whether it works."""

import json
import signal
import sys
from typing import Annotated

import typer

from lowtide.base.units import parse_duration
from lowtide.cli.context import AsJson, open_service
from lowtide.cli.output import STATE_STYLES, print_json, render, say, table, when
from lowtide.dispatcher.receipts.wording import verdicts
from lowtide.dispatcher.settings import Region
from lowtide.host.settings import load_settings
from lowtide.service.sources import Sources, account_at, account_of, lists_of
from lowtide.service.views import plain

_STYLES = STATE_STYLES | {"held": "red", "closed": "dim", "later": "dim"}

SourceName = Annotated[str, typer.Argument(metavar="NAME", help="As in the settings.")]

sources = typer.Typer()


@sources.callback(invoke_without_command=True)
def overview(context: typer.Context, as_json: AsJson = False) -> None:
    """Show how the to-do lists are doing, what they hold, and test them."""
    if context.invoked_subcommand:
        return
    service = open_service()
    polled, now = Sources(service).polled(), service.store.now()
    if as_json:
        print_json(plain(polled))
    elif not polled:
        say("No source has been polled. Run `lowtide up` or `lowtide dispatch`.")
    else:
        rows = [
            (
                source.name,
                when(source.last_poll, now),
                when(source.last_success, now) or "never",
                source.attempts,
                (source.error, "red") if source.error else verdicts(source.counts),
            )
            for source in polled
        ]
        render(table(["source", "last poll", "last success", "jobs", "tasks"], rows))


@sources.command()
def show(name: SourceName, as_json: AsJson = False) -> None:
    """Show all that the last good poll saw, with the verdict on each task."""
    service = open_service()
    source, tasks = Sources(service).last_poll(name)
    now = service.store.now()
    if as_json:
        print_json(plain(source) | {"tasks": plain(tasks)})
        return
    if source.error:
        say(f"The poll at {when(source.last_poll, now)} failed: {source.error}")
    if source.last_success:
        say(f"{source.place} at {when(source.last_success, now)}: {verdicts(source.counts)}")
    if tasks:
        cells = [
            (
                (task.verdict, _STYLES.get(task.verdict, "")),
                task.job_id,
                f"{task.title} ({task.where})\n  {task.reason}"
                if sys.stdout.isatty()
                else f"{task.title} ({task.where}): {task.reason}",
            )
            for task in tasks
        ]
        render(table(["verdict", "job", "task"], cells))


@sources.command()
def lists(
    name: Annotated[
        str | None, typer.Argument(help="A source to take the account from, instead of options.")
    ] = None,
    token_env: Annotated[str, typer.Option(help="The variable with the token.")] = "DIDA_TOKEN",
    region: Region = "dida365",
    base_url: Annotated[str | None, typer.Option(help="Overrides the region's API.")] = None,
) -> None:
    """List the lists of a TickTick or Dida365 account, ready to paste into the settings."""
    account = account_of(load_settings(), name) if name else account_at(token_env, region, base_url)
    found = lists_of(account)
    say("# Copy one line as the source's `inbox`, and another, renamed, as its `outbox`.")
    say('inbox = { id = "inbox", name = "Inbox" }')
    for each in found:
        list_id, list_name = (json.dumps(text, ensure_ascii=False) for text in (each.id, each.name))
        line = f"inbox = {{ id = {list_id}, name = {list_name} }}"
        unusable = "archived" if each.archived else "holds notes" if each.holds_notes else None
        say(f"# {line}  ({unusable})" if unusable else line)


@sources.command()
def test(
    name: SourceName,
    timeout: Annotated[str, typer.Option(metavar="D", help="How long to wait in all.")] = "5m",
) -> None:
    """Follow a throwaway task through the running dispatcher and a worker, then delete it."""
    settings, patience = load_settings(), parse_duration(timeout)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it still cleans up
    Sources(open_service(settings)).test(settings, name, patience, lambda step: say(f"ok  {step}"))
    say(f"Source {name!r} works.")


@sources.command()
def approve(name: SourceName) -> None:
    """Let the tasks run that are held after an edit of a running task, or an upgrade."""
    if count := Sources(open_service()).approve(name):
        say(f"Approved {count:,} of the tasks of {name!r}. Each runs once it is due.")
    else:
        say(f"No task of {name!r} waits for approval.")


@sources.command()
def adopt(name: SourceName) -> None:
    """Bind a source to the list that the settings here name, after it has moved."""
    settings = load_settings()
    place = Sources(open_service(settings)).adopt(settings, name)
    say(f"Source {name!r} is now bound to {place}.")


@sources.command()
def forget(name: SourceName) -> None:
    """Drop a removed source's records. If it is polled again, its open tasks count as new."""
    Sources(open_service()).forget(name)
    say(f"Source {name!r} is forgotten.")
