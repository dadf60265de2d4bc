"""Writing to the terminal. What comes from jobs or from Redis is shown as text, never as markup."""

import json
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any

from lowtide.base.logs import JsonFormat
from lowtide.base.units import format_duration

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.table import Table

STATE_STYLES = {
    "succeeded": "green",
    "running": "cyan",
    "tracking": "cyan",
    "failed": "red",
    "unknown": "bold magenta",
    "expired": "yellow",
    "canceled": "dim",
}

Cell = str | int | tuple[str, str] | None  # a tuple is text and its style

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Without what a terminal would obey."""
    return _CONTROLS.sub("", text)


def say(text: str = "") -> None:
    print(harmless(text), flush=True)


def complain(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2 if sys.stdout.isatty() else None), flush=True)


@contextmanager
def json_array(*, is_wanted: bool) -> Iterator[Callable[[Any], None]]:
    """Prints items as they come. If an error comes before the first, it prints nothing."""
    opening = "["

    def print_item(item: Any) -> None:
        nonlocal opening
        if is_wanted:
            sys.stdout.write(opening + json.dumps(item))
            opening = ",\n" if sys.stdout.isatty() else ", "

    try:
        yield print_item
    except BaseException:
        is_wanted = opening != "["
        raise
    finally:
        if is_wanted:
            say("[]" if opening == "[" else "]")


def when(moment: datetime | None, now: datetime) -> str:
    """In this host's zone, with the distance from now: "18:00 (in 2h 5m)"."""
    if moment is None:
        return ""
    local, distance = moment.astimezone(), format_duration(abs(moment - now))
    day = "" if local.date() == now.astimezone().date() else f"{local:%a %Y-%m-%d} "
    clock = f"{local:%H:%M:%S}".removesuffix(":00")
    return f"{day}{clock} ({f'in {distance}' if moment > now else f'{distance} ago'})"


def table(headers: Sequence[str], rows: Iterable[Sequence[Cell]]) -> "Table":
    """The last column wraps. Without headers, the first column holds labels."""
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    grid = Table(box=None, pad_edge=False, show_header=bool(headers), header_style="dim")
    columns = len(headers or rows[0])
    for index in range(columns):
        is_numeric = any(isinstance(row[index], int) for row in rows)
        grid.add_column(
            headers[index].upper() if headers else "",
            justify="right" if is_numeric else "left",
            style="dim" if not headers and index == 0 else "",
            no_wrap=index < columns - 1,
            overflow="fold",
        )
    for row in rows:
        cells = [f"{cell:,}" if isinstance(cell, int) else cell or "" for cell in row]
        styled = [cell if isinstance(cell, tuple) else (cell, "") for cell in cells]
        grid.add_row(*(Text(harmless(text), style) for text, style in styled))
    return grid


def render(content: "RenderableType") -> None:
    from rich.console import Console

    if sys.stdout.isatty():
        Console(highlight=False, markup=False, emoji=False).print(content)
        return
    # A pipe has no width, and grep needs whole lines.
    console = Console(highlight=False, markup=False, emoji=False, width=100_000)
    with console.capture() as captured:
        console.print(content)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


class _LogFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        at, message = datetime.fromtimestamp(record.created).astimezone(), super().format(record)
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return f"{at:%H:%M:%S} {level}{harmless(message)}"


def are_logs_json() -> bool:
    return any(isinstance(each.formatter, JsonFormat) for each in logging.getLogger().handlers)


def start_logging(*, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormat() if as_json else _LogFormat())
    logging.basicConfig(handlers=[handler])
    logging.getLogger("lowtide").setLevel(logging.INFO)
