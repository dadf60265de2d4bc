"""One contract: each operation does and says the same through every door.

No worker or dispatcher is alive here, so whatever is overdue is the door's to notice.
"""

import asyncio
import json
import re
from contextlib import closing
from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode

import httpx
import pytest

from lowtide import AsyncClient, AsyncJob, Client, LowtideError
from lowtide.cli import app
from lowtide.jobs.model.request import OPTIONS
from lowtide.store import Store
from lowtide.web.metrics import Exporter
from tests.service import test_review
from tests.support.dump import count_writes
from tests.support.scenes import SETTINGS, TOKENS

night = test_review.night

REMOTE = '[handlers.ocr]\nkind = "remote"\nremote = "ocr.Ocr"\nprovider = "p"\n'


class Refused(Exception):
    pass


class Commands:
    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, *words, as_json=True, **options):
        flags = []
        for name, value in options.items():
            name = name.replace("_", "-")
            value = json.dumps(value) if isinstance(value, dict) else value
            flags += (
                [f"--{'no-' * (not value)}{name}"] if type(value) is bool else [f"--{name}={value}"]
            )
        with pytest.raises(SystemExit) as exit:
            app.main([*words, *flags, *["--json"] * as_json])
        printed = self.capsys.readouterr()
        if exit.value.code:
            raise Refused(printed.err)
        return json.loads(printed.out) if as_json else printed.out

    def submit(self, handler, **options):
        return self.run("add", handler, "hello", **options)["id"]

    def state(self, job):
        return self.run("show", job)["state"]

    def ids(self, state):
        return [job["id"] for job in self.run("list", state=state)]

    def why(self, job):
        return [reason["code"] for reason in self.run("why", job)["reasons"]]

    def log(self, job):
        return self.run("logs", job, as_json=False)

    def act(self, action, job, state=None, **options):
        self.run(action, job, **({"as": state} if state else {}), **options)

    def diff(self, job):
        return self.run("diff", job, as_json=False)

    def reply(self, job, text):
        return self.run("reply", job, text)["id"]

    def select(self, **selectors):
        return [job["id"] for job in self.run("list", **selectors)]

    def change(self, action, where, dry_run=False, outcome=None, **edits):
        edits |= {"as": outcome} if outcome else {}
        return self.run(action, "--dry-run" if dry_run else "--yes", **where, **edits)

    def status(self):
        return self.run("status")

    def spend(self, **options):
        return self.run("spend", **options)

    def pause(self, provider, reason):
        self.run("pause", provider, reason=reason)

    def resume(self, provider):
        return sum(self.run("resume", provider)["released"].values())


class Python:
    def __init__(self, client):
        self.client = client
        self.status, self.resume, self.spend = client.status, client.resume, client.spend

    def submit(self, handler, **options):
        return self.client.submit(handler, "hello", **options).id

    def state(self, job):
        return self.client.job(job).state

    def ids(self, state):
        return [job.id for job in self.client.jobs(state=state)]

    def why(self, job):
        return [reason.code for reason in self.client.job(job).why()]

    def log(self, job):
        return self.client.job(job).logs()

    def act(self, action, job, **options):
        getattr(self.client.job(job), action)(**options)

    def diff(self, job):
        return self.client.job(job).diff()

    def reply(self, job, text):
        return self.client.job(job).reply(text).id

    def select(self, **selectors):
        return [job.id for job in self.client.jobs(**selectors)]

    def change(self, action, where, **options):
        return vars(getattr(self.client, action)(**where, **options))

    def pause(self, provider, reason):
        self.client.pause(provider, reason=reason)


class Awaited:
    """Makes an `AsyncClient`, and the jobs that it gives, look like the plain ones."""

    def __init__(self, mirror):
        self.mirror = mirror

    def __getattr__(self, name):
        found = getattr(self.mirror, name)
        if callable(found):
            return lambda *args, **kwargs: self.settle(found(*args, **kwargs))
        return self.settle(found)

    def settle(self, value):
        value = asyncio.run(value) if asyncio.iscoroutine(value) else value
        return Awaited(value) if isinstance(value, AsyncJob) else value


class Api:
    def __init__(self, client):
        self.client = client

    def ask(self, path, body=None):
        reply = self.client.request("GET" if body is None else "POST", f"/api/v1/{path}", json=body)
        if reply.is_error:
            raise Refused(reply.json()["error"])
        return reply.text if path.endswith(("/log", "/diff")) else reply.json()

    def submit(self, handler, **options):
        return self.ask("jobs", {"handler": handler, "text": "hello", **options})["id"]

    def state(self, job):
        return self.ask(f"jobs/{job}")["state"]

    def ids(self, state):
        return [job["id"] for job in self.ask(f"jobs?state={state}")["jobs"]]

    def why(self, job):
        return [reason["code"] for reason in self.ask(f"jobs/{job}/why")["reasons"]]

    def log(self, job):
        return self.ask(f"jobs/{job}/log")

    def act(self, action, job, **options):
        self.ask(f"jobs/{job}/{action}", options)

    def diff(self, job):
        return self.ask(f"jobs/{job}/diff")

    def reply(self, job, text):
        return self.ask(f"jobs/{job}/reply", {"text": text})["id"]

    def select(self, **selectors):
        return [job["id"] for job in self.ask(f"jobs?{urlencode(selectors)}")["jobs"]]

    def change(self, action, where, outcome=None, **options):
        options |= {"state": outcome} if outcome else {}
        return self.ask(f"jobs/{action}", {"where": where, **options})

    def status(self):
        return self.ask("status")

    def spend(self, **options):
        return self.ask(f"spend?{urlencode(options)}")

    def pause(self, provider, reason):
        self.ask("pause", {"provider": provider, "reason": reason})

    def resume(self, provider):
        return sum(self.ask("resume", {"provider": provider})["released"].values())


@pytest.fixture
def http(serve, server, clock, tmp_path, monkeypatch):
    """The doors follow Redis's own clock, so the test's starts from there."""
    clock.set(datetime.now(UTC))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOWTIDE_REDIS_URL", server.url)
    with closing(Store.connect(server.url)) as store:
        url = serve(SETTINGS + REMOTE, store).url
        headers = {"Authorization": f"Bearer {TOKENS['ana']}"}
        with httpx.Client(base_url=url, headers=headers, verify=False, timeout=30) as client:
            yield client


@pytest.fixture(params=["commands", "python", "async", "api"])
def door(request, http, capsys, monkeypatch):
    monkeypatch.setattr(app, "start_logging", lambda **_: None)
    with closing(Awaited(AsyncClient()) if request.param == "async" else Client()) as client:
        yield {"commands": Commands(capsys), "api": Api(http)}.get(request.param, Python(client))


def refused(words):
    return pytest.raises((Refused, LowtideError), match=re.escape(words))


def abandon(fleet, **options):
    """A job whose worker was killed a minute ago."""
    fleet.clock.set(datetime.now(UTC) - timedelta(minutes=1))
    job = fleet.add(**options)
    assert [claim.job_id for claim in fleet.claim()] == [job]
    fleet.clock.set(datetime.now(UTC))
    return job


def test_every_option_is_stored_alike(door, store):
    options = {"key": "k", "title": "T", "provider": "default", "account": "a", "tenant": "t"}
    options |= {"priority": 5, "at": "2099-01-01T00:00Z", "deadline": "2099-01-02T00:00Z"}
    options |= {"allow_peak": True, "timeout": "1m", "cost": "0.5", "tokens": 7, "retries": 2}
    options |= {"backoff": "3s", "idempotent": False, "max_cost": "0.75", "batch": "b"}
    options |= {"metadata": {"order": [17]}, "tracestate": "shop=1"}
    options |= {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    others = {"delay": "1h", "by": "2099-01-01T00:00Z"}
    assert {*options, *others, "after", "run_anyway", "repo"} == OPTIONS.keys()
    job = door.submit("echo", **options)
    assert door.submit("echo", **options) == job
    stored = store.redis.hgetall(f"rq:job:{job}")
    expected = {"origin": "default.a.t.5.peak", "description": "T", "lt_due": 4070908800000}
    expected |= {"lt_deadline": 4070995200000, "lt_timeout": 60000, "lt_cost": 500000}
    expected |= {"lt_tokens": 7, "lt_retries": 2, "lt_backoff": 3000, "lt_idempotent": 0}
    expected |= {"lt_max_cost": 750000, "group_id": "b"}
    expected |= {"lt_metadata": '{"order":[17]}', "lt_tracestate": "shop=1"}
    assert stored[b"lt_traceparent"].startswith(b"00-" + b"a" * 32)
    assert {k: stored[k.encode()].decode() for k in expected} == {
        k: str(v) for k, v in expected.items()
    }
    assert door.why(door.submit("echo", **others))[0] == "delayed"
    assert (
        door.why(
            door.submit("echo", after=job if isinstance(door, Commands) else [job], run_anyway=True)
        )[0]
        == "dependency"
    )


def test_many_jobs_are_selected_and_changed_alike(door, fleet):
    lost = abandon(fleet, tenant="acme")
    own, other = door.submit("echo", tenant="acme"), door.submit("echo")
    where = {"tenant": "acme", "handler": "echo", "provider": "p", "since": "1h", "search": "HELL"}
    assert door.select(**where) == [own]
    counted = {"matched": 1, "changed": 0, "states": {"waiting": 1}}
    assert door.change("cancel", where, dry_run=True) == counted
    assert door.change("edit", where, priority=3) == counted | {"changed": 1}
    door.act("edit", other, to="private")
    assert (fleet.job(own).priority, fleet.job(other).provider) == (3, "default")
    door.change("cancel", where)
    assert door.change("retry", where)["matched"] == 0
    assert door.change("retry", where | {"state": "canceled"})["changed"] == 1
    door.change("resolve", {"tenant": "acme"}, outcome="failed")
    assert door.state(lost) == "failed"
    with refused("Say which jobs"):
        door.change("cancel", {})


def test_mistakes_are_named(door):
    with refused("Did you mean 'echo'?"):
        door.submit("ecko")
    with refused("from -1000 to 1000"):
        door.submit("echo", priority=1001)
    with refused("Did you mean 'waiting'?"):
        door.ids("wating")
    with refused("Did you mean 'default'?"):
        door.pause("defalt", "")
    with refused("Did you mean 'default'?"):
        door.resume("defalt")
    for read in (door.state, door.why, door.log):
        with refused("There is no job 'nope'"):
            read("nope")


@pytest.mark.parametrize("fresh", [{}, {"fresh": True}])
def test_only_a_fresh_retry_forgets_the_journal(door, store, fresh):
    one, other = jobs = [door.submit("echo") for _ in range(2)]
    for job in jobs:
        door.act("cancel", job)
        store.redis.hset(f"rq:job:{job}", "lt_calls", 1)
        store.redis.hset(f"lowtide:journal:{job}", "request 0", "answer")
    door.act("retry", one, **fresh)
    assert store.redis.exists(f"lowtide:journal:{one}", f"lowtide:journal:{other}") == 2 - len(
        fresh
    )
    door.change("retry", {"state": "canceled"}, **fresh)
    assert len(store.redis.keys("lowtide:journal:*")) == (0 if fresh else 2)


def test_a_job_is_canceled_retried_and_read(door, store):
    job = door.submit("echo")
    with refused("still waiting"):
        door.act("retry", job)
    door.act("cancel", job)
    assert (door.state(job), door.ids("canceled"), door.ids("waiting")) == ("canceled", [job], [])
    door.act("retry", job)
    assert (door.state(job), door.why(job)) == ("waiting", ["no_worker"])
    store.redis.set(f"lowtide:log:{job}", "a line\n")
    assert door.log(job) == "a line\n"


def test_a_pause_holds_and_a_resume_releases(door, fleet):
    job = door.submit("echo")
    door.pause("p", "outage")
    assert (door.why(job)[0], door.status()["pauses"][0]["reason"]) == ("paused", "outage")
    assert fleet.claim() == []
    assert door.resume("p") == 1
    assert len(fleet.claim()) == 1


def spend_as_two_tenants(fleet):
    fleet.add(tenant="acme", target="echo")
    fleet.settle(*fleet.claim(), cost="0.5", tokens=70)
    fleet.add(tenant="globex", cost="2")
    fleet.drain()


def test_spending_is_grouped_and_selected(door, fleet):
    spend_as_two_tenants(fleet)
    kinds = {f"{kind}_tokens": 0 for kind in ("input", "cached", "cache_write", "output")}
    assert door.spend(since="2d") == [
        kinds | {"provider": "p", "cost": 2.5, "estimated": 2, "saved": 0, "tokens": 70, "calls": 0}
    ]
    by_handler = door.spend(since="2d", by="handler")
    assert [(row["handler"], row["cost"]) for row in by_handler] == [(None, 2), ("echo", 0.5)]
    assert [row["cost"] for row in door.spend(since="2d", tenant="acme")] == [0.5]
    assert door.spend(until="2d") == []
    with refused("Did you mean 'tenant'?"):
        door.spend(by="tenants")
    with refused("no day, month or duration"):
        door.spend(since="lately")


def test_a_tenants_token_sees_only_its_own_spending(http, fleet):
    spend_as_two_tenants(fleet)
    http.headers["Authorization"] = f"Bearer {TOKENS['acme']}"
    rows = Api(http).spend(since="2d", by="tenant")
    assert [(row["tenant"], row["cost"]) for row in rows] == [("acme", 0.5)]
    assert http.get("/api/v1/spend?tenant=globex").status_code == 403


@pytest.mark.parametrize("first", ["state", "ids", "status", "resolve"])
def test_a_killed_workers_job_is_unknown_whatever_is_asked_first(door, fleet, first):
    job = abandon(fleet)
    if first == "state":
        assert door.state(job) == "unknown"
    elif first == "ids":
        assert door.ids("needs_person") == [job]
    elif first == "status":
        assert [door.status()["jobs"][state] for state in ("running", "unknown")] == [0, 1]
    door.act("resolve", job, state="succeeded")
    assert door.state(job) == "succeeded"


def test_a_lost_remote_job_is_polled_under_the_id_that_a_person_gives(door, fleet):
    job = abandon(fleet, target="ocr")
    with refused("Say either"):
        door.act("resolve", job, state="failed", remote_id="task-9")
    door.act("resolve", job, remote_id="task-9")
    assert (door.state(job), fleet.job(job).remote) == ("tracking", "task-9")


@pytest.mark.parametrize("path", ["/", "/jobs/{}"])
def test_the_pages_show_a_killed_workers_job_as_unknown(http, fleet, path):
    page = http.get(path.format(abandon(fleet))).text
    assert ">unknown</span>" in page
    assert ">running</span>" not in page


@pytest.mark.parametrize(("path", "shown"), [("/", "~2.00"), ("/jobs/{}", "2.00 (estimate)")])
def test_the_pages_show_an_estimate_as_one(http, fleet, path, shown):
    job = fleet.add(cost="2")
    fleet.drain()
    assert shown in http.get(path.format(job)).text


def test_a_scrape_counts_lost_jobs_and_writes_nothing(http, fleet, store):
    abandon(fleet)
    abandon(fleet, idempotent=True)
    writes = count_writes(store)
    scraped = Exporter(store).scrape().decode().splitlines()
    assert count_writes(store) == writes
    assert {
        'lowtide_running_jobs{provider="p"} 0.0',
        'lowtide_backlog_jobs{provider="p",reason="no_worker"} 1.0',
        "lowtide_unknown_jobs 1.0",
        "lowtide_needs_person_jobs 1.0",
    } <= set(scraped)


def test_an_agents_job_takes_a_reply(door, fleet):
    fleet.apply('[providers.p]\n[handlers.code]\nkind = "agent"\nagent = "dsh"\nprovider = "p"')
    job = fleet.add(target="code", args=["Paint it"])
    with refused("still waiting"):
        door.reply(job, "Blue")
    fleet.settle(*fleet.claim(), "failed", needs_person=True)
    reply = door.reply(job, "Blue")
    assert (door.ids("needs_person"), door.ids("waiting")) == ([], [reply])
    assert fleet.job(job).reply == reply


def test_a_branch_is_shown_kept_or_dropped(door, night, repo):
    kept, dropped = night.add("echo 1 > shop.txt"), night.add("echo 2 > shop.txt")
    with refused("has no branch: it is waiting"):
        door.diff(kept)
    night.work()
    assert door.diff(kept).endswith("-three\n+1\n")
    door.act("keep", kept)
    with refused("conflicts with main"):
        door.act("keep", dropped)
    door.act("drop", dropped)
    with refused("was dropped already"):
        door.diff(dropped)
    assert ((repo.path / "shop.txt").read_text(), repo.branches()) == ("1\n", ["main"])
