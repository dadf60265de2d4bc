"""The first view: what needs a person, how the night went, and what may start now."""

from typing import Literal, get_args

from fastapi import APIRouter, Response

from lowtide.admission.scope import Scope, is_pausable
from lowtide.jobs.query.records import NEEDS_PERSON, JobRecord
from lowtide.service import Service
from lowtide.service.needs import of_dispatcher, of_fleet
from lowtide.web.pages import peak_chart
from lowtide.web.pages.glance import Glance
from lowtide.web.pages.providers import provider_rows
from lowtide.web.pages.visit import Visiting

Period = Literal["12h", "24h", "7d"]

_MOST_ROWS = 6
_MISSED_POLLS = 3  # and at least a minute, before a source counts as stale


def routes() -> APIRouter:
    router = APIRouter()
    glances = {period: Glance(period) for period in get_args(Period)}

    @router.get("/")
    def overview(visit: Visiting, since: Period = "24h") -> Response:
        service = visit.service
        # The status comes first, so that a sweep that is due does not make the report late.
        status, health = service.fleet.status()
        report = glances[since].read(service, visit.zone)
        rows = provider_rows(service, status, visit.policy)
        in_rows = {row.scope for row in rows}
        pauses = {pause.scope: pause for pause in status.pauses if is_pausable(pause.scope)}
        holds = {Scope.parse(hold.scope or ""): hold for hold in status.holds}
        stale = {
            source.name
            for source in health.sources
            if (status.now - source.last_poll).total_seconds()
            > max(60, _MISSED_POLLS * source.interval.total_seconds())
        }
        running = service.jobs.read_many([job.id for job in status.running])
        others = [*service.jobs.parked(), *_latest(service, "tracking", "waiting")]
        open_jobs = list({job.id: job for job in running + others}.values())[:_MOST_ROWS]
        return visit.show(
            "overview.html",
            now=status.now,
            status=status,
            health=health,
            report=report,
            since=since,
            periods=get_args(Period),
            needs=[*of_fleet(service, status), *of_dispatcher(health, status.now)],
            resumable={scope.resume_command: scope for scope in [*pauses, *holds, *in_rows]},
            stale_sources=stale,
            pauses=pauses,
            holds=holds,
            everything=Scope.of(),
            other_scopes=[scope for scope in {**pauses, **holds} if scope not in in_rows],
            rows=rows,
            ticks=peak_chart.ticks(visit.zone, status.now),
            needs_person=_latest(service, NEEDS_PERSON),
            stalled=[batch for batch, _ in service.batches.out_of_budget()],
            unreviewed=service.review.waiting(),
            open_jobs=open_jobs,
            waits=visit.waits(job.id for job in open_jobs if job.state == "waiting"),
            ended=visit.last_ended(_MOST_ROWS),
        )

    return router


def _latest(service: Service, *states: str) -> list[JobRecord]:
    return [job for state in states for job in service.jobs.page({"state": state}, _MOST_ROWS).jobs]
