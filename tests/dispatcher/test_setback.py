"""To-dos and schedules after Redis has gone back in time."""

from contextlib import closing

import pytest

from lowtide.admission.scope import Scope
from lowtide.dispatcher.daemon import Dispatcher
from lowtide.dispatcher.settings import DispatcherSettings
from lowtide.jobs.control.resume import resume
from lowtide.jobs.query.selection import list_jobs
from tests.support.snapshot import take_snapshot


@pytest.fixture
def dispatch(todo, store, tmp_path):
    """Each pass is that of a new dispatcher on the same host."""

    def dispatch(settings=None):
        settings = settings or todo.all_settings()
        with closing(Dispatcher(store, settings, timezone="UTC", home=tmp_path)) as dispatcher:
            assert dispatcher.run_once() == []

    return dispatch


def states(store):
    everything = ("waiting", "running", "succeeded", "unknown")
    return {job.title: job.state for state in everything for job in list_jobs(store, state)}


def test_a_ticked_task_keeps_its_note_and_no_task_runs_again(todo, store, dispatch, fleet):
    todo.write("- [ ] running then\n- [ ] waiting then\n")
    dispatch()
    (running,) = todo.claim(1)
    go_back = take_snapshot(store)
    todo.settle(running)
    todo.work()
    todo.append("- [ ] running now\n")
    dispatch()
    todo.claim(1)
    dispatch()
    ticked = todo.read().partition("- [ ]")[0]
    assert ticked.count("[x]") == 2

    go_back()
    dispatch()
    resume(store, Scope("global"))
    assert todo.work() == []
    fleet.pass_time(20)
    dispatch(), dispatch()
    assert todo.read().startswith(ticked)
    assert states(store) == {
        "running then": "succeeded",
        "waiting then": "succeeded",
        "running now": "unknown",
    }

    fleet.clock.advance(minutes=1)
    dispatch()
    todo.append("- [ ] fresh\n")
    dispatch()
    assert todo.work() == ["fresh"]


def test_a_schedules_latest_occurrence_needs_a_person(todo, store, dispatch, clock):
    schedule = {"cron": "0 * * * *", "handler": "agent", "text": "hourly"}
    settings = DispatcherSettings.model_validate({"schedules": {"s": schedule}})
    dispatch(settings)
    go_back = take_snapshot(store)
    clock.advance(hours=1)
    dispatch(settings)
    assert todo.work() == ["hourly"]
    go_back()
    dispatch(settings)
    assert states(store) == {"hourly": "unknown"}
