import json
from datetime import datetime

import pytest

from lowtide.cli import main
from lowtide.host.settings import load_settings
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.policy.fleet import apply
from lowtide.jobs.submit.enqueue import Enqueuer

# The test's clock shows Monday 12:00 UTC, in the first of these peaks.
SETTINGS = """\
timezone = "UTC"

[providers.llm]
qps = 0.001
default_cost = 0.5
price = { peak_ratio = 3 }
peak = { windows = ["Mon 11:00-13:00", "Mon 15:00-16:00"], margin = "30m" }

[providers.deepseek.peak]
preset = "deepseek"
"""


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lowtide.toml").write_text(SETTINGS)

    def plan(*arguments, status=0):
        with pytest.raises(SystemExit) as exited:
            main(["plan", *arguments])
        printed = capsys.readouterr()
        assert exited.value.code == status, printed.err
        return json.loads(printed.out) if "--json" in arguments else printed.out + printed.err

    return plan


@pytest.fixture
def backlog(plan, store, monkeypatch):
    monkeypatch.setattr("lowtide.cli.context.connect", lambda _: store)

    def add(count, **options):
        apply(store, load_settings().policy)
        Enqueuer(store).enqueue([JobRequest(argv=["true"], provider="llm", **options)] * count)

    return add


def at(text):
    return datetime.fromisoformat(text)


def test_the_earliest_start_needs_no_server(plan):
    answer = plan("deepseek", "--at", "2027-01-04T09:30+08:00", "--json")
    assert at(answer["earliest_start"]) == at("2027-01-04T12:00+08:00")
    assert [one["provider"] for one in plan("--json")] == ["llm", "deepseek"]


def test_the_timeline_marks_peaks_and_margins(plan):
    drawn = plan("llm", "--at", "2027-01-04 10:00", "--days", "1")
    assert f"Mon 01-04{' ' * 23}·▒████···▒██{'·' * 16} 11:00-13:00 15:00-16:00\n" in drawn


def test_an_unknown_provider_is_refused_with_the_nearest(plan):
    assert "Did you mean 'deepseek'?" in plan("deepsek", status=2)


def test_the_backlog_drains_between_peaks_and_waiting_saves_the_difference(plan, backlog):
    backlog(5)
    backlog(2, cost=1.25)
    estimate = plan("llm", "--json")["estimate"]
    # Six waits of 1000 s: 90 minutes fit before the next margin, and ten follow its peak.
    assert at(estimate.pop("drained_at")) == at("2027-01-04T16:10Z")
    assert estimate == {"jobs": 7, "limited_by": "qps", "saving": (5 * 0.5 + 2 * 1.25) * 2}
    assert "an estimated 10.00 by waiting" in plan("llm")


def test_a_budget_can_be_what_limits_the_drain(plan, backlog, monkeypatch):
    monkeypatch.setenv("LOWTIDE_PROVIDERS__LLM__BUDGET__DAILY", "1")
    backlog(7)
    estimate = plan("llm", "--json")["estimate"]
    assert (estimate["limited_by"], at(estimate["drained_at"]).day) == ("budget", 7)


def test_the_jobs_own_tokens_can_be_what_limits_the_drain(plan, backlog, monkeypatch):
    monkeypatch.setenv("LOWTIDE_PROVIDERS__LLM__TOKENS_PER_MINUTE", "10")
    backlog(2, tokens=155)
    estimate = plan("llm", "--json")["estimate"]
    assert at(estimate["drained_at"]) == at("2027-01-04T13:30Z")
