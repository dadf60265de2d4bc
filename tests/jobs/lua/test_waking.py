"""New work wakes as few workers as can run it."""

from contextlib import closing

import pytest

from lowtide.jobs.worker.claims import Claimer
from lowtide.store import keys

NAMES = ("a", "b", "c")


@pytest.fixture
def woken(store):
    """Gives the workers that were woken since it was last asked, or "all"."""
    channels = {f"{keys.WAKE}:{name}": name for name in NAMES} | {keys.WAKE: "all", "end": None}

    def read():
        store.redis.publish("end", "")
        names = []
        while name := channels[subscription.get_message(timeout=10)["channel"].decode()]:
            names.append(name)
        return names

    with closing(store.redis.pubsub()) as subscription:
        subscription.subscribe(*channels)
        for _ in channels:
            assert subscription.get_message(timeout=10)["type"] == "subscribe"
        yield read


@pytest.fixture
def ask(store):
    claimers = {}

    def claim(name, slots=1, providers=None):
        claimer = claimers.setdefault(name, Claimer(name))
        while True:
            answer = claimer.read(store.run(*claimer.call(slots, providers)))
            if answer.wait_s != 0:
                return answer

    return claim


def test_a_job_wakes_one_worker_which_wakes_the_next_only_if_it_is_full(fleet, woken, ask):
    fleet.apply()
    for name in ("gone", *NAMES):
        ask(name)
    woken()

    fleet.add_many(2)
    assert woken() == ["a"]
    assert len(ask("a").claims) == 1 and woken() == ["b"]
    assert len(ask("b", slots=2).claims) == 1 and woken() == []


def test_one_worker_of_each_kind_is_woken(fleet, woken, ask):
    fleet.apply("[providers.p]\n[providers.q]")
    ask("a", providers=["q"]), ask("b"), ask("c"), woken()
    fleet.add_many(2)
    assert woken() == ["a", "b"]
    ask("a", providers=["q"]), ask("b")
    assert woken() == ["c"]


def test_one_worker_sets_an_alarm_and_another_takes_over_when_it_is_missed(fleet, ask):
    fleet.apply()
    fleet.add(delay=1), fleet.add(delay=2)
    assert [ask(name, slots=4).is_covered for name in "aba"] == [False, True, False]

    fleet.clock.advance(seconds=1)
    answer = ask("b", slots=4)
    assert (len(answer.claims), answer.wait_s, answer.is_covered) == (1, 1, False)


def test_a_few_workers_watch_for_the_next_token(fleet, ask):
    fleet.apply("[providers.p]\nqps = 1\nburst = 1")
    fleet.add_many(2)
    assert [ask(name, slots=4).is_covered for name in "abcd"] == [False, False, False, True]
