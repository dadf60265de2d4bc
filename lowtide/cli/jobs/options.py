"""The options of a job and the selectors of many, as the flags of a command."""

import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any

import typer

from lowtide.base.errors import quoted
from lowtide.jobs.model.request import OPTIONS, Kind, Option
from lowtide.service.selectors import SELECTORS

_TYPE_OF: dict[str, Any] = {"whole": int, "flag": bool, "jobs": list[str]}


def with_job_options(command: Callable[..., None]) -> Callable[..., None]:
    """Have Typer see a flag for each option, where the command has `**options`."""
    return _with_flags(command, OPTIONS)


def with_selectors(command: Callable[..., None]) -> Callable[..., None]:
    """Likewise for `**selectors`."""
    kinds: dict[str, Kind] = {"since": "duration|time", "search": "text"}
    selectors = {n: Option(kinds.get(n, "name"), text, "Which") for n, text in SELECTORS.items()}
    return _with_flags(command, selectors)


def _with_flags(command: Callable[..., None], options: dict[str, Option]) -> Callable[..., None]:
    *own, _ = inspect.signature(command).parameters.values()
    flags = [_flag(name, option) for name, option in options.items()]
    command.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    command.__annotations__ = {flag.name: flag.annotation for flag in [*own, *flags]}
    return command


def _flag(name: str, option: Option) -> inspect.Parameter:
    metavar = {"whole": "N", "flag": "", "jobs": "ID"}.get(option.kind, option.kind.upper())
    flag = typer.Option(metavar=metavar, help=option.help, rich_help_panel=option.group)
    if option.kind == "path":
        flag.callback = _from_here
    elif option.kind == "whole":
        flag.parser = _whole_or_template
    hint: Any = Annotated[_TYPE_OF.get(option.kind, str) | None, flag]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)


def _whole_or_template(given: str) -> int | str:
    try:
        return given if "{" in given else int(given)
    except ValueError:
        raise typer.BadParameter(f"{quoted(given)} is not a whole number.") from None


def _from_here(path: str | None) -> str | None:
    return os.path.abspath(path) if path and not path.startswith("~") else path
