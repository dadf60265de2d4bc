"""The worker's part in an agent's session: keeping it on record, and saying when to park."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from lowtide.admission.reasons import Blocker, explain
from lowtide.admission.scope import Scope
from lowtide.base.errors import LowtideError
from lowtide.jobs.model.session import Session
from lowtide.jobs.policy.handlers import AgentHandler
from lowtide.jobs.running.job import Execution
from lowtide.store import Script, Store, present

_KEEP_SESSION = Script("jobs/keep_session")
_ASK_EVERY_S = 0.5


@contextmanager
def keeping_session(
    store: Store, host: str, handler: AgentHandler, execution: Execution
) -> Iterator[None]:
    """It has a thread of its own, since the agent's output must be read while Redis is away."""
    keeps_asking = bool(set(handler.park) - {"hold"}) and not execution.is_metered
    unsent: list[Session] = []
    is_over = threading.Event()
    reason: str | None = None

    def ask() -> None:
        nonlocal reason
        while not is_over.wait(_ASK_EVERY_S):
            if not ((count := len(unsent)) or keeps_asking):
                continue
            request = {"job": execution.job_id, "execution": execution.id}
            session = replace(unsent[count - 1], host=host).as_fields() if count else None
            with suppress(LowtideError):
                reply = store.run(_KEEP_SESSION, present(request | {"session": session})) or {}
                del unsent[:count]
                is_blocked = keeps_asking and "blocker" in reply
                reason = _in_words(reply["blocker"], reply["now_ms"]) if is_blocked else None

    execution.on_session, execution.why_park = unsent.append, lambda: reason
    threading.Thread(target=ask, name="lowtide-session", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _in_words(blocker: Blocker, now_ms: int) -> str:
    if blocker["code"] == "budget":
        return f"the {blocker['period']} budget of {Scope.parse(blocker['scope']).label} is used up"
    return explain(blocker, now_ms).detail
