"""`lowtide add`"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Annotated, Unpack

import typer

from lowtide.base.errors import UsageError, quoted
from lowtide.base.text import count_of
from lowtide.base.units import format_money
from lowtide.cli.context import AsJson, open_service
from lowtide.cli.jobs.options import with_job_options
from lowtide.cli.jobs.text_argument import text_of
from lowtide.cli.jobs.waiting import await_all, follow
from lowtide.cli.output import Cell, complain, json_array, print_json, render, say, table, when
from lowtide.cli.progress import progress_bar
from lowtide.host.settings import load_settings
from lowtide.jobs.model.enqueued import Enqueued
from lowtide.jobs.model.request import JobRequest, Options
from lowtide.jobs.query.batches import BatchStatus, NoSuchBatch
from lowtide.jobs.submit.enqueue import BadRequest, NewBatch
from lowtide.service import Service
from lowtide.service.preview import preview
from lowtide.service.quotes import Way
from lowtide.service.views import added_view, plain


@with_job_options
def add(
    context: typer.Context,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="HANDLER [TEXT] | -- COMMAND...", help="A TEXT of - is stdin."),
    ] = None,
    source: Annotated[
        Path | None, typer.Option("--from", help="A job for each row of .xlsx, CSV or JSON Lines.")
    ] = None,
    sheet: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of a workbook, if several have the columns.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of the file or stdin, in place of a guess.")
    ] = None,
    template: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            help='Make each text, like "Classify: {review}".',
            rich_help_panel="Batch",
        ),
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(metavar="AMOUNT", help="What all its jobs may cost.", rich_help_panel="Batch"),
    ] = None,
    notify_once: Annotated[
        bool, typer.Option("--notify-once", help="Notify only of its end.", rich_help_panel="Batch")
    ] = False,
    again: Annotated[
        bool,
        typer.Option("--again", help="Also add rows that it has already.", rich_help_panel="Batch"),
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what it would cost, and when it would end.")
    ] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Wait, and print the result.")] = False,
    as_json: AsJson = False,
    **options: Unpack[Options],
) -> None:
    """Add a job: for a handler, a function's dotted path, or a command after `--`."""
    request = _what_to_run(options, words or [], context.obj, encoding)
    batch = NewBatch.of(budget, notify_once)
    if template is not None and not source:
        raise UsageError("A template makes texts from the rows of a file, so give --from too.")
    if (again or sheet is not None) and not source:
        raise UsageError(
            f"{'--again' if again else '--sheet'} is for the rows of a file, so give --from too."
        )
    if batch != NewBatch() and not (source or options.get("batch")):
        raise UsageError("--budget and --notify-once are for a batch: give --from or --batch.")
    service = open_service(load_settings())
    joined = _find_batch(service, options.get("batch")) if dry_run else None
    if not source:
        if dry_run:
            return _show_preview(service, [request], batch, joined, as_json)
        return _add_one(service, request, batch, wait=wait, as_json=as_json)

    batch = replace(batch, skips_known_rows=not again)
    with _reading(source, request, template, encoding, sheet) as rows:
        if dry_run:
            return _show_preview(service, rows, batch, joined, as_json)
        jobs = _add_rows(service, rows, batch, wait=wait, as_json=as_json)
    return await_all(service, jobs, as_json=as_json) if wait else None


def _find_batch(service: Service, name: str | None) -> BatchStatus | None:
    with suppress(NoSuchBatch):
        return service.batches.read(name) if name else None
    return None


def _add_one(
    service: Service, request: JobRequest, batch: NewBatch, *, wait: bool, as_json: bool
) -> None:
    in_batch = "batch" in request.options
    (job,) = service.batches.add([request], batch) if in_batch else service.jobs.submit([request])
    has_deadline = bool(request.options.get("deadline"))
    follow(service, job, wait=wait, as_json=as_json, has_deadline=has_deadline)


def _what_to_run(
    options: Options, words: list[str], typed: list[str], encoding: str | None
) -> JobRequest:
    if not words:
        raise UsageError(
            "Say what to run: `lowtide add HANDLER TEXT`, or `lowtide add -- COMMAND`."
        )
    if "--" in typed and typed[typed.index("--") + 1 :] == words:
        return JobRequest(argv=words, **options)
    target, *texts = words
    if len(texts) > 1:
        raise UsageError("Put the job's text in quotes, or put `--` before a command.")
    return JobRequest(target=target, args=[text_of(text, encoding) for text in texts], **options)


@contextmanager
def _reading(
    path: Path, defaults: JobRequest, template: str | None, encoding: str | None, sheet: str | None
) -> Iterator[Iterable[JobRequest]]:
    """The file's jobs. An error about one of them gets its row's number."""
    from lowtide.files.jobfile import JobFile

    if defaults.argv or defaults.args:
        raise UsageError("With --from, name only a handler: the file has the texts.")
    source = Path("/dev/stdin") if str(path) == "-" else path
    with closing(
        JobFile(source, defaults, template=template, encoding=encoding, sheet=sheet)
    ) as rows:
        if headings := rows.unused_options():
            complain(
                f"With a template, these columns are only data: {quoted(', '.join(headings))}. "
                'To take an option from a column, name it, as in --key "{order}".'
            )
        try:
            yield rows
        except BadRequest as error:
            number, _ = next(islice(rows.numbered(), error.index, None))
            raise UsageError(f"{path}, row {number}: {error}") from None


def _add_rows(
    service: Service, rows: Iterable[JobRequest], batch: NewBatch, *, wait: bool, as_json: bool
) -> list[Enqueued]:
    """Prints the ids for a script as they are stored, or with `wait` returns the jobs instead."""
    is_at_terminal = sys.stdout.isatty()
    kept, name, known, total = list[Enqueued](), None, 0, 0

    def note(jobs: list[Enqueued], count: int) -> None:
        nonlocal name, known, total
        name, known, total = jobs[0].batch, known + sum(job.duplicate for job in jobs), count
        bar.set(bar.done + len(jobs), total, "")
        if wait:
            kept.extend(jobs)
        elif as_json:
            for job in jobs:
                print_item(added_view(job))
        elif not is_at_terminal:
            say("\n".join(job.id for job in jobs))

    # There is no bar while JSON scrolls by on the terminal, since that would tear it apart.
    with (
        json_array(is_wanted=as_json and not wait) as print_item,
        progress_bar("Adding", None, is_wanted=wait or not (as_json and is_at_terminal)) as bar,
    ):
        try:
            service.batches.add(rows, batch, note)
        except (KeyboardInterrupt, BrokenPipeError):
            added = f"{bar.done:,} of {count_of(total, 'row')} were added to batch {name}"
            complain(
                f"Interrupted: {added if name else 'no row is known to be added'}, and the next "
                "ones may have been."
                + (f" To add the rest, repeat this with --batch {name}." if name else "")
            )
            raise
    if not as_json:
        rest = f"; {known:,} had been added before" if known else ""
        complain(f"Added {count_of(total - known, 'job')}{rest}.")
        if known:
            complain("To run those once more, give --again, or new keys if they have any.")
        if name:
            complain(f"`lowtide batch {name}` shows how they stand.")
    return kept


def _show_preview(
    service: Service,
    requests: Iterable[JobRequest],
    batch: NewBatch,
    joined: BatchStatus | None,
    as_json: bool,
) -> None:
    now = service.store.now()
    found = preview(service, requests, batch)
    if as_json:
        print_json(plain(found))
        return
    known = f"; {found.duplicates:,} had been added before" if found.duplicates else ""
    say(f"This would add {count_of(found.jobs, 'job')}{known}. Nothing was added.")
    cost = found.likely_cost
    if found.unpriced < found.jobs:
        against = f", against {format_money(found.cost)} at the standard price"
        say(f"Estimated cost: {format_money(cost)}{against * (cost < found.cost)}.")
    if found.cost_at_max_tokens:
        most = format_money(found.cost_at_max_tokens)
        say(f"That supposes short answers. If each took its `max_tokens`, it would be {most}.")
    if found.unpriced:
        say(f"No estimate tells the cost of {count_of(found.unpriced, 'job')}; --cost gives one.")
    budget = joined.budget if joined and batch.budget is None else batch.budget
    taken = (joined.projected_cost or joined.cost) if joined else 0
    if budget is not None and found.jobs and taken + cost > budget:
        say(f"The budget of {format_money(budget)} would hold some back until it is raised.")
    elif budget is not None and found.goes_in_waves(budget - taken):
        say(
            f"Calls reserve that much, so the budget of {format_money(budget)} would send them in "
            "waves. Raise it, or lower `max_tokens`."
        )
    if found.limited_by:
        end = when(found.finishes_at, now) or "over a year from now"
        say(f"Estimated end: {end}, limited by {found.limited_by}, unless paused or held.")
    elif found.jobs:
        say("Its end cannot be estimated yet. That takes a worker, and a job that has run.")
    if found.ways:
        render(table(["HANDLER", "WAY", "COST", "END", ""], [_way(it, now) for it in found.ways]))


def _way(way: Way, now: datetime) -> list[Cell]:
    cost = f"{way.share:.0%}" if way.cost is None else f"{format_money(way.cost)} ({way.share:.0%})"
    end = when(way.finishes_at, now)
    note = "this is taken" if way.is_taken else way.needs and f"needs {way.needs}"
    return [way.handler or way.provider, way.name, cost, end and f"by {end}", note]
