"""`lowtide backup` and `restore`"""

import gzip

import pytest
import rq

from lowtide.host.settings import load_settings
from lowtide.jobs.query.status import read_status
from lowtide.jobs.upkeep.witness import Witness
from lowtide.service import Service
from lowtide.service.applying import apply_policy
from lowtide.store import Store, keys
from tests.support.fleet import Fleet

TIMED = f"{keys.PAUSE}:tenant:acme"


@pytest.fixture
def fleet(server, tmp_path, monkeypatch):
    """Under Redis's own clock, as the commands are."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOWTIDE_REDIS_URL", server.url)
    fleet = Fleet(Store.connect(server.url), None)
    fleet.apply()
    return fleet


def test_a_restored_fleet_is_paused_and_pays_nothing_twice(fleet, command, tmp_path):
    store, done = fleet.store, fleet.add()
    fleet.settle(fleet.claim()[0], cost="0.25", result_json='"paid for"')
    waiting = fleet.add_many(70)
    store.redis.set("not ours", "old")
    store.redis.set(TIMED, "", ex=3600)
    assert "Backed up" in command("backup", "night")
    assert (tmp_path / "night").stat().st_mode & 0o777 == 0o600

    fleet.drain()
    newer = fleet.add()
    store.redis.set("not ours", "new")
    (witness := Witness(store, "a worker", None)).look()
    said = command("restore", "night")
    assert "70 jobs may have run since" in said
    assert {fleet.job(job_id).state for job_id in waiting} == {"unknown"}
    assert fleet.job(done).state == "succeeded" and 0 < store.redis.ttl(TIMED) <= 3600
    assert (str(fleet.provider().used.cost), store.redis.get("not ours")) == ("0.25", b"new")
    assert "was restored" in read_status(store).pauses[0].reason

    command("resume"), command("resume", "--tenant", "acme")
    witness.look()
    assert not read_status(store).pauses and fleet.drain() == []

    command("restore", next(tmp_path.glob(".lowtide/before-restore-*")))
    assert fleet.job(newer).state == "unknown"


def test_a_token_that_was_taken_away_stays_so(fleet, command, tmp_path, monkeypatch):
    def apply(text):
        (tmp_path / "lowtide.toml").write_text(text)
        apply_policy(Service(fleet.store, load_settings().policy), load_settings().web)

    monkeypatch.setenv("OLD", "old-0123456789abcdef")
    apply('web.tokens.old = { token_env = "OLD", role = "operator" }')
    command("backup", "night")
    apply("")
    command("restore", "night")
    assert not fleet.store.redis.exists(keys.TOKENS, keys.TOKEN_IDS)


def test_what_cannot_work_changes_nothing(fleet, command, tmp_path):
    job_id = fleet.add()
    command("backup", "night"), command("backup", "night")
    whole = (tmp_path / "night").read_bytes()
    (tmp_path / "notes").write_text("mine")
    assert "is no backup" in command("backup", "notes", status=2)
    for name, content in {"cut": whole[:-9], "empty": b"", "other": gzip.compress(b"[]")}.items():
        (tmp_path / name).write_bytes(content)
        assert "damaged" in command("restore", name, status=2)
    assert "damaged" in command("restore", "notes", status=2)

    fleet.store.redis.execute_command("ACL", "SETUSER", "default", "-restore")
    command("restore", "night", status=1)
    assert fleet.job(job_id).state == "waiting"

    fleet.store.redis.flushall()
    assert "is empty" in command("backup", "night", status=1)
    assert (tmp_path / "night").read_bytes() == whole


def test_the_private_server_is_started_for_the_while(fleet, command, monkeypatch):
    fleet.add()
    command("backup", "night")
    monkeypatch.delenv("LOWTIDE_REDIS_URL")
    assert "1 job may have run" in command("restore", "night")
    command("backup", "again")
    assert "1 job may have run" in command("restore", "again")


def test_the_queues_of_another_application_are_not_replaced_unasked(fleet, command):
    fleet.add()
    rq.Queue("p", connection=fleet.store.redis).enqueue("os.getpid")
    command("backup", "night")
    (theirs := rq.Queue("mail", connection=fleet.store.redis)).enqueue("os.getpid")
    assert "'mail'" in command("restore", "night", status=2)
    assert theirs.count == 1
    command("restore", "night", "--all-queues")
    assert theirs.count == 0
    command("restore", "night")
