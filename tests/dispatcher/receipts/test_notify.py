import json
import threading
from datetime import timedelta
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
from apprise.plugins.dingtalk import NotifyDingTalk
from apprise.plugins.wecombot import NotifyWeComBot

from lowtide.base.errors import UsageError
from lowtide.dispatcher.health import read_health
from lowtide.dispatcher.receipts.delivery import GIVE_UP_AFTER, LEASE, Delivery, forget_destination
from lowtide.dispatcher.receipts.notify import NotifyDestination
from lowtide.dispatcher.receipts.wording import explanation
from tests.support import wait_until
from tests.support.loopback import LoopbackServer


class Webhook(LoopbackServer):
    def __init__(self):
        super().__init__()
        self.url = f"json://{self.address}/s3cret"
        self.reply = (200, {})
        self.tries, self.received = [], []
        self.may_answer = threading.Event()
        self.may_answer.set()

    def answer(self, method, path, headers, body):
        self.tries.append(path)
        self.may_answer.wait(30)
        if self.reply[0] == 200:
            self.received.append(body)
        return self.reply

    @property
    def titles(self):
        return [body["title"] for body in self.received]


@pytest.fixture
def hook(todo):
    with Webhook() as server:
        todo.receipts = {"notify": [server.url]}
        yield server


def undelivered(todo):
    return [channel for channel in read_health(todo.store).channels if channel.undelivered]


def test_each_end_is_told_once_and_a_batch_gets_a_tally(todo, hook):
    todo.write("- [ ] 整理 📝\n- [ ] fail\n")
    todo.run_all()
    todo.dispatch()
    assert hook.titles == ["succeeded: 整理 📝", "failed: fail", "a batch of 2 jobs has ended"]
    success, failure, tally = hook.received
    assert success["message"].startswith("did 整理 📝\ntook 0s, cost 0.25 (estimate), job ")
    assert (failure["type"], failure["message"].split("\n")[0]) == ("failure", "it broke")
    assert tally["message"] == "1 succeeded, 1 failed, cost 0.50"


def test_a_notice_at_launch_is_optional(todo, hook):
    todo.receipts["on"] = ["start", "end"]
    todo.write("- [ ] a\n")
    todo.run_all()
    assert hook.titles == ["started: a", "succeeded: a"]


def test_a_jobs_words_stay_text(todo, hook):
    todo.write('- [ ] @everyone <!channel> <at user_id="all"> [bank](http://x) \x1b[31mred\n')
    todo.append("  **bold** &#64;here ||spoiler||\n")
    todo.run_all()
    (body,) = hook.received
    said = body["title"] + body["message"]
    assert "everyone" in said and "red" in said
    assert not any(markup in said for markup in ["@", "<", "](", "\x1b", "*", "&#", "||"])


def test_a_failure_is_retried_with_backoff_by_later_dispatchers(todo, hook, clock):
    hook.reply = (503, None)
    todo.write("- [ ] a\n")
    todo.run_all()
    tries = []
    for _ in range(7):
        clock.advance(seconds=1)
        todo.dispatch()
        tries.append(len(hook.tries))
    assert tries == [1, 2, 2, 2, 2, 3, 3]
    (stuck,) = undelivered(todo)
    assert (stuck.undelivered, stuck.oldest_age) == (1, timedelta(seconds=7))
    assert "HTTP 503" in stuck.error and "s3cret" not in repr(stuck)
    assert todo.read().startswith("- [x] a")

    hook.reply = (200, {})
    clock.advance(seconds=7)
    assert todo.run_all() == []
    assert (hook.titles, undelivered(todo)) == (["succeeded: a"], [])


def test_delivery_ends_after_seven_days_or_when_the_channel_is_forgotten(todo, hook, clock):
    hook.reply = (503, None)
    todo.write("- [ ] a\n")
    todo.run_all()
    clock.advance(seconds=GIVE_UP_AFTER.total_seconds() + 1)
    todo.append("- [ ] b\n")
    todo.run_all()
    (stuck,) = undelivered(todo)
    assert stuck.undelivered == 1

    forget_destination(todo.store, stuck.name)
    assert (undelivered(todo), todo.store.redis.keys("lowtide:destination:notify*")) == ([], [])


def test_a_dead_channel_drops_all_that_has_expired_in_one_step(fleet, store, clock):
    with Webhook() as hook:
        hook.reply = (503, None)
        delivery = Delivery(store, NotifyDestination(hook.url, ["end"]))
        fleet.apply()
        fleet.add_many(50)
        fleet.drain()
        delivery.step()
        assert read_health(store).channels[0].undelivered == 51
        clock.advance(seconds=GIVE_UP_AFTER.total_seconds() + 1)
        delivery.step()
        assert (read_health(store).channels[0].undelivered, len(hook.tries)) == (0, 1)


def test_a_message_that_a_dead_dispatcher_held_is_sent_by_another(todo, hook, clock):
    class Dying(NotifyDestination):
        def send(self, message):
            raise SystemExit

    todo.write("- [ ] a\n")
    todo.run_all(then_dispatch=False)
    with pytest.raises(SystemExit):
        Delivery(todo.store, Dying(hook.url, ["end"])).flush()
    todo.dispatch()
    assert hook.titles == []
    clock.advance(seconds=LEASE.total_seconds())
    todo.dispatch()
    assert hook.titles == ["succeeded: a"]


def test_events_that_another_dispatcher_has_delivered_meanwhile_are_passed_over(todo, hook):
    class Slow(NotifyDestination):
        def compose(self, event):
            todo.dispatch()
            return super().compose(event)

    todo.write("- [ ] a\n")
    todo.run_all(then_dispatch=False)
    Delivery(todo.store, Slow(hook.url, ["end"])).flush()
    assert hook.titles == ["succeeded: a"]


def test_a_last_delivery_ticks_and_tells_but_starts_nothing(todo, hook):
    todo.write("- [ ] a\n")
    todo.run_all(then_dispatch=False)
    todo.append("- [ ] b\n")
    todo.dispatcher().deliver_once()
    assert (hook.titles, todo.read()[:7], todo.waiting()) == (["succeeded: a"], "- [x] a", [])


def test_a_hanging_channel_delays_no_other_and_two_dispatchers_do_not_double(todo, hook):
    todo.write("".join(f"- [ ] task {number}\n" for number in range(10)))
    todo.dispatch()
    with Webhook() as hanging:
        hanging.may_answer.clear()
        todo.receipts["notify"].insert(0, hanging.url)
        with todo.running(), todo.running():
            todo.work()
            wait_until(lambda: len(hook.received) >= 11 and "[ ]" not in todo.read())
            assert hanging.received == []
            hanging.may_answer.set()
            wait_until(lambda: len(hanging.received) >= 11 and not undelivered(todo))
    assert len(set(hook.titles)) == len(hook.titles) == len(hanging.titles) == 11


@pytest.mark.parametrize(
    ("plugin", "url"),
    [(NotifyDingTalk, "dingtalk://SECRET@token123"), (NotifyWeComBot, "wecombot://token123")],
)
def test_a_refusal_with_http_200_is_not_taken_for_sent(todo, hook, clock, monkeypatch, plugin, url):
    monkeypatch.setattr(plugin, "notify_url", f"http://{hook.address}/send?access=token123")
    todo.receipts = {"notify": [url]}
    hook.reply = (200, {"errcode": 310000, "errmsg": "keywords not in content"})
    todo.write("- [ ] a\n")
    todo.run_all()
    assert "errcode 310000, keywords not in content" in undelivered(todo)[0].error

    hook.reply = (200, {"errcode": 0})
    clock.advance(seconds=2)
    todo.dispatch()
    assert undelivered(todo) == []
    assert hook.received[-1]["text"]["content"].startswith("succeeded: a\ndid a")
    query = parse_qs(urlsplit(hook.tries[-1]).query)
    assert query["access"] == ["token123"] and ("sign" in query) == (plugin is NotifyDingTalk)


def test_a_url_from_the_environment_is_neither_stored_nor_logged(todo, hook, monkeypatch, caplog):
    monkeypatch.setenv("NOTIFY_URL", hook.url)
    todo.receipts = {"notify": ["${NOTIFY_URL}"]}
    hook.reply = (500, None)
    todo.write("- [ ] a\n")
    todo.run_all()
    assert [channel.name for channel in undelivered(todo)] == ["notify:NOTIFY_URL"]
    redis = todo.store.redis
    hashes = [redis.hgetall(key) for key in redis.scan_iter(_type="hash")]
    assert "s3cret" not in json.dumps([repr(hashes), repr(redis.keys()), caplog.text])


@pytest.mark.parametrize(
    ("url", "message"),
    [("wecom://s3cret", "third party"), ("nope://s3cret", "no URL"), ("${UNSET_URL}", "not set")],
)
def test_a_url_that_cannot_work_is_refused_at_the_start(url, message):
    with pytest.raises(UsageError, match=message) as refusal:
        NotifyDestination(url, ["end"])
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("summary", "lines"),
    [("no key", ["exit status 1: no key"]), ("key", ["exit status 1: no key", "key"])],
)
def test_a_summary_that_the_error_quotes_is_not_repeated(summary, lines):
    receipt = SimpleNamespace(
        question=None, resolved_by=None, error="exit status 1: no key", summary=summary, details={}
    )
    assert explanation(receipt) == lines
