"""A job's call in RQ's JSON format: [function, instance, args, kwargs]."""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from lowtide.base.errors import UsageError, quoted
from lowtide.store import Store
from lowtide.store.transport import RQ_PREFIX

MOST_BYTES = 1024 * 1024
MOST_NESTING = 100

COMMAND = "lowtide.command"
HANDLER = "lowtide.handler"
# RQ looks the function up on the instance, where there is one. Nothing with a dot is found on a
# string, so a stock worker fails on our jobs and cannot run them around the policy.
_INSTANCE = "lowtide"

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, ensure_ascii=False).encode


@dataclass(slots=True)
class Call:
    function: str  # a dotted path, COMMAND or HANDLER
    args: list[Any]
    kwargs: dict[str, Any]


def encode(function: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bytes:
    is_plain = type(args) in (list, tuple)  # Asking the abstract classes is slow.
    if not is_plain and (isinstance(args, str | bytes | Mapping) or not isinstance(args, Sequence)):
        raise UsageError(f"args must be a list, not {type(args).__name__}. Write args=[value].")
    if not isinstance(kwargs, (dict, Mapping)):
        raise UsageError(f"kwargs must be a dict, not {type(kwargs).__name__}.")
    call = [function, _INSTANCE, list(args), dict(kwargs)]
    for arguments in filter(None, call[2:]):
        _check_shape(arguments, MOST_NESTING + 1)
    try:
        # A file name that is not UTF-8 holds lone surrogates, which JSON escapes as Python does.
        payload = _encode(call).encode(errors="backslashreplace")
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The arguments are not JSON: {error}. Pass text, numbers, lists and dicts."
        ) from None
    if len(payload) > MOST_BYTES:
        raise UsageError(
            f"The arguments take {len(payload):,} bytes, over the limit of 1 MiB. "
            "Pass a path or a URL instead."
        )
    return payload


def decode(payload: bytes) -> Call:
    """Raises ValueError if the payload is damaged."""
    try:
        # RQ compresses the payload whenever it saves the job.
        text = payload if payload.startswith(b"[") else zlib.decompress(payload)
        function, _, args, kwargs = json.loads(text.decode())
    except (zlib.error, TypeError, RecursionError) as error:
        raise ValueError(error) from None
    if not (isinstance(function, str) and isinstance(args, list) and isinstance(kwargs, dict)):
        raise ValueError("it is not a call")
    return Call(function, args, kwargs)


def read_call(store: Store, job_id: str) -> Call | None:
    """None if it is damaged, or pickled: a pickle is never opened."""
    with store.errors():
        stored = cast(bytes | None, store.redis.hget(f"{RQ_PREFIX}:job:{job_id}", "data"))
    try:
        return decode(stored or b"")
    except ValueError:
        return None


def _check_shape(container: Any, levels_left: int) -> None:
    if not levels_left:
        raise UsageError(f"The arguments are nested over {MOST_NESTING} deep, or hold themselves.")
    if isinstance(container, dict):
        for key in container:
            if not isinstance(key, str):  # JSON would quietly turn it into text
                raise UsageError(f"The arguments are not JSON: the key {quoted(key)} is not text.")
        container = container.values()
    for item in container:
        if isinstance(item, (list, tuple, dict)):
            _check_shape(item, levels_left - 1)
