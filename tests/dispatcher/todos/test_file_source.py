import threading
from datetime import timedelta

import pytest

from lowtide.base.errors import RedisUnavailable
from lowtide.dispatcher.health import read_health
from lowtide.dispatcher.todos import ledger, poller
from lowtide.dispatcher.todos.binding import adopt, forget_source
from lowtide.dispatcher.todos.sources import checklist, file
from lowtide.dispatcher.todos.sources.source import TaskOutcome
from lowtide.jobs.control.control import retry
from lowtide.jobs.submit.enqueue import Enqueuer


def test_what_is_due_runs_once_and_is_ticked(todo):
    todo.write("# Today\n- [ ] one\n  a note\n- [ ] two due:2099-01-01\n- [x] old\n")
    todo.dispatch(times=3)
    assert todo.verdicts() == {"one": "waiting", "two": "later", "old": "closed"}
    assert todo.work() == ["one\n\na note"]

    todo.dispatch(times=3)
    heading, one, body, note, *rest = todo.read().splitlines()
    assert (heading, one, body) == ("# Today", "- [x] one", "  a note")
    assert note.startswith("  > lowtide: succeeded") and "did one" in note
    assert rest == ["- [ ] two due:2099-01-01", "- [x] old"]
    assert todo.work() == []
    assert (todo.health().attempts, todo.health().counts) == (1, {"closed": 2, "later": 1})


def test_a_task_runs_when_its_time_comes(todo, clock):
    todo.write(f"- [ ] a due:{todo.store.now() + timedelta(hours=1):%FT%T%z}\n")
    todo.dispatch()
    assert todo.waiting() == []
    clock.advance(hours=1)
    todo.dispatch()
    assert todo.waiting() == ["a"]


def test_without_run_it_only_lists(todo):
    todo.write("- [ ] a\n")
    todo.dispatch(run=False)
    assert (todo.verdicts(), todo.waiting(), todo.read()) == ({"a": "listed"}, [], "- [ ] a\n")


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "gb18030"])
def test_a_write_back_keeps_every_other_byte(todo, codec):
    before = "# 待办 \r\n\r\n1. [ ] 整理笔记\t\r\n\n* [X] 旧的"
    todo.path.write_bytes(before.encode(codec))
    todo.path.chmod(0o640)
    todo.run_all()
    after = todo.path.read_bytes().decode(codec)
    note = after.split("\r\n")[3]
    assert "did 整理笔记" in note
    assert todo.path.read_bytes() == (
        before.replace("[ ] 整理笔记\t\r\n", f"[x] 整理笔记\t\r\n{note}\r\n").encode(codec)
    )
    assert todo.path.stat().st_mode & 0o777 == 0o640


def test_a_link_stays_a_link(todo, tmp_path):
    (tmp_path / "real.md").write_text("- [ ] a\n")
    todo.path.symlink_to("real.md")
    todo.run_all()
    assert todo.path.is_symlink() and todo.read().startswith("- [x] a")


@pytest.mark.parametrize(
    ("owner", "step"), [(checklist.Checklist, "with_notes"), (file.os, "replace")]
)
def test_an_edit_during_the_write_back_is_kept(todo, monkeypatch, owner, step):
    todo.write("- [ ] a\n")
    todo.dispatch()
    todo.work()
    original = getattr(owner, step)

    def after_an_edit(*args, **kwargs):
        monkeypatch.setattr(owner, step, original)
        todo.append("- [ ] typed meanwhile\n")
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, step, after_an_edit)
    todo.dispatch()
    assert todo.verdicts() == {"a": "closed", "typed meanwhile": "waiting"}


@pytest.mark.parametrize(
    "edited", ["- [x] a\n", "# nothing\n", "- [ ] a due:2099-01-01\n", "- [ ] a #manual\n"]
)
def test_a_waiting_job_is_withdrawn_with_its_task(todo, edited):
    todo.write("- [ ] a\n")
    todo.dispatch()
    todo.write(edited)
    todo.dispatch(times=2)
    assert (todo.waiting(), todo.read()) == ([], edited)

    todo.write("- [ ] a\n")
    assert todo.run_all() == ["a"]


@pytest.mark.parametrize(("edited", "runs"), [("- [ ] b\n", "b"), ("- [ ] a\n  new\n", "a\n\nnew")])
def test_the_new_wording_runs(todo, edited, runs):
    todo.write("- [ ] a\n")
    todo.dispatch()
    todo.write(edited)
    assert todo.run_all() == [runs]
    assert todo.read().startswith("- [x]")


def test_tags_and_priority_reach_a_job_that_already_waits(todo):
    todo.write("- [ ] a\n- [ ] b\n")
    todo.dispatch(handlers=["other"])
    todo.write("- [ ] a\n- [ ] b #other #peak ⏫\n")
    todo.dispatch(handlers=["other"])
    job = todo.job_of("b #other #peak")
    assert (job.handler, job.priority, job.allow_peak) == ("other", 5, True)
    assert todo.work() == ["b #other #peak", "a"]


def test_a_missing_or_blank_file_withdraws_nothing(todo, clock):
    todo.write("- [ ] a\n")
    todo.dispatch()
    todo.path.unlink()
    (error,) = todo.dispatcher().run_once()
    assert "cannot read" in str(error) and "cannot read" in todo.health().error
    assert todo.verdicts() == {"a": "waiting"}

    todo.write("")
    todo.dispatch(times=3)
    assert (todo.waiting(), todo.health().error) == (["a"], "")
    clock.advance(seconds=poller.DOUBT_EMPTY_FOR.total_seconds())
    todo.dispatch()
    assert todo.waiting() == []


def test_a_line_that_is_cut_and_pasted_does_not_run_again(todo):
    todo.write("- [ ] a\n- [ ] fail\n")
    assert todo.run_all(then_dispatch=False) == ["a", "fail"]
    todo.write("# cut\n")
    todo.dispatch(times=2)
    todo.write("## Elsewhere\n* [ ] fail\n    1. [ ] a\n")
    assert todo.run_all() == []
    assert todo.verdicts() == {"fail": "failed", "a": "closed"}
    assert "> lowtide: failed" in todo.read()


@pytest.mark.parametrize(
    "anew",
    [
        lambda done: f"{done}- [ ] a\n",
        lambda done: f"- [ ] a\n{done}",
        lambda done: "- [ ] a\n",
        lambda done: done.replace("[x]", "[ ]"),
    ],
)
def test_a_ticked_title_that_is_written_anew_runs_again(todo, anew):
    todo.write("- [ ] a\n")
    todo.run_all()
    todo.write(anew(todo.read()))
    assert todo.run_all() == ["a"]
    assert "[ ]" not in todo.read()
    assert todo.read().count("> lowtide:") == todo.read().count("[x]")


def test_lines_that_read_alike_each_run_once(todo):
    todo.write("- [ ] a\n  fail\n- [ ] a\n  fine\n- [ ] a\n  fine\n")
    todo.dispatch()
    todo.write("- [ ] a\n  fine\n- [ ] a\n  fail\n- [ ] a\n  fine\n")
    assert sorted(todo.run_all()) == ["a\n\nfail", "a\n\nfine", "a\n\nfine"]
    assert todo.run_all() == []
    assert [line[:5] for line in todo.read().splitlines()[::3]] == ["- [x]", "- [ ]", "- [x]"]


def test_a_failed_task_stays_open_until_it_is_edited(todo, clock):
    todo.write("- [ ] fail\n")
    todo.run_all()
    assert todo.read().startswith("- [ ] fail\n  > lowtide: failed") and "it broke" in todo.read()
    clock.advance(days=40)
    todo.drop_records()
    assert todo.run_all() == []

    todo.append("  try harder\n")
    assert todo.run_all() == ["fail\n\ntry harder"]
    todo.write(todo.read().replace("] fail", "] mended"))
    assert todo.run_all() == ["mended\n\ntry harder"]
    assert todo.read().count("> lowtide:") == 1 and todo.read().startswith("- [x] mended")


def test_a_retry_by_hand_ticks_the_task(todo):
    todo.write("- [ ] fail\n")
    todo.run_all()
    retry(todo.store, todo.job_of("fail").id)
    todo.append("  edited as well\n")
    todo.dispatch()
    assert todo.work(state="succeeded") == ["fail\n\nedited as well"]
    todo.dispatch()
    assert todo.read().startswith("- [x] fail") and "failed" not in todo.read()


def test_reruns_wait_for_their_cooldown_and_stop_at_their_cap(todo, clock):
    todo.settings["rerun"] = {"after": "1h", "times": 2}
    todo.write("- [ ] fail\n- [ ] blocked\n")
    assert todo.run_all() == ["fail", "blocked"]
    runs = []
    for _ in range(6):
        clock.advance(minutes=30)
        runs.append(todo.run_all())
    assert runs == [[], ["fail"], [], ["fail"], [], []]


def test_an_unknown_outcome_is_left_to_a_person_even_after_an_edit(todo):
    todo.write("- [ ] a\n")
    todo.dispatch()
    todo.work(state="unknown")
    todo.append("  more\n")
    assert todo.run_all() == []
    assert todo.verdicts() == {"a": "unknown"}


def test_a_failed_task_is_not_run_again_when_its_record_is_lost(todo):
    todo.write("- [ ] fail\n")
    todo.run_all()
    forget_source(todo.store, "todo")
    assert todo.run_all() == []
    assert todo.verdicts() == {"fail": "held"}


def test_a_serial_source_runs_one_task_at_a_time(todo):
    todo.write("- [ ] a\n- [ ] b\n")
    todo.dispatch(serial=True)
    assert len(todo.claim()) == 1


def crash_once(monkeypatch, owner, name, *, after):
    original = getattr(owner, name)

    def crash(*args, **kwargs):
        monkeypatch.setattr(owner, name, original)
        if after:
            original(*args, **kwargs)
        raise RedisUnavailable("crash")

    monkeypatch.setattr(owner, name, crash)


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize(("owner", "step"), [(ledger.Ledger, "save"), (Enqueuer, "enqueue")])
def test_a_crash_around_the_enqueue_neither_loses_nor_doubles(
    todo, monkeypatch, owner, step, after
):
    todo.write("- [ ] a\n")
    crash_once(monkeypatch, owner, step, after=after)
    with pytest.raises(RedisUnavailable):
        todo.dispatcher().run_once()
    assert todo.work() + todo.run_all() + todo.run_all() == ["a"]
    assert todo.read().startswith("- [x] a")


@pytest.mark.parametrize("after", [False, True])
def test_a_crash_around_the_tick_runs_nothing_again(todo, monkeypatch, clock, after):
    todo.write("- [ ] a\n")
    todo.run_all(then_dispatch=False)
    crash_once(monkeypatch, file.FileSource, "write_back_all", after=after)
    assert todo.run_all() == []
    clock.advance(seconds=20)
    assert todo.run_all() == []
    assert todo.read().startswith("- [x] a") and todo.read().count("lowtide:") == 1


def test_a_listing_from_before_another_dispatchers_tick_is_thrown_away(todo, monkeypatch):
    todo.write("- [ ] a\n")
    todo.dispatch()
    poll = file.FileSource.poll

    def slow_poll(source):
        monkeypatch.setattr(file.FileSource, "poll", poll)
        listing = poll(source)
        todo.work()
        todo.dispatch()
        return listing

    monkeypatch.setattr(file.FileSource, "poll", slow_poll)
    todo.dispatch()
    assert todo.run_all() == []


def test_racing_dispatchers_run_and_tick_each_task_once(todo):
    titles = [f"task {number:02}" for number in range(30)]
    todo.write("".join(f"- [ ] {title}\n" for title in titles))
    ran = []
    for _ in range(3):
        racers = [threading.Thread(target=todo.dispatcher().run_once) for _ in range(3)]
        for racer in racers:
            racer.start()
        ran += todo.work()
        for racer in racers:
            racer.join()
    assert sorted(ran + todo.run_all()) == titles
    assert todo.read().count("[x]") == todo.read().count("> lowtide:") == 30


def test_a_task_that_is_refused_holds_up_no_other(todo):
    todo.write(f"- [ ] huge\n  {'x' * 1_100_000}\n- [ ] fine\n")
    (error,) = todo.dispatcher().run_once()
    assert '"huge" cannot be queued' in str(error)
    assert todo.verdicts() == {"huge": "held", "fine": "waiting"}


def test_a_source_is_bound_to_the_file_that_it_first_read(todo, tmp_path):
    todo.write("- [ ] a\n")
    todo.run_all(then_dispatch=False)
    todo.path = todo.path.rename(tmp_path / "moved.md")
    (error,) = todo.dispatcher().run_once()
    assert "lowtide sources adopt todo" in str(error)
    assert todo.read() == "- [ ] a\n"

    adopt(todo.store, "todo", todo.health().place.replace("todo.md", "moved.md"))
    assert todo.run_all() == []
    assert todo.read().startswith("- [x] a")


def test_a_renamed_source_does_not_run_its_tasks_again(todo):
    todo.write("- [ ] a\n")
    todo.dispatch()
    todo.name = "renamed"
    (error,) = todo.dispatcher().run_once()
    assert "lowtide sources forget todo" in str(error)
    assert todo.waiting() == ["a"]


def test_a_name_that_was_taken_back_is_no_dead_source(todo, store, clock):
    todo.write("- [ ] a\n")
    todo.dispatch()
    todo.name = "renamed"
    todo.dispatcher().run_once()
    assert [source.name for source in read_health(store).sources] == ["renamed", "todo"]
    todo.name = "todo"
    clock.advance(minutes=5)
    todo.dispatcher().run_once()
    assert [source.name for source in read_health(store).sources] == ["todo"]


def test_the_outbox_gets_follow_ups_and_what_needs_a_person(todo, tmp_path):
    todo.settings["outbox"] = tmp_path / "out.md"
    todo.write("- [ ] blocked\n- [ ] propose\n- [ ] fail\n")
    todo.run_all()
    assert todo.run_all() == []
    proposed = checklist.Checklist((tmp_path / "out.md").read_text(), None).tasks
    assert [(task.title, task.tags) for task in proposed] == [
        ("Needs you: blocked", set()),
        ("next \\#peak", set()),
    ]


def test_a_note_does_not_change_how_a_western_file_is_read(todo):
    todo.path.write_bytes("- [ ] café\n".encode("cp1252"))
    source = todo.source()
    (task,) = source.poll().tasks
    source.write_back(TaskOutcome(task.id, task.fingerprint, None, "j1", False, "failed - AÇÃO"))
    assert [(t.title, t.noted_job) for t in source.poll().tasks] == [("café", "j1")]


def test_ticks_that_are_due_together_take_one_write(todo, monkeypatch):
    todo.write("".join(f"- [ ] task {number % 200}\n" for number in range(250)))
    todo.run_all(then_dispatch=False)
    swaps, swap = [], file.os.replace
    monkeypatch.setattr(file.os, "replace", lambda *paths: swaps.append(swap(*paths)))
    todo.dispatch()
    assert (len(swaps), todo.read().count("[x]"), todo.read().count("> lowtide:")) == (1, 250, 250)
    assert todo.run_all() == []


def test_of_two_outcomes_that_are_due_together_the_later_is_written(todo, clock):
    todo.write("- [ ] fail\n")
    todo.run_all(then_dispatch=False)
    clock.advance(seconds=1)
    retry(todo.store, todo.job_of("fail").id)
    todo.work(state="succeeded")
    todo.dispatch()
    assert todo.read().startswith("- [x] fail\n  > lowtide: succeeded")
