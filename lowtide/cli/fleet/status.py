"""`lowtide status`"""

import sys
import time
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from lowtide.admission.reasons import APPLY, POLICY_PROBLEMS
from lowtide.base.errors import RedisUnavailable
from lowtide.base.text import count_of, counted, one_line
from lowtide.base.units import format_duration, format_money
from lowtide.cli.context import AsJson, open_service
from lowtide.cli.fleet.schedules import schedule_table
from lowtide.cli.output import Cell, complain, print_json, render, say, table, when
from lowtide.dispatcher.health import DispatcherHealth, SourceHealth
from lowtide.dispatcher.receipts.wording import verdicts
from lowtide.jobs.query.status import ProviderStatus, Running, Spending, Status
from lowtide.service import Service
from lowtide.service.needs import how_to_mend, stray_pause
from lowtide.service.views import status_view

if TYPE_CHECKING:
    from rich.console import RenderableType

_REFRESH_S = 1.0
_MORE_TENANTS: list[Cell] = ["Tenants", "not all are listed: `lowtide spend --by tenant`"]


def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it up to date.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what runs, what waits and why, and what needs a person."""
    service = open_service()
    if watch and not as_json and sys.stdout.isatty():
        _watch(service)
    _print(service, as_json)
    while watch:
        time.sleep(_REFRESH_S)
        if not as_json:
            say()
        try:
            _print(service, as_json)
        except RedisUnavailable as error:
            complain(str(error))


def _print(service: Service, as_json: bool) -> None:
    if as_json:
        print_json(status_view(*service.fleet.status()))
    else:
        render(_page(service))


def _watch(service: Service) -> NoReturn:
    from rich.live import Live

    with Live(_page(service), auto_refresh=False) as live:
        while True:
            time.sleep(_REFRESH_S)
            try:
                live.update(_page(service), refresh=True)
            except RedisUnavailable as error:
                live.update(table([], [[("Redis", "red"), str(error)]]), refresh=True)


def _page(service: Service) -> "RenderableType":
    from rich.console import Group

    status, health = service.fleet.status()
    now = status.now
    providers = [p for p in status.providers if p.is_in_use]
    spending = [
        s for p in providers for s in p.spending if s.limit is not None or s.spent or s.reserved
    ]
    sections: list[tuple[list[str], list[list[Cell]]]] = [
        ([], list(_headlines(service, status, health))),
        (["PROVIDER", "RUNNING", "WAITING", "STATE"], [_provider(p, now) for p in providers]),
        (
            ["SPENDING", "PERIOD", "SPENT", "RESERVED", "BUDGET"],
            [_spending(row) for row in spending + status.tenant_spending],
        ),
        ([], [_MORE_TENANTS] if status.has_more_tenants else []),
        (["RUNNING", "FOR", "SILENT", "SPENT", "JOB"], [_running(j, now) for j in status.running]),
        (["SOURCE", "ATTEMPTS", "LAST POLL"], [_source(source, now) for source in health.sources]),
        schedule_table(health.schedules, now),
    ]
    parts = [part for headers, rows in sections if rows for part in ("", table(headers, rows))]
    return Group(*parts[1:])


def _headlines(service: Service, status: Status, health: DispatcherHealth) -> Iterator[list[Cell]]:
    if status.policy_problem:
        problem = POLICY_PROBLEMS[status.policy_problem]
        yield [("No policy", "bold red"), f"{problem}, so nothing may start. Run `{APPLY}`."]
    if status.needs_person:
        jobs = count_of(status.needs_person, "job")
        yield [("Needs you", "bold magenta"), f"{jobs}: `lowtide list --state needs_person`"]
    for hold in status.holds_for_person:
        mend = how_to_mend(service, status, hold)
        yield [("Needs you", "bold magenta"), f"{mend}, then run `{hold.fix}`."]
    for batch, reason in service.batches.out_of_budget():
        jobs = count_of(batch.states["waiting"], "job")
        detail = f"batch {batch.name} has used its budget, with {jobs} waiting: `{reason.fix}`"
        yield [("Needs you", "bold magenta"), detail]
    for pause in status.pauses:
        if stray := stray_pause(pause, status):
            yield [("Needs you", "bold magenta"), f"{stray.what}: {stray.detail}"]
            continue
        words = [pause.scope.label, pause.reason and f'("{pause.reason}")', f"by {pause.by}"]
        words += [(pause.since and f"since {when(pause.since, status.now)}") or ""]
        words += [(pause.until and f"until {when(pause.until, status.now)}") or ""]
        yield [("Paused", "bold yellow"), " ".join(filter(None, words))]
    for hold in status.holds:
        if hold not in status.holds_for_person:
            yield [("Held", "bold yellow"), f"{hold.detail}, until {when(hold.until, status.now)}"]
    for channel in health.channels:
        if channel.undelivered and channel.oldest_age is not None:
            detail = f"{count_of(channel.undelivered, 'receipt')} for {channel.name}"
            detail += f", the oldest {format_duration(channel.oldest_age)} old. {channel.error}"
            yield [("Undelivered", "bold yellow"), detail]
    for waiting in health.messages:
        if waiting.count:
            yield ["Messages", f"{waiting.count:,} in {waiting.channel}, waiting: {waiting.reason}"]

    yield ["Jobs", counted(status.jobs) or "none"]
    busy, slots = sum(w.busy for w in status.workers), sum(w.slots for w in status.workers)
    workers = f"{len(status.workers)}, with {busy} of {count_of(slots, 'slot')} busy"
    yield ["Workers", workers if status.workers else "none"]


def _provider(provider: ProviderStatus, now: datetime) -> list[Cell]:
    shown = provider.reasons_to_show
    lines = [
        f"{reason.code}: {reason.detail}"
        + (f", until {when(reason.until, now)}" if reason.until and reason.code != "rate" else "")
        for reason in shown
    ] or ["open"]
    if not provider.in_peak and provider.peak_changes_at:
        lines[-1] += f"; next peak {when(provider.peak_changes_at, now)}"
    if provider.backlog.keys() - {reason.code for reason in shown[:1]}:
        lines.append(f"waiting: {counted(provider.backlog)}")
    if provider.slots and provider.waiting:
        lines.append(
            f"{provider.idle_slots:,} of its workers' {count_of(provider.slots, 'slot')} idle"
        )
    if provider.tracking:
        lines.append(f"{provider.tracking:,} tracked at the provider")
    style = "yellow" if shown else ""
    return [(provider.name, "bold"), provider.running, provider.waiting, ("\n".join(lines), style)]


def _running(job: Running, now: datetime) -> list[Cell]:
    spans = [
        format_duration(abs(now - since)) if since else None
        for since in (job.started_at, job.heard_at)
    ]
    cost = None if job.cost is None else format_money(job.cost)
    return [job.id, *spans, cost, one_line(job.title, 50)]


def _spending(row: Spending) -> list[Cell]:
    limit = "none" if row.limit is None else format_money(row.limit)
    return [row.scope.label, row.period, format_money(row.spent), format_money(row.reserved), limit]


def _source(source: SourceHealth, now: datetime) -> list[Cell]:
    lines = [f"{when(source.last_poll, now)}: {source.error or verdicts(source.counts)}"]
    if source.error:
        lines.append(f"last success: {when(source.last_success, now) or 'never'}")
    return [
        (source.name, "bold"),
        source.attempts,
        ("\n".join(lines), "red" if source.error else ""),
    ]
