"""Through the SDK's own client."""

import asyncio
import json
import sys

import pytest
from mcp import Client, StdioServerParameters

from lowtide.admission.pause import pause
from lowtide.admission.scope import Scope
from lowtide.jobs.policy.fleet import FleetPolicy
from lowtide.jobs.query.selection import list_jobs
from lowtide.mcp.server import make_server
from lowtide.mcp.tools import MOST_CHARACTERS
from lowtide.service import Service
from lowtide.store import keys

SETTINGS = """
[providers.p]
[handlers]
code = { kind = "command", argv = ["cat", "hush"], provider = "p", max_cost = 1.0 }
deploy = { kind = "command", argv = ["true"], provider = "p" }
agent = { kind = "agent", agent = "dsh", provider = "p" }
git = { kind = "command", argv = ["true"], provider = "p", repos = ["/src"] }
any = { kind = "pool", members = ["code"] }
"""


class Refused(Exception):
    pass


@pytest.fixture
def door(fleet):
    fleet.apply(SETTINGS)
    service = Service(fleet.store, FleetPolicy())
    return lambda *handlers: make_server(lambda: service, handlers)


def ask(server, question):
    async def connected():
        async with Client(server) as client:
            return await question(client)

    return asyncio.run(connected())


def call(server, tool, **arguments):
    reply = ask(server, lambda client: client.call_tool(tool, arguments))
    if reply.is_error:
        raise Refused(reply.content[0].text)
    return reply.structured_content


def test_a_job_is_added_once_explained_and_canceled(door, fleet):
    server = door()
    pause(fleet.store, Scope.of("p"), reason="freeze")
    wish = {"handler": "code", "text": '["修复"]', "key": "null", "max_cost": 0.5}
    added = call(server, "add_job", **wish)
    assert (added["state"], added["reasons"][0]["code"]) == ("waiting", "paused")
    assert call(server, "add_job", **wish) == added | {"duplicate": True}
    assert "freeze" in call(server, "explain_job", id=added["id"])["reasons"][0]["detail"]
    [listed] = call(server, "list_jobs", state="waiting")["jobs"]
    assert listed["title"] == '["修复"]'
    assert fleet.job(added["id"]).options == {"lt_max_cost": 500_000}

    assert call(server, "cancel_job", id=added["id"])["state"] == "canceled"
    assert fleet.job(added["id"]).receipt.error.endswith("(mcp)")


@pytest.mark.parametrize(
    ("wish", "cause"),
    [
        ({"handler": "os.system"}, "no handler 'os.system'"),
        ({"handler": "cod"}, "code"),
        ({"max_cost": 1.01}, "1.00 at most"),
        ({"handler": "any", "max_cost": 2}, "1.00 at most"),
        ({"max_cost": -1}, "-1"),
        ({"allow_peak": True}, "allow_peak"),
        ({"provider": "other"}, "provider"),
        ({"maxcost": 0.1}, "maxcost"),
        ({"at": "whenever"}, "whenever"),
        ({"text": " "}, "empty"),
        ({"repo": "/src/web"}, "may not work on"),
        ({"handler": "git", "repo": "/src/../etc"}, "may not work on"),
        ({"after": ["nobody"]}, "no job"),
    ],
)
def test_it_names_only_handlers_and_loosens_no_limit(door, fleet, wish, cause):
    with pytest.raises(Refused, match=cause):
        call(door(), "add_job", **{"handler": "code", "text": "x"} | wish)
    assert list_jobs(fleet.store) == []


def test_a_job_names_its_repository_and_waits_for_jobs_that_the_caller_may_see(door, fleet):
    server, wish = door("git"), {"handler": "git", "text": "x", "repo": "/src/web"}
    assert call(server, "list_handlers")["handlers"][0]["repos"] == ["/src"]
    first = call(server, "add_job", **wish, after=[])["id"]
    second = call(server, "add_job", **wish, after=[first])["id"]
    assert fleet.job(second).options["lt_repo"] == "/src/web"
    assert [claim.job_id for claim in fleet.claim(2)] == [first]
    with pytest.raises(Refused, match="no job"):
        call(server, "add_job", **wish, after=[fleet.add(target="deploy")])


def test_only_the_tools_that_spend_or_stop_are_not_read_only(door):
    tools = ask(door(), lambda client: client.list_tools()).tools
    acting = {tool.name for tool in tools if not tool.annotations.read_only_hint}
    assert acting == {"add_job", "reply_to_job", "cancel_job"}


def test_an_agents_question_is_read_and_answered_once(door, fleet):
    server, job_id = door("agent"), fleet.add(target="agent", args=["Paint it"], max_cost="0.5")
    answer = {"id": job_id, "text": '["蓝"]', "key": "k"}
    with pytest.raises(Refused, match="still waiting"):
        call(server, "reply_to_job", **answer)
    fleet.settle(*fleet.claim(), "failed", needs_person=True, details={"question": "Which?"})
    assert call(server, "read_job", id=job_id)["question"] == "Which?"
    with pytest.raises(Refused, match="no job"):
        call(door("deploy"), "reply_to_job", **answer)

    added = call(server, "reply_to_job", **answer)
    assert call(server, "reply_to_job", **answer) == added | {"duplicate": True}
    asked, reply = fleet.job(job_id), fleet.job(added["id"])
    assert (reply.replies_to, reply.options) == (job_id, asked.options)
    assert not asked.receipt.needs_person
    assert asked.history[-1].by.endswith("(mcp)")


def test_long_results_and_logs_come_in_parts(door, fleet):
    server, job_id = door(), fleet.add(target="code")
    result = "好" * MOST_CHARACTERS + "end"
    fleet.settle(*fleet.claim(), cost="0.25", result_json=json.dumps(result))
    first = call(server, "read_job", id=job_id)
    rest = call(server, "read_job", id=job_id, offset=first["next_offset"])
    assert (first["result"] + rest["result"], rest["next_offset"]) == (result, None)
    assert first["cost"] == 0.25
    with pytest.raises(Refused, match="already ended"):
        call(server, "cancel_job", id=job_id)

    fleet.store.redis.set(keys.LOG + job_id, "first" + "." * MOST_CHARACTERS + "last")
    tail = call(server, "read_log", id=job_id)
    assert tail["log"].endswith("last") and len(tail["log"]) == MOST_CHARACTERS
    assert call(server, "read_log", id=job_id, offset=0)["log"].startswith("first")


def test_it_can_be_kept_to_some_handlers_and_their_jobs(door, fleet):
    server, other = door("any"), fleet.add(target="deploy")
    assert [handler["name"] for handler in call(server, "list_handlers")["handlers"]] == ["any"]
    own = call(server, "add_job", handler="any", text="x")["id"]
    assert [job["id"] for job in call(server, "list_jobs")["jobs"]] == [own]
    with pytest.raises(Refused, match="no handler 'deploy'"):
        call(server, "add_job", handler="deploy", text="x")
    for tool in ("explain_job", "read_job", "read_log", "cancel_job"):
        with pytest.raises(Refused, match="no job"):
            call(server, tool, id=other)
    assert fleet.job(other).state == "waiting"
    assert "hush" not in str(call(door(), "list_handlers"))
    assert call(door(), "list_jobs", limit=1)["is_complete"] is False


def test_over_stdio_it_waits_for_a_fleet_that_is_started_later(project, server):
    env = {name: value for name, value in project.env.items() if name != "LOWTIDE_REDIS_URL"}
    command = {"command": sys.executable, "args": ["-m", "lowtide", "mcp"]}

    async def twice(client):
        before = await client.call_tool("list_handlers")
        project.apply(f'redis_url = "{server.url}"\n{SETTINGS}')
        return before, await client.call_tool("add_job", {"handler": "code", "text": "x"})

    before, after = ask(StdioServerParameters(**command, env=env, cwd=project.folder), twice)
    assert before.is_error and "run `lowtide up`" in before.content[0].text
    assert project.state(after.structured_content["id"]) == "waiting"


@pytest.mark.parametrize(("unset", "no_cost"), [(None, None), ("", 0), ("", "")])
def test_options_that_a_client_fills_in_as_unset_are_unset(door, fleet, unset, no_cost):
    server, options = door(), dict.fromkeys(["title", "key", "at", "deadline"], unset)
    added = call(server, "add_job", handler="code", text="Mend it", max_cost=no_cost, **options)
    assert not fleet.store.redis.hexists(f"rq:job:{added['id']}", "lt_max_cost")
    (job,) = call(server, "list_jobs", state=unset, limit=unset)["jobs"]
    assert (job["id"], job["title"]) == (added["id"], "Mend it")
    with pytest.raises(Refused, match="text"):
        call(server, "add_job", handler="code", text=unset)
