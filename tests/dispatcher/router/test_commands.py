from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from lowtide.admission.audit import read_audit
from lowtide.admission.pause import pause
from lowtide.admission.reasons import CODES
from lowtide.admission.scope import Scope
from lowtide.base.errors import UsageError
from lowtide.dispatcher.router import chinese
from lowtide.dispatcher.router.commands import Command, parse_command
from lowtide.jobs.model.request import JobRequest
from lowtide.jobs.query.records import STATES
from lowtide.jobs.query.status import read_status
from lowtide.jobs.submit.enqueue import Enqueuer
from tests.dispatcher.router.conftest import CHAT, SECRET

ALL = ["status", "why", "cancel", "pause", "resume", "report"]


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("Status?", ["status"]),
        ("/status", ["status"]),
        ("状态。", ["status"]),
        ("why `msg-1f0c`？", ["why", "msg-1f0c"]),
        ("为什么", ["why"]),
        ("please cancel job Ab12.", ["cancel", "Ab12"]),
        ("cancel it", ["cancel"]),
        ("取消任务ab12", ["cancel", "ab12"]),
        ("pause all", ["pause"]),
        ("pause for 2 hours", ["pause", None, "2 hours"]),
        ("pause 1h30m please", ["pause", None, "1h30m"]),
        ("pause gpt4 for 90m", ["pause", "gpt4", "90m"]),
        ("pause gpt4", ["pause", "gpt4"]),
        ("请暂停 deepseek ２小时", ["pause", "deepseek", "2h"]),
        ("暂停一下", ["pause"]),
        ("恢復", ["resume"]),
        ("lowtide resume alloy", ["resume", "alloy"]),
        ("report since 2027-01-04 09:00", ["report", None, "2027-01-04 09:00"]),
        ("日报 3天", ["report", None, "3d"]),
        ("*Status?*", ["status"]),
        ("_why_", ["why"]),
        ("Stop!", ["cancel"]),
        ("停止", ["cancel"]),
        ("help", ["help"]),
        ("pause for an hour", ["pause", None, "1 hour"]),
        ("pause gpt4 for Half an hour", ["pause", "gpt4", "0.5 hour"]),
        ("暂停两小时", ["pause", None, "2h"]),
        ("暂停半个小时", ["pause", None, "0.5h"]),
        ("暂停 deepseek 四十五分钟", ["pause", "deepseek", "45m"]),
        ("暂停一下十分钟", ["pause", None, "10m"]),
    ],
)
def test_commands_in_english_and_chinese(text, meant):
    assert parse_command(text) == Command(*meant)


@pytest.mark.parametrize(
    "text",
    [
        "status of the shop",
        "statuses",
        "why does login fail?",
        "cancellation",
        "cancel my order",
        "取消订单",
        "report bug",
        "report 3 bugs",
        "paused",
        "继续",
        "stop nginx",
        "help me",
        "暂停三四天",
        "> status",
    ],
)
def test_other_words_are_no_command(text):
    assert parse_command(text) is None


@pytest.fixture
def chat(office, service):
    class Chat:
        def grant(self, commands=ALL, more=""):
            office.configure(f'{CHAT}reply_url = "{service.url}"\ncommands = {commands}\n{more}')

        def ask(self, text, **fields):
            """The answer, if there is one."""
            service.requests.clear()
            office.judge(text, **{"addressed": True, "private": True} | fields)
            return "".join(body["text"] for body in service.bodies)

    (chat := Chat()).grant()
    return chat


def paused(office):
    return [str(each.scope) for each in read_status(office.store).pauses]


def test_a_command_is_answered_once_and_starts_no_job(office, chat, service):
    assert chat.ask("status") == "Jobs: none. Workers: 0."
    office.dispatch()
    assert (len(service.requests), office.jobs()) == (1, [])
    assert office.entries()[0].state.verdict == "answered"


def test_an_answer_is_tried_again_and_its_command_is_not(office, chat, service):
    service.answers = [(500, {}), (200, {})]
    chat.ask("pause")
    office.dispatch()
    assert service.bodies[0] == service.bodies[1]
    assert [e.by for e in read_audit(office.store, 9) if e.action == "pause"] == ["ada (chat)"]


def test_without_grants_the_words_run_as_before(office):
    office.configure(CHAT)
    assert office.judge("status", addressed=True).job_id


def test_commands_do_not_switch_receipts_on(office, chat, service):
    chat.ask("fix the login")
    office.work()
    office.dispatch()
    assert service.requests == []


def test_only_an_allowed_person_who_writes_to_the_bot_is_obeyed(office, chat):
    chat.grant(more='strangers = "triage"\nplaces = "ops"')
    for fields in ({"sender": "eve"}, {"addressed": False}, {"bot": True}, {"place": "lobby"}):
        assert chat.ask("pause", **{"place": "ops"} | fields) == ""
    assert paused(office) == []
    assert chat.ask("pause", place="ops").startswith("Paused everything")


def test_a_command_that_is_not_granted_is_refused_for_free(office, chat):
    chat.grant(["status"])
    assert chat.ask("pause") == "This channel does not grant pause. It has: status."
    assert chat.ask("暂停").startswith("本频道未开放这条命令。")
    assert (paused(office), office.jobs()) == ([], [])


def test_why_and_cancel_are_about_the_threads_job_and_do_not_wait_for_it(office, chat):
    pause(office.store, Scope.of(), reason="the freeze")
    chat.ask("fix the login", thread="t")
    chat.ask("fix the logout", thread="u")
    job_id = office.entries()[0].state.job_id
    assert "the freeze" in chat.ask("why?", thread="t")
    in_public = chat.ask("why?", thread="t", private=False)
    assert "paused" in in_public and "the freeze" not in in_public
    assert "This thread has no job" in chat.ask("cancel")
    assert "There is no job 'x1'" in chat.ask("cancel x1", thread="t")
    assert chat.ask("取消", thread="t") == f"任务 {job_id} 已取消。"
    assert sorted(job.state for job in office.jobs()) == ["canceled", "waiting"]


def test_pause_and_resume(office, chat):
    assert "no provider 'defualt'" in chat.ask("pause defualt")
    assert "(in 2h)" in chat.ask("pause default for 2h")
    assert "Still paused: provider default" in chat.ask("resume")
    assert chat.ask("resume default").startswith("Resumed provider default")
    assert paused(office) == []


def test_help_is_free_and_names_what_is_granted(office, chat):
    chat.grant(["status", "cancel"])
    assert chat.ask("help").startswith("Free commands: status, cancel [ID]. ")
    assert chat.ask("帮助").startswith("免费命令：状态、取消 [ID]。")
    assert office.jobs() == []


def test_a_command_in_chinese_is_answered_in_chinese(office, chat):
    assert chat.ask("状态") == "任务：无。工作进程：0 个。"
    assert chat.ask("status？") == "Jobs: none. Workers: 0."
    assert chat.ask("暂停半小时").startswith("已暂停全部任务，直到 ")
    chat.ask("fix the login", thread="t")
    assert "：等待中\n  已被暂停，直到 " in (why := chat.ask("为什么", thread="t"))
    assert "ada" in why and "ada" not in chat.ask("为什么", thread="t", private=False)
    assert chat.ask("取消").startswith("未能执行。\n本话题没有任务")
    assert chat.ask("恢复") == "已恢复全部任务，放行 1 个等待中的任务。"
    office.work()
    assert "已成功 1 个" in chat.ask("日报").splitlines()[0]


def test_every_state_and_reason_has_its_chinese():
    assert (set(chinese.STATES), set(chinese.REASONS)) == (set(STATES), set(CODES))


def test_a_resume_that_waited_leaves_a_later_pause_alone(office, chat, service):
    office.say("resume", addressed=True)
    pause(office.store, Scope.of())
    office.dispatch()
    assert paused(office) == ["global"]
    assert "after you wrote" in service.bodies[0]["text"]


def test_several_dispatchers_obey_in_order_and_once(office, chat, service):
    for text in ["pause", "resume"] * 3:
        office.say(text, addressed=True)
    office.clock.advance(seconds=1)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda each: each.run_once(), [office.dispatcher() for _ in range(3)]))
    actions = [e.action for e in read_audit(office.store, 99) if e.by == "ada (chat)"]
    assert (actions, paused(office)) == (["pause", "resume"] * 3, [])
    assert len(service.requests) == 6


def test_a_public_report_has_no_words_of_jobs(office, chat):
    chat.ask("fix the secret plan")
    office.work(error="the secret leaked")
    assert "the secret leaked" in chat.ask("report")
    in_public = chat.ask("report 1h", private=False)
    assert "1 failed" in in_public and "secret" not in in_public


def test_a_tenants_channel_sees_its_own_jobs_alone(office, chat):
    routes = 'routes = [{ words = "bill", tenant = "billing" }]'
    chat.grant(["status", "cancel", "report"], f'tenant = "acme"\n{routes}')
    (other,) = Enqueuer(office.store).enqueue([JobRequest(target="fix", args=["theirs"])])
    chat.ask("fix the login")
    assert "There is no job" in chat.ask(f"cancel {other.id}")
    assert chat.ask("status") == "Jobs: 1 waiting."
    assert "Now: 1 waiting." in chat.ask("report")
    chat.ask("fix the bill", thread="t")
    assert "is canceled" in chat.ask("cancel", thread="t")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (f'{CHAT}commands = "status"', "needs `reply_url`"),
        (f'{CHAT}reply_url = "http://x"\ncommands = "pause"\ntenant = "a"', "may not pause"),
        (CHAT.replace('"bob"', '"*"') + 'reply_url = "http://x"\ncommands = "cancel"', "anyone"),
    ],
)
def test_grants_that_cannot_work_or_are_unsafe_are_refused(office, settings, cause):
    with pytest.raises(UsageError, match=cause):
        office.configure(settings)


def test_the_dispatch_command_obeys(office, chat, service, project):
    office.clock.set(datetime.now(UTC))
    office.say("pause", addressed=True)
    project.env |= {"HOOK_SECRET": SECRET, "no_proxy": "127.0.0.1"}
    project.run("dispatch", "--once")
    assert paused(office) == ["global"]
    assert service.bodies[0]["text"].startswith("Paused everything")
