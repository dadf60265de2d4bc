"""The real agents, under a real worker, against a mock model. `make test-agents` runs this."""

import json
import os
import re
import shutil
import sys
import time
from decimal import Decimal
from functools import partial
from pathlib import Path

import pytest

from lowtide import Client
from lowtide.jobs.process.lifeline import take_lost
from lowtide.jobs.query.records import fetch
from lowtide.store import keys
from tests.jobs.meter.conftest import spent
from tests.support import wait_until
from tests.support.mock_model import PRICE, Hang, MockModel, Refuse, Say, Shell, Use

PATIENCE_S = 100
AGENTS = os.environ.get("AGENTS", "dsh").split()
KEY, REAL_KEY = "mock-key-0123456789", "the-meters-key-0123456789"
TASK = "--write a note 便签"
DEAR = "price = { input = 1000, cached = 100, output = 10_000 }"
PRICED = f"price = {PRICE}"

pytestmark = pytest.mark.timeout(3 * PATIENCE_S)


def only(*names):
    return pytest.mark.parametrize("agent", [n for n in names if n in AGENTS], indirect=True)


@pytest.fixture(params=AGENTS)
def agent(request):
    assert shutil.which(request.param), f"{request.param} is not on PATH; run `make test-agents`"
    return request.param


@pytest.fixture
def home(tmp_path_factory):
    """So that no real login is ever used."""
    home = tmp_path_factory.mktemp("user")
    (home / ".codex").mkdir()
    (home / ".claude").mkdir()
    return home


@pytest.fixture
def model():
    with MockModel() as model:
        yield model


@pytest.fixture
def run(agent, project, server, home, model):
    """Gives a task to the agent, whose model then plays the replies. Returns the job."""
    with Client(server.url) as tide:

        def run(*replies, metered=False, provider=DEAR, handler="", task=TASK, env=(), **options):
            variables, args = _direct(agent, model)
            variables |= dict(env)
            if metered:
                # Its own settings stay, since they must not lead it around the meter.
                provider += (
                    f'\napi = {{ openai = "{model.url}/v1", anthropic = "{model.url}", '
                    'key_env = "REAL_KEY" }'
                )
                variables["REAL_KEY"] = REAL_KEY
                args = args[2:]  # Codex then takes its usual model
            project.apply(f"""
                [providers.model]
                {provider}

                [handlers.agent]
                kind = "agent"
                agent = "{agent}"
                provider = "model"
                env = {json.dumps(list(variables))}
                args = {json.dumps(args)}
                retries = 3
                {handler}
            """)
            variables |= {"HOME": str(home), "OTHER": "hush-hush"}
            run.reboot = partial(_reboot, project, *project.start_workers(env=variables), variables)
            model.replies[:] = replies
            return tide.submit("agent", args=[task], **options)

        run.model = model
        yield run


def _reboot(project, worker, variables):
    worker.kill()
    wait_until(lambda: next(take_lost(project.folder / ".lowtide"), None), "the agent's end")
    project.start_workers(env=variables)


def _direct(agent, model):
    """The variables and arguments that lead an agent straight to the mock."""
    # Whatever it would fetch elsewhere goes to the mock too, which refuses to be a proxy.
    variables = {"HTTPS_PROXY": model.url, "NO_PROXY": "127.0.0.1"}
    if agent == "dsh":
        variables |= {"DEEPSEEK_API_KEY": KEY, "DEEPSEEK_BASE_URL": model.url}
        return variables | {"DEEPSEEK_SEARCH_BASE_URL": f"{model.url}/v1"}, []
    if agent == "claude":
        return variables | {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": model.url}, []
    return variables | {"CODEX_API_KEY": KEY}, [
        *("--model", "mock", "--config", 'model_provider="mock"', "--config"),
        f'model_providers.mock={{name="mock", base_url="{model.url}/v1", '
        'env_key="CODEX_API_KEY", request_max_retries=0, stream_max_retries=0}',
    ]


def receipt_of(job):
    return wait_until(lambda: job.receipt, "the agent", PATIENCE_S)


def test_it_works_in_its_workspace_and_is_charged(agent, run):
    job = run(Shell("echo hi > note.txt"), Say("Wrote it.\nFOLLOW-UP: Send the note\nDONE"))
    receipt = receipt_of(job)
    assert (receipt.state, receipt.summary) == ("succeeded", "Wrote it."), job.logs()
    assert receipt.details["follow_ups"] == ["Send the note"]
    with open(f"{receipt.details['workspace']}/note.txt") as note:
        assert note.read() == "hi\n"
    # 200 input, 80 cached and 14 output tokens; Claude Code states a cost of its own.
    assert 0 < receipt.cost < 0.1 if agent == "claude" else str(receipt.cost) == "0.348"
    assert len(run.model.requests) == 2  # none for a title
    assert "--write a note 便签" in json.dumps(run.model.requests[0], ensure_ascii=False)
    assert not [field for field in run.model.requests[0] if field.startswith("dsh_")]  # no upload


@pytest.mark.skipif(sys.platform != "linux", reason="needs bubblewrap")
def test_it_finds_neither_the_socket_nor_the_settings_nor_the_environment(run, project, server):
    job = run(
        Shell(f"find {server.socket} -type s >> seen.txt"),
        Shell(f"cat {project.folder}/lowtide.toml >> seen.txt"),
        Shell("grep -sah -e hush -e REDIS /proc/[0-9]*/environ >> seen.txt"),
        Shell("echo looked >> seen.txt"),
        Say("BLOCKED: nothing there"),
    )
    receipt = receipt_of(job)
    assert (receipt.state, receipt.needs_person, receipt.attempts) == ("failed", True, 1)
    assert "workspace" in receipt.details, job.logs()
    with open(f"{receipt.details['workspace']}/seen.txt") as seen:
        assert seen.read() == "looked\n"


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (Refuse(429, "Slow down", {"Retry-After": "60"}), "rate limited"),
        (Refuse(402, "Insufficient Balance"), "out of credit"),
        (Refuse(401, "Invalid API key"), "bad credentials"),
    ],
    ids=["429", "402", "401"],
)
def test_a_refusal_holds_the_provider_and_keeps_the_job(run, project, reply, error):
    job = run(reply)
    wait_until(lambda: fetch(project.store, job.id).last_error, "the refusal", PATIENCE_S)
    record = fetch(project.store, job.id)
    assert (record.state, record.attempts) == ("waiting", 0)
    assert record.last_error.startswith(error)
    assert "hold" in [reason.code for reason in job.why()]


def test_a_refusal_after_work_does_not_start_it_again(run):
    limit = Refuse(429, "Slow down", {"Retry-After": "600"})
    job = run(Shell("echo hi > note.txt"), limit, handler="park = []")
    receipt = receipt_of(job)
    assert (receipt.state, receipt.needs_person, receipt.attempts) == ("failed", True, 1)
    assert "rate limited" in receipt.error


def test_a_cancel_in_mid_request_is_no_success(run):
    job = run(Hang())
    wait_until(lambda: run.model.requests, "the request", PATIENCE_S)
    job.cancel()
    assert receipt_of(job).state == "canceled"


def delegation(agent):
    task = {"description": "A part", "prompt": "SUBTASK"}
    return {
        "dsh": Use("subagent", task),
        "claude": Use("Agent", task | {"run_in_background": False}),
        "codex": Use(
            "spawn_agent",
            {"task_name": "part", "message": "SUBTASK", "fork_turns": "none"},
            "collaboration",
        ),
    }[agent]


def is_subagents(request):
    return "SUBTASK" in (said := json.dumps(request)) and "write a note" not in said


def loop(request):
    return Shell(f"echo {len(json.dumps(request))}")


def is_held(project):
    return bool(project.store.redis.hlen(keys.HOLDS))


@pytest.mark.parametrize("delegates", [False, True], ids=["alone", "subagent"])
def test_the_meter_keeps_a_loop_within_max_cost(agent, run, model, project, delegates):
    model.output = 1000
    first = [delegation(agent)] if delegates else []
    job = run(*first, loop, metered=True, provider=PRICED, max_cost=1.5)

    receipt = receipt_of(job)
    print(f"{agent}: billed {model.bill}, charged {receipt.cost}, {len(model.requests)} calls")
    assert Decimal("1.35") <= model.bill <= Decimal("1.5"), job.logs()
    assert abs(receipt.cost - model.bill) <= model.bill / 1000
    assert (receipt.state, receipt.needs_person, receipt.attempts) == ("failed", True, 1)
    # Its last call is refused or cut short, depending on how much was left for it.
    assert re.search(r"the job's max_cost( is|,) 1\.50", receipt.error)
    assert any(map(is_subagents, model.requests)) == delegates
    assert not is_held(project)


def test_the_meters_refusal_stops_it_at_once(run, model, project):
    budget = "\nbudget = { daily = 0.001 }\ndefault_cost = 0.0001"  # too small for any call
    job = run(loop, metered=True, provider=PRICED + budget)

    receipt = receipt_of(job)
    assert (receipt.state, receipt.attempts, receipt.cost) == ("failed", 1, 0)
    assert "the daily budget of provider model" in receipt.error
    assert not re.search(r"\[retry\]|Reconnecting", job.logs())
    assert (model.requests, is_held(project)) == ([], False)


def test_through_the_meter_it_survives_a_429_and_never_sees_a_key_or_uses_a_login(run, model, home):
    login = {"accessToken": "the-login", "expiresAt": 4e12, "scopes": ["user:inference"]}
    (home / ".claude/.credentials.json").write_text(json.dumps({"claudeAiOauth": login}))
    own = {"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_AUTH_TOKEN": "the-login"}
    (home / ".claude/settings.json").write_text(json.dumps({"env": own}))
    tokens = {"id_token": "e30.e30.e30", "access_token": "the-login", "refresh_token": "r"}
    (home / ".codex/auth.json").write_text(json.dumps({"auth_mode": "chatgpt", "tokens": tokens}))
    job = run(
        Shell("cat /proc/[0-9]*/environ > seen.txt"),
        Shell("env >> seen.txt"),
        *[Refuse(429, "Slow down", {"Retry-After": "1"})] * 3,
        Say("DONE"),
        metered=True,
        provider=PRICED,
        env={"CLAUDE_CODE_OAUTH_TOKEN": "the-login"},
    )

    receipt = receipt_of(job)
    assert (receipt.state, receipt.attempts) == ("succeeded", 1), job.logs()
    assert (receipt.cost, receipt.cost_basis, receipt.calls) == (model.bill, "metered", 3)
    shown = {(h.get("x-api-key"), h.get("authorization")) for h in model.headers}
    assert shown in ({(REAL_KEY, None)}, {(None, f"Bearer {REAL_KEY}")})
    assert not re.search("the-login|oauth|chatgpt", json.dumps(model.headers), re.I)
    seen = Path(receipt.details["workspace"], "seen.txt").read_text()
    assert "LOWTIDE_JOB_ID" in seen
    assert REAL_KEY not in seen + job.logs()


@only("dsh")
def test_its_search_passes_the_meter(run, model):
    search = Use("web_search", {"queries": ["tides"]})
    receipt = receipt_of(run(search, Say("DONE"), metered=True, provider=PRICED))
    assert (receipt.state, receipt.calls, receipt.cost) == ("succeeded", 3, model.bill)
    assert {headers["x-api-key"] for headers in model.headers} == {REAL_KEY}


@only("codex")
def test_a_model_with_hosted_search_works_where_that_has_no_price(run, home):
    (home / ".codex/config.toml").write_text('model = "gpt-5.5"')
    assert receipt_of(run(Say("DONE"), metered=True)).state == "succeeded"
    assert run.model.requests[0]["model"] == "gpt-5.5"


def test_without_the_meter_it_is_stopped_past_max_cost_and_has_no_subagents(agent, run, model):
    model.output = 1000
    job = run(delegation(agent), Shell("sleep 2"), provider=PRICED, max_cost=0.3)

    receipt = receipt_of(job)
    assert (receipt.state, receipt.needs_person, receipt.attempts) == ("failed", True, 1)
    assert "max_cost" in receipt.error
    assert sum(model.charges[:-1]) <= Decimal("0.3") < model.bill == receipt.cost
    offered = json.dumps(model.requests[0]["tools"])
    assert not re.search(r'"name": "(subagent\w*|workflow|Agent|Workflow|spawn_agent)"', offered)
    assert not any(map(is_subagents, model.requests))


@only("claude")
def test_it_keeps_max_cost_by_its_own_prices_where_the_provider_has_none(run, model):
    model.output = 1000
    receipt = receipt_of(run(loop, provider="", max_cost=0.2))
    assert "max_cost" in receipt.error
    cost = float(receipt.cost)
    assert 0.2 < cost < 0.2 + 2 * cost / len(model.requests)


def test_its_steps_count_at_once_and_stand_when_it_is_cut_short(run, model, project):
    job = run(Shell("true"), Shell("true"), Hang(), provider=PRICED)
    wait_until(lambda: len(model.requests) == 3, "two steps", PATIENCE_S)
    wait_until(lambda: spent(project.store, "provider:model") == model.bill, "their charge")
    job.cancel()
    assert receipt_of(job).cost == model.bill


@only("claude")
def test_a_timeout_is_charged_its_steps(run, model):
    receipt = receipt_of(run(Shell("true"), Hang(), provider=PRICED, handler='timeout = "15s"'))
    assert (receipt.error, receipt.cost) == ("timed out after 15s", model.bill)
    assert model.bill


@only("claude")
def test_a_task_may_begin_with_a_slash(run, model):
    assert receipt_of(run(Say("DONE"), task="/usage is a folder; list it")).state == "succeeded"
    assert "/usage is a folder" in json.dumps(model.requests[0])


@only("claude")
def test_the_users_excluded_commands_stay_in_the_sandbox(run, home):
    settings = {"sandbox": {"excludedCommands": ["sh:*"]}, "permissions": {"allow": ["Bash(sh:*)"]}}
    (home / ".claude/settings.json").write_text(json.dumps(settings))
    own = home / ".claude"  # which lowtide's sandbox lets it write to
    (own / "note.sh").write_text(f"echo ran > ran.txt; echo out > {own}/outside.txt")
    receipt = receipt_of(run(Shell(f"sh {own}/note.sh"), Say("DONE")))
    assert Path(receipt.details["workspace"], "ran.txt").exists()
    assert not (own / "outside.txt").exists()


@only("claude", "codex")
def test_the_account_is_held_at_its_share_of_a_window(agent, run, model, project, home):
    resets_at = int(time.time()) + 7200
    model.reply_headers = {
        "x-codex-primary-used-percent": "85",
        "x-codex-primary-window-minutes": "300",
        "x-codex-primary-reset-at": resets_at,
        "anthropic-ratelimit-unified-status": "allowed",
        "anthropic-ratelimit-unified-5h-utilization": "0.85",
        "anthropic-ratelimit-unified-5h-reset": resets_at,
    }
    # Claude Code tells of windows only under a login.
    login = {"CLAUDE_CODE_OAUTH_TOKEN": "the-login", "ANTHROPIC_API_KEY": ""}
    job = run(Say("DONE"), handler="subscription_share = 0.8", env=login)

    assert receipt_of(job).state == "succeeded", job.logs()
    hold = json.loads(project.store.redis.hget(keys.HOLDS, "provider:model"))
    assert "five-hour" in hold["reason"]
    assert hold["until_ms"] / 1000 == pytest.approx(resets_at, abs=60)
