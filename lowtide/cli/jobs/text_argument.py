"""A job's text, as a command is given it: typed out, or on stdin for `-`."""

import os
import sys
from pathlib import Path

from lowtide.base.textfile import BOM, MIB, decode, read_at_most


def text_of(given: str, encoding: str | None = None) -> str:
    if given != "-":
        return _as_typed(given)
    raw = read_at_most(sys.stdin.buffer, "stdin", 4 * MIB)  # as UTF-8 it may be smaller
    return decode(raw, "stdin", encoding=encoding)[0].removeprefix(BOM)


def _as_typed(text: str) -> str:
    """A terminal whose encoding is not the locale's would otherwise send question marks."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return decode(os.fsencode(text), Path("the text"))[0]
    return text
