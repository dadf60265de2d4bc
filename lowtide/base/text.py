"""Text for people to read: on one line, counted, or as a digest."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence

SUMMARY_LENGTH = 200
TITLE_LENGTH = 120
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[ -/]*[0-~])")
_CONTROLS = re.compile("[\x00-\x08\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def one_line(text: str, length: int = SUMMARY_LENGTH) -> str:
    """Text without control codes or line breaks, cut between characters as people see them."""
    if not text.isprintable():
        text = _CONTROLS.sub("", _ESCAPES.sub("", text))
    plain = " ".join(text.split())
    if len(plain) <= length:
        return plain
    return _without_last_character(plain[:length]).rstrip() + "…"


def _without_last_character(text: str) -> str:
    if text[-2:].isascii():  # On one line, no two of these make one character.
        return text[:-1]
    import regex  # It is slow to import and to search with, and few texts need it.

    return text[: max(character.start() for character in regex.finditer(r"\X", text))]


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def counted(counts: Mapping[str, int]) -> str:
    """Like "2 running, 1,000 waiting", without those of which there are none."""
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)


def first_few(names: Sequence[str], most: int = 5) -> str:
    """Like "a, b and 3 more"."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def first_bytes(text: str, most: int) -> str:
    """As much of its start as takes that many bytes of UTF-8, without half a character."""
    return text.encode(errors="replace")[:most].decode(errors="ignore")


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
