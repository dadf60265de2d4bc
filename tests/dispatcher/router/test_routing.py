from concurrent.futures import ThreadPoolExecutor

import pytest

from lowtide.base.errors import RedisUnavailable, UsageError
from lowtide.dispatcher.health import read_health
from lowtide.dispatcher.router.inbox import Inbox, WaitingMessages, read_funnel
from lowtide.dispatcher.router.message import Example
from lowtide.dispatcher.router.overrule import overrule
from lowtide.dispatcher.router.triage.model import FILE_NAME, TrainedModel
from lowtide.host.settings import load_settings
from lowtide.jobs.policy.fleet import FleetPolicy, apply
from lowtide.jobs.submit.enqueue import Enqueuer
from lowtide.jobs.upkeep.sweep import Sweeper
from lowtide.store import Store
from tests.dispatcher.router.conftest import CHAT, HANDLERS
from tests.support import free_port
from tests.support.crashes import crashing_at_enqueue

AUTO = f'{CHAT}proactive = "auto"\n'
REPORT = "checkout crashes with a 500"
AGENT = '\n[handlers.agent]\nkind = "agent"\nagent = "dsh"\n'
TO_AGENT = CHAT.replace('"fix"', '"agent"')


@pytest.mark.parametrize(
    ("setting", "verdict", "jobs"),
    [
        ("", "observed", 1),
        ('proactive = "off"', "ignored", 1),
        ('proactive = "auto"', "accepted", 2),
    ],
)
def test_what_is_addressed_runs_and_the_rest_is_up_to_proactive(office, setting, verdict, jobs):
    office.configure(f"[router]\n{setting}\n{CHAT}")
    assert office.judge("write a haiku", addressed=True).verdict == "accepted"
    assert office.judge(REPORT).verdict == verdict
    assert len(office.jobs()) == jobs


def test_a_job_that_was_dropped_before_it_was_noted_is_not_added_again(office):
    office.configure(f'retention = "1m"\n{CHAT}')
    office.say("write a haiku", addressed=True)
    with crashing_at_enqueue(is_stored=True):
        office.dispatch()
    assert office.work() == ["write a haiku"]
    office.clock.advance(minutes=2)
    Sweeper(office.store).catch_up()
    office.dispatch()
    assert office.jobs() == []


def test_each_verdict_is_kept_with_its_reason_and_counted(office):
    office.configure(f'{AUTO}places = ["ops"]')
    first = office.say(REPORT, place="ops")
    for text, fields, reason in [
        (REPORT, {"sender": "eve", "addressed": True}, "eve is not among the channel's senders"),
        (REPORT, {"place": "fun", "addressed": True}, "fun is not among the channel's places"),
        (REPORT, {"bot": True, "addressed": True}, "written by a bot"),
        (" ", {"addressed": True}, "no text"),
        ("收到，谢谢", {}, "a bare acknowledgement"),
        (f" {REPORT.upper()}", {}, f"a repeat of message {first}"),
        ("anyone for lunch", {}, "rules: 0.2315, threshold 0.5"),
    ]:
        assert office.judge(text, **{"place": "ops"} | fields).reason == reason
    counts = {"received": 8, "accepted": 1, "dropped": 6, "rejected": 1}
    assert read_funnel(office.store) == {"chat": counts}
    redis = office.store.redis
    lasting = {key.split(b":")[2] for key in redis.keys("lowtide:router:*") if redis.ttl(key) < 0}
    assert lasting == {b"sequence", b"log", b"funnel"}


def test_a_stranger_is_scored_but_commands_nothing(office):
    route = '[[router.channels.chat.routes]]\nwords = ["checkout"]\nhandler = "other"'
    office.configure(f'{AUTO}strangers = "triage"\n{route}')
    assert office.judge("write a haiku", sender="eve", addressed=True).verdict == "rejected"
    assert office.judge(REPORT, sender="eve").verdict == "accepted"
    assert [job.handler for job in office.jobs()] == ["fix"]


def test_the_first_route_that_matches_gives_handler_tenant_and_priority(office):
    office.configure(f"""{AUTO}tenant = "team"
        priority = 1
        routes = [
            {{ senders = "bob", addressed = true, tenant = "vip", priority = 0 }},
            {{ words = ["支付", "billing"], handler = "other", priority = 5 }},
        ]""")
    office.say("billing haiku", sender="bob", addressed=True)
    office.say("支付页面打不开", sender="bob")
    office.say(REPORT, handler="other", tenant="vip", priority=9)
    office.dispatch()
    assert {job.title: (job.handler, job.tenant, job.priority) for job in office.jobs()} == {
        "billing haiku": ("fix", "vip", 0),
        "支付页面打不开": ("other", "team", 5),
        REPORT: ("fix", "team", 1),
    }


def test_threads_run_side_by_side_and_follow_ups_in_order_with_the_earlier_results(office):
    office.configure(CHAT)
    ids = [office.say(text, thread="a", addressed=True) for text in ("one", "two", "three")]
    office.say("thanks", thread="a")
    office.say("apart", thread="b", addressed=True)
    office.dispatch()
    assert office.state(ids[1]).waits_for == f"job msg-{ids[0]}, which is earlier in its thread"
    assert sorted(office.work("first result")) == ["apart", "one"]
    office.dispatch()
    assert [text.split("\n")[0] for text in office.work(error="it broke")] == ["two"]
    office.dispatch()
    assert office.work() == [
        "three\n\n--- Earlier in this thread, oldest first ---\n\n"
        "Message:\none\n\nResult (succeeded):\nfirst result\n\n"
        "Message:\ntwo\n\nResult (failed):\nit broke"
    ]


def test_racing_dispatchers_make_one_job_for_each_message(office):
    office.configure(CHAT)
    for number in range(30):
        office.say(f"task {number}", addressed=True)
    with ThreadPoolExecutor(3) as pool:
        for passed in [pool.submit(office.dispatch) for _ in range(3)]:
            passed.result()
    assert len(office.jobs()) == read_funnel(office.store)["chat"]["accepted"] == 30


def test_dying_between_the_job_and_the_verdict_makes_no_second_job(office, monkeypatch):
    def die(*_, **__):
        raise RedisUnavailable

    office.configure(CHAT)
    message_id = office.say("fix it", addressed=True)
    with monkeypatch.context() as patch, pytest.raises(RedisUnavailable):
        patch.setattr(Inbox, "save", die)
        office.dispatch()
    assert office.work() == ["fix it"]
    office.dispatch()
    assert [job.id for job in office.jobs()] == [office.state(message_id).job_id]


def test_a_message_whose_job_is_refused_waits_and_says_why(office):
    office.configure(f"{CHAT}[providers.default]\nbudget = {{ daily = 1 }}")
    message_id = office.say("fix it", addressed=True)
    assert read_health(office.store).messages == [WaitingMessages("chat", 1, "a dispatcher")]
    office.dispatch()
    assert "needs an estimate" in (reason := office.state(message_id).waits_for)
    assert read_health(office.store).messages == [WaitingMessages("chat", 1, reason)]
    office.configure(CHAT)
    office.dispatch()
    assert office.work() == ["fix it"]
    assert read_health(office.store).messages == [WaitingMessages("chat", 0, "")]


def test_the_longest_message_fits_a_job(office):
    office.configure(CHAT)
    office.say("\ud800" + "\x01" * 100_000, addressed=True)
    office.dispatch()
    assert office.work()[0].endswith("characters left out]")


def test_overruling_runs_or_withdraws_and_yields_training_rows(office):
    office.configure(AUTO)
    missed, wrong, noted = map(office.say, ["the logo looks odd", REPORT, "the font is odd"])
    office.dispatch()
    for _ in range(2):
        overrule(office.store, missed, is_wanted=True, by="ada")
        overrule(office.store, wrong, is_wanted=False, by="ada")
        overrule(office.store, noted, is_wanted=True, by="ada", run=False)
        office.dispatch()
    states = {job.title: job.state for job in office.jobs()}
    assert states == {"the logo looks odd": "waiting", REPORT: "canceled"}
    assert set(office.inbox.training_rows()) == {
        Example("the logo looks odd", True),
        Example("the font is odd", True),
        Example(REPORT, False),
    }


def test_a_person_who_rejects_while_the_job_is_being_stored_wins(office, monkeypatch):
    office.configure(AUTO)
    message_id, enqueue = office.say(REPORT), Enqueuer.enqueue

    def overruled_meanwhile(*arguments):
        overrule(office.store, message_id, is_wanted=False, by="ada")
        return enqueue(*arguments)

    monkeypatch.setattr(Enqueuer, "enqueue", overruled_meanwhile)
    office.dispatch()
    assert [job.state for job in office.jobs()] == ["canceled"]


def test_the_router_uses_a_trained_model_and_waits_on_a_damaged_one(office):
    office.configure(AUTO)
    path = office.settings.home / FILE_NAME
    TrainedModel(0.5, -1, {"words": {"logo": (1, 5)}}, []).save(path)
    assert office.judge("the logo looks odd").verdict == "accepted"
    assert office.judge(REPORT).verdict == "rejected"
    path.write_text("{")
    state = office.judge("the logo again")
    assert (state.verdict, "is damaged" in state.waits_for) == ("new", True)


def test_an_agent_must_be_shut_off_or_trusted_even_behind_a_pool(office):
    pool = '[handlers.pool]\nkind = "pool"\nmembers = ["fix", "agent"]\n'
    for channel in (TO_AGENT, CHAT + 'routes = [{ handler = "pool" }]\n' + pool):
        with pytest.raises(UsageError, match=r"shut_off = true in \[handlers.agent\]"):
            office.configure(f"{channel}{AGENT}shut_off = false")
    for allowed in (f"{TO_AGENT}trust_agents = true{AGENT}shut_off = false", TO_AGENT + AGENT):
        office.configure(allowed)
        assert office.judge("fix it", addressed=True).job_id


def test_it_is_the_applied_handler_that_must_be_shut_off(office):
    office.configure(CHAT)
    exposed = {"handlers": {"fix": {"kind": "agent", "agent": "dsh", "shut_off": False}}}
    apply(office.store, FleetPolicy.model_validate(exposed))
    assert "in the applied policy" in office.judge("fix it", addressed=True).waits_for
    assert office.jobs() == []


def test_no_agent_gets_a_message_while_redis_is_open_to_it(office, start_redis):
    port = free_port()
    start_redis("--bind", "127.0.0.1", "--port", str(port))
    office.store = Store.connect(f"redis://127.0.0.1:{port}", office.clock)
    office.inbox = Inbox(office.store)
    office.configure(f"{TO_AGENT}{AGENT}network = true")
    assert "without a password" in office.judge("fix it", addressed=True).waits_for
    office.configure(TO_AGENT + AGENT)
    assert office.judge("fix that", addressed=True).job_id
    office.store.close()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (CHAT.replace('"fix"', '"fox"'), "Did you mean 'fix'"),
        (CHAT.replace("webhook", "webhok"), "Did you mean 'webhook'"),
        (CHAT.replace("webhook", "github"), "A login can change hands"),
        (CHAT.replace('senders = ["ada", "bob"]', ""), "`senders` is missing"),
        (CHAT.replace("HOOK_SECRET", "pa$$word"), "not its value"),
        (f"{CHAT}reply = true", "needs `reply_url`"),
        ('[router]\nkeep = "1d"', "replayed"),
        ('[triage]\nscorer = "llm"', r"needs a \[triage.llm\]"),
    ],
)
def test_settings_that_cannot_work_say_what_to_change(tmp_path, settings, cause):
    (path := tmp_path / "lowtide.toml").write_text(settings + HANDLERS)
    with pytest.raises(UsageError, match=cause):
        load_settings(path)


def test_a_long_thread_sleeps_behind_its_first_waiting_message(office):
    office.configure(CHAT)
    ids = [office.say(f"step {number}", thread="one", addressed=True) for number in range(12)]
    office.dispatch()
    office.clock.advance(seconds=10)
    assert [entry.message.id for entry in office.inbox.due("chat")] == [ids[1]]

    for number in range(12):
        (text,) = office.work()
        assert f"step {number}" in text
        office.dispatch()
