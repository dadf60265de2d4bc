"""One message at set times, in place of one for each job.

Each time is queued as an event would be, so it is sent once by any number of dispatchers, and
tried again like any receipt. The last one that was queued is where the next digest begins.
Only its times wait in Redis. It is written as it is sent, so it keeps no text of a deleted job.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from lowtide.base.text import first_bytes
from lowtide.base.units import from_ms, to_ms
from lowtide.dispatcher.receipts import wording
from lowtide.dispatcher.receipts.delivery import Delivery, Message
from lowtide.dispatcher.receipts.notify import NotifyDestination
from lowtide.dispatcher.schedules.state import State
from lowtide.jobs.query.events import Event
from lowtide.store import Store

MOST_BYTES = 1800  # WeCom takes 2,048 with the title, and Discord 2,000 characters

_CUT = "\n… `lowtide report` has the rest."

Write = Callable[[datetime, datetime], Message | None]  # of the time between these two


def digest_message(title: str, text: str, *, needs_person: bool) -> Message:
    body = wording.defuse(text)
    if len(body.encode()) > MOST_BYTES:
        start = first_bytes(body, MOST_BYTES - len(_CUT.encode()))
        body = start.rpartition("\n")[0] + _CUT  # Half a command is worse than none.
    return {"title": title, "body": body, "tone": "warning" if needs_person else "success"}


class Digest(Delivery):
    def __init__(
        self, store: Store, to: NotifyDestination, cron: str, zone: str, write: Write
    ) -> None:
        name = to.name.replace("notify:", "digest:", 1)
        super().__init__(store, _Writer(name, to, write))
        self._cron, self._zone = cron, zone

    def _collect(self) -> bool:
        now_ms = to_ms(self._store.now())
        if (position := self._position()) is None:
            self._queue([], through=f"{now_ms}-0")
            return False
        last_ms = int(position.partition("-")[0])
        if due_ms := State(self._cron, self._zone, "", last_ms, now_ms).latest_due(now_ms):
            times = {"since_ms": last_ms, "until_ms": due_ms}
            queued = {"id": f"{due_ms}-0", "body": json.dumps(times), "at_ms": now_ms}
            self._queue([queued], through=f"{due_ms}-0")
        return False


@dataclass
class _Writer:
    """The same URL with a queue of its own, for which no event has a message."""

    name: str
    to: NotifyDestination
    write: Write

    def ready(self) -> bool:
        return self.to.ready()

    def compose(self, event: Event) -> None:
        return None

    def send(self, message: Message) -> None:
        if written := self.write(from_ms(message["since_ms"]), from_ms(message["until_ms"])):
            self.to.send(written)
