"""A to-do whose job Redis has forgotten does not run again, however late its list is read."""

from contextlib import closing

import pytest

from lowtide.admission.scope import Scope
from lowtide.jobs.control.resume import resume
from lowtide.jobs.upkeep.witness import Witness
from lowtide.store import keys
from tests.support.snapshot import take_snapshot


@pytest.fixture
def look(todo, clock):
    """Redis has forgotten a running to-do, and the fleet was resumed a while ago."""
    witness = Witness(todo.store, "a dispatcher", None, is_dispatcher=True)

    def look(seconds=1):
        clock.advance(seconds=seconds)
        witness.look()

    go_back = take_snapshot(todo.store)
    todo.write("- [ ] Pay once\n")
    todo.dispatch()
    assert todo.claim()
    look()
    go_back()
    look()
    resume(todo.store, Scope("global"))
    look(600)
    return look


def test_the_first_poll_after_the_loss_starts_nothing(todo, look):
    assert todo.run_all() + todo.run_all() == []
    assert todo.verdicts() == {"Pay once": "unknown"}

    look()
    assert not todo.store.redis.exists(keys.DOUBTS)
    todo.write("- [ ] Pay once\n- [ ] New\n")
    assert todo.run_all() == ["New"]


def test_a_poll_that_fails_is_not_the_first(todo, look):
    todo.path.rename(away := todo.path.with_name("away"))
    with closing(todo.dispatcher()) as dispatcher:
        assert dispatcher.run_once()
    look(600)
    away.rename(todo.path)
    assert todo.run_all() == []
