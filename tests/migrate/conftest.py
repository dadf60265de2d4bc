from pathlib import Path

import pytest

from lowtide.host.settings import load_settings
from lowtide.migrate.run import Migration
from tests.compatibility.restoring import restore

SNAPSHOTS = Path(__file__).parent.parent / "compatibility" / "snapshots"
FULL = ["full-1", "full-2", "mixed"]
TODO = """
timezone = "UTC"
[handlers.task]
kind = "command"
argv = ["cat"]
[sources.todo]
kind = "file"
path = "todo.md"
handler = "task"
run = true
"""

# Every key with its content and whether it expires, but for what differs from one run to the next.
_CONTENTS = """
local found = {}
for _, key in ipairs(redis.call("KEYS", "*")) do
  local kind, value = redis.call("TYPE", key).ok, nil
  if kind == "hash" then
    local flat = redis.call("HGETALL", key)
    value = {}
    for i = 1, #flat, 2 do value[#value + 1] = flat[i] .. "=" .. flat[i + 1] end
    table.sort(value)
  elseif kind == "set" then value = redis.call("SMEMBERS", key) table.sort(value)
  elseif kind == "zset" then value = redis.call("ZRANGE", key, 0, -1, "WITHSCORES")
  elseif kind == "list" then value = redis.call("LRANGE", key, 0, -1)
  elseif kind == "stream" then value = { redis.call("XLEN", key) }
  else value = { redis.call("GET", key) } end
  found[#found + 1] = key
  found[#found + 1] = table.concat(value, "|") .. (redis.call("PTTL", key) > 0 and " expires" or "")
end
return found
"""


def contents(redis):
    flat = redis.eval(_CONTENTS, 0)
    return {key.decode(): value for key, value in zip(flat[::2], flat[1::2], strict=True)}


@pytest.fixture
def load(store, clock, tmp_path):
    """Restores a snapshot with its files, and returns its first line."""

    def load(name):
        (tmp_path / "lowtide.toml").write_text(TODO)
        return restore(SNAPSHOTS / f"{name}.jsonl", store.redis, clock, tmp_path)

    return load


@pytest.fixture
def migrate(store, clock, tmp_path):
    """Migrates under the test's clock, and returns what the person is told."""

    def migrate(dry_run=False, **hooks):
        said, settings = [], load_settings(tmp_path / "lowtide.toml")
        hooks.setdefault("sleep", lambda _: clock.advance(seconds=1))
        Migration(store, settings, said.append, **hooks).run(dry_run=dry_run)
        return "\n".join(said)

    return migrate
