"""A dispatcher that runs while its settings are edited and applied."""

import threading
from contextlib import closing

import pytest

from lowtide.cli.dispatcher.dispatch import open_dispatcher
from lowtide.dispatcher.health import read_health
from lowtide.host import edits
from lowtide.host.settings import load_settings
from lowtide.jobs.query.selection import list_jobs
from tests.support import wait_until

SETTINGS = """
handlers.dear = { kind = "command", argv = ["cat"] }
handlers.cheap = { kind = "command", argv = ["cat"] }

[sources.todo]
kind = "file"
path = "todo.md"
handler = "dear"
run = true
interval = "20ms"
settle = 0
"""


@pytest.fixture
def running(project, server, command, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.setenv("LOWTIDE_REDIS_URL", server.url)
    monkeypatch.setattr(edits, "_WATCH_EVERY_S", 0.02)
    project.write("lowtide.toml", SETTINGS)
    project.write("todo.md", "- [ ] first\n")
    command("apply")
    stop = threading.Event()
    with closing(open_dispatcher(load_settings(), project.store)) as dispatcher:
        thread = threading.Thread(target=dispatcher.run, args=[stop])
        thread.start()
        try:
            wait_until(lambda: handlers(project))
            yield project
        finally:
            stop.set()
            thread.join()


def handlers(project):
    return sorted(job.handler for job in list_jobs(project.store))


def error_of_source(project):
    return read_health(project.store).sources[0].error


def test_a_new_tag_waits_for_apply_and_never_runs_the_default_handler(running, command):
    running.write("lowtide.toml", SETTINGS + 'handlers = ["cheap"]')
    running.write("todo.md", "- [ ] first\n- [ ] second #cheap\n")
    wait_until(lambda: "until `lowtide apply`" in error_of_source(running))
    assert "takes up" not in command("apply", "--dry-run")
    assert handlers(running) == ["dear"]

    assert "takes up its sources" in command("apply")
    wait_until(lambda: len(handlers(running)) == 2 and not error_of_source(running))
    assert handlers(running) == ["cheap", "dear"]
    assert command("apply") == "No changes.\n"


def test_a_broken_file_holds_the_list_and_another_edit_does_not(running):
    running.write("lowtide.toml", SETTINGS + "handlers = [")
    wait_until(lambda: "not valid TOML" in error_of_source(running))
    running.write("lowtide.toml", SETTINGS + "[providers.p]\nqps = 3")
    running.write("todo.md", "- [ ] first\n- [ ] second\n")
    wait_until(lambda: handlers(running) == ["dear", "dear"])


def test_sources_and_schedules_come_and_go_and_the_rest_is_named(running, command, caplog):
    running.write("other.md", "- [ ] third\n")
    moved = SETTINGS.replace("todo", "other").replace('"dear"', '"cheap"')
    more = '[schedules.yearly]\ncron = "@yearly"\nhandler = "dear"\n[web]\nlisten = 9'
    running.write("lowtide.toml", moved + more)
    command("apply")
    wait_until(lambda: "cheap" in handlers(running) and read_health(running.store).schedules)
    wait_until(lambda: "The changes to web take a restart." in caplog.text)
    wait_until(lambda: "poll:todo" not in [thread.name for thread in threading.enumerate()])
