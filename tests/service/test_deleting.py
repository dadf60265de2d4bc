"""Deleting jobs leaves no copy of their text, and nothing else changes."""

import json
import sys
from decimal import Decimal
from uuid import uuid4

import pytest

from lowtide import Client
from lowtide.admission.audit import read_audit
from lowtide.base.errors import UsageError
from lowtide.dispatcher.receipts.delivery import Delivery
from lowtide.dispatcher.router.inbox import Inbox
from lowtide.dispatcher.router.message import JOB_PREFIX, Message
from lowtide.dispatcher.todos.ledger import Entry, Ledger
from lowtide.jobs.control import control, erasing
from lowtide.jobs.kinds.agent.transcripts import note_session
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.batches import NoSuchBatch, read_results
from lowtide.jobs.query.events import Ended, read_events
from lowtide.jobs.query.records import NoSuchJob
from lowtide.jobs.query.status import read_status
from lowtide.jobs.submit.enqueue import NewBatch
from lowtide.jobs.upkeep.repair import Checked, check_books
from lowtide.jobs.upkeep.witness import Witness
from lowtide.jobs.worker import eraser
from lowtide.jobs.worker.eraser import erase_deleted
from lowtide.service import Service
from lowtide.service.caller import Caller, Forbidden
from lowtide.service.deletion import Deleted
from lowtide.store import keys
from tests.jobs.lua.test_dependencies import FAMILY, asker, spawn, start
from tests.support import wait_until
from tests.support.dump import files_with, keys_with

MARKER = "Zq7marker"
GONE = {"tenant": "gone"}


@pytest.fixture
def service(fleet):
    fleet.apply(FAMILY)
    return Service(fleet.store, FleetPolicy())


class Outbox:
    name = "notify:test"

    def __init__(self):
        self.sent = []

    def ready(self):
        return True

    def compose(self, event):
        return {"said": event.receipt.title} if isinstance(event, Ended) else None

    def send(self, message):
        self.sent.append(message)


def finish_all(fleet):
    for claim in fleet.claim():
        fleet.settle(claim, cost="0.1", result_json=json.dumps(claim.job.title))


def add_rows(service, fleet, *tenants, budget=None):
    texts = [MARKER if tenant == "gone" else tenant for tenant in tenants]
    rows = [
        fleet.request(text, tenant=tenant, batch="b", row={"text": text}, cost="0.1")
        for tenant, text in zip(tenants, texts, strict=True)
    ]
    service.batches.add(rows, NewBatch(budget))


def money(store):
    names = [*store.redis.keys(f"{keys.SPENT}*"), *store.redis.keys(f"{keys.CHARGES}*")]
    return {name: store.redis.hgetall(name) for name in names}


def test_no_copy_is_left_and_the_rest_is_as_it_was(service, fleet, store):
    add_rows(service, fleet, "stays", "gone")
    job = fleet.add(MARKER, key=MARKER, metadata={"who": MARKER}, **GONE)
    finish_all(fleet)
    control.correct(store, job, cost=Decimal(2), reason=MARKER)
    store.redis.hset(keys.JOURNAL + job, "request", MARKER)
    delivery = Delivery(store, outbox := Outbox())
    delivery._collect()
    (witness := Witness(store, "w", None)).look()
    spent, events = money(store), read_events(store)
    copies = {keys.EVENTS, keys.AUDIT, f"{keys.ROWS}b", f"{keys.DESTINATION}notify:test:messages"}
    assert service.changes.delete(GONE).make(dry_run=True).changed == 0
    assert copies <= keys_with(store, MARKER)

    assert service.changes.delete(GONE).make() == Deleted(2, 2, {"succeeded": 2}, 0, 0)

    assert not keys_with(store, MARKER)
    assert money(store) == spent != {}
    assert read_events(store) == [event for event in events if MARKER not in repr(event)]
    assert [entry.action for entry in read_audit(store)][-2:] == ["correct", "delete"]
    rows = [(row.row, row.state) for row in read_results(store, "b")]
    assert rows == [({"text": "stays"}, "succeeded"), ({}, "gone")]
    delivery.flush()
    assert outbox.sent == [{"said": "stays"}]
    witness.look()
    assert not store.redis.exists(
        keys.PAUSE, keys.UNERASED, *store.redis.keys(f"{keys.IDEMPOTENCY}*")
    )
    assert check_books(store) == Checked([], [], [])


def test_a_long_stream_and_an_emptied_one_are_rewritten(service, fleet, store):
    fleet.add(MARKER, **GONE)
    finish_all(fleet)
    service.changes.delete(GONE).make()
    assert read_events(store) == []
    others = [store.redis.xadd(keys.EVENTS, {"kind": "started", "id": n}) for n in range(1100)]
    fleet.add(MARKER, **GONE)
    finish_all(fleet)
    service.changes.delete({"search": MARKER}).make()
    assert [event_id for event_id, _ in store.redis.xrange(keys.EVENTS)] == others
    assert store.redis.ttl(keys.EVENTS) == -1
    assert not keys_with(store, MARKER)


def test_it_says_what_it_has_left(service, fleet):
    asks, awaited, lost, plain = (start(fleet, **GONE) for _ in range(4))
    fleet.add(after=[awaited.job_id], **GONE)
    fleet.settle(asks, "failed", needs_person=True)
    fleet.settle(awaited, "failed")
    fleet.settle(lost, "unknown")
    fleet.settle(plain, "failed")
    assert service.changes.delete(GONE).make() == Deleted(1, 1, {"failed": 1}, unended=1, needed=3)


def test_a_job_that_was_retried_since_it_was_counted_stays(service, fleet, store):
    fleet.settle(claim := start(fleet, **GONE), "failed")
    deletion = service.changes.delete(GONE)
    control.retry(store, claim.job_id)
    assert deletion.make().changed == 0
    assert fleet.job(claim.job_id).state == "waiting"


def test_a_family_goes_whole_or_not_at_all(service, fleet, store):
    parent = start(fleet, target="h")
    first, _ = spawn(asker(fleet, parent), MARKER, MARKER + "2")
    fleet.settle(parent)
    fleet.settle(*fleet.claim(1))
    for job_id in (parent.job_id, first):
        assert service.changes.delete({}, job_id).make() == Deleted(0, 0, {}, 0, needed=1)
    finish_all(fleet)
    assert service.changes.delete({}, parent.job_id).make().changed == 3
    assert not keys_with(store, MARKER)
    with pytest.raises(NoSuchJob):
        service.changes.delete({}, first)


def test_what_a_dropped_job_has_left_goes_too(service, fleet, store):
    fleet.add(MARKER, **GONE)
    fleet.add("stays")
    finish_all(fleet)
    fleet.clock.advance(days=8)
    fleet.sweeper.catch_up()
    assert service.changes.delete(GONE).make().states == {"gone": 1}
    assert not keys_with(store, MARKER)
    assert keys_with(store, "stays") == {keys.EVENTS}


def test_deleting_a_batch_erases_its_jobs_too(service, fleet, store):
    add_rows(service, fleet, "gone", "gone")
    finish_all(fleet)
    service.batches.delete("b")
    assert not keys_with(store, MARKER)


def test_deleting_a_batch_takes_its_jobs_children(service, fleet, store):
    service.batches.add([fleet.request(MARKER, target="h", batch="b")], NewBatch(None))
    (parent,) = fleet.claim()
    spawn(asker(fleet, parent), MARKER + "2")
    fleet.settle(parent)
    finish_all(fleet)
    service.batches.delete("b")
    assert not keys_with(store, MARKER)


@pytest.mark.parametrize("tenant", ["gone", "stays"])
def test_a_hold_stays_without_the_words_of_a_deleted_job(service, fleet, store, tenant):
    other, refused = start(fleet, **GONE), start(fleet, tenant=tenant)
    fleet.settle(other)
    fleet.add("waits behind the hold")
    fleet.settle(refused, "put_back", cost=0, hold=Hold("out_of_credit"), error=MARKER)
    assert fleet.claim() == []
    control.cancel(store, refused.job_id)
    (before,) = read_status(store).holds
    assert MARKER in before.detail
    service.changes.delete(GONE).make()
    (after,) = read_status(store).holds
    assert after.until == before.until and "out of credit" in after.detail
    assert (MARKER in after.detail) == bool(keys_with(store, MARKER)) == (tenant == "stays")


@pytest.mark.parametrize("budget", [None, Decimal(5)])
def test_an_emptied_batch_stays_only_for_its_budget(service, fleet, budget):
    add_rows(service, fleet, "gone", budget=budget)
    finish_all(fleet)
    service.changes.delete({"batch": "b"}).make()
    if budget:
        assert service.batches.read("b").cost == Decimal("0.1")
    else:
        with pytest.raises(NoSuchBatch):
            service.batches.read("b")


@pytest.mark.parametrize("step", ["erase_events", "erase_rows", "note_erased"])
@pytest.mark.parametrize("way", ["tenant", "id", "batch", "the batch itself"])
def test_one_that_was_cut_off_ends_when_run_again(service, fleet, store, monkeypatch, way, step):
    add_rows(service, fleet, "gone")
    (claim,) = fleet.claim()
    fleet.settle(claim)
    delete = {
        "tenant": lambda: service.changes.delete(GONE).make(),
        "id": lambda: service.changes.delete({}, claim.job_id).make(),
        "batch": lambda: service.changes.delete({"batch": "b"}).make(),
        "the batch itself": lambda: service.batches.delete("b"),
    }[way]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(erasing, step, lambda *_: 1 / 0)
        delete()
    delete()
    assert not keys_with(store, MARKER)
    assert not store.redis.exists(keys.UNERASED)


def test_a_receipt_that_was_being_composed_is_not_queued(service, fleet, store):
    fleet.add(MARKER, **GONE)
    finish_all(fleet)

    class Slow(Outbox):
        def compose(self, event):
            service.changes.delete(GONE).make()
            return super().compose(event)

    Delivery(store, Slow())._collect()
    assert not keys_with(store, MARKER)


def test_a_message_and_a_task_lose_their_text_but_do_not_run_again(service, fleet, store):
    message = Message(channel="c", key="k", sender="s", thread="t", text=MARKER, context=MARKER)
    (inbox := Inbox(store)).receive(message, keep := FleetPolicy().retention)
    job = fleet.add(MARKER, id=JOB_PREFIX + message.id, **GONE)
    ledger = Ledger.read(store, "list", "place")
    ledger.put(Entry(job_id=job, task_id="t", fingerprint="f", terms="", made_ms=1, error=MARKER))
    ledger.save()
    finish_all(fleet)
    service.changes.delete(GONE).make()
    assert not keys_with(store, MARKER)
    assert not inbox.receive(message, keep)
    assert job in Ledger.read(store, "list", "place").entries


def test_it_takes_an_operator_and_a_selector(service):
    with pytest.raises(Forbidden):
        service.acting_for(Caller("t", tenant="gone")).changes.delete(GONE)
    with pytest.raises(UsageError, match="Say which jobs"):
        service.changes.delete({})
    with pytest.raises(UsageError, match="Leave out them or the id"):
        service.changes.delete(GONE, "id")


def test_over_http_and_in_python(client_of, fleet, server):
    for tenant in ("acme", "globex"):
        fleet.add(tenant=tenant)
    finish_all(fleet)
    asked = {"where": {"tenant": "acme"}}
    assert client_of("acme").post("/api/v1/jobs/delete", json=asked).status_code == 403
    answer = client_of("ana").post("/api/v1/jobs/delete", json=asked).json()
    assert answer == vars(Deleted(1, 1, {"succeeded": 1}, 0, 0))
    with Client(server.url) as tide:
        assert tide.delete(state="succeeded").changed == 1


def test_a_host_removes_sessions_and_outcomes_and_none_of_the_users_own(
    service, fleet, store, tmp_path, monkeypatch
):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "claude"))
    monkeypatch.setenv("CODEX_HOME", str(tmp_path / "own"))
    monkeypatch.setenv("PATH", str(tmp_path))
    (program := tmp_path / "codex").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/asked')
    program.chmod(0o700)
    job, earlier, latest, own = start(fleet, **GONE), *(str(uuid4()) for _ in range(3))
    fleet.settle(job, extra={"session": {"json": json.dumps({"id": latest}), "host": "h"}})
    for name in (
        f"claude/projects/p/{own}.jsonl",
        f"claude/projects/p/{earlier}.jsonl",
        f"claude/projects/p/{earlier}/subagents/a.jsonl",
        f"own/sessions/2027/01/04/rollout-2027-01-04T12-00-00-{latest}.jsonl",
        f"home/workspaces/{job.job_id}-0a.own/session",
        f"home/workspaces/{job.job_id}-0b.result",
        "home/outcomes/e.json",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"job": job.job_id, "said": MARKER}))
    note_session(f"{tmp_path}/home/workspaces/{job.job_id}-0a.own", earlier)
    erase_deleted(store, tmp_path / "home")
    assert len(files_with(tmp_path, MARKER)) == 7

    service.changes.delete(GONE).make()
    assert erase_deleted(store, tmp_path / "home") == []
    assert files_with(tmp_path, MARKER) == {f"claude/projects/p/{own}.jsonl"}
    assert (tmp_path / "asked").read_text() == f"delete --force {latest}\n"
    assert not list((tmp_path / "home/workspaces").iterdir())


def test_a_worker_goes_on_looking_for_what_it_could_not_remove_or_comes_late(
    service, fleet, store, tmp_path, monkeypatch, caplog
):
    def refuse(path):
        raise OSError("Read-only file system")

    def beat(times):
        for _ in range(times):
            worker.hear(1)
            worker.close()

    fleet.settle(claim := start(fleet, **GONE))
    (tmp_path / "workspaces").mkdir()
    (file := tmp_path / f"workspaces/{claim.job_id}-0a.result").write_text(MARKER)
    service.changes.delete(GONE).make()
    worker = eraser.Eraser(store, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(eraser, "remove", refuse)
        beat(4)
    assert caplog.text.count("Read-only") == 1
    beat(4)
    assert not file.exists()
    file.write_text(MARKER)  # by a run that had lost its lease, and went on
    beat(8)
    assert not file.exists()


def test_every_home_is_cleared_even_one_that_was_down(project, server, tmp_path):
    script = "import sys; print(open('note', 'w').write(t := input()) * t); sys.exit(t)"
    argv = json.dumps([sys.executable, "-c", script])
    project.apply(f'[providers.p]\n[handlers.h]\nkind = "command"\nprovider = "p"\nargv = {argv}')
    down, up = ({"LOWTIDE_HOME": str(tmp_path / name)} for name in ("down", "up"))
    with Client(server.url) as tide:
        tide.submit("h", MARKER, **GONE)
        tide.submit("h", "stays")
        ran = project.run("worker", "--burst", env=down)
        assert " failed" in ran.stderr
        assert MARKER not in ran.stderr + ran.stdout
        project.start_workers(env=up)
        project.wait_for(tide.submit("h", MARKER, **GONE).id, "failed")
        tide.submit("h", "later", delay="1h", **GONE)
    assert files_with(tmp_path / "up", MARKER)

    said = project.run("delete", "--tenant", "gone", "--yes").stdout
    assert "Deleted 2 jobs." in said
    assert "Left 1 job not yet ended" in said
    wait_until(lambda: not files_with(tmp_path / "up", MARKER))
    assert files_with(tmp_path / "down", MARKER)
    project.run("worker", "--burst", env=down)
    assert not files_with(tmp_path, MARKER)
    assert not keys_with(project.store, MARKER)
    assert files_with(tmp_path / "down", "stays")
