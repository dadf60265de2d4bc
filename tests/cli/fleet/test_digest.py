"""The report as a notification. The clock starts at noon UTC."""

import json

import pytest

from lowtide.base.errors import UsageError
from lowtide.cli.dispatcher.dispatch import open_dispatcher
from lowtide.dispatcher.health import read_health
from lowtide.dispatcher.keys import destination_keys
from lowtide.dispatcher.receipts.digest import MOST_BYTES, digest_message
from lowtide.host.settings import load_settings
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.migrate import digests
from lowtide.migrate.fenced import FencedStore
from lowtide.service import Service
from lowtide.store import keys
from tests.support.dump import keys_with
from tests.support.loopback import LoopbackServer


class Phone(LoopbackServer):
    status = 200

    def __init__(self):
        super().__init__()
        self.got = []

    def answer(self, method, path, headers, body):
        if self.status == 200:
            self.got.append(body)
        return self.status, {}


@pytest.fixture
def phone():
    with Phone() as phone:
        yield phone


@pytest.fixture
def dispatch(fleet, phone, tmp_path, monkeypatch):
    """Each pass is made by a dispatcher of its own, as after a restart."""
    monkeypatch.chdir(tmp_path)
    fleet.apply()

    def dispatch(receipts='digest = "07:00"'):
        (tmp_path / "lowtide.toml").write_text(
            f'timezone = "Asia/Tokyo"\n[receipts]\nnotify = "json://{phone.address}"\n{receipts}'
        )
        open_dispatcher(load_settings(), fleet.store).deliver_once()

    dispatch()
    return dispatch


def run(fleet, title, **outcome):
    job_id = fleet.add(title)
    fleet.settle(*fleet.claim(), **outcome)
    return job_id


def test_each_job_is_in_one_digest_and_has_no_message_of_its_own(dispatch, fleet, phone, clock):
    run(fleet, "good", cost="0.25")
    bad = run(fleet, "bad @everyone", state="failed", error="it broke", cost="0.5")
    clock.advance(hours=10, seconds=-1)
    dispatch()
    assert phone.got == []

    clock.advance(seconds=1)
    run(fleet, "on the stroke of seven")
    dispatch()
    dispatch()
    [morning] = phone.got
    assert morning["title"] == "2 jobs ended; something needs you"
    assert "cost 0.75" in morning["message"] and f"lowtide retry {bad}" in morning["message"]
    assert "@" not in morning["message"] and "stroke" not in morning["message"]

    clock.advance(days=3)  # Those that were missed make one.
    dispatch()
    clock.advance(days=1)  # A day with nothing to tell makes none.
    dispatch()
    assert [message["title"] for message in phone.got[1:]] == ["1 job ended"]
    assert "stroke" in phone.got[1]["message"]


def test_one_that_did_not_arrive_is_shown_and_tried_again(dispatch, fleet, phone, clock):
    for _ in range(12):
        run(fleet, "长" * 50, state="failed", error="错" * 50)
    clock.advance(hours=10)
    phone.status = 503
    dispatch()
    owed = [d for d in read_health(fleet.store).channels if d.undelivered]
    assert [(d.name[:11], d.undelivered) for d in owed] == [("digest:json", 1)]
    phone.status = 200
    clock.advance(minutes=1)
    dispatch()
    [late] = phone.got
    assert len(late["message"].encode()) <= MOST_BYTES
    assert "12 failed" in late["message"] and late["message"].endswith("has the rest.")


def test_one_that_waits_says_nothing_of_a_job_deleted_since(dispatch, fleet, phone, clock):
    run(fleet, "stays")
    deleted = run(fleet, "Zq7marker")
    clock.advance(hours=10)
    phone.status = 503
    dispatch()
    Service(fleet.store, FleetPolicy()).changes.delete({}, deleted).make()
    assert not keys_with(fleet.store, "Zq7marker")
    phone.status = 200
    clock.advance(minutes=1)
    dispatch()
    [late] = phone.got
    assert "stays" in late["message"] and "Zq7marker" not in late["message"]


def test_one_that_a_release_has_queued_is_sent_after_the_migration(dispatch, fleet, phone, clock):
    clock.advance(hours=10)
    run(fleet, "bad", state="failed", needs_person=True)
    phone.status = 503
    dispatch()
    [owed] = [d for d in read_health(fleet.store).channels if d.undelivered]
    redis, key = fleet.store.redis, destination_keys(owed.name)["messages"]
    redis.hset(key, *redis.hkeys(key), json.dumps(digest_message("old", "x", needs_person=False)))
    fenced = FencedStore(fleet.store)
    redis.set(keys.MIGRATION, fenced.token)
    assert [sum(digests.hand_over(fenced)) for _ in range(2)] == [1, 0]
    redis.delete(keys.MIGRATION)
    phone.status = 200
    dispatch()
    assert [message["title"] for message in phone.got] == ["old"]
    assert not any(d.undelivered for d in read_health(fleet.store).channels)


def test_on_asks_for_both(dispatch, fleet, phone):
    run(fleet, "good")
    dispatch('digest = "0 7 * * 1-5"\non = "end"')
    assert [message["title"] for message in phone.got] == ["succeeded: good"]
    with pytest.raises(UsageError, match="digest: '25:00' is not a time of day"):
        dispatch('digest = "25:00"')


def test_it_can_be_sent_at_once(dispatch, phone, command, server, monkeypatch):
    monkeypatch.setenv("LOWTIDE_REDIS_URL", server.url)
    command("report", "--send")
    assert "no job ended" in phone.got[0]["message"]
    phone.status = 503
    assert "HTTP 503" in command("report", "--send", status=1)
