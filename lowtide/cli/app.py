"""The table of commands, and what happens around any of them."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lowtide.base.errors import LowtideError, UsageError
from lowtide.cli.output import complain, start_logging
from lowtide.cli.own_fleet import find_fleet

if TYPE_CHECKING:
    _ParsingError = typer.BadParameter
else:  # Typer exports no name for the base of the errors that its parser raises.
    _ParsingError = typer.BadParameter.__base__

_INTERRUPTED = 130

# The panels of the help, with each command and its module. The command is the function, or the
# Typer of subcommands, that has its name there. Only the one that was asked for is imported, so
# that no command waits for another's libraries.
_COMMANDS = {
    "Get started": {"demo": "demo.demo", "init": "setup.init", "up": "setup.up"},
    "Run": {
        "apply": "fleet.apply",
        "worker": "fleet.worker",
        "serve": "fleet.serve",
        "dispatch": "dispatcher.dispatch",
        "service": "setup.background",
        "mcp": "fleet.mcp",
        "migrate": "setup.migrate",
        **dict.fromkeys(["backup", "restore"], "setup.backup"),
    },
    "Jobs": {
        "add": "jobs.add",
        **dict.fromkeys(["list", "show", "why", "logs"], "jobs.show"),
        **dict.fromkeys(["cancel", "retry", "resolve", "edit", "correct"], "jobs.control"),
        "delete": "jobs.delete",
        "reply": "jobs.reply",
        "job": "jobs.job",
    },
    "Batches": dict.fromkeys(["batch", "results"], "jobs.batch"),
    "Branches": dict.fromkeys(["diff", "keep", "drop"], "jobs.review"),
    "The fleet": {
        "status": "fleet.status",
        "report": "fleet.report",
        "spend": "fleet.spend",
        "plan": "fleet.plan",
        **dict.fromkeys(["pause", "resume", "audit"], "fleet.pause"),
        **dict.fromkeys(["tenant", "token"], "fleet.tenants"),
        "doctor": "fleet.doctor",
        "sources": "dispatcher.sources",
        "receipts": "dispatcher.receipts",
        "triage": "dispatcher.triage",
    },
}


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        print(f"lowtide {version('lowtide')}")
        raise typer.Exit


def _before_any_command(
    context: typer.Context,
    config: Annotated[
        Path | None, typer.Option(help="The settings file, instead of lowtide.toml.")
    ] = None,
    json_logs: Annotated[
        bool, typer.Option("--json-logs", envvar="LOWTIDE_JSON_LOGS", help="Log lines of JSON.")
    ] = False,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Start expensive jobs only when the whole fleet may."""
    if config:
        os.environ["LOWTIDE_CONFIG"] = os.path.abspath(config.expanduser())
    find_fleet(context.invoked_subcommand)
    start_logging(as_json=json_logs)


def _split_shared_options(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """People put `--config` after the command as often as before it."""
    shared, rest, words = [], [], iter(arguments)
    for word in words:
        if word == "--":
            rest += [word, *words]
        elif word == "--config":
            shared += [word, *filter(None, [next(words, None)])]
        elif word == "--json-logs" or word.startswith("--config="):
            shared.append(word)
        else:
            rest.append(word)
    return shared, rest


def _build(wanted: str | None) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_before_any_command)
    is_known = any(wanted in commands for commands in _COMMANDS.values())
    for panel, commands in _COMMANDS.items():
        for name, path in commands.items():
            if is_known and name != wanted:
                continue
            module = import_module(f"lowtide.cli.{path}")
            command = getattr(module, "list_" if name == "list" else name)
            if isinstance(command, typer.Typer):
                app.add_typer(command, name=name, rich_help_panel=panel)
            else:
                app.command(name, rich_help_panel=panel)(command)
    return app


def _without_types_of_flags(command: Any) -> Any:
    """Typer's help shows `<bool>` beside a flag, as if it took a value."""
    for parameter in command.get_params(command.context_class(command)):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for subcommand in getattr(command, "commands", {}).values():
        _without_types_of_flags(subcommand)
    return command


def _explain(message: str, command: str) -> str:
    sentence = message.replace("Value error, ", "")
    sentence += "" if sentence.endswith((".", "?")) else "."
    if command == "lowtide add" and message.startswith("No such option"):
        sentence += " Put `--` before a command, or before a text that begins with a dash."
    return f"{sentence} See `{command} --help`."


def main(arguments: Sequence[str] | None = None) -> None:
    """Exit status: 0 done, 1 the operation or the awaited job failed, 2 bad usage or settings."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a locale that lacks a character is no error
    shared, rest = _split_shared_options(sys.argv[1:] if arguments is None else arguments)
    try:
        app = _without_types_of_flags(typer.main.get_command(_build(rest[0] if rest else None)))
        sys.exit(app([*shared, *rest], prog_name="lowtide", obj=rest, standalone_mode=False) or 0)
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(_INTERRUPTED)
    except _ParsingError as error:
        if message := error.format_message():  # else the help has been shown
            complain(_explain(message, error.ctx.command_path if error.ctx else "lowtide"))
        sys.exit(2)
    except LowtideError as error:
        complain(str(error))
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        place = f": {error.filename}" if error.filename else ""
        complain(f"{error.strerror or error}{place}. Check this folder, and the disk's free space.")
        sys.exit(1)
