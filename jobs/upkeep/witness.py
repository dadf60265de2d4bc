"""Noticing that Redis forgets. lua/lib/running/setback.lua says what follows."""

import json
import logging
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from lowtide.base.text import digest
from lowtide.store import Call, Script, Store
from lowtide.store.durability import STOP_EVICTING, eviction

_WITNESS = Script("jobs/witness")
FOLDER = "seen"  # in LOWTIDE_HOME

_EVERY_S = 0.5
_BEHIND_S = 0.005

logger = logging.getLogger(__name__)


class Witness:
    """Every worker and dispatcher has one. It keeps a mark of how far it has seen Redis get.

    The mark is also kept in `home`, so that the next process there can tell as well.
    """

    def __init__(
        self, store: Store, name: str, home: Path | None, *, is_dispatcher: bool = False
    ) -> None:
        self._store, self._name, self._is_dispatcher = store, name, is_dispatcher
        database = store.redis.connection_pool.connection_kwargs.get("db", 0)
        self._file = home and home / FOLDER / f"{digest(store.address, database)}.json"
        self.mark = self._kept = self._load()
        self.has_looked = False
        self.objection: str | None = None  # why nothing may start on this Redis

    def look(self) -> float:
        """Look once, and return the seconds until the next look."""
        return self.read(self._store.run(*self.call()))

    def catch_up(self) -> None:
        """Look until every job that may have run is in doubt."""
        while self.look() == _BEHIND_S:
            pass

    def call(self) -> Call:
        """For a caller that sends it along with other scripts; `read` takes the reply."""
        return _WITNESS, {"by": self._name, "mark": self.mark, "is_dispatcher": self._is_dispatcher}

    def read(self, reply: Any) -> float:
        if reply.get("is_setback"):
            logger.error("Redis has lost data, so the fleet is paused. See `lowtide status`.")
        cause = eviction(reply["memory"])
        objection = cause and f"Redis can evict: {cause}. {STOP_EVICTING}"
        if objection and objection != self.objection:
            logger.error("%s Nothing starts until then.", objection)
        self.mark, self.objection, self.has_looked = reply["mark"], objection, True
        self.keep()
        return _BEHIND_S if reply["is_behind"] else _EVERY_S

    def saw_event(self, event_id: str) -> None:
        self.mark = self.mark | {"event": event_id}

    def keep(self) -> None:
        """Where the disk refuses, this process can still tell."""
        if not self._file or self.mark == self._kept:
            return
        draft = self._file.with_suffix(f".{secrets.token_hex(4)}")
        with suppress(OSError):
            self._file.parent.mkdir(mode=0o700, exist_ok=True)
            try:
                draft.write_text(json.dumps(self.mark))
                draft.replace(self._file)
                self._kept = self.mark
            finally:
                draft.unlink(missing_ok=True)

    def _load(self) -> dict[str, str]:
        with suppress(OSError, ValueError):
            return dict(json.loads(self._file.read_bytes())) if self._file else {}
        return {}
