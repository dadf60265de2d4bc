"""The morning after: what ran, what it cost, and what needs a person."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from decimal import Decimal
from itertools import islice

from lowtide.admission.spending import tiers_of_job
from lowtide.base.text import count_of, one_line
from lowtide.jobs.query.records import ENDED, NEEDS_PERSON, Fields, JobRecord, to_record
from lowtide.jobs.query.selection import Selection, select
from lowtide.jobs.upkeep.sweep import sweep_if_nobody_does
from lowtide.service import Service
from lowtide.service.morning import Branch, LeftTodo, branches_of, todos_left
from lowtide.service.needs import Need, of_batches, of_dispatcher, of_fleet
from lowtide.service.selectors import parse_since
from lowtide.service.views import job_view, plain

DEFAULT_SINCE = "24h"
MOST_LISTED = 20  # in each list of jobs

_QUESTION_LENGTH = 500
_UNDER_WAY = ("waiting", "running", "tracking")


@dataclass
class Total:
    states: Counter[str] = field(default_factory=Counter)
    asked: int = 0  # of the failed, those that ended with a question and were not given up
    cost: Decimal = Decimal(0)
    estimated: Decimal = Decimal(0)  # the part of that which rests on estimates
    saved: Decimal = Decimal(0)  # by the cheap hours and the cheaper tiers
    unpriced: int = 0  # jobs that ran with neither an estimate nor a reported cost
    tiers: dict[str, Decimal] = field(default_factory=dict)  # the cost at each

    def add(self, job: JobRecord, charges: str) -> None:
        assert job.receipt
        for tier, cost in tiers_of_job(charges):
            self.tiers[tier] = self.tiers.get(tier, 0) + cost
        self.states[job.state] += 1
        self.asked += job.state == "failed" and bool(job.question) and not _has_failed(job)
        self.cost += job.receipt.cost or 0
        self.estimated += job.estimated
        self.saved += job.saved
        self.unpriced += job.receipt.cost is None and job.attempts > 0

    def outcomes(self) -> Counter[str]:
        """The states as a person counts them, to whom a question is no failure."""
        return self.states - Counter(failed=self.asked) + Counter(asked=self.asked)


def _has_failed(job: JobRecord) -> bool:
    is_seen_to = job.reply or job.review in ("kept", "dropped")
    return job.state in ("failed", "expired") and not (job.needs_person or is_seen_to)


@dataclass(frozen=True)
class Report:
    since: datetime
    until: datetime
    kept_since: datetime | None  # set if jobs that ended before this may be forgotten
    total: Total  # of the jobs that ended in that time, each with all that it cost
    providers: dict[str, Total]
    latest: list[JobRecord]
    under_way: dict[str, int]  # now, by state
    needs_you: list[Need]  # now, however long ago it began
    branches: list[Branch]  # that wait for a review
    todos: list[LeftTodo]
    parked: list[JobRecord]  # now; they go on by themselves
    failures: int  # failed or expired jobs that need no decision, and got no reply or review
    last_failure: JobRecord | None


def make_report(service: Service, since: str | None, zone: tzinfo) -> Report:
    """A tenant's covers its own jobs, and nothing of the fleet."""
    return report_between(service, parse_since(since or DEFAULT_SINCE, zone, service.store.now()))


def report_between(service: Service, start: datetime, end: datetime | None = None) -> Report:
    """Of the jobs that ended from `start` on, and before `end`."""
    sweep_if_nobody_does(service.store)
    now = service.store.now()
    total, providers = Total(), defaultdict[str, Total](Total)
    latest, failed = list[JobRecord](), list[JobRecord]()
    found, earliest = Counter[str](), dict[str, datetime]()  # by state
    failures = 0
    for job, fields in _with_fields(service, *ENDED, since=start):
        found[job.state] += 1
        earliest[job.state] = job.receipt.ended_at if job.receipt else now
        if end and job.receipt and job.receipt.ended_at >= end:
            continue
        total.add(job, charges := fields.get("lt_charges", ""))
        providers[job.provider].add(job, charges)
        if len(latest) < MOST_LISTED:
            latest.append(job)
        has_failed = _has_failed(job)
        failures += has_failed
        if has_failed and len(failed) <= MOST_LISTED:
            failed.append(job)
    undecided = list(islice(_visible(service, NEEDS_PERSON), MOST_LISTED + 1))
    needs = [*_of_jobs(undecided, NEEDS_PERSON), *_of_jobs(failed, "failed")]

    kept_since, to_review, todos = None, list[Branch](), list[LeftTodo]()
    if service.caller.is_operator:
        status, health = service.fleet.status()
        named = {need.job_id for need in needs}
        unreviewed, policy = service.review.waiting(), service.fleet.policy()
        to_review = branches_of(unreviewed, policy.handlers if policy else {})
        todos = todos_left(service.store, health.sources)
        needs += _of_branches([job for job in unreviewed if job.id not in named])
        needs = [
            *of_fleet(service, status),
            *of_batches(service),
            *needs,
            *of_dispatcher(health, now),
        ]
        counts = status.jobs
        if policy:
            # Where a state has reached its limit, its earlier jobs may have been dropped.
            full = (
                state
                for state in found.keys() - {"unknown"}
                if found[state] >= policy.max_ended_jobs
            )
            edge = max([now - policy.retention, *(earliest[state] for state in full)])
            kept_since = edge if start < edge else None
    else:
        counts = Counter(job.state for job in _visible(service, *_UNDER_WAY))
    under_way = {state: counts[state] for state in _UNDER_WAY}
    by_name = dict(sorted(providers.items()))
    parked = service.jobs.parked()[:MOST_LISTED]
    return Report(
        since=start,
        until=now,
        kept_since=kept_since,
        total=total,
        providers=by_name,
        latest=latest,
        under_way=under_way,
        needs_you=needs,
        branches=to_review,
        todos=todos,
        parked=parked,
        failures=failures,
        last_failure=next(iter(failed), None),
    )


def report_view(report: Report) -> dict[str, object]:
    return {
        **plain({"since": report.since, "until": report.until, "kept_since": report.kept_since}),
        **plain(report.total),
        "providers": [{"provider": name, **plain(row)} for name, row in report.providers.items()],
        "latest": [job_view(job) for job in report.latest],
        "under_way": report.under_way,
        "needs_you": plain(report.needs_you),
        "branches": plain(report.branches),
        "todos": plain(report.todos),
        "parked": [job_view(job) for job in report.parked],
    }


def change_of(job: JobRecord) -> str:
    """What an ended job has changed in its repository, and where that is now."""
    details = job.receipt.details if job.receipt else {}
    if not (job.review and job.branch):
        return ""
    where = {"open": f"on {job.branch}", "kept": f"kept on {details.get('base')}"}
    diffstat = details.get("diffstat", "unfinished work")
    return one_line(f"{details.get('repo')}: {diffstat}, {where.get(job.review, job.review)}", 300)


def _visible(service: Service, *states: str) -> Iterator[JobRecord]:
    return (job for job, _ in _with_fields(service, *states))


def _with_fields(
    service: Service, *states: str, since: datetime | None = None
) -> Iterator[tuple[JobRecord, Fields]]:
    wanted = Selection(tenant=service.caller.tenant, since=since).within(*states)
    for fields, _ in select(service.store, wanted):
        job = service.caller.view(to_record(fields))
        # An end that reached Redis late belongs to the period in which it happened.
        if not (since and job.receipt and job.receipt.issued_at < since):
            yield job, fields


def _of_jobs(jobs: list[JobRecord], kind: str) -> Iterator[Need]:
    for job in jobs[:MOST_LISTED]:
        reply = f"lowtide reply {job.id} TEXT"
        if job.state == "unknown":
            what, step = "may have run", f"lowtide resolve {job.id} --as succeeded|failed"
        elif job.asks:
            what, step = "asks", reply
        elif job.needs_person:
            what, step = "needs a decision", f"lowtide show {job.id}"
        else:
            what, step = job.state, f"lowtide retry {job.id}"
        # Going on in the session is the one step that pays for nothing twice.
        then = [reply] if job.has_session and step != reply else []
        if job.review == "open" and job.branch:
            then += _review_commands(job)
        yield Need(f"job {job.id} {what}", _detail(job), step, job.id, tuple(then))
    for job in jobs[MOST_LISTED:]:
        if kind == NEEDS_PERSON:
            yield Need("more jobs need you", "", f"lowtide list --state {kind} --all")
        else:
            yield Need(f"more jobs {job.state}", "", f"lowtide list --state {job.state} --all")


def _of_branches(jobs: list[JobRecord]) -> Iterator[Need]:
    for job in jobs[:MOST_LISTED]:
        step, *then = _review_commands(job)
        what = f"job {job.id} waits for a review"
        yield Need(what, _detail(job), step, job.id, tuple(then), is_review=True)
    if more := len(jobs[MOST_LISTED:]):
        yield Need(
            f"{count_of(more, 'more job')} to review", "", "lowtide list --all", is_review=True
        )


def _review_commands(job: JobRecord) -> list[str]:
    return [f"lowtide diff {job.id}", f"lowtide keep|drop {job.id}"]


def _detail(job: JobRecord) -> str:
    assert job.receipt
    said = one_line(job.receipt.error or job.receipt.summary, 120)
    if job.question:
        said = one_line(job.question, _QUESTION_LENGTH)
    told = " → ".join(filter(None, [one_line(job.title, 60), said]))
    return f"{told} ({change})" if (change := change_of(job)) else told
