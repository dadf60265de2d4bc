"""`lowtide sources`: what each to-do list holds, and whether it works."""

import json
import signal
import sys
from contextlib import closing
from datetime import UTC
from typing import Annotated

import typer
from pydantic import ValidationError

from lowtide.base.errors import UsageError, did_you_mean
from lowtide.base.units import parse_duration
from lowtide.cli.context import AsJson, connect
from lowtide.cli.output import STATE_STYLES, print_json, render, say, table, when
from lowtide.dispatcher.health import SourceHealth, read_health
from lowtide.dispatcher.receipts.wording import verdicts
from lowtide.dispatcher.settings import Region, SourceSettings, TickTickSettings, zone_of
from lowtide.dispatcher.todos import binding, upgrade
from lowtide.dispatcher.todos.selftest import SelfTest
from lowtide.dispatcher.todos.snapshot import read_snapshot
from lowtide.dispatcher.todos.sources import open_source
from lowtide.host.settings import Settings, load_settings
from lowtide.service.views import plain
from lowtide.store import Store

_STYLES = STATE_STYLES | {"held": "red", "closed": "dim", "later": "dim"}

SourceName = Annotated[str, typer.Argument(metavar="NAME", help="As in the settings.")]

sources = typer.Typer()


@sources.callback(invoke_without_command=True)
def overview(context: typer.Context, as_json: AsJson = False) -> None:
    """Show how the to-do lists are doing, what they hold, and test them."""
    if context.invoked_subcommand:
        return
    store = connect()
    polled, now = read_health(store).sources, store.now()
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
    store = connect()
    source = _polled(store, name)
    tasks, now = read_snapshot(store, name), store.now()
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
    from lowtide.dispatcher.todos.sources.ticktick import TickTickSource

    account = _named(load_settings(), name) if name else _account(token_env, region, base_url)
    if not isinstance(account, TickTickSettings):
        raise UsageError(f"Source {name!r} is not in TickTick or Dida365, so it has no lists.")
    with closing(TickTickSource(account, UTC, None)) as source:
        found = source.lists()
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
    chosen, store = _named(settings, name), connect(settings)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it still cleans up
    with closing(open_source(chosen, zone_of(chosen, settings.policy.timezone), store)) as source:
        SelfTest(store, name, chosen, source).run(patience, lambda step: say(f"ok  {step}"))
    say(f"Source {name!r} works.")


@sources.command()
def approve(name: SourceName) -> None:
    """Let the tasks run that are held because an upgrade of lowtide brought them to light."""
    store = connect()
    if count := upgrade.approve(store, _polled(store, name).name):
        say(f"Approved {count:,} of the tasks of {name!r}. Each runs once it is due.")
    else:
        say(f"No task of {name!r} waits for approval.")


@sources.command()
def adopt(name: SourceName) -> None:
    """Bind a source to the list that the settings here name, after it has moved."""
    settings = load_settings()
    with closing(open_source(_named(settings, name), UTC)) as source:
        source.poll()
        binding.adopt(connect(settings), name, source.place)
    say(f"Source {name!r} is now bound to {source.place}.")


@sources.command()
def forget(name: SourceName) -> None:
    """Drop a removed source's records. If it is polled again, its open tasks count as new."""
    binding.forget_source(connect(), name)
    say(f"Source {name!r} is forgotten.")


def _polled(store: Store, name: str) -> SourceHealth:
    polled = {source.name: source for source in read_health(store).sources}
    if name not in polled:
        raise UsageError(f"No source {name!r} has been polled. {did_you_mean(name, polled)}")
    return polled[name]


def _named(settings: Settings, name: str) -> SourceSettings:
    known = settings.dispatcher.sources
    if name not in known:
        raise UsageError(f"The settings have no source {name!r}. {did_you_mean(name, known)}")
    return known[name]


def _account(token_env: str, region: Region, base_url: str | None) -> TickTickSettings:
    """Enough settings to ask for the lists, before the person knows what to write."""
    given = {"token_env": token_env, "region": region, "base_url": base_url}
    unused = {"kind": "ticktick", "handler": "none", "inbox": {"id": "inbox", "name": "Inbox"}}
    try:
        return TickTickSettings.model_validate(given | unused)
    except ValidationError:
        raise UsageError(
            "--token-env takes a variable's name, not the token, and --base-url an http(s) URL."
        ) from None
