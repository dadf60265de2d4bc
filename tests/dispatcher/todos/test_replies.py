"""A note under a to-do, or a reply from elsewhere, goes on in the session of its agent."""

import pytest

from lowtide.jobs.control import branches
from lowtide.jobs.model import payload
from lowtide.jobs.model.outcome import Hold, Outcome
from lowtide.jobs.model.session import Session
from lowtide.jobs.policy.fleet import FleetPolicy, apply
from lowtide.jobs.query.selection import list_jobs
from lowtide.jobs.worker.settlement import settle_call, to_settlement
from lowtide.service import Service
from tests.support.fake_ticktick import OUTBOX

SESSION = Session("dsh", "s", "/work", "/work.own")
QUESTION = "Which colour?\n1. Red\n2. Blue " + "or so " * 100 + "END"
ASKS = {"error": "blocked: Which", "needs_person": True}


@pytest.fixture
def todo(todo, tmp_path):
    as_agent(todo)
    todo.settings["outbox"] = tmp_path / "outbox.md"
    todo.write("- [ ] Paint the shed\n  With care\n\n  And a brush\n")
    return todo


def as_agent(desk):
    handlers = {"agent": {"kind": "agent", "agent": "dsh"}}
    apply(desk.store, FleetPolicy.model_validate({"handlers": handlers}))


def run(desk, state="succeeded", **outcome):
    """Gives the job's text, and whether it went on in the session."""
    desk.dispatch()
    (claim,) = desk.claim()
    details = {"session": "s"} | ({"question": QUESTION} if "needs_person" in outcome else {})
    ended = Outcome(state, session=SESSION, details=details, **outcome)
    desk.store.run(*settle_call([to_settlement(claim, ended)]))
    desk.dispatch()
    return payload.decode(claim.payload).args[0], bool(claim.job.session)


def write_under_the_note(todo, *lines):
    todo.write(todo.read().replace(")\n", ")\n" + "".join(f"  {line}\n" for line in lines), 1))


def test_a_note_is_the_reply_and_closes_the_outbox_item(todo):
    run(todo, "failed", **ASKS)
    assert "> lowtide: asks (needs you)" in todo.read()
    assert "END" in todo.read()
    assert todo.settings["outbox"].read_text().startswith("- [ ] Needs you")

    write_under_the_note(todo, "Blue,", "please")
    assert run(todo, "failed", **ASKS) == ("Blue,\nplease", True)
    todo.append("  The dark one\n")
    assert run(todo) == ("The dark one", True)
    assert todo.read().startswith("- [x] Paint the shed")
    assert todo.settings["outbox"].read_text().count("- [x] Needs you") == 2
    assert list_jobs(todo.store, "needs_person") == todo.claim() == []


def test_a_reply_that_still_waits_follows_its_note(todo):
    run(todo, "failed", **ASKS)
    todo.append("  Blue\n")
    todo.dispatch()
    todo.append("  No, red\n")
    todo.dispatch()
    todo.dispatch(tenant="acme")  # which withdraws it
    assert run(todo) == ("Blue\nNo, red", True)


def test_a_box_that_is_opened_again_with_a_note_is_a_correction(todo):
    run(todo)
    todo.write(todo.read().replace("[x]", "[ ]") + "  The door too\n")
    assert run(todo) == ("The door too", True)
    assert todo.read().startswith("- [x]")


def test_any_other_edit_starts_anew(todo):
    run(todo, "failed", **ASKS)
    todo.write(todo.read().replace("With care", "Quickly"))
    assert run(todo) == ("Paint the shed\n\nQuickly\n\nAnd a brush", False)


@pytest.mark.parametrize("ends_unseen", [False, True])
def test_a_reply_from_elsewhere_ticks_the_box(todo, ends_unseen):
    run(todo, "failed", **ASKS)
    reply = Service(todo.store, FleetPolicy()).jobs.reply(todo.job_of("Paint the shed").id, "Blue")
    todo.dispatch(times=int(not ends_unseen))
    assert ends_unseen or todo.health().counts == {"waiting": 1}
    assert todo.work() == ["Blue"]
    todo.dispatch(times=2)
    assert todo.read().startswith("- [x]")
    assert (f"(job {reply.id})" in todo.read(), todo.claim()) == (True, [])


def test_no_edit_throws_parked_work_away(todo):
    run(todo, "put_back", is_parked=True, hold=Hold("rate_limited", 0))
    job = todo.job_of("Paint the shed").id
    assert todo.health().counts == {"parked": 1}
    todo.append("  And a ladder\n")
    todo.dispatch(tenant="acme")
    assert [(claim.job_id, bool(claim.job.session)) for claim in todo.claim()] == [(job, True)]
    todo.dispatch()
    assert todo.health().counts == {"running": 1}


def review(desk, decision):
    """The agent leaves a branch and a question, and a person decides about the branch."""
    desk.dispatch()
    (claim,) = desk.claim()
    asks = Outcome("failed", session=SESSION, details={"session": "s", "question": "?"}, **ASKS)
    branch = {"place": '{"branch": "b"}', "branch": "b", "has_changes": True}
    desk.store.run(*settle_call([to_settlement(claim, asks) | branch]))
    desk.dispatch()
    branches.close(desk.store, desk.job_of("Paint the shed"), decision, None, by="ana")


@pytest.mark.parametrize(
    ("decision", "box", "note"), [("kept", "x", "kept"), ("dropped", " ", "failed, and dropped")]
)
def test_keeping_the_branch_without_a_reply_ticks_the_box(todo, decision, box, note):
    review(todo, decision)
    todo.dispatch(times=2)
    assert todo.read().startswith(f"- [{box}] Paint the shed")
    assert (f"> lowtide: {note} " in todo.read(), todo.claim()) == (True, [])


def drop_success(desk, *, is_noted=True):
    desk.dispatch()
    (claim,) = desk.claim()
    branch = {"place": '{"branch": "b"}', "branch": "b", "has_changes": True}
    desk.store.run(*settle_call([to_settlement(claim, Outcome("succeeded")) | branch]))
    job = desk.job_of("Paint the shed")
    desk.dispatch(times=int(is_noted))
    branches.close(desk.store, job, "dropped", None, by="ana")


@pytest.mark.parametrize("is_noted", [True, False])
def test_after_a_drop_the_tick_says_so_and_holds_what_depends_on_it(todo, is_noted):
    todo.write("- [ ] Paint the shed 🆔 paint\n- [ ] Varnish it ⛔ paint 📅 2099-01-01\n")
    drop_success(todo, is_noted=is_noted)
    todo.dispatch(times=2)
    box, note, _ = todo.read().splitlines()
    assert box.startswith("- [x]") and note.startswith("  > lowtide: dropped 20")
    assert todo.verdicts() == {"Paint the shed": "closed", "Varnish it": "held"}
    todo.write(todo.read().replace("[x]", "[ ]"))
    assert todo.run_all() == ["Paint the shed"]


def test_a_drop_leaves_alone_a_line_that_was_written_anew(todo):
    drop_success(todo)
    todo.write("- [ ] Paint the shed\n")
    todo.dispatch()
    assert todo.read() == "- [ ] Paint the shed\n"


def test_a_note_is_still_a_reply_if_the_branch_was_kept_meanwhile(todo):
    review(todo, "kept")
    todo.append("  Blue\n")
    assert run(todo) == ("Blue", True)


def test_keeping_the_branch_completes_the_task_in_ticktick(dida, api):
    as_agent(dida)
    task = api.add("Paint the shed")
    review(dida, "kept")
    dida.dispatch(times=2)
    assert (task["status"], dida.claim()) == (2, [])


def test_in_ticktick_the_note_goes_in_the_description(dida, api):
    as_agent(dida)
    task = api.add("Paint the shed")
    run(dida, "failed", **ASKS)
    assert len(api.titles_in(OUTBOX)) == 1
    task["content"] = "Blue"
    assert run(dida) == ("Blue", True)
    assert api.titles_in(OUTBOX) == []
