"""How each script reaches Redis: as a function where Redis takes one, or else through EVAL."""

import time
from collections.abc import Callable
from typing import Any

import redis

from lowtide.store.script import Script

# A server that is full or read-only refuses to load a function, and so does an ACL. And two
# versions of lowtide on one server would replace each other's functions at every call.
_LOAD_AGAIN_S = 600.0

Command = tuple[Any, ...]
Ask = Callable[[Command], Any]  # gives Redis's reply, or its error


class Loader:
    """Gives the start of the command that runs a script. Redis may forget scripts at any time."""

    def __init__(self) -> None:
        self._seen: set[Command] = set()  # that Redis has run
        self._loaded_until: dict[Script, float] = {}
        self._refused_until: dict[Script, float] = {}

    def guess(self, script: Script) -> Command:
        """The reply to it may be one that `is_missing`."""
        if script.function and time.monotonic() >= self._refused_until.get(script, 0):
            return "FCALL", script.function
        return "EVALSHA", script.sha

    def ensure(self, script: Script, ask: Ask) -> Command:
        """For a script that others follow. If it had to be sent again, it would come after them."""
        start = self.guess(script)
        # Without arguments, a function of ours does nothing.
        if start in self._seen or (start[0] == "FCALL" and not is_missing(ask((*start, 0)))):
            return start
        return self._load(script, ask)

    def replace(self, script: Script, ask: Ask) -> Command:
        """For a script that was missing. Others may be too."""
        self.forget()
        return self._load(script, ask)

    def note_ran(self, script: Script, start: Command) -> None:
        self._seen.add(("EVALSHA", script.sha) if start[0] == "EVAL" else start)

    def forget(self) -> None:
        self._seen.clear()

    def _load(self, script: Script, ask: Ask) -> Command:
        start, now = self.guess(script), time.monotonic()
        if start[0] == "FCALL":
            if now >= self._loaded_until.get(script, 0):
                self._loaded_until[script] = now + _LOAD_AGAIN_S
                reply = ask(("FUNCTION", "LOAD", "REPLACE", script.function_source))
                if not isinstance(reply, redis.RedisError):
                    return start
            self._refused_until[script] = now + _LOAD_AGAIN_S
        return "EVAL", script.source


def is_missing(reply: Any) -> bool:
    """Whether Redis lacks the script, or will not let us call it that way. It has not run then."""
    if not isinstance(reply, redis.ResponseError):
        return False
    text = str(reply).lower()
    return (
        isinstance(reply, redis.exceptions.NoScriptError)
        or text.startswith(("function not found", "unknown command"))
        or (isinstance(reply, redis.exceptions.NoPermissionError) and "'fcall'" in text)
    )
