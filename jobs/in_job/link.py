"""A job's end of the link to its worker."""

import json
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Protocol

from lowtide.base.errors import LowtideError, RedisUnavailable, UsageError
from lowtide.jobs.in_job.permit import CapReached, PermitEnd, PermitRequest, Wanted
from lowtide.jobs.in_job.reporting import TURNED_AWAY

_KINDS: list[type[LowtideError]] = [CapReached, UsageError, RedisUnavailable, *TURNED_AWAY.values()]
_ERRORS = {kind.__name__: kind for kind in _KINDS}
GONE = "The job is over, or its worker has gone."


class Link(Protocol):
    def ask(self, what: str, /, **arguments: Any) -> Any: ...

    def ask_permit(self, wanted: Wanted) -> PermitRequest: ...


class LoopbackLink:
    """That of a job in a process of its own. `address` is a port and a token."""

    def __init__(self, address: str) -> None:
        self._address = address

    def ask(self, what: str, /, **arguments: Any) -> Any:
        with _Connection(self._address, {"ask": what, "with": arguments}) as connection:
            return connection.read()["value"]

    def ask_permit(self, wanted: Wanted) -> PermitRequest:
        return LinkedRequest(self._address, wanted)


def encode(request: dict[str, Any]) -> bytes:
    try:
        return json.dumps(request, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"That is not JSON: {error}. Pass text, numbers, lists and dicts."
        ) from None


class _Connection:
    """One request to the worker, and what follows it, as lines of JSON."""

    def __init__(self, link: str, request: dict[str, Any]) -> None:
        port, _, token = link.partition(":")
        line = encode(request | {"token": token})
        try:
            self._socket = socket.create_connection(("127.0.0.1", int(port)))
        except (OSError, ValueError) as error:
            raise LowtideError(GONE) from error
        self._lines = self._socket.makefile("rb")
        self._send(line)

    def __enter__(self) -> "_Connection":
        return self

    def __exit__(self, *_: object) -> None:
        self._lines.close()
        self._socket.close()

    def write(self, message: Any) -> None:
        self._send(json.dumps(message).encode())

    def _send(self, line: bytes) -> None:
        with suppress(OSError):  # reading tells of it
            self._socket.sendall(line + b"\n")

    def read(self) -> Any:
        try:
            message = json.loads(self._lines.readline())
        except (OSError, ValueError):
            raise LowtideError(GONE) from None
        if "error" in message:
            raise _ERRORS.get(message["error"], LowtideError)(message["message"])
        return message


class LinkedRequest:
    def __init__(self, link: str, wanted: Wanted) -> None:
        self.granted: Future[None] = Future()
        self.waits_for = "its worker has not answered yet"
        self._ended: Future[None] = Future()
        self._connection = _Connection(link, {"ask": "permit", "wanted": wanted})
        threading.Thread(target=self._listen, name="lowtide-permit", daemon=True).start()

    def end(self, ending: PermitEnd) -> Future[None]:
        self._connection.write(ending)
        return self._ended

    def _listen(self) -> None:
        with self._connection as connection:
            try:
                while "ended" not in (message := connection.read()):
                    if "granted" in message:
                        self.granted.set_result(None)
                    self.waits_for = message.get("waits_for", "")
            except LowtideError as error:
                if not self.granted.done():
                    self.granted.set_exception(error)
        self._ended.set_result(None)
