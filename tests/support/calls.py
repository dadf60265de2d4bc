"""Sends calls and reports to the scripts by hand, in the place of a worker's meter."""

from lowtide.jobs.policy.applied import read_applied
from lowtide.store import Script

_ADMIT, _SETTLE = Script("jobs/admit_calls"), Script("jobs/settle_calls")


def admit(store, name, cost, claim=None, **fields):
    """Asks for a call whose bound is `cost`, and whose guess is half of that."""
    call = {"id": name, "line": 0, "provider": "p", "account": "default", "tenant": "default"}
    call |= {"tokens": 0, "terms": {"fixed": cost * 1e6, "guess": cost * 1e6 / 2}}
    call |= {"job": claim.job_id, "execution": claim.execution_id} if claim else {}
    request = {"revision": read_applied(store).revision, "calls": [call | fields]}
    return store.run(_ADMIT, request)["answers"][0]


def end(store, name, cost, **fields):
    ended = {"id": name, "cost": cost * 1e6, "calls": 1, "basis": "metered"}
    store.run(_SETTLE, {"ended": [ended | fields], "renewed": [], "reports": []})


def report_so_far(store, claim, totals):
    report = {"job": claim.job_id, "execution": claim.execution_id} | totals
    store.run(_SETTLE, {"ended": [], "renewed": [], "reports": [report]})
