from collections import Counter

import pytest
from pydantic import ValidationError

from lowtide.jobs.model.outcome import Hold

MEMBERS = "".join(
    f'[providers.{name}]\n[handlers.{name}]\nkind = "command"\nargv = ["x"]\nprovider = "{name}"\n'
    for name in "abc"
)


def apply(fleet, settings=""):
    fleet.apply(f'{MEMBERS}[handlers.pool]\nkind = "pool"\nmembers = ["a", "b", "c"]\n{settings}')


def place(fleet, count, **options):
    requests = [
        fleet.request(target="pool", provider=None, args=[n], **options) for n in range(count)
    ]
    jobs = [fleet.job(job.id) for job in fleet.enqueuer.enqueue(requests)]
    assert all(job.handler == job.provider for job in jobs)
    return "".join(job.handler for job in jobs)


def test_round_robin_goes_on_from_call_to_call(fleet):
    apply(fleet)
    assert place(fleet, 4) + place(fleet, 1) + place(fleet, 1) == "abcabc"


def test_paused_and_held_members_are_avoided_while_another_is_free(fleet, store):
    apply(fleet)
    place(fleet, 1)
    fleet.settle(fleet.claim()[0], "put_back", hold=Hold("out_of_credit"))
    store.redis.set("lowtide:pause:provider:b", "")
    assert place(fleet, 3) == "ccc"
    store.redis.set("lowtide:pause:provider:c", "")
    assert sorted(place(fleet, 3)) == ["a", "b", "c"]


def test_least_active_counts_the_jobs_that_have_not_ended(fleet):
    apply(fleet, 'strategy = "least_active"')
    assert sorted(place(fleet, 6)) == list("aabbcc")
    fleet.drain(["b"])
    assert place(fleet, 2) == "bb"
    fleet.drain()
    assert fleet.leaks() == []


def test_a_hash_moves_only_the_keys_of_a_member_that_is_away(fleet, store):
    apply(fleet, 'strategy = "hash"')
    before = place(fleet, 40)
    assert (place(fleet, 40), set(before)) == (before, set("abc"))
    store.redis.set("lowtide:pause:provider:a", "")
    after = place(fleet, 40)
    assert all(
        now == was if was != "a" else now != "a" for was, now in zip(before, after, strict=True)
    )


@pytest.mark.parametrize(
    ("settings", "least", "most"),
    [('strategy = "random"', 55, 145), ('strategy = "weighted"\nweights.a = 8', 200, 280)],
)
def test_random_shares(fleet, settings, least, most):
    apply(fleet, settings)
    assert least < Counter(place(fleet, 300))["a"] < most  # over five standard deviations


def test_a_key_is_the_pools_whichever_member_gets_the_job(fleet):
    apply(fleet)
    assert place(fleet, 1, key="k") == place(fleet, 1, key="k") == "a"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('timeout = "1m"', "Set it on the members"),
        ("weights.a = 2", "only with strategy"),
        ('[handlers.outer]\nkind = "pool"\nmembers = ["pool"]', "is a pool"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(fleet, settings, message):
    with pytest.raises(ValidationError, match=message):
        apply(fleet, settings)
