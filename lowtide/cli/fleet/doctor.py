"""`lowtide doctor`"""

from typing import Annotated

import typer

from lowtide.base.text import count_of
from lowtide.cli.context import AsJson
from lowtide.cli.output import Cell, print_json, render, say, table
from lowtide.host.settings import load_settings
from lowtide.service.views import plain

_STYLES = {"ok": "green", "warning": "yellow", "problem": "bold red"}


def doctor(
    repair: Annotated[
        bool, typer.Option("--repair", help="Mend counters that disagree with the jobs.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check Redis, the fleet and this host, and say how to mend what is wrong."""
    from lowtide.doctor import examine  # `lowtide --help` imports this module

    findings = list(examine(load_settings(), repair=repair))
    levels = [finding.level for finding in findings]
    if as_json:
        print_json(plain(findings))
    else:
        rows: list[list[Cell]] = [
            [f.check, (f.level, _STYLES[f.level]), "\n".join(filter(None, [f.detail, f.fix]))]
            for f in findings
        ]
        render(table([], rows))
        counts = [count_of(levels.count(level), level) for level in ("problem", "warning")]
        say(f"\n{', '.join(counts)}.")
    raise typer.Exit(1 if "problem" in levels else 0)
