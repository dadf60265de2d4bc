"""Loads a snapshot. It imports nothing of lowtide, since make_snapshot.py uses it too."""

import base64
import json
import re
import socket
import time
import zlib

_EVENT_ID = re.compile(r"\b\d{13}(?=-\d+\b)")


def restore(path, redis, clock, root=None):
    """Fill Redis, write the files under `root`, and set the clock. Returns the first line."""
    head, *commands = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    clock.us = head["now_us"]
    # A stream's ids follow the real clock, and old events would be trimmed.
    later_ms = int(time.time() * 1000) - head["real_ms"] if "real_ms" in head else 0

    def unpack(value):
        if not isinstance(value, str):
            return zlib.decompress(base64.b64decode(value["zlib"]))
        value = _EVENT_ID.sub(lambda found: str(int(found[0]) + later_ms), value)
        value = value.replace("host-a:{ROOT}", socket.gethostname() + ":{ROOT}")
        return value.replace("{ROOT}", str(root)).encode()

    with redis.pipeline(transaction=False) as pipeline:
        for name, *arguments in commands:
            pipeline.execute_command(name, *map(unpack, arguments))
        pipeline.execute()
    for name, content in head.get("files", {}).items() if root else ():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(unpack(content))
    return head
