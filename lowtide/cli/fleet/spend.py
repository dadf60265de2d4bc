"""`lowtide spend`"""

import csv
import re
import sys
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Annotated

import typer

from lowtide.admission.spending import KEPT_DAYS
from lowtide.base.errors import UsageError
from lowtide.base.text import one_line
from lowtide.base.units import format_money
from lowtide.cli.context import AsJson, open_service
from lowtide.cli.output import complain, harmless, print_json, say
from lowtide.service.spend import GROUPINGS, MEASURES, Statement
from lowtide.service.views import plain

# A spreadsheet would run these as formulas, or turn them into numbers, dates or truth values.
_NOT_KEPT_AS_TEXT = re.compile(r"[\W\d]|(true|false)$", re.IGNORECASE)


def spend(
    since: Annotated[
        str | None,
        typer.Option(
            metavar="T",
            help='The first day, like "2027-01-04", "2027-01" or "7d". Default: the 1st.',
        ),
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="T", help="The last day, included. Default: today.")
    ] = None,
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD",
            help=f"A row for each: {', '.join(GROUPINGS)}. Repeat it for more. Default: provider.",
        ),
    ] = None,
    tenant: Annotated[str | None, typer.Option(help="Only what this tenant spent.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what was spent, and what the cheap hours and tiers saved."""
    if as_csv and as_json:
        raise UsageError("Give either --csv or --json.")
    statement = open_service().spend.read(since, until, by or "provider", tenant)
    if statement.is_cut:
        complain(f"Spending is kept for {KEPT_DAYS} days, so this begins on {statement.first}.")
    if as_json:
        print_json(plain(statement.rows))
    elif as_csv:
        _print_csv(statement)
    else:
        _print_table(statement, tenant)


def _print_table(statement: Statement, tenant: str | None) -> None:
    first, last, groups = statement.first, statement.last, statement.groups
    period = f"on {first}" if first == last else f"from {first} to {last}"
    words = f"{f'by tenant {tenant} ' if tenant else ''}{period} ({statement.zone})"
    if not groups:
        say(f"Nothing was spent {words}.")
        return
    columns, has_total = [], len(groups) > 1
    for at, by in enumerate(statement.by):
        names = [one_line(group[at] or "(none)") for group in groups]
        total = ["" if at else "Total"] * has_total
        columns.append(_padded([by.upper(), *names, *total], str.ljust))
    for name in MEASURES:
        amounts = [getattr(used, name) for used in groups.values()]
        if any(amounts) or not name.endswith("_tokens"):
            figures = _figures(amounts + [sum(amounts)] * has_total)
            columns.append(_padded([name.removesuffix("_tokens").upper(), *figures], str.rjust))
    # Not `table`, which takes most of a second for each thousand tenants.
    say("\n".join([f"Spent {words}:", *map("  ".join, zip(*columns, strict=True))]))


def _figures(amounts: Sequence[Decimal | int]) -> list[str]:
    """Money has as many decimals as its column needs, so that the points line up."""
    money = [format_money(amount) for amount in amounts if isinstance(amount, Decimal)]
    places = max((len(text.partition(".")[2]) for text in money), default=0)
    return [f"{amount:,.{places}f}" for amount in amounts]


def _padded(cells: list[str], pad: Callable[[str, int], str]) -> list[str]:
    width = max(map(len, cells))
    return [pad(cell, width) for cell in cells]


def _print_csv(statement: Statement) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*statement.by, *MEASURES])
    for row in statement.rows:
        names = (row[by] if by == "day" else _as_text(row[by] or "") for by in statement.by)
        amounts = (row[name] for name in MEASURES)
        figures = (format_money(it) if isinstance(it, Decimal) else it for it in amounts)
        writer.writerow([*names, *figures])


def _as_text(name: str) -> str:
    """A job chooses its model's name. Some spreadsheets begin a new cell at a tab or a `;`."""
    name = re.sub(r"[\s;]", " ", harmless(name))
    return f"'{name}" if _NOT_KEPT_AS_TEXT.match(name) else name
