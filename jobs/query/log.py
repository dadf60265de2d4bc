"""An execution's output on its way to Redis, where any host can read it."""

import base64
import json
import threading
import zlib

HEAD_BYTES = 768 * 1024
TAIL_BYTES = 256 * 1024

_START_OF_RETURNED_BYTES = 512 * 1024
_LEAST_FOLDED_BYTES = 2048
_PROBE_BYTES = 16
_MOST_MISSES = 200


class Log:
    """Keeps the start and the end of any amount of output.

    The handler's thread writes; the worker's thread ships. The start is shipped as it comes, and
    the end once the log is closed.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept = bytearray()
        self._tail = bytearray()
        self._sent = 0
        self._written = 0

    def write(self, chunk: bytes) -> None:
        with self._lock:
            room = max(0, HEAD_BYTES - self._written)
            self._written += len(chunk)
            self._kept += chunk[:room]
            self._tail += chunk[room:]
            del self._tail[:-TAIL_BYTES]

    def note(self, text: str) -> None:
        """A line of lowtide's own among the job's output."""
        self.write(f"[lowtide: {text}]\n".encode(errors="replace"))

    def note_returned(self, text: str) -> None:
        """Keep what was paid for, though it does not become the job's result."""
        whole = text.encode(errors="backslashreplace")
        fits = len(whole) < HEAD_BYTES + TAIL_BYTES
        kept = whole if fits else whole[:_START_OF_RETURNED_BYTES]
        self.note("it returned" if fits else "the start of what it returned")
        self.write(f"{kept.decode(errors='ignore')}\n".encode())

    def close(self) -> None:
        if self._tail:
            with self._lock:
                self._kept += self._ending()
                self._tail.clear()

    def whole(self) -> bytes:
        """All that it will hold once it is closed."""
        with self._lock:
            return bytes(self._kept + self._ending())

    def _ending(self) -> bytes:
        left_out = self._written - HEAD_BYTES - TAIL_BYTES
        note = f"{describe_cut(left_out)}\n" if left_out > 0 and self._tail else ""
        return note.encode() + self._tail

    @property
    def is_long(self) -> bool:
        """Whether `fold` may gain anything."""
        return self._written >= _LEAST_FOLDED_BYTES

    @property
    def unsent_size(self) -> int:
        return len(self._kept) - self._sent

    def unsent(self) -> tuple[int, bytes]:
        """The offset and the bytes that Redis has not confirmed yet."""
        with self._lock:
            return self._sent, bytes(self._kept[self._sent :])

    def confirm(self, size: int) -> None:
        with self._lock:
            self._sent += size


def describe_cut(left_out: int) -> str:
    return f"\n[lowtide: {left_out:,} bytes left out]"


def fold(log: bytes, result_json: bytes) -> str | None:
    """The log as pieces of the job's result and what lies between them, if that halves it.

    A command's stdout is both, and would be stored twice.
    """
    if len(log) < _LEAST_FOLDED_BYTES or not (text := _text_of(result_json)):
        return None
    parts: list[tuple[str, int, int]] = []
    in_log = in_text = misses = 0
    while in_text + _PROBE_BYTES <= len(text) and misses < _MOST_MISSES:
        found = log.find(text[in_text : in_text + _PROBE_BYTES], in_log)
        if found < 0:  # The log has left this part out, or other output lies within it.
            in_text, misses = in_text + _PROBE_BYTES * (misses + 1), misses + 1
            continue
        length = _common_length(log, found, text, in_text)
        parts.append((log[in_log:found].decode("latin-1"), in_text, length))
        in_log, in_text = found + length, in_text + length
    parts.append((log[in_log:].decode("latin-1"), 0, 0))
    folded = base64.b64encode(zlib.compress(json.dumps(parts).encode(), 1)).decode()
    return folded if len(folded) < len(log) / 2 else None


def unfold(folded: bytes, result_json: bytes) -> bytes:
    text = _text_of(result_json)
    parts = json.loads(zlib.decompress(base64.b64decode(folded))) if folded else []
    return b"".join(own.encode("latin-1") + text[at : at + length] for own, at, length in parts)


def _text_of(result_json: bytes) -> bytes:
    text: str = json.loads(result_json) if result_json.startswith(b'"') else ""
    return text.encode(errors="replace")


def _common_length(one: bytes, in_one: int, other: bytes, in_other: int) -> int:
    length, step = 0, 4096
    while step:
        piece = other[in_other + length : in_other + length + step]
        if len(piece) == step and one.startswith(piece, in_one + length):
            length += step
        else:
            step //= 2
    return length
