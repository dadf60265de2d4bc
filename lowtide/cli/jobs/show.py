"""`lowtide list`, `show`, `why` and `logs`"""

import codecs
import json
import shlex
import sys
import time
from datetime import datetime
from typing import Annotated, Unpack

import typer

from lowtide.admission.reasons import Reason
from lowtide.base.errors import RedisUnavailable
from lowtide.base.text import count_of, one_line
from lowtide.base.units import format_duration, format_money
from lowtide.cli.context import AsJson, JobId, open_service
from lowtide.cli.jobs.family import family_facts
from lowtide.cli.jobs.options import with_selectors
from lowtide.cli.output import (
    STATE_STYLES,
    Cell,
    complain,
    harmless,
    print_json,
    render,
    say,
    table,
    when,
)
from lowtide.jobs.query.records import JobRecord
from lowtide.service.selectors import Selectors
from lowtide.service.views import job_view, why_view

_LISTED = 50
_FOLLOW_EVERY_S = 0.2


@with_selectors
def list_(
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Jobs in a page.")] = _LISTED,
    cursor: Annotated[str | None, typer.Option(help="Go on from the page that gave this.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every page.")] = False,
    as_json: AsJson = False,
    **selectors: Unpack[Selectors],
) -> None:
    """List jobs, the latest first."""
    service = open_service()
    page = service.jobs.page(selectors, None if everything else limit, cursor)
    jobs = page.jobs
    if as_json:
        print_json([job_view(job) for job in jobs])
    elif not jobs:
        say("No jobs.")
    else:
        now = service.store.now()
        rows: list[list[Cell]] = [
            [
                job.id,
                _state(job),
                job.provider,
                format_duration(abs(now - job.created_at)),
                _cost(job),
                job.tokens or None,
                job.calls or None,
                _gist(job),
            ]
            for job in jobs
        ]
        headers = ["ID", "STATE", "PROVIDER", "AGE", "COST", "TOKENS", "CALLS", "JOB"]
        render(table(*_without_empty_columns(headers, rows)))
    if page.cursor:
        complain(
            f"These are the {'next' if cursor else 'latest'} {limit:,}; --all lists the rest, "
            f"and --cursor {shlex.quote(page.cursor)} the next page."
        )


def show(job_id: JobId, as_json: AsJson = False) -> None:
    """Show a job, with its receipt once it has ended."""
    service = open_service()
    job, result = service.jobs.read_with_result(job_id)
    family = service.jobs.family(job_id)
    if as_json:
        print_json(job_view(job) | {"result": result, "board": family.board})
    else:
        facts = [*_facts(job, service.store.now()), *family_facts(job, family)]
        render(table([], [row for row in facts if row[1]]))


_WAITS_UNDER_WAY = {
    "running": "is running, but one of its calls waits",
    "tracking": "is with its provider",
}


def why(job_id: JobId, as_json: AsJson = False) -> None:
    """Say why a job waits, until when, and what would free it."""
    answer = open_service().jobs.why(job_id)
    job, now = answer.job, answer.now
    if as_json:
        print_json(why_view(answer))
        return
    if job.state in _WAITS_UNDER_WAY and answer.reasons:
        say(f"Job {job.id} {_WAITS_UNDER_WAY[job.state]}: {job.title}")
        render(table([], [_reason(reason, now) for reason in answer.reasons]))
        return
    if job.state != "waiting":
        say(f"Job {job.id} is not waiting: its state is {job.state}.")
        if job.receipt and job.receipt.needs_person:
            say(f"{job.question or job.receipt.error}\nNext: {_next_step(job)}")
        if job.reply:
            say(f"It was answered, and goes on as job {job.reply}.")
        elif job.receipt and job.review == "open":
            say(f"Its branch waits for a review: {_review_step(job)}.")
        return
    if not answer.reasons:
        say(f"Nothing holds job {job.id}: it starts when a worker next looks.")
        return

    say(f"Job {job.id} is waiting: {job.title}")
    if job.is_parked:
        say(f"It is parked, and will go on where it stopped. What stopped it: {job.last_error}")
    render(table([], [_reason(reason, now) for reason in answer.reasons]))
    if answer.earliest_start is None:
        say("Earliest start: not until someone steps in.")
    elif answer.earliest_start > now:
        say(f"Earliest start: {when(answer.earliest_start, now)}.")
    if job.deadline:
        verdict = ", so it will expire first" if answer.misses_deadline else ""
        say(f"Deadline: {when(job.deadline, now)}{verdict}.")


def logs(
    job_id: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until it ends.")] = False,
) -> None:
    """Print a job's output, from any host."""
    jobs, offset = open_service().jobs, 0
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    chunk, has_ended = jobs.log(job_id, offset)
    while True:
        offset += len(chunk)
        if sys.stdout.isatty():
            print(harmless(decoder.decode(chunk)), end="", flush=True)
        else:
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
        if has_ended or not follow:
            return
        time.sleep(_FOLLOW_EVERY_S)
        try:
            chunk, has_ended = jobs.log(job_id, offset)
        except RedisUnavailable:
            chunk = b""


def _without_empty_columns(
    headers: list[str], rows: list[list[Cell]]
) -> tuple[list[str], list[list[Cell]]]:
    """A terminal is narrow, and many fleets count no tokens or no money."""
    kept = [i for i in range(len(headers)) if any(row[i] is not None for row in rows)]
    return [headers[i] for i in kept], [[row[i] for i in kept] for row in rows]


def _reason(reason: Reason, now: datetime) -> list[Cell]:
    lines = [reason.detail]
    lines += [f"until {when(reason.until, now)}"] if reason.until else []
    lines += [f"to clear it: {reason.fix}"] if reason.fix else []
    return [(reason.code, "bold yellow"), "\n".join(lines)]


def _cost(job: JobRecord) -> str | None:
    if job.cost is None:
        return None
    return "~" * (job.cost_basis == "estimate") + format_money(job.cost)


def _cost_with_basis(job: JobRecord) -> str | None:
    if job.cost is None:
        return None
    is_mixed = 0 < job.estimated < job.cost
    basis = f"{format_money(job.estimated)} by estimate" if is_mixed else job.cost_basis
    words = [format_money(job.cost), not job.receipt and "so far", basis and f"({basis})"]
    return " ".join(word for word in words if word)


def _state(job: JobRecord) -> Cell:
    remarks = {
        "asked to stop": job.is_stopping,
        "parked": job.is_parked,
        "asks": job.asks,
        "answered": job.reply,
    }
    said = "".join(f" ({words})" for words, holds in remarks.items() if holds)
    return job.state + said, STATE_STYLES.get(job.state, "")


def _gist(job: JobRecord) -> str:
    said = job.receipt and (job.receipt.error or job.receipt.summary)
    return one_line(job.title, 50) + (f" → {one_line(said, 60)}" if said else "")


def _next_step(job: JobRecord) -> str:
    if job.question:
        return f"`lowtide reply {job.id} TEXT`"
    if job.has_session:
        return f"`lowtide reply {job.id} TEXT` to go on, or `lowtide retry {job.id}`"
    return f"`lowtide retry {job.id}`, or `lowtide resolve {job.id} --as succeeded|failed`"


def _review_step(job: JobRecord) -> str:
    return f"`lowtide diff {job.id}`, then `keep` or `drop`"


def _replayed(job: JobRecord) -> str | None:
    calls, saved = count_of(job.replayed, "call"), format_money(job.replay_saved)
    return f"{calls}, which saved {saved}" if job.replayed else None


def _history(job: JobRecord, now: datetime) -> str | None:
    """None for a job that ran once, since the other lines already describe that run."""
    if len(job.history) < (2 if job.receipt else 1):
        return None
    return "\n".join(f"{when(entry.at, now)}: {entry.describe()}" for entry in job.history)


def _facts(job: JobRecord, now: datetime) -> list[list[Cell]]:
    facts: list[list[Cell]] = [
        ["id", job.id],
        ["title", job.title],
        ["state", _state(job)],
        ["summary", job.receipt.summary if job.receipt else None],
        ["parked by" if job.is_parked else "error", None if job.question else job.last_error],
        ["replies to", job.replies_to],
        ["goes on as", job.reply],
        ["key", job.key],
        ["batch", job.batch],
        ["handler", job.handler],
        ["provider", job.provider],
        ["account", job.account if job.account != "default" else None],
        ["tenant", job.tenant if job.tenant != "default" else None],
        ["priority", str(job.priority or "")],
        ["metadata", json.dumps(job.metadata, ensure_ascii=False) if job.metadata else None],
        ["attempts", str(job.attempts)],
        ["added", when(job.created_at, now)],
        ["due", when(job.due_at, now)],
        ["deadline", when(job.deadline, now)],
        ["started", when(job.started_at, now)],
        ["silent for", format_duration(abs(now - job.heard_at)) if job.heard_at else None],
        ["worker", job.worker],
        ["remote id", None if job.remote is None else str(job.remote)],
    ]
    if receipt := job.receipt:
        facts += [
            ["ended", when(receipt.ended_at, now)],
            ["took", None if receipt.duration is None else format_duration(receipt.duration)],
        ]
    facts += [
        ["cost", _cost_with_basis(job)],
        ["saved", f"{format_money(job.saved)} by waiting" if job.saved else None],
        ["tokens", f"{job.tokens:,}" if job.tokens else None],
        ["calls", f"{job.calls:,}" if job.calls else None],
        ["replayed", _replayed(job)],
    ]
    facts += [["history", _history(job, now)], ["version", job.version]]
    if not receipt:
        facts += [["workspace", job.workspace], ["branch", job.branch]]
    if receipt:
        for name, value in receipt.details.items():
            lines = value if isinstance(value, list) else [value]
            facts.append([name.replace("_", " "), "\n".join(map(str, lines))])
        facts.append(["review", _review_step(job) if job.review == "open" else job.review])
        facts.append(["next", _next_step(job) if receipt.needs_person else None])
    elif job.state == "waiting":
        facts.append(["next", f"`lowtide why {job.id}`"])
    return facts
