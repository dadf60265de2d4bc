"""The private Redis is migrated only after a copy of its data, so that there is a way back."""

import os
import shutil
import time
from pathlib import Path
from typing import Any, cast

from lowtide.host.private_redis import PrivateServer
from lowtide.store import Store


def copy_data(server: PrivateServer, store: Store, format_: int) -> Path:
    """Nobody may be writing. Returns the new folder, which can take the place of the server's."""
    while _is_rewriting(store):
        time.sleep(0.1)
    draft = server.data.with_name("redis-copy.draft")
    shutil.rmtree(draft, ignore_errors=True)
    shutil.copytree(server.data, draft, ignore=shutil.ignore_patterns("*.lock", "*.pid", "*.log"))
    for path in filter(Path.is_file, draft.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
    return draft.rename(draft.with_name(f"redis-format-{format_}-{time.strftime('%Y%m%d-%H%M%S')}"))


def _is_rewriting(store: Store) -> bool:
    info = cast(Any, store.redis.info("persistence"))
    return bool(info["aof_rewrite_in_progress"] or info["aof_rewrite_scheduled"])
