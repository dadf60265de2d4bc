"""`lowtide cancel`, `retry`, `resolve`, `edit` and `correct`"""

import sys
from collections import Counter
from collections.abc import Container, Sequence
from typing import Annotated, Literal, Unpack

import typer

from lowtide.base.errors import LowtideError, UsageError
from lowtide.base.text import count_of, counted
from lowtide.base.units import format_money
from lowtide.cli.context import AsJson, JobId, open_service
from lowtide.cli.jobs.options import with_selectors
from lowtide.cli.output import complain, print_json, say
from lowtide.cli.progress import progress_bar
from lowtide.jobs.control.control import UNSEEN, Edit, Seen
from lowtide.jobs.query.records import JobRecord
from lowtide.service.changes import Change
from lowtide.service.deletion import Deletion
from lowtide.service.selectors import Selectors
from lowtide.service.views import job_view, plain

IfState = Annotated[str | None, typer.Option(help="Do nothing unless it is still in this state.")]
IfVersion = Annotated[
    str | None, typer.Option(help="Do nothing unless it still has this version, from `show`.")
]
OneId = Annotated[
    str | None, typer.Argument(metavar="[ID]", help="One job's id; or else select many.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say how many jobs it would change.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Change many jobs without asking.")]

_ASKED_TO_STOP = (
    "was asked to stop. Its worker runs functions in threads, where an async one ends now, and a "
    "plain one runs on unless it looks at current_job().is_canceled"
)
_UNANSWERED = ["Its question stays unanswered."]
_IF_AWAITED = {
    "succeeded": "Jobs that were added to run after {} may start, and spend.",
    "failed": "Jobs that were added to run after {} go on waiting, unless they have --run-anyway.",
}


@with_selectors
def cancel(
    job_id: OneId = None,
    if_state: IfState = None,
    if_version: IfVersion = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
    **selectors: Unpack[Selectors],
) -> None:
    """End waiting jobs, or stop those that are under way."""
    seen = _check_target(job_id, selectors, Seen(if_state, if_version), dry_run)
    if job_id is None:
        change = open_service().changes.cancel(selectors)
        return change_many(change, "cancel", "Canceled", dry_run, yes, as_json)
    jobs = open_service().jobs
    job = jobs.cancel(job_id, seen)
    news = "is being stopped" if job.is_stopping else "is canceled"
    if job.receipt and job.state != "canceled":
        news = f"had ended as {job.state}; what was left of its children is canceled"
    news = _ASKED_TO_STOP if jobs.may_run_on(job) else news
    if job.is_awaited and (job.is_stopping or job.state == "canceled"):
        news += ". Any job that waits for it is canceled too"
    return _report(job, news, as_json)


@with_selectors
def retry(
    job_id: OneId = None,
    template: Annotated[
        str | None, typer.Option(metavar="TEXT", help="With --batch: make each row's text anew.")
    ] = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Forget the answers that it has paid for, and ask anew.")
    ] = False,
    if_state: IfState = None,
    if_version: IfVersion = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
    **selectors: Unpack[Selectors],
) -> None:
    """Run jobs again that ended without success. Of many: the failed, unless --state says."""
    seen = _check_target(job_id, selectors, Seen(if_state, if_version), dry_run)
    if job_id is None or template is not None:
        change = open_service().changes.retry(selectors, fresh=fresh, template=template)
        effects = _effects_of_retry(+Counter(change.states), fresh or template is not None)
        return change_many(change, "retry", "Retried", dry_run, yes, as_json, effects)
    jobs = open_service().jobs
    before = jobs.read(job_id)
    job = jobs.retry(job_id, seen, fresh=fresh)
    effects = _effects_of_retry([before.state], fresh) + _UNANSWERED * before.asks
    note = job.history[-1].note if job.history else None
    return _report(
        job, "waits for another run" + (f", and {note}" if note else ""), as_json, effects
    )


def _effects_of_retry(states: Container[str], fresh: bool) -> list[str]:
    paid = "every call" if fresh else "all but the answers in its journal"
    effects = [f"A retry pays anew for {paid}."]
    if "unknown" in states:
        effects.append("An unknown job may have run already, so this may pay twice.")
    if "canceled" in states:
        effects.append("A canceled job may start at once, whatever start time it had.")
    return effects


@with_selectors
def resolve(
    job_id: OneId = None,
    outcome: Annotated[
        Literal["succeeded", "failed"] | None, typer.Option("--as", help="How it really ended.")
    ] = None,
    remote_id: Annotated[
        str | None, typer.Option(help="The provider's id for it, to go on polling.")
    ] = None,
    if_state: IfState = None,
    if_version: IfVersion = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
    **selectors: Unpack[Selectors],
) -> None:
    """Decide about jobs that are unknown, or that failed and need a person."""
    seen = _check_target(job_id, selectors, Seen(if_state, if_version), dry_run)
    if outcome is None and remote_id is None:
        raise UsageError("Give one of --as succeeded, --as failed and --remote-id ID.")
    if job_id is not None:
        jobs = open_service().jobs
        before = jobs.read(job_id)
        job = jobs.resolve(job_id, outcome, remote_id, seen)
        effects = [_IF_AWAITED[outcome].format("it")] if outcome and before.is_awaited else []
        return _report(job, f"is now {job.state}", as_json, effects + _UNANSWERED * before.asks)
    if outcome is None or remote_id is not None:
        raise UsageError("A remote id belongs to one job, so give that job's id.")
    change = open_service().changes.resolve(selectors, outcome)
    effects = [_IF_AWAITED[outcome].format("one"), "An agent's question stays unanswered."]
    return change_many(change, "resolve", "Resolved", dry_run, yes, as_json, effects)


@with_selectors
def edit(
    job_id: OneId = None,
    priority: Annotated[int | None, typer.Option(metavar="N", help="Higher goes first.")] = None,
    to: Annotated[str | None, typer.Option(metavar="HANDLER", help="Give it to this one.")] = None,
    max_cost: Annotated[
        str | None, typer.Option(metavar="AMOUNT", help="Stop it, with its children, at this cost.")
    ] = None,
    allow_peak: Annotated[bool | None, typer.Option(help="Start in a peak too.")] = None,
    if_version: IfVersion = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: AsJson = False,
    **selectors: Unpack[Selectors],
) -> None:
    """Change waiting jobs. Each keeps its place in line."""
    seen = _check_target(job_id, selectors, Seen(if_version=if_version), dry_run)
    changes = Edit(priority, to, max_cost, allow_peak)
    if job_id is None:
        change = open_service().changes.edit(selectors, changes)
        return change_many(change, "edit", "Edited", dry_run, yes, as_json)
    job = open_service().jobs.edit(job_id, changes, seen)
    return _report(job, f"is edited: {job.history[-1].note}", as_json)


def correct(
    job_id: JobId,
    cost: Annotated[str | None, typer.Option(help="What all its runs really cost.")] = None,
    tokens: Annotated[int | None, typer.Option(help="The tokens that they really used.")] = None,
    reason: Annotated[str, typer.Option(help="For the audit log.")] = "",
    if_version: IfVersion = None,
    as_json: AsJson = False,
) -> None:
    """Replace a job's wrong charge, in budgets and usage alike."""
    job = open_service().jobs.correct(job_id, cost, tokens, reason, Seen(if_version=if_version))
    news = f"is corrected: {job.history[-1].note}"
    if cost is None and job.cost:
        news += f". Its cost stays {format_money(job.cost)}; --cost changes that"
    _report(job, news, as_json)


def _report(job: JobRecord, news: str, as_json: bool, effects: Sequence[str] = ()) -> None:
    if as_json:
        print_json(job_view(job))
    else:
        say("\n".join([f"Job {job.id} {news}.", *effects]))


def _check_target(job_id: str | None, selectors: Selectors, seen: Seen, dry_run: bool) -> Seen:
    if job_id is not None and (dry_run or any(value is not None for value in selectors.values())):
        raise UsageError("Selectors and --dry-run are for many jobs. Leave out them or the id.")
    if job_id is None and seen != UNSEEN:
        raise UsageError("--if-state and --if-version are for one job, so give its id.")
    return seen


def change_many(
    change: Change | Deletion,
    verb: str,
    past: str,
    dry_run: bool,
    yes: bool,
    as_json: bool,
    effects: Sequence[str] = (),
) -> None:
    jobs = f"{count_of(change.count, 'job')} ({counted(change.states)})"
    if change.count and effects and not as_json:
        complain("\n".join(effects))  # before the question, and before anything is done
    if change.count and not (dry_run or yes):
        if not sys.stdin.isatty():
            raise UsageError(f"This would {verb} {jobs}. Nothing was done: add --yes to do it.")
        if not typer.confirm(f"{verb.capitalize()} {jobs}?", err=True):
            raise LowtideError("Nothing was done.")
    with progress_bar(verb.capitalize(), change.count) as bar:
        try:
            done = change.make(dry_run=dry_run, on_progress=bar.advance)
        except (KeyboardInterrupt, LowtideError):
            complain(f"Stopped after about {bar.done:,} of {jobs}.")
            raise
    if as_json:
        print_json(plain(done))
    elif not done.matched:
        say(f"No job to {verb} matches.")
    elif dry_run:
        say(f"This would {verb} {jobs}.")
    else:
        left = done.matched - done.changed
        rest = f"; {left:,} had changed meanwhile, and were left alone" if left else ""
        say(f"{past} {count_of(done.changed, 'job')}{rest}.")
