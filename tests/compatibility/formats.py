"""Snapshots of what each storage format holds. Every later version must open them all.

After raising FORMAT in base.lua, add one: python -m tests.compatibility.formats
Never make that of a released format again.
"""

import base64
import json
import tempfile
import zlib
from pathlib import Path

from lowtide.admission.pause import pause
from lowtide.admission.scope import Scope
from lowtide.dispatcher.todos.ledger import Entry, Ledger
from lowtide.jobs.control import control
from lowtide.jobs.model.outcome import Outcome
from lowtide.jobs.worker.settlement import to_settlement
from lowtide.store import Store
from tests.support import Clock, RedisServer
from tests.support.fleet import Fleet

FOLDER = Path(__file__).with_name("snapshots")
SETTINGS = """
[providers.p]
qps = 100
burst = 100
default_cost = 1
budget = { daily = 50 }
peak = { windows = ["22:00-23:00"] }
[handlers.echo]
kind = "command"
argv = ["cat"]
provider = "p"
[handlers.ocr]
kind = "remote"
remote = "ocr.Ocr"
provider = "p"
"""


def populate(fleet):
    """Each job's id says what it is. Returns the outcome that a worker still has on its disk."""
    fleet.apply(SETTINGS)

    def add(name, **options):
        return fleet.add(name, id=name, **{"target": "echo", "args": ["正文"]} | options)

    def start(name, **options):
        add(name, **options)
        (claim,) = fleet.claim()
        return claim

    fleet.settle(start("succeeded", key="doc-17"), cost="0.25", result_json='{"pages": 3}')
    fleet.settle(start("failed"), "failed", error="exit status 3")
    control.cancel(fleet.store, add("canceled"), by="ann")
    owed = to_settlement(start("unknown"), Outcome("succeeded", output="late"))
    add("expired", deadline="1s")
    fleet.pass_time(20)
    start("running")
    tracking = {"remote": json.dumps({"handle": "task-9"}), "poll_in_ms": 1000}
    fleet.settle(start("tracking", target="ocr"), "tracking", extra=tracking)
    pause(fleet.store, Scope.of(tenant="acme"), reason="unpaid", by="ann")
    add("paused", tenant="acme")
    fleet.claim()
    add("delayed", delay="1m")
    add("waiting", origin={"source": "todo", "task": "t1"})
    ledger = Ledger(fleet.store, "todo", "todo.md", "", [])
    ledger.put(Entry(job_id="waiting", task_id="t1", fingerprint="f", terms="", made_ms=1))
    assert ledger.save()
    return owed


def dump(redis):
    """As commands, which unlike an RDB file any server reads. Expiries are left out."""
    for key in sorted(redis.keys()):
        match redis.type(key):
            case b"string":
                yield [b"SET", key, redis.get(key)]
            case b"hash":
                yield [b"HSET", key, *_flat(sorted(redis.hgetall(key).items()))]
            case b"list":
                yield [b"RPUSH", key, *redis.lrange(key, 0, -1)]
            case b"set":
                yield [b"SADD", key, *sorted(redis.smembers(key))]
            case b"zset":
                scored = redis.zrange(key, 0, -1, withscores=True, score_cast_func=bytes)
                yield [b"ZADD", key, *_flat((score, member) for member, score in scored)]
            case b"stream":
                for _, fields in redis.xrange(key):
                    yield [b"XADD", key, b"*", *_flat(fields.items())]


def restore(path, redis, clock):
    """Returns the outcome that was on disk."""
    head, *commands = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    clock.us = head["now_us"]
    for command in commands:
        redis.execute_command(*map(_unpack, command))
    return head["outcome"]


def _flat(pairs):
    return [value for pair in pairs for value in pair]


def _pack(value):
    if b"\0" not in value and value.decode(errors="replace").encode() == value:
        return value.decode()
    return {"zlib": base64.b64encode(zlib.compress(value)).decode()}


def _unpack(value):
    return value if isinstance(value, str) else zlib.decompress(base64.b64decode(value["zlib"]))


def write_snapshot():
    with tempfile.TemporaryDirectory() as folder:
        server, clock = RedisServer(folder), Clock()
        try:
            store = Store.connect(server.url, clock)
            head = {"outcome": populate(Fleet(store, clock)), "now_us": clock.us}
            lines = [head, *([_pack(value) for value in command] for command in dump(store.redis))]
            path = FOLDER / f"format-{int(store.redis.get('lowtide:format'))}.jsonl"
        finally:
            server.kill()
    with path.open("x", encoding="utf-8") as file:
        file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


if __name__ == "__main__":
    write_snapshot()
