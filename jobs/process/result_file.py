"""A result is whole or it is an error. One that Redis cannot hold is kept in a file."""

import errno
import json
import os
import shutil
import socket
from contextlib import suppress

from lowtide.jobs.in_job.call import RESULT_BYTES
from lowtide.jobs.model.outcome import Happened, Mishap
from lowtide.jobs.model.result import stand_in

_LEAST_FREE_BYTES = 64 * 1024 * 1024  # An endless output must leave room for Redis and the spool.
_TOO_LARGE = "is over the limit of 1 MiB as JSON"


class ResultFile:
    """Takes any amount of output. Only one past the limit reaches the disk as it comes."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._pending = bytearray()
        self._size = 0
        self._trouble = ""

    def write(self, chunk: bytes) -> None:
        self._size += len(chunk)
        self._pending += chunk
        if len(self._pending) > RESULT_BYTES:
            self._flush()

    def discard(self) -> None:
        if self._size > len(self._pending):
            with suppress(OSError):
                os.unlink(self._path)

    def give_to(self, happened: Happened) -> None:
        """As its result, or as an error that names the file."""
        why = _TOO_LARGE
        if self._size <= RESULT_BYTES:
            try:
                document = json.dumps(self._pending.decode(), ensure_ascii=False)
            except UnicodeError:
                why = "is not UTF-8"
            else:
                if not is_too_large(document):
                    happened.result_json = document
                    return
        self.keep_for(happened, why)

    def keep_for(self, happened: Happened, why: str) -> None:
        self._flush()
        fate = f"kept whole in {self._path} on {socket.gethostname()}"
        if self._trouble:
            fate = f"could not be kept in a file: {self._trouble}"
        happened.result_json = None
        if happened.state != "succeeded":
            happened.error = f"{happened.error} ({fate})"
        elif self._trouble:
            happened.mishap = Mishap(f"its result {why}, and {fate}")
        else:
            happened.error = f"its result {why}, so it is {fate}"
            happened.result_json = stand_in(happened.error)

    def _flush(self) -> None:
        data, self._pending = self._pending, bytearray()
        if self._trouble:
            return
        try:
            os.makedirs(folder := os.path.dirname(self._path), 0o700, exist_ok=True)
            if shutil.disk_usage(folder).free < _LEAST_FREE_BYTES + len(data):
                raise OSError(errno.ENOSPC, "the disk is nearly full")
            with open(self._path, "ab") as file:
                file.write(data)
        except OSError as error:
            self._trouble = str(error.strerror)
            self.discard()


def move_to_file(happened: Happened, path: str) -> None:
    """A text is kept as it is, and any other value as JSON."""
    document = str(happened.result_json)
    text = json.loads(document) if document.startswith('"') else document
    file = ResultFile(path)
    file.write(text.encode(errors="backslashreplace"))
    file.keep_for(happened, _TOO_LARGE)


def is_too_large(result_json: str | None) -> bool:
    return len((result_json or "").encode(errors="backslashreplace")) > RESULT_BYTES
