"""Makes a snapshot with a release's code. snapshots/README.md says how to run it."""

import base64
import json
import os
import shutil
import socket
import sys
import threading
import time
import zlib
from contextlib import closing
from dataclasses import asdict
from datetime import timedelta
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

from lowtide.admission.pause import pause
from lowtide.admission.scope import Scope
from lowtide.dispatcher.daemon import Dispatcher
from lowtide.dispatcher.router.inbox import Inbox, State
from lowtide.dispatcher.router.message import Message
from lowtide.dispatcher.settings import DispatcherSettings
from lowtide.jobs import control
from lowtide.jobs.outcome import Hold, Outcome
from lowtide.jobs.records import fetch_many
from lowtide.jobs.resume import resume
from lowtide.jobs.status import read_status
from lowtide.jobs.worker.claims import Claimer
from lowtide.jobs.worker.settlement import settle_call, to_settlement
from lowtide.jobs.worker.spool import Spool
from tests.support import Clock, RedisServer

if IS_FIRST := Path("tests/core").exists():
    from lowtide.admission.store import Store
    from lowtide.jobs.outcome import Usage
    from lowtide.jobs.worker.presence import Presence as Heartbeat
    from tests.core.fleet import Fleet
else:
    from lowtide.admission.spending import read_spending
    from lowtide.admission.usage import Usage
    from lowtide.jobs.batches import list_batches
    from lowtide.jobs.enqueue import NewBatch
    from lowtide.jobs.git.worktree import Worktree
    from lowtide.jobs.meter import admitter
    from lowtide.jobs.policy import read_applied
    from lowtide.jobs.session import Session, Totals, name_host
    from lowtide.jobs.worker.heartbeat import Heartbeat
    from lowtide.jobs.worker.requests import Requests
    from lowtide.store import Store
    from tests.support.fleet import Fleet
    from tests.support.repositories import Repo

ROOT = Path("/tmp/lowtide-snapshot")
HOME = ROOT / "home"
SETTINGS = """
[providers.p]
default_cost = 1
budget = { daily = 500, monthly = 5000 }
peak = { windows = ["22:00-23:00"] }
[providers.q]
default_cost = 1
budget = { daily = 2.5 }
[providers.r]
[providers.todo]
[tenants.narrow]
concurrency = 1
[tenants.frugal]
budget = { daily = 2.2 }
[handlers.echo]
kind = "command"
argv = ["cat"]
provider = "p"
[handlers.other]
kind = "command"
argv = ["cat"]
provider = "r"
[handlers.either]
kind = "pool"
members = ["echo", "other"]
[handlers.task]
kind = "command"
argv = ["cat"]
provider = "todo"
cost = 0.25
[handlers.ocr]
kind = "remote"
remote = "ocr.Ocr"
provider = "p"
[handlers.scorer]
kind = "function"
function = "lowtide.llm_score"
env = ["OPENAI_BASE_URL", "OPENAI_API_KEY"]
provider = "r"
"""
GONE = '[handlers.gone]\nkind = "command"\nargv = ["cat"]\nprovider = "p"\n'
LATER = f"""
[providers.m]
api = {{ openai = "https://never-called.invalid/v1" }}
price = {{ input = 1, output = 2 }}
budget = {{ daily = 20 }}
default_cost = 0.3
[providers.agents]
[handlers.book]
kind = "function"
function = "os.getpid"
provider = "p"
spawns = ["echo"]
[handlers.code]
kind = "agent"
agent = "claude"
provider = "agents"
park = ["hold"]
[handlers.mend]
kind = "command"
argv = ["true"]
provider = "p"
repo = "{ROOT}/shop"
max_unreviewed = 1
"""
TODO = """\
- [ ] succeeded plain
- [ ] failed kanban @{2026-12-01}
- [ ] running kanban @{2026-12-01}
- [ ] waiting plain 正文
- [ ] waiting kanban @{2026-12-01}
- [ ] later due:2027-03-01

> [!todo]
> - [ ] in a callout
"""


class Scene(Fleet):
    """Each job's title says what it is."""

    def put(self, title, **options):
        options = {"target": "echo", "args": ["正文"], "provider": None} | options
        return self.add(title, id=title.replace(" ", "-"), **options)

    def start(self, title, **options):
        job = self.job(self.put(title, priority=900, **options))
        (claim,) = self.claim(1, [job.provider])
        assert claim.job_id == job.id
        return claim

    def requests(self, title, count, **options):
        options = {"target": "echo", "args": ["x"], "provider": None} | options
        return [self.request(f"{title} {n}", **options) for n in range(count)]

    def dispatch(self, **more):
        todo = {"kind": "file", "path": ROOT / "todo.md", "handler": "task", "run": True}
        settings = {"sources": {"todo": todo}, "receipts": {"notify": [self.notify]}}
        settings = DispatcherSettings.model_validate(settings | more)
        with closing(Dispatcher(self.store, settings, timezone="UTC")) as dispatcher:
            assert dispatcher.run_once() == []

    def beat(self):
        beat = Heartbeat("worker", None, SimpleNamespace(size=20, busy=[]))
        self.store.run(*beat.call([], ["p"], {}, is_draining=False))

    def spool(self, claim, cost):
        outcome = Outcome("succeeded", output="late", usage=Usage(Decimal(cost), 70))
        Spool(HOME).keep(to_settlement(claim, outcome))


def what_both_releases_have(scene, settings):
    store, start, put = scene.store, scene.start, scene.put
    scene.apply(settings + GONE)
    scene.settle(start("yesterday"), cost="0.123457")
    scene.clock.advance(days=1)
    scene.settle(start("succeeded", key="doc-17"), cost="0.25", result_json='{"pages": 3}')
    scene.settle(start("large", args=["x" * 3000]), cost="0.000001", tokens=12)
    scene.settle(start("failed", tenant="acme"), "failed", error="exit status 3")
    control.cancel(store, put("canceled"), by="ann")
    scene.spool(start("lost and spooled"), "0.4")
    start("unknown")
    put("expired", deadline="1s", delay="1m")
    scene.pass_time(20)

    (ROOT / "todo.md").write_text(TODO)
    scene.dispatch()
    scene.settle(*scene.claim(1, ["todo"]))
    scene.settle(*scene.claim(1, ["todo"]), "failed", error="it broke")
    scene.claim(1, ["todo"])
    scene.dispatch()

    inbox = Inbox(store)
    for key in ("new", "judged"):
        message = Message(channel="chat", key=key, sender="ann", thread=key, text=f"{key} 消息")
        inbox.receive(message, timedelta(days=7))
    inbox.save(inbox.get(message.id), State("ignored", "small talk"), label=False)

    scene.enqueuer.enqueue(scene.requests("tallied", 3, priority=800))
    scene.settle(*scene.claim(1, ["p"]), cost="0.5")
    scene.settle(*scene.claim(1, ["p"]), cost="0.5")
    scene.settle(*scene.claim(1, ["p"]), "put_back", hold=Hold("rate_limited", 0))
    start("running")
    start("idempotent", idempotent=True)
    scene.spool(start("spooled"), "0.7")
    tracking = {"remote": json.dumps({"handle": "task-9"}), "poll_in_ms": 30_000}
    scene.settle(start("tracking", target="ocr"), "tracking", extra=tracking)

    scene.settle(start("spender", provider="q"), cost="2")
    scene.settle(start("frugal spender", tenant="frugal"), cost="2")
    start("narrow running", tenant="narrow")
    start("lock holder", serial="one")
    pause(store, Scope.of(tenant="acme"), reason="unpaid", by="ann")
    for n in range(2):
        put(f"over budget {n}", provider="q")
        put(f"frugal {n}", tenant="frugal", priority=950)
        put(f"narrow {n}", tenant="narrow", priority=960)
        put(f"paused {n}", tenant="acme", priority=950)
        put(f"locked {n}", serial="one", priority=950)
    put("no handler", target="gone", priority=950)
    scene.apply(settings)
    start("last to start")  # Its claim sets aside and blocks all of those above.
    assert scene.claim(1, ["q"]) == []


def waiting_jobs(scene):
    for n in range(3):
        for tenant in ("a", "b", None):
            scene.put(f"turn {tenant} {n}", tenant=tenant, account=f"x{n % 2}")
    scene.put("urgent", priority=5)
    scene.put("in a peak too", allow_peak=True)
    scene.put("delayed", delay="10m")
    scene.put("pooled", target="either")


def what_the_second_has(scene):
    store, start = scene.store, scene.start

    def call(name, cost, claim=None, ends_at=None):
        paid = {"id": name, "line": 0, "provider": "m", "account": "default", "tenant": "default"}
        paid |= {"tokens": 10, "model": "m-1", "terms": {"fixed": cost, "guess": cost / 2}}
        paid |= {"job": claim.job_id, "execution": claim.execution_id} if claim else {}
        request = {"revision": read_applied(store).revision, "calls": [paid]}
        assert "grant" in store.run(admitter._ADMIT, request)["answers"][0]
        if ends_at:
            ended = {"id": name, "cost": ends_at, "calls": 1, "tokens": 9, "basis": "metered"}
            store.run(admitter._SETTLE, {"ended": [ended], "renewed": [], "reports": []})

    caller = start("calling", provider="m", max_cost=5)
    call("ended", 200_000, caller, ends_at=100_000.25)
    call("in-flight", 400_000, caller)
    call("of-a-guest", 50_000)
    caller = start("called", provider="m")
    call("ended-too", 200_000, caller, ends_at=33_333.5)
    call("lost", 80_000, caller)
    scene.settle(caller, cost=0)

    rows = scene.requests("row", 4, batch="nightly", priority=990)
    for n, request in enumerate(rows):
        request.row = {"sku": n}
    scene.enqueuer.enqueue(rows, batch=NewBatch(Decimal("2.5")))
    scene.settle(*scene.claim(1, ["p"]), cost="1", result_json='"first"')
    scene.settle(*scene.claim(1, ["p"]), "failed", cost="0.75", error="bad row")

    parent = start("parent", target="book", max_cost=30)
    ask = Requests(store, scene.enqueuer, parent, parent.policy.handlers["book"]).answer
    ask("write_board", {"name": "language", "text": '"de"'})
    for n in range(3):
        ask("spawn", {"handler": "echo", "args": [n], "kwargs": {}, "title": f"child {n}"})
    scene.settle(parent, cost="0.1", next_step='["a.merge","lowtide",[],{}]')
    scene.settle(*scene.claim(1, ["p"]), cost="0.2", result_json='"page"')
    scene.put("chained", after=["parent"])

    Repo(ROOT / "shop")
    (HOME / "worktrees").mkdir(parents=True)
    tree = Worktree.create(str(HOME / "worktrees/branched"), str(ROOT / "shop"), None)
    tree = tree.taken_by("branched")
    Path(tree.path, "shop.txt").write_text("mended\n")
    tree.commit("Mend the shop")
    place = {"workspace": tree.path, "repo": tree.repo, "branch": tree.branch, "base": tree.base}
    extra = {"place": json.dumps(place), "branch": tree.branch, "has_changes": True}
    details = place | {"diffstat": tree.diffstat(tree.tip())}
    scene.put("branched", target="mend", priority=995)
    scene.settle(*scene.claim(1, ["p"]), details=details, extra=extra)
    scene.put("unreviewed", target="mend", priority=995)
    scene.settle(*scene.claim(1, ["p"]), cost="0.2")

    def session(name):
        (workspace := HOME / "workspaces" / name).mkdir(parents=True)
        (workspace / "notes.txt").write_text("half done\n")
        totals = Totals({"m": {"n": 1}}, 0.5)
        return Session("claude", name, str(workspace), f"{workspace}.own", totals, host=scene.host)

    asks = {"needs_person": True, "error": "blocked: Why?", "details": {"question": "Why?"}}
    scene.settle(start("asking", target="code"), "failed", session=session("asking"), **asks)
    parks = {"is_parked": True, "has_worked": True, "hold": Hold("rate_limited", 30)}
    parked = start("parked", target="code")
    scene.settle(parked, "put_back", cost="0.5", session=session("parked"), **parks)


def schedule(scene):
    schedules = {"minutely": {"cron": "* * * * *", "handler": "other", "text": "tick"}}
    scene.clock.advance(minutes=-1)
    scene.dispatch(schedules=schedules)
    scene.clock.advance(minutes=1)
    scene.dispatch(schedules=schedules)


def beside_the_first_release(scene):
    """A worker of the first release is alive, so the format stays 1 until the last `apply`."""
    rows = scene.requests("uncounted", 4, priority=990)
    scene.enqueuer.enqueue(rows, batch=NewBatch())
    scene.settle(*scene.claim(1, ["p"]), cost="0.3")
    scene.settle(*scene.claim(1, ["p"]), "failed", cost="0.6", error="bad row")
    scene.claim(1, ["p"])
    scene.put("unable", target="other", priority=5)
    scene.claim(1, ["r"], unable=["r:other"])
    assert scene.store.redis.get("lowtide:format") == b"1"
    scene.store.redis.hdel("lowtide:workers", "worker")
    scene.apply(SETTINGS + LATER)
    scene.put("indexed", tenant="a")
    assert scene.store.redis.exists("lowtide:unindexed")


def said(scene):
    """What the release's own readers say."""
    store = scene.store
    ids = sorted(key.decode().removeprefix("rq:job:") for key in store.redis.keys("rq:job:*"))
    found = {
        "jobs": {j.id: [j.state, j.receipt and j.receipt.cost] for j in fetch_many(store, ids)},
        "budgets": {
            f"{s.scope} {s.period}": [s.spent, s.reserved]
            for provider in read_status(store).providers
            for s in provider.spending
        },
    }
    if not IS_FIRST:
        days = [scene.clock.now.date() - timedelta(days=n) for n in range(4)]
        found["spending"] = {
            by: {str(name): asdict(used) for name, used in read_spending(store, days, by).items()}
            for by in ("provider", "tenant", "handler", "model", "day")
        }
        found["batches"] = {b.name: [b.rows, b.states, b.cost] for b in list_batches(store, 9)}
    return found


def play_on(scene):
    """As the tests do after migrating. Returns the order of the jobs."""
    store, order = scene.store, {}
    store.run(*settle_call(Spool(HOME).left_by_others()))
    for step in ("at once", "after a resume", "on the next day"):
        if step == "after a resume":
            resume(store, Scope.of(tenant="acme"))
        scene.clock.advance(days=step == "on the next day")
        scene.pass_time(40)
        for provider in ("p", "q", "r", "m", "agents", "todo"):
            while claims := scene.claim(1, [provider]):
                order.setdefault(f"{provider} {step}", []).append(claims[0].job_id)
                scene.settle(claims[0], cost="0.01")
    return order


def dump(redis):
    for key in sorted(redis.keys()):
        match redis.type(key):
            case b"string":
                yield [b"SET", key, redis.get(key)]
            case b"hash":
                yield [b"HSET", key, *flat(sorted(redis.hgetall(key).items()))]
            case b"list":
                yield [b"RPUSH", key, *redis.lrange(key, 0, -1)]
            case b"set":
                yield [b"SADD", key, *sorted(redis.smembers(key))]
            case b"zset":
                scored = redis.zrange(key, 0, -1, withscores=True, score_cast_func=bytes)
                yield [b"ZADD", key, *flat((score, member) for member, score in scored)]
            case b"stream":
                for event_id, fields in redis.xrange(key):
                    yield [b"XADD", key, event_id, *flat(fields.items())]
        if (left_ms := redis.pttl(key)) > 0:
            yield [b"PEXPIRE", key, b"%d" % left_ms]


def flat(pairs):
    return [value for pair in pairs for value in pair]


def pack(value):
    value = value.replace(bytes(ROOT), b"{ROOT}")
    if b"\0" not in value and value.decode(errors="replace").encode() == value:
        return value.decode()
    return {"zlib": base64.b64encode(zlib.compress(value)).decode()}


def write(scene, path):
    # The logs of git name the machine.
    files = [f for f in sorted(ROOT.rglob("*")) if f.is_file() and "logs" not in f.parts]
    head = {"now_us": scene.clock.us, "real_ms": int(time.time() * 1000), "said": said(scene)}
    head["files"] = {str(file.relative_to(ROOT)): pack(file.read_bytes()) for file in files}
    commands = [list(map(pack, command)) for command in dump(scene.store.redis)]
    scene.clock.advance(minutes=1)
    head |= {"order": play_on(scene), "said_at_the_end": said(scene)}
    lines = (json.dumps(line, ensure_ascii=False, default=str) for line in [head, *commands])
    path.write_text("\n".join(lines) + "\n")


def main(path, earlier=None):
    socket.gethostname = lambda: "host-a"
    os.environ |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_TEMPLATE_DIR": ""}
    ROOT.mkdir()
    server, clock = RedisServer(ROOT), Clock()
    try:
        scene = Scene(Store.connect(server.url, clock), clock)
        # It refuses every POST, so the receipts stay on their way.
        refuser = HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler)
        threading.Thread(target=refuser.serve_forever, daemon=True).start()
        scene.notify = f"json://127.0.0.1:{refuser.server_port}/"
        if not IS_FIRST:
            scene.host = name_host(HOME)
            scene.claimer = Claimer("second", host=scene.host)
        if earlier:
            import restoring

            restoring.restore(Path(earlier), scene.store.redis, clock, ROOT)
            beside_the_first_release(scene)
        else:
            what_both_releases_have(scene, SETTINGS + ("" if IS_FIRST else LATER))
            if not IS_FIRST:
                what_the_second_has(scene)
                schedule(scene)
            waiting_jobs(scene)
            scene.beat()
        write(scene, Path(path))
    finally:
        server.kill()
        shutil.rmtree(ROOT)


if __name__ == "__main__":
    main(*sys.argv[1:])
