"""An execution's output on its way to Redis, where any host can read it."""

import threading

HEAD_BYTES = 768 * 1024
TAIL_BYTES = 256 * 1024


class Log:
    """Keeps the start and the end of any amount of output.

    The handler's thread writes; the worker's thread ships. The start is shipped as it comes, and
    the end once the log is closed.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unsent = bytearray()
        self._tail = bytearray()
        self._sent = 0
        self._written = 0

    def write(self, chunk: bytes) -> None:
        with self._lock:
            room = max(0, HEAD_BYTES - self._written)
            self._written += len(chunk)
            self._unsent += chunk[:room]
            self._tail += chunk[room:]
            del self._tail[:-TAIL_BYTES]

    def close(self) -> None:
        with self._lock:
            if (left_out := self._written - HEAD_BYTES - TAIL_BYTES) > 0:
                self._unsent += f"\n[lowtide: {left_out:,} bytes left out]\n".encode()
            self._unsent += self._tail
            self._tail.clear()

    @property
    def unsent_size(self) -> int:
        return len(self._unsent)

    def unsent(self) -> tuple[int, bytes]:
        """The offset and the bytes that Redis has not confirmed yet."""
        with self._lock:
            return self._sent, bytes(self._unsent)

    def confirm(self, size: int) -> None:
        with self._lock:
            self._sent += size
            del self._unsent[:size]
