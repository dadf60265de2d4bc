"""Holds and the circuit breaker."""

from datetime import timedelta

import pytest

from lowtide.admission.audit import read_audit
from lowtide.admission.pause import pause
from lowtide.admission.scope import Scope
from lowtide.admission.usage import NOTHING_USED
from lowtide.jobs.control.resume import resume
from lowtide.jobs.model.outcome import Hold

BREAKER = '[providers.p]\nbreaker = {window = 4, min_jobs = 4, cooldown = "1m"}'


def turn_away(fleet, claim, seconds=None, kind="rate_limited"):
    return fleet.settle(claim, "put_back", hold=Hold(kind, seconds), usage=NOTHING_USED)


def test_a_hold_does_not_say_its_cause_twice(fleet):
    fleet.apply()
    job = fleet.add()
    hold = Hold("rate_limited", 30, "rate limited")
    fleet.settle(fleet.claim(1)[0], "put_back", hold=hold, usage=NOTHING_USED)
    assert fleet.why(job)["hold"].detail == "provider p is on hold: rate limited"


def test_a_hold_keeps_the_account_and_the_job_keeps_its_place(fleet, clock):
    fleet.apply("[providers.p]\nbudget.daily = 10\ndefault_cost = 1")
    job = fleet.add("first", account="main")
    fleet.add("second", account="main")
    fleet.add("spare", account="spare")
    assert turn_away(fleet, fleet.claim(1)[0], 30) == "waiting"

    assert fleet.drain() == ["spare"]
    held = fleet.why(job)["hold"]
    assert (held.until - clock.now, held.fix) == (
        timedelta(seconds=30),
        "lowtide resume p --account main",
    )
    clock.advance(seconds=30)
    assert fleet.drain() == ["first", "second"]
    assert (fleet.job(job).attempts, fleet.job(job).receipt.cost) == (1, 1)


def test_a_hold_only_lengthens_and_its_end_lifts_no_pause(fleet, store, clock):
    fleet.apply()
    jobs = fleet.add_many(3)
    for claim, seconds in zip(fleet.claim(), [10, 60, 5], strict=True):
        turn_away(fleet, claim, seconds)
    assert fleet.why(jobs[0])["hold"].until - clock.now == timedelta(seconds=60)
    pause(store, Scope.of("p"))
    fleet.pass_time(61)
    assert list(fleet.why(jobs[0])) == ["paused"]


def test_resume_lifts_a_hold(fleet, store):
    fleet.apply()
    fleet.add("job")
    turn_away(fleet, fleet.claim()[0], kind="out_of_credit")
    assert resume(store, Scope.of("p"), by="ada").lifted == ["hold"]
    assert fleet.drain() == ["job"]
    assert [entry.action for entry in read_audit(store)] == ["apply", "hold", "hold_lifted"]


def test_a_job_is_put_back_only_so_often(fleet, clock):
    fleet.apply()
    job = fleet.add()
    states = []
    while claims := fleet.claim():
        states.append(turn_away(fleet, claims[0], 1))
        clock.advance(seconds=1)
    assert states == ["waiting"] * 20 + ["failed"]
    assert fleet.job(job).receipt.needs_person


def trip(fleet):
    fleet.apply(BREAKER)
    jobs = fleet.add_many(10)
    for state in ["succeeded", "failed", "succeeded", "failed"]:
        assert fleet.provider().breaker == "closed"
        fleet.settle(fleet.claim(1)[0], state)
    assert fleet.claim() == []
    return jobs[4:]


def test_the_breaker_lets_one_probe_through_and_closes_on_its_success(fleet, store, clock):
    jobs = trip(fleet)
    assert fleet.why(jobs[0])["breaker"].until - clock.now == timedelta(minutes=1)
    clock.advance(minutes=1)
    (probe,) = fleet.claim()
    assert fleet.claim() == []
    fleet.settle(probe, "failed")
    assert fleet.claim() == []

    clock.advance(minutes=1)
    (probe,) = fleet.claim()
    fleet.settle(probe)
    assert len(fleet.claim()) == 4
    moves = [entry.action.removeprefix("breaker_") for entry in read_audit(store)[1:]]
    assert moves == ["opened", "probing", "opened", "probing", "closed"]


def test_a_lost_probe_makes_room_for_another(fleet, clock):
    trip(fleet)
    clock.advance(minutes=1)
    assert len(fleet.claim()) == 1
    fleet.pass_time(31)
    clock.advance(minutes=1)  # It has become unknown, which counts as a failure.
    assert len(fleet.claim()) == 1


def test_the_breaker_closes_by_hand(fleet, store):
    trip(fleet)
    assert resume(store, Scope.of("p")).lifted == ["breaker"]
    assert len(fleet.claim()) == 6


def test_a_breaker_can_stay_open_until_a_person_closes_it(fleet, store, clock):
    fleet.apply('[providers.p]\nbreaker = { min_jobs = 1, closes = "by_hand" }')
    _, waiting = fleet.add_many(2)
    fleet.settle(fleet.claim(1)[0], "failed")
    clock.advance(days=1)
    assert (fleet.claim(), fleet.provider().breaker) == ([], "open")
    reason = fleet.why(waiting)["breaker"]
    assert (reason.until, reason.fix) == (None, "lowtide resume p")
    resume(store, Scope.of("p"))
    assert len(fleet.claim()) == 1


@pytest.mark.parametrize(("seconds", "position"), [(5, "closed"), (6, "open")])
def test_the_breaker_counts_a_slow_success_as_a_failure(fleet, clock, seconds, position):
    fleet.apply('[providers.p]\nbreaker = { min_jobs = 1, slow_after = "5s" }')
    fleet.add()
    (claim,) = fleet.claim()
    clock.advance(seconds=seconds)
    assert (fleet.settle(claim), fleet.provider().breaker) == ("succeeded", position)


@pytest.mark.parametrize(("idempotent", "position"), [(True, "closed"), (False, "open")])
def test_the_breaker_counts_a_job_that_becomes_unknown(fleet, idempotent, position):
    fleet.apply("[providers.p]\nbreaker = { min_jobs = 1 }")
    fleet.add(idempotent=idempotent)
    fleet.claim()
    fleet.pass_time(31)
    assert fleet.provider().breaker == position


def test_without_a_breaker_failures_stop_nothing(fleet):
    fleet.apply()
    fleet.add_many(30)
    for _ in range(30):
        assert fleet.settle(fleet.claim(1)[0], "failed") == "failed"
