"""This version goes on from what every storage format left in Redis."""

from decimal import Decimal

import pytest
from rq.job import Job
from rq.serializers import JSONSerializer

from lowtide.admission.scope import Scope
from lowtide.dispatcher.todos.ledger import Ledger
from lowtide.jobs.control import control
from lowtide.jobs.control.resume import resume
from lowtide.jobs.model import payload
from lowtide.jobs.policy.fleet import FleetPolicy, apply, read_applied
from lowtide.jobs.query.events import Ended, read_events
from lowtide.jobs.query.records import ENDED, STATES, fetch_with_result
from lowtide.jobs.query.selection import list_jobs
from lowtide.jobs.worker.claims import Claimer
from lowtide.jobs.worker.settlement import settle_call
from lowtide.service import Service
from lowtide.store import keys
from tests.compatibility.formats import FOLDER, restore


@pytest.fixture(params=sorted(FOLDER.iterdir()), ids=lambda path: path.stem)
def owed(request, fleet, store, clock):
    fleet.claimer = Claimer("a newer worker")
    return restore(request.param, store.redis, clock)


def test_the_present_format_has_a_snapshot(fleet, store):
    fleet.apply()
    assert (FOLDER / f"format-{int(store.redis.get('lowtide:format'))}.jsonl").exists()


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


def test_the_selectors_find_jobs_of_the_first_format_before_and_after_an_apply(fleet, store, clock):
    restore(FOLDER / "format-1.jsonl", store.redis, clock)
    jobs = Service(store, FleetPolicy()).jobs

    def selected():
        asked = [{"tenant": "acme"}, {"search": "status 3"}, {"handler": "echo", "state": "failed"}]
        return [[job.id for job in jobs.page(selectors, None).jobs] for selectors in asked]

    assert selected() == [["paused"], ["failed"], ["failed"]]
    fleet.pass_time(61)  # Its worker is gone by then, so the format is raised.
    apply(store, read_applied(store).policy)
    fleet.sweeper.catch_up()
    assert store.redis.zcard(f"{keys.INDEX}waiting tenant acme") == 1
    assert selected() == [["paused"], ["failed"], ["failed"]]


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
