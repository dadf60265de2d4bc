import base64
import json
import re
import tomllib

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from lowtide.base.errors import UsageError
from lowtide.cli import app
from lowtide.dispatcher.daemon import Dispatcher
from lowtide.dispatcher.health import read_health
from lowtide.dispatcher.receipts.webhook import LONGEST_COPIED_RESULT
from lowtide.dispatcher.settings import DispatcherSettings
from lowtide.host.settings import load_settings
from lowtide.jobs.control import control
from tests.support import ROOT
from tests.support.loopback import DROP, LoopbackServer

SECRET, OTHER = (f"whsec_{base64.b64encode(byte * 32).decode()}" for byte in (b"a", b"b"))
TRACEPARENT = f"00-{'a' * 32}-{'b' * 16}-01"
SETTINGS = """
[providers.p]
[handlers.ocr]
kind = "function"
function = "os.getpid"
"""


class Receiver(LoopbackServer):
    """Verifies with the specification's own library."""

    def __init__(self):
        super().__init__()
        self.url, self.reply, self.tries = f"http://{self.address}/s3cret", (204, None), []

    def read(self, raw):
        return raw

    def answer(self, method, path, headers, body):
        self.tries.append((path, dict(headers), body))
        return self.reply

    def events(self, secret=SECRET):
        return [Webhook(secret).verify(body, headers) for _, headers, body in self.tries]

    @property
    def jobs(self):
        return [event["data"] for event in self.events()]


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def dispatch(fleet, receiver):
    fleet.apply(SETTINGS)

    def dispatch(*webhooks):
        shared = {"url": receiver.url, "secret_env": "HOOK_SECRET"}
        receipts = {"webhook": [shared | webhook for webhook in webhooks or [{}]]}
        Dispatcher(fleet.store, DispatcherSettings(receipts=receipts)).deliver_once()

    return dispatch


def end(fleet, state="succeeded", result=None, **options):
    job = fleet.add(**options)
    error = "" if state == "succeeded" else "it broke"
    fleet.settle(fleet.claim()[0], state, result_json=json.dumps(result), error=error)
    return job


def test_an_outcome_arrives_once_signed_and_as_the_manual_shows(fleet, receiver, dispatch):
    (shown,) = re.findall(r"```json\n(.*?)```", (ROOT / "docs/receipts.md").read_text(), re.S)
    options = {"key": "doc-17", "tenant": "acme", "metadata": {"order": 17}}
    job = fleet.add("report.pdf", target="ocr", traceparent=TRACEPARENT, **options)
    outcome = {"result_json": '{"pages": 3}', "output": "3 pages"}
    fleet.settle(fleet.claim()[0], cost="0.04", tokens=900, **outcome)
    dispatch()
    dispatch()
    expected = json.loads(shown)
    expected["data"] |= {"id": job, "provider": "p"}
    assert receiver.events() == [expected]
    assert receiver.tries[0][1]["traceparent"] == TRACEPARENT
    with pytest.raises(WebhookVerificationError):
        receiver.events(OTHER)


def test_words_arrive_as_they_were(fleet, receiver, dispatch):
    words = '整理 📝 @all <b>"x"</b>\n\x00'
    end(fleet, result=words + "\udc80", metadata={words: words}, key="订单 <1>")
    dispatch()
    (job,) = receiver.jobs
    assert (job["result"], job["metadata"]) == (words + "\udc80", {words: words})
    assert job["key"] == "订单 <1>"


def test_every_end_is_a_new_message_that_names_the_batch(fleet, receiver, dispatch):
    first, second = fleet.add_many(2, batch="b")
    fleet.settle(fleet.claim(1)[0], "failed", error="it broke")
    control.cancel(fleet.store, second, by="tester")
    control.retry(fleet.store, first)
    fleet.settle(fleet.claim()[0], result_json="7")
    dispatch()
    assert [(j["id"], j["state"], j["result"], j["has_result"]) for j in receiver.jobs] == [
        (first, "failed", None, False),
        (second, "canceled", None, False),
        (first, "succeeded", 7, True),
    ]
    (batch,) = {job["batch"] for job in receiver.jobs}
    assert batch
    assert len({headers["webhook-id"] for _, headers, _ in receiver.tries}) == 3


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"handlers": "ocr"}, ["a", "b"]),
        ({"tenants": ["acme", "other"]}, ["a", "c"]),
        ({"states": ["failed", "unknown"]}, ["b", "c"]),
        ({"handlers": "ocr", "states": "failed"}, ["b"]),
    ],
)
def test_filters(fleet, receiver, dispatch, filters, expected):
    end(fleet, title="a", target="ocr", tenant="acme")
    end(fleet, "failed", title="b", target="ocr")
    end(fleet, "failed", title="c", tenant="acme")
    end(fleet, title="a score of lowtide's own", target="ocr", origin={"is_quiet": True})
    dispatch(filters)
    assert [job["title"] for job in receiver.jobs] == expected


def test_each_tenant_can_have_its_own(fleet, receiver, dispatch):
    for tenant in "ab":
        end(fleet, tenant=tenant)
    dispatch(*({"url": f"{receiver.url}?{tenant}", "tenants": tenant} for tenant in "ab"))
    told = {path[-1]: json.loads(body)["data"]["tenant"] for path, _, body in receiver.tries}
    assert (told, len(receiver.tries)) == ({"a": "a", "b": "b"}, 2)


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        ((500, {}), "HTTP 500"),
        ((401, {}), "same secret"),
        ((307, {}), "Redirects"),
        (DROP, "reached"),
    ],
)
def test_a_refused_message_is_sent_again_unchanged(fleet, receiver, dispatch, reply, said, caplog):
    end(fleet, result=1)
    receiver.reply = reply
    dispatch()
    (channel,) = read_health(fleet.store).channels
    assert channel.undelivered == 1 and said in channel.error
    assert "s3cret" not in f"{channel} {caplog.text}"

    receiver.reply = (200, {})
    fleet.clock.advance(seconds=3)
    dispatch()
    (_, first, body), (_, second, same_body) = receiver.tries
    assert (first["webhook-id"], body) == (second["webhook-id"], same_body)
    assert read_health(fleet.store).channels[0].undelivered == 0


def test_only_a_short_result_waits_with_its_message(fleet, receiver, dispatch):
    long = "x" * LONGEST_COPIED_RESULT
    short, _, gone = (end(fleet, result=result) for result in ("short", long, long))
    receiver.reply = (503, {})
    dispatch()
    waiting = fleet.store.redis.keys("lowtide:destination:*")
    assert 0 < sum(map(fleet.store.redis.memory_usage, waiting)) < LONGEST_COPIED_RESULT

    fleet.store.redis.delete(f"rq:job:{short}", f"rq:job:{gone}")
    receiver.reply, receiver.tries = (200, {}), []
    fleet.clock.advance(seconds=3)
    dispatch()
    results = [(job["result"], job["has_result"]) for job in receiver.jobs]
    assert results == [("short", True), (long, True), (None, False)]


def test_both_secrets_verify_while_one_is_replaced(fleet, receiver, dispatch, monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", f"{SECRET} {OTHER.removeprefix('whsec_')}\n")
    end(fleet)
    dispatch()
    assert receiver.events(SECRET) == receiver.events(OTHER) != []


def test_mending_the_variable_keeps_what_is_undelivered(fleet, receiver, dispatch, monkeypatch):
    end(fleet)
    for url, status in [(receiver.url + "x", 404), (receiver.url, 200)]:
        receiver.reply = (status, {})
        monkeypatch.setenv("HOOK_URL", url)
        dispatch({"url": "${HOOK_URL}"})
        fleet.clock.advance(seconds=3)
    assert [path for path, *_ in receiver.tries] == ["/s3cretx", "/s3cret"]
    (channel,) = read_health(fleet.store).channels
    assert (channel.name, channel.undelivered) == ("webhook:HOOK_URL", 0)


@pytest.mark.parametrize("secret", ["", "whsec_czNjcmV0", "s3cret, and not in base64!", "s3cret密"])
def test_a_bad_secret_is_refused_at_the_start(dispatch, monkeypatch, secret):
    monkeypatch.setenv("HOOK_SECRET", secret)
    with pytest.raises(UsageError, match=r"\$HOOK_SECRET is not .*openssl") as refusal:
        dispatch()
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize("url", ["http://", "http://127.0.0.1:s3cret/", "${NO_SUCH_URL}"])
def test_a_bad_url_is_refused_at_the_start(dispatch, url):
    with pytest.raises(UsageError, match=r"receipts\.webhook") as refusal:
        dispatch({"url": url})
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ('{ url = "http://127.0.0.1" }', "`secret_env` is missing"),
        ('"http://127.0.0.1"', "must be a table"),
        ('{ url = "127.0.0.1", secret_env = "S" }', "must begin with https://"),
        ('{ url = "http://127.0.0.1", secret_env = "S", state = "failed" }', "mean 'states'"),
        ('{ url = "http://127.0.0.1", secret_env = "S", states = "done" }', "'succeeded'"),
        ('{ url = "http://127.0.0.1", secret_env = "S", tenants = [] }', "at least 1"),
        ('{ url = "http://127.0.0.1", secret_env = "S", handlers = "ocx" }', "mean 'ocr'"),
        (2 * ['{ url = "http://127.0.0.1", secret_env = "S" }'], "same `url`"),
    ],
)
def test_mistakes_in_the_settings_are_named(tmp_path, monkeypatch, written, said):
    monkeypatch.chdir(tmp_path)
    written = written if isinstance(written, str) else f"[{', '.join(written)}]"
    with pytest.raises(UsageError, match=said):
        load_settings(overrides=tomllib.loads(f"receipts.webhook = {written}{SETTINGS}"))


def test_the_command_sends_a_signed_test(receiver, tmp_path, monkeypatch, capsys):
    webhook = f'{{ url = "{receiver.url}", secret_env = "HOOK_SECRET" }}'
    (tmp_path / "lowtide.toml").write_text(f"[receipts]\nwebhook = {webhook}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(app, "start_logging", lambda **_: None)
    with pytest.raises(SystemExit) as exit:
        app.main(["receipts", "test"])
    assert not exit.value.code and ": sent" in capsys.readouterr().out
    assert [event["type"] for event in receiver.events()] == ["test"]


@pytest.mark.parametrize("is_collected", [True, False])
def test_a_job_is_kept_until_its_result_is_delivered(fleet, receiver, dispatch, is_collected):
    def wait_an_hour():
        fleet.clock.advance(hours=1)
        fleet.sweeper.catch_up()

    fleet.apply(f'retention = "1s"\n{SETTINGS}')
    dispatch()
    job = end(fleet, result=(long := "x" * LONGEST_COPIED_RESULT))
    if is_collected:
        receiver.reply = (503, {})
        dispatch()
    wait_an_hour()
    receiver.reply, receiver.tries = (200, {}), []
    dispatch()
    assert [job["result"] for job in receiver.jobs] == [long]
    wait_an_hour()
    assert not fleet.store.redis.exists(f"rq:job:{job}")


def test_a_webhook_that_nobody_serves_keeps_no_job_for_ever(fleet, dispatch):
    dispatch()
    job = end(fleet)
    fleet.clock.advance(days=8)
    fleet.sweeper.catch_up()
    assert not fleet.store.redis.exists(f"rq:job:{job}")
