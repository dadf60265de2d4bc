"""Receipts and answers on their way back to the threads that their messages came from."""

from contextlib import suppress
from typing import Any, Protocol

from lowtide.dispatcher.receipts import delivery, wording
from lowtide.dispatcher.router.routing import result_text, shortened
from lowtide.dispatcher.router.settings import BaseChannel
from lowtide.jobs.query.events import Ended, Event
from lowtide.jobs.query.records import NoSuchJob, fetch_with_result
from lowtide.store import Store

_LONGEST_RESULT = 10_000


class Replier(Protocol):
    def reply(self, to: dict[str, Any], text: str, reply_id: str) -> None:
        """Post `text` as plain text. `to` is a message's `reply_to`; a retry has the same id."""


class Replies:
    """The destination that answers the messages of one channel."""

    def __init__(self, store: Store, name: str, settings: BaseChannel, replier: Replier) -> None:
        self.name = f"reply:{name}"
        self._store = store
        self._channel = name
        self._settings = settings
        self._replier = replier

    def ready(self) -> bool:
        return True

    def compose(self, event: Event) -> delivery.Message | None:
        if not (self._settings.reply and isinstance(event, Ended)):
            return None
        receipt, origin = event.receipt, event.receipt.origin or {}
        if origin.get("channel") != self._channel:
            return None
        detail = self._settings.reply_detail(is_public=origin["is_public"])
        lines = [f"Job {receipt.job_id}: {wording.outcome(receipt)}"]
        if detail == "result" and (result := self._result(receipt.job_id)):
            lines.append(result)
        elif detail != "outcome":
            lines += wording.explanation(receipt)
        text = "\n".join(lines).encode(errors="replace").decode()
        return {"to": origin["reply_to"], "text": text, "id": event.id}

    def send(self, message: delivery.Message) -> None:
        self._replier.reply(message["to"], message["text"], message["id"])

    def _result(self, job_id: str) -> str:
        text = ""
        with suppress(NoSuchJob):
            text = result_text(fetch_with_result(self._store, job_id)[1])
        return shortened(text, _LONGEST_RESULT)
