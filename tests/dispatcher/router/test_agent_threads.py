"""A message in the thread of an agent's job goes on in its session."""

from lowtide.jobs.model import payload
from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.model.session import Session
from lowtide.jobs.worker.settlement import settle_call, to_settlement
from tests.dispatcher.router.conftest import CHAT

AGENT = """
trust_agents = true
routes = [{ senders = ["bob"], tenant = "bobs" }]

[handlers.code]
kind = "agent"
agent = "dsh"
"""


def turn(office, text, sender="ada", has_run=True):
    office.judge(text, sender=sender, thread="t", addressed=True)
    (claim,) = office.claim()
    ran = {"session": Session("dsh", "s", "/w", "/w.own"), "details": {"session": "s"}}
    outcome = Outcome("failed", error="blocked: Why?", needs_person=True, **ran if has_run else {})
    office.store.run(*settle_call([to_settlement(claim, outcome)]))
    return payload.decode(claim.payload).args[0], bool(claim.job.session)


def test_a_reply_goes_on_unless_it_is_routed_elsewhere(office):
    office.configure(CHAT.replace('"fix"', '"code"') + AGENT)
    assert turn(office, "Paint it") == ("Paint it", False)
    assert turn(office, "Blue") == ("Blue", True)
    assert turn(office, "Darker") == ("Darker", True)
    assert sum(job.receipt.needs_person for job in office.jobs()) == 1
    text, goes_on = turn(office, "Red", sender="bob")
    assert ("Earlier in this thread" in text, goes_on) == (True, False)


def test_a_thread_starts_afresh_where_the_session_could_not_be_reached(office):
    office.configure(CHAT.replace('"fix"', '"code"') + AGENT)
    turn(office, "Paint it")
    turn(office, "Blue", has_run=False)
    text, goes_on = turn(office, "Hello?")
    assert ("Paint it" in text, goes_on) == (True, False)
