"""The worker's part in an agent's session: keeping it on record, and saying when to park."""

import threading
from contextlib import suppress

from lowtide.admission.reasons import Blocker, explain
from lowtide.admission.scope import Scope
from lowtide.base.errors import LowtideError
from lowtide.jobs.model.session import Session
from lowtide.jobs.running.claim import Claim
from lowtide.store import Script, Store, present

_KEEP_SESSION = Script("jobs/keep_session")
_ASK_EVERY_S = 0.5


class SessionKeeper:
    """It has a thread of its own, since the agent's output must be read while Redis is away.

    Raises RuntimeError if the host has no room for that.
    """

    why_park: str | None = None

    def __init__(self, store: Store, claim: Claim, *, asks_why_park: bool) -> None:
        self._store, self._asks_why_park = store, asks_why_park
        self._whose = {"job": claim.job_id, "execution": claim.execution_id}
        self._unsent: list[Session] = []
        self._is_over = threading.Event()
        threading.Thread(target=self._ask, name="lowtide-session", daemon=True).start()

    def close(self) -> None:
        self._is_over.set()

    def keep(self, session: Session) -> None:
        """Does not block."""
        self._unsent.append(session)

    def _ask(self) -> None:
        while not self._is_over.wait(_ASK_EVERY_S):
            if not ((count := len(self._unsent)) or self._asks_why_park):
                continue
            session = self._unsent[count - 1].as_fields() if count else None
            with suppress(LowtideError):
                request = present(self._whose | {"session": session})
                reply = self._store.run(_KEEP_SESSION, request) or {}
                del self._unsent[:count]
                is_blocked = self._asks_why_park and "blocker" in reply
                self.why_park = _in_words(reply["blocker"], reply["now_ms"]) if is_blocked else None


def _in_words(blocker: Blocker, now_ms: int) -> str:
    if blocker["code"] == "budget":
        return f"the {blocker['period']} budget of {Scope.parse(blocker['scope']).label} is used up"
    return explain(blocker, now_ms).detail
