"""A copy of all that a fleet has in Redis, as a file, and the way back from it.

The file is gzip: a line of JSON, then a line of JSON for each key.
"""

import gzip
import json
import os
import tempfile
import zlib
from base64 import b64decode, b64encode
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import cast

from lowtide.base.errors import UsageError
from lowtide.base.names import current_user
from lowtide.base.units import from_ms, to_ms
from lowtide.jobs.query.records import Lane
from lowtide.jobs.upkeep.witness import Witness
from lowtide.store import RAW, Script, Store
from lowtide.store.formats import FORMAT
from lowtide.store.keys import PROVIDERS
from lowtide.store.transport import RQ_PREFIX

_DUMP, _RESTORE = Script("host/dump"), Script("host/restore")
_BEGINNING = b'{"lowtide_backup": '
_NOT_OUR_JSON = (ValueError, LookupError, TypeError)


@dataclass(frozen=True)
class Backup:
    taken_at: datetime
    keys: list[tuple[bytes, int, bytes]]  # each one's name, its end in milliseconds or -1, its DUMP

    @classmethod
    def take(cls, store: Store) -> "Backup":
        reply, *raw = store.run(_DUMP)
        return cls(from_ms(reply["now_ms"]), list(zip(raw[::3], raw[1::3], raw[2::3], strict=True)))

    def write(self, file: Path) -> None:
        """For its owner alone, and whole or not at all. It replaces nothing but a backup."""
        if file.exists() and not _is_backup(file):
            raise UsageError(f"{file} exists, and is no backup. Name another file.")
        head = {"lowtide_backup": FORMAT, "rq_prefix": RQ_PREFIX, "at_ms": to_ms(self.taken_at)}
        with tempfile.TemporaryDirectory(dir=file.parent) as folder:
            (draft := Path(folder, "draft")).touch(mode=0o600)
            with gzip.open(draft, "wt", compresslevel=1) as lines:
                print(json.dumps(head), file=lines)
                for name, ends_ms, dump in self.keys:
                    row = b64encode(name).decode(), ends_ms, b64encode(dump).decode()
                    print(json.dumps(row), file=lines)
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            draft.replace(file)

    @classmethod
    def read(cls, file: Path) -> "Backup":
        try:
            with gzip.open(file) as lines:
                head = json.loads(next(lines))
                format_, prefix, at_ms = head["lowtide_backup"], head["rq_prefix"], head["at_ms"]
                rows = map(json.loads, lines)
                keys = [(b64decode(name), int(end), b64decode(dump)) for name, end, dump in rows]
        except (gzip.BadGzipFile, zlib.error, EOFError, StopIteration, *_NOT_OUR_JSON):
            raise UsageError(f"{file} is not from `lowtide backup`, or is damaged.") from None
        if format_ != FORMAT:
            raise UsageError(f"{file} has storage format {format_}. Use the version that wrote it.")
        if prefix != RQ_PREFIX:
            raise UsageError(f"{file} was made with RQ_KEY_PREFIX={prefix}. Set that here too.")
        return cls(from_ms(at_ms), keys)

    def restore(self, store: Store) -> None:
        """The fleet is then paused, and the jobs that may have run since need a person."""
        by = current_user()
        cause = f"a backup of {self.taken_at:%Y-%m-%d %H:%M} UTC was restored"
        raw = [part for key in self.keys for part in key]
        store.run(_RESTORE, {"by": by, "cause": cause, RAW: raw})
        Witness(store, by, None).catch_up()


def foreign_queues(store: Store) -> list[str]:
    """RQ's queues that are no lane and no provider of this fleet, and so another application's."""
    with store.errors():
        queues = cast(set[bytes], store.redis.smembers(f"{RQ_PREFIX}:queues"))
        providers = cast(set[bytes], store.redis.smembers(PROVIDERS))
    names = (key.removeprefix(f"{RQ_PREFIX}:queue:".encode()) for key in queues)
    lanes = (Lane.parse(name.decode(errors="replace")) for name in names if name not in providers)
    return sorted(lane.provider for lane in lanes if lane.is_stock)


def _is_backup(file: Path) -> bool:
    try:
        with gzip.open(file) as lines:
            return lines.read(len(_BEGINNING)) == _BEGINNING
    except (OSError, EOFError, zlib.error):
        return False
