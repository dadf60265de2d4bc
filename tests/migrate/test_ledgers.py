"""A to-do file with the ledger that the first release left of it.

The first word of a task says what had become of it. "unticked" ones had succeeded a moment before.
"""

import json
from contextlib import closing
from datetime import UTC

import pytest

from lowtide.dispatcher.keys import source_keys
from lowtide.dispatcher.todos.binding import adopt
from lowtide.dispatcher.todos.reread import approve
from lowtide.dispatcher.todos.snapshot import read_snapshot
from lowtide.jobs.control.control import resolve
from lowtide.jobs.query.selection import list_jobs
from lowtide.migrate.first_reader import read_as_first
from tests.compatibility.restoring import restore
from tests.dispatcher.conftest import FileDesk
from tests.migrate.conftest import SNAPSHOTS, TODO

RELEASED = SNAPSHOTS / "ledger-1"
WAITING = [
    *("waiting field", "waiting id", "waiting kanban"),
    "waiting logseq\n\nSCHEDULED: <2026-12-01 Tue>",
    *("waiting plain", "waiting series", "waiting wrapped\n\nsecond line"),
]
NEWLY_SEEN = ["in a callout", "refused\n\ndue: <2026-12-01 Tue>", "running twin", "unticked twin"]


@pytest.fixture
def todo(store, tmp_path):
    (tmp_path / "lowtide.toml").write_text(TODO)
    return FileDesk(store, tmp_path / "todo.md")


@pytest.fixture
def stored(todo, clock):
    todo.store.redis.flushall()
    restore(RELEASED / "redis.jsonl", todo.store.redis, clock)
    todo.path.write_bytes((RELEASED / "todo.md").read_bytes())
    todo.store.redis.hset("lowtide:sources", "todo", todo.source().place)
    return todo


@pytest.fixture
def old(stored, migrate):
    stored.said = migrate()
    return stored


def error_of_a_poll(todo):
    with closing(todo.dispatcher()) as dispatcher:
        (error,) = dispatcher.run_once()
    return str(error)


def titles(todo, verdict):
    return sorted(row.title for row in read_snapshot(todo.store, "todo") if row.verdict == verdict)


def test_the_first_reader_gives_the_digests_that_the_release_stored(stored):
    entries = map(json.loads, stored.store.redis.hvals(source_keys("todo")["ledger"]))
    tasks = [t for t in read_as_first(stored.read(), UTC) if not t.closed]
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


def test_what_is_newly_seen_is_announced_and_waits_for_approval(old, clock):
    old.run_all()
    assert old.said.count("`lowtide sources approve todo`") == 1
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


def test_a_list_waits_untouched_until_it_is_migrated_on_its_own_host(stored, migrate):
    place, text = stored.source().place, stored.read()
    stored.store.redis.hset("lowtide:sources", "todo", "laptop:/home/ann/todo.md")
    assert "waits until `lowtide migrate` is run where laptop:/home/ann/todo.md is" in migrate()
    adopt(stored.store, "todo", place)
    assert "Run `lowtide migrate` on this host" in error_of_a_poll(stored)
    assert stored.read() == text

    assert "The list todo is migrated" in migrate()
    assert sorted(stored.run_all()) == WAITING
    assert migrate() == ""


@pytest.mark.parametrize(("is_there", "cause"), [(True, "is blank"), (False, "cannot read")])
def test_a_file_that_is_blank_or_missing_waits_for_the_next_try(stored, migrate, is_there, cause):
    text = stored.read()
    stored.write("") if is_there else stored.path.unlink()
    assert cause in migrate()
    stored.write(text)
    assert "`lowtide migrate`" in error_of_a_poll(stored)
    migrate()
    assert sorted(stored.run_all()) == WAITING


def test_a_line_that_is_cut_during_the_migration_does_not_run_again(stored, migrate):
    line = "- [ ] running kanban @{2026-12-01}\n"
    assert line in stored.read()
    stored.write(stored.read().replace(line, ""))
    migrate()
    stored.run_all()
    stored.write(line + "\n" + stored.read())
    assert stored.run_all() == []


@pytest.mark.parametrize("has_started", [False, True])
def test_an_entry_finds_its_line_whichever_encoding_was_guessed(todo, migrate, has_started):
    todo.path.write_bytes("- [ ] Relire les résumés\n".encode("cp1252"))
    todo.dispatch(encoding="gb18030")
    assert len(todo.claim() if has_started else []) == has_started
    redis, keys = todo.store.redis, source_keys("todo")
    for job_id, entry in redis.hgetall(keys["ledger"]).items():
        unrecorded = {name: v for name, v in json.loads(entry).items() if name != "encoding"}
        redis.hset(keys["ledger"], job_id, json.dumps(unrecorded))
    redis.set(keys["unmigrated"], "all")
    with (todo.path.parent / "lowtide.toml").open("a") as settings:
        settings.write('encoding = "cp1252"\n')
    migrate()
    todo.settings["encoding"] = "cp1252"
    assert todo.run_all() == ([] if has_started else ["Relire les résumés"])
    assert todo.job_of("Relire les résumés").id == job_id.decode()


def test_the_command_approves(old, project):
    old.dispatch()
    assert "Approved 4" in project.run("sources", "approve", "todo").stdout
    assert "No task" in project.run("sources", "approve", "todo").stdout
