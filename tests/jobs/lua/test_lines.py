"""Where lanes and jobs stand while they wait, and how they move."""

import re
from decimal import Decimal
from pathlib import Path

import pytest

import lowtide
from lowtide.jobs.control import control
from lowtide.jobs.policy.handlers import CommandHandler
from lowtide.jobs.upkeep.repair import Checked, check_books
from lowtide.store import Script, keys
from tests.support.fleet import titles
from tests.support.lines import read_lines

HANDLER = '[handlers.{}]\nkind = "command"\nargv = ["x"]\nprovider = "{}"\n'
SOUND = Checked([], [], [])


@pytest.fixture
def crowd(fleet, store):
    """A lane or a job in each kind of line. Gives the claims that are under way."""
    fleet.apply("[providers.p]\naccounts.one.concurrency = 1\n[tenants.poor]\nbudget.daily = 1")
    store.redis.set("lowtide:pause:tenant:away", "")
    fleet.add(tenant="poor", cost=1)
    fleet.drain()
    fleet.add_many(2, account="one")
    fleet.add_many(2, serial="thread")
    fleet.add(tenant="away")
    fleet.add(tenant="poor", cost=1)
    claims = fleet.claim()
    fleet.add(tenant="new")
    return claims


def test_each_waits_in_the_line_of_what_stops_it(fleet, store, crowd):
    standing = {member.split()[-1]: scope for member, scope in read_lines(store).items()}
    assert standing.pop("p.default.default.0").startswith("lock:serial:")
    assert standing == {
        "p.one.default.0": "account:p:one",
        "p.default.away.0": "tenant:away",
        "p.default.poor.0": "spent:tenant:poor",
        "p.default.new.0": "ready",
    }
    assert fleet.provider().backlog == {"paused": 1, "budget": 1, "no_worker": 3}


@pytest.mark.parametrize("lost", ["line:*", "line:* * *", "lines:*", "scope_lines:*", "placed*"])
def test_lines_that_were_lost_are_found_out_and_mended(fleet, store, crowd, lost):
    store.redis.delete(*store.redis.keys(f"lowtide:{lost}"))
    assert {stray.fault for stray in check_books(store).strays} == {"in_no_line", "in_no_lane"}
    check_books(store, repair=True)
    assert check_books(store) == SOUND

    store.redis.delete("lowtide:pause:tenant:away")
    fleet.apply()
    for claim in crowd:
        fleet.settle(claim)
    assert len(fleet.drain()) == 5
    assert fleet.leaks() == []


def test_a_job_that_a_budget_has_no_room_for_hides_no_cheaper_one(fleet, clock):
    fleet.apply("[providers.p]\nbudget = {daily = 10, monthly = 15}")
    fleet.add(cost=10)
    fleet.drain()
    fleet.add("too dear", cost=10, priority=1)
    fleet.add("fits", cost=5)
    assert fleet.claim() == []
    clock.advance(days=1)
    assert titles(fleet.claim()) == ["fits"]


@pytest.mark.parametrize("owner", ["", "[tenants.default]"])
def test_money_that_comes_back_goes_to_the_first_job_that_it_pays_for(fleet, store, owner):
    fleet.apply(f"[providers.p]\n{owner}\nbudget.daily = 10")
    spender = fleet.add(cost=10)
    fleet.drain()
    wanted = [fleet.request(str(n), priority=n, cost=1 if n < 20 else 5) for n in range(40)]
    fleet.enqueuer.enqueue(wanted)
    assert fleet.claim() == []
    control.correct(store, spender, cost=Decimal(8))
    assert titles(fleet.claim()) == ["19", "18"]


class _SettleElsewhere(Script):
    """Settling as a fallback would: it gives back what the job held, and moves it."""

    @property
    def text(self):
        return Script("jobs/settle").text.replace(
            "return settling.record(request.outcomes, request.with_costs)",
            """local job = record.load(request.id)
            executions.release(job, reservations.find(job.id), { cost = 0 })
            waiting.move(job, following.to_handler(job, request.to), { lt_error = "turned away" })
            return job.state""",
        )


def test_a_job_that_is_being_settled_can_move_to_another_handler_and_keeps_its_place(fleet, store):
    pool = '[handlers.pool]\nkind = "pool"\nmembers = ["a"]\n'
    handlers = HANDLER.format("a", "p") + HANDLER.format("b", "q") + pool
    fleet.apply("[providers.p]\n[providers.q]\n" + handlers)
    first = fleet.add("first", target="pool", provider=None)
    fleet.claim()
    fleet.add("second", target="b", provider=None)
    assert store.run(_SettleElsewhere("jobs/settle"), {"id": first, "to": "b"}) == "waiting"
    assert (fleet.job(first).handler, fleet.job(first).provider) == ("b", "q")
    assert check_books(store) == SOUND
    assert fleet.drain() == ["first", "second"]
    assert fleet.leaks() == []


def test_a_job_of_any_kind_that_can_track_is_polled(fleet, clock, monkeypatch):
    monkeypatch.setattr(CommandHandler, "can_track", True)
    fleet.apply("[providers.p]\n" + HANDLER.format("h", "p"))
    job = fleet.add(target="h")
    fleet.settle(*fleet.claim(), "tracking", remote="{}", poll_in_ms=1000)
    assert fleet.claim() == [] and fleet.why(job) == {}
    clock.advance(seconds=1)
    (poll,) = fleet.claim()
    assert poll.is_poll and fleet.settle(poll) == "succeeded"


def test_only_one_library_knows_each_key_of_the_waiting():
    homes = {
        "lines": ["LINE", "LINES", "SCOPE_LINES", "ASIDES"],
        "places": ["PLACED", "PLACED_JOBS"],
        "lanes": ["LANE", "LANES", "SAVING"],
        "backlog": ["BACKLOG", "TENANT_BACKLOG", "OLDEST", "SHUT"],
        "waiting": ["SEQ", "DELAYED", "PEAK_FROM"],
        "providers": ["IN_USE"],
        "following": ["MOVABLE"],
        "rejudge": ["REVIEW"],
        "turns": ["TURNS"],
        "polls": ["POLLS"],
        "sessions": ["TIED"],
    }
    checkers = {"find_strays", "recount", "recounting"}  # They must not take a library's word.
    texts = {
        path.stem: re.sub(r"look_for\(KEY\.CHORES.*", "", path.read_text())  # That only reads.
        for path in (Path(lowtide.__file__).parent / "jobs/lua").rglob("*.lua")
        if path.stem not in checkers
    }
    for home, names in homes.items():
        for name in names:
            assert hasattr(keys, name)
            assert [stem for stem in texts if re.search(rf"KEY\.{name}\b", texts[stem])] == [home]
