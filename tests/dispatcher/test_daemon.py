import signal
import threading
import time
import tomllib
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from lowtide.base.errors import LowtideError, RedisUnavailable
from lowtide.dispatcher.todos.selftest import SelfTest
from lowtide.dispatcher.todos.sources.file import FileSource
from lowtide.jobs.upkeep.sweep import Sweeper
from tests.support import wait_until
from tests.support.fake_ticktick import INBOX, TOKEN

SETTINGS = """
[handlers.shout]
kind = "command"
argv = ["sh", "-c", "text=$(cat); echo $text >> $0; echo $text | tr a-z A-Z", "{folder}/ran"]

[sources.todo]
kind = "file"
path = "todo.md"
handler = "shout"
run = true
interval = "100ms"
settle = 0
"""


def test_a_line_that_is_still_being_typed_does_not_run(todo, clock):
    todo.write("- [ ] there from the start\n")
    with todo.running(todo.dispatcher(interval="10ms")):
        wait_until(todo.waiting)
        for typed, title in [("- [ ] summ", "summ"), ("arise", "summarise")]:
            clock.advance(seconds=4)
            todo.append(typed)
            wait_until(lambda title=title: todo.verdicts().get(title) == "listed")
        clock.advance(seconds=5)
        wait_until(lambda: "summarise" in todo.waiting())
    assert todo.health().attempts == 2


@pytest.mark.parametrize(("takes_s", "rests_s"), [(0, 1), (1.1, 0)])
def test_a_try_that_timed_out_is_repeated_without_a_rest(todo, takes_s, rests_s):
    tries = []

    def step():
        began = time.monotonic()
        time.sleep(takes_s)
        tries.append((began, time.monotonic()))
        raise RedisUnavailable("gone")

    todo.write("")
    dispatcher = todo.dispatcher()
    dispatcher.add_loop("probe", step)
    with todo.running(dispatcher):
        wait_until(lambda: len(tries) >= 3)
    # A busy host may lengthen any one rest, so the shortest is judged.
    rests = [began - ended for (_, ended), (began, _) in pairwise(tries)]
    assert min(rests) == pytest.approx(rests_s, abs=0.4)


def test_a_source_that_hangs_delays_neither_sweeps_nor_receipts(todo, monkeypatch):
    todo.write("- [ ] a\n")
    todo.dispatch()
    released, sweeps, heard = threading.Event(), [], []
    poll = FileSource.poll
    monkeypatch.setattr(FileSource, "poll", lambda source: released.wait(30) and poll(source))
    monkeypatch.setattr(Sweeper, "sweep", lambda _: sweeps.append(1) or 0.01)
    with todo.running(todo.dispatcher(on_receipt=heard.append)):
        todo.work()
        wait_until(lambda: len(sweeps) > 3 and heard and "[x]" in todo.read())
        released.set()
    assert [(receipt.title, receipt.state) for receipt in heard] == [("a", "succeeded")]


def test_a_slow_first_answer_from_redis_loses_no_receipt(todo, monkeypatch):
    todo.write("- [ ] a\n")
    todo.dispatch()
    heard, ask = [], todo.store.redis.time
    dispatcher = todo.dispatcher(on_receipt=heard.append)
    began = time.monotonic()
    todo.work()
    late_by_s = time.monotonic() - began + 0.1
    monkeypatch.setattr(todo.store.redis, "time", lambda: time.sleep(late_by_s) or ask())
    dispatcher.deliver_once()
    assert [(receipt.title, receipt.state) for receipt in heard] == [("a", "succeeded")]


def test_a_self_test_that_gets_stuck_says_why_and_cleans_up(todo, clock):
    clock.set(datetime.now(UTC) + timedelta(days=1))  # its task is due by the real clock
    todo.write("# Mine\n")
    todo.dispatch()
    todo.store.redis.set("lowtide:pause", "release freeze")
    self_test = SelfTest(todo.store, "todo", todo.all_settings().sources["todo"], todo.source())
    with pytest.raises(LowtideError, match=r"the job is waiting.*release freeze"):
        self_test.run(timedelta(0), tell=lambda step: todo.dispatch())
    assert (todo.read(), todo.waiting()) == ("# Mine\n", [])


def test_a_file_runs_through_real_dispatchers_and_workers(project, server):
    project.apply(SETTINGS.format(folder=project.folder))
    project.write("todo.md", "- [ ] one\n- [ ] two\n- [ ] later due:2099-01-01\n")
    assert "no dispatcher" in project.run("sources", "test", "todo", status=1).stderr
    project.start_workers(2)
    first, second = project.start("dispatch"), project.start("dispatch")
    wait_until(lambda: project.read("todo.md").count("[x]") == 2)
    assert sorted(project.read("ran").split()) == ["one", "two"]
    assert " - ONE (job " in project.read("todo.md")

    first.kill()
    before = project.read("todo.md")
    assert "works" in project.run("sources", "test", "todo").stdout
    assert project.read("todo.md") == before
    assert "(line 5): due 2099-01-01" in project.run("sources", "show", "todo").stdout

    server.kill()
    wait_until(lambda: "waits for it" in second.output())
    server.start()
    wait_until(lambda: "Redis is back" in second.output())
    second.send_signal(signal.SIGTERM)
    assert second.wait(30) == 0
    assert "Traceback" not in second.output()


def test_once_fails_when_a_source_does(project):
    project.apply(SETTINGS.format(folder=project.folder))
    assert "cannot read" in project.run("dispatch", "--once", status=1).stderr
    (source,) = project.json("sources")
    assert (source["last_success"], source["failures"]) == (None, 1)


def test_the_accounts_lists_are_ready_to_paste(project, api):
    api.projects = [{"id": "p1", "name": '给 "AI" 的'}, {**INBOX, "closed": True}]
    listed = project.run("sources", "lists", "--base-url", api.url, env={"DIDA_TOKEN": TOKEN})
    pasted = [tomllib.loads(line) for line in listed.stdout.splitlines()]
    assert [line["inbox"] for line in pasted if line] == [
        {"id": "inbox", "name": "Inbox"},
        {"id": "p1", "name": '给 "AI" 的'},
    ]
