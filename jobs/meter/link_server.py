"""The worker's end of the link over which its jobs ask it things.

A request is a line of JSON with the execution's token, on a loopback connection of its own. A
permit keeps its connection until it ends, so a job that dies gives its permits back.
"""

import json
import select
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from lowtide.base.errors import LowtideError, RedisUnavailable, UsageError
from lowtide.jobs.in_job.permit import PermitEnd, Wanted
from lowtide.jobs.meter.job_meter import JobMeter, new_token
from lowtide.jobs.meter.permit_call import PermitCall

_LONGEST_LINE = 8 * 1024 * 1024  # room for the largest arguments, with their text escaped
_FIRST_LINE_S = 10
_TELL_EVERY_S = 0.05


class LinkServer:
    def __init__(self) -> None:
        self._open_meters: dict[str, Callable[[], JobMeter | None]] = {}  # by token
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, name="lowtide-link", daemon=True).start()

    def admit(self, open_meter: Callable[[], JobMeter | None]) -> str:
        """Returns a job's address. Its meter is opened only if it asks for anything."""
        self._open_meters[token := new_token()] = open_meter
        return f"{self.port}:{token}"

    def dismiss(self, address: str) -> None:
        del self._open_meters[address.partition(":")[2]]

    def close(self) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()
            except (OSError, RuntimeError):  # out of descriptors or threads for now, or closed
                threading.Event().wait(0.05)

    def _serve(self, connection: socket.socket) -> None:
        # Whatever a job sends must not harm its worker.
        with suppress(Exception), connection, connection.makefile("rb") as lines:
            connection.settimeout(_FIRST_LINE_S)
            request = json.loads(lines.readline(_LONGEST_LINE))
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            open_meter = self._open_meters.get(request["token"])
            if not (open_meter and (meter := open_meter())):
                _send_error(connection, LowtideError("The job is over."))
            elif request["ask"] == "job":
                _send(connection, {"value": describe(meter)})
            elif request["ask"] == "permit":
                _serve_permit(connection, lines, ask_permit(meter, request["wanted"]))
            else:
                meter.note_life()
                try:
                    _send(connection, {"value": meter.job.answer(request["ask"], request["with"])})
                except LowtideError as error:
                    _send_error(connection, error)


def describe(meter: JobMeter) -> dict[str, Any]:
    def for_sdks(addresses: dict[str, str]) -> dict[str, Any]:
        return {sdk: {"base_url": url, "api_key": meter.token} for sdk, url in addresses.items()}

    apis = {it.provider: for_sdks(meter.addresses_of(it.provider)) for it in meter.bill.payers}
    return meter.job.describe() | {"api": for_sdks(meter.addresses), "apis": apis}


def ask_permit(meter: JobMeter, wanted: Wanted) -> PermitCall:
    payer = meter.bill.payer_at(wanted.get("provider", meter.bill.payer.provider))
    return PermitCall(meter, payer, wanted)


def _serve_permit(connection: socket.socket, lines: Any, permit: PermitCall) -> None:
    ending: PermitEnd = {"is_unused": True}
    try:
        if _await_grant(connection, permit):
            ending = {}  # If the job dies now, the call may have been made.
            _send(connection, {"granted": True})
            ending = json.loads(lines.readline(_LONGEST_LINE))
    finally:
        permit.end(ending)
    _send(connection, {"ended": True})


def _await_grant(connection: socket.socket, permit: PermitCall) -> bool:
    """False if it is refused, or if the job gives up or dies first."""
    granted: Future[None] = permit.granted
    said, watch = None, select.poll()
    watch.register(connection, select.POLLIN)
    while not watch.poll(0):
        try:
            granted.result(_TELL_EVERY_S)
            return True
        except TimeoutError:
            if said != (said := permit.waits_for):
                _send(connection, {"waits_for": said})
        except LowtideError as error:
            _send_error(connection, error)
            break
    return False


def _send_error(connection: socket.socket, error: LowtideError) -> None:
    kind = next((k for k in (RedisUnavailable, UsageError) if isinstance(error, k)), type(error))
    _send(connection, {"error": kind.__name__, "message": str(error)})


def _send(connection: socket.socket, message: dict[str, Any]) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")
