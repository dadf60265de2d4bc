"""Parking and sub-agents under a real worker, with stand-ins for the agents."""

import json
import sys
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import pytest

from lowtide import LowtideError
from lowtide.cli.demo import agent as demo_agent
from lowtide.jobs.kinds.agent import tools
from lowtide.jobs.kinds.agent.verdict import read_verdict
from lowtide.jobs.query.records import fetch
from lowtide.store import Store
from lowtide.testing import Fleet
from tests.jobs.kinds.agent.test_agents import AGENTS, RECORDED
from tests.jobs.kinds.agent.test_check import confined
from tests.support import wait_until


@pytest.fixture
def night(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEMO_KEY", "make-believe")
    with Fleet(isolation="process") as fleet, demo_agent.serve_model() as url:

        def set_up(script, handler, *, agent="dsh", provider="", metered=False):
            (program := tmp_path / "agent").write_text(f"#!/bin/sh\n{script}\n")
            program.chmod(0o755)
            if metered:
                provider += f'\napi = {{ anthropic = "{url}", key_env = "DEMO_KEY" }}'
            fleet.apply(f"""
                timezone = "UTC"
                [providers.p]
                price = {{ input = 0, output = 100 }}
                default_cost = 0.01
                {provider}
                [handlers.code]
                kind = "agent"
                agent = "{agent}"
                program = "{program}"
                provider = "p"
                {handler}
            """)

        fleet.set_up = set_up
        yield fleet


STEPS = f"exec {sys.executable} -I -S {demo_agent.__file__}"  # at 0.10 each
SESSION = 'echo \'{"type": "session", "sessionId": "s"}\''


def codes(job):
    return {reason.code for reason in job.why()} - {"no_worker", "host"}


def says(text):
    events = [
        {"type": "text", "text": text},
        {"type": "status", "phase": "turn_end", "reason": {"kind": "completed"}},
    ]
    return "\n".join(f"printf '%s\\n' '{json.dumps(event)}'" for event in events)


@pytest.mark.parametrize("agent", AGENTS)
def test_at_a_usage_limit_it_parks_and_is_told_to_go_on(night, agent, caplog):
    caplog.set_level("INFO", "lowtide.worker")
    script = f"""
        if [ -e prompt ]; then cat > prompt; exec cat {RECORDED}/{agent}-done.jsonl; fi
        cat > prompt; cat {RECORDED}/{agent}-429-after-work.jsonl; exit 1
    """
    night.set_up(script, 'park = ["hold"]', agent=agent)
    job = night.client.submit("code", "Paint it")
    assert (night.run(), codes(job)) == ([], {"hold"})
    assert job.why()[0].detail.count("rate limited") == 1
    logged = [record.message for record in caplog.records if record.name == "lowtide.worker"]
    assert any(line.startswith(f"{job.id} parked: rate limited") for line in logged)

    night.advance("11m")
    (receipt,) = night.run()
    assert (receipt.state, receipt.attempts, receipt.times_parked) == ("succeeded", 1, 1)
    assert Path(receipt.details["workspace"], "prompt").read_text().startswith("You were interr")
    assert [entry.state for entry in job.history] == ["parked", "succeeded"]


AT_WORK = f"{SESSION}; echo '{json.dumps({'type': 'text', 'text': 'at work'})}'"


@pytest.mark.parametrize(
    "dies", ["kill -TERM $$", """echo '{"type": "final", "text": ""}'; exit"""]
)
def test_at_a_shutdowns_sigterm_it_parks_and_goes_on(night, dies):
    night.set_up(f"{AT_WORK}\ngrep -q interrupted || {{ {dies}; }}\n{says('DONE')}", "park = []")
    job = night.client.submit("code", "Paint it")
    (receipt,) = night.run()
    assert (receipt.state, receipt.attempts, receipt.times_parked) == ("succeeded", 1, 1)
    assert [entry.state for entry in job.history] == ["parked", "succeeded"]


@confined
def test_a_check_that_gets_sigterm_has_not_failed(night):
    check = """check = ["sh", "-c", "grep -q ^You.were prompt || kill $$"]\ncheck_turns = 0"""
    night.set_up(f"{SESSION}\ncat > prompt\n{says('DONE')}", check)
    night.client.submit("code", "Paint it")
    (receipt,) = night.run()
    assert (receipt.state, receipt.times_parked, receipt.details["check"]) == (
        "succeeded",
        1,
        "passed",
    )


def test_one_that_always_gets_sigterm_is_left_to_a_person(night):
    night.set_up(f"{AT_WORK}\nkill -TERM $$", "")
    night.client.submit("code", "Paint it")
    (receipt,) = night.run()
    assert (receipt.state, receipt.needs_person, receipt.times_parked) == ("failed", True, 4)


def test_over_three_days_budgets_it_pays_each_step_once_and_takes_a_reply(night):
    night.set_up(STEPS, 'park = ["budget"]', provider="budget = { daily = 0.45 }", metered=True)
    job = night.client.submit("code", "Translate 9 pages")
    for _ in range(2):
        assert (night.run(), codes(job)) == ([], {"budget"})
        night.advance("1d")
    (receipt,) = night.run()
    assert (receipt.cost, receipt.calls, receipt.times_parked) == (Decimal("0.9"), 9, 2)
    assert receipt.question == "Whose name goes under the translation?"

    reply = job.reply("Ada")
    night.run()
    assert reply.wait(0) == "Translated 9 pages, each once, and signed them: Ada"


def test_max_cost_counts_all_its_runs_and_never_parks(night):
    night.set_up(STEPS, 'park = ["budget"]', provider="budget = { daily = 0.45 }", metered=True)
    night.client.submit("code", "Loop", max_cost="0.6")
    night.run()
    night.advance("1d")
    (receipt,) = night.run()
    assert (receipt.state, receipt.needs_person, receipt.cost) == ("failed", True, Decimal("0.6"))
    assert "max_cost" in receipt.error


@pytest.mark.parametrize(
    ("cause", "park", "allow_peak", "parks"),
    [
        ("paused", "paused", False, True),
        ("peak", "peak", False, True),
        ("peak", "peak", True, False),
        ("paused", "peak", False, False),
    ],
)
def test_a_metered_agent_stops_only_for_what_it_parks_for(
    night, tmp_path, cause, park, allow_peak, parks
):
    script = f"""
        echo '{{"type": "text", "text": "Begun"}}'
        until [ -e {tmp_path}/go ]; do sleep 0.02; done; {STEPS}
    """
    peak = 'peak = { windows = ["13:00-14:00"], margin = 0 }' * (cause == "peak")
    night.set_up(script, f'park = ["{park}"]', provider=peak, metered=True)
    night.move_to("2099-01-05T12:59:58Z")
    job = night.client.submit("code", "Translate 2 pages", allow_peak=allow_peak)
    with night.working():
        wait_until(lambda: "Begun" in job.logs())
        night.client.pause("p") if cause == "paused" else night.advance("3s")
        (tmp_path / "go").touch()
        wait_until(lambda: job.history)
    assert (job.state, codes(job)) == (("waiting", {cause}) if parks else ("failed", set()))


def test_an_agent_without_the_meter_is_stopped_after_the_step_that_spent_the_budget(night):
    used = {"type": "status", "phase": "step_end", "usage": {"outputTokens": 6000}}
    script = f"""
        {SESSION}; echo '{json.dumps(used)}'
        while :; do
            echo '{{"type": "tool_call", "callId": "c"}}'; echo begun >> steps; sleep 0.2
            echo ended >> steps; echo '{{"type": "tool_result", "callId": "c"}}'; sleep 0.5
        done
    """
    night.set_up(script, 'park = ["budget"]', provider="budget = { daily = 0.5 }")
    job = night.client.submit("code", "Paint it")
    assert (night.run(), codes(job)) == ([], {"budget"})
    (entry,) = job.history
    assert (entry.state, entry.error) == ("parked", "the daily budget of provider p is used up")
    assert Path(entry.workspace, "steps").read_text().endswith("ended\n")


def test_an_agent_hands_out_parts_on_one_slot_and_goes_on_with_their_results(night):
    def call(tool, **arguments):
        asked = {"name": tool, "arguments": arguments}
        return f"'{json.dumps({'id': 1, 'method': 'tools/call', 'params': asked})}'"

    calls = [call("spawn", task=task) for task in ("apples", "pears")]
    calls.append(call("spawn", task="more", handler="other"))
    server = " ".join(f"'{word}'" for word in tools.command(["code"]))
    apples, pears = says("Seven apples.\nDONE"), says("BLOCKED: Which pears?\nThere are two kinds.")
    total = says("Seven in all.\nDONE")
    script = f"""
        {SESSION}; cat > prompt
        case "$(head -1 prompt)" in
            Count) printf '%s\\n' {" ".join(calls)} | {server} > answers; {says("I wait.")};;
            apples) {apples};;
            pears) {pears};;
            *) {total};;
        esac
    """
    night.set_up(script, 'spawns = ["code"]', provider="concurrency = 1")
    job = night.client.submit("code", "Count")
    assert [receipt.title for receipt in night.run()] == ["apples", "pears", "Count"]

    assert (job.wait(0), job.receipt.attempts) == ("Seven in all.", 1)
    workspace = Path(job.receipt.details["workspace"])
    answers = [json.loads(line)["result"] for line in (workspace / "answers").open()]
    assert [answer["isError"] for answer in answers] == [False, False, True]
    told = (workspace / "prompt").read_text()
    assert "(succeeded): apples\nSeven apples." in told
    assert "(failed): pears\nWhich pears?\nThere are two kinds." in told


def test_its_session_is_on_record_while_it_runs_and_a_canceled_job_takes_a_reply(night):
    script = f"""
        {SESSION}; if [ -e draft ]; then {says("DONE")}; exit; fi
        touch draft; echo '{{"type": "text", "text": "Begun"}}'; exec sleep 60
    """
    night.set_up(script, "")
    job = night.client.submit("code", "Paint it")
    with night.working(), closing(Store.connect(night.url)) as store:
        wait_until(lambda: fetch(store, job.id).has_session)
        job.cancel()
        wait_until(lambda: job.receipt)
        reply = job.reply("Paint it blue")
        assert wait_until(lambda: reply.receipt).state == "succeeded"


def test_a_reply_is_heard_by_an_agent_that_broke_off(night):
    script = f"""
        if [ -e prompt ]; then cat > prompt; exec cat {RECORDED}/dsh-done.jsonl; fi
        cat > prompt; cat {RECORDED}/dsh-429-after-work.jsonl; exit 1
    """
    night.set_up(script, "park = []")
    job = night.client.submit("code", "Paint it")
    night.run()
    job.reply("Only the door")
    night.advance("11m")
    (receipt,) = night.run()
    assert Path(receipt.details["workspace"], "prompt").read_text().startswith("Only the door")


def test_the_check_and_publish_wait_until_it_has_heard_from_its_sub_agents(night, repo, tmp_path):
    asked = {"name": "spawn", "arguments": {"task": "Part", "handler": "part"}}
    call = json.dumps({"id": 1, "method": "tools/call", "params": asked})
    server = " ".join(f"'{word}'" for word in tools.command(["part"]))
    script = f"""
        {SESSION}
        if [ -e begun ]; then cat > whole; else touch begun; echo '{call}' | {server} >&2; fi
        {says("DONE")}
    """
    handler = f"""
        repo = "{repo}"
        spawns = ["part"]
        check = ["test", "-e", "whole"]
        publish = ["sh", "-c", "echo $LOWTIDE_BRANCH >> {tmp_path}/published"]
        [handlers.part]
        kind = "command"
        argv = ["touch", "part"]
        repo = "{repo}"
    """
    night.set_up(script, handler)
    job = night.client.submit("code", "Count")
    part, receipt = night.run()
    assert (receipt.state, receipt.details["check"]) == ("succeeded", "passed")
    assert (tmp_path / "published").read_text() == f"lowtide/{job.id}\n"
    assert f"on the branch lowtide/{part.job_id}" in job.diff()


@pytest.mark.parametrize(("decision", "left"), [("keep", ["first"]), ("drop", [])])
def test_a_reply_after_a_review_starts_from_the_base_and_passes_the_limit(
    night, repo, decision, left
):
    script = f"""
        {SESSION}; told=$(cat); echo "$told" > "$(echo "$told" | head -1)"; {says("DONE")}
    """
    night.set_up(script, f'repo = "{repo}"\nmax_unreviewed = 1')
    job = night.client.submit("code", "first")
    night.run()
    getattr(job, decision)()
    night.client.submit("code", "other")
    reply = job.reply("second")
    assert len(night.run()) == 2

    assert "made anew" in reply.diff()
    with pytest.raises(LowtideError, match=f"already. Job {reply.id} has gone on"):
        job.keep()
    reply.keep()
    assert repo.files("main") == [".gitignore", *left, "second", "shop.txt"]


def test_a_retry_is_told_of_the_work_that_its_worktree_holds(night, repo):
    night.set_up(f"{SESSION}; cat > prompt", f'repo = "{repo}"')
    job = night.client.submit("code", "Paint it")
    night.run()
    assert "earlier attempt" not in job.diff()
    job.retry()
    night.run()
    assert "earlier attempt" in job.diff()

    job.drop()
    job.retry()
    night.run()
    assert "earlier attempt" not in job.diff()


def test_a_sub_agent_that_may_spawn_nothing_is_not_offered_to():
    listed = tools.answer("tools/list", {}, [])["result"]["tools"]
    assert [tool["name"] for tool in listed] == ["board", "progress"]


def test_a_question_of_several_lines_stays_whole():
    question = "Which one?\n\n1. this\n```\nthat\n```"
    verdict = read_verdict(f"Stuck.\nBLOCKED: {question}\nFOLLOW-UP: Tidy\n---\n")
    assert (verdict.report, verdict.blocked, verdict.follow_ups) == ("Stuck.", question, ("Tidy",))
