"""Finding jobs, and adding one."""

from functools import partial
from typing import cast

from fastapi import APIRouter, Response

from lowtide.base.errors import UsageError
from lowtide.jobs.query.records import NEEDS_PERSON, STATES, JobRecord
from lowtide.service.jobs import Page
from lowtide.service.selectors import SELECTORS, Selectors
from lowtide.web.pages.visit import Visiting

_PAGE = 50
_MOST_COUNTED = 1000  # To count a selection, each of its jobs has to be read.

router = APIRouter()


@router.get("/jobs")
def jobs_page(visit: Visiting) -> Response:
    where = {name: text for name in SELECTORS if (text := visit.query.get(name, "").strip())}
    find, cursor = (
        partial(visit.service.jobs.page, cast(Selectors, where)),
        visit.query.get("cursor"),
    )
    page = counted = Page([], None)
    problem = None
    try:
        page = find(_PAGE, cursor)
        counted = find(_MOST_COUNTED) if cursor or page.cursor else page
    except UsageError as error:
        problem = str(error)  # It is shown under the form, where it can be put right.
    return visit.show(
        "jobs.html",
        where=where,
        page=page,
        counted=counted,
        may_retry=counted.cursor
        or any(_may_retry(job, where.get("state")) for job in counted.jobs),
        waits=visit.waits(job.id for job in page.jobs if job.state == "waiting"),
        problem=problem,
        states=[NEEDS_PERSON, *STATES],
        providers=sorted(visit.policy.provider_names) if visit.policy else [],
        handlers=sorted(visit.policy.handlers) if visit.policy else [],
    )


def _may_retry(job: JobRecord, state: str | None) -> bool:
    """Only whether to offer it. The service counts the jobs before the person is asked."""
    is_seen_to = job.reply or (job.asks and state != NEEDS_PERSON)
    return not is_seen_to and (job.state == "failed" or bool(state))


@router.get("/add")
def add_page(visit: Visiting) -> Response:
    return visit.show("add.html", handlers=visit.policy.handlers if visit.policy else {})
