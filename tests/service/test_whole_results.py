"""A result is whole and its tenant's own, from the claim to whoever reads it."""

import re
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.submit.enqueue import NewBatch
from lowtide.jobs.worker.settlement import settle_call
from lowtide.service import Service
from lowtide.service.waits import JobFailed
from tests.support.executions import Bench

WORK = """
import os, lowtide
seen = []
def remember(text):
    seen.append(text)
    return seen
def large():
    return "x" * 2**21
def inputs():
    return lowtide.current_job().inputs
def pid():
    return os.getpid()
"""


@pytest.fixture
def shop(fleet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "work.py").write_text(WORK)
    fleet.apply('[providers.p]\n[handlers.sh]\nkind = "command"\nprovider = "p"\nargv = ["sh"]')
    service = Service(fleet.store, FleetPolicy())

    def work():
        while claims := fleet.claim():
            fleet.store.run(*settle_call([bench.perform(claim) for claim in claims]))

    def run(target, *args, **options):
        job_id = fleet.add(target=target, args=list(args), **options)
        work()
        return job_id

    def result(*args, **options):
        return service.jobs.wait(run(*args, **options), 0)

    with closing(Bench(fleet.store, tmp_path / "home")) as bench:
        yield SimpleNamespace(service=service, work=work, run=run, result=result)


def file_in(error):
    return Path(re.search(r"kept whole in (\S+)", str(error))[1]).read_bytes()


@pytest.mark.parametrize(
    ("script", "output"),
    [
        ("seq 300000", b"".join(b"%d\n" % (n + 1) for n in range(300_000))),
        (r"printf 'caf\351'", b"caf\xe9"),
        ("head -c 500000 /dev/zero", bytes(500_000)),
    ],
    ids=["long", "not UTF-8", "long as JSON"],
)
def test_output_that_cannot_be_a_result_is_kept_whole_and_never_given_cut(shop, script, output):
    with pytest.raises(JobFailed, match="succeeded, but its result") as raised:
        shop.result("sh", script)
    assert (raised.value.receipt.state, file_in(raised.value)) == ("succeeded", output)


def test_inputs_and_results_name_the_file(shop):
    requests = [JobRequest(target="sh", args=[r"printf '\351'"])]
    (first,) = shop.service.batches.add(requests, NewBatch())
    shop.work()
    (row,) = shop.service.batches.results(first.batch).rows
    assert (row["state"], row["result"], file_in(row["error"])) == ("succeeded", None, b"\xe9")
    with pytest.raises(JobFailed, match="Input 1 cannot be given") as raised:
        shop.result("work.inputs", after=[first.id])
    assert file_in(raised.value) == b"\xe9"


def test_a_functions_result_past_the_limit_is_not_lost(shop):
    with pytest.raises(JobFailed, match="ended as failed") as raised:
        shop.result("work.large")
    assert file_in(raised.value) == b'"' + b"x" * 2**21 + b'"'


def test_output_that_no_disk_has_room_for_needs_a_person(shop, monkeypatch):
    monkeypatch.setattr("lowtide.jobs.process.result_file._LEAST_FREE_BYTES", 2**80)
    with pytest.raises(JobFailed, match="the disk is nearly full") as raised:
        shop.result("sh", "seq 300000")
    assert raised.value.receipt.needs_person


def test_a_child_serves_one_tenant(shop):
    assert shop.result("work.remember", "acme secret", tenant="acme") == ["acme secret"]
    assert shop.result("work.remember", "b", tenant="bolt") == ["b"]
    assert shop.result("work.remember", "a", tenant="acme") == ["acme secret", "a"]


def test_many_tenants_leave_few_idle_children(shop, monkeypatch):
    monkeypatch.setattr("lowtide.jobs.process.children.MOST_IDLE", 2)
    a, b, _, b_again, a_again = (shop.result("work.pid", tenant=name) for name in "abcba")
    assert (b_again, a_again == a) == (b, False)
