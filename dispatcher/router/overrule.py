"""A person's verdict on a message, which is also a row to train on."""

from dataclasses import replace

from lowtide.dispatcher.router.inbox import Inbox, State
from lowtide.jobs.control.control import withdraw
from lowtide.jobs.query.records import fetch_many
from lowtide.store import Store


def overrule(store: Store, message_id: str, *, is_wanted: bool, by: str, run: bool = True) -> State:
    """Have a message run after all, or withdraw its job if that still waits.

    Without `run`, the verdict stands and only the training row is kept. No message gets two jobs.
    """
    inbox = Inbox(store)
    while True:
        entry = inbox.get(message_id)
        state = entry.state
        if run:
            state = replace(
                state,
                verdict="accepted" if is_wanted else "rejected",
                waits_for="",
                overruled_by=by,
            )
        if inbox.save(entry, state, label=is_wanted):
            break
    if run and not is_wanted and state.job_id and fetch_many(store, [state.job_id]):
        withdraw(store, state.job_id, f"its message was overruled by {by}")
    return state
