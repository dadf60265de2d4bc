"""What a job prints: masked, passed to its log, and kept in part for its receipt."""

from collections.abc import Callable

from lowtide.base.text import one_line
from lowtide.jobs.model.outcome import EXCERPT_BYTES
from lowtide.jobs.model.secrets import Secrets


class Stream:
    """One of stdout and stderr. Holds a fixed amount, however much is written."""

    size = 0
    _tail = _held_back = b""

    def __init__(self, forward: Callable[[bytes], None], secrets: Secrets) -> None:
        self.head = bytearray()
        self._forward = forward
        self._secrets = secrets

    def write(self, chunk: bytes) -> None:
        shown, self._held_back = self._secrets.mask_stream(self._held_back + chunk)
        self._keep(shown)

    def close(self) -> None:
        if self._held_back:
            self._keep(self._secrets.mask_bytes(self._held_back))
            self._held_back = b""

    def excerpt(self) -> str:
        return self.head.decode(errors="replace").strip() if self.size else ""

    def ending(self) -> str:
        return self._tail.decode(errors="replace").strip()

    def last_line(self) -> str:
        return one_line(self.ending().rpartition("\n")[2])

    def _keep(self, shown: bytes) -> None:
        if shown:
            self.size += len(shown)
            self.head += shown[: EXCERPT_BYTES - len(self.head)]
            self._tail = (self._tail + shown[-EXCERPT_BYTES:])[-EXCERPT_BYTES:]
            self._forward(shown)
