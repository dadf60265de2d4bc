"""What every view starts from."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from operator import itemgetter
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import Depends, Request, Response

from lowtide.admission.reasons import Reason
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.records import ENDED, JobRecord, NoSuchJob
from lowtide.service import Service
from lowtide.web.guard import Served
from lowtide.web.pages.glance import REST_FACTOR
from lowtide.web.rendering import render

MOST_SHOWN = 64 * 1024  # of each long text, unless the whole is asked for


@dataclass(frozen=True)
class Visit:
    service: Service
    policy: FleetPolicy | None
    now: datetime
    path: str
    query: dict[str, str]
    _began: float = field(default_factory=time.monotonic)

    @property
    def zone(self) -> tzinfo:
        return self.policy.zone if self.policy else UTC

    def address(self, **changes: object) -> str:
        """The address of this view with those parameters changed. None removes one."""
        query = urlencode({k: v for k, v in (self.query | changes).items() if v is not None})
        return f"{self.path}?{query}" if query else self.path

    def last_ended(self, most: int, batch: str | None = None) -> list[JobRecord]:
        pages = (self.service.jobs.page({"state": state, "batch": batch}, most) for state in ENDED)
        ends = [(job.receipt.issued_at, job) for page in pages for job in page.jobs if job.receipt]
        return [job for _, job in sorted(ends, key=itemgetter(0), reverse=True)[:most]]

    def waits(self, job_ids: Iterable[str | None]) -> dict[str, Reason]:
        """The weightiest reason of each of those jobs that waits."""
        found = {}
        for job_id in filter(None, job_ids):
            with suppress(NoSuchJob):
                why = self.service.jobs.why(job_id)
                if why.job.state == "waiting" and why.reasons:
                    found[job_id] = why.reasons[0]
        return found

    def every(self, seconds: int) -> int:
        """How often to renew a view that may be slow, so that it leaves Redis to the workers."""
        return max(seconds, round(REST_FACTOR * (time.monotonic() - self._began)))

    def show(self, template: str, **values: Any) -> Response:
        return render(template, zone=self.zone, **{"now": self.now, "visit": self, **values})


def _visit(service: Served, request: Request) -> Visit:
    policy = service.fleet.policy()  # This refuses a tenant, so no view can forget to.
    query = {name: value for name, value in request.query_params.items() if value}
    query.pop("token", None)
    return Visit(service, policy, service.store.now(), request.url.path, query)


Visiting = Annotated[Visit, Depends(_visit)]
