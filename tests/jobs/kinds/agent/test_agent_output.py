import json
from datetime import datetime
from unittest import mock
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lowtide.jobs.kinds.agent.events import LONGEST_EVENT_BYTES, Events
from lowtide.jobs.kinds.agent.refusals import recognize_refusal
from lowtide.jobs.kinds.agent.resets import seconds_until_reset
from lowtide.jobs.kinds.agent.turns import AGENTS, judge
from lowtide.jobs.kinds.agent.verdict import Verdict, instructions, read_verdict
from lowtide.jobs.kinds.agent.windows import Window, holds_for
from lowtide.jobs.model.outcome import Hold
from lowtide.jobs.model.secrets import Secrets
from lowtide.jobs.process.output import Stream
from lowtide.jobs.process.supervision import Ending
from tests.jobs.kinds.agent.test_agents import RECORDED
from tests.support.executions import execution

seeded = settings(derandomize=True, deadline=None, max_examples=200)
recordings = st.sampled_from(sorted(RECORDED.glob("*.jsonl")))
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "x", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("type"), inner),
    max_leaves=3,
)


def outcome_of(recording, *chunks):
    job, secrets = execution("task"), Secrets({})
    agent = AGENTS[recording.name.split("-")[0]](job.open_reports(secrets))
    events = Events(agent, Stream(job.log.write, secrets))
    for chunk in chunks:
        events.write(chunk)
    events.close()
    return job.end(judge(agent, Ending("exited"), job, secrets, program="agent"))


@seeded
@given(recordings, st.integers(1, 200))
def test_how_the_output_is_cut_makes_no_difference(recording, size):
    data = recording.read_bytes()
    chunks = [data[start : start + size] for start in range(0, len(data), size)]
    with mock.patch("time.time", return_value=1_798_650_000):
        assert outcome_of(recording, *chunks) == outcome_of(recording, data)


@seeded
@given(recordings.filter(lambda path: "late-turn" not in path.name), st.data())
def test_a_run_that_breaks_off_never_succeeds(recording, data):
    lines = recording.read_bytes().splitlines(keepends=True)
    before_the_end = b"".join(line for line in lines if b'"final"' not in line).rstrip()
    cut = data.draw(st.integers(0, len(before_the_end) - 1))
    assert outcome_of(recording, before_the_end[:cut]).state != "succeeded"


@seeded
@given(recordings, st.randoms(use_true_random=False), anything)
def test_a_field_of_any_type_gives_a_sound_outcome(recording, random, odd):
    def spoil(value):
        if isinstance(value, dict) and value and random.random() < 0.9:
            key = random.choice(sorted(value))
            return {**value, key: spoil(value[key])}
        return [spoil(item) for item in value] if isinstance(value, list) else odd

    events = [json.loads(line) for line in recording.read_text().splitlines()]
    lines = [json.dumps(spoil(event) if random.random() < 0.5 else event) for event in events]
    outcome = outcome_of(recording, "\n".join(lines).encode())
    assert outcome.state != "succeeded" or "done" in recording.name
    assert (outcome.usage.total_tokens or 0) >= 0 <= (outcome.usage.cost or 0)
    assert (outcome.output + outcome.error + (outcome.result_json or "")).encode()


def test_noise_and_an_overlong_event_are_passed_over():
    recording = RECORDED / "dsh-done.jsonl"
    noise = [b"warning: \xff\n[1]\n", b"[" * (LONGEST_EVENT_BYTES + 5), b"\n"]
    assert outcome_of(recording, *noise, recording.read_bytes()).state == "succeeded"


@pytest.mark.parametrize(
    ("message", "verdict"),
    [
        ("Sent.\nDONE", Verdict("Sent.", done=True)),
        ("已发送。\r\n\r\n**DONE**\r\n", Verdict("已发送。", done=True)),
        ("Sent. DONE.", Verdict("Sent.", done=True)),
        ("Run\n```\nls\n```\nDONE", Verdict("Run\n```\nls\n```", done=True)),
        ("Sent.\nDONE\nFOLLOW-UP: Ask Bo", Verdict("Sent.", done=True, follow_ups=("Ask Bo",))),
        ("Sent.\n- **FOLLOW-UP:** None.\nDONE", Verdict("Sent.", done=True)),
        ("Hm.\n**BLOCKED**：需要密码", Verdict("Hm.", blocked="需要密码")),
        ("BLOCKED", Verdict("", blocked="no reason given")),
        ("BLOCKED: no disk\nDONE", Verdict("", blocked="no disk")),
        ("DONE\nwith step one only", Verdict("DONE\nwith step one only")),
        ("This is NOT DONE", Verdict("This is NOT DONE")),
        ("", Verdict("")),
    ],
)
def test_verdicts(message, verdict):
    assert read_verdict(message) == verdict


@seeded
@given(st.text())
def test_the_last_line_decides(text):
    assert not read_verdict(f"{text}\nBLOCKED: why").done
    assert read_verdict(f"{text.lower()}\nDONE").done
    assert not read_verdict(text + instructions([])).done  # an agent that only echoes its prompt


@pytest.mark.parametrize(
    ("message", "moment"),
    [
        ("You've hit your limit · resets 6:20pm (Europe/Berlin)", "2026-12-30 18:21+01:00"),
        ("resets 12am (Asia/Shanghai)", "2026-12-31 00:01+08:00"),
        ("resets 9am (Europe/Berlin)", "2026-12-31 09:01+01:00"),
        ("resets Jan 2 at 4pm (America/New_York)", "2027-01-02 16:01-05:00"),
        ("Claude AI usage limit reached|1798650000", "2026-12-30 17:00+00:00"),
        ("You’ve hit your usage limit. Try again at Jan 5th, 2027 3:05 PM.", "2027-01-05 15:06"),
        ("Rate limit reached. Please try again in 1 hour 30 minutes.", "2026-12-30 13:30+01:00"),
        ("resets 11:55am (Europe/Berlin)", None),
        ("You will regain access on 2027-03-01 at 00:00 UTC.", "2027-03-01 00:00+00:00"),
        ("You will regain access on 2026-12-01 at 00:00 UTC.", None),
        ("You will regain access on 2027-13-01 at 00:00 UTC.", None),
        ("try again later", None),
        ("resets 6pm (Nowhere/Land)", None),
        ("resets Feb 30 at 4pm", None),
    ],
)
def test_reset_times(message, moment):
    now = datetime(2026, 12, 30, 12, tzinfo=ZoneInfo("Europe/Berlin")).timestamp()
    expected = moment and datetime.fromisoformat(moment).timestamp() - now
    assert seconds_until_reset(message, now) == expected


@seeded
@given(st.from_regex(r"resets (\w{3} \d\d? (\d{4} )?)?\d\d?(:\d\d)?[ap]m( \(\S{1,9}\))?"))
def test_a_reset_is_soon_or_unknown(message):
    seconds = seconds_until_reset(message, 1_798_650_000)
    assert seconds is None or 0 < seconds < 36 * 86_400


def played(agent, *events):
    return outcome_of(RECORDED / f"{agent}-", "\n".join(map(json.dumps, events)).encode())


def recorded(name):
    return [json.loads(line) for line in (RECORDED / f"{name}.jsonl").read_text().splitlines()]


NO_CREDIT, NO_ACCESS = Hold("out_of_credit"), Hold("bad_credentials")


@pytest.mark.parametrize(
    ("message", "hold"),
    [
        ("Your workspace is out of credits. Add credits to continue.", NO_CREDIT),
        ("You hit your spend cap set in your workspace.", NO_CREDIT),
        ("To use Codex with your ChatGPT plan, upgrade to Plus: https://example.com", NO_CREDIT),
        ("You've hit your monthly spend limit.", NO_CREDIT),
        ("You're out of extra usage", NO_CREDIT),
        ("400 You have reached your specified workspace API usage limits.", NO_CREDIT),
        ("429 Insufficient balance or no resource package.", NO_CREDIT),
        ("You’ve hit your usage limit. Purchase more credits.", Hold("rate_limited", 3600)),
        ("You've hit your weekly limit", Hold("rate_limited", 3600)),
        ("Rate limit reached. Please try again in 20s.", Hold("rate_limited", 20)),
        ("exceeded retry limit, last status: 429 Too Many Requests", Hold("rate_limited")),
        ("Your access token could not be refreshed.", NO_ACCESS),
        ("This organization has been disabled.", NO_ACCESS),
        ("unexpected status 403 Forbidden", NO_ACCESS),
        ("Missing environment variable: `MY_KEY`.", NO_ACCESS),
        ("Selected model is at capacity. Please try a different model.", Hold("outage", 0)),
        ("Codex ran out of room in the model's context window.", None),
        ("unexpected status 500, url: http://127.0.0.1:429/v1", Hold("outage", 0)),
    ],
)
def test_refusals(message, hold):
    assert recognize_refusal(message) == hold


@pytest.mark.parametrize(
    ("code", "message", "hold"),
    [
        ("INVALID_CREDENTIAL", "No", NO_ACCESS),
        ("ACCOUNT_QUOTA", "No", NO_CREDIT),
        ("RATE_LIMIT", "Insufficient balance", NO_CREDIT),
        ("INVALID_REQUEST", "Your credit balance is too low", NO_CREDIT),
        ("INVALID_REQUEST", "messages.429 is empty", None),
    ],
)
def test_dshs_codes(code, message, hold):
    reason = {"kind": "error", "error": {"code": code, "message": message}}
    assert played("dsh", {"type": "status", "phase": "turn_end", "reason": reason}).hold == hold


@pytest.mark.parametrize("kind", ["oauth_org_not_allowed", "account_on_hold"])
def test_claudes_kinds_of_error(kind):
    events = {"type": "assistant", "error": kind}, {"type": "result", "is_error": True}
    assert played("claude", events[0], events[1] | {"result": "No"}).hold == NO_ACCESS


def test_codex_out_of_credits_keeps_the_job():
    outcome = played("codex", *recorded("codex-workspace-credits"))
    assert (outcome.state, outcome.hold, outcome.usage.cost) == ("put_back", NO_CREDIT, 0)


def test_a_monthly_limit_holds_until_its_date(monkeypatch):
    now = datetime.fromisoformat("2026-12-26 00:00+00:00").timestamp()
    monkeypatch.setattr("time.time", lambda: now)
    outcome = played("claude", *recorded("claude-monthly-limit"))
    assert (outcome.state, outcome.hold) == ("put_back", Hold("out_of_credit", 37 * 86_400))


@pytest.mark.parametrize(
    ("status", "hold"), [(500, Hold("outage", 0)), (429, Hold("rate_limited"))]
)
def test_an_error_on_extra_usage_does_not_wait_for_the_window(monkeypatch, status, hold):
    limit, *_, result = recorded("claude-extra-usage")
    monkeypatch.setattr("time.time", lambda: limit["rate_limit_info"]["resetsAt"] - 5 * 86_400)
    assert played("claude", limit, result | {"api_error_status": status}).hold == hold


@pytest.mark.parametrize(
    ("late", "state"),
    [({}, "succeeded"), ({"is_error": True}, "succeeded"), ({"result": "BLOCKED: no"}, "failed")],
)
def test_only_a_new_verdict_in_a_late_turn_replaces_done(late, state):
    *events, last = recorded("claude-done-late-turn")
    outcome = played("claude", *events, last | late)
    assert (outcome.state, str(outcome.usage.cost)) == (state, "0.4")
    assert outcome.output == ("Wrote the report." if state == "succeeded" else "")


def test_claudes_list_of_errors_is_the_jobs_error():
    result = {"type": "result", "subtype": "error_during_execution", "errors": ["No disk", "Bye"]}
    assert played("claude", result).error == "No disk; Bye"


@pytest.mark.parametrize("ends", [True, False])
def test_each_of_claudes_replies_counts_once(ends):
    events = recorded("claude-done-streamed")
    usage = played("claude", *(events if ends else events[:-1])).usage
    assert (usage.input_tokens, usage.cached_tokens, usage.output_tokens) == (200, 80, 14)
    assert (usage.model, usage.cost is not None) == ("claude-sonnet-5-6", ends)


def test_claudes_cache_writes_are_counted_by_lifetime():
    _, start, _, end, *_ = recorded("claude-done-streamed")
    written = {"cache_creation_input_tokens": 50}
    start["event"]["message"]["usage"] |= written
    start["event"]["message"]["usage"]["cache_creation"] = {"ephemeral_1h_input_tokens": 30}
    end["event"]["usage"] |= written
    usage = played("claude", start, end).usage
    assert (usage.cache_write_tokens, usage.long_cache_write_tokens) == (20, 30)


@pytest.mark.parametrize(
    ("window", "seconds"),
    [
        (Window(0.8, 1500), [500]),
        (Window(0.79, 1500), []),
        (Window(1, 900), []),
        (Window(1, 0), [3600]),
    ],
)
def test_a_window_is_held_from_its_share_until_it_resets(window, seconds):
    assert [hold.seconds for hold in holds_for({"weekly": window}, 0.8, 1000).values()] == seconds
