"""The outcome of a job, told by lowtide and never left to the job itself."""

import re
import unicodedata
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

SUMMARY_LENGTH = 200
TITLE_LENGTH = 120

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[ -/]*[0-~])")
_CONTROLS = re.compile("[\x00-\x08\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_JOINER = "\u200d"


@dataclass(frozen=True, slots=True)
class Receipt:
    job_id: str
    state: str
    title: str
    summary: str
    error: str
    provider: str
    tenant: str
    handler: str | None
    attempts: int
    ended_at: datetime
    duration: timedelta | None  # None if it never ran
    cost: Decimal | None  # of all attempts; None if nothing was estimated or reported
    needs_person: bool
    corrects: str | None  # the state that an earlier receipt gave, if this one replaces it
    origin: dict[str, Any] | None
    details: dict[str, Any]


def one_line(text: str, length: int = SUMMARY_LENGTH) -> str:
    """Text without control codes or line breaks, cut between characters as people see them."""
    if not text.isprintable():
        text = _CONTROLS.sub("", _ESCAPES.sub("", text))
    plain = " ".join(text.split())
    if len(plain) <= length:
        return plain
    cut = length - 1
    while cut and _continues_a_character(plain, cut):
        cut -= 1
    return plain[:cut].rstrip() + "…"


def _continues_a_character(text: str, index: int) -> bool:
    char = text[index]
    if _is_flag_half(char):
        halves_before = next(
            (n for n in range(index) if not _is_flag_half(text[index - 1 - n])), index
        )
        return halves_before % 2 == 1
    return (
        _JOINER in (char, text[index - 1])
        or unicodedata.category(char).startswith("M")
        or "\U0001f3fb" <= char <= "\U0001f3ff"  # skin tones
        or "\U000e0020" <= char <= "\U000e007f"  # the tags of regional flags
    )


def _is_flag_half(char: str) -> bool:
    return "\U0001f1e6" <= char <= "\U0001f1ff"
