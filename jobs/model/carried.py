"""What a job carries for its caller, and lowtide only hands on: metadata and a trace context."""

import json
import re
from collections.abc import Mapping
from typing import Any

from lowtide.base.errors import UsageError, quoted

MOST_METADATA_BYTES = 4096  # It is copied into each receipt.
_MOST_NESTING = 20
_FORM_OF = {
    # A later version of the format may have more parts. An id of all zeros is none.
    "traceparent": re.compile(
        r"(?!ff|00.{53}-)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}"
        r"(-[!-~]{0,200})?"
    ),
    "tracestate": re.compile(r"[!-~][\t -~]{0,1023}"),
}


def check_object(name: str, given: Any) -> str | None:
    """As JSON, or None if it is empty. A command line gives it as JSON already."""
    try:
        value = json.loads(given) if isinstance(given, str) else given
        if not isinstance(value, Mapping):
            raise TypeError(f"{quoted(given)} is no object")
        _check_keys(value := dict(value), _MOST_NESTING)
        text = json.dumps(value, separators=(",", ":"), allow_nan=False, ensure_ascii=False)
        size = len(text.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f'{name} must be a JSON object, like {{"order": 17}}: {error}.') from None
    if size > MOST_METADATA_BYTES:
        raise UsageError(
            f"{name} takes {size:,} bytes, over the limit of 4 KiB. Pass an id to look it up by."
        )
    return text if value else None


def is_header(name: str, given: Any) -> bool:
    return isinstance(given, str) and bool(_FORM_OF[name].fullmatch(given))


def check_header(name: str, given: Any) -> str | None:
    """None if it is empty, as a shell gives a variable that is not set."""
    if given != "" and not is_header(name, given):
        raise UsageError(f"{quoted(given)} is no {name} of W3C Trace Context. Pass that header.")
    return given or None


def _check_keys(value: Any, levels_left: int) -> None:
    if not isinstance(value, dict | list | tuple):
        return
    if not levels_left:
        raise ValueError(f"it is nested over {_MOST_NESTING} deep")
    for key in value if isinstance(value, dict) else ():
        if not isinstance(key, str):  # JSON would quietly turn it into text.
            raise TypeError(f"the key {quoted(key)} is not text")
    for item in value.values() if isinstance(value, dict) else value:
        _check_keys(item, levels_left - 1)
