"""What commands tell a newcomer."""

import pytest

from lowtide.dispatcher.receipts.wording import verdicts


@pytest.fixture(autouse=True)
def _on_the_fleet(fleet, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOWTIDE_REDIS_URL", server.url)
    fleet.apply()


@pytest.mark.parametrize("words", ["--help", "add --help", "sources show --help"])
def test_a_flag_shows_no_type(command, words):
    shown = command(*words.split())
    assert "--help" in shown and "bool" not in shown


def test_a_shortened_id_is_not_said_to_be_forgotten(fleet, command):
    assert "give all of it" in command("show", fleet.add()[:8], status=1)
    assert "give all of it" in command("batch", "d83442a2", status=1)
    assert "for a while only" in command("show", "0" * 16, status=1)


def test_verdicts_are_of_tasks():
    assert verdicts({"listed": 1, "closed": 1}) == "2 tasks (1 closed, 1 seen but not to run now)"
    assert verdicts({}) == "no tasks"


def test_a_retry_says_that_it_pays_again(fleet, command):
    job = fleet.add()
    fleet.settle(*fleet.claim(), "unknown")
    assert "may pay twice" in command("retry", "--state", "unknown", "--dry-run")
    assert "may pay twice" in command("retry", job)
    fleet.settle(*fleet.claim(), "failed")
    told = command("retry", job, "--fresh")
    assert "pays anew for every call" in told and "twice" not in told


@pytest.mark.parametrize(
    ("outcome", "words", "started"),
    [("succeeded", "may start", ["next", "anyway"]), ("failed", "go on waiting", ["anyway"])],
)
def test_resolve_says_what_becomes_of_the_jobs_after_it(fleet, command, outcome, words, started):
    job = fleet.add()
    fleet.add("next", after=[job])
    fleet.add("anyway", after=[job], run_anyway=True)
    fleet.settle(*fleet.claim(), "unknown")
    assert words in command("resolve", "--state", "unknown", "--as", outcome, "--dry-run")
    assert words in command("resolve", job, "--as", outcome)
    assert fleet.drain() == started
