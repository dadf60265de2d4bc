"""Finding jobs, and adding one."""

from typing import cast

from fastapi import APIRouter, Response

from lowtide.base.errors import UsageError
from lowtide.jobs.query.records import NEEDS_PERSON, STATES
from lowtide.service.jobs import Page
from lowtide.service.selectors import SELECTORS, Selectors
from lowtide.web.pages.visit import Visiting

_PAGE = 50

router = APIRouter()


@router.get("/jobs")
def jobs_page(visit: Visiting) -> Response:
    where = {name: text for name in SELECTORS if (text := visit.query.get(name, "").strip())}
    page, problem = Page([], None), None
    try:
        page = visit.service.jobs.page(cast(Selectors, where), _PAGE, visit.query.get("cursor"))
    except UsageError as error:
        problem = str(error)  # It is shown under the form, where it can be put right.
    return visit.show(
        "jobs.html",
        where=where,
        page=page,
        waits=visit.waits(job.id for job in page.jobs if job.state == "waiting"),
        problem=problem,
        states=[NEEDS_PERSON, *STATES],
        providers=sorted(visit.policy.provider_names) if visit.policy else [],
        handlers=sorted(visit.policy.handlers) if visit.policy else [],
    )


@router.get("/add")
def add_page(visit: Visiting) -> Response:
    return visit.show("add.html", handlers=visit.policy.handlers if visit.policy else {})
