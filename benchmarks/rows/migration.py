"""`lowtide migrate` on a large store of format 1, which needs the most work."""

import os
import subprocess
import time
from collections.abc import Iterator

from benchmarks.figures import Figure, Finding, Target
from benchmarks.rig import BIN, Rig
from benchmarks.rows.scripts import slow_log
from lowtide.jobs.upkeep.repair import Checked, check_books

_JOBS = 1_000_000
_AT_ONCE = 5000
# Writes jobs as the first release did, for 1,000 tenants. Of ten, four have succeeded at a cost,
# one is set aside behind a lock, and five wait in their lanes.
_FILL = """
local call, now = redis.call, redis.call("TIME")[1]
for n = tonumber(ARGV[1]), ARGV[2] - 1 do
  local id, tenant = string.format("%016x", n), "t" .. math.floor(n / 10) % 1000
  local key, lane = "rq:job:" .. id, "paid.default." .. tenant .. ".0"
  local seq, state = string.format("%.0f", now * 1e6 - 1e9 + n), "waiting"
  call("HSET", key, "origin", lane, "data", '["work.noop","lowtide",[],{}]', "lt_seq", seq)
  if n % 10 < 4 then
    state = "succeeded"
    call("HSET", key, "status", "finished", "lt_spent", 10000, "lt_ended", now .. "000")
    for _, period in ipairs({ ARGV[3], ARGV[3]:sub(1, 7) }) do
      call("HINCRBY", "lowtide:spent:" .. period, "provider:paid", 10000)
      call("HINCRBY", "lowtide:spent:" .. period, "tenant:" .. tenant, 10000)
    end
  else
    call("HSET", key, "status", "queued")
    call("RPUSH", "rq:queue:" .. lane, id)
    call("ZADD", "lowtide:lanes", 0, lane)
    call("HINCRBY", "lowtide:tenant_backlog:" .. tenant, "paid", 1)
    if n % 10 == 4 then
      call("HSET", key, "lt_serial", "one", "lt_aside", "lock:serial:one")
      call("ZADD", "lowtide:aside:lock:serial:one", seq, id .. " " .. lane)
    else
      call("ZADD", "lowtide:lane:" .. lane, seq, id)
    end
  end
  call("HSET", key, "lt_state", state)
  call("ZADD", "lowtide:jobs:" .. state, seq, id)
end
"""


def migration(rig: Rig) -> Iterator[Finding]:
    """`lowtide migrate` with 1,000,000 jobs"""
    rig.reset()
    for first in range(0, _JOBS, _AT_ONCE):
        rig.redis.eval(_FILL, 0, first, first + _AT_ONCE, str(rig.store.now().date()))
    rig.redis.set("lowtide:format", 1)

    with slow_log(rig) as times_ms:
        began = time.monotonic()
        process = subprocess.Popen([BIN / "lowtide", "migrate"], stdout=subprocess.DEVNULL)
        _, status, used = os.wait4(process.pid, 0)
        took_s = time.monotonic() - began
    assert status == 0
    assert check_books(rig.store) == Checked([], [], [])
    name, longest_ms = max(times_ms, key=lambda entry: entry[1])
    yield Figure("time", "s", [took_s])
    yield Figure("peak memory of the command", "MB", [used.ru_maxrss / 1000])
    yield Figure(f"{len(times_ms):,} scripts over 0.5 ms", "ms", [ms for _, ms in times_ms])
    yield Target(f"longest script: {name}", longest_ms, "ms", at_most=50)
