"""`lowtide report`"""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Annotated

import typer

from lowtide.admission.spending import tiers_in_words
from lowtide.base.errors import UsageError
from lowtide.base.text import count_of, counted, one_line
from lowtide.base.units import format_money
from lowtide.cli.context import AsJson, open_service
from lowtide.cli.fleet.morning import branch_lines, todo_lines
from lowtide.cli.output import complain, harmless, print_json, say, when
from lowtide.dispatcher.receipts.delivery import DeliveryError, Message
from lowtide.dispatcher.receipts.digest import Write, digest_message
from lowtide.dispatcher.receipts.notify import NotifyDestination, notify_destinations
from lowtide.host.settings import Settings, load_settings
from lowtide.jobs.query.records import STATES, JobRecord
from lowtide.service import Service
from lowtide.service.report import (
    DEFAULT_SINCE,
    Report,
    Total,
    change_of,
    make_report,
    report_between,
    report_view,
)
from lowtide.store import Store


def report(
    since: Annotated[
        str, typer.Option(metavar="D|TIME", help='A duration like "12h", or a time like "18:00".')
    ] = DEFAULT_SINCE,
    send: Annotated[
        bool, typer.Option("--send", help="Also send it to each notification URL.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Tell what ran, what it cost, and what needs you."""
    settings = load_settings()
    destinations = notify_destinations(settings.dispatcher.receipts) if send else []
    if send and not destinations:
        raise UsageError('There is nobody to send it to. Set notify = ["URL"] under [receipts].')
    service = open_service(settings)
    made = make_report(service, since, service.zone())
    if as_json:
        print_json(report_view(made))
    else:
        say("\n".join(report_lines(made)))
    if [destination for destination in destinations if not _send(made, destination)]:
        raise typer.Exit(1)


def digest_writer(settings: Settings, store: Store) -> Write:
    service = Service(store, settings.policy)

    def write(start: datetime, end: datetime) -> Message | None:
        made = report_between(service, start, end)
        return _as_message(made) if made.total.states or made.needs_you else None

    return write


def _send(made: Report, destination: NotifyDestination) -> bool:
    try:
        destination.send(_as_message(made))
    except DeliveryError as error:
        complain(f"{destination.name}: {error}")
        return False
    complain(f"{destination.name}: sent")
    return True


def _as_message(made: Report) -> Message:
    # The word "job" is in every message, since a Feishu bot may be protected by it.
    title = f"{count_of(made.total.states.total(), 'job')} ended"
    title += "; something needs you" if made.needs_you else ""
    text = harmless("\n".join(report_lines(made)))
    return digest_message(title, text, needs_person=bool(made.needs_you))


def report_lines(made: Report, *, is_brief: bool = False) -> Iterator[str]:
    """Plain lines, which suit a chat too. A brief report has no words of jobs or of people."""
    ended = made.total.states.total()
    figures = _figures(made.total) if ended else "no job ended"
    yield f"Since {when(made.since, made.until)}: {figures}."
    if len(made.providers) > 1:
        yield from (f"  {name}: {_figures(total)}" for name, total in made.providers.items())
    if made.kept_since:
        yield f"Jobs that ended before {when(made.kept_since, made.until)} may be forgotten."
        yield "`lowtide spend` has all that was spent."
    if any(made.under_way.values()):
        yield f"Now: {count_states(made.under_way)}."

    if needs := [need for need in made.needs_you if not need.is_review]:
        yield "\nNeeds you"
    elif not made.needs_you:
        yield "Nothing needs you."
    for need in needs:
        yield f"  {need.what}" + (f": {need.detail}" if need.detail and not is_brief else "")
        yield from (f"    {command}" for command in (need.next, *need.then))

    yield from branch_lines(made.branches, is_brief=is_brief)
    yield from () if is_brief else todo_lines(made.todos)

    if made.parked:
        yield "\nParked"
    for job in made.parked:
        told = f": {one_line(job.title, 60)} → {one_line(job.last_error, 120)}"
        spent = f", {format_money(job.cost)} so far" if job.cost else ""
        yield f"  job {job.id} goes on by itself{spent}" + told * (not is_brief)
        yield f"    lowtide why {job.id}"

    named = {need.job_id for need in made.needs_you} | {it.job_id for it in made.branches}
    if not is_brief and (others := [job for job in made.latest if job.id not in named]):
        yield "\nEnded"
        yield from map(_job_line, others)
        is_all = ended == len(made.latest)
        yield "    lowtide show ID" if is_all else "  and more\n    lowtide list --all"


def count_states(by_state: Mapping[str, int]) -> str:
    return counted({state: by_state.get(state, 0) for state in (*STATES, "asked")})


def _figures(total: Total) -> str:
    unpriced = f", without {count_of(total.unpriced, 'job')} of unknown cost" * (total.unpriced > 0)
    estimated = f" ({format_money(total.estimated)} by estimate)" if total.estimated else ""
    saved = f"; waiting saved {format_money(total.saved)}" if total.saved else ""
    tiers = f"; by tier {words}" if (words := tiers_in_words(total.tiers)) else ""
    cost = f"cost {format_money(total.cost)}{estimated}{unpriced}"
    return f"{count_states(total.outcomes())}; {cost}{tiers}{saved}"


def _job_line(job: JobRecord) -> str:
    assert job.receipt
    about = "about " if job.receipt.cost_basis == "estimate" else ""
    cost = "" if job.receipt.cost is None else f", {about}{format_money(job.receipt.cost)}"
    said = one_line(job.question or job.receipt.error or job.receipt.summary, 80)
    # A reply goes on with the branch, so its line tells of the change.
    after = f"goes on as job {job.reply}" if job.reply else change_of(job)
    state = "asked" if job.question and job.state == "failed" else job.state
    told = f"{one_line(job.title, 60)}{said and f' → {said}'}{after and f' ({after})'}"
    return f"  {job.id} {state}{cost}: {told}"
