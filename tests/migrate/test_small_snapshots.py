"""The small snapshots have one job in each state, named after it."""

from decimal import Decimal

import pytest
from rq.job import Job
from rq.serializers import JSONSerializer

from lowtide.admission.scope import Scope
from lowtide.dispatcher.todos.ledger import Ledger
from lowtide.jobs.control import control
from lowtide.jobs.control.resume import resume
from lowtide.jobs.model import payload
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.events import Ended, read_events
from lowtide.jobs.query.records import ENDED, STATES, fetch_with_result
from lowtide.jobs.query.selection import list_jobs
from lowtide.jobs.upkeep.repair import Checked, check_books
from lowtide.jobs.worker.claims import Claimer
from lowtide.jobs.worker.settlement import settle_call
from lowtide.service import Service


@pytest.fixture(params=["format-1", "format-2"])
def owed(request, fleet, load, migrate):
    """The outcome that a worker still has on its disk."""
    fleet.claimer = Claimer("a newer worker")
    head = load(request.param)
    migrate()
    return head["outcome"]


def test_the_selectors_find_every_job_and_the_counters_agree(owed, store):
    jobs = Service(store, FleetPolicy()).jobs
    asked = [{"tenant": "acme"}, {"search": "status 3"}, {"handler": "echo", "state": "failed"}]
    found = [[job.id for job in jobs.page(selectors, None).jobs] for selectors in asked]
    assert found == [["paused"], ["failed"], ["failed"]]
    assert check_books(store) == Checked([], [], [])


def test_everything_reads_as_it_was_stored(owed, fleet, store):
    states = {state: state for state in STATES} | {"paused": "waiting", "delayed": "waiting"}
    assert {job.id: job.state for job in list_jobs(store)} == states
    receipts = {e.receipt.job_id: e.receipt for e in read_events(store) if isinstance(e, Ended)}
    assert receipts == {state: fleet.job(state).receipt for state in ENDED}
    assert receipts["succeeded"].cost == Decimal("0.25")
    assert receipts["failed"].error == "exit status 3"
    assert fetch_with_result(store, "succeeded")[1] == {"pages": 3}
    assert Job.fetch("succeeded", store.redis, JSONSerializer).return_value() == {"pages": 3}
    assert fleet.job("tracking").remote == "task-9"
    assert "unpaid" in fleet.why("paused")["paused"].detail

    provider = fleet.provider()
    assert (provider.running, provider.tracking, provider.waiting) == (1, 1, 3)
    assert (provider.spending[0].spent, provider.spending[0].reserved) == (Decimal("2.25"), 2)
    assert provider.peak_changes_at.hour == 22
    assert Ledger.read(store, "todo", "todo.md").entries["waiting"].task_id == "t1"


def test_every_job_goes_on_and_none_runs_twice(owed, fleet, store):
    assert fleet.add(target="echo", args=["正文"], key="doc-17") == "succeeded"
    assert store.run(*settle_call([owed])) == ["succeeded"]
    control.retry(store, "failed")
    resume(store, Scope.of(tenant="acme"))
    fleet.pass_time(61)

    claims = {claim.job_id: claim for claim in fleet.claim()}
    assert claims.keys() == {"waiting", "paused", "delayed", "failed", "tracking"}
    assert [job_id for job_id, claim in claims.items() if claim.is_poll] == ["tracking"]
    assert payload.decode(claims["waiting"].payload).args == ["正文"]
    assert claims["waiting"].policy.handlers["echo"].argv == ("cat",)
    assert {fleet.settle(claim) for claim in claims.values()} == {"succeeded"}
    assert fleet.job("running").state == "unknown"
    assert [key for key in fleet.leaks() if not key.startswith("lowtide:source")] == []
