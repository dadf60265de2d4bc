import gc
import re
import weakref
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import pytest

from lowtide import jobs
from lowtide.jobs.kinds.table import KINDS
from lowtide.jobs.model.outcome import Happened
from lowtide.jobs.policy.handlers import CommandHandler, Handler
from lowtide.jobs.worker.settlement import settle_call
from tests.support.executions import Bench

SETTINGS = '[providers.p]\n[handlers.h]\nkind = "command"\nprovider = "p"\nargv = ["true"]'
ASKS_FOR_KIND = re.compile(
    r"(isinstance|getattr)\((self\._)?handler\b|\b(handler|h)\.kind (==|!=|in |not in )"
)


@pytest.fixture
def bench(store, tmp_path):
    with closing(Bench(store, tmp_path)) as bench:
        yield bench


def test_every_kind_of_settings_but_a_pool_has_its_module():
    settings = [kind for kind in get_args(get_args(Handler)[0]) if not kind.is_pool]
    assert {kind.model_fields["kind"].default for kind in settings} == KINDS.keys()


def test_only_the_two_homes_of_a_kind_ask_for_it():
    root = Path(jobs.__file__).resolve().parent
    homes = (root / "policy", root / "kinds")
    sources = [*root.rglob("*.py"), *Path(jobs.__file__).parent.parent.rglob("*.py")]
    asking = [path.resolve() for path in sources if ASKS_FOR_KIND.search(path.read_text())]
    assert asking
    assert [path for path in asking if not any(map(path.is_relative_to, homes))] == []


def test_any_kind_may_be_tracked(fleet, bench, monkeypatch):
    def run(handler, host, job):
        if job.claim.is_poll:
            return Happened("succeeded", output=job.claim.job.remote)
        return Happened("tracking", remote='"ticket 7"', poll_in_ms=0)

    monkeypatch.setattr(CommandHandler, "can_track", True)
    monkeypatch.setitem(KINDS, "command", SimpleNamespace(run=run))
    fleet.apply(SETTINGS)
    job = fleet.add(target="h")
    for state in ("tracking", "succeeded"):
        assert fleet.store.run(*settle_call([bench.perform(*fleet.claim())])) == [state]
    assert fleet.job(job).receipt.summary == '"ticket 7"'


def test_a_job_that_has_ended_is_freed_without_the_garbage_collector(fleet, bench):
    fleet.apply(SETTINGS)
    job_id = fleet.add(target="h")
    gc.disable()
    try:
        assert bench.perform(*fleet.claim())["state"] == "succeeded"
        job = weakref.ref(bench.jobs.pop(job_id))
        assert job() is None
    finally:
        gc.enable()
