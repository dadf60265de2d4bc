"""A job's link costs nothing until it is used, and is good only while that job runs."""

from contextlib import closing

import pytest

from lowtide.base.errors import LowtideError
from lowtide.jobs.in_job.link import LoopbackLink
from lowtide.jobs.meter.meter import Meter
from lowtide.jobs.model.outcome import Happened
from lowtide.jobs.running.job import RunningJob, Shared


def test_the_first_request_opens_the_meter_and_the_end_of_the_job_shuts_the_link(fleet, store):
    fleet.apply()
    job_id = fleet.add()
    with closing(Meter(store)) as meter:
        job = RunningJob(*fleet.claim(), Shared(store, None, meter))
        assert job.link == ""
        job.allow_spending()
        link = LoopbackLink(job.link)
        assert job.meter is None
        assert link.ask("job")["id"] == job_id
        assert job.meter

        job.end(Happened("succeeded"))
        with pytest.raises(LowtideError, match="The job is over"):
            link.ask("job")
