import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from lowtide.admission.pause import pause
from lowtide.admission.scope import Scope
from lowtide.base.errors import UsageError
from lowtide.cli.fleet.report import report_lines
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.service import Service
from lowtide.service.report import MOST_LISTED, make_report
from lowtide.service.selectors import parse_since
from tests.dispatcher.conftest import FileDesk

NOW = datetime(2027, 1, 4, 12, tzinfo=UTC)


@pytest.fixture
def report(fleet):
    fleet.apply("[providers.p]\n[providers.q]")
    return lambda since=None: make_report(Service(fleet.store, FleetPolicy()), since, UTC)


def run(fleet, title, provider="p", **outcome):
    job_id = fleet.add(title, provider=provider)
    fleet.settle(*fleet.claim(), **outcome)
    fleet.clock.advance(seconds=1)
    return job_id


def test_it_says_from_when_max_ended_jobs_lets_it_count(fleet, report):
    fleet.apply("max_ended_jobs = 2\n[providers.p]")
    run(fleet, "dropped")
    assert report().kept_since is None
    oldest_kept = run(fleet, "kept")
    run(fleet, "kept too")
    fleet.sweeper.catch_up()
    assert report().kept_since == fleet.job(oldest_kept).receipt.ended_at


def test_what_ran_what_it_cost_and_what_needs_you(fleet, report):
    run(fleet, "old", cost="9")
    lost = run(fleet, "lost long ago", state="unknown")
    fleet.clock.advance(hours=25)
    run(fleet, "good", cost="0.25")
    run(fleet, "unpriced")
    bad = run(fleet, "bad", "q", state="failed", error="it broke", cost="0.5")
    pause(fleet.store, Scope.of("q"), reason="freeze")
    pause(fleet.store, Scope.of("p"), duration=timedelta(hours=1))
    fleet.add()

    made = report()
    assert (made.total.states, made.total.cost) == ({"succeeded": 2, "failed": 1}, Decimal("0.75"))
    assert {name: str(row.cost) for name, row in made.providers.items()} == {
        "p": "0.25",
        "q": "0.5",
    }
    assert [need.next for need in made.needs_you] == [
        "lowtide resume q",
        "lowtide worker",
        f"lowtide resolve {lost} --as succeeded|failed",
        f"lowtide retry {bad}",
    ]
    text = "\n".join(report_lines(made))
    assert "2 succeeded, 1 failed; cost 0.75, without 1 job of unknown cost." in text
    assert "Now: 1 waiting." in text and "bad → it broke" in text
    assert report("2d").total.cost == Decimal("9.75")


def test_an_estimate_is_shown_as_one(fleet, report):
    run(fleet, "reported", cost="0.5")
    fleet.add("estimated", cost="0.25")
    fleet.drain()
    text = "\n".join(report_lines(report()))
    assert "cost 0.75 (0.25 by estimate)." in text and "about 0.25: estimated" in text


def test_totals_are_whole_where_the_lists_are_cut(fleet, report):
    fleet.add_many(130)
    for claim in fleet.claim(130):
        fleet.settle(claim, "failed", cost="0.01")
    made = report()
    assert (made.total.states, made.total.cost) == ({"failed": 130}, Decimal("1.3"))
    assert len(made.needs_you) == MOST_LISTED + 1
    assert made.needs_you[-1].next == "lowtide list --state failed --all"


def test_a_source_needs_you_when_it_holds_tasks_fails_or_is_no_longer_polled(
    fleet, report, tmp_path
):
    def needs():
        return [(need.what, need.next) for need in report().needs_you]

    todo, show = FileDesk(fleet.store, tmp_path / "todo.md"), "lowtide sources show todo"
    todo.write("- [ ] Pay due:01/02/2027\n")
    todo.dispatch()
    assert needs() == [("todo holds 1 task", show)]
    todo.path.unlink()
    todo.path.mkdir()
    todo.dispatcher().run_once()
    assert needs()[0] == ("the last poll of todo failed", show)
    fleet.clock.advance(hours=8)
    assert needs()[0] == ("todo was last polled 8h ago", "lowtide dispatch")


def test_a_time_beyond_retention_is_said_to_be(report):
    assert report("7d").kept_since is None
    assert "may be forgotten" in "\n".join(report_lines(report("8d")))


@pytest.mark.parametrize(
    ("text", "hours_ago"),
    [("12h", 12), ("18:00", 2), ("22:00", 22), ("2027-01-04", 20), ("20270104", 20)],
)
def test_since_looks_back_in_the_policys_zone(text, hours_ago):
    assert parse_since(text, ZoneInfo("Asia/Shanghai"), NOW) == NOW - timedelta(hours=hours_ago)


@pytest.mark.parametrize(("text", "cause"), [("lately", "neither"), ("2028-01-01", "to come")])
def test_a_wrong_since_is_refused(text, cause):
    with pytest.raises(UsageError, match=cause):
        parse_since(text, UTC, NOW)


def test_away_from_the_file_the_command_still_goes_by_the_fleets_zone(project):
    project.apply('timezone = "Asia/Shanghai"')
    (project.folder / "lowtide.toml").unlink()
    assert project.json("report", "--since", "2020-01-04")["since"] == "2020-01-03T16:00:00+00:00"


def test_the_command_prints_text_or_json(project):
    project.apply()
    assert "no job ended.\nNothing needs you." in project.run("report").stdout
    job_id = project.run("add", "--", "true").stdout.strip()
    project.run("cancel", job_id)
    made = json.loads(project.run("report", "--since", "1h", "--json").stdout)
    assert (made["states"], made["cost"], made["needs_you"]) == ({"canceled": 1}, 0, [])
    assert (made["latest"][0]["id"], made["providers"][0]["provider"]) == (job_id, "default")


def test_a_question_is_no_failure_in_the_headline(fleet, report):
    run(fleet, "broken", state="failed")
    run(fleet, "asking", state="failed", needs_person=True, details={"question": "Which?"})
    assert ": 1 failed, 1 asked; cost" in next(report_lines(report()))
