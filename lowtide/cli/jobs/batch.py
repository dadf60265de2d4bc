"""`lowtide batch` and `results`"""

import io
import sys
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import typer

from lowtide.admission.reasons import Reason
from lowtide.admission.spending import tiers_in_words
from lowtide.base.errors import UsageError
from lowtide.base.text import count_of, counted
from lowtide.base.units import format_duration, format_money
from lowtide.cli.context import AsJson, open_service
from lowtide.cli.output import Cell, complain, harmless, print_json, render, say, table, when
from lowtide.cli.progress import progress_bar
from lowtide.files.results import save, write_array, write_table
from lowtide.jobs.query.batches import BatchStatus
from lowtide.service import Service
from lowtide.service.views import plain

_LISTED = 20
_NAME_HELP = "The batch's name or id."


def batch(
    name: Annotated[str | None, typer.Argument(help=f"{_NAME_HELP} Without one, a list.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Follow it until it has ended.")] = False,
    budget: Annotated[
        str | None, typer.Option(metavar="AMOUNT", help="Set what all its jobs may cost.")
    ] = None,
    delete: Annotated[
        bool, typer.Option("--delete", help="Delete it, with its jobs and their results.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show a batch's progress, its cost and the time left."""
    if delete and (name is None or wait or budget is not None):
        raise UsageError("--delete takes a batch's name, and neither --wait nor --budget.")
    service = open_service()
    if name is None:
        if not wait and budget is None:
            return _list(service, as_json)
        raise UsageError("Name the batch. `lowtide batch` lists them.")
    status = service.batches.read(name)
    if delete:
        service.batches.delete(name)
        deleted = f"Deleted batch {name}, with {count_of(status.total, 'job')}."
        return print_json(plain(status)) if as_json else say(deleted)
    if budget is not None:
        status = service.batches.set_budget(name, budget)
        if status.unpriced:
            complain(
                f"Warning: {count_of(status.unpriced, 'job')} had no estimate. "
                "Those count only by what they report or the meter sees."
            )
    if wait:
        status = follow_batch(service, name)
    if as_json:
        print_json(plain(status))
    else:
        render(table([], [row for row in _facts(service, status) if row[1]]))
    if wait and status.states["succeeded"] < status.total:
        raise typer.Exit(1)
    return None


def results(
    name: Annotated[str, typer.Argument(help=_NAME_HELP)],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="An .xlsx, .csv, .tsv, .jsonl or .json file."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a batch's rows in input order, each with its state, result, error and cost."""
    if output and as_json:
        raise UsageError("The file's name says its format, so leave out --json.")
    batches = open_service().batches
    status, found = batches.read(name), batches.results(name)
    if output:
        save(output, found.columns, found.rows)
        complain(f"Wrote {count_of(status.rows, 'row')} to {output}.")
    else:
        write = write_array if as_json else write_table
        write(_Terminal() if sys.stdout.isatty() else sys.stdout, found.columns, found.rows)
    if not status.has_ended:
        complain(f"The batch has not ended. `lowtide batch {name} --wait` waits for it.")


def follow_batch(service: Service, name: str) -> BatchStatus:
    """Wait with a progress bar, and say once what holds the batch whenever it stands still."""
    explained = set[str]()
    with progress_bar(name, None) as bar:
        for status in service.batches.watch(name):
            bar.set(status.ended, status.total, _note(status))
            reason = None if status.states["running"] else service.batches.held_by(status)
            if reason and reason.code not in explained:
                explained.add(reason.code)
                complain(f"Batch {name} waits: {_explain(reason)}")
    return status


class _Terminal(io.StringIO):
    def write(self, text: str) -> int:
        return sys.stdout.write(harmless(text))


def _list(service: Service, as_json: bool) -> None:
    found, now = service.batches.latest(_LISTED), service.store.now()
    rows: list[list[Cell]] = [
        [
            it.name,
            format_duration(abs(now - it.created_at)),
            it.total,
            _money(it.cost),
            counted(it.states),
        ]
        for it in found
    ]
    if as_json:
        print_json(plain(found))
    elif rows:
        render(table(["BATCH", "AGE", "JOBS", "COST", "STATES"], rows))
    else:
        say("No batches.")


def _explain(reason: Reason) -> str:
    return reason.detail + (f"; to clear it: {reason.fix}" if reason.fix else "")


def _money(amount: Decimal) -> str:
    return format_money(amount.quantize(Decimal("0.0001")) if amount > 1 else amount)


def _cost(status: BatchStatus) -> str:
    if status.has_ended or not status.projected_cost:
        return _money(status.cost)
    return f"{_money(status.cost)} so far, about {_money(status.projected_cost)} in all"


def _note(status: BatchStatus) -> str:
    failed = status.states["failed"] and f"{status.states['failed']:,} failed"
    cost = (status.cost or status.projected_cost) and f"cost {_cost(status)}"
    left = status.time_left and f"{format_duration(status.time_left)} left"
    return "; ".join(part for part in (failed, cost, left) if isinstance(part, str))


def _facts(service: Service, status: BatchStatus) -> list[list[Cell]]:
    name, reason = status.name, service.batches.held_by(status)
    left = None if reason and reason.fix and not status.states["running"] else status.time_left
    steps = [f"`lowtide retry --batch {name}`"] * bool(status.states["failed"])
    steps += [f"`lowtide list --batch {name} --state unknown`"] * bool(status.states["unknown"])
    if status.has_ended:
        suffix = "xlsx" if service.batches.is_from_workbook(name) else "csv"
        steps.append(f"`lowtide results {name} -o results.{suffix}`")
    return [
        ["batch", name],
        ["added", when(status.created_at, service.store.now())],
        ["progress", f"{status.ended:,} of {count_of(status.total, 'job')} ended"],
        ["states", counted(status.states)],
        ["cost", _cost(status) if status.cost or status.projected_cost else None],
        ["tiers", tiers_in_words(status.tiers)],
        ["saved", _money(status.saved) if status.saved else None],
        ["budget", None if status.budget is None else format_money(status.budget)],
        ["time left", f"about {format_duration(left)}" if left else None],
        ["waits", _explain(reason) if reason else None],
        ["next", "\n".join(steps)],
    ]
