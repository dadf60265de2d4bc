"""`released/` is a file and the Redis that the dispatcher of commit ca33bbc left. Never remake it.

The first word of a task says what had become of it. "unticked" ones had succeeded a moment before.
"""

import json
from datetime import UTC
from pathlib import Path

import pytest

from lowtide.dispatcher.keys import source_keys
from lowtide.dispatcher.todos.binding import adopt
from lowtide.dispatcher.todos.snapshot import read_snapshot
from lowtide.dispatcher.todos.sources.first_reader import read_as_first
from lowtide.dispatcher.todos.upgrade import approve
from lowtide.jobs.control.control import resolve
from lowtide.jobs.query.selection import list_jobs
from tests.compatibility.formats import restore

RELEASED = Path(__file__).with_name("released")
WAITING = [
    *("waiting field", "waiting id", "waiting kanban"),
    "waiting logseq\n\nSCHEDULED: <2026-12-01 Tue>",
    *("waiting plain", "waiting series", "waiting wrapped\n\nsecond line"),
]
NEWLY_SEEN = ["in a callout", "refused\n\ndue: <2026-12-01 Tue>", "running twin", "unticked twin"]


@pytest.fixture
def old(todo, clock):
    todo.store.redis.flushall()
    restore(RELEASED / "redis.jsonl", todo.store.redis, clock)
    todo.path.write_bytes((RELEASED / "todo.md").read_bytes())
    adopt(todo.store, "todo", todo.source().place)
    return todo


def titles(todo, verdict):
    return sorted(row.title for row in read_snapshot(todo.store, "todo") if row.verdict == verdict)


def test_the_first_reader_gives_the_digests_that_the_release_stored(old):
    entries = map(json.loads, old.store.redis.hvals(source_keys("todo")["ledger"]))
    tasks = [t for t in read_as_first(old.read(), UTC) if not t.closed]
    ran = [(t.id, t.fingerprint) for t in tasks if t.title not in ("refused", "postponed")]
    assert sorted(ran) == sorted((entry["task_id"], entry["fingerprint"]) for entry in entries)
    assert len(ran) == 42


def test_only_what_was_waiting_and_is_really_due_runs(old):
    assert sorted(old.run_all()) == WAITING
    assert old.run_all() == []
    assert [len(titles(old, state)) for state in ("running", "failed", "unknown")] == [8, 9, 7]
    assert old.read().count("[x] unticked") == 8
    assert titles(old, "listed") == ["waiting dependent"]
    series = ["unticked series", "waiting series"]
    assert titles(old, "later") == ["postponed", *series, "waiting too early"]


def test_jobs_that_were_running_still_tick_their_lines(old, fleet):
    old.run_all()
    running = list_jobs(old.store, "running")
    fleet.pass_time(20)  # Their worker is lost.
    for job in running:
        resolve(old.store, job.id, "succeeded", by="ann")
    assert old.run_all() == []
    assert old.read().count("[x] running") == 8


def test_what_is_newly_seen_is_announced_and_waits_for_approval(old, clock, caplog):
    old.run_all()
    assert caplog.text.count("`lowtide sources approve todo`") == 1
    assert titles(old, "held") == [text.partition("\n")[0] for text in NEWLY_SEEN]
    clock.advance(hours=3)
    assert old.run_all() == []

    assert (approve(old.store, "todo"), approve(old.store, "todo")) == (4, 0)
    assert sorted(old.run_all()) == NEWLY_SEEN
    assert old.run_all() == []


def test_what_is_written_or_comes_due_after_the_upgrade_needs_no_approval(old, clock):
    old.run_all()
    old.append("\n> [!todo]\n> - [ ] new\n")
    assert old.run_all() == ["new"]
    clock.advance(days=1)
    assert sorted(old.run_all()) == ["postponed", "unticked series", "waiting series"]


def test_a_file_that_is_blank_at_the_first_poll_is_carried_over_at_the_next(old):
    text = old.read()
    old.write("")
    old.dispatch()
    old.write(text)
    assert sorted(old.run_all()) == WAITING


def test_a_line_that_is_cut_during_the_upgrade_does_not_run_again(old):
    line = "- [ ] running kanban @{2026-12-01}\n"
    assert line in old.read()
    old.write(old.read().replace(line, ""))
    old.run_all()
    old.write(line + "\n" + old.read())
    assert old.run_all() == []


def test_the_command_approves(old, project):
    old.dispatch()
    assert "Approved 4" in project.run("sources", "approve", "todo").stdout
    assert "No task" in project.run("sources", "approve", "todo").stdout
